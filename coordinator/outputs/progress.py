"""Shows a run as it goes: a live display on a terminal, a few plain lines in a log."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

from fleetcheck.checks.lib.text import counted, printable
from fleetcheck.coordinator.audit.dispatch import Job
from fleetcheck.coordinator.audit.rounds import Watcher
from fleetcheck.coordinator.log import log
from fleetcheck.coordinator.report.model import Result

if TYPE_CHECKING:
    from rich.live import Live

_MOST_ROWS = 8
_MOST_LOGGED = 50
_LOG_SECONDS = 10.0


def _doing(job: Job) -> str:
    step = job.step
    share = f" ({step.progress:.0%})" if step and step.progress is not None else ""
    return printable(
        f"{job.node}  {job.entry.name}  {step.text if step else 'waiting to start'}{share}"
    )


class _Counting(Watcher):
    def __init__(self) -> None:
        self.nodes = self.total = 0
        self.statuses: Counter[str] = Counter()
        self.shown = time.monotonic()

    def begin(self, nodes: int, checks: int) -> None:
        self.nodes, self.total = nodes, checks

    def result(self, node: str, result: Result) -> None:
        self.statuses[result.status] += 1

    def is_due(self, every: float) -> bool:
        due = time.monotonic() - self.shown >= every
        self.shown = time.monotonic() if due else self.shown
        return due

    def count(self) -> str:
        bad = "".join(f", {self.statuses[s]:,} {s}" for s in ("fail", "error") if self.statuses[s])
        done = f"{self.statuses.total():,} of {counted(self.total, 'check')} done"
        return f"{done} on {counted(self.nodes, 'node')}{bad}"


class LogProgress(_Counting):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def result(self, node: str, result: Result) -> None:
        super().result(node, result)
        bad = self.statuses["fail"] + self.statuses["error"]
        if result.status in ("fail", "error") and bad <= _MOST_LOGGED:
            log(
                printable(f"... {node}  {result.name}  {result.status}: {result.summary}"),
                self._stream,
            )

    def tick(self, running: Callable[[], Sequence[Job]]) -> None:
        if self.is_due(_LOG_SECONDS):
            log("; ".join([f"... {self.count()}", *map(_doing, running()[:2])]), self._stream)


class LiveProgress(_Counting):
    def __init__(self, live: Live) -> None:
        from rich.spinner import Spinner

        super().__init__()
        self._live = live
        self._spinner = Spinner("dots", "reaching the nodes")
        live.update(self._spinner)

    def tick(self, running: Callable[[], Sequence[Job]]) -> None:
        from rich.console import Group
        from rich.text import Text

        if self.is_due(0.1):
            self._spinner.update(text=Text(self.count()))
            jobs = sorted(running(), key=lambda job: job.step is None)[:_MOST_ROWS]
            rows = (Text(f"  {_doing(j)}", "dim", no_wrap=True, overflow="ellipsis") for j in jobs)
            self._live.update(Group(self._spinner, *rows))


@contextlib.contextmanager
def progress(stream: TextIO) -> Iterator[Watcher]:
    if not stream.isatty():
        yield LogProgress(stream)
        return
    from rich.console import Console
    from rich.live import Live

    console = Console(file=stream)
    live = Live(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    live.start()
    try:
        yield LiveProgress(live)
    finally:
        # The terminal may be gone, as after a dropped SSH session; the report is still wanted.
        with contextlib.suppress(OSError):
            live.stop()
