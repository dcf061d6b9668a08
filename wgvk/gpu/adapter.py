"""Finds Vulkan adapters, and says what kernels may rely on."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from wgvk.errors import ArgumentError, StateError
from wgvk.gpu.forks import check_process, watch_for_forks
from wgvk.gpu.tunings import Tunings
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import StorageType

_NO_DRIVER = """no Vulkan driver was found. Install the one for your GPU:
  Debian, Ubuntu   sudo apt install libvulkan1 mesa-vulkan-drivers
  Fedora           sudo dnf install vulkan-loader mesa-vulkan-drivers
  NVIDIA, Windows  the vendor's graphics driver includes Vulkan
Mesa's package covers AMD, Intel and ARM, and has lavapipe, which needs no GPU."""

# lavapipe silently leaves a loop once an invocation has made 65,535 trips in all.
LOOP_BUDGET = 16384


class AdapterClass(StrEnum):
    """The kind of processor, which decides storage and schedules. The fastest comes first."""

    DISCRETE = "discrete"
    INTEGRATED = "integrated"
    CPU = "cpu"


@dataclass(frozen=True)
class Traits:
    """The class, features and limits of a device: all that a kernel's text may depend on."""

    adapter_class: AdapterClass
    features: frozenset[str]
    buffer_bytes: int
    binding_bytes: int
    buffer_bindings: int
    texture_bindings: int
    texture_2d_extent: int
    texture_3d_extent: int
    workgroup_size: int
    workgroup_bytes: int
    workgroups_per_axis: int
    check_bounds: bool
    tunings: Tunings = field(compare=False, repr=False)  # the schedule for each timed problem

    @classmethod
    def of(
        cls,
        device: wgpu.GPUDevice,
        adapter_class: AdapterClass,
        check_bounds: bool,
        tunings: Tunings,
    ) -> "Traits":
        limits = device.limits
        return cls(
            adapter_class,
            frozenset(device.features),
            buffer_bytes=limits["max-buffer-size"],
            binding_bytes=limits["max-storage-buffer-binding-size"] // 256 * 256,
            buffer_bindings=min(limits["max-storage-buffers-per-shader-stage"], 32),
            texture_bindings=min(limits["max-storage-textures-per-shader-stage"], 32),
            texture_2d_extent=limits["max-texture-dimension-2d"],
            texture_3d_extent=limits["max-texture-dimension-3d"],
            workgroup_size=min(
                limits["max-compute-invocations-per-workgroup"],
                limits["max-compute-workgroup-size-x"],
            ),
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            workgroups_per_axis=min(limits["max-compute-workgroups-per-dimension"], 65535),
            check_bounds=check_bounds,
            tunings=tunings,
        )

    def computes(self, dtype: ScalarType) -> bool:
        """Whether kernels can do arithmetic on `dtype`."""
        feature = {"i64": "shader-int64", "f64": "shader-f64"}.get(dtype.wgsl)
        return feature is None or feature in self.features

    @property
    def is_cpu(self) -> bool:
        return self.adapter_class is AdapterClass.CPU

    def texture_extent(self, storage: StorageType) -> int:
        """The largest extent of a texture."""
        is_flat = storage is StorageType.TEXTURE_2D
        return self.texture_2d_extent if is_flat else self.texture_3d_extent

    @property
    def work_per_submit(self) -> int:
        """About a second's operations for the slowest of this class. Watchdogs allow two."""
        return {"discrete": 1 << 39, "integrated": 1 << 35, "cpu": 1 << 62}[self.adapter_class]

    @property
    def cores(self) -> int:
        """Roughly how many cores of 128 lanes a GPU of this class has."""
        return self.busy_invocations // 512

    @property
    def busy_invocations(self) -> int:
        """Roughly how many invocations keep an adapter of this class busy."""
        return {"discrete": 1 << 16, "integrated": 1 << 13, "cpu": 1 << 8}[self.adapter_class]


def class_of(adapter: wgpu.GPUAdapter) -> AdapterClass:
    """The class that the driver reports. A virtual or unknown GPU counts as integrated."""
    classes = {"DiscreteGPU": AdapterClass.DISCRETE, "CPU": AdapterClass.CPU}
    return classes.get(adapter.info["adapter_type"], AdapterClass.INTEGRATED)


@cache
def _start_vulkan() -> None:
    watch_for_forks()
    # Mesa complains on stderr when this is unset.
    os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
    with contextlib.suppress(RuntimeError):  # the program has used wgpu already
        set_instance_extras(backends=["Vulkan"], flags=["DiscardHalLabels", "WithEnv"])


def list_adapters() -> list[wgpu.GPUAdapter]:
    """The Vulkan adapters, fastest class first."""
    check_process()
    _start_vulkan()
    found = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] == "Vulkan"]
    if not found:
        raise StateError(_NO_DRIVER)
    return sorted(found, key=lambda adapter: list(AdapterClass).index(class_of(adapter)))


def find_adapter(choice: int | str | None) -> wgpu.GPUAdapter:
    """The adapter with this number, class or part of a name; by default, `WGVK_ADAPTER`'s."""
    wanted = str(os.environ.get("WGVK_ADAPTER", "") if choice is None else choice).lower()
    adapters = list_adapters()
    for number, adapter in enumerate(adapters):
        named = wanted == class_of(adapter) or wanted in adapter.info["device"].lower()
        if wanted == str(number) if wanted.isdigit() else named:
            return adapter
    names = ", ".join(f"{a.info['device']} ({n}, {class_of(a)})" for n, a in enumerate(adapters))
    raise ArgumentError(f"no adapter matches {wanted!r}; the adapters are {names}")
