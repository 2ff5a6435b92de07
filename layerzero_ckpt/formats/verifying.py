"""Everything that is wrong with a checkpoint, not just the first thing."""

from __future__ import annotations

from ..errors import CheckpointError, log
from ..storage.rank_file import file_name
from . import discovery
from .discovery import Found
from .mindspeed.files import MindSpeedFile
from .mindspeed.reading import ranks_in
from .opening import open_found


def all_problems(found: Found) -> list[str]:
    try:
        checkpoint = open_found(found)
    except CheckpointError as error:
        problems = str(error).splitlines()
        for rank in ranks_in(found.location) if found.format == discovery.MINDSPEED else ():
            try:  # each of these files has checksums of its own, whatever ails the others
                problems += MindSpeedFile(found.location / file_name(rank)).problems()
            except CheckpointError as damage:
                problems.append(str(damage))
    else:
        for warning in checkpoint.warnings:
            log.warning("%s: %s", checkpoint.location, warning)
        problems = list(checkpoint.problems())
    return list(dict.fromkeys(problems))
