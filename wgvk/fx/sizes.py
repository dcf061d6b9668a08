"""PyTorch's symbolic integers, and the conditions on them, as wgvk's."""

import copy
import math
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import sympy
import torch

from wgvk.compiler.program import LARGEST_READING, Program
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import Guard
from wgvk.layout.symbolic import Size, ceil_div, is_less, maximum, minimum, product, surely_less
from wgvk.ops.images.coordinates import scaled_size

NOT_ONE = (
    "a dynamic size cannot be 1: its min is higher, or the module then does something else; "
    "compile a second model with that size fixed"
)
NOT_ZERO = "a dynamic size cannot be 0: the module then fails, or does something else"


class SizeConverter:
    """Adds each symbol to a Program as it first appears."""

    def __init__(self, program: Program, ranges: Mapping[Any, Any]) -> None:
        self._program, self._ranges = program, ranges
        self._symbols: dict[Any, Size] = {}
        self._late: dict[Any, Size] = {}  # the symbols that depend on data
        self._floats: dict[Any, Any] = {}  # likewise, each with its tensor
        self._environment: Any = None

    def within(self, body: Program) -> "SizeConverter":
        """The same symbols, for the body of a branch or a loop."""
        own = copy.copy(self)
        own._program, own._late, own._floats = body, dict(self._late), {}
        body.examples = self._program.examples
        return own

    def is_new(self, size: Any) -> bool:
        """Whether it is a symbol that depends on data, and has not been seen."""
        is_symbol = isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
        return is_symbol and size.node.expr not in self._symbols | self._late

    def bind(self, size: Any, own: Size) -> None:
        """Says what a new symbol stands for."""
        self._environment, self._late[size.node.expr] = size.node.shape_env, own

    def read(self, number: Any, tensor: Any) -> None:
        """Takes the result of `item()`. A float stays on the GPU."""
        self._environment = environment = number.node.shape_env
        new = number.node.expr.free_symbols - self._symbols.keys() - self._late.keys()
        if isinstance(number, torch.SymFloat):
            self._floats[number.node.expr] = self._program.call("aten.view", tensor, ())
        elif new:
            (symbol,) = new
            known = environment.var_to_range[symbol]
            ends = (
                int(min(max(x, -LARGEST_READING), LARGEST_READING))
                for x in (known.lower, known.upper)
            )
            self._late[symbol] = self._program.read(tensor, *ends)
        else:  # an assertion has told the trace what it is
            own = self._program.read(tensor, -LARGEST_READING)
            traced = self.truth(number) if isinstance(number, torch.SymBool) else self(number)
            slack = minimum(own - traced, traced - own)
            self._program.guards.append(self.guard(f"an item of {number}", slack))

    def truth(self, condition: Any) -> Size:
        """1 or 0, for a SymBool."""
        return is_less(-1, self._slack(condition.node.expr))

    def require(self, condition: Any) -> None:
        """Makes calls check a SymBool that depends on data."""
        if self._late.keys() & (expression := condition.node.expr).free_symbols:
            self._program.guards.append(self.guard(expression, self._slack(expression)))

    def declare(self, size: Any, may_be_zero: bool = False) -> Size:
        """Converts the size of an input, which may bring a new symbol."""
        for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
            if symbol not in self._symbols:
                self._environment = size.node.shape_env
                known = self._ranges.get(symbol) or self._environment.var_to_range[symbol]
                high = math.inf if known.upper > 2**31 else int(known.upper)
                # Export reasons as if no size were 0 or 1; size_one.py checks those.
                low = int(not may_be_zero) if known.lower <= 2 else int(known.lower)
                (example,) = sympy.solve(size.node.expr - (size.node.hint or 0), symbol)
                example = int(min(max(example, low), high))
                self._symbols[symbol] = self._program.symbol(symbol.name, example, low, high)
        return self(size)

    def __call__(self, size: Any) -> Size:
        return self._convert(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    @property
    def symbols(self) -> list[Size]:
        """Those that the inputs have brought."""
        return list(self._symbols.values())

    def keep_minimum(self, size: Any, least: int) -> None:
        """Makes calls refuse a size of 1 if it has been declared to be larger."""
        if least > 1:
            own = self(size) if isinstance(size, int | torch.SymInt) else self._convert(size)
            self._program.guards.append(Guard(own - 2, NOT_ONE, ArgumentError))

    def as_float(self, expression: Any) -> Any:
        """A float that depends on sizes, such as a square root, as a tensor of rank 0."""
        call, kind = self._program.call, type(expression).__name__
        if expression in self._floats:
            return self._floats[expression]
        if expression.is_Number:
            return call("aten.scalar_tensor", float(expression), ScalarType.Float)
        if kind == "ToFloat" or expression.is_integer:
            size = self._convert(expression.args[0] if kind == "ToFloat" else expression)
            return call("aten.scalar_tensor", size, ScalarType.Float)
        if kind not in _FLOAT_OPERATORS:
            raise UnsupportedError(f"cannot work out {expression}; make its sizes static")
        first, *others = map(self.as_float, expression.args)
        operator = partial(call, f"aten.{_FLOAT_OPERATORS[kind]}")
        return reduce(operator, others, first) if others else operator(first)

    def add_guards(self, trusts_ones: bool) -> None:
        """Makes calls check what the trace assumed, such as which way an `if` on a size went.

        Args:
            trusts_ones: Leaves out that a size is not 1, which PyTorch asks to work out strides.
        """
        if self._environment is None:
            return
        later = self._environment.deferred_runtime_asserts.values()
        for guard in [*self._environment.guards, *(check for checks in later for check in checks)]:
            condition = self._environment.replace(guard.expr)
            is_trusted = trusts_ones and isinstance(condition, sympy.Ne) and condition.rhs == 1
            if not condition.free_symbols <= self._symbols.keys() | self._late.keys():
                continue  # it is about a body's own sizes, or about ones that nothing reads
            if not is_trusted and not surely_less(-1, slack := self._slack(condition)):
                self._program.guards.append(self.guard(condition, slack))

    def guard(self, condition: Any, slack: Size) -> Guard:
        message = f"the module was traced for sizes with {condition}, and that does not hold"
        return Guard(slack, message, ArgumentError)

    def slack(self, condition: Any) -> Size:
        """An integer that is negative just where a condition of the trace is false."""
        return self._slack(condition.xreplace(self._environment.replacements))

    def _slack(self, condition: Any) -> Size:
        if isinstance(condition, sympy.And | sympy.Or):
            pick = minimum if isinstance(condition, sympy.And) else maximum
            return reduce(pick, map(self._slack, condition.args))
        if isinstance(condition, sympy.Not):
            return -1 - self._slack(condition.args[0])
        if not isinstance(condition, sympy.Rel):
            return 0 if condition else -1
        d = self._convert(condition.rhs) - self._convert(condition.lhs)
        slacks = {"<": d - 1, "<=": d, ">": -d - 1, ">=": -d, "==": minimum(d, -d)}
        return slacks.get(condition.rel_op, maximum(d, -d) - 1)

    def _convert(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in self._symbols:
            return self._symbols[expression]
        if expression in self._late:
            return self._late[expression]
        kind = type(expression).__name__
        if isinstance(expression, sympy.Symbol):
            raise UnsupportedError("a size depends on a tensor's values")
        if kind in ("TruncToInt", "FloorToInt"):
            scale, rest = expression.args[0].as_coeff_Mul()
            if type(rest).__name__ == "ToFloat":
                return scaled_size(self._convert(rest.args[0]), float(scale))
        if kind not in _FUNCTIONS:
            raise UnsupportedError(f"cannot work out the size {expression}; make it static")
        size: Size = _FUNCTIONS[kind](*map(self._convert, expression.args))
        return size


_FLOAT_OPERATORS = {
    "Add": "add.Tensor",
    "Mul": "mul.Tensor",
    "OpaqueUnaryFn_sqrt": "sqrt",
    **dict.fromkeys(["Pow", "FloatPow"], "pow.Tensor_Tensor"),
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], "div.Tensor"),
}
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
