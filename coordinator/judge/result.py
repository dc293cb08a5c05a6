"""From what one check observed to its result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fleetcheck.checks.observations import (
    Fact,
    Finding,
    Measurement,
    NotChecked,
    Observation,
    Skipped,
    Summary,
)
from fleetcheck.coordinator.judge.limits import breaches, unmatched
from fleetcheck.coordinator.report.model import Result, Status, headline, worst
from fleetcheck.coordinator.spec.model import Entry

# JSON's readers and writers give up on deep nesting, and would lose the whole report.
_DEEPEST_FACT = 30


def skipped(entry: Entry, reason: str) -> Result:
    return Result(name=entry.name, check=entry.kind, status="skip", summary=reason)


def status_of(findings: Iterable[Finding], otherwise: Status = "pass") -> Status:
    return worst([*(finding.severity for finding in findings), otherwise])


def with_findings(result: Result, more: Sequence[Finding]) -> Result:
    if not more:
        return result
    status = status_of(more, result.status)
    keeps_summary = status == result.status or (status == "warn" and result.summary)
    summary = result.summary if keeps_summary else summary_of(more, status)
    return replace(result, findings=(*result.findings, *more), status=status, summary=summary)


def soften(entry: Entry, findings: Iterable[Finding]) -> list[Finding]:
    """Apply the entry's `severity`, which softens failures and never errors."""
    return [replace(f, severity=entry.severity) if f.severity == "fail" else f for f in findings]


def summary_of(findings: Iterable[Finding], status: Status) -> str:
    """The first line of the first finding that gives this status."""
    return next((headline(f).partition("\n")[0] for f in findings if f.severity == status), "")


def _is_deep(value: object, levels: int = _DEEPEST_FACT) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    members = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deep(member, levels - 1) for member in members)


def judge_result(entry: Entry, observations: Sequence[Observation], seconds: float) -> Result:
    findings = soften(entry, (seen for seen in observations if isinstance(seen, Finding)))
    measurements = [seen for seen in observations if isinstance(seen, Measurement)]
    skip = next((seen for seen in observations if isinstance(seen, Skipped)), None)
    # Limits on what it never measured would be noise, unless the result would otherwise pass.
    complete = not skip and all(finding.severity == "warn" for finding in findings)
    for name, limits in entry.limits.items():
        for limit in limits:
            findings += soften(entry, breaches(name, limit, measurements))
            findings += unmatched(name, limit, measurements) if complete else ()
    status = status_of(findings, "skip" if skip else "pass")
    said = [seen.text for seen in observations if isinstance(seen, Summary)]
    if skip:
        said.append(skip.reason)
    if status in ("fail", "error") or not said:
        said.append(summary_of(findings, status))
    facts = {seen.name: seen.value for seen in observations if isinstance(seen, Fact)}
    not_checked = [seen for seen in observations if isinstance(seen, NotChecked)]
    for name in [name for name, value in facts.items() if _is_deep(value)]:
        del facts[name]
        not_checked.append(NotChecked(f"fact {name}", "it is nested too deeply to be recorded"))
    return Result(
        name=entry.name,
        check=entry.kind,
        status=status,
        seconds=round(seconds, 3),
        summary=said[-1],
        findings=tuple(findings),
        not_checked=tuple(not_checked),
        facts=facts,
        measurements=tuple(measurements),
    )
