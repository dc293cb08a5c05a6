"""Runs the dequantizer of a ComfyUI install's GGUF node, the way that its loader does."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from fleetcheck.checks.lib.formats.ggml_types import BY_NAME
from fleetcheck.checks.lib.formats.tensors import Tensor
from fleetcheck.checks.lib.text import describe_error, shortened
from fleetcheck.checks.model.gguf_load.dequantizer import CHECKED_BLOCKS, Blocks
from fleetcheck.checks.observations import Finding, FindingError

_PACKAGE = "_fleetcheck_comfyui_gguf"
# ComfyUI's registry installs the node under a lower-case name.
_FOLDERS = ("custom_nodes/ComfyUI-GGUF", "custom_nodes/comfyui-gguf", ".")
_NATIVE = {"F32": torch.float32, "F16": torch.float16}


class ComfyUi:
    """A `Dequantizer` that takes whole tensors and computes in FP16."""

    chunk_bytes: int | None = None
    tolerance = 0.02

    def __init__(self, install: Path) -> None:
        self._dequantize_tensor = _load(install)

    def prepare(self, dtype: str) -> str:
        return "ComfyUI-GGUF"

    def to_fp16(
        self, blocks: Blocks, tensor: Tensor, shape: tuple[int, ...], device: str = "cpu"
    ) -> Any:
        raw: Any = torch.from_numpy(blocks).reshape(*tensor.shape[:-1], -1).to(device)
        if tensor.dtype in _NATIVE:
            raw = raw.view(_NATIVE[tensor.dtype]).reshape(shape)
        raw.tensor_type = gguf.GGMLQuantizationType[tensor.dtype]
        raw.tensor_shape = torch.Size(shape)
        raw.patches = []
        try:
            values = self._dequantize_tensor(raw, dtype=torch.float16)
        except Exception as error:
            raise _failed(tensor, f"raised {describe_error(error)}") from error
        # Its fallback to gguf-py keeps the stored shape.
        found = (getattr(values, "dtype", type(values)), tuple(getattr(values, "shape", ())))
        if found not in ((torch.float16, shape), (torch.float16, tensor.shape)):
            raise _failed(tensor, f"gave {found[0]} {list(found[1])}, not FP16 {list(shape)}")
        return values.reshape(shape)

    def sweep(self, blocks: Blocks, tensor: Tensor, shape: tuple[int, ...]) -> NDArray[Any]:
        values = self.to_fp16(blocks, tensor, shape).reshape(-1)
        return np.array(values[-CHECKED_BLOCKS * BY_NAME[tensor.dtype].block_elements :].numpy())


def _load(install: Path) -> Any:
    folder = next((install / f for f in _FOLDERS if (install / f / "dequant.py").is_file()), None)
    if folder is None:
        message = f"should hold {_FOLDERS[0]}/dequant.py, but does not"
        raise _unusable(install, message, "give ComfyUI's folder, and install ComfyUI-GGUF in it")
    # A bare package lets dequant.py import the modules beside it. The real one would start ComfyUI.
    package = ModuleType(_PACKAGE)
    package.__path__ = [str(folder)]
    for name in [name for name in sys.modules if name.startswith(_PACKAGE)]:
        del sys.modules[name]
    sys.modules[_PACKAGE] = package
    sys.path.append(str(install))
    previous, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(f"{_PACKAGE}.dequant").dequantize_tensor
    except Exception as error:
        message = f"{sys.executable} cannot load dequantize_tensor: {describe_error(error)}"
        hint = "set `python:` to ComfyUI's interpreter, or install the node again"
        raise _unusable(folder / "dequant.py", message, hint) from error
    finally:
        sys.dont_write_bytecode = previous
        sys.path.remove(str(install))


def _unusable(subject: Path, message: str, hint: str) -> FindingError:
    return FindingError(
        Finding(
            "gguf_load.no_comfyui",
            severity="error",
            subject=str(subject),
            message=message,
            hint=hint,
        )
    )


def _failed(tensor: Tensor, what: str) -> FindingError:
    return FindingError(
        Finding(
            "gguf_load.dequantize_failed",
            subject=shortened(tensor.name),
            message=f"ComfyUI-GGUF should dequantize this {tensor.dtype}, but {shortened(what)}",
            hint="update ComfyUI-GGUF and gguf, or use another quantization",
        )
    )
