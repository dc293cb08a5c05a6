"""Applies the spec's waivers to a result."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from fnmatch import fnmatchcase

from fleetcheck.checks.observations import Finding
from fleetcheck.coordinator.judge.result import status_of, summary_of
from fleetcheck.coordinator.report.model import Result
from fleetcheck.coordinator.spec.node_patterns import matches
from fleetcheck.coordinator.spec.policy import Waiver

# A GPU in a finding's subject, by PCI address or by index.
_GPU = re.compile(r"\bGPU ([0-9a-f]+:[0-9a-f:.]+|\d+)", re.IGNORECASE)
_NOTE = re.compile(r" \((?:waived until|its waiver expired on) \d{4}-\d\d-\d\d: .*\)(?=\n|$)")
# With these, the GPU is sound: it is not the one that the spec wants, or software is at fault.
_SOUND_GPU_CODES = ("gpus.model", "gpus.arch", "gpus.memory", "gpus.in_use")
_SOUND_GPU_ACTIONS = ("fix_spec", "fix_software", "replace_file", "restart_server")


def waivers_for(name: str, kind: str, node: str, waivers: Sequence[Waiver]) -> list[Waiver]:
    return [w for w in waivers if w.check in (None, name, kind) and matches(node, w.nodes)]


def named_gpus(subject: str) -> list[str]:
    return _GPU.findall(subject)


def failed_gpus(result: Result) -> tuple[str, ...]:
    """The GPUs that have a fault, although a waiver or `severity: warn` lets the result pass."""
    return tuple(
        gpu
        for f in result.findings
        if f.excused and f.code not in _SOUND_GPU_CODES and f.action not in _SOUND_GPU_ACTIONS
        for gpu in named_gpus(f.subject)
    )


def waive(result: Result, node: str, waivers: Sequence[Waiver], today: date) -> Result:
    """Safe to call twice: the second call changes only findings that were added in between."""
    if result.status != "fail":
        return result
    matching = waivers_for(result.name, result.check, node, waivers)
    findings = tuple(_waived(finding, matching, today) for finding in result.findings)
    if findings == result.findings:
        return result
    status = status_of(findings)
    changed = [new for new, old in zip(findings, result.findings, strict=True) if new != old]
    summary = summary_of([*changed, *findings], status)
    return replace(result, findings=findings, status=status, summary=summary)


def unwaive(result: Result) -> Result:
    """The result as it was before `waive`."""
    findings = tuple(
        replace(f, severity="fail", excused=False, message=_NOTE.sub("", f.message, count=1))
        if (f.excused or f.severity == "fail") and _NOTE.search(f.message)
        else f
        for f in result.findings
    )
    if findings == result.findings:
        return result
    return replace(result, findings=findings, status="fail", summary=summary_of(findings, "fail"))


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
    return replace(finding, severity="warn" if valid else "fail", message=message, excused=valid)
