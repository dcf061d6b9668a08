"""Adds one call of a Vulkan delegate to a Program."""

from collections.abc import Iterable, Sequence
from typing import Any

from wgvk.compiler.program import Placement, Value
from wgvk.errors import FileError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.meta import GPUMemoryLayout, StorageType
from wgvk.pte import schema
from wgvk.pte.calls import Declared
from wgvk.pte.container import Blob, Container
from wgvk.pte.names import delegated_name
from wgvk.pte.value_table import Frame, changed_arguments

_PREPACK = "et_vk.prepack.default"
_UNSET = 255


class DelegateFrame(Frame):
    """Runs the delegate on `args` of the method's frame, `outer`: its inputs, then its outputs."""

    def __init__(self, outer: Frame, container: Container, blob: Blob, args: Sequence[int]) -> None:
        super().__init__(outer.calls, blob.graph.values)
        self._container, self._blob, graph = container, blob, blob.graph
        self._chain = [(str(delegated_name(call.name)), call.args) for call in graph.calls]
        self._prepacked = {args[-1]: args[0] for name, args in self._chain if name == _PREPACK}
        spare = len(args) - len(graph.inputs)
        surplus = graph.outputs[: max(len(graph.outputs) - spare, 0)]
        fresh = next((n for n, x in enumerate(args[::-1]) if outer.has_contents(x)), len(args))
        first = len(args) - min(max(fresh, len(graph.outputs)), spare)
        given, returned = args[:first], args[first:]
        outputs = self._results(outer, graph.outputs[len(surplus) :], returned)
        updates = self._find_updates(surplus)
        self._mutable = {*updates, *self._written()}

        for inner, number in zip(graph.inputs, self._used(outer, given), strict=True):
            self._receive(inner, outer.get(number))
        source = self.calls.source
        for at, (name, (*arguments, last)) in enumerate(self._chain):
            self.calls.source = f"{source}, call {at} of its delegate"
            if name != _PREPACK or (
                self.program.placements is not None and last not in self._mutable
            ):
                self.run(name, arguments, self.members(last))
        for inner, number in zip(outputs, returned, strict=True):
            value, declared = self.get(inner), outer.declared(number)
            if declared and not isinstance(value, Value):
                value = self.calls.call("aten.full", declared.sizes, value, declared.dtype)
            outer.set(number, self.calls.converted(value, declared.dtype) if declared else value)
        self.current |= {state: self.get(new) for state, new in updates.items() if self.get(state)}
        self.keep_states()

    def first_value(self, number: int, tensor: schema.VkTensor) -> Value:
        source = self.entry(self._prepacked.get(number, number))
        if not isinstance(source, schema.VkTensor) or source.constant < 0:
            raise FileError(f"it is damaged: a delegate reads its value {number} before writing it")
        array = self._container.delegate_constant(self._blob, source)
        if number in self._mutable:
            self.states[number] = self.program.borrowed(array.copy(), source.dtype, is_state=True)
            return self.states[number]
        return self.calls.converted(self.calls.constant(array, source.dtype), tensor.dtype)

    def get(self, number: int) -> Any:
        value = super().get(number)
        # The exporter writes 1 and 1.0 as one value, whichever came first.
        is_whole = type(value) is float and value.is_integer() and abs(value) < 2**31
        return int(value) if is_whole and str(value) != "-0.0" else value

    def set(self, number: int, value: Any) -> None:
        if number in self._mutable:
            self.get(number)
        super().set(number, value)
        tensor, placements = self.entry(number), self.program.placements
        if (
            placements is not None
            and isinstance(tensor, schema.VkTensor)
            and number not in self._mutable
        ):
            storage = self._choice(tensor.storage, "storage_type_override", StorageType.TEXTURE_3D)
            width = GPUMemoryLayout.TENSOR_WIDTH_PACKED
            layout = self._choice(tensor.layout, "memory_layout_override", width)
            placements[value] = Placement(int(StorageType(storage)), layout)

    def _choice(self, own: int, spec: str, default: int) -> int:
        override = self._blob.specs.get(spec, bytes([_UNSET]))[0]
        return next(int(choice) for choice in (own, override, default) if choice != _UNSET)

    def _receive(self, number: int, value: Any) -> None:
        declared = self.declared(number)
        if not declared:
            return self.set(number, self.calls.item(value) if isinstance(value, Value) else value)
        received = self.calls.converted(value, declared.dtype)
        if self.program.placements is not None and received is value:
            received = self.calls.call("aten.clone", value)  # in place of a staging node
        self.set(number, received)

    def _used(self, outer: Frame, given: Sequence[int]) -> Sequence[int]:
        """The exporter leaves out the inputs that nothing reads, and does not say which."""
        wanted = [_kind(self.declared(number)) for number in self._blob.graph.inputs]
        if len(given) == len(wanted):
            return given

        def earliest(numbers: Iterable[int], kinds: Sequence[object]) -> list[int | None]:
            rest = iter(numbers)
            return [next((n for n in rest if _kind(outer.declared(n)) == k), None) for k in kinds]

        found = earliest(given, wanted)
        if None in found or found != earliest(given[::-1], wanted[::-1])[::-1]:
            raise UnsupportedError(
                f"a delegate takes {len(wanted)} of its {len(given)} inputs, and the file does "
                "not say which; remove the unused ones from the module"
            )
        return [number for number in found if number is not None]

    def _written(self) -> Iterable[int]:
        """The constants that a call writes."""
        for name, args in self._chain:
            for number in [args[at] for at in changed_arguments(name)] + self.members(args[-1]):
                if name != _PREPACK and self._is_constant(number):
                    yield number

    def _is_constant(self, number: int) -> bool:
        return number in self._prepacked or getattr(self.entry(number), "constant", -1) >= 0

    def _results(
        self, outer: Frame, outputs: Sequence[int], returned: Sequence[int]
    ) -> Sequence[int]:
        """The output for each argument. The exporter lists one that it returns twice only once."""
        if len(outputs) == len(returned):
            return outputs
        kinds, found = [_kind(outer.declared(number)) for number in returned], []
        for at, kind in enumerate(kinds):
            alike = [number for number in outputs if _kind(self.declared(number)) == kind]
            if len(alike) not in (1, kinds.count(kind)):
                raise UnsupportedError(
                    "a delegate returns a tensor twice, and the file does not say which; return "
                    "it, or its clone, only once"
                )
            found.append(alike[kinds[:at].count(kind) % len(alike)])
        return found

    def _find_updates(self, surplus: Sequence[int]) -> dict[int, int]:
        """The buffer that each output without an argument is the new value of.

        The file does not say. It is certain only if no other constant has those sizes.
        """
        updates: dict[int, int] = {}
        for output in surplus:
            alike = [x for x in self._prepacked if self.declared(x) == self.declared(output)]
            if len(alike) != 1 or alike[0] in updates:
                raise UnsupportedError(
                    "a delegate changes a buffer, and the file does not say which; lower it "
                    'with VulkanPartitioner({"alias_buffer_mutations": True}), or with no delegate'
                )
            updates[alike[0]] = output
        return updates


def _kind(declared: Declared | None) -> object:
    """What stays the same for a tensor on its way into a delegate."""
    return declared and (
        declared.sizes,
        declared.dtype.is_floating_point,
        declared.dtype is ScalarType.Bool,
    )
