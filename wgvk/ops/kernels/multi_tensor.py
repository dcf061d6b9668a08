"""The kernel that does the same elementwise work on many vectors, in place."""

from collections.abc import Sequence

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Operand
from wgvk.layout.symbolic import ceil_div

type Column = Sequence[tuple[Operand, Operand]]  # vectors of one length, and their new values


def emit_multi_tensor(builder: Builder, columns: Sequence[Column], name: str) -> None:
    """The longest column comes first. The vectors are whole contiguous buffers."""
    pairs = {f"{c}_{n}": x for c, column in enumerate(columns) for n, x in enumerate(column)}
    counts = [ceil_div(column[0][0].numel, 4) for column in columns]
    workgroup = min(256, builder.traits.workgroup_size)
    builder.dispatch(
        "elementwise/multi_tensor.wgsl",
        name,
        reads={f"x{key}": KernelArgument(value, 0) for key, (_, value) in pairs.items()},
        writes={f"y{key}": KernelArgument(dest, 0) for key, (dest, _) in pairs.items()},
        groups=ceil_div(counts[0], workgroup),
        workgroup=workgroup,
        counts=counts,
        results=range(len(columns[0])),
    )
