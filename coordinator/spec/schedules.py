"""The spec's `schedules`: when the monitor runs the checks above its own level."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from fleetcheck.checks.base import Level
from fleetcheck.checks.lib.text import shortened
from fleetcheck.checks.units import Parsed
from fleetcheck.coordinator.spec.policy import Strict

_MAX_CRON_LENGTH = 500


def _next_time(cron: str, after: float) -> float:
    from croniter import croniter

    times = croniter(cron, datetime.fromtimestamp(after))
    # When clocks go back, a later local time can be an earlier moment.
    while (moment := times.get_next(datetime).timestamp()) <= after:
        pass
    return float(moment)


def _parse_cron(value: object) -> str:
    words = value.split() if isinstance(value, str) else []
    cron = " ".join(words)
    advice = 'write minute, hour, day, month and weekday, as in "0 3 * * *"'
    # Programs disagree on where a sixth field, for seconds, stands.
    if len(cron) > _MAX_CRON_LENGTH or len(words) != (1 if cron.startswith("@") else 5):
        raise ValueError(f"{shortened(repr(value), 60)} does not have five fields; {advice}")
    try:
        _next_time(cron, time.time())
    except ValueError:
        raise ValueError(f"{cron!r} is not a time that ever comes; {advice}") from None
    return cron


@dataclass(frozen=True, kw_only=True)
class Schedule(Strict):
    """A run that `serve` starts at set times, beside its regular rounds."""

    name: str
    """Shown in the log and in the report."""
    cron: Annotated[str, Parsed(_parse_cron, "cron")]
    """When it starts, in the monitor's local time: five fields as in crontab, or `@daily` and the
    like."""
    level: Level
    """It runs the checks up to this level."""

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise ValueError("a schedule needs a `name`")

    def runs(self, level: Level) -> bool:
        return level.depth <= self.level.depth

    def next_time(self, after: float) -> float:
        return _next_time(self.cron, after)
