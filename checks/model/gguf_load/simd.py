"""The one vector operation that the dequantizing kernels share.

Without it, LLVM unrolls a 16-step loop and then does not vectorize it, which is several times
slower. The vectors here are LLVM's portable ones, so it still picks each CPU's instructions.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 16

_BYTES = ir.VectorType(ir.IntType(8), LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_FIELD = types.UniTuple(types.int64, 3)


def _splat(builder: Any, value: Any, vector: Any) -> Any:
    """Put one number in every lane."""
    if vector is _BYTES:
        value = builder.trunc(value, _BYTES.element)
    first = builder.insert_element(vector(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


def _address(builder: Any, array: Any, at: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(array.data, [at]), vector.as_pointer())


def _bits(builder: Any, block: Any, field: Any) -> tuple[Any, Any]:
    """Cut a field out of 16 bytes; also give its width in bits."""
    at, shift, width = (builder.extract_value(field, index) for index in range(3))
    mask = builder.sub(builder.shl(width.type(1), width), width.type(1))
    loaded = builder.load(_address(builder, block, at, _BYTES), align=1)
    shifted = builder.lshr(loaded, _splat(builder, shift, _BYTES))
    return builder.and_(shifted, _splat(builder, mask, _BYTES)), width


def _generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    row, at, block, low, high, offset, scale, dmin = arguments
    row = context.make_array(signature.args[0])(context, builder, row)
    block = context.make_array(signature.args[2])(context, builder, block)
    low, width = _bits(builder, block, low)
    high, _ = _bits(builder, block, high)
    # To shift a byte by 8 is undefined, even when it is zero.
    high = builder.shl(high, _splat(builder, builder.and_(width, width.type(7)), _BYTES))
    levels = builder.sub(builder.or_(low, high), _splat(builder, offset, _BYTES))
    scaled = builder.fmul(_splat(builder, scale, _FLOATS), builder.sitofp(levels, _FLOATS))
    values = builder.fsub(scaled, _splat(builder, dmin, _FLOATS))
    builder.store(values, _address(builder, row, at, _FLOATS), align=4)
    return context.get_dummy_value()


def _typed(
    _: Any, row: Any, at: Any, block: Any, low: Any, high: Any, offset: Any, scale: Any, dmin: Any
) -> Any:
    """Set `row[at : at + 16]` to `scale * (level - offset) - dmin`.

    A level is a signed byte made of two fields of `block`, `high` above `low`. A field is
    `(first byte, shift, width in bits)`, and lies in the same bits of 16 consecutive bytes.
    """
    integer, real = types.int64, types.float32
    return types.void(row, integer, block, _FIELD, _FIELD, integer, real, real), _generate


unpack = intrinsic(_typed)
