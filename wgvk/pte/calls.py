"""Adds a file's calls to a Program, whether they are in a delegate or for the CPU."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from wgvk.compiler.program import LARGEST_READING, Program, Reading, Value
from wgvk.errors import DynamicSizeError, FileError, UnsupportedError
from wgvk.layout.dtypes import Array, ScalarType, dtype_numbered
from wgvk.layout.symbolic import Expr, Size, symbols_in
from wgvk.ops.executorch.caches import positions
from wgvk.ops.registry import get_operator, has_operator
from wgvk.pte.dynamic import Dims
from wgvk.pte.numbers import Ratio, calculate, is_arithmetic
from wgvk.trees import leaves, map_leaves

_COPIES = {"clone", "_to_copy", "_to_dim_order_copy", "_clone_dim_order", "to_int32", "alias_copy"}
_COPIES |= {"view", "view_copy", "squeeze_copy", "unsqueeze_copy"}
_TAKE_NUMBERS = {"scalar_tensor", "full", "add", "sub", "mul", "div"}


class Declared(NamedTuple):
    """What a file says of a tensor. Dynamic sizes are upper bounds."""

    sizes: Sequence[int]
    dtype: ScalarType
    is_dynamic: bool = False


class Calls:
    """A number that comes from a tensor is a symbol if the host can read it, or else a Value."""

    def __init__(self, dims: Dims, as_exported: bool) -> None:
        self.program, self.dims = Program(placements={} if as_exported else None), dims
        self.source = ""  # where in the file the calls come from
        self._constants: dict[tuple[int, ScalarType], Value] = {}
        self._origins: dict[Value, Reading] = {}  # where a tensor's elements start in an input
        self._tensors: dict[Size, Value] = {}  # for each symbol that is read, its element
        self._narrow: dict[Value, Value] = {}

    def constant(self, array: Array, dtype: ScalarType) -> Value:
        if (id(array), dtype) not in self._constants:
            self._constants[id(array), dtype] = self.program.borrowed(array, dtype)
        return self._constants[id(array), dtype]

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """For the arm of a branch, whose values nothing after it can use."""
        kept = dict(self._narrow), dict(self._tensors)
        yield
        self._narrow, self._tensors = kept

    def input(self, sizes: Sequence[Size], dtype: ScalarType) -> Value:
        value = self.program.value(sizes, dtype)
        self._origins[value] = Reading(value, 0)
        return value

    def call(self, name: str, *args: Any) -> Any:
        """An operator of the registry."""
        known = len(self.program.guards)
        try:
            result = self.program.call(name, *args, source=self.source)
        except DynamicSizeError as error:
            self.dims.fix_one_of(error.symbols)
            raise
        self.dims.learn_from(self.program.guards[known:])
        base = self.program.nodes[-1].base_name
        if isinstance(result, Value) and (origin := self._origin_of(base, args)):
            self._origins[result] = origin
        return result

    def add(self, name: str, args: Sequence[Any], declared: Sequence[Declared | None]) -> list[Any]:
        """A call as `names` has named it, and its results in the declared dtypes."""
        if "." not in name:
            return [self._number(name, *args)]
        args = list(map_leaves(self._as_tensor, tuple(args), Ratio))
        if has_operator(name):
            args = self._with_dtypes(name, args, next(iter(declared), None))
            name, args = self._off_the_host(name, args)
        results = list(leaves(self.call(name, *args), Value))
        if len(results) != len(declared) or None in declared:
            raise FileError(f"it is damaged: {name} has {len(results)} results, not {declared}")
        first, *others = zip(results, filter(None, declared), strict=True)
        self._check_sizes(name, *first)
        if name == "et_vk.linear_q8ta_q8csw.default" and not first[1].dtype.is_floating_point:
            raise UnsupportedError(
                f"the exporter has declared the float result of {name} as {first[1].dtype}; "
                "give that layer a bias, or quantize its output"
            )
        return [self.converted(value, wanted.dtype) for value, wanted in (first, *others)]

    def converted(self, value: Value, dtype: ScalarType) -> Value:
        """A delegate computes int64 as int32, so the same tensor goes back and forth."""
        if value.dtype is dtype:
            return value
        converted: Value
        if (value.dtype, dtype) == (ScalarType.Long, ScalarType.Int):
            converted = self._narrow.get(value) or self.call("wgvk.to_int32", value)
        else:
            converted = self.call("aten._to_copy", value, dtype)
        if (value.dtype, dtype) == (ScalarType.Int, ScalarType.Long):
            self._narrow[converted] = value
        return converted

    def item(self, tensor: Value) -> Any:
        """The number in a tensor of one element."""
        element: Value = self.call("aten.view", tensor, ())
        if tensor in self.program.constants and tensor.dtype is not ScalarType.BFloat16:
            return self.program.constants[tensor].item()
        origin = self._origins.get(tensor)
        if not origin or origin.input.dtype.is_floating_point:
            return element
        known = [size for size in self._tensors if self.program.readings[str(size)] == origin]
        if not known:
            name = f"number{len(self.program.readings)}"
            known = [self.program.symbol(name, 0, 0, LARGEST_READING)]
            self.program.readings[name], self._tensors[known[0]] = origin, element
        return known[0]

    def _number(self, name: str, *args: Any) -> Any:
        if name == "sym_size":
            return args[0].sizes[args[1]]
        if name == "sym_numel":
            return args[0].meta.numel
        if name == "item":
            return self.item(*args)
        if name == "select_as_symint":
            return self.item(self.call("aten.select.int", *args))
        assert is_arithmetic(name)
        if not any(isinstance(arg, Value) for arg in args):
            return calculate(name, *args)
        on_tensors = {
            "floordiv": "floor_divide",
            "mod": "remainder.Tensor",
            "truediv": "div.Tensor",
            "pow": "pow.Tensor_Tensor",
            **{name: name for name in ("neg", "floor", "ceil", "round", "trunc")},
        }
        operands = map_leaves(self._as_tensor, args, Ratio)
        return self.call(f"aten.{on_tensors.get(name, f'{name}.Tensor')}", *operands)

    def _as_tensor(self, ratio: Ratio) -> Value:
        parts = (self.call("aten.scalar_tensor", size, ScalarType.Float) for size in ratio)
        quotient: Value = self.call("aten.div.Tensor", *parts)
        return quotient

    def _with_dtypes(self, name: str, args: list[Any], declared: Declared | None) -> list[Any]:
        """A delegate drops dtype arguments, and an out variant drops those of a factory."""
        parameters = list(get_operator(name).signature.parameters)
        if name.startswith(("aten.", "dim_order_ops.")) and "dtype" in parameters and declared:
            return [*args[: parameters.index("dtype")], declared.dtype]
        for at, parameter in enumerate(parameters[: len(args)]):
            if parameter.endswith("dtype") and type(args[at]) is int:
                args[at] = dtype_numbered(args[at])
        return args

    def _off_the_host(self, name: str, args: list[Any]) -> tuple[str, list[Any]]:
        """Leaves a number in its tensor where that will do, so that no run is encoded anew."""
        parameters = list(get_operator(name).signature.parameters)
        if "start_pos" in parameters[: len(args)]:
            at = parameters.index("start_pos")
            args[at] = self._tensors.get(args[at], args[at])
        if name.split(".")[1] in _TAKE_NUMBERS:  # which may also be negative
            args[:2] = [self._tensors.get(x, x) if isinstance(x, Expr) else x for x in args[:2]]
        if name == "aten.slice_copy.Tensor" and self.program.placements is None:
            x, dim, start, end, step = args
            first = self._tensors.get(start)
            if first and step == 1 and isinstance(end, Expr) and not self._is_read(end - start):
                return "aten.index_select", [x, dim, positions(self.call, first, end - start)]
        return name, args

    def _is_read(self, size: Size) -> bool:
        return any(atom.text in self.program.readings for atom in symbols_in(size))

    def _origin_of(self, base: str, args: Sequence[Any]) -> Reading | None:
        origin = self._origins.get(args[0]) if args and isinstance(args[0], Value) else None
        if origin and base in ("select", "select_copy") and args[0].meta.is_static:
            x, dim, index = args
            if isinstance(index, int) and math.prod(x.sizes[:dim]) == 1:
                inner = x.meta.numel // x.sizes[dim]
                return origin._replace(position=origin.position + index % x.sizes[dim] * inner)
        is_same = base in _COPIES and self.program.nodes[-1].outputs[0].dtype.itemsize >= 4
        return (
            origin if is_same and self.program.nodes[-1].outputs[0].dtype.wgsl[0] == "i" else None
        )

    def _check_sizes(self, name: str, value: Value, declared: Declared) -> None:
        if self.program.examples:
            return
        numel, most = int(value.meta.numel), math.prod(declared.sizes)
        if numel > most or (numel < most and not declared.is_dynamic):
            raise FileError(
                f"it is damaged: {name} gives {value}, where it expects sizes {declared.sizes}"
            )
