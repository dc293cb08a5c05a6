"""Times work on a device: warm-up first, synchronized, and the median of several samples."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable

from fleetcheck.checks.lib.devices.selection import Device

# Long enough that the synchronization at the end of a sample is negligible.
SAMPLE_SECONDS = 0.02
_MAX_CALLS = 1 << 14
_WARM_UP_SHARE = 0.25


def seconds_of(work: Callable[[], object], device: Device, calls: int = 1) -> float:
    """The mean time of one call, over `calls` calls in a row."""
    device.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    device.synchronize()
    return max(time.perf_counter() - started, 1e-9) / calls


def calls_to_fill(seconds: float, call_seconds: float) -> int:
    return min(max(math.ceil(seconds / call_seconds), 1), _MAX_CALLS)


def median_seconds(
    work: Callable[[], object],
    device: Device,
    *,
    budget: float = 1.0,
    min_samples: int = 3,
    max_calls: int = _MAX_CALLS,
    after_sample: Callable[[], None] = lambda: None,
) -> float:
    """The median time of one call, measured in about `budget` seconds.

    The first call, which loads kernels, is outside the budget. The first quarter of the budget
    lets an idle GPU raise its clocks, and is not counted either. `after_sample` is not timed, and
    runs after at most `max_calls` calls.
    """

    def sample(calls: int) -> float:
        seconds = seconds_of(work, device, calls)
        after_sample()
        return seconds

    sample(1)
    started, calls = time.perf_counter(), 1
    while True:
        calls = min(calls_to_fill(min(SAMPLE_SECONDS, budget / 10), sample(calls)), max_calls)
        if time.perf_counter() - started >= budget * _WARM_UP_SHARE:
            break
    samples: list[float] = []
    while len(samples) < min_samples or time.perf_counter() - started < budget:
        samples.append(sample(calls))
    return statistics.median(samples)
