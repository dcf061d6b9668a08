"""A ComputeGraph's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wgvk.errors import ArgumentError
from wgvk.layout.meta import GPUMemoryLayout, StorageType


@dataclass
class GraphConfig:
    """Defaults for the arguments that a graph's caller leaves out, and whether to profile."""

    enable_storage_type_override: bool = True
    storage_type_override: StorageType = StorageType.TEXTURE_3D
    enable_memory_layout_override: bool = True
    memory_layout_override: GPUMemoryLayout = GPUMemoryLayout.TENSOR_WIDTH_PACKED
    enable_local_wg_size_override: bool = False
    local_wg_size_override: tuple[int, ...] = (0, 0, 0)
    enable_querypool: bool = False
    half_weights: bool = False  # stores the float32 TensorRefs of products as halves
    descriptor_pool_safety_factor: float = 1.25  # no effect: wgpu grows its own pools

    def set_storage_type_override(self, storage_type: StorageType) -> None:
        """Sets the storage of tensors that name none."""
        self.enable_storage_type_override, self.storage_type_override = True, storage_type

    def set_memory_layout_override(self, memory_layout: GPUMemoryLayout) -> None:
        """Sets the layout of tensors that name none."""
        self.enable_memory_layout_override, self.memory_layout_override = True, memory_layout

    def set_local_wg_size_override(self, local_wg_size: Sequence[int]) -> None:
        """Sets the workgroup size of the kernels that can take any: staging and elementwise."""
        if np.shape(local_wg_size) != (3,) or min(local_wg_size) < 1:
            raise ArgumentError(f"a workgroup size is three positive ints, not {local_wg_size}")
        self.enable_local_wg_size_override = True
        self.local_wg_size_override = tuple(local_wg_size)
