"""Keeps autograd from passing through a Model, which has no gradient, as if it were a constant."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.runtime.host import is_torch_tensor

_NO_GRADIENT = "a compiled model has no gradient; call the module, or detach()"


def needing_gradients(tensors: Iterable[Any]) -> list[Any]:
    """Those for which PyTorch would record an operator. One with a tangent is refused at once."""
    found = []
    for tensor in filter(is_torch_tensor, tensors):
        torch = sys.modules["torch"]
        if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise UnsupportedError(_NO_GRADIENT)
        if tensor.requires_grad and torch.is_grad_enabled():
            found.append(tensor)
    return found


def refuse_writes(recorded: list[Any]) -> None:
    """For a call that writes the caller's tensors, given those of its tensors that are recorded."""
    if recorded:
        raise ArgumentError(
            "a call that writes to out or to an input has no gradient, and one of its tensors "
            "requires one; use torch.no_grad(), or detach()"
        )


def without_gradient(result: Any, recorded: list[Any]) -> Any:
    """`result`, through which a backward pass to the `recorded` inputs raises."""
    is_float = recorded and is_torch_tensor(result) and result.is_floating_point()
    return _dead_end().apply(result, *recorded) if is_float else result


@cache
def _dead_end() -> Any:
    def backward(*_: Any) -> None:
        raise UnsupportedError(_NO_GRADIENT)

    steps = {"forward": lambda _, result, *inputs: result.detach(), "backward": backward}
    base = sys.modules["torch"].autograd.Function
    return type("CompiledModel", (base,), {name: staticmethod(x) for name, x in steps.items()})
