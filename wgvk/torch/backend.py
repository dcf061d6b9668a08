"""`torch.wgvk`, the counterpart of `torch.cuda`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from wgvk.errors import Error
from wgvk.gpu.allocator import Allocator
from wgvk.gpu.context import Context
from wgvk.gpu.heaps import memory_info
from wgvk.torch import cpu_fallback, runtime
from wgvk.torch.convert import DeviceTensors
from wgvk.torch.events import Event as Event
from wgvk.torch.generator import generator
from wgvk.torch.tensors import NAME

tensors = DeviceTensors()


def is_available() -> bool:
    """Whether there is a Vulkan adapter."""
    try:
        return bool(runtime.get_runtime())
    except Error:
        return False


def device_count() -> int:
    """1 if there is an adapter. `WGVK_ADAPTER` or `set_context` says which one it is."""
    return int(is_available())


def current_device() -> int:
    """Always 0."""
    return 0


def get_device_name(device: Any = None) -> str:
    """The adapter's name."""
    return runtime.get_runtime().context.name


def set_context(context: Context) -> None:
    """Puts new tensors in this context. Older ones can then only be copied to the CPU."""
    runtime.set_context(context)


def set_strict(strict: bool) -> None:
    """Makes an operator with no GPU form an error, as `WGVK_STRICT=1` does."""
    cpu_fallback.strict = strict


def synchronize(device: Any = None) -> None:
    """Finishes all queued operators, and raises the error of any that met a bad index."""
    runtime.get_runtime().context.synchronize()


def memory_allocated(device: Any = None) -> int:
    """The bytes that tensors hold, the packed copies of weights included."""
    return _allocator().allocated


def memory_reserved(device: Any = None) -> int:
    """The bytes that tensors hold, that are kept for the next ones, and that kernels work in."""
    return _allocator().reserved


def max_memory_allocated(device: Any = None) -> int:
    """The peak of `memory_allocated`."""
    return _allocator().most_allocated


def max_memory_reserved(device: Any = None) -> int:
    """The peak of `memory_reserved`."""
    return _allocator().most_reserved


def reset_peak_memory_stats(device: Any = None) -> None:
    """Starts both peaks anew."""
    _allocator().reset_peaks()


def reset_accumulated_memory_stats(device: Any = None) -> None:
    """Does nothing, as no figure accumulates."""


def memory_stats(device: Any = None) -> dict[str, int]:
    """Those four figures, under the names that CUDA gives them."""
    return {
        "allocated_bytes.all.current": memory_allocated(),
        "allocated_bytes.all.peak": max_memory_allocated(),
        "reserved_bytes.all.current": memory_reserved(),
        "reserved_bytes.all.peak": max_memory_reserved(),
    }


def get_memory_info(device: Any = None) -> tuple[int, int]:
    """The GPU's free and total bytes."""
    return memory_info(get_device_name(), memory_reserved())


def empty_cache() -> None:
    """Frees the memory that is kept for the next tensors."""
    _allocator().trim()
    synchronize()


def _allocator() -> Allocator:
    return runtime.get_runtime().context.allocator


def manual_seed(seed: int) -> None:
    """Seeds the device's random numbers, as `torch.manual_seed` does too."""
    generator.seed(seed)


def initial_seed() -> int:
    """The last seed."""
    return generator.initial_seed()


def get_rng_state(device: Any = None) -> torch.Tensor:
    """The state of the device's generator."""
    return generator.get_state()


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    """The inverse of `get_rng_state`."""
    generator.set_state(state)


# PyTorch expects the rest of any device.

Stream = torch.Stream
_initialized = True  # else a checkpoint would not restore the generator
manual_seed_all, mem_get_info = manual_seed, get_memory_info


def device(index: Any) -> AbstractContextManager[None]:
    return nullcontext()


def current_stream(device: Any = None) -> torch.Stream:
    return torch.accelerator.current_stream()


def stream(stream: Any) -> AbstractContextManager[None]:
    return nullcontext()


def set_device(device: Any) -> None:
    torch.empty(0, device=torch.device(NAME, device) if isinstance(device, int) else device)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
