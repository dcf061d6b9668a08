"""A user's own WGSL as a lazy operand."""

import re
from collections.abc import Iterable, Mapping

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Fill, IndexValue, KernelResult, Number, Operand
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType, ScalarTypeLike, convert_dtype
from wgvk.layout.guards import wrap_dim
from wgvk.layout.meta import as_sizes
from wgvk.layout.symbolic import Expr, Size, ceil_div, product

_SCALAR_TYPES = {bool: ScalarType.Bool, int: ScalarType.Int, float: ScalarType.Float}


def kernel(
    source: str,
    inputs: Mapping[str, Operand | Number | Expr],
    sizes: Iterable[Size],
    dtype: ScalarTypeLike,
    *,
    lanes: Mapping[str, int] = {},
    workgroup: int = 64,
    groups: Size | None = None,
    name: str = "custom",
) -> Operand:
    """The tensor that a WGSL kernel computes, for an operator's function to return.

    Args:
        source: Defines `fn run(group: u32, local: u32)`. For an input `x` it can call
            `x_load(i0, i1, ...)`, `x_size(dim)` and `x_numel()`; for the result, `out_store(i0,
            i1, ..., value)`, `out_size(dim)` and `out_numel()`. It must store every element.
        inputs: Tensors by name. A number is a tensor of rank 0.
        sizes: The result's sizes.
        dtype: The result's dtype.
        lanes: For the tensors named here, `x_load4` or `out_store4` takes the place of the plain
            function. It moves four elements along the given dim, which it counts in fours.
        workgroup: Invocations per workgroup; `local` numbers them.
        groups: Workgroups; `group` numbers them. By default, an invocation for each store.
        name: What profiles and errors call the kernel.
    """
    if not isinstance(source, str):
        raise ArgumentTypeError(f"a kernel's source is a str, not {type(source).__name__}")
    operands = {key: _as_operand(key, value) for key, value in inputs.items()}
    for key in lanes.keys() - {*operands, "out"}:
        raise ArgumentError(f"lanes names {key!r}, which is neither an input nor 'out'")

    def emit(builder: Builder, target: Operand) -> None:
        if not 1 <= workgroup <= builder.traits.workgroup_size:
            raise ArgumentError(
                f"a workgroup holds 1 to {builder.traits.workgroup_size} invocations"
            )
        tensors = {
            **{key: builder.stored(x) if x.rank else x for key, x in operands.items()},
            "out": target,
        }
        ports = {
            key: KernelArgument(
                x, wrap_dim(lanes[key], x.rank) if key in lanes and x.rank else None
            )
            for key, x in tensors.items()
        }
        out = ports.pop("out")
        stores = product(
            ceil_div(n, 4) if d == out.lanes else n for d, n in enumerate(target.sizes)
        )
        builder.dispatch(
            "custom/custom.wgsl",
            name,
            reads=ports,
            writes={"out": out},
            groups=ceil_div(stores, workgroup) if groups is None else groups,
            workgroup=workgroup,
            trusted=False,
            source=source.removeprefix("\ufeff"),
            tensors=tensors,
            cut_short=cut_short(name),
        )

    sizes = as_sizes(sizes)
    best = wrap_dim(lanes["out"], len(sizes)) if "out" in lanes and sizes else None
    return KernelResult(sizes, convert_dtype(dtype), emit, best)


def cut_short(name: str) -> str:
    """The complaint about a user's kernel whose loops the driver has ended early."""
    return (
        f"the driver cut the loops of the kernel {name!r} short, as lavapipe does once an "
        "invocation has made 65,535 trips; split the work among more invocations"
    )


def _as_operand(name: str, value: Operand | Number | Expr) -> Operand:
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name == "out":
        raise ArgumentError(f"an input's name is a WGSL identifier other than 'out', not {name!r}")
    if isinstance(value, Operand):
        return value
    if isinstance(value, Expr):
        return IndexValue((), lambda _: value)
    for kind, dtype in _SCALAR_TYPES.items():
        if isinstance(value, kind) and (kind is not int or -(1 << 31) <= value < 1 << 31):
            return Fill((), dtype, value)
    raise ArgumentTypeError(f"{name} must be a tensor, a float, a bool or an int32, not {value!r}")
