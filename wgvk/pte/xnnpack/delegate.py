"""Adds one call of an XNNPACK delegate to a Program."""

from collections.abc import Iterator, Sequence

from wgvk.compiler.program import Value
from wgvk.errors import FileError
from wgvk.pte import schema
from wgvk.pte.tables import item
from wgvk.pte.value_table import Frame
from wgvk.pte.versions import TOO_NEW
from wgvk.pte.xnnpack import elementwise, images, products, views  # noqa: F401 (they register)
from wgvk.pte.xnnpack.blob import Blob
from wgvk.pte.xnnpack.entries import Entry
from wgvk.pte.xnnpack.registry import TRANSLATIONS
from wgvk.pte.xnnpack.tensors import arranged, plain
from wgvk.pte.xnnpack.values import Values

_INPUT, _OUTPUT = 0x1, 0x2


def unsupported_nodes(blob: Blob) -> Iterator[str]:
    """The nodes that are newer than wgvk, each with what to do."""
    for node in blob.graph.nodes:
        if node.kind not in TRANSLATIONS:
            yield f"the XNNPACK node {node.kind}; {TOO_NEW}"
        elif flags := node.fields.flags & ~TRANSLATIONS[node.kind].flags:
            yield f"the XNNPACK node {node.kind} with the flags {flags:#x}; {TOO_NEW}"


def add_delegate(outer: Frame, blob: Blob, args: Sequence[int]) -> None:
    """Runs the delegate on `args` of the method's frame. It sees their dims in memory order."""
    values, calls, source = Values(outer.calls, blob), outer.calls, outer.calls.source
    for entry, number, tensor in _arguments(outer, values, args, _INPUT):
        value = outer.get(number)
        if not isinstance(value, Value) or (entry.affine and value.dtype is not entry.dtype):
            raise FileError(f"it is damaged: a delegate gets {value} for a tensor of {entry.dtype}")
        given = plain(calls.converted(value, entry.dtype), entry.affine)
        values.current[entry.tensor.id] = given.transposed(tensor.dim_order)
        values.is_static &= not tensor.is_dynamic
    for at, node in enumerate(blob.graph.nodes):
        calls.source = f"{source}, node {at} ({node.kind}) of its XNNPACK delegate"
        y = TRANSLATIONS[node.kind].function(values, node.fields)
        values.set(node.fields.output, elementwise.limited(values, y, node.limits))
    calls.source = f"{source}, a result of its XNNPACK delegate"
    for entry, number, tensor in _arguments(outer, values, args, _OUTPUT):
        y = values.get(entry.tensor.id, may_be_scalar=not tensor.sizes)
        if y.order and not tensor.sizes:
            y = plain(calls.call("aten.view", y.value, ()))
        value = arranged(calls.call, y, tuple(tensor.dim_order))
        outer.set(number, calls.converted(value, tensor.dtype))
    if not all(outer.has_contents(number) for number in args if outer.declared(number)):
        raise FileError(
            "it is damaged, or the exporter went wrong: an XNNPACK delegate does not write one of "
            "its results"
        )


def _arguments(
    outer: Frame, values: Values, args: Sequence[int], flag: int
) -> Iterator[tuple[Entry, int, schema.Tensor]]:
    """The inputs or the outputs, each with its number in the method and what that says of it."""
    for entry in values.entries.values():
        if entry.tensor.flags & flag:
            number = item(args, entry.tensor.argument, "a delegate's argument")
            tensor = outer.entry(number)
            if not isinstance(tensor, schema.Tensor):
                raise FileError("it is damaged: an argument of an XNNPACK delegate is no tensor")
            yield entry, number, tensor
