"""PyTorch's symbolic integers as wgvk's."""

import math
from functools import reduce
from typing import Any

import sympy
import torch

from wgvk.compiler.program import Program
from wgvk.errors import UnsupportedError
from wgvk.layout.symbolic import Size, ceil_div, maximum, minimum, product


class SizeConverter:
    """Adds each symbol to a Program as it first appears."""

    def __init__(self, program: Program, ranges: dict[Any, Any]) -> None:
        self._program, self._ranges = program, ranges
        self._symbols: dict[Any, Size] = {}

    def declare(self, size: Any) -> Size:
        """Converts the size of an input, which may bring new symbols."""
        for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
            if symbol not in self._symbols:
                known = self._ranges.get(symbol) or size.node.shape_env.var_to_range[symbol]
                high = math.inf if known.upper > 2**31 else int(known.upper)
                # Export reasons as if no size were 0 or 1, and its programs are right for 1.
                low = 1 if known.lower <= 2 else int(known.lower)
                (example,) = sympy.solve(size.node.expr - (size.node.hint or 0), symbol)
                example = int(min(max(example, low), high))
                self._symbols[symbol] = self._program.symbol(symbol.name, example, low, high)
        return self(size)

    def __call__(self, size: Any) -> Size:
        return self.convert(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def convert(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in self._symbols:
            return self._symbols[expression]
        kind = type(expression).__name__
        if isinstance(expression, sympy.Symbol):
            raise UnsupportedError("a size that depends on a tensor's values")
        if kind not in _FUNCTIONS:
            raise UnsupportedError(f"the size expression {expression}")
        size: Size = _FUNCTIONS[kind](*map(self.convert, expression.args))
        return size


_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "Max": lambda *sizes: reduce(maximum, sizes),
    "Min": lambda *sizes: reduce(minimum, sizes),
    "CeilDiv": ceil_div,
    "Identity": lambda size: size,
    **dict.fromkeys(["Pow", "PowByNatural"], lambda base, power: product([base] * power)),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], lambda a, b: a // b),
    **dict.fromkeys(["Mod", "PythonMod"], lambda a, b: a % b),
}
