"""Lets a Model take and return tensors of the PyTorch device, without importing torch."""

from typing import Any, Protocol

from wgvk.tensor.vtensor import vTensor


class Bridge(Protocol):
    """What `import wgvk.torch` provides."""

    def owns(self, value: object) -> bool:
        """Whether it is a tensor on the device."""

    def read(self, tensor: Any) -> vTensor:
        """A tensor's elements, which stay as they are for as long as the result is kept."""

    def extent(self, tensor: Any) -> tuple[object, int, int]:
        """A tensor's Allocation, and the first byte and the end of its part of the storage."""

    def copy_of(self, tensor: vTensor) -> Any:
        """A new tensor on the device."""


bridge: Bridge | None = None
