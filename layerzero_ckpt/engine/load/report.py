"""What the planning of a load has found to say. Each rank fills one, and rank 0 merges them into one message."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list, log, natural_sort_key

_Findings = dict[str, list[str]]  # a heading, and the tensors that it is true of


@dataclass
class LoadReport:
    """Findings by heading. A problem stops the load; a warning and a note are logged.

    Attributes:
        has_parameters: Whether the model has any parameter.
        matched_parameters: Whether any of them is going to be filled.
        trained: The stored names of what the optimizer trains, if its state is loaded.
    """

    problems: _Findings = field(default_factory=dict)
    warnings: _Findings = field(default_factory=dict)
    notes: _Findings = field(default_factory=dict)
    has_parameters: bool = False
    matched_parameters: bool = False
    trained: set[str] | None = None

    def problem(self, heading: str, item: str) -> None:
        """Add a reason not to load. The heading completes "These tensors are ...", and names the remedy."""
        self.problems.setdefault(heading, []).append(item)

    def warning(self, heading: str, item: str) -> None:
        """Add a warning about something that the user may not have meant. The heading is a sentence."""
        self.warnings.setdefault(heading, []).append(item)

    def leave_out(self, name: str, options: LoadOptions) -> None:
        """Add stored state that has no place in the job. The next save would lose it, so the user must name it."""
        if not options.excuses(name):
            remedy = f"to give it up: {options.flags.allow_missing}"
            self.problem(f"stored state that has no place in the job or its optimizer ({remedy})", name)

    def note(self, heading: str, item: str) -> None:
        """Add a note about something that is as expected. The heading is a sentence."""
        self.notes.setdefault(heading, []).append(item)

    @classmethod
    def merged(cls, reports: Iterable[LoadReport]) -> LoadReport:
        """Merge several ranks' reports into one."""
        merged = cls()
        for report in reports:
            _extend(merged.problems, report.problems)
            _extend(merged.warnings, report.warnings)
            _extend(merged.notes, report.notes)
            merged.has_parameters = merged.has_parameters or report.has_parameters
            merged.matched_parameters = merged.matched_parameters or report.matched_parameters
            if report.trained is not None:
                merged.trained = report.trained.union(merged.trained or ())
        return merged

    def conclude(self, refusal: str) -> None:
        """Log the warnings and the notes, unless there are problems.

        Raises:
            Mismatch: With `refusal` as its summary, and one of its `problems` for each heading.
        """
        if self.problems:
            raise Mismatch(refusal, problems=[_listed(heading, items) for heading, items in self.problems.items()])
        for heading, items in self.warnings.items():
            log.warning("%s: %s.", heading, format_list(dict.fromkeys(items)))
        for heading, items in self.notes.items():
            log.info("%s: %s.", heading, format_list(dict.fromkeys(items)))


def _extend(findings: _Findings, more: _Findings) -> None:
    for heading, items in more.items():
        distinct = dict.fromkeys([*findings.get(heading, ()), *items])
        findings[heading] = list(distinct)


def _listed(heading: str, items: Iterable[str]) -> str:
    lines = [f"{heading[0].upper()}{heading[1:]}:"]
    lines += [f"  {item}" for item in sorted(set(items), key=natural_sort_key)]
    return "\n".join(lines)
