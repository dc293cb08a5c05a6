"""Chooses the plots of the HTML page and computes their coordinates. plots.html draws them."""

from __future__ import annotations

import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetcheck.checks.units import show
from fleetcheck.coordinator.judge.series import Series, describe, series_and_gpu
from fleetcheck.coordinator.report.codes import BAD_MEASUREMENT
from fleetcheck.coordinator.report.model import Report

_LEFT, _RIGHT, _TOP, _BOTTOM = 118, 372, 12, 118
_LABEL_HEIGHT = 11
# The axis reaches at least this far from the median, so that noise looks small.
_MIN_AXIS_SHARE = 0.15
# A check may time each of a model's thousand operations.
_MAX_PLOTS_PER_NAME = 12
_MAX_PLOTS = 400
_MAX_POINTS_WITH_TOOLTIP = 64
# Larger values would overflow when the axis is computed.
_MAX_VALUE = 1e300


class Line(NamedTuple):
    style: str
    y: int
    label: str


class Point(NamedTuple):
    x: int
    y: int
    label: str
    # That of the finding about this value, if there is one.
    severity: str | None


class Chart(NamedTuple):
    lines: list[Line]
    points: list[Point]
    # Drawn as one path, without tooltips, to keep the page small.
    small_points: list[tuple[int, int]]
    left: int = _LEFT
    right: int = _RIGHT


@dataclass
class Plot:
    # Empty if the report has only one group.
    group: str
    check: str
    series: Series
    values: list[float] = field(default_factory=list)
    # The node or GPU of each value.
    names: list[str] = field(default_factory=list)
    # For each value that has a finding, by index: the finding's severity.
    marked: dict[int, str] = field(default_factory=dict)

    @property
    def marked_names(self) -> list[str]:
        return [self.names[index] for index in self.marked]

    def chart(self) -> Chart:
        values, unit = self.values, self.series.unit
        median = statistics.median_low(values)
        margin = abs(median) * _MIN_AXIS_SHARE
        low, high = min(*values, median - margin), max(*values, median + margin)

        def y(value: float) -> int:
            return round(_BOTTOM - (value - low) / ((high - low) or 1) * (_BOTTOM - _TOP))

        def position(index: int) -> tuple[int, int]:
            return round(_LEFT + (index + 0.5) / len(values) * (_RIGHT - _LEFT)), y(values[index])

        def point(index: int) -> Point:
            label = f"{self.names[index]}: {show(values[index], unit)}"
            return Point(*position(index), label, self.marked.get(index))

        lines = [
            Line(style, y(value), show(value, unit))
            for style, value in (("median", median), ("bound", low), ("bound", high))
            if style == "median" or abs(y(value) - y(median)) >= _LABEL_HEIGHT
        ]
        normal = [index for index in range(len(values)) if index not in self.marked]
        if len(values) <= _MAX_POINTS_WITH_TOOLTIP:
            return Chart(lines, [*map(point, [*normal, *self.marked])], [])
        return Chart(lines, [*map(point, self.marked)], [*dict.fromkeys(map(position, normal))])


class Plots(NamedTuple):
    # Those with a marked point, then other performance measurements.
    main: list[Plot]
    # Readings that are not compared, shown on a click.
    folded: list[Plot]
    omitted: int


def choose_plots(report: Report) -> Plots:
    all_plots = sorted(_all_plots(report), key=lambda plot: not plot.marked)
    per_name: Counter[tuple[str, str, str]] = Counter()
    main: list[Plot] = []
    folded: list[Plot] = []
    for plot in all_plots:
        per_name[key := (plot.group, plot.check, plot.series.name)] += 1
        has_room = len(main) + len(folded) < _MAX_PLOTS
        if has_room and (plot.marked or per_name[key] <= _MAX_PLOTS_PER_NAME):
            (main if plot.marked or plot.series.better else folded).append(plot)
    return Plots(main, folded, len(all_plots) - len(main) - len(folded))


def _all_plots(report: Report) -> list[Plot]:
    plots: dict[tuple[str, str, Series], Plot] = {}
    for node in report.nodes:
        group = node.group if len(report.groups) > 1 else ""
        for result in node.results:
            if result.ran_on not in (None, node.name):
                continue
            bad = {f.subject: f.severity for f in result.findings if f.code in BAD_MEASUREMENT}
            for measured in result.measurements:
                key = group, result.name, series_and_gpu(measured)[0]
                plot = plots.get(key) or plots.setdefault(key, Plot(*key))
                if bad and (severity := bad.get(describe(measured.name, measured.labels))):
                    plot.marked[len(plot.values)] = severity
                gpu = measured.labels.get("gpu")
                plot.names.append(node.name if gpu is None else f"{node.name} GPU {gpu}")
                plot.values.append(min(max(measured.value, -_MAX_VALUE), _MAX_VALUE))
    return list(plots.values())
