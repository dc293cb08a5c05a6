"""Writes weight files from raw bytes, in any type and at any offset, and damages them in place."""

import itertools
import json
import os
import struct
from pathlib import Path

import gguf
import numpy as np

from fleetcheck.checks.lib.formats.checkpoint import read_checkpoint
from fleetcheck.checks.observations import Step

Quant = gguf.GGMLQuantizationType
_NAMES = {"f8": "F64", "f4": "F32", "f2": "F16", "i8": "I64", "i4": "I32", "u1": "U8", "b1": "BOOL"}


def trained(*shape, dtype=np.float16, seed=0):
    """Values that look like a model's."""
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.02).astype(dtype)


def bf16(values):
    """The type's name and the bits of these values, as `write_safetensors` takes them."""
    return "BF16", (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def write_safetensors(path, tensors, data_start=None):
    """Write arrays, or pairs of a type's name and an array of its bits, in the order given."""
    typed = {
        name: value if isinstance(value, tuple) else (_NAMES[value.dtype.str[1:]], value)
        for name, value in tensors.items()
    }
    header, at = {}, 0
    for name, (dtype, array) in typed.items():
        header[name] = {
            "dtype": dtype,
            "shape": array.shape,
            "data_offsets": [at, at + array.nbytes],
        }
        at += array.nbytes
    text = json.dumps(header).encode()
    text = text.ljust(data_start - 8 if data_start else len(text) + -len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, array in typed.values():
            file.write(np.ascontiguousarray(array).data)
    return Path(path)


def random_blocks(kind, rows, columns, seed=0):
    """Rows of quantized bytes that are random but for one bit, which keeps every scale finite."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    shape = (rows, columns // elements * size)
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8) & 0xBF


def write_gguf(path, tensors, original_shapes=None, alignment=None):
    """Write arrays of floats, or pairs of a `Quant` and its rows of bytes."""
    writer = gguf.GGUFWriter(path, "flux")
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, shape in (original_shapes or {}).items():
        writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
    for name, value in tensors.items():
        kind, array = value if isinstance(value, tuple) else (None, value)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def stored(path, name):
    """The header's entry for a tensor."""
    (found,) = [t for file in read_checkpoint(path).files for t in file.tensors if t.name == name]
    return found


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def when_reached(check, step, action, skip=0):
    """Make a check call `action` at a step that starts with this text, after `skip` of them."""

    class Interrupted(type(check)):
        def run(self, host):
            matches = itertools.count()
            for seen in check.run(host):
                yield seen
                if isinstance(seen, Step) and seen.text.startswith(step) and next(matches) == skip:
                    action()

    return Interrupted(**vars(check))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)
