"""Which tensors `precision="fp16"` stores as halves.

They are those that a matmul, a convolution or attention reads, which is where the bytes
are. A transformer's residual stream, and whatever a norm, a softmax or a sum has half finished,
can leave a half's range, and stay in float32.
"""

from collections.abc import Sequence

from wgvk.compiler.fusion import Group, Kind, kind_of
from wgvk.compiler.program import Value
from wgvk.layout.dtypes import ScalarType


def stored_as_halves(groups: Sequence[Group]) -> set[Value]:
    multiplied = set[Value]()
    for group in groups:
        for node in reversed(group.nodes):
            if kind_of(node) is Kind.KERNEL:
                multiplied.update(node.args[at] for at in node.properties.factors)
            if not multiplied.isdisjoint(node.outputs) and kind_of(node) is Kind.VIEW:
                multiplied.update(node.inputs)
    return {
        value
        for group in groups
        if not group.nodes[-1].properties.is_unbounded
        for value in group.outputs
        if value in multiplied and value.dtype is ScalarType.Float
    }
