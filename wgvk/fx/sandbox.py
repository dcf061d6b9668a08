"""Runs a module in PyTorch without leaving a mark on it, and notes what it computes."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from wgvk.fx.snapshots import Snapshot

# If two compositions of these agree on random data, they agree on all data. Any other operator
# may differ only where the data have not been, as a clamp does.
_SMOOTH = {"add", "sub", "mul", "div", "neg", "sum", "mean", "mm", "mv", "bmm", "addmm", "cat"}
_SMOOTH |= {"clone", "copy", "_to_copy", "_unsafe_view", "repeat", "constant_pad_nd", "stack"}
_SMOOTH |= {"where", "masked_fill", "tril", "triu", "index", "index_select", "index_put", "gather"}
_SMOOTH |= {"_softmax", "_safe_softmax", "_scaled_dot_product_flash_attention_for_cpu", "fill"}
_SMOOTH |= {"convolution", "zeros_like", "ones_like", "full_like", "_local_scalar_dense"}


class Sandbox(TorchDispatchMode):
    """Value numbering of eager operators: equal numbers mean the same computation on any data.

    Attributes:
        kinks: The operators that have been applied to input data and are not smooth.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kinks: set[Hashable] = set()
        self._numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # of storages' contents
        self._from_inputs: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._originals: dict[Any, Any] = {}

    def number(self, value: Any) -> Hashable:
        """What stands for a tensor's contents, or for any other value."""
        if not _has_storage(value):
            return repr(value)
        storage = value.untyped_storage()
        where = tuple(value.shape), value.stride(), value.storage_offset(), value.dtype
        return self._numbers.get(storage, id(storage)), *where

    def inputs(self, examples: Any, name: str) -> Any:
        """Copies of tensors that stand for any data, with their strides."""
        positions = itertools.count()

        def copy(x: torch.Tensor) -> torch.Tensor:
            own = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)
            self._numbers[own.untyped_storage()] = hash((name, next(positions)))
            self._from_inputs[own.untyped_storage()] = None
            return own

        return pytree.tree_map_only(torch.Tensor, copy, examples)

    def undo_writes(self) -> None:
        """Puts back the contents of the tensors that were there before."""
        for storage, contents in self._originals.items():
            storage.copy_(contents)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in op._schema.arguments if x.is_write]
        written = [x.untyped_storage() for x in pytree.tree_leaves(written) if _has_storage(x)]
        for storage in written:
            if storage not in self._numbers:
                self._originals[storage] = storage.clone()
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = list(filter(_has_storage, leaves))
        read = [x.untyped_storage() for x in tensors]
        if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor` makes it unseen
            self._numbers[read[0]] = hash(repr(args[0].tolist()))
        call = hash((op, *map(self.number, leaves)))
        result = op(*args, **kwargs)

        results = list(filter(_has_storage, pytree.tree_leaves(result)))
        made = [s for s in (x.untyped_storage() for x in results) if all(s is not r for r in read)]
        for at, storage in enumerate([*written, *made]):
            self._numbers[storage] = hash((call, at))
        if (written or made) and any(storage in self._from_inputs for storage in read):
            self._from_inputs.update(dict.fromkeys([*written, *made]))
            is_mask = all(x.dtype is torch.bool for x in results)
            is_mask &= not any(x.is_floating_point() for x in tensors)
            if not is_mask and (name := op.__name__.split(".")[0].removesuffix("_")) not in _SMOOTH:
                numbers = leaves if torch.Tag.pointwise in op.tags else ()
                self.kinks.add((name, *(x for x in numbers if isinstance(x, int | float))))
        return result


def _has_storage(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


@contextmanager
def sandboxed(module: torch.nn.Module) -> Iterator[Sandbox]:
    """Whatever the block does to a module, to its tensors or to the random state is undone."""
    sandbox = Sandbox()
    with Snapshot(module), torch.no_grad(), torch.random.fork_rng([], device_type="cpu"):
        try:
            with sandbox:
                yield sandbox
        finally:
            sandbox.undo_writes()
