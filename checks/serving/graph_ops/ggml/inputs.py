"""Seeded inputs for ggml's operations, within the range that each operation is defined on."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fleetcheck.checks.serving.graph_ops.records import GgmlOperation
from fleetcheck.checks.serving.graph_ops.replayer import FEW_RESULTS

Numbers = NDArray[np.generic]
# Gives every value of a source; the shape is ggml's, reversed.
Pattern = Callable[[GgmlOperation, tuple[int, ...], Generator], Numbers]

INTEGER_TYPES = {"i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
# Angles lose precision as positions grow, and backends lose it differently.
_POSITIONS = 512
# The CPU sums attention in 16 bits: over many more keys, the reference itself would be wrong.
_MAX_KEYS = 4096
_POSITIVE, _DECAY = (0.25, 1.0), (0.5, 0.95)
_RANGES = {
    ("UNARY", 0): (-4.0, 4.0),
    ("GLU", 0): (-4.0, 4.0),
    ("SOFT_MAX", 0): (-4.0, 4.0),
    ("DIV", 1): _POSITIVE,
    ("LOG", 0): (0.01, 0.5),
    ("SQRT", 0): _POSITIVE,
    ("ROPE", 2): (1.0, 8.0),
    # A recurrence must shrink its state, or rounding differences grow without bound.
    ("SSM_SCAN", 3): (-1.0, -0.25),
    ("RWKV_WKV6", 4): _DECAY,
    ("RWKV_WKV7", 1): _DECAY,
    ("RWKV_WKV7", 4): (-0.05, 0.05),
    ("RWKV_WKV7", 5): (-0.05, 0.05),
    ("GATED_LINEAR_ATTN", 3): _DECAY,
    ("GATED_DELTA_NET", 0): (-0.1, 0.1),
    ("GATED_DELTA_NET", 1): (-0.1, 0.1),
    ("GATED_DELTA_NET", 3): (-0.5, -0.01),
    ("GATED_DELTA_NET", 4): _POSITIVE,
    # They overwrite parts of this source; the rest would only dilute the error.
    ("SET_ROWS", 2): (0.0, 0.0),
    ("CPY", 1): (0.0, 0.0),
}


def value_range(operation: GgmlOperation, position: int) -> tuple[float, float]:
    """The range of the uniform values for a source that has no pattern."""
    usual = (-1.0, 1.0)
    if operation.elements < FEW_RESULTS:
        # In 16 bits, a long sum of only positive terms stops growing.
        usual = (-0.5, 1.0) if operation.op.startswith("MUL_MAT") else _POSITIVE
    return _RANGES.get((operation.op, position), usual)


def _below(limit: Callable[[GgmlOperation], int]) -> Pattern:
    return lambda operation, shape, random: random.integers(0, max(limit(operation), 1), shape)


def _distinct_below(limit: Callable[[GgmlOperation], int]) -> Pattern:
    """No index repeats within a row: a token's experts differ, and a cache row has one writer."""

    def pattern(operation: GgmlOperation, shape: tuple[int, ...], random: Generator) -> Numbers:
        count, rows = max(limit(operation), 1), int(np.prod(shape[:-1]))
        picks = [np.resize(random.permutation(count), shape[-1]) for _ in range(rows)]
        return np.reshape(picks, shape)

    return pattern


def _without_ties(_: GgmlOperation, shape: tuple[int, ...], random: Generator) -> Numbers:
    return random.permuted(np.broadcast_to(np.linspace(-1, 1, shape[-1]), shape), axis=-1)


def _causal_mask(_: GgmlOperation, shape: tuple[int, ...], random: Generator) -> Numbers:
    """Each query sees one key more than the last. The values stand for ALiBi's distances."""
    queries, keys = shape[-2:]
    last_seen = np.maximum(np.arange(queries) + keys - queries, 0)
    seen = random.uniform(-1, 0, keys).astype(np.float32)
    # Spread over the whole cache, so that every block of it is still read.
    seen[1:][random.uniform(0, keys, keys - 1) > _MAX_KEYS] = -np.inf
    mask = np.where(np.arange(keys) <= last_seen[:, None], seen, np.float32(-np.inf))
    return np.broadcast_to(mask, shape)


def _triangular(_: GgmlOperation, shape: tuple[int, ...], random: Generator) -> Numbers:
    """The diagonal dominates, so that the system is well conditioned."""
    size = shape[-1]
    return np.tril(random.uniform(-1, 1, shape) / size, -1) + np.eye(size)


PATTERNS: dict[tuple[str, int], Pattern] = {
    ("GET_ROWS", 1): _below(lambda operation: operation.sources[0].shape[1]),
    ("SET_ROWS", 1): _distinct_below(lambda operation: operation.shape[1]),
    ("MUL_MAT_ID", 2): _distinct_below(lambda operation: operation.sources[0].shape[2]),
    ("ADD_ID", 2): _distinct_below(lambda operation: operation.sources[1].shape[1]),
    ("SSM_SCAN", 6): _distinct_below(lambda operation: operation.sources[0].shape[3]),
    ("ROPE", 1): _below(lambda _: _POSITIONS),
    ("ARGMAX", 0): _without_ties,
    ("ARGSORT", 0): _without_ties,
    ("TOP_K", 0): _without_ties,
    ("FLASH_ATTN_EXT", 3): _causal_mask,
    ("SOFT_MAX", 1): _causal_mask,
    ("SOLVE_TRI", 0): _triangular,
}
# These only move their first sources, so any integers are valid there.
_COPIED_SOURCES = {"CONCAT": 2, "CONT": 1, "CPY": 2, "DUP": 1, "GET_ROWS": 1, "REPEAT": 1}


def unknown_indices(operation: GgmlOperation) -> bool:
    """Whether it has integer inputs whose valid range is not known here."""
    return any(
        source.type in INTEGER_TYPES
        and (operation.op, position) not in PATTERNS
        and position >= _COPIED_SOURCES.get(operation.op, 0)
        for position, source in enumerate(operation.sources)
    )
