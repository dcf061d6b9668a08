"""Names that only files from ExecuTorch 1.0 and 1.1 hold.

A subtraction or a division that was fused into the operator before it is left out on purpose: the
file does not say on which side that operator's result stood.
"""

from functools import partial
from typing import Any

from wgvk.ops.executorch.fused import clamped
from wgvk.ops.quantized.codes import dequantized
from wgvk.ops.quantized.static_int8 import int8_convolution, q8ta_add, q8ta_conv2d, to_int8
from wgvk.ops.registry import Call, Tensor, composite

composite("et_vk.conv2d_q8ta_q8csw")(int8_convolution)
composite("et_vk.conv2d_q8ta_q8csw_q8to", "et_vk.conv2d_q8ta_q8csw_q8to_dw")(q8ta_conv2d)
composite("et_vk.add_q8ta_q8ta_q8to")(q8ta_add)
composite("et_vk.quantize_q8ta_for_conv2d")(to_int8)
composite("et_vk.dequantize_q8to_from_conv2d")(dequantized)


def _binary_with_clamp(
    op: str, call: Call, a: Tensor, b: Tensor, low: float | None, high: float | None
) -> Tensor:
    return clamped(call, call(op, a, b), low, high)


def _clamp_with_binary(
    op: str, call: Call, x: Tensor, low: float | None, high: float | None, other: Tensor
) -> Tensor:
    return call(op, clamped(call, x, low, high), other)


def _conv_with_binary(op: str, call: Call, *args: Any) -> Tensor:
    *convolution, other = args
    return call(op, call("aten.convolution", *convolution), other)


for _name in ("add", "sub", "mul", "div"):
    _op = f"aten.{_name}.Tensor"
    composite(f"et_vk.binary_{_name}_with_clamp")(partial(_binary_with_clamp, _op))
    if _name in ("add", "mul"):
        composite(f"et_vk.clamp_with_binary_{_name}")(partial(_clamp_with_binary, _op))
        composite(f"et_vk.conv_with_binary_{_name}")(partial(_conv_with_binary, _op))
