"""Applies the spec's waivers to a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from fnmatch import fnmatchcase

from fleetcheck.checks.observations import Finding
from fleetcheck.coordinator.judge.result import status_of, summary_of
from fleetcheck.coordinator.report.model import Result
from fleetcheck.coordinator.spec.node_patterns import matches
from fleetcheck.coordinator.spec.policy import Waiver


def waive(result: Result, node: str, waivers: Sequence[Waiver], today: date) -> Result:
    """Safe to call twice: the second call changes only findings that were added in between."""
    if result.status != "fail":
        return result
    matching = [
        waiver
        for waiver in waivers
        if waiver.check in (None, result.name, result.check) and matches(node, waiver.nodes)
    ]
    findings = tuple(_waived(finding, matching, today) for finding in result.findings)
    if findings == result.findings:
        return result
    status = status_of(findings)
    changed = [new for new, old in zip(findings, result.findings, strict=True) if new != old]
    summary = summary_of([*changed, *findings], status)
    return replace(result, findings=findings, status=status, summary=summary)


def _waived(finding: Finding, waivers: Sequence[Waiver], today: date) -> Finding:
    covering = [w for w in waivers if w.code is None or fnmatchcase(finding.code, w.code)]
    if finding.severity != "fail" or not covering:
        return finding
    waiver = max(covering, key=lambda each: each.expires)
    valid = today <= waiver.expires
    when = "waived until" if valid else "its waiver expired on"
    note = f" ({when} {waiver.expires}: {' '.join(waiver.reason.split())})"
    first, newline, rest = finding.message.partition("\n")
    message = f"{first.removesuffix(note)}{note}{newline}{rest}"
    return replace(finding, severity="warn" if valid else "fail", message=message)
