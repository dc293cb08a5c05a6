"""How long `launch` takes as a whole process, and that it needs neither torch nor transformers.

The model has 49 sparse shards and 90,160 tensors. The run has a `torch` and a `transformers` that
fail on import. It is timed beside `python -c "import torch"`, which any use of a server's own
classes would pay first. The page cache is warm, and each side's best time counts.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.benchmarks.bench_checkpoint import write_shards
from tests.benchmarks.harness import best_seconds, run_benchmark, show
from tests.support.checkpoints.trees import write_tree
from tests.support.cli import COMMAND


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        write_shards(folder)
        check = {
            "check": "launch",
            "command": f"vllm serve {folder} -tp 2 --max-model-len auto --kv-cache-dtype fp8",
            "assume": {"gpus": 2, "arch": "sm_100", "memory": "180GB"},
        }
        files = dict.fromkeys(("torch.py", "transformers.py"), b"raise SystemExit(9)")
        write_tree(Path(scratch), files | {"spec.yaml": yaml.dump({"checks": [check]}).encode()})
        # Another audit's benchmark on this machine must not be waited for.
        env = os.environ | {"PYTHONPATH": scratch, "FLEETCHECK_LOCK_DIR": scratch}
        ours = [*COMMAND, "run", "--local", f"{scratch}/spec.yaml"]
        fast, slow = best_seconds(
            lambda: subprocess.run(ours, check=True, capture_output=True, env=env),
            lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True),
            repeats=7,
        )
    detail = f"{fast / slow:.2f} of the {slow:.2f} s that importing torch takes"
    show("launch on 49 shards, whole process", fast, at_most=1, unit=" s", detail=detail)


if __name__ == "__main__":
    run_benchmark(main)
