"""The table of values that a ComputeGraph's nodes refer to by number."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from wgvk.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, StateError
from wgvk.layout.dtypes import ScalarType, ScalarTypeLike, convert_dtype
from wgvk.layout.meta import GPUMemoryLayout, StorageType, TensorMeta, as_sizes
from wgvk.layout.symbolic import Size, Symbols, symbol
from wgvk.runtime.host import as_host
from wgvk.runtime.prepack import TensorRef
from wgvk.tensor.staging_buffer import StagingBuffer
from wgvk.tensor.vtensor import vTensor

ValueRef = int
kDummyValueRef: ValueRef = -1
_INT32 = range(-(1 << 31), 1 << 31)


class IOValueRef(NamedTuple):
    """An input or output of a graph, and its staging buffer or `kDummyValueRef`."""

    value: ValueRef
    staging: ValueRef


class TypeTag(IntEnum):
    """The kinds of value."""

    NONE = 0
    INT = 1
    DOUBLE = 2
    BOOL = 3
    TENSOR = 4
    STAGING = 5
    TENSORREF = 6
    INTLIST = 7
    DOUBLELIST = 8
    BOOLLIST = 9
    VALUELIST = 10
    STRING = 11
    SYMINT = 12


_SCALAR_TAGS = {bool: TypeTag.BOOL, int: TypeTag.INT, float: TypeTag.DOUBLE}
_LIST_TAGS = {bool: TypeTag.BOOLLIST, int: TypeTag.INTLIST, float: TypeTag.DOUBLELIST}


def _python_scalar(value: Any) -> tuple[type, Any]:
    value = value.item() if isinstance(value, np.generic) else value
    for kind in _SCALAR_TAGS:
        if isinstance(value, kind):
            return kind, value
    raise ArgumentTypeError(f"a scalar is an int, a float or a bool, not {value!r}")


type _Method[T] = Callable[[ValueTable, ValueRef], T]


def _documented[T](method: _Method[T], doc: str) -> _Method[T]:
    method.__doc__ = doc
    return method


def _getter(tag: TypeTag) -> _Method[Any]:
    convert: Callable[[Any], Any] = list if tag.name.endswith("LIST") else lambda value: value
    doc = f"The value, which must be of kind {tag.name}."
    return _documented(lambda table, ref: convert(table._get(ref, tag)), doc)


def _tester(tag: TypeTag) -> _Method[bool]:
    doc = f"Whether the value is of kind {tag.name}."
    return _documented(lambda table, ref: table.get_val_type(ref) is tag, doc)


def _tensor_property(name: str) -> _Method[Any]:
    doc = getattr(vTensor, name).__doc__
    return _documented(lambda table, ref: getattr(table.get_tensor(ref), name), doc)


class ValueTable:
    """Adds values, hands them back by kind, and answers questions about tensors."""

    def __init__(self) -> None:
        self.symbols = Symbols()
        self._values: list[tuple[TypeTag, Any]] = []
        self._closed = False

    def close(self) -> None:
        """Lets go of all values."""
        self._values, self._closed = [], True

    def _add(self, tag: TypeTag, value: Any) -> ValueRef:
        self._check_open()
        self._values.append((tag, value))
        return len(self._values) - 1

    def _get(self, ref: ValueRef, *tags: TypeTag) -> Any:
        tag = self.get_val_type(ref)
        if tag not in tags:
            wanted = " or ".join(tag.name for tag in tags)
            raise ArgumentTypeError(f"value {ref} is of kind {tag.name}, and {wanted} is needed")
        return None if tag is TypeTag.NONE else self._values[ref][1]

    def _check_open(self) -> None:
        if self._closed:
            raise StateError("this graph has been closed")

    def add_none(self) -> ValueRef:
        """Adds None, for an optional argument."""
        return self._add(TypeTag.NONE, None)

    def add_scalar(self, value: bool | int | float) -> ValueRef:
        """Adds a number, or a ScalarType for an operator's dtype argument."""
        kind, value = _python_scalar(value)
        return self._add(_SCALAR_TAGS[kind], value)

    def add_scalar_list(self, values: Iterable[bool | int | float]) -> ValueRef:
        """Adds a list of numbers. It is a list of floats if any of them is one."""
        if not isinstance(values, Iterable):
            raise ArgumentTypeError(f"add_scalar_list takes a list, not {values!r}")
        scalars = [_python_scalar(value) for value in values]
        kind = max((kind for kind, _ in scalars), key=list(_LIST_TAGS).index, default=int)
        return self._add(_LIST_TAGS[kind], tuple(kind(value) for _, value in scalars))

    def add_value_list(self, refs: Iterable[ValueRef]) -> ValueRef:
        """Adds a list of other values."""
        refs = tuple(refs)
        for ref in refs:
            self.get_val_type(ref)
        return self._add(TypeTag.VALUELIST, tuple(map(operator.index, refs)))

    def add_string(self, text: str) -> ValueRef:
        """Adds a string."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"add_string takes a str, not {text!r}")
        return self._add(TypeTag.STRING, text)

    def add_symint(self, value: int) -> ValueRef:
        """Adds an int32 that can change between runs without a shader being compiled."""
        name = f"symint{len(self._values)}"
        self._set_int32(name, value)
        return self._add(TypeTag.SYMINT, symbol(name, _INT32[0], _INT32[-1]))

    def set_symint(self, ref: ValueRef, value: int) -> None:
        """Changes a symbolic integer. The next run sees the new value."""
        self._set_int32(str(self.get_symint(ref)), value)

    def read_symint(self, ref: ValueRef) -> int:
        """The current value of a symbolic integer."""
        return self.symbols.evaluate(self.get_symint(ref))

    def _set_int32(self, name: str, value: int) -> None:
        kind, value = _python_scalar(value)
        if kind is float or value not in _INT32:
            raise ArgumentError(f"a symbolic integer is an int32, which {value} is not")
        self.symbols.update({name: int(value)})

    def add_tensorref(
        self, sizes: Any, dtype: ScalarTypeLike | None = None, data: Any = None
    ) -> ValueRef:
        """Adds constant data: `add_tensorref(array)`, or `add_tensorref(sizes, dtype, array)`.

        The array is not copied. It is read by `prepack`.
        """
        host = as_host(sizes if dtype is None else data, "a TensorRef's data")
        if dtype is not None:
            meta = TensorMeta(as_sizes(sizes), convert_dtype(dtype))
            if host.dtype.numpy != meta.dtype.numpy:
                raise ArgumentTypeError(f"the data is {host.dtype}, not {meta.dtype}")
            if host.array.size != meta.numel:
                raise ArgumentError(f"{host.array.size} elements are not sizes {list(meta.sizes)}")
            host = host._replace(
                array=host.array.reshape(tuple(map(int, meta.sizes))), dtype=meta.dtype
            )
        return self._add(TypeTag.TENSORREF, TensorRef(host))

    def get_val_type(self, ref: ValueRef) -> TypeTag:
        """The kind of a value."""
        self._check_open()
        if isinstance(ref, bool) or not hasattr(ref, "__index__") or isinstance(ref, np.ndarray):
            hint = "; pass its .value or its .staging" if isinstance(ref, IOValueRef) else ""
            raise ArgumentTypeError(f"expected a ValueRef, not {type(ref).__name__}{hint}")
        if not kDummyValueRef <= operator.index(ref) < len(self._values):
            raise OutOfRangeError(f"this graph has no value {ref}; it has {len(self._values)}")
        return TypeTag.NONE if ref == kDummyValueRef else self._values[ref][0]

    get_tensor: ClassVar[_Method[vTensor]] = _getter(TypeTag.TENSOR)
    get_tref: ClassVar[_Method[TensorRef]] = _getter(TypeTag.TENSORREF)
    get_staging: ClassVar[_Method[StagingBuffer]] = _getter(TypeTag.STAGING)
    get_int: ClassVar[_Method[int]] = _getter(TypeTag.INT)
    get_double: ClassVar[_Method[float]] = _getter(TypeTag.DOUBLE)
    get_bool: ClassVar[_Method[bool]] = _getter(TypeTag.BOOL)
    get_string: ClassVar[_Method[str]] = _getter(TypeTag.STRING)
    get_int_list: ClassVar[_Method[list[int]]] = _getter(TypeTag.INTLIST)
    get_double_list: ClassVar[_Method[list[float]]] = _getter(TypeTag.DOUBLELIST)
    get_bool_list: ClassVar[_Method[list[bool]]] = _getter(TypeTag.BOOLLIST)
    get_value_list: ClassVar[_Method[list[ValueRef]]] = _getter(TypeTag.VALUELIST)
    get_symint: ClassVar[_Method[Size]] = _getter(TypeTag.SYMINT)

    val_is_none = _tester(TypeTag.NONE)
    val_is_tensor = _tester(TypeTag.TENSOR)
    val_is_tref = _tester(TypeTag.TENSORREF)
    val_is_staging = _tester(TypeTag.STAGING)
    val_is_int = _tester(TypeTag.INT)
    val_is_double = _tester(TypeTag.DOUBLE)
    val_is_bool = _tester(TypeTag.BOOL)
    val_is_string = _tester(TypeTag.STRING)
    val_is_int_list = _tester(TypeTag.INTLIST)
    val_is_double_list = _tester(TypeTag.DOUBLELIST)
    val_is_bool_list = _tester(TypeTag.BOOLLIST)
    val_is_value_list = _tester(TypeTag.VALUELIST)
    val_is_symint = _tester(TypeTag.SYMINT)

    numel_of: ClassVar[_Method[int]] = _tensor_property("numel")
    strides_of: ClassVar[_Method[tuple[int, ...]]] = _tensor_property("strides")
    dim_order_of: ClassVar[_Method[tuple[int, ...]]] = _tensor_property("dim_order")
    storage_type_of: ClassVar[_Method[StorageType]] = _tensor_property("storage_type")
    packed_dim_of: ClassVar[_Method[int]] = _tensor_property("packed_dim")
    logical_limits_of: ClassVar[_Method[tuple[int, ...]]] = _tensor_property("logical_limits")
    hashed_layout_of: ClassVar[_Method[int]] = _tensor_property("hashed_layout")

    def val_is_view_of(self, view: ValueRef, base: ValueRef) -> bool:
        """Whether two tensors live in the same buffer or texture."""
        return self.get_tensor(view).is_view_of(self.get_tensor(base))

    def sizes_of(self, ref: ValueRef) -> tuple[int, ...]:
        """The current sizes of a tensor or a TensorRef."""
        return cast(vTensor, self._get(ref, TypeTag.TENSOR, TypeTag.TENSORREF)).sizes

    def dtype_of(self, ref: ValueRef) -> ScalarType:
        """The dtype of a tensor or a TensorRef."""
        return cast(vTensor, self._get(ref, TypeTag.TENSOR, TypeTag.TENSORREF)).dtype

    def dim_of(self, ref: ValueRef) -> int:
        """The rank of a tensor or a TensorRef."""
        return len(self.sizes_of(ref))

    def size_at(self, dim: int, ref: ValueRef) -> int:
        """One size. `dim` may be negative, and a dim that the tensor lacks has size 1."""
        sizes = self.sizes_of(ref)
        return sizes[dim] if -len(sizes) <= dim < len(sizes) else 1

    def is_buffer_storage(self, ref: ValueRef) -> bool:
        """Whether a tensor lives in a buffer."""
        return self.storage_type_of(ref) is StorageType.BUFFER

    def concat_dim_of(self, ref: ValueRef) -> int:
        """The dim, counted from the last, along which a texture stacks its batches."""
        return self.get_tensor(ref).axis_map[3]

    def estimate_memory_layout_of(self, ref: ValueRef) -> GPUMemoryLayout:
        """The layout that has a tensor's packed dim."""
        return self.get_tensor(ref).estimate_memory_layout()

    def extract_scalar(self, ref: ValueRef, kind: Callable[[Any], Any] | None = None) -> Any:
        """An int, float or bool, converted by `kind` if that is given."""
        value = self._get(ref, *_SCALAR_TAGS.values())
        return kind(value) if kind else value

    def extract_optional_scalar(
        self, ref: ValueRef, kind: Callable[[Any], Any] | None = None
    ) -> Any:
        """Like `extract_scalar`, and None for None."""
        return None if self.val_is_none(ref) else self.extract_scalar(ref, kind)

    def extract_string(self, ref: ValueRef) -> str:
        """A string."""
        return self.get_string(ref)

    def unpack(self, ref: ValueRef) -> Any:
        """A value as an operator's argument: a vTensor, a TensorRef, a scalar or a tuple."""
        value = self._get(ref, *(tag for tag in TypeTag if tag is not TypeTag.STAGING))
        return tuple(map(self.unpack, value)) if self.val_is_value_list(ref) else value
