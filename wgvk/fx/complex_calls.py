"""Rewrites ATen's calls on complex64 tensors as calls on their real and imaginary parts.

So no operator and no kernel knows of complex numbers. The parts stay apart from call to call, and
are interleaved only where something reads them that way.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from wgvk.compiler.program import Program, Value
from wgvk.errors import UnsupportedError
from wgvk.fx import complex_numbers as numbers
from wgvk.fx.complex_numbers import Complex, Real
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size
from wgvk.model.complex_tensors import require_complex64
from wgvk.ops.registry import Call, has_operator
from wgvk.trees import leaves, map_leaves

Float = ScalarType.Float

# These treat both parts alike. Their arguments in `_DATA` are split, and not indices or masks.
_LINEAR = {
    "_unsafe_index", "_unsafe_index_put", "_unsafe_view", "adaptive_avg_pool1d",
    "adaptive_avg_pool2d", "alias", "as_strided", "cat", "clone", "col2im", "constant_pad_nd",
    "cumsum", "detach", "diagonal", "embedding", "empty", "empty_like", "empty_strided", "expand",
    "fill", "flip", "full", "full_like", "gather", "im2col", "index", "index_add", "index_copy",
    "index_put", "index_select", "lift_fresh", "masked_fill", "masked_scatter", "mean", "narrow",
    "neg", "permute", "pixel_shuffle", "pixel_unshuffle", "reflection_pad1d", "reflection_pad2d",
    "reflection_pad3d", "repeat", "replication_pad1d", "replication_pad2d", "replication_pad3d",
    "reshape", "roll", "scalar_tensor", "scatter", "scatter_add", "select", "select_scatter",
    "slice", "slice_scatter", "split", "split_with_sizes", "squeeze", "stack", "sum", "t",
    "transpose", "tril", "triu", "unbind", "unfold", "unfold_backward", "unsqueeze", "view",
    "where", "zeros", "zeros_like",
}  # fmt: skip
_DATA = {"self", "other", "tensors", "weight", "src", "source", "values", "grad_in"}
_DATA |= {"value", "fill_value", "s"}


@dataclass(frozen=True)
class Site:
    """The call that a rule rewrites. `call` adds a real one, and takes and returns `Real`s."""

    call: Call
    name: str
    args: Mapping[str, Any]
    is_complex: bool  # whether its result is

    def again(self, /, **changed: Any) -> Any:
        """The same operator on real tensors."""
        return self.call(self.name, *{**self.args, **changed}.values())

    def factor(self, x: Any) -> Any:
        """A tensor or a number that a complex one is multiplied by. A real one stays real."""
        if isinstance(x, complex):
            return Complex(x.real, x.imag).map(partial(self.call, "aten.scalar_tensor"))
        is_other = isinstance(x, Real) and x.value.dtype is not Float
        return x.apply("_to_copy", Float) if is_other else x

    def parts(self, x: Any) -> Complex:
        """Any tensor or number as a complex tensor."""
        x = self.factor(x)
        if isinstance(x, Complex):
            return x
        real = x if isinstance(x, Real) else self.call("aten.scalar_tensor", x)
        return Complex(real, real.apply("zeros_like"))


type Rule = Callable[..., Any]  # takes a Site, and then the arguments
_RULES: dict[str, Rule] = {}


def complex_dtypes(node: Node) -> list[torch.dtype]:
    """Those of a node's results."""
    results = pytree.tree_leaves(node.meta.get("val"))
    return [x.dtype for x in results if isinstance(x, torch.Tensor) and x.is_complex()]


def needs_rewriting(name: str, node: Node) -> bool:
    """Whether a call has to do with complex numbers."""
    has_number = any(isinstance(x, complex) for x in pytree.tree_leaves((node.args, node.kwargs)))
    has_tensor = any(map(complex_dtypes, (node, *node.all_input_nodes)))
    return has_number or has_tensor or name == "aten._neg_view.default"


def has_rule(name: str) -> bool:
    return name in _RULES or name.removeprefix("aten.").partition(".")[0] in _RULES


def rule_for(name: str, node: Node) -> Rule:
    """Raises for a call that cannot be rewritten."""
    for dtype in (x for n in (node, *node.all_input_nodes) for x in complex_dtypes(n)):
        require_complex64(dtype)
    if rule := find_rule(name):
        return rule
    raise UnsupportedError(f"{name} with complex numbers")


def find_rule(name: str) -> Rule | None:
    stem = name.removeprefix("aten.").partition(".")[0]
    if rule := _RULES.get(name) or _RULES.get(stem):
        return rule
    is_linear = {stem, stem.removesuffix("_copy")} & _LINEAR and not name.endswith("reduce")
    return _linear if is_linear and has_operator(name) else None


class ComplexCalls:
    """Adds rewritten calls to a Program. To its caller, a complex tensor is a Value of pairs."""

    def __init__(self, program: Program) -> None:
        self._program, self._source = program, ""
        self._parts: dict[Value, Complex] = {}

    def parts(self, pairs: Value) -> Complex:
        if pairs not in self._parts:
            self._parts[pairs] = _split(Real(self._call, pairs), -1)
        return self._parts[pairs]

    def add(
        self, rule: Rule, name: str, args: Mapping[str, Any], is_complex: bool, source: str
    ) -> Any:
        """`args` hold `parts` for the complex tensors, and float32 in place of complex64."""
        self._source = source
        args = map_leaves(partial(Real, self._call), args, Value)
        result = rule(Site(self._call, name, args, is_complex), *args.values())
        return _values(map_leaves(self._pairs, result, Complex))

    def _pairs(self, z: Complex) -> Any:
        pairs = self._call("aten.stack", (z.real, z.imag), -1)
        self._parts[pairs.value] = z
        return pairs

    def _call(self, name: str, *args: Any) -> Any:
        result = self._program.call(name, *_values(args), source=self._source)
        return map_leaves(partial(Real, self._call), result, Value)


def _values(tree: Any) -> Any:
    return map_leaves(lambda x: x.value, tree, Real)


def _split(x: Real, dim: int) -> Complex:
    return Complex(x.apply("select.int", dim, 0), x.apply("select.int", dim, 1))


def _rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for operators' stems, or for single overloads by their full names."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _linear(site: Site, *_: Any) -> Any:
    def part(x: Any, which: str) -> Any:
        if isinstance(x, tuple):
            return tuple(part(item, which) for item in x)
        return getattr(site.parts(x) if isinstance(x, Real | Complex) else _number(x), which)

    data = {key: x for key, x in site.args.items() if key in _DATA}
    others = tuple(x for key, x in site.args.items() if key not in _DATA)
    if any(leaves(others, complex)):
        raise UnsupportedError(f"{site.name} with a complex factor")
    if not site.is_complex:  # it has been given a real dtype
        if site.args.get("dtype") is ScalarType.Bool and "_like." not in site.name:
            raise UnsupportedError(f"{site.name} from complex numbers to bools")
        return site.again(**{key: part(x, "real") for key, x in data.items()})
    dtype = {"dtype": Float} if "dtype" in site.args else {}
    real, imag = (
        site.again(**{key: part(x, which) for key, x in data.items()}, **dtype)
        for which in ("real", "imag")
    )
    return tuple(map(Complex, real, imag)) if isinstance(real, tuple) else Complex(real, imag)


def _number(x: complex | Size) -> Complex:
    return Complex(x.real, x.imag) if isinstance(x, complex) else Complex(x, 0)


@_rule("ones", "ones_like")
def _ones(site: Site, x: Any, *_: Any) -> Any:
    like = {"self": x.real} if isinstance(x, Complex) else {}
    return site.parts(site.again(**like)) if site.is_complex else site.again(**like)


@_rule("_to_copy")
def _converted(site: Site, x: Any, dtype: ScalarType | None, *_: Any) -> Any:
    if site.is_complex:
        return site.parts(x)
    z = site.parts(x)
    if dtype is ScalarType.Bool:
        return z.real.apply("logical_or", z.imag)
    return z.real.apply("_to_copy", dtype)


@_rule("copy")
def _copy(site: Site, x: Any, src: Any, *_: Any) -> Any:
    if site.is_complex:
        return _linear(site)
    return site.again(src=_converted(site, src, x.value.dtype))


@_rule("view_as_real", "view_as_real_copy")
def _view_as_real(site: Site, z: Complex) -> Any:
    return site.call("aten.stack", (z.real, z.imag), -1)


@_rule("view_as_complex", "view_as_complex_copy")
def _view_as_complex(site: Site, pairs: Real) -> Complex:
    return _split(pairs, -1)


@_rule("aten.view.dtype")
def _view_dtype(site: Site, x: Any, dtype: ScalarType) -> Any:
    sizes = (x.real if isinstance(x, Complex) else x).value.sizes
    if dtype is not Float or (isinstance(x, Real) and x.value.dtype is not Float):
        raise UnsupportedError(f"{site.name}: complex64 can be viewed only as float32, and back")
    if isinstance(x, Real):
        return _split(x.apply("view", (*sizes[:-1], sizes[-1] // 2, 2)), -1)
    if site.is_complex:
        return x
    return _view_as_real(site, x).apply("view", (*sizes[:-1], 2 * sizes[-1]))


@_rule("complex")
def _complex(site: Site, real: Real, imag: Real) -> Complex:
    sizes = (real + imag).value.sizes
    return Complex(real, imag).map(lambda part: part.apply("expand", sizes))


@_rule("_neg_view")
def _negated_view(site: Site, x: Any) -> Any:
    return x.map(lambda part: -part) if isinstance(x, Complex) else -x


def _scaled(site: Site, x: Any, factor: Any) -> Complex:
    return site.parts(x) if factor == 1 else numbers.mul(site.parts(x), site.factor(factor))


def _sum(site: Site, x: Any, y: Any, alpha: Any = 1, name: str = "add.Tensor") -> Complex:
    x, y = site.parts(x), _scaled(site, y, alpha)
    return Complex(x.real.apply(name, y.real), x.imag.apply(name, y.imag))


_RULES["add"], _RULES["sub"] = _sum, partial(_sum, name="sub.Tensor")
_RULES["rsub"] = lambda site, x, y, alpha: _RULES["sub"](site, y, x, alpha)
_RULES["mul"] = lambda site, x, y: numbers.mul(site.factor(x), site.factor(y))
_RULES["div"] = lambda site, x, y, mode=None: numbers.div(site.factor(x), site.factor(y))
_RULES["pow"] = lambda site, x, y: numbers.power(site.parts(x), site.factor(y))
_RULES["polar"] = lambda site, length, angle: numbers.polar(length, angle)

_FUNCTIONS: dict[str, Callable[[Complex], Any]] = {
    **dict.fromkeys(["_conj", "_conj_physical", "conj_physical"], Complex.conjugate),
    **{name: getattr(numbers, name) for name in ("exp", "log", "sqrt", "sigmoid")},
    **{name: getattr(numbers, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "abs": abs,
    "angle": Complex.angle,
    "reciprocal": lambda z: numbers.power(z, -1),
    "rsqrt": lambda z: numbers.power(z, -0.5),
}
for _name, _function in _FUNCTIONS.items():
    _RULES[_name] = partial(lambda function, site, z: function(z), _function)


@_rule("isnan", "isinf", "isfinite", "eq", "ne")
def _test(site: Site, *args: Any) -> Any:
    if any(x.value.dtype is ScalarType.Double and x.value.sizes for x in leaves(args, Real)):
        require_complex64(torch.complex128)  # in which PyTorch would compare
    sides = [site.parts(x) for x in args]
    real, imag = (site.call(site.name, *(getattr(z, k) for z in sides)) for k in ("real", "imag"))
    needs_both = site.name.startswith(("aten.eq.", "aten.isfinite."))
    return real.apply("logical_and" if needs_both else "logical_or", imag)


@_rule("linalg_vector_norm")
def _norm(site: Site, z: Any, *_: Any) -> Any:
    return site.again(self=abs(z))


@_rule("var", "std")
def _spread(site: Site, z: Complex, *_: Any) -> Any:
    parts = z.map(lambda part: site.again(self=part))
    return abs(parts) if site.name.startswith("aten.std") else parts.real + parts.imag


@_rule("matmul", "mm", "bmm")
def _matmul(site: Site, x: Complex, y: Complex) -> Complex:
    return numbers.bilinear(partial(site.call, site.name), x, y)


@_rule("addmm")
def _addmm(site: Site, bias: Complex, x: Complex, y: Complex, beta: Any, alpha: Any) -> Complex:
    product = _scaled(site, numbers.bilinear(partial(site.call, "aten.mm"), x, y), alpha)
    return product if beta == 0 else _sum(site, product, bias, beta)


@_rule("linear", "convolution", "conv1d", "conv2d", "conv3d")
def _layer(site: Site, x: Complex, weight: Complex, bias: Complex | None, *_: Any) -> Complex:
    y = numbers.bilinear(lambda a, b: site.again(input=a, weight=b, bias=None), x, weight)
    if bias is None:
        return y
    spatial = 0 if site.name.startswith("aten.linear") else len(weight.real.value.sizes) - 2
    if spatial:
        bias = bias.map(lambda part: part.apply("view", (-1, *[1] * spatial)))
    return _sum(site, y, bias)


def _stacked(site: Site, x: Any) -> Any:
    """As `wgvk.fft` takes it."""
    return site.call("aten.stack", (x.real, x.imag) if isinstance(x, Complex) else (x,), 0)


def _transformed(x: Any, dims: tuple[int, ...], inverse: bool, roots: int) -> Any:
    for dim in dims:
        n = x.value.sizes[dim + 1]
        x = x.call("wgvk.fft", x, dim + 1, n, n, 2, inverse, roots)
    return x


@_rule("_fft_c2c")
def _fft(site: Site, z: Complex, dims: tuple[int, ...], roots: int, forward: bool) -> Complex:
    return _split(_transformed(_stacked(site, z), dims[::-1], not forward, roots), 0)


@_rule("_fft_r2c")
def _real_fft(site: Site, x: Real, dims: tuple[int, ...], roots: int, onesided: bool) -> Complex:
    n = x.value.sizes[dims[-1]]
    count = n // 2 + 1 if onesided else n
    y = site.call("wgvk.fft", _stacked(site, x), dims[-1] + 1, n, count, 2, False, roots)
    return _split(_transformed(y, dims[:-1], False, roots), 0)


@_rule("_fft_c2r")
def _real_inverse(site: Site, z: Complex, dims: tuple[int, ...], roots: int, n: Size) -> Any:
    last = dims[-1] + 1
    half = site.call("wgvk.fold_spectrum", _stacked(site, z), last, n)
    y = _transformed(half, dims[:-1], True, roots)
    return site.call("wgvk.fft", y, last, n, n, 1, True, roots).apply("select.int", 0, 0)
