"""Plots each measurement across the fleet, as inline SVG."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fleetcheck.checks.lib.text import counted, markup, some
from fleetcheck.checks.observations import Measurement
from fleetcheck.checks.units import show
from fleetcheck.coordinator.judge.figures import Series, slot_of
from fleetcheck.coordinator.judge.limits import describe
from fleetcheck.coordinator.report.codes import BAD_MEASUREMENT
from fleetcheck.coordinator.report.model import Report

_LEFT, _RIGHT, _TOP, _BOTTOM = 118, 372, 12, 118
# A check may time each of a model's thousand operations.
_MOST_ALIKE = 12
_MOST_PLOTS = 400
# Up to here, every point says what it is when pointed at.
_MOST_TITLED = 64
# Beyond it, the height of a plot would overflow.
_LARGEST = 1e300


@dataclass
class _Plot:
    group: str
    check: str
    series: Series
    # Each with its node's name.
    points: list[tuple[str, Measurement]] = field(default_factory=list)
    # The severity with which a point is blamed, by its position.
    blamed: dict[int, str] = field(default_factory=dict)

    def name_of(self, at: int) -> str:
        node, measured = self.points[at]
        return f"{node} GPU {measured.labels['gpu']}" if "gpu" in measured.labels else node


def _gather(report: Report) -> list[_Plot]:
    found: dict[tuple[str, str, Series], _Plot] = {}
    for node in report.nodes:
        for result in node.results:
            if result.ran_on not in (None, node.name):
                continue
            blamed = {f.subject: f.severity for f in result.findings if f.code in BAD_MEASUREMENT}
            for measured in result.measurements:
                key = node.group, result.name, slot_of(measured)[0]
                plot = found.get(key) or found.setdefault(key, _Plot(*key))
                if blamed and (severity := blamed.get(describe(measured.name, measured.labels))):
                    plot.blamed[len(plot.points)] = severity
                plot.points.append((node.name, measured))
    return sorted(found.values(), key=lambda plot: not plot.blamed)


def _svg(plot: _Plot, values: Sequence[float], middle: float) -> Iterator[str]:
    # At least 15% each way, so that noise looks like noise.
    low, high = min(*values, middle - abs(middle) * 0.15), max(*values, middle + abs(middle) * 0.15)

    def y(value: float) -> int:
        return round(_BOTTOM - (value - low) / ((high - low) or 1) * (_BOTTOM - _TOP))

    def x(at: int) -> int:
        return round(_LEFT + (at + 0.5) / len(values) * (_RIGHT - _LEFT))

    def dot(at: int, look: str, radius: int) -> str:
        title = markup(f"{plot.name_of(at)}: {show(values[at], plot.series.unit)}")
        place = f'cx="{x(at)}" cy="{y(values[at])}" r="{radius}"'
        return f'<circle class="{look}" {place}><title>{title}</title></circle>'

    yield '<svg viewBox="0 0 380 130" role="img" aria-label="The values, node by node">'
    for value, look in ((middle, "median"), (low, "bound"), (high, "bound")):
        if look == "median" or abs(y(value) - y(middle)) >= 11:
            yield f'<path class="{look}" d="M{_LEFT} {y(value)}H{_RIGHT}"/>'
            text = show(value, plot.series.unit)
            yield f'<text x="{_LEFT - 6}" y="{y(value) + 3}">{text}</text>'
    plain = [at for at in range(len(values)) if at not in plot.blamed]
    if len(values) <= _MOST_TITLED:
        yield from (dot(at, "point", 3) for at in plain)
    else:
        places = dict.fromkeys((x(at), y(values[at])) for at in plain)
        yield f'<path class="points" d="{"".join(f"M{a} {b}h0" for a, b in places)}"/>'
    yield from (dot(at, f"outlier {severity}", 5) for at, severity in plot.blamed.items())
    yield "</svg>"


def _figure(plot: _Plot, name_group: bool) -> Iterator[str]:
    series = plot.series
    values = [min(max(measured.value, -_LARGEST), _LARGEST) for _, measured in plot.points]
    title = f"{plot.check}: {describe(series.name, dict(series.labels))}"
    about = [plot.group * name_group, series.hardware, counted(len(values), "value")]
    about.append(f"{series.better} is better" if series.better else "")
    yield f"<figure><figcaption><b>{markup(title)}</b>"
    yield f'<span class="quiet">{markup("; ".join(filter(None, about)))}</span></figcaption>'
    if min(values) == max(values) and not plot.blamed:
        yield f'<p class="same">{"all " * (len(values) > 1)}{show(values[0], series.unit)}</p>'
    else:
        yield from _svg(plot, values, statistics.median_low(values))
        if plot.blamed:
            named = f"marked: {some([plot.name_of(at) for at in plot.blamed], 4)}"
        else:
            ends = (plot.name_of(values.index(end(values))) for end in (min, max))
            named = "lowest: {}; highest: {}".format(*ends)
        yield f'<p class="{"marked" if plot.blamed else "quiet"}">{markup(named)}</p>'
    yield "</figure>"


def plots(report: Report) -> Iterator[str]:
    """Those with a blamed point come first; plain readings are folded away."""
    everything = _gather(report)
    if not everything:
        return
    alike: Counter[tuple[str, str, str]] = Counter()
    kept = []
    for plot in everything:
        alike[key := (plot.group, plot.check, plot.series.name)] += 1
        if plot.blamed or alike[key] <= _MOST_ALIKE:
            kept.append(plot)
    first: list[str] = []
    folded: list[str] = []
    for plot in (kept := kept[:_MOST_PLOTS]):
        figures = first if plot.blamed or plot.series.better else folded
        figures.append("".join(_figure(plot, len(report.groups) > 1)))
    yield '<section id="plots"><h2>Measurements</h2><p class="quiet">One point for each node or '
    yield "GPU, in the order of their names. The dashed line is the median.</p>"
    yield f'<div class="plots">{"".join(first)}</div>'
    if folded:
        yield f"<details{'' if first else ' open'}><summary>{counted(len(folded), 'reading')}, "
        yield f'not compared</summary><div class="plots">{"".join(folded)}</div></details>'
    if more := len(everything) - len(kept):
        yield f'<p class="quiet">{more:,} more are not plotted; the grid has their values.</p>'
    yield "</section>"
