"""Finds Vulkan adapters, and says what kernels may rely on."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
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

HIDDEN_DRIVERS = """If vulkaninfo lists a GPU that wgvk does not, as in WSL2, its driver claims no
conformance: set WGPU_ALLOW_UNDERLYING_NONCOMPLIANT_ADAPTER=1 to use it."""
_NO_DRIVER = f"""no Vulkan driver was found. Install the one for your GPU:
  Debian, Ubuntu   sudo apt install libvulkan1 mesa-vulkan-drivers
  Fedora           sudo dnf install vulkan-loader mesa-vulkan-drivers
  NVIDIA, Windows  the vendor's graphics driver includes Vulkan
Mesa's package covers AMD, Intel and ARM, and has lavapipe, which needs no GPU.
{HIDDEN_DRIVERS}"""

# lavapipe silently leaves a loop once an invocation has made 65,535 trips in all.
LOOP_BUDGET = 16384
_FLOPS_PER_CORE = 2 * 128 * 1.75e9
_SECONDS_AT_THE_PEAK = 0.05  # a kernel that reaches a tenth of it still ends in time


class AdapterClass(StrEnum):
    """The kind of processor, which decides storage and schedules. The fastest comes first."""

    DISCRETE = "discrete"
    INTEGRATED = "integrated"
    CPU = "cpu"

    @property
    def typical_flops(self) -> float:
        """What a CPU is taken for when it stands in for this class."""
        return {"discrete": 5e13, "integrated": 6e12, "cpu": 1e11}[self]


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
    loses_half_infinity: bool  # when it converts to half
    cores: int  # of 128 lanes, that would do as much arithmetic: a power of two
    work_per_submit: int  # the operations that are sure to end before a watchdog's half second
    tunings: Tunings = field(compare=False, repr=False)  # the schedule for each timed problem

    @classmethod
    def of(
        cls,
        device: wgpu.GPUDevice,
        adapter_class: AdapterClass,
        check_bounds: bool,
        tunings: Tunings,
        flops: float,
    ) -> "Traits":
        limits, is_cpu = device.limits, adapter_class is AdapterClass.CPU
        cores = 2 ** math.ceil(math.log2(0.9 * flops / _FLOPS_PER_CORE))
        work = min(2 ** int(math.log2(flops * _SECONDS_AT_THE_PEAK)), 1 << 39)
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
            loses_half_infinity="SwiftShader" in device.adapter.info["device"],
            cores=min(max(cores, 2), 128),  # the schedules have not been tuned beyond
            work_per_submit=1 << 62 if is_cpu else work,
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
    def busy_invocations(self) -> int:
        """Roughly how many invocations keep the adapter busy."""
        return 256 if self.is_cpu else 512 * self.cores


def class_of(adapter: wgpu.GPUAdapter) -> AdapterClass:
    """The class that the driver reports. A virtual or unknown GPU counts as integrated."""
    classes = {"DiscreteGPU": AdapterClass.DISCRETE, "CPU": AdapterClass.CPU}
    return classes.get(adapter.info["adapter_type"], AdapterClass.INTEGRATED)


@cache
def _start_vulkan() -> None:
    if sys.platform == "darwin":  # before wgpu's one instance is spoilt for other libraries
        raise StateError("wgvk does not run on macOS: wgpu has no Vulkan there, even with MoltenVK")
    watch_for_forks()
    with contextlib.suppress(RuntimeError):  # the program has used wgpu already
        set_instance_extras(backends=["Vulkan"], flags=["DiscardHalLabels", "WithEnv"])


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Listing adapters makes Mesa complain on stderr if this variable is unset."""
    is_unset = "XDG_RUNTIME_DIR" not in os.environ
    os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
    try:
        yield
    finally:
        if is_unset:
            os.environ.pop("XDG_RUNTIME_DIR", None)


def list_adapters() -> list[wgpu.GPUAdapter]:
    """The Vulkan adapters, fastest class first."""
    check_process()
    with quietly():
        _start_vulkan()
        listed = wgpu.gpu.enumerate_adapters_sync()
    found = [adapter for adapter in listed if adapter.info["backend_type"] == "Vulkan"]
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
