"""Runs a module in PyTorch without leaving a mark on it, and notes what it computes."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from wgvk.fx.formulas import Formulas, has_storage
from wgvk.fx.snapshots import Snapshot


class Sandbox(TorchDispatchMode):
    """Value numbering of eager operators: equal numbers mean the same computation on any data."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.formulas = Formulas()
        self._numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # of storages' contents
        self._originals: dict[Any, Any] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo then makes a branch's closure its operands, as it does for export."""
        return True

    def number(self, value: Any) -> Hashable:
        """What stands for a tensor's contents, or for any other value."""
        if not has_storage(value):
            return repr(value)
        storage = value.untyped_storage()
        where = tuple(value.shape), value.stride(), value.storage_offset(), value.dtype
        return self._numbers.get(storage, id(storage)), *where

    def inputs(self, examples: Any, name: str) -> Any:
        """Copies of tensors that stand for any data, with their strides."""
        positions = itertools.count()

        def copy(x: torch.Tensor) -> torch.Tensor:
            own = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)
            self._numbers[own.untyped_storage()] = number = hash((name, next(positions)))
            self.formulas.declare(own, number)
            return own

        return pytree.tree_map_only(torch.Tensor, copy, examples)

    def undo_writes(self) -> None:
        """Puts back the contents of the tensors that were there before."""
        for storage, contents in self._originals.items():
            storage.copy_(contents)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema := getattr(op, "_schema", None):
            given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
            written = [given.get(x.name) for x in schema.arguments if x.is_write]
        else:  # a branch or a loop, whose bodies are known by their text
            given, written = {"arguments": pytree.tree_map(_text_of_body, args)}, []
        written = list(filter(has_storage, pytree.tree_leaves(written)))
        for storage in (x.untyped_storage() for x in written):
            if storage not in self._numbers:
                self._originals[storage] = storage.clone()
        leaves = pytree.tree_leaves(given)
        read = {id(x.untyped_storage()) for x in leaves if has_storage(x)}
        if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor` makes it unseen
            self._numbers[args[0].untyped_storage()] = hash(repr(args[0].tolist()))
        call = hash((op, *map(self.number, leaves)))
        result = op(*args, **kwargs)
        results = filter(has_storage, pytree.tree_leaves(result))
        changed = [*written, *(x for x in results if id(x.untyped_storage()) not in read)]
        for at, tensor in enumerate(changed):
            self._numbers[tensor.untyped_storage()] = hash((call, at))
        self.formulas.note(op, given, changed)
        return result


def _text_of_body(argument: Any) -> Any:
    return getattr(argument, "code", "a function") if callable(argument) else argument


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
