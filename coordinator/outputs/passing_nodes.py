"""The names of the nodes that passed, one per line."""

from __future__ import annotations

from collections.abc import Iterable

from fleetcheck.checks.lib.text import printable, some
from fleetcheck.checks.observations import Finding
from fleetcheck.coordinator.report.model import PASSING, Report


def render(report: Report) -> str:
    return name_lines(report.passing_nodes)


def name_lines(names: Iterable[str]) -> str:
    return "".join(f"{printable(name)}\n" for name in names)


def _is_excused(finding: Finding) -> bool:
    # Reports from before `excused` have only the waiver's note.
    return finding.excused or " (waived until " in finding.message


def excused_nodes(report: Report) -> dict[str, list[str]]:
    """The nodes that pass only by a waiver or `severity: warn`, with the codes that failed."""
    codes = {
        node.name: [f.code for result in node.results for f in result.findings if _is_excused(f)]
        for node in report.nodes
        if node.status in PASSING
    }
    return {name: list(dict.fromkeys(own)) for name, own in codes.items() if own}


def caveat(report: Report) -> str:
    """What the list itself cannot say, because scripts read every line of it as a name."""
    nodes = [f"{name} ({some(codes)})" for name, codes in excused_nodes(report).items()]
    if not nodes:
        return ""
    return (
        f"--passing-nodes includes nodes whose failure is waived or softened: {some(nodes)}; "
        "--strict-nodes leaves them out"
    )
