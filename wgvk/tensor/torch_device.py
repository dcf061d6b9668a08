"""Reaches tensors of the PyTorch device through `torch.wgvk`, without importing torch."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

from wgvk.gpu.context import Context
from wgvk.layout.dtypes import Array
from wgvk.layout.meta import TensorMeta
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.host import is_torch_tensor
from wgvk.tensor.vtensor import vTensor

# Gives new memory, and then, when they are wanted, the tensors in it.
type NewTensors = Callable[[], tuple[list[Allocation], Iterator[Any]]]


class DeviceTensors(Protocol):
    """`torch.wgvk.tensors`."""

    @property
    def context(self) -> Context:
        """The device's."""

    def watch(self, tensor: Any) -> object | None:
        """Something that lives until the tensor is written or freed, unless that can go unseen."""

    def read(self, tensor: Any) -> vTensor:
        """A tensor's elements, which stay as they are for as long as the result is kept."""

    def describe(self, arguments: Sequence[Any]) -> tuple[Hashable, list[Any]]:
        """How tensors and ints lie in memory, and each one's Allocation if it has one."""

    def allocator(
        self, context: Context, metas: Sequence[TensorMeta], orders: Sequence[Sequence[int] | None]
    ) -> NewTensors:
        """For contiguous results, each of which has a tensor's dims in some order."""

    def extent(self, tensor: Any) -> tuple[object, int, int]:
        """A tensor's Allocation, and the first byte and the end of its part of the storage."""

    def allocate(self, context: Context, meta: TensorMeta) -> Allocation:
        """Memory for `adopt`."""

    def donate(self, tensor: Any, source: Any) -> Any:
        """`tensor.copy_(source)`, for a source that nothing else holds."""

    def take_seed(self, draws: int) -> Array:
        """The seed for the generator's next so many draws."""

    def adopt(self, tensor: vTensor) -> Any:
        """A tensor on the device that takes over a contiguous vTensor's memory."""


def is_on_device(value: Any) -> bool:
    return is_torch_tensor(value) and not value.is_cpu and value.device.type == "wgvk"


def device_tensors() -> DeviceTensors:
    tensors: DeviceTensors = sys.modules["torch"].wgvk.tensors
    return tensors
