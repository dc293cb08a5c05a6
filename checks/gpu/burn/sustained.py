"""Keeps a device multiplying for a long time, and checks every product."""

from __future__ import annotations

import statistics
import threading
import time
from typing import Any

from fleetcheck.checks.gpu._workloads.product import Product
from fleetcheck.checks.lib.devices.timing import calls_to_fill, seconds_of
from fleetcheck.checks.lib.devices.workload import using

_WINDOWS, _LONGEST_WINDOW_SECONDS = 20, 1.0
_FEWEST_WINDOWS_FOR_DECAY = 8


class Load(threading.Thread):
    """One thread a device, so that all of a node's GPUs draw power and make heat at once."""

    def __init__(self, product: Product, duration: float) -> None:
        # A thread that is stuck in the driver must not keep the process alive.
        super().__init__(daemon=True)
        self.product, self._duration = product, duration
        self.cancel = threading.Event()
        # Operations a second in each window of time.
        self.speeds: list[float] = []
        self.fault: str | None = None
        self.error: BaseException | None = None
        self.finished = False
        self.last_progress = time.monotonic()
        self._expected: Any = None
        self._differing: Any = None

    def prepare(self) -> None:
        """Verify a first product, which the later ones must equal bit for bit."""
        import torch

        product = self.product
        product.run()
        self.fault = product.fault()
        self._expected = product.result.clone()
        self._differing = torch.zeros_like(product.result[0, 0], dtype=torch.int64)
        for _ in range(3):
            product.run()
            # Some libraries add in an order that varies. Then only the error bound can judge.
            if not self.fault and not product.result.equal(self._expected):
                self.fault, self._expected = product.fault(), None
                return

    def run(self) -> None:
        try:
            with using(self.product.device):
                self._keep_going()
            self.finished = not self.cancel.is_set()
        except Exception as error:
            self.error = error

    def _keep_going(self) -> None:
        product, started = self.product, time.monotonic()
        window, calls = min(self._duration / _WINDOWS, _LONGEST_WINDOW_SECONDS), 1
        while not self.fault and not self.cancel.is_set():
            seconds = seconds_of(self._multiply_and_compare, product.device, calls)
            self.speeds.append(product.operations / seconds)
            self.last_progress = time.monotonic()
            elapsed = self.last_progress - started
            if self._expected is not None and (count := int(self._differing)):
                self.fault = (
                    f"{count:,} differed from the verified first one within {elapsed:.0f} s"
                )
            elif self._expected is None or elapsed >= self._duration:
                # On the host, since a device that has died reports no differences either.
                self.fault = product.fault()
            if elapsed >= self._duration:
                return
            calls = calls_to_fill(window, seconds)

    def _multiply_and_compare(self) -> None:
        self.product.result.zero_()
        self.product.run()
        if self._expected is not None:
            self._differing += (self.product.result != self._expected).any()


def decay(speeds: list[float]) -> float | None:
    """The share of its early speed that a device no longer reaches, even once, near the end."""
    if len(speeds) < _FEWEST_WINDOWS_FOR_DECAY:
        return None
    quarter = len(speeds) // 4
    # The first window is a single call, at the clocks of a cold GPU.
    return max(1 - max(speeds[-quarter:]) / statistics.median(speeds[1 : quarter + 1]), 0.0)
