"""One rank of a verified, timed all-reduce, as a program of its own.

A hung collective can only be ended by killing its process. This file imports nothing of
fleetcheck, so the serving interpreter can run it by its path. Its argument is the job as JSON;
it appends its progress to the job's `events` file as lines of JSON.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from typing import Any

# The parent decides what is a hang, and must be the first to.
_NEVER = timedelta(hours=24)
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 2000
_BEAT_SECONDS = 0.2


class Rank:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.rank, self.ranks, self.device = job["rank"], job["ranks"], job["device"]
        self.backend = "gloo" if self.device == "cpu" else "nccl"

    def report(self, **event: object) -> None:
        with open(self.job["events"], "a") as events:
            events.write(json.dumps(event) + "\n")

    def run(self) -> None:
        import torch
        import torch.distributed as dist

        self.report(stage="meet")
        store = self.open_store()
        offers = self.exchange(store, "offer", [self.backend, self.job["bytes"]])
        if others := {backend for backend, _ in offers} - {self.backend}:
            self.say_goodbye(store)
            self.report(
                end="unlike", text=f"this side uses {self.backend}, the other {others.pop()}"
            )
            return
        self.report(stage="connect")
        if self.backend == "nccl":
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            self.backend, store=store, rank=self.rank, world_size=self.ranks, timeout=_NEVER
        )
        count = min(size for _, size in offers) // 4
        seconds, fault = self.measure(store, count)
        # All ranks fail together, even if only one of them saw it.
        faults = [text for text in self.exchange(store, "fault", fault) if text]
        self.say_goodbye(store)
        if faults:
            self.report(end="wrong", text=fault or faults[0])
        else:
            self.report(end="done", seconds=seconds, bytes=count * 4)

    def open_store(self) -> Any:
        # Which names it exports varies with torch's version.
        dist: Any = import_module("torch.distributed")
        if "file" in self.job:
            store = dist.FileStore(self.job["file"], self.ranks)
            store.set_timeout(_NEVER)
            return store
        return dist.TCPStore(
            self.job["address"],
            self.job["port"],
            is_master=self.rank == 0,
            timeout=_NEVER,
            wait_for_workers=False,
            master_listen_fd=self.job.get("listener"),
        )

    def exchange(self, store: Any, topic: str, value: object) -> list[Any]:
        """Every rank's value, passed through the store and not the transport under test."""
        store.set(f"fleetcheck/{topic}/{self.rank}", json.dumps(value))
        return [json.loads(store.get(f"fleetcheck/{topic}/{rank}")) for rank in range(self.ranks)]

    def say_goodbye(self, store: Any) -> None:
        """Stay until all are done. The rank that holds the store may then be the first to go."""
        with suppress(RuntimeError):
            self.exchange(store, "goodbye", None)

    def measure(self, store: Any, count: int) -> tuple[float, str | None]:
        import torch

        # Whole numbers, so that the sum is exact in any order.
        generator = torch.Generator().manual_seed(0)
        base = torch.randint(1, 1025, (count,), generator=generator, dtype=torch.float32)
        total = base * (self.ranks * (self.ranks + 1) // 2)
        own, expected = (base * (self.rank + 1)).to(self.device), total.to(self.device)
        buffer = torch.empty_like(own)
        self.report(stage="first")
        self.all_reduce(buffer, own)
        fault = self.fault_in(buffer.cpu(), total)
        self.report(stage="time")
        estimate = max(self.exchange(store, "pace", self.all_reduce(buffer, own)))
        rounds = min(max(round(self.job["duration"] / estimate), _FEWEST_ROUNDS), _MOST_ROUNDS)
        # The ranks' specs may differ, but their rounds must not.
        rounds = min(self.exchange(store, "rounds", rounds))
        samples, beat = [], time.monotonic()
        for _ in range(rounds):
            fault = fault or self.fault_in(buffer, expected)
            samples.append(self.all_reduce(buffer, own))
            if time.monotonic() - beat > _BEAT_SECONDS:
                beat = time.monotonic()
                self.report(stage="time")
        # On the host, since a broken GPU may also say that all is well.
        return statistics.median(samples), fault or self.fault_in(buffer.cpu(), total)

    def all_reduce(self, buffer: Any, own: Any) -> float:
        import torch.distributed as dist

        buffer.copy_(own)
        # A small one first, so that the ranks start the large one together.
        dist.all_reduce(own[:1].clone())
        self.synchronize()
        started = time.perf_counter()
        dist.all_reduce(buffer)
        self.synchronize()
        return time.perf_counter() - started

    def synchronize(self) -> None:
        import torch

        if self.backend == "nccl":
            torch.cuda.synchronize(self.device)

    def fault_in(self, found: Any, expected: Any) -> str | None:
        if found.equal(expected):
            return None
        if not found.count_nonzero():
            return f"all {found.numel():,} sums on rank {self.rank} are zero"
        wrong = int((found != expected).count_nonzero())
        return f"{wrong:,} of {found.numel():,} sums on rank {self.rank} are wrong"


def main() -> None:
    rank = Rank(json.loads(sys.argv[1]))
    try:
        rank.run()
    except ModuleNotFoundError as error:
        rank.report(end="no_library", text=error.name)
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        rank.report(end="failed", text=f"{type(error).__name__}: {' '.join(lines[:5])}"[:600])
    # Tearing a process group down can hang.
    os._exit(0)


if __name__ == "__main__":
    # This folder's modules must not stand in for any that torch imports.
    with suppress(ValueError):
        sys.path.remove(os.path.dirname(os.path.realpath(__file__)))
    main()
