"""`digest` over several files, against one thread of hashlib.

There are two files of 256 MiB for each core, in the page cache. The baseline reads them one after
another into a reused 1 MiB buffer and hashes them. The check runs in this process.
"""

import hashlib
import os
import tempfile
from pathlib import Path

from fleetcheck.checks.model.digest.check import Digest
from tests.benchmarks.harness import best_seconds, run_benchmark, show
from tests.support.observing import observe
from tests.support.raw_weights import trained, write_safetensors


def one_thread(files):
    buffer = memoryview(bytearray(1 << 20))
    for path in files:
        digest = hashlib.sha256()
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
        yield f"{digest.hexdigest()}  {path.name}\n"


def main():
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        folder, matrix, count = Path(scratch), trained(4096, 4096), 2 * cores
        files = [
            write_safetensors(
                folder / f"model-{shard:05}-of-{count:05}.safetensors",
                {f"layers.{shard}.{number}.weight": matrix for number in range(8)},
            )
            for shard in range(1, count + 1)
        ]
        manifest = folder / "SHA256SUMS"
        manifest.write_text("".join(one_thread(files)))

        def check():
            assert observe(Digest(path=folder, manifest=manifest)).status == "pass"

        ours, theirs = best_seconds(check, lambda: list(one_thread(files)))
        gigabytes = sum(file.stat().st_size for file in files) / 1e9
        detail = f"{gigabytes / ours:.2f} against {cores} x {gigabytes / theirs:.2f} GB/s"
        show("digest against cores x hashlib", theirs / ours / cores, at_least=0.85, detail=detail)


if __name__ == "__main__":
    run_benchmark(main)
