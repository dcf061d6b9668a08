"""Random numbers, each a pure function of a seed, the number of its draw and its position.

A seed is an int32[4]: a key, and a count of the draws so far, each with its low word first. So a
result is the same in any layout, on any adapter, fused or not, and can be computed again.
An operator's last argument is its Draw, which the front end supplies.
"""

import math
from collections.abc import Sequence

from wgvk.codegen.operands import IndexValue, Operand, Pointwise
from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most
from wgvk.layout.symbolic import Expr, Size, flatten
from wgvk.ops.creation import ones_like
from wgvk.ops.indexing import provided
from wgvk.ops.pointwise import add, div, exp, ge, gt, isfinite, log, lt, mul, neg, sqrt, where
from wgvk.ops.promotion import (
    OperandLike,
    approximation,
    as_operand,
    broadcast_sizes,
    integer_range,
    pointwise,
    require_floats,
    result_type,
    rounded,
    widened,
)
from wgvk.ops.reduction import all_, amax
from wgvk.ops.registry import operator
from wgvk.ops.scan import scan
from wgvk.ops.sort import count_below, ordering
from wgvk.ops.views import require_sizes

type Draw = tuple[Operand, int] | None  # a seed, and how many draws come between it and this one
type _Dtype = ScalarType | None

Float, Int, Long = ScalarType.Float, ScalarType.Int, ScalarType.Long
_DIGITS = {ScalarType.BFloat16: 8, ScalarType.Half: 11, Float: 24, ScalarType.Double: 53}
_WIDEST_SPAN_OF_A_WORD = 1 << 28  # as in PyTorch: a wider one would favour its start too much


def _from_words(code: str, draw: Draw, sizes: Sequence[Size], dtype: ScalarType) -> Operand:
    """`code` of each element's two random words, `LOW` and `HIGH`."""
    if draw is None:
        raise UnsupportedError("it draws random numbers, and has no seed here")
    seed, number = draw
    require_sizes(seed, (4,))
    key0, key1, count, epoch = (seed.select(0, at) for at in range(4))
    parts = key0, pointwise("{0} ^ {1}", key1, epoch), add(count, number)
    position = IndexValue(sizes, lambda index: flatten(index, tuple(sizes)))
    words = "{fn.random.threefry}({0}, {1}, {3}, {2})"
    code = code.replace("LOW", f"{words}[0]").replace("HIGH", f"{words}[1]")
    return Pointwise(code, [*(x.expand(*sizes) for x in parts), position], dtype)


def _fractions(draw: Draw, sizes: Sequence[Size], dtype: ScalarType = Float) -> Operand:
    """Evenly spaced numbers in [0, 1), which `dtype` holds exactly."""
    if not dtype.is_floating_point:
        raise ArgumentTypeError(f"needs a floating-point dtype, not {dtype}")
    if dtype is ScalarType.Double:
        code = "(vec4<f64>(LOW >> vec4(6u)) * 0x1p27lf + vec4<f64>(HIGH >> vec4(5u))) * 0x1p-53lf"
    else:
        code = f"vec4f(LOW >> vec4({32 - _DIGITS[dtype]}u)) * 0x1p-{_DIGITS[dtype]}f"
    return _from_words(code, draw, sizes, widened(dtype))


def _inner_fractions(draw: Draw, sizes: Sequence[Size], word: str = "LOW") -> Operand:
    """Neither 0 nor 1, so that their logarithms are finite and negative."""
    return _from_words(f"(vec4f({word} >> vec4(9u)) + 0.5) * 0x1p-23f", draw, sizes, Float)


def _gaussians(draw: Draw, sizes: Sequence[Size]) -> Operand:
    """By Box and Muller. The radius has all 32 bits, for tails of up to 6.7 deviations."""
    fractions = _from_words("(vec4f(LOW) + 0.5) * 0x1p-32f", draw, sizes, Float)
    angles = mul(add(_inner_fractions(draw, sizes, "HIGH"), -0.5), 2 * math.pi)
    cosines = approximation("cos", "{fn.trigonometric.sin_cos}({0})[1]", angles)
    return mul(sqrt(mul(log(fractions), -2.0)), cosines)


def _exponentials(draw: Draw, sizes: Sequence[Size]) -> Operand:
    return neg(log(_inner_fractions(draw, sizes)))


def keep_mask(seed: Operand, sizes: Sequence[Size], p: float, number: int = 0) -> Operand:
    """The bools that say which elements a dropout of probability `p` keeps."""
    _require(0 <= p <= 1, f"a probability must be from 0 to 1, not {p}")
    return ge(_fractions((seed, number), sizes), float(p))


@operator("aten.native_dropout", draws=True)
def native_dropout(
    x: Operand, p: float, train: bool | None, draw: Draw = None
) -> tuple[Operand, Operand]:
    if train is False or p == 0:
        return x, ones_like(x, ScalarType.Bool)
    require_floats(x)
    if draw is None:
        raise UnsupportedError("dropout is in training mode; call .eval() on the module first")
    is_kept = keep_mask(draw[0], x.sizes, p, draw[1])
    factors = where(is_kept, as_operand(1 / (1 - p) if p < 1 else 0.0, x.dtype, x.sizes), 0.0)
    return mul(x, factors), is_kept


@operator("aten.uniform", draws=True)
def uniform(
    x: Operand, low: float = 0, high: float = 1, generator: None = None, draw: Draw = None
) -> Operand:
    _require(low <= high and math.isfinite(high - low), f"cannot draw from {low} to {high}")
    fractions = _fractions(draw, x.sizes, x.dtype if (low, high) == (0, 1) else widened(x.dtype))
    values = rounded(add(mul(fractions, float(high - low)), float(low)).to(x.dtype))
    return where(lt(values, float(high)), values, float(low))  # rounding can reach `high`


@operator("aten.normal_functional", draws=True)
def normal_like(
    x: Operand, mean: float = 0, std: float = 1, generator: None = None, draw: Draw = None
) -> Operand:
    require_floats(x)
    return normal(as_operand(float(mean), widened(x.dtype), x.sizes), std, None, draw).to(x.dtype)


@operator(
    "aten.normal.Tensor_float", "aten.normal.float_Tensor", "aten.normal.Tensor_Tensor", draws=True
)
def normal(
    mean: OperandLike, std: OperandLike = 1.0, generator: None = None, draw: Draw = None
) -> Operand:
    tensors, complaint = [x for x in (mean, std) if isinstance(x, Operand)], "std is negative"
    require_floats(*tensors)
    dtype, sizes = result_type(*tensors), broadcast_sizes(*(x.sizes for x in tensors))
    if isinstance(std, Operand):
        std = provided(ge(std, 0), std, complaint)
    else:
        _require(std >= 0, complaint)
    return add(mul(_gaussians(draw, sizes).to(widened(dtype)), std), mean).to(dtype)


@operator("aten.log_normal", draws=True)
def log_normal(
    x: Operand, mean: float = 1, std: float = 2, generator: None = None, draw: Draw = None
) -> Operand:
    require_floats(x)
    return exp(normal_like(x.to(Float), mean, std, None, draw)).to(x.dtype)


@operator("aten.exponential", draws=True)
def exponential(x: Operand, lambd: float = 1, generator: None = None, draw: Draw = None) -> Operand:
    require_floats(x)
    _require(lambd > 0, f"the rate must be positive, not {lambd}")
    return mul(_exponentials(draw, x.sizes), 1 / lambd).to(x.dtype)


@operator("aten.cauchy", draws=True)
def cauchy(
    x: Operand, median: float = 0, sigma: float = 1, generator: None = None, draw: Draw = None
) -> Operand:
    require_floats(x)
    _require(sigma > 0, f"sigma must be positive, not {sigma}")
    angles = mul(add(_inner_fractions(draw, x.sizes), -0.5), math.pi)
    tangents = approximation("tan", "{fn.trigonometric.tan}({0})", angles)
    return add(mul(tangents, float(sigma)), float(median)).to(x.dtype)


@operator("aten.geometric", draws=True)
def geometric(x: Operand, p: float, generator: None = None, draw: Draw = None) -> Operand:
    _require(0 < p < 1, f"the probability must be between 0 and 1, not {p}")
    trials = mul(_exponentials(draw, x.sizes), -1 / math.log1p(-p))
    return pointwise("ceil({0})", trials).to(x.dtype)


@operator("aten.bernoulli.p", "aten.bernoulli.Tensor", draws=True)
def bernoulli_like(
    x: Operand, p: OperandLike, generator: None = None, draw: Draw = None
) -> Operand:
    complaint = "a probability must be from 0 to 1"
    if isinstance(p, Operand):
        p = provided(mul(ge(p, 0), ge(1, p)), p, complaint).to(Float).expand(*x.sizes)
    else:
        _require(0 <= p <= 1, f"{complaint}, not {p}")
    return lt(_fractions(draw, x.sizes), p).to(x.dtype)


@operator("aten.bernoulli", draws=True)
def bernoulli(p: Operand, generator: None = None, draw: Draw = None) -> Operand:
    require_floats(p)
    return bernoulli_like(p, p, None, draw)


@operator("aten.random.from", draws=True)
def integers_like(
    x: Operand, low: Size, high: Size | None, generator: None = None, draw: Draw = None
) -> Operand:
    if x.dtype.is_floating_point:
        end = 2 ** _DIGITS[x.dtype] + 1
    else:
        end = 2 if x.dtype is ScalarType.Bool else integer_range(x.dtype).stop
    high = end if high is None else high
    require_at_most(low + 1, high, f"cannot draw from {low} to {high}")
    if not x.dtype.is_floating_point:
        start = 0 if x.dtype is ScalarType.Bool else integer_range(x.dtype).start
        for smaller, larger in ((start, low), (high, end)):
            require_at_most(smaller, larger, f"{x.dtype} does not hold {low} to {high}")
    span = high - low
    if isinstance(span, Expr) or span <= _WIDEST_SPAN_OF_A_WORD:
        word = _from_words("bitcast<vec4i>(LOW)", draw, x.sizes, Int)
        values = pointwise("vec4i(bitcast<vec4u>({0}) % vec4u({1}))", word, span)
        is_narrow = isinstance(low, int) and abs(low) < 1 << 30 and not isinstance(span, Expr)
        return add(values if is_narrow else values.to(Long), low).to(x.dtype)
    if 1 << 63 < span < 1 << 64:
        raise UnsupportedError(f"cannot draw from {low} to {high}")
    upper, middle, lower = (
        _from_words(f"vec4i({bits})", draw, x.sizes, Int).to(Long)
        for bits in ("HIGH >> vec4(1u)", "LOW >> vec4(16u)", "LOW & vec4(0xffffu)")
    )
    values = add(mul(add(mul(upper, 1 << 16), middle), 1 << 16), lower)  # 63 bits
    if span == 1 << 64:
        sign = _from_words("-vec4i(HIGH & vec4(1u))", draw, x.sizes, Int)
        return pointwise("{0} ^ {1}", values, sign.to(Long))
    return add(values if span == 1 << 63 else pointwise("{0} % {1}", values, span), low).to(x.dtype)


@operator("aten.random.to", draws=True)
def integers_below(x: Operand, high: Size, generator: None = None, draw: Draw = None) -> Operand:
    return integers_like(x, 0, high, None, draw)


@operator("aten.random", draws=True)
def any_integers(x: Operand, generator: None = None, draw: Draw = None) -> Operand:
    return integers_like(x, 0, None, None, draw)


@operator("aten.randperm", draws=True)
def randperm(
    n: Size,
    dtype: _Dtype = None,
    layout: None = None,
    device: None = None,
    pin_memory: None = None,
    draw: Draw = None,
) -> Operand:
    require_at_most(0, n, f"cannot shuffle {n} numbers")
    keys = _from_words("bitcast<vec4i>(LOW)", draw, [n], Int)
    return ordering(keys, 0).to(Long if dtype is None else dtype)


@operator("aten.multinomial", draws=True)
def multinomial(
    weights: Operand,
    count: Size,
    replacement: bool = False,
    generator: None = None,
    draw: Draw = None,
) -> Operand:
    require_floats(weights)
    _require(weights.rank in (1, 2), f"needs a vector or a matrix of weights, not {weights}")
    dim, weights = weights.rank - 1, weights.to(Float)
    require_at_most(1, count, f"cannot draw {count} samples")
    require_at_most(1 if replacement else count, weights.sizes[dim], "there are too few to choose")
    is_valid = mul(
        all_(mul(isfinite(weights), ge(weights, 0)), [dim], True), gt(amax(weights, [dim], True), 0)
    )
    if replacement and count != 1:
        # A parallel sum may step at a weight of 0, which must never be chosen.
        ends = scan(where(gt(weights, 0), scan(weights, dim, "sum"), 0.0), dim, "max")
        fractions = _inner_fractions(draw, (*weights.sizes[:dim], count))
        chosen = count_below(ends, dim, mul(fractions, ends.narrow(dim, ends.sizes[dim] - 1, 1)))
    else:  # each runs an exponential race at the speed of its weight
        chosen = ordering(div(weights, _exponentials(draw, weights.sizes)), dim, True, count)
    complaint = "the weights hold inf, NaN or a negative number, or are all 0"
    return provided(is_valid.expand(*chosen.sizes), chosen, complaint).to(Long)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ArgumentError(message)
