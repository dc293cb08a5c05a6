"""Checks the reference itself. Otherwise a CPU product would be compared only with itself."""

from __future__ import annotations

import numpy as np

from fleetcheck.checks.serving.graph_ops.comparison import Values, compare
from fleetcheck.checks.serving.graph_ops.ggml.bounds import error_bound
from fleetcheck.checks.serving.graph_ops.ggml.encoding import Encoder
from fleetcheck.checks.serving.graph_ops.outcomes import OutcomeError, Verdict
from fleetcheck.checks.serving.graph_ops.records import GgmlOperation

_ROWS, _COLUMNS = 128, 8


def spot_check(operation: GgmlOperation, result: Values, encoder: Encoder) -> None:
    """Compute one corner of a matrix product in double precision, from the decoded inputs."""
    # A second parameter hints that the weights are a known matrix, which the kernel may assume.
    if operation.op != "MUL_MAT" or any(operation.params[1:]):
        return
    weights = _first_rows(operation, 0, _ROWS, encoder)
    activations = _first_rows(operation, 1, _COLUMNS, encoder)
    if weights is None or activations is None:
        return
    exact = np.matmul(activations, weights.T, dtype=np.float64)
    corner = result.reshape(-1, operation.shape[0])[: len(activations), : len(weights)]
    outcome = compare(exact.ravel(), corner.ravel(), error_bound(operation, "CPU"))
    if outcome.verdict is not Verdict.CORRECT:
        detail = f"differs from the product in double precision, by an error of {outcome.error:.2g}"
        raise OutcomeError(Verdict.WRONG, detail)


def _first_rows(
    operation: GgmlOperation, position: int, limit: int, encoder: Encoder
) -> Values | None:
    source = operation.sources[position]
    elements, nbytes = encoder.block(source.type)
    row_bytes, count = source.shape[0] // elements * nbytes, min(source.shape[1], limit)
    if source.strides[0] != nbytes or not 0 < row_bytes <= source.strides[1]:
        return None
    memory = encoder.seeded(operation, position, count * source.strides[1]).reshape(count, -1)
    return encoder.decode(memory[:, :row_bytes].flatten(), source.type).reshape(count, -1)
