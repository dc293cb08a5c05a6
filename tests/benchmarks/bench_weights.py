"""`weights` on 4 GB of BF16, against a plain read of the same files, and its peak memory.

The four shards are in the page cache. The plain read is one thread reading into a reused buffer,
at whichever of three buffer sizes is fastest. The buffer is page-aligned: on some processors
another one is several times slower. The check runs in this process, headers included, so only the
start of the interpreter is left out. Memory is the peak of the whole command.
"""

import mmap
import sys
import tempfile
from functools import partial
from pathlib import Path

from fleetcheck.checks.model.weights.check import Weights
from tests.benchmarks.harness import best_seconds, peak_megabytes, run_benchmark, show
from tests.support.cli import write_spec
from tests.support.observing import observe
from tests.support.raw_weights import bf16, trained, write_safetensors

SHARDS = 4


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


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = list(write_model(folder))
        gigabytes = sum(file.stat().st_size for file in files) / 1e9

        def scan():
            observed = observe(Weights(path=folder))
            assert observed.status == "pass"
            assert observed.value("scanned") > 4e9

        buffers = [mmap.mmap(-1, 1 << power, mmap.MAP_PRIVATE) for power in (18, 20, 22)]
        reads = [partial(plain_read, files, buffer) for buffer in buffers]
        ours, *plain = best_seconds(scan, *reads, repeats=9)
        detail = f"{gigabytes / ours:.1f} against {gigabytes / min(plain):.1f} GB/s"
        show("weights against a plain read", min(plain) / ours, at_least=1, detail=detail)
        spec = write_spec(folder, {"check": "weights", "path": scratch})
        peak = peak_megabytes([sys.executable, "-m", "fleetcheck", "run", spec, "--local"])
        show("weights' peak memory on 4 GB", peak, at_most=300, unit=" MB")


if __name__ == "__main__":
    run_benchmark(main)
