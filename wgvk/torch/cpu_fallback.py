"""Runs an operator that has no GPU form on the CPU."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from wgvk.errors import UnsupportedError
from wgvk.tensor.torch_device import is_on_device
from wgvk.torch.tensors import NAME

strict = os.environ.get("WGVK_STRICT", "") not in ("", "0")
_announced: set[str] = set()


def run_on_cpu(op: Any, args: Any, kwargs: dict[str, Any], reason: Exception | None = None) -> Any:
    """Warns once for each operator, or raises in strict mode. PyTorch's own errors come first."""
    return call_on_cpu(op, args, kwargs, lambda: _announce(op, reason))


def call_on_cpu(
    op: Any, args: Any, kwargs: dict[str, Any], announce: Callable[[], None] = lambda: None
) -> Any:
    """Copies the tensors there, and the results back. `announce` may still refuse."""
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def to_cpu(arg: Any) -> Any:
        if isinstance(arg, torch.device) and arg.type == NAME:
            return torch.device("cpu")
        if is_on_device(arg) and id(arg) not in copies:
            copies[id(arg)] = arg, arg.cpu()
        return copies[id(arg)][1] if is_on_device(arg) else arg

    host_args, host_kwargs = pytree.tree_map(to_cpu, (args, kwargs))
    results = op(*host_args, **host_kwargs)
    announce()
    given = {**dict(zip((x.name for x in op._schema.arguments), args, strict=False)), **kwargs}
    for parameter in op._schema.arguments:
        # Batch norm changes its running statistics, although its schema does not say so.
        if parameter.is_write or parameter.name.startswith("running_"):
            for tensor in filter(is_on_device, pytree.tree_leaves(given.get(parameter.name))):
                tensor.resize_(copies[id(tensor)][1].shape).copy_(copies[id(tensor)][1])
    originals = {id(copy): tensor for tensor, copy in copies.values() if op._schema.is_mutable}
    return pytree.tree_map_only(
        torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(NAME), results
    )


def _announce(op: Any, reason: Exception | None) -> None:
    problem = f"{op} has no GPU form in wgvk" + (f" here ({reason})" if reason else "")
    if strict:
        raise UnsupportedError(f"{problem}, and strict mode keeps it off the CPU")
    if str(op) not in _announced:
        _announced.add(str(op))
        warnings.warn(f"{problem}, so it runs on the CPU", stacklevel=6)
