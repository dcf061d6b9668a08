"""The one table of operators.

An operator is a function from lazy operands and scalars to lazy operands, with the parameters of
its ATen schema. That one function is its argument check, its shape and dtype rule and its kernel
builder.
"""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError

_Function = TypeVar("_Function", bound=Callable[..., Any])
Call: TypeAlias = Callable[..., Any]  # `call(name, *arguments)` applies an operator
Tensor: TypeAlias = Any  # in a composite: an operand or a Program's value, with `sizes` and `dtype`


@dataclass(frozen=True)
class Operator:
    """A function under one of its names."""

    name: str
    function: Callable[..., Any]
    expansion: Callable[..., Any] | None = None  # of a composite

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any] = {}) -> tuple[Any, ...]:
        """All arguments in order, with the defaults filled in."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.signature.parameters)
            raise ArgumentTypeError(f"{self.name}({names}): {error}") from None
        bound.apply_defaults()
        if bound.kwargs:
            raise ArgumentTypeError(f"{self.name}: an operator has no keyword-only parameters")
        return bound.args

    def __call__(self, *args: Any) -> Any:
        for parameter, arg in zip(self.signature.parameters.values(), args, strict=False):
            if parameter.annotation is Operand and not isinstance(arg, Operand):
                raise ArgumentTypeError(
                    f"{self.name}: {parameter.name} must be a tensor, not {arg!r}"
                )
        try:
            return self.function(*args)
        except Error as error:
            raise type(error)(f"{self.name}: {error}") from None
        except (TypeError, AttributeError) as error:
            given = ", ".join(map("{}={!r}".format, self.signature.parameters, args))
            raise ArgumentTypeError(f"{self.name} cannot take ({given}): {error}") from error


_OPERATORS: dict[str, Operator] = {}


def operator(*names: str) -> Callable[[_Function], _Function]:
    """Registers the decorated function under each name, such as "aten.add.Tensor"."""

    def register(function: _Function) -> _Function:
        _register(names, function)
        return function

    return register


def composite(*names: str) -> Callable[[_Function], _Function]:
    """Registers `function(call, ...)`, which only calls other operators.

    The compiler puts those calls in its place, so that the passes see them.
    """

    def register(function: _Function) -> _Function:
        _register(names, partial(function, _call_on_operands), function)
        return function

    return register


def _register(names: Sequence[str], *definition: Callable[..., Any]) -> None:
    for name in map(_full_name, names):
        if name in _OPERATORS:
            raise ArgumentError(f"the operator {name!r} is registered already")
        _OPERATORS[name] = Operator(name, *definition)


def _call_on_operands(name: str, *args: Any, **kwargs: Any) -> Any:
    callee = get_operator(name)
    return callee(*callee.bind(args, kwargs))


def has_operator(name: str) -> bool:
    """Whether an operator is registered. The overload `.default` may be left out."""
    return _full_name(name) in _OPERATORS


def get_operator(name: str) -> Operator:
    """A registered operator."""
    if not has_operator(name):
        stem = _full_name(name).rpartition(".")[0]
        similar = [known for known in _OPERATORS if known.startswith(f"{stem}.")]
        similar = similar or difflib.get_close_matches(_full_name(name), _OPERATORS, cutoff=0.7)
        hint = f"; similar are {', '.join(similar)}" if similar else ""
        raise UnsupportedError(f"there is no operator {name!r}{hint}")
    return _OPERATORS[_full_name(name)]


def list_operators() -> list[Operator]:
    """All operators, by name."""
    return [_OPERATORS[name] for name in sorted(_OPERATORS)]


def as_results(returned: Any) -> tuple[Operand, ...]:
    """What an operator returned, as a tuple."""
    results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if not all(isinstance(result, Operand) for result in results):
        raise ArgumentTypeError(f"an operator must return operands, not {returned!r}")
    return results


def _full_name(name: str) -> str:
    return f"{name}.default" if name.count(".") == 1 else name
