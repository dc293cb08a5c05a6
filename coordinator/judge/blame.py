"""Decides about a result's suspect figures, given a second run of its check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fleetcheck.checks.observations import Finding, Measurement, Severity
from fleetcheck.checks.units import show
from fleetcheck.coordinator.judge import outliers, regressions
from fleetcheck.coordinator.judge.figures import Suspect, figures, loss, slot_of
from fleetcheck.coordinator.judge.limits import describe
from fleetcheck.coordinator.judge.result import soften, with_findings
from fleetcheck.coordinator.report.model import PASSING, Result
from fleetcheck.coordinator.spec.model import Entry
from fleetcheck.coordinator.spec.policy import Compare

_HINTS = {
    outliers.CODE: "look for other load, throttling (`gpu_health`) or a slow link on this node",
    regressions.CODE: "`fleetcheck diff` on the two reports shows what else has changed",
}


def needs_second_run(entry: Entry, result: Result) -> bool:
    """Pairs have already met again, and a device that failed is not put under load once more."""
    return result.status in PASSING and not entry.check.paired


def blame(
    entry: Entry,
    result: Result,
    suspects: Sequence[Suspect],
    again: Result | None,
    compare: Compare,
) -> Result:
    """A suspect figure gives way to a better second one, and is blamed if that falls short too."""
    second = dict(figures(again)) if again else {}
    better: dict[int, Measurement] = {}
    findings = []
    for suspect in suspects:
        best = first = suspect.measured
        repeat = second.get(slot_of(first))
        if repeat and loss(repeat.value, first.value, first.better) < 0:
            better[id(first)] = best = repeat
        if not suspect.reference.accepts(best, compare.tolerance):
            rule = compare.outliers if suspect.code == outliers.CODE else compare.regressions
            severity: Severity = "fail" if rule == "fail" and entry.severity == "fail" else "warn"
            note = "; measured twice" if repeat else ""
            if not repeat and not entry.check.paired:
                note = f"; measured once, {_why_once(again)}"
                severity = "error" if severity == "fail" and result.status in PASSING else "warn"
            findings.append(_finding(suspect, best, severity, note))
    if again:
        # A wrong answer counts whenever it is seen. Its limits were judged the first time.
        known = {(finding.code, finding.subject) for finding in result.findings}
        findings += [
            finding
            for finding in again.findings
            if finding.severity == "fail"
            and not finding.code.startswith("limit.")
            and (finding.code, finding.subject) not in known
        ]
        measurements = tuple(better.get(id(m), m) for m in result.measurements)
        result = replace(result, measurements=measurements, measured_again=True)
    return with_findings(result, soften(entry, findings))


def _why_once(again: Result | None) -> str:
    if again is None:
        return "as the check did not pass"
    said = f" ({again.summary})" if again.status != "pass" and again.summary else ""
    return f"as a second run gave no such figure{said}"


def _finding(suspect: Suspect, best: Measurement, severity: Severity, note: str) -> Finding:
    reference, unit = suspect.reference, best.unit
    return Finding(
        suspect.code,
        severity=severity,
        subject=describe(best.name, best.labels),
        message=f"is {show(best.value, unit)}, {reference.gap(best.value)} {reference.origin} "
        f"({show(reference.value, unit)}){note}",
        hint=_HINTS[suspect.code],
    )
