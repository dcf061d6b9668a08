"""The places where PyTorch's Python code assumes that a device has an allocator."""

from collections.abc import Callable
from typing import Any

import torch

from wgvk.torch.tensors import NAME, on_device


def register(library: torch.library.Library) -> None:
    _patch_printing()
    _patch_storages()
    torch.serialization.register_package(5, lambda storage: None, _restore)
    # `Module.to` then changes each parameter's data, as for CUDA, and tied weights stay tied.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _are_both_plain, key)


def _are_both_plain(a: torch.Tensor, b: torch.Tensor) -> bool:
    plain = (torch.Tensor, torch.nn.Parameter)
    return all(
        type(x) in plain and x.layout is torch.strided and x.device.type in ("cpu", "cuda", NAME)
        for x in (a, b)
    )


def _patch_printing() -> None:
    """Formatting takes dozens of small operators, which are better run on a copy."""
    printing: Any = torch._tensor_str
    original = printing._tensor_str
    printing._tensor_str = lambda x, indent: original(x.cpu() if on_device(x) else x, indent)


def _patch_storages() -> None:
    """`deepcopy` and `pickle` call these, which would allocate, or go by a storage's address."""

    def read_file(storage: Any, *args: Any) -> Any:
        return storage.copy_(torch.UntypedStorage(storage.nbytes())._set_from_file(*args))

    def patch(name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(torch.UntypedStorage, name)

        def method(storage: Any, *args: Any) -> Any:
            return (replacement if storage.device.type == NAME else original)(storage, *args)

        setattr(torch.UntypedStorage, name, method)

    patch("clone", _on_device)
    patch("_write_file", lambda storage, *args: storage.cpu()._write_file(*args))
    patch("_set_from_file", read_file)


def _restore(storage: Any, location: str) -> Any:
    return _on_device(storage) if location.partition(":")[0] == NAME else None


def _on_device(storage: Any) -> Any:
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return raw.to(NAME, copy=True).untyped_storage()
