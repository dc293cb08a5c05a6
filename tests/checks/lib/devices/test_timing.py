import itertools
from types import SimpleNamespace

import pytest

from fleetcheck.checks.lib.devices import timing


class Queue:
    """A device whose work takes time only when it is waited for, on a clock of its own."""

    def __init__(self):
        self.now = self.queued = 0.0

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0.0


def test_a_slow_start_and_a_stall_do_not_move_the_figure(monkeypatch):
    device, calls = Queue(), itertools.count()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: device.now))

    def work():
        device.queued += {0: 30.0, 1: 0.05, 2: 0.05, 400: 0.2}.get(next(calls), 0.001)

    assert timing.median_seconds(work, device, budget=1.0) == pytest.approx(0.001)
    assert 31 <= device.now < 31.1
