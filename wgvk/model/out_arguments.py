"""Checks, before a call runs, the tensors of the caller's that it is going to write."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wgvk.compiler.program import Value
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.gpu.context import Context
from wgvk.layout.symbolic import Symbols
from wgvk.model.signature import Input
from wgvk.runtime.host import HostTensor, as_host, is_torch_tensor
from wgvk.tensor.torch_device import device_tensors, is_on_device
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import Record, leaves

_OVERLAP_EFFORT: Any = 10_000  # enough to tell the columns of one array apart

Given = tuple[Any, Input]  # a tensor as the caller gave it, and as wgvk reads or writes it


def check_changeable(
    at: int, named: Sequence[tuple[str, Any]], inputs: Sequence[Input], out: Sequence[Given]
) -> None:
    """For an input that the model changes in place, whose memory must therefore be its own."""
    name, argument = named[at]
    role, own = f"{name}, which the model changes in place,", inputs[at]
    others = [(x, y) for k, ((_, x), y) in enumerate(zip(named, inputs, strict=True)) if k != at]
    if isinstance(own, HostTensor):
        own = as_host(argument, role, writable=True)
    for tensors, what in ((others, "another input"), (out, "out")):
        if any(_overlap((argument, own), other) for other in tensors):
            raise ArgumentError(f"{role} shares its memory with {what}")


def destinations(out: Any, structure: Any, symbols: Symbols, context: Context) -> list[Given]:
    """The tensor of `out` for each result, once it is known to suit it."""
    results = [value.meta.evaluated(symbols) for value in leaves(structure, Value)]
    given, count = list(_in_order_of(structure, out)), len(results)
    if len(given) != count:
        raise ArgumentTypeError(f"out must hold {count} tensor(s), not {len(given)}")
    found: list[Given] = []
    for at, (item, result) in enumerate(zip(given, results, strict=False)):
        role = "out" if item is out else f"tensor {at} of out"
        dest: Input
        if is_on_device(item):
            dest = device_tensors().read(item)
        else:
            dest = item if isinstance(item, vTensor) else as_host(item, role, writable=True)
        sizes = dest.sizes if isinstance(dest, vTensor) else dest.array.shape
        if (sizes, dest.dtype) != (result.sizes, result.dtype):
            raise ArgumentError(
                f"{role} must be {result.dtype}{list(result.sizes)}, not {dest.dtype}{list(sizes)}"
            )
        if isinstance(dest, vTensor) and dest.context is not context:
            raise ArgumentError(f"{role} and the model belong to different contexts")
        if any(_overlap((item, dest), earlier) for earlier in found):
            raise ArgumentError(f"{role} shares its memory with an earlier one")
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
            found = list(_in_order_of(fields[key], out[key]))
            if len(found) != (count := len(list(leaves(fields[key], Value)))):
                raise ArgumentTypeError(
                    f"out[{key!r}] must hold {count} tensor(s), not {len(found)}"
                )
            yield from found
    elif isinstance(out, tuple | list):
        children = list(structure.values()) if isinstance(structure, dict) else structure
        is_alike = isinstance(children, tuple | list) and len(children) == len(out)
        for at, item in enumerate(out):
            yield from _in_order_of(children[at] if is_alike else None, item)
    elif isinstance(out, np.ndarray | vTensor) or is_torch_tensor(out):
        yield out


def _overlap(one: Given, other: Given) -> bool:
    (_, a), (_, b) = one, other
    if isinstance(a, HostTensor) and isinstance(b, HostTensor):
        return bool(np.may_share_memory(a.array, b.array, max_work=_OVERLAP_EFFORT))
    if not (isinstance(a, vTensor) and isinstance(b, vTensor)):
        return False
    (owner, start, end), (other_owner, other_start, other_end) = _extent(one[0]), _extent(other[0])
    return owner is other_owner and max(start, other_start) < min(end, other_end)


def _extent(tensor: Any) -> tuple[object, int, int]:
    """The memory of a tensor on the GPU, and the first byte and the end of its part of that."""
    if isinstance(tensor, vTensor):
        meta = tensor.meta
        if not meta.is_buffer:
            return tensor.allocation, 0, tensor.allocation.nbytes
        start = int(meta.offset or 0)
        return tensor.allocation, start * meta.dtype.itemsize, int(meta.span) * meta.dtype.itemsize
    return device_tensors().extent(tensor)
