"""ExecuTorch's attention over a cache, on tensors [batch, sequence, heads, features].

A `start_pos` may be a tensor of one element, which spares the host work at each new position.
"""

from wgvk.errors import UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Expr, Size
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
