"""Compiled dispatches, and the memory that they need besides their inputs and results."""

from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakValueDictionary

from wgvk.codegen.builder import Builder
from wgvk.codegen.module import Dispatch
from wgvk.errors import UnsupportedError
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Symbols
from wgvk.tensor.launch import Launcher
from wgvk.torch.pool import Layout, Pool


class _Key:
    """Stands for one way to pack a weight. Comparing the shaders on each call would be slow."""


_keys: WeakValueDictionary[Hashable, _Key] = WeakValueDictionary()


class Packed(NamedTuple):
    """A copy of a weight, which `dispatches` make."""

    key: Hashable
    layout: Layout
    dispatches: list[Dispatch]


class Work:
    """Its memories are the inputs and results, then `scratch`, then `packed`.

    Args:
        first_slot: The slots below this one are the inputs' and the results'.
        weight: The slot of the input that is worth keeping packed.
    """

    def __init__(
        self, pool: Pool, first_slot: int, weight: int, build: Callable[[Builder], None]
    ) -> None:
        try:
            build(builder := Builder(pool.context.traits, Symbols(), first_slot, generic=True))
        except UnsupportedError:  # it may have more sizes than uniforms can hold
            build(builder := Builder(pool.context.traits, Symbols(), first_slot))
        recipe, self.weight = builder.recipe, weight
        self.launchers = [Launcher(pool.context, dispatch) for dispatch in recipe.dispatches]
        self.scratch = [pool.layout(meta) for meta in recipe.scratch.values()]
        self.packed = [
            Packed(_key_for(meta, steps), pool.layout(meta), steps)
            for meta, steps in recipe.packed.values()
        ]
        self.own_slots = [*recipe.scratch, *recipe.packed]


def _key_for(meta: TensorMeta, steps: list[Dispatch]) -> _Key:
    description = (meta, *((step.shader, step.sizes) for step in steps))
    return _keys.setdefault(description, _Key())
