"""Turns numbers into the bytes of a ggml type, and back."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetcheck.checks.serving.graph_ops.ggml.inputs import (
    INTEGER_TYPES,
    PATTERNS,
    Numbers,
    value_range,
)
from fleetcheck.checks.serving.graph_ops.ggml.library import Library
from fleetcheck.checks.serving.graph_ops.outcomes import OutcomeError, Verdict
from fleetcheck.checks.serving.graph_ops.records import GgmlOperation, Tensor

Bytes = NDArray[np.uint8]

_PLAIN_TYPES: dict[str, Any] = {"f32": np.float32, "f16": np.float16, **INTEGER_TYPES}
_INTEGER_SCALE = 100
_ToFloat = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class Encoder:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._traits = library.headers.struct("ggml_type_traits", "to_float")
        self._pools: dict[tuple[str, int, float, float], Bytes] = {}

    def block(self, type_name: str) -> tuple[int, int]:
        """How many values a block of this type holds, and in how many bytes."""
        number = self._library.numbering.types[type_name]
        return self._library.ggml_blck_size(number), self._library.ggml_type_size(number)

    def seeded(self, operation: GgmlOperation, position: int, nbytes: int) -> Bytes:
        """The memory behind one source. It is the same on every call and every node."""
        source = operation.sources[position]
        if pattern := PATTERNS.get((operation.op, position)):
            values = pattern(operation, source.shape[::-1], np.random.default_rng(position))
            return _laid_out(self._encode(values, source.type), source, nbytes)
        key = (source.type, position, *value_range(operation, position))
        if key not in self._pools:
            self._pools[key] = self._pool(*key)
        pool = self._pools[key]
        return np.tile(pool, -(-nbytes // pool.size))[:nbytes]

    def decode(self, data: Bytes, type_name: str) -> Numbers:
        if type_name in _PLAIN_TYPES:
            plain: Numbers = data.view(_PLAIN_TYPES[type_name])
            return plain
        elements, nbytes = self.block(type_name)
        values = np.empty(data.size // nbytes * elements, np.float32)
        _ToFloat(self._to_float(type_name))(data.ctypes.data, values.ctypes.data, values.size)
        return values

    def _to_float(self, type_name: str) -> int:
        traits = self._library.ggml_get_type_traits(self._library.numbering.types[type_name])
        if not (function := self._traits.from_address(traits).to_float):
            raise OutcomeError(Verdict.NOT_CHECKED, f"ggml cannot convert values of {type_name}")
        return int(function)

    def _pool(self, type_name: str, position: int, low: float, high: float) -> Bytes:
        """Quantizing a whole matrix would take minutes, so a few blocks are repeated.

        Their number is prime, so a kernel that reads the wrong row or block gets different values.
        """
        elements, _ = self.block(type_name)
        blocks = 65_521 if elements == 1 else 2039 if elements <= 64 else 257
        values = np.random.default_rng(position).uniform(low, high, blocks * elements)
        scale = _INTEGER_SCALE if type_name in INTEGER_TYPES else 1
        return self._encode(values * scale, type_name)

    def _encode(self, values: Numbers, type_name: str) -> Bytes:
        if type_name in _PLAIN_TYPES:
            return np.ascontiguousarray(values, _PLAIN_TYPES[type_name]).ravel().view(np.uint8)
        # If ggml cannot decode a type, it cannot encode it either.
        self._to_float(type_name)
        number = self._library.numbering.types[type_name]
        elements, nbytes = self.block(type_name)
        floats = np.ascontiguousarray(values, np.float32).ravel()
        data = np.zeros(floats.size // elements * nbytes, np.uint8)
        importance = np.ones(elements, np.float32)
        weighted = self._library.ggml_quantize_requires_imatrix(number)
        self._library.ggml_quantize_chunk(
            *(number, floats.ctypes.data, data.ctypes.data, 0, floats.size // elements, elements),
            importance.ctypes.data if weighted else None,
        )
        return data


def _laid_out(data: Bytes, source: Tensor, nbytes: int) -> Bytes:
    """Spread contiguous values over the source's strides."""
    memory = np.zeros(nbytes, np.uint8)
    if source.elements:
        shape = (*source.shape[::-1], data.size // source.elements)
        view = np.ndarray(shape, np.uint8, memory, strides=(*source.strides[::-1], 1))
        view[...] = data.reshape(shape)
    return memory
