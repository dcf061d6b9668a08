"""How much memory an adapter has. wgpu does not tell, so this asks the Vulkan loader."""

import ctypes
import sys
from ctypes import Structure, byref, c_char, c_char_p, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from wgvk.errors import StateError
from wgvk.gpu.forks import check_process

_VULKAN_1_1 = 1 << 22 | 1 << 12
_DEVICE_LOCAL = 1
_CHAINED: Any = [("type", c_uint32), ("next", c_void_p)]


class _ApplicationInfo(Structure):
    _fields_ = (
        *_CHAINED,
        *(("name", c_char_p), ("version", c_uint32)),
        *(("engine", c_char_p), ("engine_version", c_uint32)),
        ("api_version", c_uint32),
    )


class _InstanceCreateInfo(Structure):
    _fields_ = (*_CHAINED, ("flags", c_uint32), ("application", c_void_p), ("lists", c_void_p * 4))


class _Properties(Structure):
    _fields_ = (("numbers", c_uint32 * 5), ("name", c_char * 256), ("limits", c_uint64 * 128))


class _Heap(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class _Memory(Structure):
    _fields_ = (*_CHAINED, ("types", c_uint32 * 65), ("count", c_uint32), ("heaps", _Heap * 16))


class _Budget(Structure):
    _fields_ = (*_CHAINED, ("allowed", c_uint64 * 16), ("used", c_uint64 * 16))


def memory_info(adapter_name: str, reserved: int) -> tuple[int, int]:
    """The free and the total bytes of the largest heap on the device.

    A driver that has no budgets knows only the total; then all but `reserved` counts as free.
    """
    check_process()
    library, devices = _physical_devices()
    if adapter_name not in devices:
        raise StateError(f"Vulkan lists no {adapter_name}")
    budget = _Budget(1000237000)
    memory = _Memory(1000059006, ctypes.addressof(budget))
    library.vkGetPhysicalDeviceMemoryProperties2(devices[adapter_name], byref(memory))
    heaps = enumerate(memory.heaps[: memory.count])
    total, at = max((heap.size, at) for at, heap in heaps if heap.flags & _DEVICE_LOCAL)
    free = budget.allowed[at] - budget.used[at] if budget.allowed[at] else total - reserved
    return max(free, 0), total


@cache
def _physical_devices() -> tuple[Any, dict[str, c_void_p]]:
    """The instance is kept: destroying it would unload drivers under wgpu's feet."""
    library = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    application, instance = _ApplicationInfo(0, api_version=_VULKAN_1_1), c_void_p()
    creation = _InstanceCreateInfo(1, application=ctypes.addressof(application))
    if code := library.vkCreateInstance(byref(creation), None, byref(instance)):
        raise StateError(f"Vulkan 1.1 could not be started: error {code}")
    count, handles, devices = c_uint32(64), (c_void_p * 64)(), {}
    library.vkEnumeratePhysicalDevices(instance, byref(count), handles)
    for handle in map(c_void_p, handles[: count.value]):
        library.vkGetPhysicalDeviceProperties(handle, byref(properties := _Properties()))
        devices[properties.name.decode()] = handle
    return library, devices
