"""Finds the registered operator for the name that a file gives."""

from wgvk.ops.registry import has_operator
from wgvk.pte.numbers import is_arithmetic

STACK = "et_copy_index"  # puts away the result of a step of a loop
# Names that the importer handles itself, or that are not ATen's though they say so.
_SPECIAL = {
    "aten.sym_size.int": "sym_size",
    "aten.sym_numel.default": "sym_numel",
    "aten._local_scalar_dense.default": "item",
    "et_vk.select_as_symint.default": "select_as_symint",
    "aten.nonzero.out": "aten.nonzero.default",
    "aten.masked_select.out": "aten.masked_select.default",
    "aten.allclose.Tensor": "executorch.allclose.default",
    "aten.allclose.out": "executorch.allclose.default",
    "llama.sdpa_with_kv_cache.default": "sdpa_with_kv_cache",
    "llama.sdpa_with_kv_cache.out": "sdpa_with_kv_cache",
}
_WITHOUT_NAMESPACE = {"sym_size": "aten", "update_cache": "llama", "sdpa_with_kv_cache": "llama"}
# The out variants whose names do not follow from their operators'.
_OUT_VARIANTS = {
    "any.all_out": "default",
    "all.all_out": "default",
    "any.out": "dim",
    "all.out": "dim",
    "arange.start_out": "start_step",
    "div.out_mode": "Tensor_mode",
    "max.dim_max": "dim",
    "min.dim_min": "dim",
    "max.unary_out": "default",
    "min.unary_out": "default",
    "mean.out": "dim",
    "mean.dtype_out": "default",
    "prod.int_out": "dim_int",
    "sum.IntList_out": "dim_IntList",
    "var.out": "dim",
    "empty.out": "memory_format",
    "sort.values": "default",
    "sort.values_stable": "stable",
    "topk.values": "default",
}


def delegated_name(name: str) -> str | None:
    """For a call in a Vulkan delegate: an operator, a special's short name, or None if unknown."""
    base = name.partition(".")[0]
    if is_arithmetic(name):
        return name
    name = f"{_WITHOUT_NAMESPACE[base]}.{name}" if base in _WITHOUT_NAMESPACE else name
    return _SPECIAL.get(name, name if has_operator(name) else None)


def kernel_name(name: str, overload: str) -> str | None:
    """The same for a call to a CPU kernel, which is an out variant or works in place."""
    space, _, base = name.partition("::")
    if space == "executorch_prim":
        is_own = base == STACK or is_arithmetic(base)
        return "aten.view" if base == "et_view" else base if is_own else None
    overload = overload or "default"
    if special := _SPECIAL.get(f"{space}.{base}.{overload}"):
        return special
    base = base.removesuffix("_") if is_in_place(name) else base
    overload = "out" if overload in ("grad_input", "output") else overload
    plain = _OUT_VARIANTS.get(f"{base}.{overload}", overload.removesuffix("out").removesuffix("_"))
    options = [plain, plain.lower()] if plain else ["default", "Tensor"]
    return next(filter(has_operator, (f"{space}.{base}.{option}" for option in options)), None)


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")
