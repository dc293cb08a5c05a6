"""One rank of a verified, timed all-reduce, run as a separate process.

The only way to end a hung all-reduce is to kill its process. This file imports nothing from
fleetcheck, so the serving interpreter can run it by its path.

Its argument is the job as JSON: `rank`, `ranks`, `device`, `bytes`, `duration`, `events` and the
store where the ranks find each other. The store is a `file`, or an `address` and a `port` (rank 0
also gets its `listener` socket). Progress is appended to the `events` file as lines of JSON.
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

# The supervisor detects hangs, so torch must not time out first.
_NO_TIMEOUT = timedelta(hours=24)
_MIN_ROUNDS, _MAX_ROUNDS = 3, 2000
_HEARTBEAT_SECONDS = 0.2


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
            self.wait_for_all(store)
            self.report(
                end="mismatch", text=f"this side uses {self.backend}, the other {others.pop()}"
            )
            return
        self.report(stage="connect")
        if self.backend == "nccl":
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            self.backend, store=store, rank=self.rank, world_size=self.ranks, timeout=_NO_TIMEOUT
        )
        count = min(size for _, size in offers) // 4
        seconds, fault = self.measure(store, count)
        # All ranks fail together, even if only one of them saw it.
        faults = [text for text in self.exchange(store, "fault", fault) if text]
        self.wait_for_all(store)
        if faults:
            self.report(end="wrong", text=fault or faults[0])
        else:
            self.report(end="done", seconds=seconds, bytes=count * 4)

    def open_store(self) -> Any:
        # Which names it exports varies with torch's version.
        dist: Any = import_module("torch.distributed")
        if "file" in self.job:
            store = dist.FileStore(self.job["file"], self.ranks)
            store.set_timeout(_NO_TIMEOUT)
            return store
        return dist.TCPStore(
            self.job["address"],
            self.job["port"],
            is_master=self.rank == 0,
            timeout=_NO_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=self.job.get("listener"),
        )

    def exchange(self, store: Any, topic: str, value: object) -> list[Any]:
        """Every rank's value, passed through the store and not the transport under test."""
        store.set(f"fleetcheck/{topic}/{self.rank}", json.dumps(value))
        return [json.loads(store.get(f"fleetcheck/{topic}/{rank}")) for rank in range(self.ranks)]

    def wait_for_all(self, store: Any) -> None:
        """Wait until all ranks are done. Ignore errors: the store's rank may exit first."""
        with suppress(RuntimeError):
            self.exchange(store, "done", None)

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
        rounds = min(max(round(self.job["duration"] / estimate), _MIN_ROUNDS), _MAX_ROUNDS)
        # The nodes' specs may differ, but all ranks must run the same number of rounds.
        rounds = min(self.exchange(store, "rounds", rounds))
        samples, beat = [], time.monotonic()
        for _ in range(rounds):
            fault = fault or self.fault_in(buffer, expected)
            samples.append(self.all_reduce(buffer, own))
            if time.monotonic() - beat > _HEARTBEAT_SECONDS:
                beat = time.monotonic()
                self.report(stage="time")
        # Compare on the host too, because a broken GPU may also get the comparison wrong.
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
    # Modules in this folder must not shadow those that torch imports.
    with suppress(ValueError):
        sys.path.remove(os.path.dirname(os.path.realpath(__file__)))
    main()
