"""The `memory` kind."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fleetcheck.checks.base import CodeInfo, Host
from fleetcheck.checks.gpu.memory.pattern import PatternTest
from fleetcheck.checks.lib.devices.selection import ComputingCheck, Device, describe_devices
from fleetcheck.checks.lib.devices.timing import median_seconds
from fleetcheck.checks.lib.devices.workload import (
    WORKLOAD_CODES,
    copy_to,
    describe_difference,
    on_each,
    power_of_two_below,
    random_words,
    require_buffer,
    require_positive,
    wrong_result,
)
from fleetcheck.checks.lib.text import counted
from fleetcheck.checks.observations import Measurement, NotChecked, Observation, Step, Summary
from fleetcheck.checks.units import Bytes, Seconds, Unit, show

# Much larger than the caches.
_GPU_COPY_BYTES, _CPU_COPY_BYTES = 512 << 20, 256 << 20
_SHARE_OF_OWN_MEMORY = 0.9
# For memory that the host or other processes need too.
_SHARE_OF_SHARED_MEMORY, _MAX_CPU_BYTES = 0.25, 512 << 20
_ALLOCATE_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Memory(ComputingCheck):
    """Measures each GPU's memory bandwidth with a verified copy, and tests its free memory."""

    kind = "memory"
    benchmark = True
    measurements = {
        "bandwidth": "Bytes read plus bytes written a second, by `gpu`.",
        "tested": "The bytes that the pattern test covered, by `gpu`.",
    }
    codes = {
        **WORKLOAD_CODES,
        "memory.wrong_result": CodeInfo("A copy differs from its source.", "inspect_hardware"),
        "memory.pattern": CodeInfo(
            "A value read from memory differs from the one written.", "inspect_hardware"
        ),
    }

    size: Bytes | None = None
    """How much memory to test. By default 90% of the free memory, or 25% on an APU or a shared
    GPU."""
    duration: Seconds = 1.0
    """How long to time the copy on each device."""

    def __post_init__(self) -> None:
        require_positive(duration=self.duration)
        require_buffer(self.size)

    def default_timeout(self) -> float:
        return super().default_timeout() + 8 * self.duration

    def run(self, host: Host) -> Iterator[Observation]:
        devices = yield from self.devices(host)
        figures: dict[str, list[float]] = {"bandwidth": [], "tested": []}
        for work in (self._time_copy, self._test_patterns):
            for seen in on_each(devices, work):
                if isinstance(seen, Measurement):
                    figures[seen.name].append(seen.value)
                yield seen
        if figures["bandwidth"]:
            slowest = show(min(figures["bandwidth"]), Unit.BYTES_PER_SECOND)
            tested = show(sum(figures["tested"]), Unit.BYTES)
            yield Summary(f"{describe_devices(devices)}, at least {slowest}; {tested} tested")

    def _time_copy(self, device: Device) -> Iterator[Observation]:
        import torch

        yield Step(f"copy memory on {device.subject}")
        largest = _GPU_COPY_BYTES if device.is_gpu else _CPU_COPY_BYTES
        room = self.size // 2 if self.size else power_of_two_below(device.free_bytes() // 8)
        words = random_words(max(min(largest, room) // 8, 1), seed=0)
        source = copy_to(device, words)
        target = torch.zeros_like(source)
        seconds = median_seconds(lambda: target.copy_(source), device, budget=self.duration)
        if fault := describe_difference(target, words):
            message = f"after a copy of {show(words.nbytes, Unit.BYTES)}, {fault}"
            yield wrong_result("memory.wrong_result", device, message)
        else:
            speed = 2 * words.nbytes / seconds
            yield device.measurement("bandwidth", speed, Unit.BYTES_PER_SECOND, "higher")

    def _test_patterns(self, device: Device) -> Iterator[Observation]:
        yield Step(f"fill the memory of {device.subject}")
        size = self.size or self._default_size(device)
        test = PatternTest(device, size)
        test.allocate(float("inf") if self.size else _ALLOCATE_SECONDS)
        tested = show(test.tested_bytes, Unit.BYTES)
        if test.tested_bytes < size * 0.9:
            wanted = show(size, Unit.BYTES)
            yield NotChecked(device.subject, f"memory or time ran out at {tested} of {wanted}")
        for inverted in (False, True):
            yield Step(f"write and read {tested} of patterns on {device.subject}")
            test.write(inverted)
            if corruption := test.read(inverted):
                message = (
                    f"{counted(corruption.words, 'word')} of {tested} read back wrong; "
                    f"the first, at offset {corruption.first_offset:#x}, "
                    f"in bits {corruption.first_bits:#018x}"
                )
                yield wrong_result("memory.pattern", device, message)
                break
            if fault := test.self_test(inverted):
                yield wrong_result("memory.pattern", device, fault)
                break
        yield device.measurement("tested", test.tested_bytes, Unit.BYTES)

    def _default_size(self, device: Device) -> int:
        own = self.when_busy != "share" and not device.uses_host_memory()
        size = int(device.free_bytes() * (_SHARE_OF_OWN_MEMORY if own else _SHARE_OF_SHARED_MEMORY))
        if size < 1 << 20:
            raise MemoryError(f"only {show(device.free_bytes(), Unit.BYTES)} is free")
        return size if device.is_gpu else min(size, _MAX_CPU_BYTES)
