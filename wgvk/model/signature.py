"""Matches a call's arguments to a Program's inputs, and works out its dynamic sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wgvk.caches import Cache
from wgvk.compiler.program import LARGEST_READING, Program, Value
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import check_guards
from wgvk.layout.symbolic import Expr, Symbols, substitute, symbols_in
from wgvk.model.complex_tensors import as_pairs, is_marked, unmarked, with_complex
from wgvk.runtime.host import HostTensor, as_host, is_torch_tensor, to_bfloat16
from wgvk.tensor.copy import from_vulkan
from wgvk.tensor.torch_device import device_tensors, is_on_device
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import leaves, map_leaves

_KEPT_SHAPES = 1024
Input = HostTensor | vTensor
_Shapes = tuple[tuple[int, ...], ...]


class Signature:
    """What a Program can be called with."""

    def __init__(self, program: Program) -> None:
        self._parameters, self._inputs = program.parameters, program.inputs
        self._strides = {self._inputs.index(x): strides for x, strides in program.strides.items()}
        self._positional = len(program.parameters) - program.keyword_only
        self._guards, late = program.early_guards, program.late_symbols
        self._solved = Cache[tuple[_Shapes, tuple[int, ...]], Symbols](_KEPT_SHAPES)
        self._examples = program.examples
        sizes = [size for value in self._inputs for size in value.sizes]
        solvable = {atom.text for size in sizes if _is_linear(size) for atom in symbols_in(size)}
        everywhere = sizes + [s for node in program.nodes for y in node.outputs for s in y.sizes]
        everywhere += [size for node in program.nodes for size in node.dynamic_sizes]
        everywhere += [*leaves(program.result, Expr), *(guard.slack for guard in self._guards)]
        lows = {atom.text: min(atom.low, 0) for size in everywhere for atom in symbols_in(size)}
        needed = lows.keys() - late
        self._readings = {
            name: (self._inputs.index(reading.input), reading.position, lows[name])
            for name, reading in program.readings.items()
            if name in needed
        }
        self._numbers = {
            x for x, _ in program.readings.values() if not x.sizes and x in self._inputs
        }
        if unsolved := needed - solvable - self._readings.keys():
            raise ArgumentError(f"no input has a size that gives {', '.join(sorted(unsolved))}")

    def __str__(self) -> str:
        return ", ".join(f"{name}: {expected}" for name, expected in self._parameters.items())

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """The name and the argument for each input tensor."""
        names = list(self._parameters)
        given = dict(zip(names, args, strict=False))
        if len(args) > self._positional:
            problem = f"got {len(args)} arguments by position, where it takes {self._positional}"
        elif surplus := [name for name in kwargs if name not in names[len(args) :]]:
            problem = f"got {'a second' if surplus[0] in given else 'an unexpected'} {surplus[0]!r}"
        else:
            given.update(kwargs)
            found: list[tuple[str, Any]] = []
            for name, expected in self._parameters.items():
                if name not in given:
                    problem = f"{name!r} is missing"
                    break
                _match(name, expected, given[name], found)
            else:
                return found
        raise ArgumentTypeError(f"the model takes ({self}), and {problem}")

    def check(self, named: Sequence[tuple[str, Any]]) -> tuple[list[Input], Symbols]:
        """The input tensors, and the value that their sizes give each symbol."""
        tensors = [self.tensor(at, *pair) for at, pair in enumerate(named)]
        shapes = tuple(x.sizes if isinstance(x, vTensor) else x.array.shape for x in tensors)
        read = tuple(
            _element(named[at][0], tensors[at], position, low)
            for at, position, low in self._readings.values()
        )
        solved = self._solved.get((shapes, read))
        if solved is None:
            solved = self._solve([name for name, _ in named], shapes, read)
            self._solved.keep((shapes, read), solved)
        for at, strides in self._strides.items():
            _check_strides(*named[at], shapes[at], [*map(solved.evaluate, strides)])
        return tensors, solved

    def tensor(self, at: int, name: str, argument: Any) -> Input:
        """One input's argument as a tensor of its dtype."""
        value = self._inputs[at]
        if type(argument) is int and value in self._numbers:
            argument = np.asarray(argument, value.dtype.numpy)
        if is_on_device(argument):
            argument = device_tensors().read(argument)
        tensor = argument if isinstance(argument, vTensor) else as_host(argument, name)
        if tensor.dtype is not value.dtype:
            raise ArgumentTypeError(
                f"{name} must be {value.dtype}, not {tensor.dtype}; convert it before the call"
            )
        return tensor

    def _solve(self, names: Sequence[str], shapes: _Shapes, read: Sequence[int]) -> Symbols:
        symbols, inputs = Symbols(), list(zip(names, self._inputs, shapes, strict=True))
        symbols.update(dict(zip(self._readings, read, strict=True)))
        for name, value, shape in inputs:
            if len(shape) != len(value.sizes):
                raise ArgumentError(
                    f"{name} must have sizes {list(value.sizes)}, not {list(shape)}"
                )
            for dim, (size, given) in enumerate(zip(value.sizes, shape, strict=True)):
                for atom in symbols_in(size) if _is_linear(size) else ():
                    start, after = (int(substitute(size, {atom.text: k})) for k in (0, 1))
                    found = symbols.values.get(atom.text, (given - start) // (after - start))
                    if not atom.low <= found <= atom.high:
                        low, high = (start + end * (after - start) for end in (atom.low, atom.high))
                        raise ArgumentError(
                            f"dim {dim} of {name} must be between {low} and {high}, not {given}"
                        )
                    symbols.update({atom.text: found})
        for name, value, shape in inputs:
            if tuple(map(symbols.evaluate, value.sizes)) != shape:
                where = f", where {symbols}" if not value.meta.is_static else ""
                raise ArgumentError(
                    f"{name} must have sizes {list(value.sizes)}, not {list(shape)}{where}"
                )
        check_guards(self._guards, symbols)
        return Symbols(self._examples | symbols.values)


def made_up_arguments(program: Program) -> dict[str, Any]:
    """Arguments of the example's sizes: random floats, zeros for integers, and true for bools."""
    rng, symbols = np.random.default_rng(0), Symbols()
    symbols.update(program.examples)

    def make(value: Value) -> HostTensor:
        sizes, dtype = tuple(map(symbols.evaluate, value.sizes)), value.dtype
        if not dtype.is_floating_point:
            return HostTensor(np.full(sizes, dtype is ScalarType.Bool, dtype.numpy), dtype)
        floats = np.asarray(rng.random(sizes, np.float32))
        if dtype is ScalarType.BFloat16:
            return to_bfloat16(floats)
        return HostTensor(floats.astype(dtype.numpy), dtype)

    made = {value: make(value) for value in program.inputs}
    for name, (value, position) in program.readings.items():
        if value in made:
            made[value].array.flat[position] = program.examples.get(name, 0)
    filled = map_leaves(made.__getitem__, program.parameters, Value)
    arguments: dict[str, Any] = with_complex(filled)
    return arguments


def _check_strides(name: str, argument: Any, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if isinstance(argument, np.ndarray):
        given = [stride // argument.itemsize for stride in argument.strides]
    elif is_torch_tensor(argument):
        given = list(argument.stride())
        if argument.storage_offset():
            raise ArgumentError(
                f"{name} must start at the start of its storage, since the module's results depend "
                "on strides; clone() it"
            )
    else:  # it has no strides in PyTorch's sense
        return
    if all(shape) and any(n > 1 and a != b for n, a, b in zip(shape, given, wanted, strict=True)):
        raise ArgumentError(
            f"{name} must have the strides {wanted}, not {given}: the module's results depend on "
            "them, as with as_strided or a write to a reshaped tensor"
        )


def _element(name: str, tensor: Input, position: int, low: float) -> int:
    """An element that the model uses as a size or a position."""
    array = from_vulkan(tensor) if isinstance(tensor, vTensor) else tensor.array
    if position >= array.size or not low <= array.flat[position] <= LARGEST_READING:
        raise ArgumentError(f"{name} must hold a size or a position, which {array} does not")
    return int(array.flat[position])


def _is_linear(size: object) -> bool:
    """Whether it is `a * symbol + b`."""
    if not isinstance(size, Expr):
        return False
    factors = [atom for atoms in size.terms for atom in atoms]
    return len(factors) == 1 and factors[0].kind == "symbol"


def _match(name: str, expected: Any, given: Any, found: list[tuple[str, Any]]) -> None:
    if isinstance(expected, Value):
        found.append((name, given))
    elif is_marked(expected):
        found.append((f"view_as_real({name})", as_pairs(unmarked(given), name)))
    elif isinstance(expected, dict):
        fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
        if fields.keys() != expected.keys():
            raise ArgumentTypeError(
                f"{name} must have the keys {list(expected)}, not {list(fields)}"
            )
        for key, child in expected.items():
            _match(f"{name}[{key!r}]", child, fields[key], found)
    elif isinstance(expected, tuple | list):
        if not isinstance(given, tuple | list) or len(given) != len(expected):
            raise ArgumentTypeError(f"{name} must be a tuple or a list of {len(expected)} items")
        for at, (child, item) in enumerate(zip(expected, given, strict=True)):
            _match(f"{name}[{at}]", child, item, found)
    elif given is not expected and (type(given) is not type(expected) or given != expected):
        raise ArgumentError(f"{name} was fixed as {expected!r} when the model was compiled")
