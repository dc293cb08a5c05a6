"""Times two ways of doing a job in one run, and holds their ratio against a target."""

import os
import subprocess
import time


def best_seconds(*jobs, repeats=5):
    """The best time of each job. They take turns, so that a noisy minute hits them alike."""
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
    timed = ["/usr/bin/time", "-f", "%M", "-o", f"/dev/fd/{writer}", *map(str, argv)]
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
