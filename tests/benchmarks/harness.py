"""Times two ways of doing a job in one run, and compares their ratio with a target."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.needs import program


def run_benchmark(main):
    """Call `main`. If a program or model that it needs is absent, skip it; in CI, fail."""
    name = Path(sys.argv[0]).stem
    try:
        main()
    except pytest.skip.Exception as reason:
        print(f"skipped {name}: {reason}", flush=True)
    except pytest.fail.Exception as reason:
        sys.exit(f"{name} cannot run: {reason}")


def best_seconds(*jobs, repeats=5):
    """The best time of each job. They take turns, so that other load slows them equally."""
    best = [float("inf")] * len(jobs)
    for _ in range(repeats):
        for index, job in enumerate(jobs):
            started = time.perf_counter()
            job()
            best[index] = min(best[index], time.perf_counter() - started)
    return best


def peak_megabytes(argv, **options):
    """Run a command; return the peak resident memory of its largest process, in MB."""
    # GNU time forks from a small process. A child of this one would inherit our own peak.
    reader, writer = os.pipe()
    timed = [program("/usr/bin/time"), "-f", "%M", "-o", f"/dev/fd/{writer}", *map(str, argv)]
    subprocess.run(timed, check=True, stdout=subprocess.DEVNULL, pass_fds=[writer], **options)
    os.close(writer)
    with open(reader) as kibibytes:
        return int(kibibytes.read()) * 1024 / 1e6


def show(what, value, *, at_least=None, at_most=None, unit="x", detail=""):
    """Print one figure beside its target. A miss is reported, not raised."""
    held = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    bounds = [f"{s} {b:g}{unit}" for s, b in ((">=", at_least), ("<=", at_most)) if b is not None]
    verdict = "holds " if held else "MISSES"
    print(f"{verdict} {what}: {value:.3g}{unit} (target {', '.join(bounds)})  {detail}", flush=True)
