"""The destination of a save at a path of the caller's choice, with no root around it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from layerzero_ckpt.engine.save.commit import Destination
from layerzero_ckpt.errors import CheckpointError, RootInUse, Unsupported
from layerzero_ckpt.formats import discovery, tracker
from layerzero_ckpt.formats.caveats import NonFinite, decode_non_finite
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.formats.native.commit import Commit, InPlaceCommit
from layerzero_ckpt.formats.native.fence import Fence
from layerzero_ckpt.formats.native.manifest import Manifest


@dataclass(eq=False, kw_only=True)
class SingleFolder(Destination):
    """A folder that holds one checkpoint, beside any other files. It has a fence of its own during the save.

    Attributes:
        overwrite: Whether the save may replace an earlier one of ours.
    """

    overwrite: bool
    _fence: Fence | None = None

    def begin(self, save_id: str) -> tuple[Commit, int]:
        self._require_free()  # first, so that a job which is refused shuts no other out
        self._fence = Fence(self.folder)
        self._fence.take()
        self._require_free()  # the job that had the fence may have finished meanwhile
        earlier = manifest.identity_in(self.folder)
        return InPlaceCommit(self._fence, "", save_id), earlier.sequence + 1 if earlier else 1

    def finish(self, commit: Commit) -> None:
        commit.clear_replaced()

    def explain(self, error: CheckpointError) -> None:
        if self._fence:
            self._fence.require()

    def require_room_for_diverged(self, non_finite: NonFinite) -> None:
        if manifest.identity_in(self.folder) is None:
            return
        if not decode_non_finite(Manifest.read(self.folder).caveats, self.folder).tensors:
            raise Unsupported(
                f"This save has NaN or infinity in {non_finite}, and would replace {self.folder}, which has not.",
                remedy="Resume from that one, or save to another path.",
            )

    def close(self) -> None:
        """Give up the fence, and remove the folder if the save has left nothing in it."""
        if self._fence:
            with suppress(CheckpointError):  # a mark that stays hinders no later save
                self._fence.release()
            self.folder.remove_if_empty()

    def _require_free(self) -> None:
        names = self.folder.names()
        kind = discovery.format_of(self.folder, names)
        if tracker.NAME in names or kind not in (discovery.OURS, discovery.UNFINISHED, discovery.UNKNOWN):
            what = "a run's saves" if tracker.NAME in names else f"a checkpoint of the format {kind}"
            raise RootInUse(f"{self.folder} holds {what}. Nothing was changed.", remedy="Save to another path.")
        if manifest.NAME in names and kind != discovery.OURS:
            raise RootInUse(f"{self.folder} has another tool's {manifest.NAME}.", remedy="Save to another path.")
        if kind == discovery.OURS and not self.overwrite:
            raise RootInUse(
                f"{self.folder} already holds a checkpoint. Nothing was changed.",
                remedy="Save to another path, or pass overwrite=True.",
            )
        if any(name.startswith(commit.PIN_PREFIX) for name in names):
            raise RootInUse(f"{self.folder} has weights that other saves depend on.", remedy="Save to another path.")
