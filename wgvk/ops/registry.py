"""The one table of operators.

An operator is a function from lazy operands and scalars to lazy operands, with the parameters of
its ATen schema. That one function is its argument check, its shape and dtype rule and its kernel
builder.
"""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.trees import leaves

type Call = Callable[..., Any]  # `call(name, *arguments)` applies an operator
type Tensor = Any  # in a composite: an operand or a Program's value, with `sizes` and `dtype`


class OperatorCrashError(ArgumentTypeError):
    """An operator's own code has failed: an argument has a type that it never expects, or a bug."""


@dataclass(frozen=True)
class Properties:
    """What passes and the device must know of an operator, and cannot learn by tracing it.

    Attributes:
        factors: The positions of the tensors that its GEMMs multiply, which fp16 stores as halves.
        weight: The position of the argument that is a layer's weight.
        weight_dims: "nk" or "kn", if that is a matrix that may stay quantized. It is summed over k.
        is_unbounded: Its result can leave fp16's range where its inputs are well inside.
        takes_runtime_floats: A float32 operand of rank 0 can stand for any of its float arguments.
        draws: It draws random numbers, and its last argument is a Draw (see random.py).
        only_moves: It moves or converts its tensors, so their dtypes may be storage-only.
        placed: The positions of the arguments that each fill a part of its larger result.
        stays_packed: Its result is a weight that kernels unpack, so it is never computed ahead.
        is_control: It is a branch or a loop, with Programs among its arguments.
    """

    factors: tuple[int, ...] = ()
    weight: int | None = None
    weight_dims: str | None = None
    is_unbounded: bool = False
    takes_runtime_floats: bool = False
    draws: bool = False
    only_moves: bool = False
    placed: tuple[int, ...] = ()
    stays_packed: bool = False
    is_control: bool = False


@dataclass(frozen=True)
class Operator:
    """A function under one of its names."""

    name: str
    function: Callable[..., Any]
    expansion: Callable[..., Any] | None = None  # of a composite
    properties: Properties = field(default_factory=Properties)

    @property
    def is_builtin(self) -> bool:
        function: Any = self.expansion or self.function
        return getattr(getattr(function, "func", function), "__module__", "").startswith("wgvk.")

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
        dtypes = (*leaves(args, ScalarType), *(x.dtype for x in leaves(args, Operand)))
        if (stored := [x for x in dtypes if x.is_storage_only]) and not (
            self.properties.only_moves or self.expansion
        ):
            raise UnsupportedError(f"{self.name}: {stored[0]} can only be moved and converted")
        try:
            return self.function(*args)
        except Error as error:
            error.args = (f"{self.name}: {error}",)
            raise
        except (TypeError, AttributeError) as error:
            given = ", ".join(map("{}={!r}".format, self.signature.parameters, args))
            raise OperatorCrashError(f"{self.name} cannot take ({given}): {error}") from error


_OPERATORS: dict[str, Operator] = {}


def operator[Function: Callable[..., Any]](
    *names: str, **properties: Any
) -> Callable[[Function], Function]:
    """Registers the decorated function under each name, such as "aten.add.Tensor".

    The keywords are optional hints, which "Adding an operator" lists.
    """

    def register(function: Function) -> Function:
        _register(names, function, None, Properties(**properties))
        return function

    return register


def composite[Function: Callable[..., Any]](*names: str) -> Callable[[Function], Function]:
    """Registers `function(call, ...)`, which only calls other operators.

    The compiler puts those calls in its place, so that the passes see them.
    """

    def register(function: Function) -> Function:
        _register(names, partial(function, _call_on_operands), function)
        return function

    return register


def _register(names: Sequence[str], *definition: Any) -> None:
    for name in map(full_name, names):
        if name in _OPERATORS:
            raise ArgumentError(f"the operator {name!r} is registered already")
        _OPERATORS[name] = Operator(name, *definition)


def _call_on_operands(name: str, *args: Any, **kwargs: Any) -> Any:
    callee = get_operator(name)
    return callee(*callee.bind(args, kwargs))


def has_operator(name: str) -> bool:
    """Whether an operator is registered. The overload `.default` may be left out."""
    return full_name(name) in _OPERATORS


def get_operator(name: str) -> Operator:
    """A registered operator."""
    if not has_operator(name):
        stem = full_name(name).rpartition(".")[0]
        similar = [known for known in _OPERATORS if known.startswith(f"{stem}.")]
        similar = similar or difflib.get_close_matches(full_name(name), _OPERATORS, cutoff=0.7)
        hint = f"; similar are {', '.join(similar)}" if similar else ""
        raise UnsupportedError(f"there is no operator {name!r}{hint}")
    return _OPERATORS[full_name(name)]


def list_operators() -> list[Operator]:
    """All operators, by name."""
    return [_OPERATORS[name] for name in sorted(_OPERATORS)]


def as_results(returned: Any) -> tuple[Operand, ...]:
    """What an operator returned, as a tuple."""
    results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if not all(isinstance(result, Operand) for result in results):
        raise ArgumentTypeError(f"an operator must return operands, not {returned!r}")
    return results


def full_name(name: str) -> str:
    """An operator's name, with its overload."""
    return f"{name}.default" if name.count(".") == 1 else name
