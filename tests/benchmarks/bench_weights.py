"""`weights` on 4 GB of BF16, against plain reads of the same files, and its peak memory.

The four shards are in the page cache. A bare reader is a thread that reads into a reused buffer,
at whichever of three buffer sizes is fastest. The buffer is page-aligned: on some processors
another one is several times slower. Against those, the check runs in this process, headers
included, so only the start of the interpreter is left out.

Against `dd`, at its fastest of the same sizes, the time is that of the check's own process, from
its start to its end, as the report gives it. The whole command also starts the coordinator, which
a fleet pays for once. Memory is the peak of the whole command.
"""

import json
import mmap
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fleetcheck.checks.model.weights.check import Weights
from tests.benchmarks.harness import best_seconds, peak_megabytes, run_benchmark, show
from tests.support.cli import write_spec
from tests.support.observing import observe
from tests.support.raw_weights import bf16, trained, write_safetensors

SHARDS = 4
SIZES = (1 << 18, 1 << 20, 1 << 22)


def write_model(folder):
    matrix, norm = bf16(trained(4096, 4096)), bf16(trained(4096) + 1)
    for shard in range(SHARDS):
        tensors = {}
        for layer in range(shard * 30, shard * 30 + 30):
            tensors[f"model.layers.{layer}.mlp.up_proj.weight"] = matrix
            tensors[f"model.layers.{layer}.input_layernorm.weight"] = norm
        yield write_safetensors(
            folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors", tensors
        )


def plain_read(files, buffer):
    for path in files:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def bare_readers(files, count, size):
    buffers = [mmap.mmap(-1, size, mmap.MAP_PRIVATE) for _ in range(count)]
    shares = [files[first::count] for first in range(count)]
    pool = ThreadPoolExecutor(count)
    return lambda: list(pool.map(plain_read, shares, buffers))


def dd(files, size):
    for path in files:
        subprocess.run(
            ["dd", f"if={path}", "of=/dev/null", f"bs={size}", "status=none"], check=True
        )


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = list(write_model(folder))
        gigabytes = sum(file.stat().st_size for file in files) / 1e9

        def scan():
            observed = observe(Weights(path=folder))
            assert observed.status == "pass"
            assert observed.value("scanned") > 4e9

        def compare(what, ours, theirs, target, more=""):
            detail = f"{gigabytes / ours:.1f} against {gigabytes / theirs:.1f} GB/s{more}"
            show(what, theirs / ours, at_least=target, detail=detail)

        readers = [bare_readers(files, count, size) for count in (1, 2) for size in SIZES]
        ours, *bare = best_seconds(scan, *readers, repeats=7)
        compare("weights against one bare reader", ours, min(bare[: len(SIZES)]), 1)
        compare("weights against two bare readers", ours, min(bare[len(SIZES) :]), 0.8)

        spec = write_spec(folder, {"check": "weights", "path": scratch})
        command = [sys.executable, "-m", "fleetcheck", "run", spec, "--local"]
        process_seconds = []

        def run():
            report = json.loads(
                subprocess.check_output([*command, "--json", "-"], stderr=subprocess.DEVNULL)
            )
            process_seconds.append(report["nodes"][0]["results"][0]["seconds"])

        whole, *copies = best_seconds(run, *(partial(dd, files, size) for size in SIZES))
        more = f"; the whole command {min(copies) / whole:.2f}x"
        compare(
            "weights with its start-up against dd", min(process_seconds), min(copies), 0.7, more
        )
        peak = peak_megabytes(command)
        show("weights' peak memory on 4 GB", peak, at_most=300, unit=" MB")


if __name__ == "__main__":
    run_benchmark(main)
