"""Scaled dot-product attention."""

import math

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Fill, IndexValue, KernelResult, Operand, replaced
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_equal
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Expr, Size, Sizes, is_less
from wgvk.ops.kernels.attention import Attention, emit_attention
from wgvk.ops.kernels.byproducts import Byproducts
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.matmul import matmul
from wgvk.ops.normalization import safe_softmax, softmax, wide
from wgvk.ops.pointwise import add, eq, exp, log, lt, mul, rsqrt, sub, where
from wgvk.ops.promotion import (
    as_operand,
    broadcast_sizes,
    require_floats,
    require_one_dtype,
    widened,
)
from wgvk.ops.random import keep_mask
from wgvk.ops.registry import operator


@operator("aten.scaled_dot_product_attention", factors=(0, 1, 2))
def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Operand:
    if enable_gqa:
        key, value = (repeat_heads(x, query) for x in (key, value))
    return _attend(aten_call(query, key, value, attn_mask, dropout_p, is_causal, scale))[0]


@operator("aten._scaled_dot_product_flash_attention_for_cpu")
def attention_with_normaliser(
    query: Operand,
    key: Operand,
    value: Operand,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> tuple[Operand, Operand]:
    """The form that `torch.compile` sees. Only gradients read the second result, a logsumexp."""
    key, value = (repeat_heads(x, query) for x in (key, value))
    return _attend(aten_call(query, key, value, attn_mask, dropout_p, is_causal, scale))


@operator("wgvk.attention_with_dropout")
def attention_with_dropout(
    query: Operand,
    key: Operand,
    value: Operand,
    seed: Operand,
    dropout_p: float,
    is_causal: bool = False,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> tuple[Operand, Operand]:
    """Attention that drops the weights which `seed` picks, and the logsumexp of all scores."""
    key, value = (repeat_heads(x, query) for x in (key, value))
    call = aten_call(query, key, value, attn_mask, 0.0, is_causal, scale)
    keep, gain = dropout_of(call, seed, dropout_p)
    result, logsumexp = _attend(call._replace(keep=keep))
    return mul(result, gain), logsumexp


def dropout_of(call: Attention, seed: Operand, p: float) -> tuple[Operand, float]:
    """Which weights a call keeps, and the factor that makes up for the others."""
    return keep_mask(seed, score_sizes(call), p), 1 / (1 - p) if p < 1 else 0.0


def aten_call(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Attention:
    """The arguments of ATen's attention, checked. A scale that is dynamic goes into the query."""
    if dropout_p:
        raise UnsupportedError("dropout is in training mode; call .eval() on the module first")
    if mask is not None and mask.dtype is ScalarType.Bool:
        mask = where(mask, 0.0, -math.inf)
    if scale is None and isinstance(depth := query.sizes[-1], Expr):
        query, scale = mul(query, dynamic_scale(depth, query.dtype)), 1
    scale = 1 / math.sqrt(max(int(query.sizes[-1]), 1)) if scale is None else scale
    return _checked(Attention(query, key, value, mask, None, scale, is_causal, 0))


def dynamic_scale(depth: Size, dtype: ScalarType) -> Operand:
    """The default scale for heads whose size is not known yet."""
    return rsqrt(as_operand(depth, widened(dtype), ()))


def score_sizes(call: Attention) -> Sizes:
    """The heads, the queries and the keys."""
    tensors = (x for x in (call.query, call.key, call.value, call.bias) if x is not None)
    heads = broadcast_sizes(*(x.sizes[:-2] for x in tensors))
    return (*heads, call.query.sizes[-2], call.key.sizes[-2])


def scores_of(call: Attention, products: Operand) -> Operand:
    """Scales the products of queries and keys, adds the bias, and hides what must not be seen."""
    scores = mul(products, call.scale).expand(*score_sizes(call))
    if call.bias is not None:
        scores = where(eq(call.bias, -math.inf), call.bias, add(scores, call.bias))
    if call.is_causal:
        is_later = IndexValue(scores.sizes, lambda index: is_less(*index[-2:]))
        scores = where(is_later, -math.inf, scores)
    if call.counts:
        numbers = IndexValue(scores.sizes, lambda index: index[-1])
        scores = where(lt(numbers, call.counts.unsqueeze(call.counts.rank)), scores, -math.inf)
    return scores


def row_products(a: Operand, b: Operand) -> Operand:
    """Each row of `a` times each row of `b`, in float32 at least."""
    return matmul(wide(a), wide(b).move(-1, -2))


@operator("wgvk.attention", factors=(0, 1, 2))
def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None,
    scale: float,
    is_causal: bool = False,
    zero_if_masked: bool = False,
    key_counts: Operand | None = None,
) -> Operand:
    """`softmax(query @ key.mT * scale + bias) @ value`. A query that sees no key: NaN or 0.

    `key_counts`, int32 `[..., queries]`, hides from each query all but its first so many keys.
    No work is done on those that are hidden.
    """
    masked_row = 0 if zero_if_masked else math.nan
    call = Attention(query, key, value, bias, key_counts, scale, is_causal, masked_row)
    return _attend(_checked(call))[0]


def _checked(call: Attention) -> Attention:
    query, key, value, bias, counts, *_ = call
    require_floats(query)
    require_one_dtype(query, key, value)
    message = f"cannot attend with the query {query}, the key {key} and the value {value}"
    if min(query.rank, key.rank, value.rank) < 2:
        raise ArgumentError(message)
    require_equal(key.sizes[-1], query.sizes[-1], message)
    require_equal(key.sizes[-2], value.sizes[-2], message)
    sizes = score_sizes(call)
    return call._replace(
        bias=bias and bias.to(widened(query.dtype)).expand(*sizes),
        counts=counts and counts.expand(*sizes[:-1]),
        mask=bias,
    )


def _attend(call: Attention) -> tuple[Operand, Operand]:
    """The result, and the logsumexp of each query's scores: 0 if it sees no key."""
    *heads, queries, keys = score_sizes(call)
    dtype, depth, width = call.query.dtype, call.query.sizes[-1], call.value.sizes[-1]
    sizes = (*heads, queries, width)
    if keys == 0:
        return Fill(sizes, dtype, 0), Fill(sizes[:-1], widened(dtype), 0)

    def stored_scores() -> Operand:
        return scores_of(call, row_products(call.query, call.key))

    def with_stored_scores() -> Operand:
        weights = (safe_softmax if call.masked_row == 0 else softmax)(stored_scores(), -1)
        weights = where(call.keep, weights, 0) if call.keep else weights
        return matmul(weights, wide(call.value))

    def emit(builder: Builder, target: Operand) -> None:
        for rows in builder.one_or_many(queries):
            if not emit_attention(builder, target, call, rows, byproducts):
                builder.assign(target, with_stored_scores())

    def emit_logsumexp(builder: Builder, target: Operand) -> None:
        """Attends once more, to a single column of values."""
        narrow = call._replace(value=call.value.narrow(call.value.rank - 1, 0, 1), keep=None)
        unread = builder.scratch(TensorMeta((*heads, queries, 1), ScalarType.Float))
        rows = max(builder.typical(queries), 2)
        if not emit_attention(builder, unread, narrow, rows, wanted=[(0, target)]):
            builder.assign(target, _logsumexp(stored_scores()))

    if not has_kernels(dtype, depth, width):
        return with_stored_scores().to(dtype), _logsumexp(stored_scores())
    byproducts = Byproducts(KernelResult(sizes[:-1], ScalarType.Float, emit_logsumexp))
    return KernelResult(sizes, dtype, emit, lanes=len(heads) + 1), byproducts.results[0]


def has_kernels(dtype: ScalarType, depth: Size, width: Size) -> bool:
    """Whether the attention kernels can be written for heads of this dtype and these sizes."""
    return dtype.wgsl == "f32" and all(isinstance(n, int) and n > 0 for n in (depth, width))


def _logsumexp(scores: Operand) -> Operand:
    peak = reduce(scores, [scores.rank - 1], "max", keepdim=True)
    total = reduce(exp(sub(scores, peak)), [scores.rank - 1], "sum", keepdim=True)
    return where(eq(peak, -math.inf), 0, add(peak, log(total))).reshape(*scores.sizes[:-1])


@operator("wgvk.visible_keys")
def visible_keys(bias: Operand) -> Operand:
    """For each row of an attention's bias, the number of the last key that it lets through."""
    numbers = IndexValue(bias.sizes, lambda index: index[-1] + 1)
    return reduce(where(eq(bias, -math.inf), 0, numbers), [bias.rank - 1], "max")


@operator("wgvk.repeat_heads")
def repeat_heads(x: Operand, query: Operand) -> Operand:
    """A view of keys or values in which each head stands once for each query head that uses it."""
    message = f"the heads of {x} do not divide those of the query {query}"
    if min(x.rank, query.rank) < 3:
        raise ArgumentError(message)
    dim, heads = x.rank - 3, query.sizes[-3]
    require_equal(heads % x.sizes[dim], 0, message)
    if (sharing := heads // x.sizes[dim]) == 1:
        return x
    return x.view(replaced(x.sizes, dim, heads), lambda i: replaced(i, dim, i[dim] // sharing))
