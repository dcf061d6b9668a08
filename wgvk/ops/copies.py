"""Operators that keep every element where it is."""

from wgvk.codegen.operands import Operand, Pointwise
from wgvk.layout.dtypes import ScalarType
from wgvk.ops.promotion import OperandLike, as_operand, rounded
from wgvk.ops.registry import Call, Tensor, composite, operator


@operator(
    "aten.clone", "aten.alias", "aten.alias_copy", "aten.detach", "et_vk.prepack", only_moves=True
)
@operator("aten.lift_fresh_copy", "aten.detach_copy", only_moves=True)
@operator("et_copy._h2d_copy", "et_copy._d2h_copy", "llama.fallback")
def clone(x: Operand, memory_format: object = None) -> Operand:
    return x


@operator("aten._to_copy", only_moves=True)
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


@composite("dim_order_ops._to_dim_order_copy")
def to_dim_order_copy(
    call: Call, x: Tensor, dtype: ScalarType | None = None, *placement: object
) -> Tensor:
    return call("aten._to_copy", x, dtype)


@operator("dim_order_ops._clone_dim_order")
def clone_dim_order(x: Operand, *placement: object) -> Operand:
    return x


@operator("wgvk.to_int32")
def to_int32(x: Operand) -> Operand:
    """A value that does not fit makes the run raise an error."""
    wide = x.to(ScalarType.Long)
    return Pointwise("{fn.basic.within_int32}({0})", [wide], wide.dtype, raises=True).to(
        ScalarType.Int
    )


@operator("aten.copy", only_moves=True)
def copy(x: Operand, src: OperandLike, non_blocking: bool = False) -> Operand:
    return as_operand(src, x.dtype, x.sizes)
