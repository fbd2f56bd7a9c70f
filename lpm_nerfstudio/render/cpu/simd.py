"""A numba type for sixteen floats, with ordinary arithmetic, and 3D vectors made of three of them.

It is LLVM's `<16 x float>`, so code that uses it is vector code by construction: one register on AVX-512, two on
AVX2, four on NEON. Scalars broadcast, and comparisons give masks.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lpm_nerfstudio.render.cpu.jit import inline

LANES = 16

Lanes = Any
"""For annotations: sixteen floats, or a mask over them."""
Vector = tuple[Lanes, Lanes, Lanes]
Matrix = tuple[Vector, Vector, Vector]
Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]
"""What the definition of an intrinsic returns: its types, and a function that emits its code."""

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)


class VectorType(types.Type):
    """numba's name for a vector of `element`s."""

    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"{element}x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES))


floats = VectorType(types.float32)
mask = VectorType(types.boolean)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes)))


def as_vector(context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: types.Type) -> ir.Value:
    if isinstance(kind, VectorType):
        return value
    first = builder.insert_element(_FLOATS(ir.Undefined), context.cast(builder, value, kind, types.float32), _INT(0))
    return shuffle(builder, first, first, [0] * LANES)


def _lower(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        return emit(builder, *(as_vector(context, builder, *pair) for pair in zip(values, signature.args, strict=True)))

    return lower


def _define_binary(
    function: Callable[..., object], emit: Callable[..., ir.Value], operand: VectorType, result: VectorType
) -> None:
    def typer(left: types.Type, right: types.Type) -> VectorType | None:
        return result if operand in (left, right) else None

    type_callable(function)(lambda _: typer)
    for operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *operands)(_lower(emit))


def _define_unary(function: Callable[..., object], emit: Callable[..., ir.Value]) -> None:
    type_callable(function)(lambda _: lambda value: floats if value == floats else None)
    lower_builtin(function, VectorType)(_lower(emit))


def _arithmetic(name: str) -> Callable[..., ir.Value]:
    return lambda builder, left, right: getattr(builder, name)(left, right, flags=["contract"])


def _comparison(symbol: str) -> Callable[..., ir.Value]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


def _choice(symbol: str) -> Callable[..., ir.Value]:
    return lambda builder, left, right: builder.select(builder.fcmp_ordered(symbol, left, right), left, right)


def _llvm(name: str) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        kind = ir.FunctionType(_FLOATS, [_FLOATS])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), [value])

    return emit


def _unary(emit: Callable[..., ir.Value]) -> Any:
    return intrinsic(lambda _, value: (floats(value), _lower(emit)))


def _binary(emit: Callable[..., ir.Value]) -> Any:
    return intrinsic(lambda _, left, right: (floats(left, right), _lower(emit)))


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _define_binary(getattr(operator, _name), _arithmetic(_instruction), floats, floats)
    _define_binary(getattr(operator, f"i{_name}"), _arithmetic(_instruction), floats, floats)
for _name, _symbol in ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "=="):
    _define_binary(getattr(operator, _name), _comparison(_symbol), floats, mask)
_define_binary(operator.and_, ir.IRBuilder.and_, mask, mask)
_define_unary(operator.neg, ir.IRBuilder.fneg)
_define_unary(abs, _llvm("fabs"))

broadcast = _unary(lambda _, value: value)
sqrt = _unary(_llvm("sqrt"))
floor = _unary(_llvm("floor"))
ceil = _unary(_llvm("ceil"))
# Both give their second argument when either is NaN, as the x86 instructions do.
minimum = _binary(_choice("<"))
maximum = _binary(_choice(">"))

_MANTISSA_BITS = _INTS([23] * LANES)


def _add_to_exponent(builder: ir.IRBuilder, value: ir.Value, low_bits: ir.Value) -> ir.Value:
    exponent = builder.shl(builder.bitcast(low_bits, _INTS), _MANTISSA_BITS)
    return builder.bitcast(builder.add(builder.bitcast(value, _INTS), exponent), _FLOATS)


def _exponent_of(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    biased = builder.lshr(builder.bitcast(value, _INTS), _MANTISSA_BITS)
    return builder.sitofp(builder.sub(biased, _INTS([127] * LANES)), _FLOATS)


_scale_by_power_of_two = _binary(_add_to_exponent)
_exponent = _unary(_exponent_of)
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float's low bits


@intrinsic
def where(_: TypingContext, condition: types.Type, chosen: types.Type, otherwise: types.Type) -> Intrinsic:
    return floats(condition, chosen, otherwise), _lower(ir.IRBuilder.select)


@intrinsic
def bits(_: TypingContext, condition: types.Type) -> Intrinsic:
    """A mask as an integer, lane 0 in the lowest bit."""
    return types.int64(condition), _lower(lambda b, value: b.zext(b.bitcast(value, ir.IntType(LANES)), ir.IntType(64)))


@intrinsic
def lane_numbers(_: TypingContext) -> Intrinsic:
    return floats(), _lower(lambda _: _FLOATS([float(lane) for lane in range(LANES)]))


def pick(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, chosen: tuple[int, int], unit: int) -> ir.Value:
    """Of every four units (single lanes, or fours), two from the first vector and the same two from the second.

    Every instruction set has a cheap shuffle of this form.
    """
    places = [lane // unit % 4 for lane in range(LANES)]
    lanes = [lane + (chosen[place % 2] - place) * unit + place // 2 * LANES for lane, place in enumerate(places)]
    return shuffle(builder, first, second, lanes)


def _fold(builder: ir.IRBuilder, combine: Callable[..., ir.Value], vectors: ir.Value) -> ir.Value:
    """Combines neighbouring lanes of neighbouring vectors until lane i holds the result for vector i."""
    level = cgutils.unpack_tuple(builder, vectors)
    level += [_FLOATS(None)] * (LANES - len(level))
    for unit in 1, 1, 4, 4:
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [combine(builder, *(pick(builder, *two, lanes, unit) for lanes in ((0, 2), (1, 3)))) for two in pairs]
    return level[0]


@intrinsic
def totals(_: TypingContext, vectors: types.Type) -> Intrinsic:
    """The sums of a tuple of up to sixteen vectors, one a lane. Far cheaper than summing each."""
    return floats(vectors), lambda _, builder, __, values: _fold(builder, ir.IRBuilder.fadd, values[0])


@intrinsic
def maxima(_: TypingContext, vectors: types.Type) -> Intrinsic:
    """Like `totals`, with the highest lane of each."""
    return floats(vectors), lambda _, builder, __, values: _fold(builder, _choice(">"), values[0])


@inline
def clamp(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return minimum(maximum(value, low), high)


@inline
def exp2(x: Lanes) -> Lanes:
    """2**x within 3e-6 of itself for |x| < 126, and meaningless beyond."""
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    power = 1.0 + f * (0.69312419 + f * (0.24022099 + f * (0.05590642 + f * 0.00958285)))
    return _scale_by_power_of_two(power, rounded)


@inline
def log2(x: Lanes) -> Lanes:
    """For positive normal numbers, by the series of atanh."""
    exponent = _exponent(x * 2**0.5)
    mantissa = _scale_by_power_of_two(x, _ROUNDER - exponent)
    t = (mantissa - 1.0) / (mantissa + 1.0)
    return exponent + t * (2.88539008 + t * t * (0.96179669 + t * t * (0.57707802 + t * t * 0.41219858)))


@inline
def add(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@inline
def scale(a: Vector, factor: Lanes) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inline
def multiply(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inline
def mix(a: Vector, of_a: Lanes, b: Vector, of_b: Lanes) -> Vector:
    return a[0] * of_a + b[0] * of_b, a[1] * of_a + b[1] * of_b, a[2] * of_a + b[2] * of_b


@inline
def dot(a: Vector, b: Vector) -> Lanes:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline
def apply(rows: Matrix, a: Vector) -> Vector:
    return dot(rows[0], a), dot(rows[1], a), dot(rows[2], a)


@inline
def apply_transposed(rows: Matrix, a: Vector) -> Vector:
    return add(mix(rows[0], a[0], rows[1], a[1]), scale(rows[2], a[2]))
