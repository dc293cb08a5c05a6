"""Judging a fleet and writing every output, at 2,000 nodes against 200.

Each node has 25 checks and 45 measurements (see LargeFleet). Timed: the audit on an in-memory fleet
(making up the observations, dispatch, judging, drift, outliers, regressions against a baseline of
the same size, and the gate), then writing every file output and the terminal's text.

Each size runs in a fresh process, which also gives the peak memory. The small fleet runs ten times
and is averaged, because one short run is noisy. The sizes alternate twice, and the better run of
each counts. The times are CPU time: the work has one thread, and other load would distort
the ratio.
"""

import contextlib
import io
import resource
import subprocess
import sys
import tempfile
import time

from fleetcheck.coordinator.outputs.delivery import Delivery
from fleetcheck.coordinator.outputs.table import FILE_OUTPUTS
from tests.benchmarks.harness import run_benchmark, show
from tests.support.fleets import LargeFleet


def one_run(size):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        delivery = Delivery({output.name: f"{folder}/{output.name}" for output in FILE_OUTPUTS})
        # Imports are not what is measured.
        delivery.deliver(LargeFleet(3).report())
        baseline = LargeFleet(size, seed=1).report()
        started = time.process_time()
        codes = [delivery.deliver(LargeFleet(size).report(baseline)) for _ in range(2000 // size)]
        seconds = (time.process_time() - started) / len(codes)
    assert not any(codes)
    print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def measure(size):
    command = [sys.executable, "-m", "tests.benchmarks.bench_scale", str(size)]
    return tuple(map(float, subprocess.check_output(command, text=True).split()))


def main():
    runs = [(measure(200), measure(2000)) for _ in range(2)]
    (small, _), (large, megabytes) = map(min, zip(*runs, strict=True))
    detail = f"{large:.2f} s against {small:.2f} s"
    show("2,000 nodes against 200", large / small, at_most=12, detail=detail)
    show("peak memory at 2,000 nodes", megabytes, at_most=1000, unit=" MB")


if __name__ == "__main__":
    one_run(int(sys.argv[1])) if sys.argv[1:] else run_benchmark(main)
