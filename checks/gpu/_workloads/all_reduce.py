"""The base of the kinds that time an all-reduce."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

from fleetcheck.checks.base import Host
from fleetcheck.checks.gpu._workloads.supervisor import Outcome, run_ranks
from fleetcheck.checks.lib.devices.selection import ComputingCheck, Device
from fleetcheck.checks.lib.devices.workload import (
    power_of_two_below,
    require_buffer,
    require_positive,
)
from fleetcheck.checks.observations import Observation
from fleetcheck.checks.units import Bytes, Seconds, Unit, show

NCCL_LOG = "for NCCL's log, set `env: {NCCL_DEBUG: INFO, NCCL_DEBUG_FILE: /tmp/nccl.%p}`"
# Importing torch from a cold network disk can take this long.
_START_SECONDS = 180.0
_MAX_GPU_BYTES, _MAX_CPU_BYTES = 256 << 20, 16 << 20


@dataclass(frozen=True, kw_only=True)
class AllReduceCheck(ComputingCheck):
    """A kind that times an all-reduce."""

    benchmark = True

    size: Bytes | None = None
    """The size of the buffer. By default up to 256 MiB, as free memory allows."""
    duration: Seconds = 1.0
    """How long to time the all-reduce."""
    hang_after: Seconds = 60.0
    """The ranks count as hung after this long without progress."""

    def __post_init__(self) -> None:
        require_positive(duration=self.duration, hang_after=self.hang_after)
        require_buffer(self.size)

    @property
    def max_attempt_seconds(self) -> float:
        return _START_SECONDS + 2 * self.hang_after + 4 * self.duration

    def stage_timeout(self, stage: str) -> float:
        """How long the ranks may stay in this stage without progress."""
        return _START_SECONDS if stage == "start" else self.hang_after

    def waited(self, hang: Outcome) -> str:
        return show(self.stage_timeout(hang.stage), Unit.SECONDS)

    def all_reduce(
        self,
        host: Host,
        devices: Mapping[int, Device],
        *,
        ranks: int,
        store: Mapping[str, object],
        env: Mapping[str, str],
        title: str,
    ) -> Generator[Observation, None, Outcome]:
        """Run this node's ranks. `devices` is keyed by rank; `ranks` counts those of all nodes."""
        size = self.size or _default_size(list(devices.values()))
        job = {**store, "ranks": ranks, "bytes": size, "duration": self.duration}
        jobs = [{**job, "rank": rank, "device": device.name} for rank, device in devices.items()]
        return run_ranks(
            jobs, scratch=host.scratch, env=env, timeout=self.stage_timeout, title=title
        )


def bus_bandwidth(size: int, seconds: float, ranks: int) -> float:
    """As nccl-tests defines it for all-reduce, so it does not depend on the number of ranks."""
    return size / seconds * 2 * (ranks - 1) / ranks


def _default_size(devices: Sequence[Device]) -> int:
    """Uses the free memory that the driver reports, so this process needs no GPU context."""
    if not devices[0].is_gpu:
        return _MAX_CPU_BYTES
    free = [
        d.gpu.free_bytes // max(d.gpu.partitions, 1) for d in devices if d.gpu and d.gpu.free_bytes
    ]
    return min([_MAX_GPU_BYTES, *(power_of_two_below(max(size // 16, 1024)) for size in free)])
