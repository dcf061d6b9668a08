"""Works out which sizes of a dynamic input really change.

A file marks whole tensors as dynamic. So each dim starts as a symbol of its own, and the import
starts again whenever an operator shows that one is fixed, or equal to another.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product

from wgvk.compiler.program import Program
from wgvk.layout.guards import Guard
from wgvk.layout.symbolic import Size, bounds, substitute, symbol, symbols_in, terms_of

_MOST_UNKNOWNS = 5


class Restart(Exception):
    """Something has been learnt about a size."""


class Dims:
    """What is known so far. It outlasts the attempts."""

    def __init__(self) -> None:
        self._bounds: dict[str, int] = {}
        self._known: dict[str, int | str] = {}
        self._undecided: set[Size] = set()

    def declare(self, program: Program, name: str, largest: Sequence[int]) -> list[Size]:
        """The sizes of the input `name`."""
        sizes: list[Size] = []
        for dim, bound in enumerate(largest):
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
        for zero in (slack for slack in slacks if -slack in slacks or bounds(slack)[1] == 0):
            self.require_zero(zero)

    def require_zero(self, zero: Size) -> None:
        """Learns what holds in every solution. What is left is checked in each call."""
        atoms = sorted(symbols_in(zero))
        is_polynomial = all(atom in atoms for term in terms_of(zero) for atom in term)
        is_simple = is_polynomial and len(atoms) <= _MOST_UNKNOWNS and zero not in self._undecided
        if not is_simple or not all(atom.text in self._bounds for atom in atoms):
            return
        self._undecided.add(zero)
        largest = {atom.text: self._bounds[atom.text] for atom in atoms}
        found = list(_solutions(zero, largest))
        facts: dict[str, int | str] = {
            b: a for a, b in combinations(largest, 2) if all(x[a] == x[b] for x in found)
        }
        facts |= {
            name: bound for name, bound in largest.items() if all(x[name] == bound for x in found)
        }
        if facts and largest in found:
            self._known |= facts
            raise Restart

    def fix_one_of(self, names: Iterable[str]) -> None:
        """Fixes a size that an operator cannot take as a dynamic one."""
        for name in names:
            if name in self._bounds and name not in self._known:
                self._known[name] = self._bounds[name]
                raise Restart


def _solutions(zero: Size, largest: dict[str, int]) -> Iterator[dict[str, int]]:
    """Solves for each size in turn, with the others at and near the ends of their ranges."""
    for name, bound in largest.items():
        others = [other for other in largest if other != name]
        for values in product(*({1, 2, largest[x] - 1, largest[x]} for x in others)):
            given = dict(zip(others, values, strict=True))
            start, after = (int(substitute(zero, {**given, name: k})) for k in (0, 1))
            for size in {1, bound, start // (start - after or 1)}:
                if 1 <= size <= bound and substitute(zero, {**given, name: size}) == 0:
                    yield {**given, name: size}
