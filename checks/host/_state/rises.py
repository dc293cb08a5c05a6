"""Finds how much error counters have risen, by remembering their last reading on the node.

A rise is reported for an hour. So a monitor shows it for several rounds, and one audit does not
hide it from another.
"""

from __future__ import annotations

import fcntl
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from fleetcheck.checks.lib.hardware.sysfs import read_text
from fleetcheck.checks.lib.machine_folder import machine_folder

_REPORT_SECONDS = 3600
# Since an older reading, a rise could be weeks old.
_MAX_READING_AGE_SECONDS = 25 * 3600


class Rise(NamedTuple):
    amount: int
    # From the reading before the first rise until now.
    seconds: float


@dataclass
class History:
    """Times are in seconds since 1970."""

    read_at: float = 0.0
    counters: dict[str, int] = field(default_factory=dict)
    # For each counter, its rises: the times of the readings before and after, and the amount.
    steps: dict[str, list[tuple[float, float, int]]] = field(default_factory=dict)

    def is_recent(self, now: float) -> bool:
        return 0 <= now - self.read_at <= _MAX_READING_AGE_SECONDS

    def add(self, counters: Mapping[str, int], now: float) -> dict[str, Rise]:
        """Take a new reading, and return the counters that rose recently."""
        earlier = self.counters if self.is_recent(now) else {}
        steps = {}
        for name, value in counters.items():
            # A counter that fell was cleared, and so is its past.
            if name in earlier and value >= earlier[name]:
                kept = [s for s in self.steps.get(name, ()) if now - s[1] <= _REPORT_SECONDS]
                new = [(self.read_at, now, value - earlier[name])] if value > earlier[name] else []
                if kept or new:
                    steps[name] = kept + new
        self.read_at, self.counters, self.steps = now, dict(counters), steps
        return {
            name: Rise(sum(step[2] for step in own), now - own[0][0]) for name, own in steps.items()
        }


@contextmanager
def remembered(kind: str, sysfs: Path) -> Iterator[History]:
    """This boot's history, locked. If it cannot be stored, it lasts only for this run."""
    boot = read_text(sysfs.parent / "proc/sys/kernel/random/boot_id")
    name = f"fleetcheck-{kind}-{os.geteuid()}-{zlib.crc32(os.fsencode(sysfs)):08x}.json"
    descriptor = _open_own(name)
    if descriptor is None:
        yield History()
        return
    with os.fdopen(descriptor, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        history = History()
        with suppress(ValueError, KeyError, TypeError):
            history = History(**json.load(file)[boot])
        yield history
        with suppress(OSError):
            file.truncate(0)
            os.pwrite(descriptor, json.dumps({boot: asdict(history)}).encode(), 0)


def _open_own(name: str) -> int | None:
    with suppress(OSError):
        descriptor = os.open(machine_folder() / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if os.fstat(descriptor).st_uid == os.geteuid():
            return descriptor
        os.close(descriptor)
    return None
