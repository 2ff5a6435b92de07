"""Opening MindSpeed's own LayerZero files. They have no manifest, so the ranks share the work of reading them."""

from __future__ import annotations

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.formats.mindspeed import reader as mindspeed
from layerzero_ckpt.formats.mindspeed.layout import RecoveredLayout
from layerzero_ckpt.formats.mindspeed.summary import RankSummary
from layerzero_ckpt.io.locations import Location


def open_mindspeed_together(coordinator: Coordinator, folder: Location) -> mindspeed.MindSpeedCheckpoint:
    """Open one iteration's folder on all ranks."""

    def share_out(_: object) -> list[list[int]]:
        shares: list[list[int]] = [[] for _ in range(coordinator.size)]
        for rank in mindspeed.ranks_in(folder):
            shares[rank % coordinator.size].append(rank)
        return shares

    def combine(shares: list[dict[int, RankSummary]]) -> RecoveredLayout:
        summaries: dict[int, RankSummary] = {}
        for share in shares:
            summaries.update(share)
        return mindspeed.recover_layout(folder, summaries)

    own_share = coordinator.reduce_scatter(lambda: None, share_out)
    with coordinator.sharing_errors():
        files = mindspeed.open_files(folder, own_share)
        own_summaries = {rank: file.summary for rank, file in files.items()}
    layout = coordinator.all_reduce(lambda: own_summaries, combine)
    return coordinator.run_on_all(lambda: mindspeed.checkpoint_of(folder, layout, files))
