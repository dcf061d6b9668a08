"""Checks, before a call runs, the tensors of the caller's that it is going to write."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wgvk.compiler.program import Value
from wgvk.compiler.signature import Input
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.tensor import foreign
from wgvk.tensor.host import HostTensor, as_host, is_torch_tensor
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import Record, leaves


def check_changeable(at: int, named: Sequence[tuple[str, Any]], inputs: Sequence[Input]) -> None:
    """For an input that the model changes in place. No other input would see the change."""
    name, argument = named[at]
    role, own = f"{name}, which the model changes in place,", inputs[at]
    if isinstance(own, HostTensor):
        array = as_host(argument, role, writable=True).array
        shared = (isinstance(x, HostTensor) and np.may_share_memory(array, x.array) for x in inputs)
    else:
        owner, start, end = _extent(argument)
        others = (
            _extent(x) for (_, x), y in zip(named, inputs, strict=True) if isinstance(y, vTensor)
        )
        shared = (x is owner and max(start, a) < min(end, b) for x, a, b in others)
    if sum(shared) > 1:
        raise ArgumentError(f"{role} shares its memory with another input")


def destinations(out: Any, structure: Any, results: Sequence[vTensor]) -> list[tuple[Any, Input]]:
    """The tensor of `out` for each result, once it is known to suit it."""
    given, count = list(_in_order_of(structure, out)), len(list(leaves(structure, Value)))
    if len(given) != count:
        raise ArgumentTypeError(f"out must hold {count} tensor(s), not {len(given)}")
    found = []
    for at, (item, result) in enumerate(zip(given, results, strict=False)):
        role = "out" if item is out else f"tensor {at} of out"
        dest = item if isinstance(item, vTensor) else as_host(item, role, writable=True)
        sizes = dest.sizes if isinstance(dest, vTensor) else dest.array.shape
        if (sizes, dest.dtype) != (result.sizes, result.dtype):
            raise ArgumentError(
                f"{role} must be {result.dtype}{list(result.sizes)}, not {dest.dtype}{list(sizes)}"
            )
        if isinstance(dest, vTensor) and dest.context is not result.context:
            raise ArgumentError(f"{role} and the model belong to different contexts")
        found.append((item, dest))
    return found


def _in_order_of(structure: Any, out: Any) -> Iterator[Any]:
    """The tensors in `out`: by key where it has keys, and else as they come."""
    if isinstance(out, Mapping):
        if isinstance(structure, Record):
            structure = dict(zip(structure._fields, structure, strict=True))
        fields = structure if isinstance(structure, dict) else {}
        wanted = [key for key, child in fields.items() if any(leaves(child, Value))]
        if not wanted or not set(wanted) <= out.keys() <= fields.keys():
            raise ArgumentTypeError(f"out has the keys {list(out)}, and the result {wanted}")
        for key in wanted:
            yield from _in_order_of(fields[key], out[key])
    elif isinstance(out, tuple | list):
        children = list(structure.values()) if isinstance(structure, dict) else structure
        is_alike = isinstance(children, tuple | list) and len(children) == len(out)
        for at, item in enumerate(out):
            yield from _in_order_of(children[at] if is_alike else None, item)
    elif isinstance(out, np.ndarray | vTensor) or is_torch_tensor(out):
        yield out


def _extent(tensor: Any) -> tuple[object, int, int]:
    """The memory of a tensor on the GPU, and the first byte and the end of its part of that."""
    if isinstance(tensor, vTensor):
        meta = tensor.meta
        if not meta.is_buffer:
            return tensor.allocation, 0, tensor.allocation.nbytes
        start = int(meta.offset or 0)
        return tensor.allocation, start * meta.dtype.itemsize, int(meta.span) * meta.dtype.itemsize
    assert foreign.bridge
    return foreign.bridge.extent(tensor)
