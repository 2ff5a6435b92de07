"""Reading our own format."""

from __future__ import annotations

from collections.abc import Iterable

from ...errors import CorruptCheckpoint
from ...storage import manifest as manifests
from ...storage.locations import Location
from ...storage.manifest import Manifest, decode_catalogue
from ...storage.rank_file import RankFile, check_size
from ..discovery import OURS
from ..ranked import RankedCheckpoint


class LayerZeroCheckpoint(RankedCheckpoint):
    """Opening reads only the manifest. A rank file is opened when something in it is needed."""

    def __init__(self, folder: Location) -> None:
        manifest = self.manifest = Manifest.read(folder)
        catalogue = decode_catalogue(manifest.contents, len(manifest.files), folder / manifests.NAME)
        super().__init__(folder, OURS, catalogue, [entry.disk for entry in manifest.files])
        self.identity, self.iteration, self.about = manifest.identity, manifest.identity.iteration, manifest.about

    def _open(self, rank: int) -> RankFile:
        self.check_files([rank])
        entry = self.manifest.files[rank]
        return RankFile(self.location / entry.path, entry, self.manifest.identity.save_id, rank)

    def check_files(self, ranks: Iterable[int]) -> None:
        """That these ranks' files are there, at their sizes. Lists all that are not."""
        problems = []
        for rank in ranks:
            entry = self.manifest.files[rank]
            try:
                check_size(self.location / entry.path, entry, self.manifest.identity.save_id, rank)
            except CorruptCheckpoint as error:
                problems.append(str(error))
        if problems and len(set(self.disks)) > 1:
            problems.append(
                "It was saved on a separate disk for each node, and this process cannot see those files. "
                "Resume on the same layout and nodes, or copy all rank files into one folder."
            )
        if problems:
            raise CorruptCheckpoint("\n".join(problems))
