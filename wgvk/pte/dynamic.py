"""Works out which sizes of a dynamic input really change.

A file marks whole tensors as dynamic. So each dim starts as a symbol of its own, and the import
starts again whenever an operator shows that one is fixed, or equal to another.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import permutations

from wgvk.compiler.program import Program
from wgvk.layout.guards import Guard
from wgvk.layout.symbolic import Atom, Size, substitute, symbol, symbols_in


class Restart(Exception):
    """Something has been learnt about a size."""


class Dims:
    """What is known so far. It outlasts the attempts."""

    def __init__(self) -> None:
        self._bounds: dict[str, int] = {}
        self._known: dict[str, int | str] = {}

    def declare(self, program: Program, name: str, bounds: Sequence[int]) -> list[Size]:
        """The sizes of the input `name`."""
        sizes: list[Size] = []
        for dim, bound in enumerate(bounds):
            size: int | str = f"{name}_dim{dim}" if bound > 1 else bound
            while size in self._known:
                size = self._known[str(size)]
            if isinstance(size, str) and size not in program.examples:
                self._bounds[size] = bound
                program.symbol(size, bound, 1, bound)
            sizes.append(symbol(size, 1, bound) if isinstance(size, str) else size)
        return sizes

    def learn_from(self, guards: Iterable[Guard]) -> None:
        """Looks for an equation that only one size, or only equal sizes, can satisfy."""
        slacks = dict.fromkeys(guard.slack for guard in guards)
        for zero in (slack for slack in slacks if -slack in slacks):
            self.require_zero(zero)

    def require_zero(self, zero: Size) -> None:
        atoms = sorted(atom for atom in symbols_in(zero) if atom.text in self._bounds)
        for atom in atoms:
            if substitute(zero, {atom.text: int(atom.high)}) == 0:
                self._learn(atom, int(atom.high))
        for later, first in permutations(atoms[::-1], 2):
            same = {later.text: symbol(first.text, first.low, first.high)}
            if later.high == first.high and substitute(zero, same) == 0:
                self._learn(later, first.text)

    def fix_any_in(self, message: str) -> None:
        """Fixes a size that an operator has complained of."""
        for name in (word for word in re.findall(r"\w+", message) if word in self._bounds):
            if name not in self._known:
                self._known[name] = self._bounds[name]
                raise Restart

    def _learn(self, atom: Atom, value: int | str) -> None:
        self._known[atom.text] = value
        raise Restart
