"""The real llama.cpp that .ci/install-llama-cpp installs: its folder, and ggml's own quantizers."""

import ctypes
import os
from functools import cache
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES

from tests.support.needs import ROOT, lacking


def prefix():
    """The folder that holds bin/, include/ and lib/. LLAMA_CPP_PREFIX names another build."""
    folder = Path(os.environ.get("LLAMA_CPP_PREFIX") or ROOT / ".tools" / "llama.cpp")
    if not (folder / "lib" / "libllama.so").exists():
        lacking("llama.cpp is not installed: run .ci/install-llama-cpp")
    return folder


def program(name):
    """One of llama.cpp's programs, such as llama-quantize."""
    return prefix() / "bin" / name


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", ctypes.c_int64),
        ("blck_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


@cache
def _ggml():
    library = ctypes.CDLL(str(prefix() / "lib" / "libggml-base.so"))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = (ctypes.c_int, pointer, pointer, *[count] * 3, pointer)
    library.ggml_quantize_chunk.restype = ctypes.c_size_t
    library.ggml_get_type_traits.restype = ctypes.POINTER(_TypeTraits)
    return library


def quantize(values, ggml_type):
    """Quantize rows of floats to any `gguf.GGMLQuantizationType`; returns rows of bytes."""
    values = np.ascontiguousarray(values, dtype=np.float32)
    columns = values.shape[-1]
    block, block_bytes = GGML_QUANT_SIZES[ggml_type]
    assert columns % block == 0, f"{ggml_type.name} needs rows that are a multiple of {block}"
    packed = np.zeros((*values.shape[:-1], columns // block * block_bytes), dtype=np.uint8)
    # The smallest types refuse to work without an importance matrix.
    importance = np.ones(columns, dtype=np.float32)
    needed = _ggml().ggml_quantize_requires_imatrix(int(ggml_type)) & 0xFF
    written = _ggml().ggml_quantize_chunk(
        int(ggml_type),
        values.ctypes.data,
        packed.ctypes.data,
        0,
        values.size // columns,
        columns,
        importance.ctypes.data if needed else None,
    )
    assert written == packed.nbytes
    return packed


def dequantize(packed, ggml_type):
    """Turn rows of quantized bytes into float32 with ggml's own C code."""
    packed = np.ascontiguousarray(packed).view(np.uint8)
    block, block_bytes = GGML_QUANT_SIZES[ggml_type]
    values = np.empty((*packed.shape[:-1], packed.shape[-1] // block_bytes * block), np.float32)
    to_float = _ggml().ggml_get_type_traits(int(ggml_type)).contents.to_float
    assert to_float, f"ggml cannot dequantize {ggml_type.name}"
    to_float(packed.ctypes.data, values.ctypes.data, values.size)
    return values
