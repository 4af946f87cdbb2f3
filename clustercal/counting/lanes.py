"""A vector of 16 float64 values for Numba functions, held in the processor's SIMD registers.

Numba's own vectoriser gives up on loops as short as a leaf of the tree. LLVM turns these
operations into whatever the processor has (AVX-512, AVX2, NEON), and no sum is reordered.
Lanes have the operators +, -, * and /, and a number given in place of lanes fills them all.
Places are 16 int32 values, such as indices into a histogram, and can only be added.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, lower_cast, models, register_model

from clustercal.arrays import FloatArray
from clustercal.compiled import inlined

WIDTH = 16  # lanes in a vector: two AVX-512 registers, or four of AVX2
Lanes = Any  # what the vector is to mypy, which cannot follow Numba's types
_BIT, _INT32, _INT64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
_VECTOR, _INDICES = ir.VectorType(ir.DoubleType(), WIDTH), ir.VectorType(_INT32, WIDTH)


class _VectorType(types.Type):
    """A type by which Numba knows a vector, whose lanes each hold a `number`."""

    def __init__(self, number: Any, vector: Any) -> None:
        super().__init__(f"Lanes({number})")
        self.number, self.vector = number, vector


_LANES, _PLACES = _VectorType(types.float64, _VECTOR), _VectorType(types.int32, _INDICES)
_ROWS, _INDEX_ROWS = types.float64[:, ::1], types.uint32[:, ::1]
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


@lower_cast(types.Number, _VectorType)
def _fill(context: Any, builder: Any, kind: Any, lanes: _VectorType, value: Any) -> Any:
    number = context.cast(builder, value, kind, lanes.number)
    first = builder.insert_element(lanes.vector(None), number, _INT32(0))
    return builder.shuffle_vector(first, first, _INDICES(None))


def _primitive(signature: Any, name: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Let compiled code call a function that writes LLVM's instructions, or call it by a `name`.

    The caller leaves out the first argument, which is LLVM's builder. An array reaches the
    function as a pointer to its data.
    """

    def define(write: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            values = list(arguments)
            for i, kind in enumerate(signature.args):
                if isinstance(kind, types.Array):
                    values[i] = context.make_array(kind)(context, builder, values[i]).data
            builder.has_avx512 = "+avx512f" in context.codegen().magic_tuple()[2]
            result = write(builder, *values)
            return context.get_dummy_value() if result is None else result

        class Rule(AbstractTemplate):
            key = name or write

            def generic(self, kinds: Any, keywords: Any) -> Any:
                # Operators must stay as they are for numbers, in all of this process's code.
                return signature if name is None or signature.return_type in kinds else None

        infer_global(Rule.key, types.Function(Rule))
        lower_builtin(Rule.key, *signature.args)(lower)
        return write

    return define


def _call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, values, **flags)


def _pointer(builder: Any, array: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), kind.as_pointer())


def _row(builder: Any, array: Any, row: Any, kind: Any = _VECTOR) -> Any:
    return _pointer(builder, array, builder.mul(row, _INT64(WIDTH)), kind)


@_primitive(_LANES(_ROWS, types.int64))
def load(builder: Any, array: Any, row: Any) -> Any:
    """Read a row of an array with shape (n, WIDTH)."""
    return builder.load(_row(builder, array, row), align=8)


@_primitive(types.none(_ROWS, types.int64, _LANES))
def store(builder: Any, array: Any, row: Any, values: Any) -> None:
    """Write a row of an array with shape (n, WIDTH)."""
    builder.store(values, _row(builder, array, row), align=8)


@_primitive(types.none(_INDEX_ROWS, types.int64, _PLACES))
def store_places(builder: Any, array: Any, row: Any, places: Any) -> None:
    """Write a row of a uint32 array with shape (n, WIDTH)."""
    builder.store(places, _row(builder, array, row, _INDICES), align=4)


@_primitive(_PLACES(_LANES))
def truncated(builder: Any, values: Any) -> Any:
    """Return the whole part of each lane, as places."""
    return builder.fptosi(values, _INDICES)


@_primitive(_PLACES(_PLACES, _PLACES), operator.add)
def _add_places(builder: Any, left: Any, right: Any) -> Any:
    return builder.add(left, right)


@_primitive(_PLACES(_PLACES, _PLACES, _LANES, _LANES))
def stepped(builder: Any, places: Any, step: Any, values: Any, edge: Any) -> Any:
    """Add a step to the places whose values are at or above an edge."""
    is_above = builder.fcmp_ordered(">=", values, edge)
    return builder.select(is_above, builder.add(places, step), places)


@_primitive(types.int64(types.uint32[::1], types.int64, _PLACES, types.int64))
def pack_places(builder: Any, array: Any, size: Any, places: Any, bits: Any) -> Any:
    """Write the places whose bit is set after an array's first `size`; return its new size."""
    return _pack(builder, array, size, places, bits, "v16i32")


@_primitive(types.int64(types.float64[::1], types.int64, _LANES, types.int64))
def pack(builder: Any, array: Any, size: Any, values: Any, bits: Any) -> Any:
    """Write the lanes whose bit is set after an array's first `size`; return its new size."""
    return _pack(builder, array, size, values, bits, "v8f64")


def _pack(builder: Any, array: Any, size: Any, lanes: Any, bits: Any, kind: str) -> Any:
    """Only AVX-512 can pack lanes quickly. Other processors write them all, the rest as zeros."""
    mask = builder.bitcast(builder.trunc(bits, ir.IntType(WIDTH)), ir.VectorType(_BIT, WIDTH))
    end, lanes_in_register = size, {"v16i32": 16, "v8f64": 8}[kind]
    for register in np.arange(WIDTH).reshape(-1, lanes_in_register).tolist():
        choice = ir.VectorType(_INT32, lanes_in_register)(register)
        part, kept = (builder.shuffle_vector(x, x, choice) for x in (lanes, mask))
        if builder.has_avx512:
            part = _call(builder, f"x86.avx512.mask.compress.{kind}", part.type, part, part, kept)
            written = builder.ctpop(builder.and_(bits, _INT64((2 << register[-1]) - 1)))
        else:
            part, written = builder.select(kept, part, part.type(None)), _INT64(register[-1] + 1)
        builder.store(part, _pointer(builder, array, end, part.type), align=4)
        end = builder.add(size, written)
    return end


@_primitive(types.none(types.float64[::1]))
def prefetch(builder: Any, array: Any) -> None:
    """Start to bring the first cache line of an array from memory, without waiting for it."""
    read, to_second_level, as_data = _INT32(0), _INT32(2), _INT32(1)
    _call(builder, "prefetch.p0", ir.VoidType(), array, read, to_second_level, as_data)


@_primitive(_LANES(_LANES))
def spread(builder: Any, value: Any) -> Any:
    """Copy one number into every lane."""
    return value


@_primitive(_LANES(_LANES, _LANES, _LANES, _LANES))
def where_below(builder: Any, value: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """Take `then` in the lanes where value < limit, and `otherwise` in the rest."""
    return builder.select(builder.fcmp_ordered("<", value, limit), then, otherwise)


@_primitive(types.int64(_LANES, _LANES))
def bits_below(builder: Any, value: Any, limit: Any) -> Any:
    """Return an integer with one bit set for each lane where value < limit."""
    bits = builder.bitcast(builder.fcmp_ordered("<", value, limit), ir.IntType(WIDTH))
    return builder.zext(bits, _INT64)


@_primitive(types.int64(types.int64))
def first_lane(builder: Any, bits: Any) -> Any:
    """Return the position of the lowest bit that is set."""
    return builder.cttz(bits, _BIT(0))


@_primitive(types.int64(types.int64))
def count_lanes(builder: Any, bits: Any) -> Any:
    """Return the number of bits that are set."""
    return builder.ctpop(bits)


@_primitive(types.float64(_LANES))
def least(builder: Any, values: Any) -> Any:
    """Return the smallest lane."""
    name = f"vector.reduce.fmin.v{WIDTH}f64"
    return _call(builder, name, ir.DoubleType(), values, fastmath=("nnan", "nsz"))


def _lanewise(name: str) -> Any:
    """Return one of LLVM's functions of a number, applied to each lane."""

    @_primitive(_LANES(_LANES))
    def apply(builder: Any, values: Any) -> Any:
        return _call(builder, f"{name}.v{WIDTH}f64", _VECTOR, values)

    return apply


def _define(operation: Callable[..., Any], instruction: str) -> None:
    """Give lanes an arithmetic operator. A product may be fused with the sum that follows it."""

    @_primitive(_LANES(_LANES, _LANES), operation)
    def apply(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, instruction)(left, right, flags=("contract",))


sqrt, absolute = _lanewise("sqrt"), _lanewise("fabs")
_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@inlined
def first_lanes(count: int) -> int:
    """Return a bit for each of so many lanes, or for all of them."""
    return (1 << min(count, WIDTH)) - 1


@inlined
def add_to(array: FloatArray, row: int, values: Lanes) -> None:
    """Add to a row of an array with shape (n, WIDTH)."""
    store(array, row, load(array, row) + values)


@inlined
def larger(a: Lanes, b: Lanes) -> Lanes:
    """Return the larger of two values in each lane."""
    return where_below(a, b, b, a)


@inlined
def squared_distances(rows: FloatArray, first: int, x: float, y: float, z: float) -> Lanes:
    """Return the squared distances from a point to those whose x, y and z are three rows."""
    dx, dy, dz = load(rows, first) - x, load(rows, first + 1) - y, load(rows, first + 2) - z
    return dx * dx + dy * dy + dz * dz


def side_by_side(table: FloatArray, spare: float) -> FloatArray:
    """Return a table's entries WIDTH at a time, with a row for each column and a lane for each."""
    padded = np.full((len(table) + -len(table) % WIDTH, table.shape[1]), spare)
    padded[: len(table)] = table
    return padded.reshape(-1, WIDTH, table.shape[1]).transpose(0, 2, 1).reshape(-1, WIDTH)


def aligned_zeros(n_rows: int) -> FloatArray:
    """Return rows of WIDTH zeros that start on a cache line, where vectors load fastest."""
    memory = np.zeros((n_rows + 1) * WIDTH)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + n_rows * WIDTH].reshape(n_rows, WIDTH)
