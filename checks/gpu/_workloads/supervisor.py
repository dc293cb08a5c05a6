"""Starts the ranks of an all-reduce, follows their progress, and kills them if they hang."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from typing import Any, Literal

from fleetcheck.checks.lib.programs import describe_exit, last_lines
from fleetcheck.checks.observations import Observation, Step

# The stages of a rank, in order.
STAGES = {
    "start": "starting torch",
    "meet": "waiting for the other ranks",
    "connect": "setting up the process group",
    "first": "the first all-reduce",
    "time": "the timed all-reduces",
}
_POLL_SECONDS = 0.05
_KILL_SECONDS = 5.0


@dataclass(frozen=True)
class Outcome:
    """How an all-reduce ended. `stage` and `rank` are those of the failed or the slowest rank."""

    # "mismatch" means that one rank uses a GPU and another the CPU.
    end: Literal["done", "wrong", "hang", "failed", "mismatch"]
    stage: str
    rank: int
    text: str = ""
    seconds: float = 0.0
    size: int = 0


class _RankProcess:
    def __init__(self, job: Mapping[str, Any], folder: Path, env: Mapping[str, str]) -> None:
        self.rank: int = job["rank"]
        self.stage = "start"
        self.result: dict[str, Any] | None = None
        self._events, self._log = folder / f"{self.rank}.events", folder / f"{self.rank}.log"
        self._events.touch()
        self._lines_read = 0
        program = Path(__file__).with_name("rank.py")
        with self._log.open("wb") as log:
            self._process = Popen(
                [sys.executable, program, json.dumps({**job, "events": str(self._events)})],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # If every rank used all cores, they would slow each other down.
                env={"OMP_NUM_THREADS": "1", **os.environ, **env},
                pass_fds=[job["listener"]] if "listener" in job else [],
            )

    def poll(self) -> bool:
        """Read the rank's new events. Return whether there were any."""
        code = self._process.poll()
        lines = self._events.read_text().split("\n")[self._lines_read : -1]
        self._lines_read += len(lines)
        for event in map(json.loads, lines):
            self.stage = event.get("stage", self.stage)
            self.result = event if "end" in event else self.result
        if code is not None and self.result is None:
            output = last_lines(self._log.read_bytes()).splitlines()[-3:]
            text = " ".join([f"its process {describe_exit(code)}.", *output])
            self.result = {"end": "failed", "text": text, "died": True}
        return bool(lines)

    def kill(self) -> None:
        self._process.kill()
        # A process that is stuck in the driver never exits. The runner reports it.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_SECONDS)


def run_ranks(
    jobs: Sequence[Mapping[str, Any]],
    *,
    scratch: Path,
    env: Mapping[str, str],
    timeout: Callable[[str], float],
    title: str,
) -> Generator[Observation, None, Outcome]:
    """Run one rank for each job (see rank.py). `timeout` gives the limit of each stage."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    with ExitStack() as stack:
        ranks = []
        for job in jobs:
            ranks.append(_RankProcess(job, folder, env))
            stack.callback(ranks[-1].kill)
        stage, last_progress = "", time.monotonic()
        while True:
            if sum(rank.poll() for rank in ranks):
                last_progress = time.monotonic()
            if outcome := _outcome(ranks):
                return outcome
            slowest = min(ranks, key=lambda rank: list(STAGES).index(rank.stage))
            if slowest.stage != stage:
                stage = slowest.stage
                yield Step(f"{title}: {STAGES[stage]}")
            if time.monotonic() - last_progress > timeout(stage):
                return Outcome("hang", stage, slowest.rank)
            time.sleep(_POLL_SECONDS)


def _outcome(ranks: list[_RankProcess]) -> Outcome | None:
    ended = [(rank, rank.result) for rank in ranks if rank.result]
    # A rank that dies makes the others fail too, so report it first.
    for rank, result in sorted(ended, key=lambda pair: "died" not in pair[1]):
        if result["end"] == "no_library":
            raise ModuleNotFoundError(f"No module named {result['text']!r}", name=result["text"])
        if result["end"] != "done":
            return Outcome(result["end"], rank.stage, rank.rank, result["text"])
    if len(ended) < len(ranks):
        return None
    rank, result = max(ended, key=lambda pair: pair[1]["seconds"])
    return Outcome("done", rank.stage, rank.rank, seconds=result["seconds"], size=result["bytes"])
