"""The gradients of attention. Each is the attention kernel with other weights, and stores none.

With `p` the softmax, which the logsumexp gives back from the scores, and `s` the scores' gradient,
they are `s @ key` for the query, `s.mT @ query` for the key, and `p.mT @ grad` for the value.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Fill, KernelResult, Operand, Variable
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Expr, Size, product
from wgvk.ops.attention import (
    aten_call,
    dropout_of,
    dynamic_scale,
    has_kernels,
    repeat_heads,
    row_products,
    score_sizes,
    scores_of,
)
from wgvk.ops.images.spatial import as_kernel
from wgvk.ops.kernels.attention import (
    Attention,
    choose_schedule,
    dispatch_blocks,
    find_reach,
    in_slabs,
)
from wgvk.ops.kernels.attention_tiling import Problem, rank_gradient_schedules
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.matmul import matmul
from wgvk.ops.normalization import wide
from wgvk.ops.pointwise import exp, mul, sub, where
from wgvk.ops.promotion import require_one_dtype
from wgvk.ops.registry import operator
from wgvk.ops.views import cat, require_sizes

Float = ScalarType.Float
_Gradients = tuple[Operand, Operand, Operand]
_MOST_BINDINGS = 10  # six tensors, a bias, a seed, a result and the status word


@operator("aten._scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    grad_out: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    out: Operand,
    logsumexp: Operand,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> _Gradients:
    return attention_with_dropout_backward(
        grad_out, query, key, value, out, logsumexp, None, dropout_p, is_causal, attn_mask, scale
    )


@operator("wgvk.attention_with_dropout_backward")
def attention_with_dropout_backward(
    grad_out: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    out: Operand,
    logsumexp: Operand,
    seed: Operand | None,
    dropout_p: float,
    is_causal: bool = False,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> _Gradients:
    """The gradients of the query, the key and the value. The mask gets none."""
    shared = repeat_heads(key, query), repeat_heads(value, query)
    call = aten_call(query, *shared, attn_mask, 0.0 if seed else dropout_p, is_causal, scale)
    keep, gain = dropout_of(call, seed, dropout_p) if seed else (None, 1.0)
    *heads, queries, _ = score_sizes(call)
    require_one_dtype(query, grad_out, out)
    for x in (grad_out, out):
        require_sizes(x, (*heads, queries, value.sizes[-1]))
    require_sizes(logsumexp, (*heads, queries))
    # The weighted mean of the gradients of a query's weights, which softmax takes off each.
    means = reduce(mul(wide(grad_out), wide(out)), [out.rank - 1], "sum", keepdim=True)
    normalisers = wide(logsumexp).unsqueeze(logsumexp.rank)
    tensors = _Tensors(key, value, call.query, grad_out, normalisers, means)
    backward = _Backward(call._replace(keep=keep), gain, tensors)

    for_query = mul(backward.gradient("query"), call.scale)
    if scale is None and isinstance(depth := query.sizes[-1], Expr):
        for_query = mul(for_query, dynamic_scale(depth, query.dtype))
    for_key = mul(_over_sharers(backward.gradient("key"), key), call.scale)
    for_value = _over_sharers(backward.gradient("value"), value)
    for_value = for_value if gain == 1 else mul(for_value, gain)
    for_query = _sum_to(for_query, query.sizes)
    return for_query.to(query.dtype), for_key.to(key.dtype), for_value.to(value.dtype)


def _over_sharers(gradient: Operand, x: Operand) -> Operand:
    """Adds up what each query head has found for the head of `x` that it uses."""
    *batch, heads, rows, columns = gradient.sizes
    grouped = gradient.reshape(*batch, x.sizes[-3], heads // x.sizes[-3], rows, columns)
    return _sum_to(grouped, x.unsqueeze(x.rank - 2).sizes).reshape(*x.sizes)


def _sum_to(x: Operand, sizes: Sequence[Size]) -> Operand:
    """The adjoint of broadcasting `sizes` to those of `x`."""
    own = (*[1] * (x.rank - len(sizes)), *sizes)
    dims = [dim for dim, size in enumerate(own) if size == 1 and x.sizes[dim] != 1]
    return reduce(x, dims, "sum").reshape(*sizes)


class _Tensors(NamedTuple):
    """What the gradients read. All but the first two have a row for each query."""

    key: Operand
    value: Operand
    query: Operand
    grad: Operand
    logsumexp: Operand
    means: Operand


class _Backward:
    """The gradients of one call, for each query head, and without their constant factors."""

    def __init__(self, call: Attention, gain: float, tensors: _Tensors) -> None:
        self._call, self._gain, self._sizes = call, gain, score_sizes(call)
        self._tensors = tensors
        self._prepared: Callable[[Builder], _Tensors] = cache(self._prepare)
        self._reach = cache(lambda builder, *how: find_reach(builder, call.mask, self._sizes, *how))

    def gradient(self, name: str) -> Operand:
        """That of the "query", the "key" or the "value"."""
        *heads, queries, keys = self._sizes
        depth, width = self._call.query.sizes[-1], self._call.value.sizes[-1]
        sizes = (*heads, queries if name == "query" else keys, width if name == "value" else depth)
        if product(self._sizes) == 0:
            return Fill(sizes, Float, 0)
        if not has_kernels(self._call.query.dtype, depth, width):
            return self._with_stored_scores(name)
        return as_kernel(sizes, Float, len(heads) + 1, lambda builder: self._build(builder, name))

    def _parts(
        self, name: str, tensors: _Tensors, multiply: Callable[[Operand, Operand], Operand]
    ) -> tuple[Operand, Operand]:
        """The two matrices whose product is a gradient."""
        call, (key, value, query, grad, logsumexp, means) = self._call, tensors
        key, value = (repeat_heads(x, query) for x in (key, value))
        weights = exp(sub(scores_of(call, multiply(query, key)), logsumexp))
        if name == "value":
            return (where(call.keep, weights, 0) if call.keep else weights).move(-1, -2), grad
        slopes = multiply(grad, value)
        slopes = where(call.keep, mul(slopes, self._gain), 0) if call.keep else slopes
        slopes = mul(weights, sub(slopes, means))
        return (slopes, key) if name == "query" else (slopes.move(-1, -2), query)

    def _with_stored_scores(self, name: str) -> Operand:
        return matmul(*map(wide, self._parts(name, self._tensors, row_products)))

    def _prepare(self, builder: Builder) -> _Tensors:
        """The tensors as the kernels read them, once for all three."""
        key, value, *by_query = self._tensors
        needs_all = bool(self._call.bias or self._call.keep)
        if needs_all and builder.traits.buffer_bindings < _MOST_BINDINGS:
            by_query = _side_by_side(builder, by_query)
        else:
            by_query[:2] = (builder.vectorised(x, x.rank - 1) for x in by_query[:2])
        return _Tensors(*(builder.vectorised(x, x.rank - 1) for x in (key, value)), *by_query)

    def _build(self, builder: Builder, name: str) -> Operand:
        heads = self._sizes[:-2]
        is_transposed, pairs = name != "query", list[tuple[Operand, Operand]]()
        tags, is_causal = ("", "other_"), self._call.is_causal

        def multiply(a: Operand, b: Operand) -> Operand:
            pairs.append((b, a) if is_transposed else (a, b))
            return Variable(self._sizes, Float, f"{tags[len(pairs) - 1]}product")

        weights, value = self._parts(name, self._prepared(builder), multiply)
        rows, length = weights.sizes[-2:]
        sizes = (product(heads), rows, length, sum(a.sizes[-1] for a, _ in pairs), value.sizes[-1])
        count, m, n, depth, width = (max(builder.typical(size), 1) for size in sizes)
        problem, label = Problem(count, m, n, depth, width, is_causal), f"attention_{name}_gradient"
        if not (t := choose_schedule(builder, label, problem, length, rank_gradient_schedules)):
            return self._with_stored_scores(name)

        reach = self._reach(builder, t.block_rows, is_transposed)

        def whole(x: Operand) -> Operand:
            return x.expand(*heads, *x.sizes[-2:])

        def emit(builder: Builder, target: Operand) -> None:
            dispatch_blocks(
                builder,
                label,
                t,
                {
                    tag: (whole(in_slabs(a, t)), whole(in_slabs(b, t)))
                    for tag, (a, b) in zip(tags, pairs, strict=False)
                },
                whole(value),
                {"weight": KernelArgument(weights, len(heads)), **reach},
                writes={"y": KernelArgument(target, target.rank - 1)},
                head_sizes=heads,
                is_softmax=False,
                is_causal=is_causal,
                is_transposed=is_transposed,
            )

        by_part = KernelResult((t.parts, *heads, rows, width), Float, emit, len(heads) + 2)
        return reduce(by_part, [0], "sum")


def _side_by_side(builder: Builder, matrices: Sequence[Operand]) -> list[Operand]:
    """Copies that take one binding. Each starts at a whole vector."""
    rows, last = matrices[-1].sizes[:-1], matrices[-1].rank - 1
    padded = [wide(x).expand(*rows, x.sizes[-1]).pad(last, 0, -x.sizes[-1] % 4) for x in matrices]
    joined = builder.copy_of(cat(padded, last), last)
    starts = accumulate((int(x.sizes[-1]) for x in padded), initial=0)
    return [joined.narrow(last, at, x.sizes[-1]) for x, at in zip(matrices, starts, strict=False)]
