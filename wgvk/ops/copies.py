"""Operators that keep every element where it is."""

from wgvk.graph.registry import operator
from wgvk.layout.dtypes import ScalarType
from wgvk.ops.promotion import Value, as_operand, rounded
from wgvk.shaders.operands import Operand


@operator("aten.clone", "aten.alias", "aten.alias_copy", "aten.detach", "et_vk.prepack")
@operator("aten.lift_fresh_copy")
def clone(x: Operand, memory_format: object = None) -> Operand:
    return x


@operator("aten._to_copy")
def to_copy(
    x: Operand,
    dtype: ScalarType | None = None,
    layout: object = None,
    device: object = None,
    pin_memory: object = None,
    non_blocking: bool = False,
    memory_format: object = None,
) -> Operand:
    return x if dtype is None or dtype is x.dtype else rounded(x).to(dtype)


@operator("aten.copy")
def copy(x: Operand, src: Value, non_blocking: bool = False) -> Operand:
    return as_operand(src, x.dtype, x.sizes)
