"""How fast `checkpoint` reads headers, against the usual ways.

Shards: 49 sparse safetensors files hold 90,160 tensors of a mixture of experts, beside an index,
a config and a tokenizer. `fleetcheck run --local --only checkpoint` is timed as a whole process
against a plain script that imports torch and transformers, loads config and tokenizer, and
compares the headers with the index. Peak memory is that of fleetcheck's largest process.

GGUF: a file with 150,000 tokens and as many merges is opened, in this process, by our reader and
by `gguf.GGUFReader`.

The page cache is warm, the two sides take turns, and each side's best time counts.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf

from fleetcheck.checks.lib.formats.checkpoint import read_checkpoint
from tests.benchmarks.harness import best_seconds, peak_megabytes, run_benchmark, show
from tests.support.checkpoints.ggufs import GGUF_FILE, Quant, gguf_files, gguf_tensors
from tests.support.checkpoints.llama import (
    CONFIG,
    INDEX,
    llama_config,
    llama_weights,
    tokenizer_files,
)
from tests.support.checkpoints.raw import write_sparse
from tests.support.checkpoints.trees import to_json, write_tree
from tests.support.cli import COMMAND

SHARDS = 49
TENSORS_PER_SHARD = 1840
TOKENS = 150_000

PLAIN_SCRIPT = """
import json, sys, torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer

folder = sys.argv[1]
AutoConfig.from_pretrained(folder)
AutoTokenizer.from_pretrained(folder)
placed = json.load(open(f"{folder}/model.safetensors.index.json"))["weight_map"]
found = {}
for shard in set(placed.values()):
    with safe_open(f"{folder}/{shard}", "pt") as file:
        found.update(dict.fromkeys(file.keys(), shard))
assert found == placed
"""


def write_shards(folder):
    placed = {}
    for layer in range(SHARDS):
        shard = f"model-{layer + 1:05d}-of-{SHARDS:05d}.safetensors"
        names = [
            f"model.layers.{layer}.mlp.experts.{n // 3}.{('gate', 'up', 'down')[n % 3]}_proj.weight"
            for n in range(TENSORS_PER_SHARD)
        ]
        write_sparse(folder / shard, dict.fromkeys(names, (768, 2048)))
        placed |= dict.fromkeys(names, shard)
    settings = {INDEX: to_json({"weight_map": placed}), CONFIG: llama_config()}
    write_tree(folder, settings | tokenizer_files())


def compare_shards(folder):
    write_shards(folder)
    # Another audit's benchmark on this machine must not be waited for.
    os.environ["FLEETCHECK_LOCK_DIR"] = str(folder)
    ours = [*COMMAND, "run", "--local", "--model", folder, "--only", "checkpoint"]
    plain = [sys.executable, "-c", PLAIN_SCRIPT, folder]
    fast, slow = best_seconds(
        lambda: subprocess.run(ours, check=True, capture_output=True),
        lambda: subprocess.run(plain, check=True),
        repeats=7,
    )
    detail = f"{fast:.2f} s against {slow:.2f} s"
    show("checkpoint on 49 shards, whole process", fast / slow, at_most=0.25, detail=detail)
    show("its peak memory", peak_megabytes(ours), at_most=200, unit=" MB")


def compare_gguf(folder):
    def describe(writer):
        writer.add_token_list([f"token{n}" for n in range(TOKENS)])
        writer.add_token_types([gguf.TokenType.NORMAL] * TOKENS)
        writer.add_token_merges([f"token {n}" for n in range(TOKENS)])

    tensors = gguf_tensors(llama_weights(), [Quant.Q8_0])
    path = write_tree(folder, gguf_files(tensors, describe)) / GGUF_FILE
    assert len(read_checkpoint(path).files[0].metadata["tokenizer.ggml.tokens"]) == TOKENS
    fast, slow = best_seconds(
        lambda: read_checkpoint(path), lambda: gguf.GGUFReader(path), repeats=2
    )
    detail = f"{fast * 1000:.0f} ms against {slow:.2f} s"
    show("reading a GGUF of 150,000 tokens", slow / fast, at_least=100, detail=detail)


def main():
    for compare in (compare_shards, compare_gguf):
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch))


if __name__ == "__main__":
    run_benchmark(main)
