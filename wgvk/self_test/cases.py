"""A case or two for each family of kernels and each dtype, with what NumPy makes of it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wgvk.layout.dtypes import Array, ScalarType
from wgvk.ops.quantized.blocks import FORMATS
from wgvk.ops.registry import Call


class Case(NamedTuple):
    """`compute(call, *values)` builds what `expect(*inputs)` works out, in float64."""

    name: str
    inputs: Sequence[Array]
    compute: Callable[..., Any]
    expect: Callable[..., Any]
    tolerance: float = 2e-5
    precision: str | None = None


def cases() -> Iterator[Case]:
    """Their sizes are awkward on purpose."""
    rng = np.random.default_rng(0)

    def normal(*sizes: int) -> Array:
        return rng.standard_normal(sizes, np.float32)

    yield from _dtypes(rng)
    yield from _elementwise(normal)
    yield from _products(normal)
    yield from _along_rows(normal, rng)
    for format, (weights, nbytes, *_) in FORMATS.items():
        data = rng.integers(0, 256, (67, 1024 // weights * nbytes), np.uint8) & 0x37  # all finite
        yield Case(f"GGUF {format}", [normal(1, 1024), data], _packed(data, format), _no_difference)


def _op(name: str, *arguments: Any) -> Callable[..., Any]:
    return lambda call, *values: call(name, *values, *arguments)


def _dtypes(rng: np.random.Generator) -> Iterator[Case]:
    for dtype in ("uint8", "int8", "int16", "int32", "int64", "float16", "float64"):
        a, b = rng.integers(-100, 100, (2, 37, 29)).astype(dtype)
        yield Case(dtype, [a, b], _op("aten.mul.Tensor"), lambda *_, want=a * b: want, 0)
    yield Case("bool", list(rng.random((2, 37, 29)) < 0.5), _op("aten.logical_xor"), np.logical_xor)
    yield Case(
        "bfloat16",
        [np.float32([1 + 2**-8, 1 + 3 * 2**-8, -3.3])],
        lambda call, x: call("aten._to_copy", x, ScalarType.BFloat16),
        lambda _: np.array([1, 1 + 2**-6, -3.296875]),
        0,
    )


def _elementwise(normal: Callable[..., Array]) -> Iterator[Case]:
    extremes = np.float32([np.nan, np.inf, -np.inf, -0.0, 1e-30, 3e38])
    for name in ("exp", "log1p", "tanh", "sin"):
        values = np.concatenate([3 * normal(995), extremes[:5]])
        yield Case(name, [values], _op(f"aten.{name}"), getattr(np, name))
    yield Case("NaN", [extremes], _op("aten.relu"), lambda x: np.maximum(x, 0), 0)
    yield Case(
        "order of operations",
        [np.ones(5, np.float32)],
        lambda call, x: call("aten.add.Tensor", call("aten.rsub.Scalar", x, 1), 1e-8),
        lambda x: 1 - x + 1e-8,
    )
    yield Case(
        "transpose",
        [normal(5, 67, 131)],
        _op("aten.permute", (2, 0, 1)),
        lambda x: x.transpose(2, 0, 1),
        0,
    )


def _products(normal: Callable[..., Array]) -> Iterator[Case]:
    for name, m, k in (("GEMM", 517, 301), ("GEMM, split", 33, 4099), ("GEMV", 1, 2051)):
        yield Case(name, [normal(m, k), normal(k, 263)], _op("aten.mm"), np.matmul)
    weight = normal(260, 512)
    yield Case(
        "GEMM, fp16",
        [normal(520, 512)],
        _op("aten.linear", weight),
        lambda x: x @ weight.T,
        3e-3,
        "fp16",
    )
    for name, channels, groups in (
        ("convolution", 5, 1),
        ("Winograd", 128, 1),
        ("depthwise", 24, 24),
    ):
        inputs = normal(2, channels, 45, 47), normal(channels, channels // groups, 3, 3)
        yield Case(
            name, inputs, _op("aten.conv2d", None, (1, 1), (0, 0), (1, 1), groups), _convolved
        )
    for name, queries in (("attention", 301), ("attention, one query", 1)):
        inputs = normal(3, queries, 64), normal(3, 1027, 64), normal(3, 1027, 64)  # type: ignore[assignment]
        yield Case(
            name,
            inputs,
            _op("aten.scaled_dot_product_attention"),
            lambda q, k, v: _softmax(q @ k.mT / 8) @ v,
        )


def _along_rows(normal: Callable[..., Array], rng: np.random.Generator) -> Iterator[Case]:
    x, places = normal(13, 9001), rng.integers(0, 13, 301)
    yield Case("sum of rows", [x], _op("aten.sum.dim_IntList", [1]), lambda x: x.sum(1))
    yield Case("max of columns", [x], _op("aten.amax", [0]), lambda x: x.max(0), 0)
    yield Case("softmax", [x], _op("aten._softmax", 1), _softmax)
    yield Case("scan", [x], _op("aten.cumsum", 1), lambda x: x.cumsum(1))
    yield Case("sort", [x], lambda call, x: call("aten.sort", x)[0], np.sort, 0)
    yield Case("gather", [x, places], _op("aten.embedding"), lambda x, at: x[at], 0)
    yield Case(
        "scatter",
        [x[:, :70], places, normal(301, 70)],
        lambda call, x, at, rows: call("aten.index_add", x, 0, at, rows),
        lambda x, at, rows: x + np.equal.outer(np.arange(13), at) @ rows,
    )
    settings = np.zeros((13, 5), np.float32)
    yield Case("sampling", [x], _op("wgvk.sample", settings), lambda x: x.argmax(1), 0)


def _packed(data: Array, format: str) -> Callable[..., Any]:
    """A product with weights that stay packed, less one with those that are unpacked first."""

    def compute(call: Call, x: Any, given: Any) -> Any:
        packed, plain = (call("wgvk.dequantize_blocks", y, format) for y in (data, given))
        got, want = (
            call("aten.linear", x, packed),
            call("aten.sum.dim_IntList", call("aten.mul.Tensor", x, plain), [1]),
        )
        largest = call("aten.amax", call("aten.abs", want))
        return call(
            "aten.add.Tensor",
            call("aten.div.Tensor", call("aten.sub.Tensor", got, want), largest),
            1,
        )

    return compute


def _no_difference(_: Array, data: Array) -> Array:
    return np.ones((1, len(data)))


def _convolved(x: Array, weight: Array) -> Any:
    windows, is_depthwise = sliding_window_view(x, (3, 3), (2, 3)), weight.shape[1] == 1
    formula = "ncyxij,coij->ncyx" if is_depthwise else "ncyxij,ocij->noyx"
    return np.einsum(formula, windows, weight, optimize=True)


def _softmax(x: Array) -> Any:
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)
