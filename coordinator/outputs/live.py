"""What the monitor's page shows beside the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fleetcheck.coordinator.report.model import STATUSES_WORST_FIRST

TIMELINE_SECONDS = 7 * 86400.0
_DRAWN: Sequence[str] = STATUSES_WORST_FIRST[::-1]
_STRIP_WIDTH = 300
# A fault of one round must still be visible in a strip of days.
_MIN_FAULT_WIDTH = 5


class Notice(NamedTuple):
    """A problem of the monitor itself. Without a text, there is none."""

    title: str
    text: str


class Quarantined(NamedTuple):
    since: str
    reason: str
    # Why it has not been released, if that is known.
    waiting: str = ""


class Event(NamedTuple):
    at: float
    # The status that the node or one of its checks took, or what was done to it.
    what: str
    detail: str = ""
    # When that status ended. None while it lasts.
    ended: float | None = None


class Bar(NamedTuple):
    status: str
    x: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Live:
    # Differs for each page that the monitor renders.
    version: str = ""
    now: float = 0.0
    notices: Sequence[Notice] = ()
    quarantined: Mapping[str, Quarantined] = field(default_factory=dict)
    # By node, oldest first.
    timelines: Mapping[str, Sequence[Event]] = field(default_factory=dict)

    strip_width = _STRIP_WIDTH

    @cached_property
    def strip_start(self) -> float:
        """All strips share it, so that faults at the same time line up."""
        first = min((events[0].at for events in self.timelines.values() if events), default=0)
        return min(max(first, self.now - TIMELINE_SECONDS), self.now - 1)

    def strip(self, node: str) -> list[Bar]:
        """The node's statuses over time. The worst are last, so that they are drawn on top."""
        bars = []
        for event in self.timelines.get(node, ()):
            if event.what in _DRAWN:
                left, right = self._x(event.at), self._x(event.ended or self.now)
                width = max(right - left, 0 if event.what == "pass" else _MIN_FAULT_WIDTH)
                bars.append(Bar(event.what, min(left, _STRIP_WIDTH - width), width))
        return sorted(dict.fromkeys(bars), key=lambda bar: _DRAWN.index(bar.status))

    def _x(self, at: float) -> int:
        share = (at - self.strip_start) / (self.now - self.strip_start)
        return round(min(max(share, 0), 1) * _STRIP_WIDTH)
