"""A kind of a user's own that misbehaves to order, for testing the agent."""

import atexit
import ctypes
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from fleetcheck import Check, Fact, Finding, Measurement, Step, Unit


@dataclass(frozen=True, kw_only=True)
class Misbehave(Check):
    kind = "misbehave"

    how: str
    file: Path = Path("/dev/null")

    def run(self, host):
        yield Fact("before", True)
        yield Step(f"about to {self.how}")
        yield from getattr(self, f"_{self.how}")() or ()

    def _segfault(self):
        print("last words", file=sys.stderr)
        ctypes.string_at(0)

    def _exit_quietly(self):
        sys.exit(0)

    def _raise(self):
        raise RuntimeError("boom")

    def _import(self):
        import no_such_library  # noqa: F401

    def _hang(self):
        self.file.write_text(str(os.getpid()))
        print("waiting for the mount", file=sys.stderr)
        time.sleep(600)

    def _hang_at_exit(self):
        atexit.register(time.sleep, 600)
        threading.Thread(target=time.sleep, args=(600,)).start()

    def _flood_output(self):
        for _ in range(100):
            os.write(2, b"x" * (1 << 20))
        os.abort()

    def _flood_findings(self):
        for number in range(5000):
            yield Step(f"look at {number}")
            yield Finding("misbehave.odd", severity="warn", message=f"{number}")
        yield Finding("misbehave.odd", message="y" * 1_000_000)

    def _leave_a_daemon(self):
        daemon = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True, env={})
        self.file.write_text(str(daemon.pid))

    def _measure_nan(self):
        yield Measurement("speed", float("nan"), Unit.RATIO)

    def _say_odd_things(self):
        yield Fact("odd", {"nan": float("nan"), "name": os.fsdecode(b"caf\xe9")})


@dataclass(frozen=True, kw_only=True)
class Span(Check):
    """Reports when it ran. It waits until `meet` checks have been in `folder` at once."""

    kind = "span"

    folder: Path
    meet: int = 1

    def run(self, host):
        yield Fact("start", time.time())
        (self.folder / str(os.getpid())).touch()
        while len(os.listdir(self.folder)) < self.meet:
            time.sleep(0.01)
        time.sleep(0.2)
        yield Fact("end", time.time())


@dataclass(frozen=True, kw_only=True)
class BenchmarkSpan(Span):
    benchmark = True


@dataclass(frozen=True, kw_only=True)
class UseGpus(Check):
    """Holds the node's GPUs until `release` exists."""

    kind = "use_gpus"
    benchmark = True

    started: Path
    release: Path

    def uses_gpu(self):
        return True

    def run(self, host):
        yield Fact("taken", host.gpus_taken)
        self.started.touch()
        while not self.release.exists():
            time.sleep(0.02)


class Whereabouts(Check):
    kind = "whereabouts"

    def run(self, host):
        yield Fact("fleetcheck", sys.modules["fleetcheck"].__file__)
        yield Fact("kind", __file__)
