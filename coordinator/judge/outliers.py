"""Holds each performance figure against those of like hardware in its group, and on its node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fleetcheck.checks.lib.text import some
from fleetcheck.checks.observations import Measurement, NotChecked
from fleetcheck.coordinator.judge.figures import Pool, Reference, Suspect, pools, values_of
from fleetcheck.coordinator.report.model import MIN_PEERS, TOO_FEW, Result
from fleetcheck.coordinator.spec.model import Entry
from fleetcheck.coordinator.spec.policy import Compare

CODE = "fleet.outlier"
_TOO_WIDE = "beyond `tolerance`, but its peers vary too widely to blame it"


def outliers(
    entry: Entry, results: Mapping[str, Result], compare: Compare
) -> Iterator[Suspect | tuple[str, NotChecked]]:
    """`results` is by node. Yields the suspects, and what could not be judged on which node."""
    if compare.outliers == "off":
        return
    unjudged: dict[tuple[str, str], dict[str, None]] = {}
    # Copies of a `once` result are one sample, with nothing to be held against.
    for series, pool in pools((n, r) for n, r in results.items() if r.ran_on is None).items():
        if compare.ignores(entry.name, series.name):
            continue
        for found in _judge_pool(pool, compare.tolerance):
            if isinstance(found, Suspect):
                yield found
            else:
                unjudged.setdefault(found, {})[series.name] = None
    for (node, reason), names in unjudged.items():
        yield node, NotChecked(f"outliers in {some(list(names))}", reason)


def _judge_pool(pool: Pool, tolerance: float) -> Iterator[Suspect | tuple[str, str]]:
    values = values_of(pool)
    if len(values) < MIN_PEERS:
        yield from ((node, TOO_FEW) for node in pool)
        return
    peers = "nodes" if len(values) == len(pool) else "GPUs"
    fleet = Reference.median_of(values, f"the median of {len(values):,} like {peers}")
    for node, own in pool.items():
        references = [fleet, *_within_node(own)]
        for measured in own.values():
            if broken := next((r for r in references if not r.accepts(measured, tolerance)), None):
                yield Suspect(CODE, node, measured, broken)
            elif not fleet.tolerates(measured, tolerance):
                yield node, _TOO_WIDE


def _within_node(own: Mapping[str, Measurement]) -> Iterator[Reference]:
    if len(own) >= MIN_PEERS:
        values = [measured.value for measured in own.values()]
        yield Reference.median_of(values, f"the median of this node's {len(own)} GPUs")
