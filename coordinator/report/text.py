"""The verdict for people: what is wrong and what to do, never a wall of green rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

from fleetcheck.checks.lib.text import counted, printable, some
from fleetcheck.coordinator.report.causes import Cause, causes, recheck, scope, tally, unjudged
from fleetcheck.coordinator.report.model import STATUSES_WORST_FIRST, Report

# Pieces of text, each with its style.
Line = list[tuple[str, str]]

STYLES = {
    "pass": "bold green",
    "warn": "bold yellow",
    "fail": "bold red",
    "error": "bold magenta",
    "skip": "dim",
}
_MOST_MESSAGES = 8
_MOST_HINTS = 3
_MOST_NOTES = 8


def _indented(text: str, style: str = "") -> Iterator[Line]:
    first, *rest = text.split("\n")
    yield [(f"  {first}", style)]
    for line in rest:
        yield [(f"    | {line}", "dim")]


def cause_lines(report: Report, cause: Cause) -> Iterator[Line]:
    grade = {"fail": "", "error": " (could not check)", "warn": " (warning)"}[cause.severity]
    yield [(cause.code, STYLES[cause.severity]), (f"{grade}  {some(list(cause.nodes))}", "")]
    for text, nodes in list(cause.messages.items())[:_MOST_MESSAGES]:
        who = f"[{some(list(nodes), 3)}] " if nodes and nodes != cause.nodes else ""
        yield from _indented(who + text)
    if (more := len(cause.messages) - _MOST_MESSAGES) > 0:
        yield [(f"  and {more:,} more; --json has them all", "dim")]
    for hint in list(cause.hints)[:_MOST_HINTS]:
        yield from _indented(f"fix: {hint}", "cyan")
    if cause.severity != "warn" and (command := recheck(report, cause)):
        yield [(f"  recheck: {command}", "dim")]


def _where(report: Report, nodes: Collection[str]) -> str:
    return f" [{some(list(nodes), 3)}]" if len(nodes) < len(report.nodes) else ""


def _skips(report: Report) -> list[str]:
    """One line for the checks that the same nodes skipped for the same reason."""
    nodes_of: dict[tuple[str, str], list[str]] = {}
    for node in report.nodes:
        for result in node.results:
            if result.status == "skip":
                nodes_of.setdefault((result.name, result.summary), []).append(node.name)
    checks_of: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for (check, reason), names in nodes_of.items():
        checks_of.setdefault((reason, tuple(names)), []).append(check)
    return [
        f"{some(checks)}: {reason}{_where(report, nodes)}"
        for (reason, nodes), checks in checks_of.items()
    ]


def _capped(texts: list[str]) -> list[str]:
    more = len(texts) - _MOST_NOTES
    return texts if more <= 0 else [*texts[:_MOST_NOTES], f"{more:,} more in --json"]


def _notes(report: Report) -> Iterator[Line]:
    """What a pass does not cover."""
    for text in _capped([text + _where(report, nodes) for text, nodes in unjudged(report).items()]):
        yield [("not checked: ", "yellow"), (text, "")]
    for text in _capped(_skips(report)):
        yield [(f"skipped {text}", "dim")]
    if report.left_out:
        yield [(f"left out: {some(report.left_out)}", "dim")]


def _totals(report: Report) -> Iterator[Line]:
    results = [result for node in report.nodes for result in node.results]
    statuses = Counter(result.status for result in results)
    counts = ", ".join(f"{statuses[s]:,} {s}" for s in STATUSES_WORST_FIRST if statuses[s])
    ran = list(dict.fromkeys(result.name for result in results if result.status != "skip"))
    if ran:
        yield [(f"{counted(len(results), 'result')}: {counts}  ({some(ran, 12)})", "dim")]


def lines(report: Report) -> Iterator[Line]:
    yield [
        (report.verdict.upper(), STYLES[report.verdict]),
        (f"  {report.name}  ", "bold"),
        (tally(report), ""),
        (f"  ({scope(report)})", "dim"),
    ]
    if len(report.groups) > 1:
        for group in report.groups:
            counts = f"{group.passing:,} of {group.expected:,} pass, {group.min_passing:,} needed"
            yield [
                (f"  {group.verdict:5}", STYLES[group.verdict]),
                (f" {group.name}: {counts}", ""),
            ]
    for cause in causes(report):
        yield []
        yield from cause_lines(report, cause)
    if closing := [*_notes(report), *_totals(report)]:
        yield []
        yield from closing


def plain_text(report: Report) -> str:
    return "\n".join(
        "".join(printable(text) for text, _ in line).rstrip() for line in lines(report)
    )
