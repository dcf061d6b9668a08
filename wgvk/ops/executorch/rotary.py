"""Rotary position embeddings."""

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import Size, Sizes
from wgvk.ops.executorch.caches import positions
from wgvk.ops.pointwise import add, mul, neg, where
from wgvk.ops.promotion import require_floats, widened
from wgvk.ops.registry import Call, Tensor, composite, operator


@operator("wgvk.rotate_pairs")
def rotate_pairs(x: Operand, cos: Operand, sin: Operand) -> Operand:
    """Turns each adjacent pair along the last dim. The tables hold one angle for each pair."""
    require_floats(x, cos, sin)
    require_equal(x.sizes[-1] % 2, 0, f"the last dim of {x} must be even")
    pairs, wide = (*x.sizes[:-1], x.sizes[-1] // 2), x.to(widened(x.dtype))

    def partner(index: Sizes) -> Sizes:
        return (*index[:-1], index[-1] // 2 * 2 + 1 - index[-1] % 2)

    cos, sin = (t.expand(*pairs).view(x.sizes, lambda i: (*i[:-1], i[-1] // 2)) for t in (cos, sin))
    other = wide.view(x.sizes, partner)
    signed = where(IndexValue(x.sizes, lambda index: index[-1] % 2), other, neg(other))
    return add(mul(wide, cos), mul(signed, sin)).to(x.dtype)


@composite("et_vk.apply_rotary_emb")
def apply_rotary_emb(call: Call, xq: Tensor, xk: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """On [batch, sequence, heads, features], with tables [sequence, features / 2]."""
    tables = [call("aten.view", t, (xq.sizes[1], 1, t.sizes[-1])) for t in (cos, sin)]
    return tuple(call("wgvk.rotate_pairs", x, *tables) for x in (xq, xk))


@composite("et_vk.apply_rotary_emb_interleaved")
def apply_rotary_emb_interleaved(call: Call, x: Tensor, freqs_cis: Tensor) -> Tensor:
    """On [batch, sequence, features], with a table of (cos, sin) pairs."""
    table = call("aten.view", freqs_cis, (x.sizes[1], x.sizes[2] // 2, 2))
    return call("wgvk.rotate_pairs", x, *(call("aten.select.int", table, 2, k) for k in (0, 1)))


@composite("et_vk.apply_rotary_emb_hf")
def apply_rotary_emb_hf(
    call: Call, xq: Tensor, xk: Tensor, cos: Tensor, sin: Tensor, start_pos: Size | Tensor = 0
) -> Tensor:
    """Pairs each feature with the one half a table's width away, from the row `start_pos` on."""
    rows, width = positions(call, start_pos, xq.sizes[1]), cos.sizes[-1]
    tables = (call("aten.view", table, (-1, 1, width)) for table in (cos, sin))
    cos, sin = (call("aten.index_select", table, 0, rows) for table in tables)

    def rotated(x: Tensor) -> Tensor:
        head, rest = call("aten.split_with_sizes", x, (width, x.sizes[-1] - width), -1)
        first, second = call("aten.split_with_sizes", head, (width // 2,) * 2, -1)
        other = call("aten.cat", [call("aten.neg", second), first], -1)
        terms = (call("aten.mul.Tensor", *factors) for factors in ((head, cos), (other, sin)))
        turned = call("aten._to_copy", call("aten.add.Tensor", *terms), x.dtype)
        return turned if width == x.sizes[-1] else call("aten.cat", [turned, rest], -1)

    return rotated(xq), rotated(xk)
