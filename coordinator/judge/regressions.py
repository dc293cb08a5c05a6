"""Holds each performance figure against a saved good run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fleetcheck.checks.lib.text import some
from fleetcheck.checks.observations import Measurement, NotChecked
from fleetcheck.coordinator.judge.figures import (
    Pool,
    Reference,
    Series,
    Suspect,
    figures,
    loss,
    pools,
    values_of,
)
from fleetcheck.coordinator.report.model import PASSING, Report, Result
from fleetcheck.coordinator.spec.model import Entry
from fleetcheck.coordinator.spec.policy import Compare

CODE = "fleet.regression"
_LACKING = "the baseline has no such figure from a passing check on like hardware"


class Baseline:
    """The figures of a report's passing results."""

    def __init__(self, report: Report) -> None:
        # How many figures of this run have been held against it.
        self.compared = 0
        self._results: dict[tuple[str, str], list[tuple[str, str, Result]]] = {}
        for node in report.nodes:
            for result in node.results:
                if result.status in PASSING and result.measurements:
                    same_check = self._results.setdefault((result.name, result.check), [])
                    same_check.append((node.group, node.name, result))

    def regressions(
        self, group: str, entry: Entry, results: Mapping[str, Result], compare: Compare
    ) -> Iterator[Suspect | tuple[str, NotChecked]]:
        """`results` is by node. Yields the suspects, and what could not be judged on which node."""
        if compare.regressions == "off":
            return
        before = self._pools(group, entry, results)
        medians = {
            series: Reference.median_of(values_of(pool), "the baseline's median of like hardware")
            for series, pool in before.items()
        }
        for node, result in results.items():
            lacking: dict[str, None] = {}
            for (series, gpu), measured in figures(result):
                if compare.ignores(entry.name, series.name):
                    continue
                if series not in before:
                    lacking[series.name] = None
                    continue
                self.compared += 1
                own = before[series].get(node, {}).get(gpu)
                reference = _reference(own, medians[series], compare.tolerance)
                if not reference.accepts(measured, compare.tolerance):
                    yield Suspect(CODE, node, measured, reference)
            if lacking:
                yield node, NotChecked(f"regressions in {some(list(lacking))}", _LACKING)

    def _pools(self, group: str, entry: Entry, nodes: Mapping[str, Result]) -> dict[Series, Pool]:
        """Another group's check of this name may have other options, so it is the last resort."""
        same_check = self._results.get((entry.name, entry.kind), [])
        related = [(node, r) for at, node, r in same_check if at == group or node in nodes]
        return pools(related or [(node, result) for _, node, result in same_check])


def _reference(own: Measurement | None, median: Reference, tolerance: float) -> Reference:
    if own is None:
        return median
    # A lucky figure in the baseline is no standard to hold a node to; a truly faster node's is.
    if 0 < loss(median.value, own.value, own.better) <= tolerance * abs(median.value):
        return Reference(median.value, median.origin)
    return Reference(own.value, "its own in the baseline")
