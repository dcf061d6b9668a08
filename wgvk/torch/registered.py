"""Calls any of the registry's operators on the device's tensors, past PyTorch's dispatcher."""

from functools import cache
from types import SimpleNamespace
from typing import Any

from wgvk.errors import DeviceError
from wgvk.ops.registry import get_operator
from wgvk.torch.plans import Kernel
from wgvk.torch.runtime import Declined, OnHost, get_runtime


class Unlisted:
    """What a plan asks of PyTorch's operators. Its results are contiguous."""

    tags = ()

    def __init__(self, name: str) -> None:
        self._schema = SimpleNamespace(name=f"wgvk::{name}", arguments=())

    def __call__(self, *_: Any) -> Any:
        raise NotImplementedError


def call_registered(name: str, *args: Any) -> Any:
    """It gives new tensors, for a view too."""
    return call_kernel(_kernel_of(name), *args)


def call_kernel(kernel: Kernel, *args: Any) -> Any:
    try:
        return get_runtime().run(kernel, args, {})
    except OnHost:
        raise DeviceError(
            "Expected all tensors to be on the same device, but found one on the host"
        ) from None
    except Declined as declined:
        raise type(declined.args[0])(*declined.args[0].args) from None


@cache
def _kernel_of(name: str) -> Kernel:
    return Kernel(Unlisted(name.split(".")[1]), get_operator(name))
