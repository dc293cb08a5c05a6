"""`fleetcheck ops` on a GGUF: under 1 s and 200 MB, whatever the model's size.

The models have true headers, with the shapes and vocabulary sizes of public models; their weights
are holes in the files. The time is the best of five runs of the whole command, from the start of
Python to the written file. The memory is the peak of the command's process plus that of its
worker, which holds libllama, sampled every 2 ms.
"""

import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.benchmarks.harness import best_seconds, run_benchmark, show
from tests.support import llama_cpp
from tests.support.cli import COMMAND
from tests.support.operations import write_llama

SHAPE = ("width", "hidden", "layers", "heads", "kv_heads", "vocabulary", "context", "experts")
MODELS = {
    "tiny": (256, 512, 2, 4, 2, 256, 256),
    "8B": (4096, 14336, 32, 32, 8, 128_256, 131_072),
    "27B, 262,000 tokens": (5376, 21504, 62, 42, 21, 262_144, 131_072),
    "405B": (16384, 53248, 126, 128, 8, 128_256, 131_072),
    "1T, 384 experts": (7168, 2048, 61, 56, 8, 163_840, 262_144, 384),
}


def total_peak_megabytes(argv):
    peaks = {}
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
                for pid in (process.pid, *children.split()):
                    status = Path(f"/proc/{pid}/status").read_text()
                    peaks[pid] = int(status.split("VmHWM:")[1].split()[0])
            time.sleep(0.002)
    assert process.returncode == 0
    return sum(peaks.values()) * 1024 / 1e6


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name, sizes in MODELS.items():
            shape = dict(zip(SHAPE, sizes, strict=False))
            model = write_llama(Path(scratch, "model.gguf"), tokenizer=True, **shape)
            out = Path(scratch, "ops.txt")
            argv = [*COMMAND, "ops", model, "--out", out, "--llama-cpp", llama_cpp.prefix()]
            export = partial(subprocess.run, argv, check=True, stdout=subprocess.DEVNULL)
            (seconds,) = best_seconds(export)
            operations = len(out.read_text().splitlines())
            detail = f"{model.stat().st_size / 1e9:.1f} GB, {operations} operations"
            show(f"export {name}", seconds, at_most=1, unit=" s", detail=detail)
            show(f"export {name}", total_peak_megabytes(argv), at_most=200, unit=" MB")


if __name__ == "__main__":
    run_benchmark(main)
