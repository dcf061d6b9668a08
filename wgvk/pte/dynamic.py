"""Works out which sizes of a dynamic input really change.

A file marks whole tensors as dynamic. So each dim starts as a symbol of its own, and the import
starts again whenever an operator shows that one is fixed, or equal to another.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations

from wgvk.compiler.program import Program
from wgvk.layout.guards import Guard
from wgvk.layout.symbolic import Size, substitute, symbol, symbols_in


class Restart(Exception):
    """Something has been learnt about a size."""


class Dims:
    """What is known so far. It outlasts the attempts."""

    def __init__(self) -> None:
        self._bounds: dict[str, int] = {}
        self._known: dict[str, int | str] = {}
        self._undecided: set[Size] = set()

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
        """Takes up to two facts that make `zero` vanish. Of two, no other pair may do so too."""
        if zero in self._undecided:
            return
        atoms = sorted(atom for atom in symbols_in(zero) if atom.text in self._bounds)
        facts: list[tuple[str, Size]] = [(atom.text, int(atom.high)) for atom in atoms]
        facts += [
            (b.text, symbol(a.text, 1, a.high))
            for a, b in combinations(atoms, 2)
            if a.high == b.high
        ]
        for count in (1, 2):
            found = [f for f in combinations(facts, count) if substitute(zero, dict(f)) == 0]
            if len(found) == 1 or (found and count == 1):
                self._known |= {name: x if isinstance(x, int) else str(x) for name, x in found[0]}
                raise Restart
        self._undecided.add(zero)

    def fix_any_in(self, message: str) -> None:
        """Fixes a size that an operator has complained of."""
        for name in (word for word in re.findall(r"\w+", message) if word in self._bounds):
            if name not in self._known:
                self._known[name] = self._bounds[name]
                raise Restart
