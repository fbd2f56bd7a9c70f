"""Moving vectors to and from memory inside kernels. Nothing here checks bounds."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from lpm_nerfstudio.render.cpu.simd import LANES, Intrinsic, as_vector, floats, pick, shuffle

Pointer = Any
"""For annotations: an address that can be indexed."""

_INT = ir.IntType(32)


def _row(context: BaseContext, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, index: ir.Value) -> ir.Value:
    fields = context.make_array(kind)(context, builder, array)
    for size in cgutils.unpack_tuple(builder, fields.shape)[1:]:
        index = builder.mul(index, size)
    return builder.gep(fields.data, [index])


def _vector_at(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, width: int = LANES) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(ir.FloatType(), width).as_pointer())


@intrinsic
def row(_: TypingContext, array: types.Type, index: types.Type) -> Intrinsic:
    """The address of `array[index]`, in a contiguous array."""

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]) -> ir.Value:
        return _row(context, builder, array, *values)

    return types.CPointer(array.dtype)(array, types.intp), lower


@intrinsic
def load(_: TypingContext, pointer: types.Type, offset: types.Type) -> Intrinsic:
    return floats(pointer, types.intp), lambda _, builder, __, values: builder.load(
        _vector_at(builder, *values), align=4
    )


@intrinsic
def store(_: TypingContext, pointer: types.Type, offset: types.Type, value: types.Type) -> Intrinsic:
    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]) -> None:
        builder.store(as_vector(context, builder, values[2], value), _vector_at(builder, *values[:2]), align=4)

    return types.void(pointer, types.intp, value), lower


def _stack(element: types.Type) -> Any:
    def define(_: TypingContext, count: types.Type) -> Intrinsic:
        def lower(context: BaseContext, builder: ir.IRBuilder, *_: object) -> ir.Value:
            space = cgutils.alloca_once(builder, ir.ArrayType(context.get_data_type(element), count.literal_value))
            space.align = 64
            return builder.bitcast(space, context.get_data_type(element).as_pointer())

        return types.CPointer(element)(count), lower

    return intrinsic(prefer_literal=True)(define)


# Uninitialised space of a constant size, which lasts until the calling function returns.
stack_vectors = _stack(floats)
stack_indices = _stack(types.int64)


def _reinterpret(element: types.Type) -> Any:
    result = types.CPointer(element)

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]) -> ir.Value:
        return builder.bitcast(values[0], context.get_value_type(result))

    return intrinsic(lambda _, pointer: (result(pointer), lower))


as_floats = _reinterpret(types.float32)
as_integers = _reinterpret(types.uint32)


@intrinsic
def advance(_: TypingContext, pointer: types.Type, count: types.Type) -> Intrinsic:
    return pointer(pointer, types.intp), lambda _, builder, __, values: builder.gep(values[0], [values[1]])


def _transpose(builder: ir.IRBuilder, vectors: Sequence[ir.Value], units: tuple[int, int]) -> list[ir.Value]:
    """Sixteen vectors, by 4×4 transposes of single lanes and of fours. LLVM drops the shuffles that feed nothing.

    It can drop most if the fours go first when rows are short, and last when columns are few.
    """

    result = list(vectors)
    for unit in units:
        for start in (start for start in range(LANES) if start // unit % 4 == 0):
            a, b, c, d = result[start : start + 4 * unit : unit]
            halves = [(pick(builder, a, b, half, unit), pick(builder, c, d, half, unit)) for half in ((0, 1), (2, 3))]
            result[start : start + 4 * unit : unit] = [
                pick(builder, *two, of, unit) for two in halves for of in ((0, 2), (1, 3))
            ]
    return result


def _chosen_rows(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, values: Sequence[ir.Value], width: int
) -> list[ir.Value]:
    array, indices, first, column = values[:4]
    chosen = (builder.load(builder.gep(indices, [builder.add(first, first.type(lane))])) for lane in range(LANES))
    return [_vector_at(builder, _row(context, builder, kind, array, index), column, width) for index in chosen]


@intrinsic(prefer_literal=True)
def load_columns(
    _: TypingContext, array: types.Type, indices: types.Type, first: types.Type, column: types.Type, width: types.Type
) -> Intrinsic:
    """`array[indices[first : first + 16], column : column + width]` as a tuple of columns. `width` is a constant."""
    count = width.literal_value
    result = types.UniTuple(floats, count)

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]) -> ir.Value:
        rows = [builder.load(address, align=4) for address in _chosen_rows(context, builder, array, values, count)]
        padded = [
            shuffle(builder, short, short.type(ir.Undefined), [min(i, count) for i in range(LANES)]) for short in rows
        ]
        return context.make_tuple(builder, result, _transpose(builder, padded, (4, 1))[:count])

    return result(array, indices, types.intp, types.intp, width), lower


@intrinsic
def store_columns(
    _: TypingContext, array: types.Type, indices: types.Type, first: types.Type, column: types.Type, columns: types.Type
) -> Intrinsic:
    """The inverse of `load_columns`. Of lanes that share a row, the first wins."""

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]) -> None:
        vectors = cgutils.unpack_tuple(builder, values[4])
        rows = _transpose(builder, vectors + [vectors[0].type(ir.Undefined)] * (LANES - len(vectors)), (1, 4))
        addresses = _chosen_rows(context, builder, array, values, len(vectors))
        for address, full in zip(addresses[::-1], rows[::-1], strict=True):
            builder.store(shuffle(builder, full, full, range(len(vectors))), address, align=4)

    return types.void(array, indices, types.intp, types.intp, columns), lower


@intrinsic
def prefetch(_: TypingContext, pointer: types.Type) -> Intrinsic:
    def lower(_: BaseContext, builder: ir.IRBuilder, __: Signature, values: Sequence[ir.Value]) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(values[0], cgutils.voidptr_t), _INT(0), _INT(3), _INT(1)])

    return types.void(pointer), lower


@intrinsic
def take_ticket(_: TypingContext, counter: types.Type, thread: types.Type) -> Intrinsic:
    """Adds one to the first element of an array that threads share, and returns what it held.

    `thread` is the `prange` index. Without it numba may hoist the call out of the loop.
    """

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]) -> ir.Value:
        address = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", address, context.get_constant(counter.dtype, 1), "monotonic")

    return counter.dtype(counter, thread), lower
