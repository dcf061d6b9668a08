"""The GPU copies of the TensorRefs that operators read directly."""

from collections.abc import Hashable, Mapping, Sequence

from wgvk.codegen.module import Dispatch
from wgvk.files import require_unchanged
from wgvk.gpu.context import Context
from wgvk.gpu.memory import Allocation
from wgvk.graph.values import TensorRef
from wgvk.layout.meta import TensorMeta
from wgvk.tensor.host import dense
from wgvk.tensor.launch import static_launches


class Constants:
    """Uploads each constant once for each form in which kernels want it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.resident: dict[Hashable, Allocation] = {}

    def plain(self, constant: TensorRef) -> Allocation:
        """A constant in a contiguous buffer."""
        if constant not in self.resident:
            self.resident[constant] = self._upload(constant)
        return self.resident[constant]

    def packed(
        self,
        slot: int,
        meta: TensorMeta,
        dispatches: Sequence[Dispatch],
        slots: Mapping[int, Allocation | TensorRef],
    ) -> Allocation:
        """What `dispatches` write to `slot`. The plain copies that they read are not kept."""
        read = {w.slot: slots[w.slot] for d in dispatches for w in d.windows if w.slot != slot}
        key = (meta, *read.values(), *((d.shader, d.sizes) for d in dispatches))
        if key not in self.resident:
            memory = {slot: Allocation(self._context, meta)}
            for number, source in read.items():
                memory[number] = self._upload(source) if isinstance(source, TensorRef) else source
            self._context.queue.enqueue(static_launches(self._context, dispatches, memory))
            self._context.queue.flush()  # so that the plain copies can go
            self.resident[key] = memory[slot]
        return self.resident[key]

    def _upload(self, constant: TensorRef) -> Allocation:
        require_unchanged(constant.data)
        allocation = Allocation(self._context, constant.declared)
        self._context.transfers.upload(allocation.buffer, dense(constant.host))
        return allocation
