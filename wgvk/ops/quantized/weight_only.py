"""Layers whose weights have 8 or 4 bits, on float activations. Exporters pad the last dims."""

from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size, ceil_div
from wgvk.ops.registry import Call, Tensor, composite


def unpadded(call: Call, x: Tensor, *sizes: Size) -> Tensor:
    """The first `sizes` elements of a tensor, which may be None."""
    for dim, size in enumerate(sizes if x is not None else ()):
        if x.sizes[dim] != size:
            x = call("aten.slice.Tensor", x, dim, 0, size)
    return x


def per_row(call: Call, scales: Tensor, rows: Size) -> Tensor:
    """A vector of scales as `wgvk.dequantize` takes them."""
    return call("aten.view", unpadded(call, call("aten.view", scales, (-1,)), rows), (rows, 1))


def _nibble_linear(
    call: Call,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    group_size: int,
    packing: str,
    bias: Tensor,
) -> Tensor:
    n, k = codes.sizes[0], int(x.sizes[-1])
    codes = unpadded(call, codes, n, ceil_div(k, 2))
    weight = call("wgvk.dequantize", codes, scales, None, group_size, packing, x.dtype)
    return call("aten.linear", x, unpadded(call, weight, n, k), unpadded(call, bias, n))


@composite("aten._weight_int8pack_mm")
def int8_linear(
    call: Call, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor = None
) -> Tensor:
    n, k = weight.sizes[0], int(x.sizes[-1])
    codes, scales = unpadded(call, weight, n, k), per_row(call, scales, n)
    weight = call("wgvk.dequantize", codes, scales, None, max(k, 1), "bytes", x.dtype)
    return call("aten.linear", x, weight, unpadded(call, bias, n))


def _byte_matrix(
    call: Call, codes: Tensor, scales: Tensor, zero_points: Tensor, dtype: ScalarType
) -> Tensor:
    """Codes with parameters for each row, or for each group in a row. The last may be short."""
    if len(codes.sizes) != 2:
        raise ArgumentError(f"the weight must be a matrix, not {codes}")
    rows, width = map(int, codes.sizes)
    scales, zero_points = (p and call("aten.view", p, (rows, -1)) for p in (scales, zero_points))
    group_size = ceil_div(width, max(int(scales.sizes[1]), 1))
    return call("wgvk.dequantize", codes, scales, zero_points, group_size, "bytes", dtype)


@composite("quantized_decomposed.mixed_linear")
def mixed_linear(
    call: Call,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    dtype: ScalarType | None = None,
) -> Tensor:
    y = call("aten.linear", x, _byte_matrix(call, weight, scales, zero_points, x.dtype))
    return call("aten._to_copy", y, dtype)


@composite("quantized_decomposed.mixed_mm")
def mixed_mm(call: Call, x: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    """`x @ weight`, with a scale for each of the weight's rows."""
    return call("aten.mm", x, _byte_matrix(call, weight, scales, zero_points, x.dtype))


@composite("et_vk.linear_qcs4w")
def linear_qcs4w(call: Call, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    scales = per_row(call, scales, weight.sizes[0])
    return _nibble_linear(call, x, weight, scales, 2 * weight.sizes[1], "high_first", None)


@composite("et_vk.linear_q4gsw")
def linear_q4gsw(
    call: Call, x: Tensor, weight: Tensor, scales: Tensor, group_size: int, bias: Tensor = None
) -> Tensor:
    if len(scales.sizes) != 2 or group_size < 1:
        raise ArgumentError(f"needs scales [groups, outputs], not {scales}, and a group size")
    k = int(x.sizes[-1])
    group_size += group_size % 2 * (group_size >= k)  # one group also covers an odd k's filler
    scales = call("aten.t", unpadded(call, scales, ceil_div(k, group_size), weight.sizes[0]))
    return _nibble_linear(call, x, weight, scales, group_size, "low_first", bias)


@composite("et_vk.embedding_q4gsw")
def embedding_q4gsw(
    call: Call,
    weight: Tensor,
    scales: Tensor,
    group_size: int,
    indices: Tensor,
    is_linear_weight: bool = False,
) -> Tensor:
    scales = call("aten.view", scales, (weight.sizes[0], -1))
    packing = "low_first" if is_linear_weight else "high_first"
    table = call("wgvk.dequantize", weight, scales, None, group_size, packing, ScalarType.Float)
    return call("aten.embedding", table, indices)
