"""Gives tensors the storage and layout that an exporter chose for them, where wgvk can."""

from collections import Counter

from wgvk.codegen.placement import texture_for
from wgvk.compiler.program import Placement, Value
from wgvk.gpu.adapter import Traits
from wgvk.layout.meta import GPUMemoryLayout, StorageType, TensorMeta


class Placer:
    """Counts the tensors that become plain buffers, and why."""

    def __init__(self, traits: Traits) -> None:
        self._traits, self._replaced = traits, Counter[str]()

    def __call__(self, value: Value, placement: Placement | None) -> TensorMeta:
        if placement is None:
            return value.meta
        storage, layout = placement
        if layout >= len(GPUMemoryLayout):
            self._replaced[f"{value} has the int8 block layout {layout}"] += 1
            return value.meta
        if storage != StorageType.BUFFER:
            kind = StorageType(storage)
            if meta := texture_for(value.sizes, value.dtype, layout, self._traits, kind):
                return meta
            self._replaced[f"{value} does not fit a {kind.name} on this adapter"] += 1
        return TensorMeta(value.sizes, value.dtype, packed_dim=layout)

    def notices(self) -> list[str]:
        """The warning of the replacements, if there were any."""
        lines = [f"  {x} ({n} tensors)" if n > 1 else f"  {x}" for x, n in self._replaced.items()]
        return ["\n".join(["these tensors are buffers in wgvk:", *lines])] if lines else []
