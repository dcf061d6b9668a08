"""The tables of .pte and .ptd files and of the Vulkan delegate, as far as wgvk reads them."""

from wgvk.layout.dtypes import ScalarType, convert_dtype, dtype_numbered
from wgvk.pte.tables import Table, blob, child, children, item, number, numbers, text, union

_VULKAN_DTYPES = ("bool", "uint8", "int8", "int32", "float16", "float32", "float64", "int64")


class Null(Table):
    value = None


class Int(Table):
    value = number(0, "q")


class Bool(Table):
    value = number(0, "?", False)


class Double(Table):
    value = number(0, "d", 0.0)


class String(Table):
    value = text(0)


class Ints(Table):
    items = numbers(0, "i8")


class Doubles(Table):
    items = numbers(0, "f8")


class Bools(Table):
    items = numbers(0, "?")


class References(Table):
    """The numbers of other values, with -1 for None."""

    items = numbers(0, "i4")


class IntReferences(References):
    items = numbers(0, "i8")


class Segment(Table):
    offset, size = number(0, "Q"), number(1, "Q")


class NamedData(Table):
    key, segment = text(0), number(1, "I")


class Subsegment(Table):
    segment, offsets = number(0, "I"), numbers(1, "u8")


class Bytes(Table):
    data = blob(0)


class AllocationInfo(Table):
    memory_id, low, high = number(0, "I"), number(1, "I"), number(2, "I")

    @property
    def offset(self) -> int:
        return int(self.high << 32 | self.low)


class TensorInfo(Table):
    mutable_segment, name, is_external = number(0, "Q"), text(1), number(2, "b")


class Tensor(Table):
    scalar_type, sizes, dim_order = number(0, "b"), numbers(2, "i4"), numbers(3, "u1")
    data_index, allocation = number(5, "I"), child(6, AllocationInfo)
    is_dynamic, info = number(8, "b"), child(9, TensorInfo)

    @property
    def dtype(self) -> ScalarType:
        return dtype_numbered(self.scalar_type)


class EValue(Table):
    content = union(
        0, Null, Int, Bool, Double, Tensor, String, IntReferences, Doubles, Bools, *[References] * 2
    )


class KernelCall(Table):
    operator, args = number(0, "i"), numbers(1, "i4")


class DelegateCall(Table):
    delegate, args = number(0, "i"), numbers(1, "i4")


class MoveCall(Table):
    source, target = number(0, "i"), number(1, "i")


class JumpCall(Table):
    """It jumps unless the value `test` is true."""

    test, target = number(0, "i"), number(1, "i")


class FreeCall(Table):
    pass


class Instruction(Table):
    call = union(0, KernelCall, DelegateCall, MoveCall, JumpCall, FreeCall)


class Chain(Table):
    instructions = children(2, Instruction)


class Operator(Table):
    name, overload = text(0), text(1)


class DataReference(Table):
    is_segment, index = number(0, "b"), number(1, "I")


class CompileSpec(Table):
    key, value = text(0), blob(1)


class Delegate(Table):
    backend, data, specs = text(0), child(1, DataReference), children(2, CompileSpec)


class Containers(Table):
    inputs, outputs = text(0), text(1)


class Plan(Table):
    name, containers, values = text(0), child(1, Containers), children(2, EValue)
    inputs, outputs, chains = numbers(3, "i4"), numbers(4, "i4"), children(5, Chain)
    operators, delegates = children(6, Operator), children(7, Delegate)


class Root(Table):
    version, plans = number(0, "I"), children(1, Plan)
    inline_constants, inline_delegates = children(2, Bytes), children(3, Bytes)
    segments, constants = children(4, Segment), child(5, Subsegment)
    mutable_segments, named_data = children(6, Subsegment), children(7, NamedData)


class DataRoot(Table):
    version, segments, named_data = number(0, "I"), children(1, Segment), children(2, NamedData)


class VkTensor(Table):
    datatype, sizes, constant = number(0, "b"), numbers(1, "u4"), number(2, "i")
    storage, layout = number(4, "B", 255), number(5, "B", 255)

    @property
    def dtype(self) -> ScalarType:
        return convert_dtype(item(_VULKAN_DTYPES, self.datatype, "dtype"))


class SymInt(Table):
    value = number(0, "i")


class VkValue(Table):
    content = union(
        0, Null, Int, Double, Bool, VkTensor, Ints, Doubles, Bools, References, String, SymInt
    )


class VkCall(Table):
    name, args = text(1), numbers(2, "i4")


class VkBytes(Table):
    offset, length, key = number(0, "Q"), number(1, "Q"), text(2)


class VkGraph(Table):
    version, calls, values = text(0), children(1, VkCall), children(2, VkValue)
    inputs, outputs, constants = numbers(3, "u4"), numbers(4, "u4"), children(5, VkBytes)
