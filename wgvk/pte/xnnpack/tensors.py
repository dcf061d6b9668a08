"""XNNPACK's tensors as Values of a Program, with their transposes put off.

XNNPACK transposes an image to NHWC before a convolution, and back afterwards. wgvk's operators take
NCHW and choose their own layouts. So a transpose only changes a tensor's `order`, which most nodes
pass on, and a permutation is called for only where a node needs another. The pairs then cancel.
"""

from collections.abc import Sequence
from typing import NamedTuple

from wgvk.compiler.program import Value
from wgvk.errors import FileError
from wgvk.layout.symbolic import Sizes
from wgvk.ops.registry import Call

Order = tuple[int, ...]
NHWC: Order = (0, 2, 3, 1)


class Affine(NamedTuple):
    """A code stands for `(code - zero_point) * scale`."""

    scale: float
    zero_point: int


class Tensor(NamedTuple):
    """What XNNPACK sees is `value.permute(order)`. With an `affine`, the value holds codes."""

    value: Value
    order: Order
    affine: Affine | None = None

    @property
    def sizes(self) -> Sizes:
        return tuple(self.value.sizes[dim] for dim in self.order)

    def dim(self, dim: int) -> int:
        """The value's dim for one of XNNPACK's."""
        if not 0 <= dim < len(self.order):
            raise FileError(f"it is damaged: an XNNPACK node names the dim {dim} of {self.value}")
        return self.order[dim]

    def transposed(self, dims: Sequence[int]) -> "Tensor":
        if sorted(dims) != sorted(self.order):
            raise FileError(f"it is damaged: {list(dims[:16])} is no order of {self.value}'s dims")
        return self._replace(order=tuple(map(self.dim, dims)))


def plain(value: Value, affine: Affine | None = None) -> Tensor:
    """A tensor whose dims are in XNNPACK's order."""
    return Tensor(value, tuple(range(len(value.sizes))), affine)


def arranged(call: Call, x: Tensor, order: Order | None = None) -> Value:
    """The value that `x` has with another order: by default, XNNPACK's own."""
    order = plain(x.value).order if order is None else order
    dims = x.transposed([order.index(dim) for dim in range(len(order))]).order
    return x.value if order == x.order else call("aten.permute", x.value, dims)


def as_floats(call: Call, x: Tensor) -> Tensor:
    if x.affine is None:
        return x
    dtype = x.value.dtype
    value = call("quantized_decomposed.dequantize_per_tensor", x.value, *x.affine, 0, 0, dtype)
    return Tensor(value, x.order)


def aligned(call: Call, tensors: Sequence[Tensor], order: Order) -> list[Value]:
    """Values that broadcast against each other, as XNNPACK's tensors do, all with one order."""

    def align(x: Tensor) -> Value:
        if not x.order or order == tuple(sorted(order)):
            return arranged(call, x)
        if missing := len(order) - len(x.order):
            x = plain(call("aten.view", arranged(call, x), (1,) * missing + x.sizes))
        return arranged(call, x, order)

    return list(map(align, tensors))
