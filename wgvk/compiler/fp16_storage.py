"""Which tensors `precision="fp16"` stores as halves.

They are those that a matrix product, a convolution or attention reads, which is where the bytes
are. A transformer's residual stream, and whatever a norm, a softmax or a sum has half finished,
can leave a half's range, and stay in float32.
"""

from collections.abc import Sequence

from wgvk.compiler.fusion import Group, Kind, kind_of
from wgvk.compiler.program import Value
from wgvk.layout.dtypes import ScalarType

_OPERANDS = {
    **dict.fromkeys(["convolution", "conv1d", "conv2d", "conv3d"], (0, 1)),
    **dict.fromkeys(["linear", "matmul", "mm", "bmm"], (0, 1)),
    **dict.fromkeys(["attention", "scaled_dot_product_attention"], (0, 1, 2)),
    "addmm": (1, 2),
}
_UNBOUNDED = {"sum", "cumsum", "prod", "cumprod", "exp", "pow"}


def stored_as_halves(groups: Sequence[Group]) -> set[Value]:
    multiplied = set[Value]()
    for group in groups:
        for node in reversed(group.nodes):
            if kind_of(node) is Kind.KERNEL:
                multiplied.update(node.args[at] for at in _OPERANDS.get(node.base_name, ()))
            if not multiplied.isdisjoint(node.outputs) and kind_of(node) is Kind.VIEW:
                multiplied.update(node.inputs)
    return {
        value
        for group in groups
        if group.nodes[-1].base_name not in _UNBOUNDED
        for value in group.outputs
        if value in multiplied and value.dtype is ScalarType.Float
    }
