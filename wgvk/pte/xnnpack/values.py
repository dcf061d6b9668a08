"""The numbered values that an XNNPACK delegate's nodes read and write."""

import math
from collections.abc import Sequence

from wgvk.compiler.program import Placement, Value
from wgvk.errors import FileError
from wgvk.layout.meta import GPUMemoryLayout, StorageType
from wgvk.ops.quantized.codes import code_limits
from wgvk.pte.calls import Calls
from wgvk.pte.xnnpack.blob import Blob
from wgvk.pte.xnnpack.entries import Entry
from wgvk.pte.xnnpack.tensors import NHWC, Order, Tensor, aligned, arranged, as_floats, plain

# A buffer with its channels innermost is what XNNPACK calls NHWC.
_CHANNELS_LAST = Placement(StorageType.BUFFER, GPUMemoryLayout.TENSOR_CHANNELS_PACKED)


class Values:
    """`current` maps the id of a value to what it is in the Program."""

    def __init__(self, calls: Calls, blob: Blob) -> None:
        self.calls, self.call = calls, calls.call
        entries = (Entry(calls, blob, value) for value in blob.graph.values)
        self.entries = {entry.tensor.id: entry for entry in entries}
        self.current: dict[int, Tensor] = {}
        self.is_static = True  # only then do the declared sizes bind

    def entry(self, number: int) -> Entry:
        if number not in self.entries:
            raise FileError(f"it is damaged: an XNNPACK delegate has no value {number}")
        return self.entries[number]

    def get(self, number: int, may_be_scalar: bool = False) -> Tensor:
        """A tensor as it is held. With `may_be_scalar`, one of sizes [1] may have rank 0."""
        if number in self.current:
            x = self.current[number]
            if x.order or may_be_scalar:
                return x
            return plain(self.call("aten.view", x.value, (1,)), x.affine)
        if not self.entry(number).tensor.constant:
            raise FileError(f"it is damaged: a delegate reads its value {number} before writing it")
        return self.entry(number).constant(may_be_scalar)

    def floats(self, number: int, order: Order | None = None) -> Value:
        """A tensor's real values, with XNNPACK's dims or in another `order`."""
        return arranged(self.call, as_floats(self.call, self.get(number)), order)

    def together(self, tensors: Sequence[Tensor]) -> tuple[list[Value], Order]:
        """Values with one order: that of an operand which is no constant, if there is any."""
        constants = self.calls.program.constants
        lead = max(tensors, key=lambda x: (len(x.order), x.value not in constants))
        return aligned(self.call, tensors, lead.order), lead.order

    def set(self, number: int, y: Tensor) -> None:
        """Keeps a node's result, converted or quantized as its value is declared."""
        entry, meta = self.entry(number), y.value.meta
        if self.is_static and meta.is_static and meta.numel != math.prod(entry.sizes):
            raise FileError(
                f"it is damaged: {self.calls.source} gives {y.value}, where it expects sizes "
                f"{entry.sizes}"
            )
        if entry.affine is None:
            value = self.calls.converted(as_floats(self.call, y).value, entry.dtype)
        elif (y.affine, y.value.dtype) == (entry.affine, entry.dtype):
            value = y.value
        else:
            codes = *code_limits(entry.dtype, None, None), entry.dtype
            x = as_floats(self.call, y).value
            value = self.call("quantized_decomposed.quantize_per_tensor", x, *entry.affine, *codes)
        self.current[number] = self._placed(Tensor(value, y.order, entry.affine))

    def _placed(self, y: Tensor) -> Tensor:
        """As exported, each node stores its result, and in XNNPACK's layout."""
        program = self.calls.program
        if program.placements is None:
            return y
        if y.order != NHWC:
            y = plain(arranged(self.call, y), y.affine)
        last = program.nodes[-1] if program.nodes else None
        if not last or last.source != self.calls.source or y.value not in last.outputs:
            y = y._replace(value=self.call("aten.clone", y.value))
        if y.order == NHWC:
            program.placements[y.value] = _CHANNELS_LAST
        return y
