"""Holds `launch` against the real vLLM's config classes, on a pretended GPU: `make compare-vllm`.

It exits 1 on any false refusal or miss. With `--record`, it rewrites the table of vLLM's verdicts
that the ordinary tests replay.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

from fleetcheck.checks.serving.launch.command import long_name
from fleetcheck.checks.serving.launch.servers import VLLM
from tests.comparisons.vllm_pairs import GPUS, MEMORY, VERDICTS, seeded_pairs
from tests.support.needs import ROOT

PREFIX = Path(os.environ.get("VLLM_PREFIX") or ROOT / ".tools/vllm")


def ask_vllm(pairs, root):
    questions = [
        {
            "words": [str(pair.write(root)), *shlex.split(pair.flags)],
            "gpus": {"count": GPUS, "capability": pair.capability, "memory": MEMORY},
        }
        for pair in pairs
    ]
    (root / "questions.json").write_text(json.dumps(questions))
    env = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "CRITICAL"}
    judge = [PREFIX / "bin/python", "-m", "tests.comparisons.vllm_judge"]
    subprocess.run(
        [*judge, root / "questions.json", root / "answers.json"],
        env=os.environ | env | {"VLLM_CACHE_ROOT": str(PREFIX / "cache")},
        cwd=ROOT,
        check=True,
    )
    return json.loads((root / "answers.json").read_text())


def misread_flags(flags):
    """vLLM's flags that `launch` takes for another one."""
    for spellings in flags:
        names = {long_name(VLLM, spelling) for spelling in spellings} - {None}
        if not names <= set(spellings):
            yield f"misread flag: {spellings} as {names}"


def disagreements(pairs, verdicts, root):
    for pair, verdict in zip(pairs, verdicts, strict=True):
        ours = pair.refusals(root, PREFIX / "bin/vllm")
        if "failed" in verdict:
            yield f"no verdict: {pair}: {verdict['failed'][:200]}"
        elif ours and not verdict:
            yield f"false refusal: {pair}: {ours}"
        elif verdict and not ours:
            yield f"miss: {pair}: {verdict['refused'][:200]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    pairs = list(seeded_pairs(arguments.pairs, arguments.seed))
    with tempfile.TemporaryDirectory() as scratch:
        answers = ask_vllm(pairs, Path(scratch))
        verdicts = answers["verdicts"]
        wrong = [*misread_flags(answers["flags"]), *disagreements(pairs, verdicts, Path(scratch))]
    refused = sum("refused" in verdict for verdict in verdicts)
    print(*wrong, f"{len(pairs)} pairs, {refused} refused by vLLM, {len(wrong)} wrong", sep="\n")
    if arguments.record:
        rows = (
            ["refuses" if verdict else "accepts", *map(str, astuple(pair))]
            for pair, verdict in zip(pairs, verdicts, strict=True)
        )
        VERDICTS.write_text("".join("\t".join(row) + "\n" for row in rows))
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
