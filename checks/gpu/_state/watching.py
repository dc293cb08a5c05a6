"""Reads a GPU's state from another thread while the GPU is under load."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from fleetcheck.checks.lib.hardware.gpu import Gpu
from fleetcheck.checks.lib.hardware.nvml import NvmlError, open_nvml

Reading = TypeVar("Reading")

_JOIN_SECONDS = 5.0


@contextmanager
def watching(
    gpu: Gpu | None, read: Callable[[Gpu], Reading | None], every: float
) -> Iterator[list[Reading]]:
    """Yield a list that gains readings until the block ends. Without a GPU it stays empty."""
    readings: list[Reading] = []
    if gpu is None:
        yield readings
        return
    stop = threading.Event()

    def watch() -> None:
        # If the GPU is lost, the workload fails too and reports it.
        with suppress(NvmlError):
            while True:
                if (reading := read(gpu)) is not None:
                    readings.append(reading)
                if stop.wait(every):
                    return

    thread = threading.Thread(target=watch, daemon=True)
    with ExitStack() as stack:
        # Starting NVML anew for each reading would take too long on a node with many GPUs.
        if gpu.vendor == "nvidia":
            with suppress(NvmlError):
                stack.enter_context(open_nvml())
        thread.start()
        stack.callback(thread.join, _JOIN_SECONDS)
        stack.callback(stop.set)
        yield readings
