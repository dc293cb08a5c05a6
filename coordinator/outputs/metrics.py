"""The report as Prometheus gauges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from fleetcheck.checks.observations import Finding
from fleetcheck.coordinator.report.model import (
    EXIT_CODES,
    PASSING,
    STATUSES_WORST_FIRST,
    Report,
    Result,
)

HELP = {
    "run_success": "1 if the last audit passed its gate.",
    "run_status": "1 for the verdict of the last audit.",
    "run_duration_seconds": "How long the last audit took.",
    "last_run_timestamp_seconds": "When the last audit ended.",
    "group_success": "1 if the group passed its gate.",
    "group_expected_nodes": "How many nodes the group should have.",
    "group_present_nodes": "How many of the group's nodes were there and stayed.",
    "group_passing_nodes": "How many of the group's nodes passed.",
    "group_min_passing_nodes": "How many of the group's nodes must pass.",
    "node_success": "1 if the node passed, with or without warnings.",
    "node_status": "1 for the node's status.",
    "check_success": "1 if the check passed, with or without warnings. Absent if it was skipped.",
    "check_status": "1 for the check's status.",
    "check_duration_seconds": "How long the check ran.",
    "findings": "How many findings of this code and severity there are.",
}
_NODE_STATUSES = tuple(status for status in STATUSES_WORST_FIRST if status != "skip")
_ABSENT = ("node.missing", "node.lost")
_BATCH = 2000


class _Family:
    """Turns its samples into text in batches: as objects they take five times the memory."""

    def __init__(self, name: str, text: str) -> None:
        self._metric = Metric(name, text, "gauge")
        self._heading = self._generate()
        self._pieces = [self._heading]

    def collect(self) -> Iterator[Metric]:
        yield self._metric

    def _generate(self) -> str:
        return generate_latest(self).decode()  # type: ignore[arg-type, unused-ignore]

    def _flush(self) -> None:
        self._pieces.append(self._generate().removeprefix(self._heading))
        self._metric.samples.clear()

    def add(self, labels: Mapping[str, str], value: float) -> None:
        self._metric.add_sample(self._metric.name, dict(labels), float(value))
        if len(self._metric.samples) == _BATCH:
            self._flush()

    def pieces(self) -> list[str]:
        self._flush()
        return self._pieces


class _Gauges:
    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}

    def set(self, name: str, labels: Mapping[str, str], value: float) -> None:
        if name not in self._families:
            unit = name.removeprefix("measurement_").replace("_", " ")
            text = HELP.get(name, f"What the checks measured, as {unit}.")
            self._families[name] = _Family(f"fleetcheck_{name}", text)
        self._families[name].add(labels, value)

    def status(self, name: str, labels: Mapping[str, str], now: str, among: Iterable[str]) -> None:
        for status in among:
            self.set(name, {**labels, "status": status}, status == now)

    def findings(self, labels: Mapping[str, str], findings: Iterable[Finding]) -> None:
        for (code, severity), count in Counter((f.code, f.severity) for f in findings).items():
            about = {"node": "", "group": "", "check": "", **labels}
            self.set("findings", {**about, "code": code, "severity": severity}, count)

    def text(self) -> str:
        return "".join(piece for family in self._families.values() for piece in family.pieces())


def _add_result(gauges: _Gauges, labels: Mapping[str, str], result: Result) -> None:
    gauges.status("check_status", labels, result.status, STATUSES_WORST_FIRST)
    gauges.findings(labels, result.findings)
    if result.status != "skip":
        gauges.set("check_success", labels, result.status in PASSING)
        gauges.set("check_duration_seconds", labels, result.seconds)
    # Prometheus refuses a series given twice, and reads an empty label as none. The last one wins.
    series = {
        (m.name, m.unit, frozenset(pair for pair in m.labels.items() if pair[1])): m.value
        for m in result.measurements
    }
    for (name, unit, own), value in series.items():
        gauges.set(f"measurement_{unit.value}", {**dict(own), **labels, "measurement": name}, value)


def to_prometheus(report: Report) -> str:
    gauges = _Gauges()
    started = datetime.fromisoformat(report.started.replace("Z", "+00:00"))
    gauges.set("run_success", {}, report.passed)
    gauges.status("run_status", {}, report.verdict, EXIT_CODES)
    gauges.set("run_duration_seconds", {}, report.seconds)
    gauges.set("last_run_timestamp_seconds", {}, started.timestamp() + report.seconds)
    gauges.findings({}, report.findings)
    present = Counter(
        n.group for n in report.nodes if all(f.code not in _ABSENT for f in n.findings)
    )
    for group in report.groups:
        labels = {"group": group.name}
        gauges.set("group_success", labels, group.verdict == "pass")
        gauges.set("group_expected_nodes", labels, group.expected)
        gauges.set("group_present_nodes", labels, present[group.name])
        gauges.set("group_passing_nodes", labels, group.passing)
        gauges.set("group_min_passing_nodes", labels, group.min_passing)
        gauges.findings(labels, group.findings)
    for node in report.nodes:
        labels = {"node": node.name, "group": node.group}
        gauges.set("node_success", labels, node.status in PASSING)
        gauges.status("node_status", labels, node.status, _NODE_STATUSES)
        gauges.findings(labels, node.findings)
        for result in node.results:
            _add_result(gauges, {**labels, "check": result.name}, result)
    return gauges.text()
