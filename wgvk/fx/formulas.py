"""What a run has computed from its inputs, apart from how its tensors were arranged or masked.

Values show that two runs rearrange and mask alike. They cannot show that neither has a clamp, an
epsilon or a window that the data have not reached; equal formulas do.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils import _pytree as pytree

_COPIES = {"clone", "_unsafe_view", "repeat", "index_select", "gather", "cat", "stack"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "masked_fill": False}
_MASKS = {"attn_mask", "attn_bias", "is_causal"}
_TO_THE_END = 1 << 62


class Formulas:
    """A hash for each storage that depends on the inputs."""

    def __init__(self) -> None:
        self._formulas: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._windows: set[Hashable] = set()

    def declare(self, tensor: torch.Tensor, formula: int) -> None:
        """Makes a tensor an input."""
        self._formulas[tensor.untyped_storage()] = formula

    def of(self, values: Iterable[Any]) -> Hashable:
        """Equal for results that have been computed alike."""
        return tuple(map(self._formula, values)), frozenset(self._windows)

    def note(self, op: Any, arguments: Mapping[str, Any], changed: list[torch.Tensor]) -> None:
        """Takes a call that has been made, and the tensors that it has made or written."""
        name = op.__name__.split(".")[0].removesuffix("_")
        leaves = pytree.tree_leaves([x for key, x in arguments.items() if key not in _MASKS])
        sources = [x for x in leaves if self._formula(x) is not None]
        has_floats = any(map(is_inexact, sources))
        if name == "slice" and has_floats:
            start, end = arguments.get("start") or 0, arguments.get("end") or _TO_THE_END
            if (window := (start, min(end, _TO_THE_END))) != (0, _TO_THE_END):
                self._windows.add(window)
        for tensor in changed if sources else ():
            formulas = set(map(self._formula, sources))
            is_copy = name in _COPIES or self._is_neutral(name, leaves)
            if tensor.dtype is torch.bool and not has_floats:
                self._formulas.pop(tensor.untyped_storage(), None)  # a mask
            elif len(formulas) == 1 and is_copy:
                self.declare(tensor, formulas.pop() or 0)
            else:
                self.declare(tensor, hash((name, tensor.dtype, *map(self._term, leaves))))

    def _formula(self, value: Any) -> int | None:
        return self._formulas.get(value.untyped_storage()) if has_storage(value) else None

    def _is_neutral(self, name: str, leaves: list[Any]) -> bool:
        if name not in _NEUTRAL or self._formula(leaves[1]) is not None:
            return False
        return bool(torch.as_tensor(leaves[1] == _NEUTRAL[name]).all())

    def _term(self, leaf: Any) -> Hashable:
        if not has_storage(leaf):
            return repr(leaf)
        is_number = self._formula(leaf) is None and leaf.ndim == 0
        return repr(leaf.item()) if is_number else self._formula(leaf)


def is_inexact(tensor: torch.Tensor) -> bool:
    """Whether it holds floats or complex numbers."""
    return tensor.is_floating_point() or tensor.is_complex()


def has_storage(value: Any) -> bool:
    """Whether it is a dense tensor."""
    return isinstance(value, torch.Tensor) and value.layout is torch.strided
