"""Which experts, and which slice of each, the file of a tensor- and an expert-parallel rank holds."""

from __future__ import annotations

from typing import NamedTuple

from layerzero_ckpt.models.megatron.arguments import Arguments

EXPERT_TP = "expert_tensor_parallel_size"
TP_EXTENDS_EP = "moe_tp_extend_ep"


class ExpertShare(NamedTuple):
    """A group of consecutive experts, and one slice of each of them."""

    group: int
    slice_rank: int


class ExpertLayout(NamedTuple):
    """How a job divides its experts.

    Attributes:
        slices: Into how many slices each expert is cut.
        tp_extends_ep: Whether each tensor-parallel rank has whole experts of its own. Its packed matrices then have
            just the shapes that slices would have, so only the arguments tell the two apart.
    """

    tp: int
    ep: int
    slices: int
    tp_extends_ep: bool = False

    @classmethod
    def of(cls, args: Arguments, tp: int, ep: int) -> ExpertLayout:
        """Return the layout of a job with these arguments and sizes."""
        if args.get(TP_EXTENDS_EP) and tp > 1:
            return cls(tp, ep, 1, tp_extends_ep=True)
        return cls(tp, ep, int(args.get(EXPERT_TP) or tp))

    @property
    def groups(self) -> int:
        """Return the number of different groups of experts."""
        return self.ep * self.tp if self.tp_extends_ep else self.ep

    def share_of(self, tp_rank: int, ep_rank: int) -> ExpertShare:
        """Return what this rank holds."""
        if self.tp_extends_ep:
            return ExpertShare(ep_rank * self.tp + tp_rank, 0)
        return ExpertShare(ep_rank, tp_rank % self.slices)

    def holders(self, share: ExpertShare) -> list[tuple[int, int]]:
        """Return the tensor- and the expert-parallel rank of each file that would hold a share of the experts."""
        if self.tp_extends_ep:
            ep_rank, tp_rank = divmod(share.group, self.tp)
            return [(tp_rank, ep_rank)]
        return [(tp_rank, share.group) for tp_rank in range(share.slice_rank, self.tp, self.slices)]
