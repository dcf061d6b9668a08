"""Scaled dot-product attention."""

import math

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Fill, IndexValue, KernelResult, Operand, replaced
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import Expr, is_less
from wgvk.ops.kernels.attention import Attention, emit_attention
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.matmul import matmul
from wgvk.ops.normalization import safe_softmax, softmax
from wgvk.ops.pointwise import add, eq, exp, log, lt, mul, rsqrt, sub, where
from wgvk.ops.promotion import (
    as_operand,
    broadcast_sizes,
    require_floats,
    require_one_dtype,
    widened,
)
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
    if dropout_p:
        raise UnsupportedError("dropout is in training mode; call .eval() on the module first")
    if enable_gqa:
        key, value = (repeat_heads(x, query) for x in (key, value))
    if attn_mask is not None and attn_mask.dtype is ScalarType.Bool:
        attn_mask = where(attn_mask, 0.0, -math.inf)
    if scale is None and isinstance(depth := query.sizes[-1], Expr):
        query, scale = mul(query, rsqrt(as_operand(depth, widened(query.dtype), ()))), 1
    scale = 1 / math.sqrt(max(int(query.sizes[-1]), 1)) if scale is None else scale
    return attention(query, key, value, attn_mask, scale, is_causal, zero_if_masked=True)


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
    result = scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, True
    )
    depth = as_operand(query.sizes[-1], widened(query.dtype), ())
    scores = _scores(
        query,
        repeat_heads(key, query),
        attn_mask,
        rsqrt(depth) if scale is None else scale,
        is_causal,
    )
    peak = reduce(scores, [scores.rank - 1], "max", keepdim=True)
    total = reduce(exp(sub(scores, peak)), [scores.rank - 1], "sum", keepdim=True)
    return result, where(eq(peak, -math.inf), 0, add(peak, log(total))).reshape(*scores.sizes[:-1])


def _scores(
    query: Operand, key: Operand, bias: Operand | None, scale: Operand | float, is_causal: bool
) -> Operand:
    wide = widened(query.dtype)
    scores = mul(matmul(query.to(wide), key.to(wide).move(-1, -2)), scale)
    if bias is not None:
        scores = where(eq(bias, -math.inf), bias, add(scores, bias))
    if is_causal:
        is_later = IndexValue(scores.sizes, lambda index: is_less(*index[-2:]))
        scores = where(is_later, -math.inf, scores)
    return scores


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
    require_floats(query)
    require_one_dtype(query, key, value)
    wide = widened(query.dtype)
    message = f"cannot attend with the query {query}, the key {key} and the value {value}"
    if min(query.rank, key.rank, value.rank) < 2:
        raise ArgumentError(message)
    (queries, depth), (keys, width) = query.sizes[-2:], value.sizes[-2:]
    require_equal(key.sizes[-1], depth, message)
    require_equal(key.sizes[-2], keys, message)
    heads = broadcast_sizes(*(x.sizes[:-2] for x in (query, key, value, bias) if x is not None))
    bias = None if bias is None else bias.to(wide).expand(*heads, queries, keys)
    counts = key_counts and key_counts.expand(*heads, queries)
    if keys == 0:
        return Fill((*heads, queries, width), query.dtype, 0)

    def with_stored_scores() -> Operand:
        scores = _scores(query, key, bias, scale, is_causal)
        if counts:
            numbers = IndexValue(scores.sizes, lambda index: index[-1])
            scores = where(lt(numbers, counts.unsqueeze(counts.rank)), scores, -math.inf)
        return matmul((safe_softmax if zero_if_masked else softmax)(scores, -1), value.to(wide))

    def emit(builder: Builder, target: Operand) -> None:
        masked_row = 0 if zero_if_masked else math.nan
        call = Attention(query, key, value, bias, counts, scale, is_causal, masked_row)
        for rows in builder.one_or_many(queries):
            if not emit_attention(builder, target, call, rows):
                builder.assign(target, with_stored_scores())

    if wide is ScalarType.Double or not all(isinstance(n, int) and n > 0 for n in (depth, width)):
        return with_stored_scores().to(query.dtype)
    return KernelResult((*heads, queries, width), query.dtype, emit, lanes=len(heads) + 1)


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
