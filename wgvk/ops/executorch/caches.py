"""ExecuTorch's attention over a cache, on tensors [batch, sequence, heads, features].

A `start_pos` may be a tensor of one element, which spares the host work at each new position.
"""

from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Expr, Size
from wgvk.ops.quantized.codes import dequantized
from wgvk.ops.registry import Call, Tensor, composite


def positions(call: Call, start: Size | Tensor, count: Size) -> Tensor:
    """`count` int32 numbers from `start` on."""
    if not isinstance(start, int | Expr):
        start = call("aten.view", start, ())
        start = start if start.dtype is ScalarType.Int else call("wgvk.to_int32", start)
    return call("aten.add.Tensor", call("aten.arange", count, ScalarType.Int), start)


@composite("llama.update_cache")
def update_cache(call: Call, value: Tensor, cache: Tensor, start_pos: Size | Tensor) -> Tensor:
    """The cache with `value` from the row `start_pos` on. Stored over `cache`, it is in place."""
    rows = positions(call, start_pos, value.sizes[1])
    return call("aten.index_copy", cache, 1, rows, call("aten._to_copy", value, cache.dtype))


@composite("llama.update_cache_with_indices")
def update_cache_with_indices(
    call: Call, value: Tensor, cache: Tensor, start_pos: Size | Tensor, indices: Tensor
) -> Tensor:
    """The same for a ring buffer: `indices`, [batch, sequence], says where each row goes."""
    if len(indices.sizes) != 2:
        raise ArgumentError(f"the indices must be [batch, sequence], not {indices}")
    value = call("aten._to_copy", value, cache.dtype)
    if cache.sizes[0] == 1:
        return call("aten.index_copy", cache, 1, call("aten.view", indices, (-1,)), value)
    batches = call("aten.unsqueeze", positions(call, 0, cache.sizes[0]), 1)
    return call("aten.index_put", cache, [batches, indices], value)


@composite("llama.custom_sdpa")
def custom_sdpa(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: Size | Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Without a mask, a query sees the rows up to its own if causal, and else up to the last's."""
    if dropout_p or (is_causal and attn_mask is not None):
        raise UnsupportedError("it takes no dropout, and no mask together with is_causal")
    q, k, v = (call("aten.transpose.int", x, 1, 2) for x in (query, key, value))
    k, v = (call("wgvk.repeat_heads", x, q) for x in (k, v))
    counts = None
    if attn_mask is None:
        counts = call("aten.add.Tensor", positions(call, start_pos, query.sizes[1]), 1)
        counts = counts if is_causal else call("aten.slice.Tensor", counts, 0, -1)
    scale = int(query.sizes[-1]) ** -0.5 if scale is None else scale
    y = call("wgvk.attention", q, k, v, attn_mask, scale, False, True, counts)
    return call("aten.transpose.int", y, 1, 2)


@composite("llama.custom_quantized_sdpa")
def custom_quantized_sdpa(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: Size | Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    q_zero_points: Tensor = None,
    q_scales: Tensor = None,
    k_zero_points: Tensor = None,
    k_scales: Tensor = None,
    v_zero_points: Tensor = None,
    v_scales: Tensor = None,
    is_seq_at_dim_2: bool = False,
) -> Tensor:
    """`custom_sdpa` on int8 codes, with a scale and a zero point for each head of each row."""

    def ordered(x: Tensor) -> Tensor:
        return call("aten.transpose.int", x, 1, 2) if is_seq_at_dim_2 else x

    def floats(codes: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
        if scales is None:
            raise ArgumentError("the query, the key and the value each need their scales")
        return ordered(dequantized(call, codes, scales, zero_points, (*codes.sizes[:-1], 1)))

    q = floats(query, q_scales, q_zero_points)
    k, v = floats(key, k_scales, k_zero_points), floats(value, v_scales, v_zero_points)
    return ordered(custom_sdpa(call, q, k, v, start_pos, attn_mask, dropout_p, is_causal, scale))
