"""Performance figures: which are alike, and how far one may fall short of a reference."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fleetcheck.checks.observations import Better, Measurement
from fleetcheck.checks.units import Unit
from fleetcheck.coordinator.report.model import Result

# Fewer figures than this have no majority.
# In standard deviations, which are estimated from the median absolute deviation.
_SPREADS = 3.5 * 1.4826


class Series(NamedTuple):
    """What like figures share. Among one node's figures, `gpu` tells them apart."""

    name: str
    unit: Unit
    better: Better | None
    hardware: str
    labels: tuple[tuple[str, str], ...]


# One node's figure in a series: the series, and its `gpu`.
Slot = tuple[Series, str]
# By node, then by `gpu`.
Pool = dict[str, dict[str, Measurement]]


def slot_of(measured: Measurement) -> Slot:
    labels = dict(measured.labels)
    # A link between two GPUs is like the same link on other nodes, not like its neighbours.
    gpu = "" if "peer" in labels else labels.pop("gpu", "")
    own = tuple(sorted(labels.items()))
    return Series(measured.name, measured.unit, measured.better, measured.hardware, own), gpu


def figures(result: Result) -> Iterator[tuple[Slot, Measurement]]:
    return ((slot_of(measured), measured) for measured in result.measurements if measured.better)


def pools(results: Iterable[tuple[str, Result]]) -> dict[Series, Pool]:
    """One check's performance figures, from each node's result."""
    found: dict[Series, Pool] = {}
    for node, result in results:
        for (series, gpu), measured in figures(result):
            found.setdefault(series, {}).setdefault(node, {})[gpu] = measured
    return found


def values_of(pool: Mapping[str, Mapping[str, Measurement]]) -> list[float]:
    return [measured.value for own in pool.values() for measured in own.values()]


def loss(value: float, reference: float, better: Better | None) -> float:
    """How much worse the value is, in its own unit. A better one has a loss below zero."""
    return value - reference if better == "lower" else reference - value


@dataclass(frozen=True, slots=True)
class Reference:
    value: float
    # What it is, as in "the median of 32 like figures".
    origin: str
    # How far sound figures stray from it.
    spread: float = 0.0

    @classmethod
    def median_of(cls, values: Sequence[float], origin: str) -> Reference:
        middle = statistics.median(values)
        return cls(middle, origin, _SPREADS * statistics.median(abs(v - middle) for v in values))

    def tolerates(self, measured: Measurement, tolerance: float) -> bool:
        return loss(measured.value, self.value, measured.better) <= tolerance * abs(self.value)

    def accepts(self, measured: Measurement, tolerance: float) -> bool:
        within_spread = loss(measured.value, self.value, measured.better) <= self.spread
        return within_spread or self.tolerates(measured, tolerance)

    def gap(self, value: float) -> str:
        """Write `25% below`."""
        side = "above" if value > self.value else "below"
        return f"{abs(value / self.value - 1):,.0%} {side}" if self.value else side


@dataclass(frozen=True, slots=True)
class Suspect:
    """A figure that fell short once."""

    code: str
    node: str
    measured: Measurement
    reference: Reference
