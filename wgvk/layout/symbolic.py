"""Integer expressions with ranges, for sizes that change and for a kernel's index arithmetic.

An expression is a polynomial over atoms: symbols, quotients, remainders, minima and maxima.
It is kept in a normal form, so `==` means "provably equal", and one that can take only a single
value is a plain int. Code that handles a `Size` therefore works unchanged on static shapes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, overload

from wgvk.errors import DynamicSizeError

type _Terms = dict[tuple[Atom, ...], int]


class Atom(NamedTuple):
    """A factor of a term. `kind` is "symbol", "index", "//", "%", "min" or "max"."""

    text: str
    kind: str
    args: Sizes
    low: float
    high: float

    @property
    def indices(self) -> frozenset[str]:
        """The index variables in it."""
        if self.kind == "index":
            return frozenset([self.text])
        return frozenset().union(*map(indices_in, self.args))


class Expr:
    """A sum of terms, each an integer times a product of atoms."""

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __reduce__(self) -> tuple[type[Expr], tuple[_Terms]]:
        return Expr, (self.terms,)  # a hash holds only in its own process

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """No value lies outside these two."""
        low = high = 0.0
        for atoms, coefficient in self.terms.items():
            ends: Sequence[float] = [coefficient]
            for atom in atoms:
                ends = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @cached_property
    def indices(self) -> frozenset[str]:
        """The index variables in it."""
        return frozenset().union(*(atom.indices for atoms in self.terms for atom in atoms))

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        terms = dict(self.terms)
        for atoms, coefficient in terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) + coefficient
        return from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        terms: _Terms = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                atoms = tuple(sorted(left + right, key=lambda atom: atom.text))
                terms[atoms] = terms.get(atoms, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __lt__(self, other: Size) -> bool:
        return _decide_less(self, other)

    def __gt__(self, other: Size) -> bool:
        return _decide_less(other, self)

    def __le__(self, other: Size) -> bool:
        return _decide_less(self, other + 1)

    def __ge__(self, other: Size) -> bool:
        return _decide_less(other, self + 1)

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        raise too_dynamic(f"the size {self} is dynamic, and a fixed one is needed here", self)

    @cached_property
    def _text(self) -> str:
        parts = []
        for atoms in sorted(self.terms, key=_rank, reverse=True):
            coefficient = self.terms[atoms]
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not atoms)
            factors += [atom.text for atom in atoms]
            parts.append(f"{'-' if coefficient < 0 else '+'} {'*'.join(factors)}")
        return " ".join(parts).removeprefix("+ ")

    def __repr__(self) -> str:
        return self._text


type Size = int | Expr
type Sizes = tuple[Size, ...]


class Symbols:
    """The current value of each symbol."""

    def __init__(self, values: Mapping[str, int] = {}) -> None:
        self.values = dict(values)
        # Counts the changes to what depends on them, other than in value. It is raised before
        # each, so that no Ctrl-C can leave one uncounted.
        self.epoch = 0
        self._known: dict[Expr, int] = {}

    def __repr__(self) -> str:
        return ", ".join(f"{name} = {value}" for name, value in self.values.items())

    def update(self, values: Mapping[str, int]) -> None:
        if not values.items() <= self.values.items():
            self._known = {}
            self.values.update(values)

    def evaluate(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._known:
            self._known[size] = int(substitute(size, self.values))
        return self._known[size]


def symbol(name: str, min: float = 0, max: float = math.inf) -> Size:
    """A size that is known only when the model is called, between `min` and `max` inclusive."""
    return _atom(Atom(name, "symbol", (), min, max))


def index_variable(name: str, count: Size) -> Size:
    """The WGSL variable `name`, which is at least 0 and less than `count`."""
    return _atom(Atom(name, "index", (count,), 0, max(bounds(count)[1] - 1, 0)))


def terms_of(size: Size) -> _Terms:
    """The coefficient of each product of atoms."""
    return size.terms if isinstance(size, Expr) else {(): size}


def from_terms(terms: _Terms) -> Size:
    """The inverse of `terms_of`."""
    terms = {atoms: coefficient for atoms, coefficient in terms.items() if coefficient}
    return Expr(terms) if any(terms) else terms.get((), 0)


def bounds(size: Size) -> tuple[float, float]:
    """No value of `size` lies outside these two."""
    return size.bounds if isinstance(size, Expr) else (size, size)


def indices_in(size: Size) -> frozenset[str]:
    """The names of the index variables in `size`."""
    return size.indices if isinstance(size, Expr) else frozenset()


def symbols_in(size: Size) -> set[Atom]:
    """The symbols in `size`."""
    atoms = {atom for atoms in terms_of(size) for atom in atoms}
    return {a for a in atoms if a.kind == "symbol"}.union(
        *(symbols_in(arg) for atom in atoms for arg in atom.args)
    )


def too_dynamic(message: str, *sizes: Size) -> DynamicSizeError:
    """The error for what cannot be done unless one of these sizes is fixed."""
    return DynamicSizeError(message, {x.text for size in sizes for x in symbols_in(size)})


def surely_less(a: Size, b: Size) -> bool:
    """Whether `a < b` can be proved."""
    excess = a - b
    return bounds(excess)[1] < 0 or bounds(_largest(excess))[1] < 0


def minimum(a: Size, b: Size) -> Size:
    """`min` for sizes."""
    return _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    """`max` for sizes."""
    return _extreme("max", a, b)


def is_less(a: Size, b: Size) -> Size:
    """1 where `a < b`, and 0 elsewhere."""
    return minimum(maximum(b - a, 0), 1)


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Size, divisor: Size) -> Size: ...
def ceil_div(size: Size, divisor: Size) -> Size:
    """`size / divisor`, rounded up."""
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: Size) -> Size:
    """The first multiple of `multiple` that is no less than `size`."""
    return ceil_div(size, multiple) * multiple


def product(sizes: Iterable[Size]) -> Size:
    """`math.prod` for sizes."""
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def flatten(index: Sequence[Size], sizes: Sequence[Size]) -> Size:
    """The row-major position of `index`."""
    position: Size = 0
    for i, size in zip(index, sizes, strict=True):
        position = position * size + i
    return recombine(position)


def unflatten(position: Size, sizes: Sequence[Size]) -> Sizes:
    """The index at a row-major position."""
    index: list[Size] = [0] * len(sizes)
    dims = [dim for dim, size in enumerate(sizes) if size != 1]
    for dim in reversed(dims[1:]):
        position, index[dim] = _divide(position, sizes[dim])
    for dim in dims[:1]:
        index[dim] = position
    return tuple(index)


def recombine(size: Size) -> Size:
    """Turns `x // d * d + x % d` back into `x`, so that a reshape and its inverse cost nothing."""
    terms = terms_of(size)
    for atoms, coefficient in terms.items():
        for at, atom in enumerate(atoms):
            if atom.kind == "%":
                x, d = atom.args
                cofactor = from_terms({atoms[:at] + atoms[at + 1 :]: coefficient})
                partner = cofactor * d * (x // d)
                if terms_of(partner).items() <= terms.items():
                    return recombine(size - partner + cofactor * (x - _atom(atom)))
    return size


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with the named symbols and index variables replaced."""
    if isinstance(size, int):
        return size
    total: Size = 0
    for atoms, coefficient in size.terms.items():
        term: Size = coefficient
        for atom in atoms:
            if atom.kind in OPERATIONS:
                term *= OPERATIONS[atom.kind](*(substitute(arg, values) for arg in atom.args))
            else:
                term *= values[atom.text] if atom.text in values else _atom(atom)
        total += term
    return total


def _atom(atom: Atom) -> Size:
    return int(atom.low) if atom.low == atom.high else Expr({(atom,): 1})


def _rank(atoms: tuple[Atom, ...]) -> tuple[int, list[str]]:
    """Orders terms by degree, then by name."""
    return len(atoms), [atom.text for atom in atoms]


def _decide_less(a: Size, b: Size) -> bool:
    if surely_less(a, b):
        return True
    if surely_less(b, a + 1):
        return False
    raise too_dynamic(f"whether {a} < {b} depends on a dynamic size; narrow its range", a, b)


def _largest(size: Size) -> Size:
    """An upper bound that may keep symbols, which knows that an index is below its count."""
    total: Size = 0
    for atoms, coefficient in terms_of(size).items():
        term: Size = coefficient
        for atom in atoms:
            bounded = atom.kind in ("index", "%") and atom.indices and coefficient > 0
            if bounded and all(other.low >= 0 for other in atoms):
                term *= atom.args[-1] - 1
            else:
                term *= _atom(atom)
        total += term
    return total


def _extreme(kind: str, a: Size, b: Size) -> Size:
    pick: Callable[[float, float], float] = min if kind == "min" else max
    if surely_less(a, b + 1):
        return a if kind == "min" else b
    if surely_less(b, a + 1):
        return b if kind == "min" else a
    a, b = sorted((a, b), key=str)
    low, high = map(pick, bounds(a), bounds(b))
    return _atom(Atom(f"{kind}({a}, {b})", kind, (a, b), low, high))


@lru_cache(maxsize=4096)
def _divide(x: Size, d: Size) -> tuple[Size, Size]:
    """Floor division and remainder. A `d` of unknown sign is taken to be a size: not negative.

    Kernels divide unsigned numbers, so no rewrite may make a dividend negative that was not.
    """
    if d == 0:
        return 0, 0  # only an empty tensor divides by 0, and it has no index to get wrong
    if isinstance(x, int) and isinstance(d, int):
        return divmod(x, d)
    if bounds(d)[1] < 0:
        return _divide(-x, -d)[0], -_divide(-x, -d)[1]
    quotient, rest = _long_division(x, d)
    if bounds(rest)[0] < 0:
        quotient, rest = 0, x
    elif rest == 0 or surely_less(rest, d):
        return quotient, rest
    elif factor := _common_factor(rest, d):
        coarse, fine = _long_division(rest, factor)
        high, middle = _divide(coarse, _long_division(d, factor)[0])
        return quotient + high, middle * factor + fine
    return quotient + _quotient(rest, d), _remainder(rest, d)


def _long_division(x: Size, d: Size) -> tuple[Size, Size]:
    """Takes the whole multiples of `d` out of `x`."""
    lead = max(terms_of(d), key=_rank)
    scale = terms_of(d)[lead]
    quotient: _Terms = {}
    for atoms, coefficient in terms_of(x).items():
        others = list(atoms)
        if all(atoms.count(atom) >= lead.count(atom) for atom in lead):
            for atom in lead:
                others.remove(atom)
            if coefficient % scale == 0 or not atoms:
                quotient[tuple(others)] = coefficient // scale
    whole = from_terms(quotient)
    return whole, x - whole * d


def _common_factor(x: Size, d: Size) -> int | None:
    """A factor g of `d` with `x = g * coarse + fine` and `0 <= fine < g`."""
    content = math.gcd(*terms_of(d).values())
    candidates = {math.gcd(content, coefficient) for coefficient in terms_of(x).values()}
    for factor in sorted(candidates - {1}, reverse=True):
        low, high = bounds(_long_division(x, factor)[1])
        if low >= 0 and high < factor:
            return factor
    return None


def _sole_atom(x: Size, kind: str) -> Atom | None:
    match list(terms_of(x).items()):
        case [((atom,), 1)] if atom.kind == kind:
            return atom
    return None


def _quotient(x: Size, d: Size) -> Size:
    if inner := _sole_atom(x, "//"):
        return inner.args[0] // (inner.args[1] * d)
    if (inner := _sole_atom(x, "%")) and _long_division(inner.args[1], d)[1] == 0:
        return inner.args[0] // d % (inner.args[1] // d)
    (low, high), (least, most) = bounds(x), bounds(d)
    least = max(least, 1)
    low = min(low / least, 0 if math.isinf(most) else low / most)
    high = max(high / least, 0)
    low, high = (end if math.isinf(end) else math.floor(end) for end in (low, high))
    return _atom(Atom(f"(({x}) // ({d}))", "//", (x, d), low, high))


def _remainder(x: Size, d: Size) -> Size:
    if (inner := _sole_atom(x, "%")) and _long_division(inner.args[1], d)[1] == 0:
        return inner.args[0] % d
    return _atom(Atom(f"(({x}) % ({d}))", "%", (x, d), 0, bounds(d)[1] - 1))


OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "//": lambda x, d: _divide(x, d)[0],
    "%": lambda x, d: _divide(x, d)[1],
    "min": minimum,
    "max": maximum,
}
