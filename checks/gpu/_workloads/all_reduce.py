"""Starts ranks of an all-reduce, follows their progress, and ends them if they hang."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleetcheck.checks.lib.devices.selection import ComputingCheck, Device
from fleetcheck.checks.lib.devices.workload import (
    power_of_two_below,
    require_buffer,
    require_positive,
)
from fleetcheck.checks.lib.programs import describe_exit, last_lines
from fleetcheck.checks.observations import Observation, Step
from fleetcheck.checks.units import Bytes, Seconds

# In order, each with what a rank is doing in it.
STAGES = {
    "start": "starting torch",
    "meet": "waiting for the other ranks",
    "connect": "setting up the process group",
    "first": "the first all-reduce",
    "time": "the timed all-reduces",
}
# Importing torch from a cold network disk is slow, and no hang.
START_SECONDS = 180.0
NCCL_LOG = "for NCCL's log, set `env: {NCCL_DEBUG: INFO, NCCL_DEBUG_FILE: /tmp/nccl.%p}`"
_LARGEST_ON_GPU, _LARGEST_ON_CPU = 256 << 20, 16 << 20
_POLL_SECONDS = 0.05
_KILL_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class AllReduceCheck(ComputingCheck):
    """A kind that times an all-reduce."""

    benchmark = True

    size: Bytes | None = None
    """The size of the buffer. By default up to 256 MiB, as free memory allows."""
    duration: Seconds = 1.0
    """How long to time the all-reduce."""
    hang_after: Seconds = 60.0
    """How long the ranks may go without progress."""

    def __post_init__(self) -> None:
        require_positive(duration=self.duration, hang_after=self.hang_after)
        require_buffer(self.size)

    @property
    def longest_attempt(self) -> float:
        return START_SECONDS + 2 * self.hang_after + 4 * self.duration


@dataclass(frozen=True)
class Outcome:
    # done, wrong, hang, failed or unlike.
    end: str
    # The stage of the rank that this is about: the first to fail, or the furthest behind.
    stage: str
    rank: int
    text: str = ""
    seconds: float = 0.0
    size: int = 0


def bus_bandwidth(size: int, seconds: float, ranks: int) -> float:
    """As nccl-tests defines it for all-reduce, which makes it independent of the ranks."""
    return size / seconds * 2 * (ranks - 1) / ranks


def usual_size(devices: Sequence[Device]) -> int:
    """Sized from the driver's figures, so that this process needs no GPU context."""
    if not devices[0].is_gpu:
        return _LARGEST_ON_CPU
    free = [
        d.gpu.free_bytes // max(d.gpu.partitions, 1) for d in devices if d.gpu and d.gpu.free_bytes
    ]
    return min([_LARGEST_ON_GPU, *(power_of_two_below(max(room // 16, 1024)) for room in free)])


class _Process:
    def __init__(self, job: Mapping[str, Any], folder: Path, env: Mapping[str, str]) -> None:
        self.rank: int = job["rank"]
        self.stage = "start"
        self.ending: dict[str, Any] | None = None
        self._events, self._log = folder / f"{self.rank}.events", folder / f"{self.rank}.log"
        self._events.touch()
        self._read = 0
        program = Path(__file__).with_name("rank.py")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, program, json.dumps({**job, "events": str(self._events)})],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ranks that each take every core only slow one another down.
                env={"OMP_NUM_THREADS": "1", **os.environ, **env},
                pass_fds=[job["listener"]] if "listener" in job else [],
            )

    def poll(self) -> bool:
        """Take in its news, and say whether there was any."""
        code = self._process.poll()
        lines = self._events.read_text().split("\n")[self._read : -1]
        self._read += len(lines)
        for event in map(json.loads, lines):
            self.stage = event.get("stage", self.stage)
            self.ending = event if "end" in event else self.ending
        if code is not None and self.ending is None:
            said = last_lines(self._log.read_bytes()).splitlines()[-3:]
            text = " ".join([f"its process {describe_exit(code)}.", *said])
            self.ending = {"end": "failed", "text": text, "died": True}
        return bool(lines)

    def kill(self) -> None:
        self._process.kill()
        # One that is stuck in the driver never ends. The runner reports it.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_SECONDS)


def run_ranks(
    jobs: Sequence[Mapping[str, Any]],
    *,
    scratch: Path,
    env: Mapping[str, str],
    hang_after: float,
    meet_within: float,
    title: str,
) -> Generator[Observation, None, Outcome]:
    """Run this node's ranks to their end. See rank.py for what a job holds."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    patience = {"start": START_SECONDS, "meet": meet_within}
    with ExitStack() as stack:
        ranks = []
        for job in jobs:
            ranks.append(_Process(job, folder, env))
            stack.callback(ranks[-1].kill)
        stage, progressed = "", time.monotonic()
        while True:
            if sum(rank.poll() for rank in ranks):
                progressed = time.monotonic()
            if outcome := _outcome(ranks):
                return outcome
            behind = min(ranks, key=lambda rank: list(STAGES).index(rank.stage))
            if behind.stage != stage:
                stage = behind.stage
                yield Step(f"{title}: {STAGES[stage]}")
            if time.monotonic() - progressed > patience.get(stage, hang_after):
                return Outcome("hang", stage, behind.rank)
            time.sleep(_POLL_SECONDS)


def _outcome(ranks: list[_Process]) -> Outcome | None:
    ended = [(rank, rank.ending) for rank in ranks if rank.ending]
    # A rank that dies makes the others fail too, so it comes first.
    for rank, ending in sorted(ended, key=lambda pair: "died" not in pair[1]):
        if ending["end"] == "no_library":
            raise ModuleNotFoundError(f"No module named {ending['text']!r}", name=ending["text"])
        if ending["end"] != "done":
            return Outcome(ending["end"], rank.stage, rank.rank, ending["text"])
    if len(ended) < len(ranks):
        return None
    rank, ending = max(ended, key=lambda pair: pair[1]["seconds"])
    return Outcome("done", rank.stage, rank.rank, seconds=ending["seconds"], size=ending["bytes"])
