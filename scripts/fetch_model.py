"""Download a model into the Hugging Face cache for `make preflight`, unless it is already here.

fleetcheck itself never downloads a model: it checks the copy that a node has.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

from huggingface_hub import constants, list_repo_files, snapshot_download

from fleetcheck.checks.lib.formats.locate import gguf_models, parse_hub_id, with_quantization

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*"]


def _patterns(files: list[str], quant: str | None) -> list[str]:
    if not quant and any(name.endswith(".safetensors") for name in files):
        return [*_SMALL_FILES, "*.safetensors"]
    if models := gguf_models(files):
        only = list(models) if len(models) == 1 and not quant else []
        chosen = only or with_quantization(models, quant or "Q4_K_M")
        return [part for model in chosen for part in models[model]]
    return [*_SMALL_FILES, "pytorch_model*.bin"]


def fetch(model: str) -> None:
    hub_id = parse_hub_id(model)
    if os.path.lexists(model) or not hub_id:
        return
    # Only a finished download leaves this mark, so an interrupted one is resumed.
    mark = Path(sys.prefix, "fetched", model.replace("/", "--"))
    cached = Path(constants.HF_HUB_CACHE, f"models--{hub_id.repo.replace('/', '--')}")
    if mark.exists() and cached.exists():
        return
    repo, revision, quant = hub_id
    patterns = _patterns(list_repo_files(repo, revision=revision), quant)
    snapshot_download(
        repo, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES
    )
    mark.parent.mkdir(exist_ok=True)
    mark.touch()


if __name__ == "__main__":
    try:
        fetch(sys.argv[1])
    except Exception as error:
        # Go on: the audit reports whether a usable copy is here.
        reason = str(error).strip().partition("\n")[0]
        print(f"could not fetch {sys.argv[1]}: {reason}", file=sys.stderr)
