"""How far a correct ggml kernel may be from the CPU's, as normalised mean squared error."""

from __future__ import annotations

from fleetcheck.checks.serving.graph_ops.records import GgmlOperation

_EXACT = 1e-7
# Activations come from tables or fast approximations, and recurrences add up rounding errors.
_APPROXIMATE = 1e-5
# Backends round the operands of a product in different ways.
_PRODUCT = 5e-4
# A sum that is kept in 16 bits gains this much error with every term.
_PER_TERM = 1e-7
_MAX_BOUND = 1e-2
# Blackwell multiplies 4-bit floats natively, and quantizes the activations to match.
_NATIVE_FP4 = 2e-2

_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID", "OUT_PROD", "CONV_2D", "CONV_3D", "CONV_TRANSPOSE_2D")
_COPIES = ("CPY", "SET_ROWS")
_APPROXIMATED = (
    *("UNARY", "GLU", "SOFT_MAX", "SIN", "COS", "LOG", "ROPE", "SOLVE_TRI"),
    *("SSM_SCAN", "RWKV_WKV6", "RWKV_WKV7", "GATED_LINEAR_ATTN", "GATED_DELTA_NET"),
)
_ROUNDING = {"f32": _EXACT, "f16": 1e-6, "bf16": 1e-4, "i32": 0.0, "i64": 0.0}


def error_bound(operation: GgmlOperation, backend: str) -> float:
    if operation.op == "FLASH_ATTN_EXT":
        return _PRODUCT
    if operation.op in _PRODUCTS:
        weights = operation.sources[0]
        native = backend == "CUDA" and weights.type in ("mxfp4", "nvfp4")
        return _NATIVE_FP4 if native else _sum_of(weights.shape[0])
    rounding = _ROUNDING.get(operation.type, _PRODUCT)
    if operation.op in _COPIES and rounding:
        return _PRODUCT
    return max(rounding, _APPROXIMATE) if operation.op in _APPROXIMATED else rounding


def _sum_of(terms: int) -> float:
    return min(max(_PRODUCT, terms * _PER_TERM), _MAX_BOUND)
