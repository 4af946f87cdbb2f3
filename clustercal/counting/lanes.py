"""A vector of 16 float64 values for Numba functions, held in the processor's SIMD registers.

Numba's own vectoriser gives up on loops as short as a leaf of the tree. LLVM turns these
operations into whatever the processor has (AVX-512, AVX2, NEON), and no sum is reordered.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from clustercal.arrays import FloatArray
from clustercal.compiled import inlined

WIDTH = 16  # lanes in a vector: two AVX-512 registers, or four of AVX2
intrinsic: Any = extending.intrinsic  # callers leave out the first argument, unknown to mypy
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


class _LanesType(types.Type):
    """The type by which Numba knows the vector."""


_LANES = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _row_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, args[0])
    row = context.cast(builder, args[1], signature.args[1], types.intp)
    first = builder.gep(array.data, [builder.mul(row, row.type(WIDTH))])
    return builder.bitcast(first, _VECTOR.as_pointer())


@intrinsic
def load(typer: Any, array: Any, row: Any) -> Any:
    """Read a row of a contiguous float64 array with shape (n, WIDTH)."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_row_pointer(context, builder, signature, args), align=8)

    return _LANES(array, row), build


@intrinsic
def store(typer: Any, array: Any, row: Any, values: Any) -> Any:
    """Write a row of a contiguous float64 array with shape (n, WIDTH)."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _row_pointer(context, builder, signature, args), align=8)
        return context.get_dummy_value()

    return types.none(array, row, _LANES), build


@intrinsic
def store_indices(typer: Any, array: Any, row: Any, values: Any) -> Any:
    """Write whole numbers to a row of a contiguous uint32 array with shape (n, WIDTH)."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(ir.IntType(32), WIDTH)
        pointer = builder.bitcast(
            _row_pointer(context, builder, signature, args), kind.as_pointer()
        )
        builder.store(builder.fptosi(args[2], kind), pointer, align=4)
        return context.get_dummy_value()

    return types.none(array, row, _LANES), build


@intrinsic
def prefetch(typer: Any, array: Any) -> Any:
    """Start to bring the first cache line of an array from memory, without waiting for it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, number = context.make_array(array)(context, builder, args[0]).data, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [data.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [data, number(0), number(2), number(1)])  # read, to L2, as data
        return context.get_dummy_value()

    return types.none(array), build


@intrinsic
def spread(typer: Any, value: Any) -> Any:
    """Copy one number into every lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

    return _LANES(types.float64), build


@intrinsic
def where_below(typer: Any, value: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """Take `then` in the lanes where value < limit, and `otherwise` in the rest."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return _LANES(_LANES, _LANES, _LANES, _LANES), build


@intrinsic
def bits_below(typer: Any, value: Any, limit: Any) -> Any:
    """Return an integer with one bit set for each lane where value < limit."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(WIDTH))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(_LANES, _LANES), build


@intrinsic
def first_lane(typer: Any, bits: Any) -> Any:
    """Return the position of the lowest bit that is set."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), build


def _lanewise(function: str) -> Any:
    """Return one of LLVM's functions of a number, applied to each lane."""

    @intrinsic
    def apply(typer: Any, values: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind, name = ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.{function}.v{WIDTH}f64"
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

        return _LANES(_LANES), build

    return apply


sqrt, absolute, floor = _lanewise("sqrt"), _lanewise("fabs"), _lanewise("floor")


@intrinsic
def least(typer: Any, values: Any) -> Any:
    """Return the smallest lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [_VECTOR])
        name = f"llvm.vector.reduce.fmin.v{WIDTH}f64"
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return types.float64(_LANES), build


def _define(operation: Callable[..., Any], instruction: str) -> None:
    """Give lanes an arithmetic operator. A product may be fused with the sum that follows it."""

    @intrinsic
    def apply(typer: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=("contract",))

        return _LANES(_LANES, _LANES), build

    @overload(operation, strict=False)
    def choose(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if left == right == _LANES else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@inlined
def larger(a: Any, b: Any) -> Any:
    """Return the larger of two values in each lane."""
    return where_below(a, b, b, a)


@inlined
def squared_distances(rows: FloatArray, first: int, x: float, y: float, z: float) -> Any:
    """Return the squared distances from a point to those whose x, y and z are three rows."""
    dx = load(rows, first) - spread(x)
    dy = load(rows, first + 1) - spread(y)
    dz = load(rows, first + 2) - spread(z)
    return dx * dx + dy * dy + dz * dz


def aligned_zeros(n_rows: int) -> FloatArray:
    """Return rows of WIDTH zeros that start on a cache line, where vectors load fastest."""
    memory = np.zeros((n_rows + 1) * WIDTH)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + n_rows * WIDTH].reshape(n_rows, WIDTH)
