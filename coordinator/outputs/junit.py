"""The report as JUnit XML: a suite for each node, a case for each check, and one for the gate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape

from fleetcheck.checks.lib.text import printable, printable_lines
from fleetcheck.checks.observations import Finding
from fleetcheck.checks.units import show
from fleetcheck.coordinator.judge.limits import describe
from fleetcheck.coordinator.judge.result import status_of
from fleetcheck.coordinator.report.causes import scope, tally
from fleetcheck.coordinator.report.model import NodeReport, Report, Result, Status, headline

_ELEMENTS = {"fail": "failure", "error": "error"}


@dataclass(frozen=True)
class _Case:
    name: str
    status: Status
    summary: str
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    seconds: float = 0.0


def _attributes(**values: object) -> str:
    return "".join(f' {key}="{escape(printable(str(value)))}"' for key, value in values.items())


def _text(lines: Iterable[str]) -> str:
    return escape(printable_lines("\n".join(lines)), quote=False)


def _explained(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        yield f"{finding.severity} {finding.code}: {headline(finding)}"
        if finding.hint:
            yield f"  fix: {finding.hint}"


def _case(case: _Case, classname: str) -> str:
    inner, output = "", [case.summary, *_explained(case.findings), *case.notes]
    if element := _ELEMENTS.get(case.status):
        code = next((f.code for f in case.findings if f.severity == case.status), case.status)
        opening = element + _attributes(message=case.summary, type=code)
        inner = f"<{opening}>{_text(_explained(case.findings))}</{element}>"
        output = list(case.notes)
    elif case.status == "skip":
        inner, output = f"<skipped{_attributes(message=case.summary)}/>", []
    if any(output):
        inner += f"<system-out>{_text(filter(None, output))}</system-out>"
    about = _attributes(classname=classname, name=case.name, time=f"{case.seconds:.3f}")
    return f"  <testcase{about}>{inner}</testcase>\n"


def _counts(statuses: Counter[Status]) -> str:
    return _attributes(
        tests=statuses.total(),
        failures=statuses["fail"],
        errors=statuses["error"],
        skipped=statuses["skip"],
    )


def _result_case(result: Result) -> _Case:
    notes = [f"not checked: {part.subject}: {part.reason}" for part in result.not_checked]
    notes += [
        f"{describe(m.name, m.labels)}: {show(m.value, m.unit)}"
        for m in result.measurements
        if m.better
    ]
    return _Case(result.name, result.status, result.summary, result.findings, notes, result.seconds)


def _node_cases(node: NodeReport) -> list[_Case]:
    cases = [_result_case(result) for result in node.results]
    if node.findings:
        # No check can have this name.
        summary = headline(node.findings[0])
        cases.append(_Case("(node)", status_of(node.findings), summary, node.findings))
    return cases


def _gate_cases(report: Report) -> list[_Case]:
    """These make a run that checked nothing, or lacks nodes, fail in CI too."""
    summary = f"{tally(report)} ({scope(report)})"
    cases = [_Case("verdict", report.verdict, summary, report.findings)]
    for group in report.groups:
        summary = f"{group.passing} of {group.expected} pass, {group.min_passing} needed"
        cases.append(_Case(f"group {group.name}", group.verdict, summary, group.findings))
    return cases


def _suites(report: Report) -> Iterator[tuple[str, str, list[_Case]]]:
    yield "(gate)", "(gate)", _gate_cases(report)
    for node in report.nodes:
        yield node.name, f"{node.group}.{node.name}", _node_cases(node)


def render(report: Report) -> str:
    total: Counter[Status] = Counter()
    parts = []
    for name, classname, cases in _suites(report):
        statuses = Counter(case.status for case in cases)
        total += statuses
        times = _attributes(
            time=f"{sum(case.seconds for case in cases):.3f}",
            timestamp=report.started.removesuffix("Z"),
        )
        body = "".join(_case(case, classname) for case in cases)
        opening = f"testsuite{_attributes(name=name)}{_counts(statuses)}{times}"
        parts.append(f" <{opening}>\n{body} </testsuite>\n")
    about = _attributes(name=report.name, time=f"{report.seconds:.3f}") + _counts(total)
    head = f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites{about}>\n'
    return "".join([head, *parts, "</testsuites>\n"])
