"""layerzero-ckpt recipes: say of training scripts whether they will start and export, without running them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from layerzero_ckpt.cli.output import Json, say, say_json, say_table

if TYPE_CHECKING:
    from layerzero_ckpt.recipes.report import Finding

ANSWERS = {True: "yes", False: "no", None: "unknown"}


class _Group(NamedTuple):
    name: str
    recipes: int
    features: dict[str, int]  # how many of its recipes have each


def run(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A shell script that starts training, or a folder.")],
    as_json: Json = False,
) -> None:
    """Say whether training scripts will start and export. They are read, and never run."""
    from layerzero_ckpt.recipes.report import examine

    findings = examine(Path(path))
    if as_json:
        say_json({"recipes": list(map(as_dict, findings)), "groups": [group._asdict() for group in _groups(findings)]})
    else:
        _say_findings(findings, Path(path))
    exit_unless_accepted(findings)


def as_dict(finding: Finding) -> dict[str, object]:
    """Return a finding in the form of the JSON output."""
    return {**finding._asdict(), "accepted": finding.accepted._asdict(), "exports": finding.exports._asdict()}


def remarks(finding: Finding) -> list[str]:
    """Return the reasons for a finding's verdicts, and what they rest on."""
    sentences = [finding.accepted.reason, finding.exports.reason]
    if finding.unset:
        sentences.append(f"Taken to be unset: {', '.join(f'${name}' for name in finding.unset)}.")
    return list(dict.fromkeys(filter(None, sentences)))


def exit_unless_accepted(findings: Sequence[Finding]) -> None:
    """End with status 1 if a script is refused, or could not be read."""
    if not all(finding.accepted.answer for finding in findings):
        raise SystemExit(1)


def _groups(findings: Sequence[Finding]) -> list[_Group]:
    """Summarise the findings by group, the largest group first."""
    members: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.group:
            members[finding.group].append(finding)
    groups = []
    for name in sorted(members, key=lambda name: (-len(members[name]), name)):
        features = Counter(feature for finding in members[name] for feature in finding.features)
        groups.append(_Group(name, len(members[name]), dict(features.most_common())))
    return groups


def _say_findings(findings: Sequence[Finding], path: Path) -> None:
    folder = path if path.is_dir() else path.parent
    rows = []
    for finding in findings:
        answers = (ANSWERS[finding.accepted.answer], ANSWERS[finding.exports.answer])
        rows.append((Path(finding.script).relative_to(folder), *answers, " ".join(remarks(finding))))
    say_table(("recipe", "accepted", "exports", "remarks"), rows)

    group_rows = []
    for group in _groups(findings):
        features = ", ".join(f"{feature} {count}" for feature, count in group.features.items())
        group_rows.append((group.name, group.recipes, features))
    if group_rows:
        say("")
        say_table(("group", "recipes", "features, with the number of recipes"), group_rows)

    accepted = Counter(finding.accepted.answer for finding in findings)
    exported = Counter(finding.exports.answer for finding in findings)
    say(f"\n{len(findings)} recipe(s): {accepted[True]} accepted, {accepted[False]} refused, {accepted[None]} unknown.")
    say(f"To Hugging Face: {exported[True]} export, {exported[False]} do not, {exported[None]} unknown.")
