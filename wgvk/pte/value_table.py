"""A numbered table of values, which both a method and a Vulkan delegate run their calls on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from wgvk.compiler.program import Value
from wgvk.errors import FileError
from wgvk.pte import schema
from wgvk.pte.calls import Calls, Declared
from wgvk.pte.container import checked_sizes
from wgvk.pte.tables import Table, item

_TENSORS = (schema.Tensor, schema.VkTensor)
_CACHES = {
    "llama.update_cache.default": (1,),
    "llama.update_cache_with_indices.default": (1,),
    "sdpa_with_kv_cache": (3, 4),
}


class Frame(ABC):
    """`current` maps the number of a value to what it is in the Program at this point."""

    def __init__(self, calls: Calls, values: Sequence[schema.EValue | schema.VkValue]) -> None:
        self.calls, self.program, self._values = calls, calls.program, values
        self.current: dict[int, Any] = {}
        self.states: dict[int, Value] = {}

    @abstractmethod
    def first_value(self, number: int, tensor: Any) -> Value:
        """A tensor that is read before anything has written it."""

    def has_contents(self, number: int) -> bool:
        """Whether a value is known to be no call's result from here on."""
        return number in self.current

    def entry(self, number: int) -> Table:
        return item(self._values, number, "value").content

    def declared(self, number: int) -> Declared | None:
        entry = self.entry(number)
        if not isinstance(entry, _TENSORS):
            return None
        is_dynamic = isinstance(entry, schema.Tensor) and bool(entry.is_dynamic)
        return Declared(checked_sizes(entry.sizes), entry.dtype, is_dynamic)

    def members(self, number: int) -> list[int]:
        """The numbers in a list of values, or else `number` alone."""
        entry = self.entry(number)
        return entry.items if isinstance(entry, schema.References) else [number]

    def get(self, number: int) -> Any:
        """A value as an operator's argument."""
        if number in self.current:
            return self.current[number]
        entry: Any = self.entry(number)
        if isinstance(entry, _TENSORS):
            self.current[number] = self.first_value(number, entry)
            return self.current[number]
        if isinstance(entry, schema.References):
            if any(n >= 0 and isinstance(self.entry(n), schema.References) for n in entry.items):
                raise FileError("it is damaged: a list holds a list")
            return tuple(None if n == -1 else self.get(n) for n in entry.items)
        return tuple(entry.items) if hasattr(entry, "items") else entry.value

    def set(self, number: int, value: Any) -> None:
        self.current[number] = value

    def run(self, name: str, args: Sequence[int], outputs: Sequence[int]) -> None:
        """Adds one call."""
        if name == "sdpa_with_kv_cache":
            query, key, value, keys, values, start, _, *options = args
            self.run("llama.update_cache.default", [key, keys, start], [])
            self.run("llama.update_cache.default", [value, values, start], [])
            name, args = "llama.custom_sdpa.default", [query, keys, values, start, *options]
        outputs = [args[at] for at in changed_arguments(name)] or outputs
        results = self.calls.add(name, list(map(self.get, args)), list(map(self.declared, outputs)))
        for number, result in zip(outputs, results, strict=True):
            self.set(number, result)

    def keep_states(self) -> None:
        """Makes what has been written to the states last until the next call."""
        for number, state in self.states.items():
            new = self.current[number]
            if new.meta != state.meta:
                new = self.calls.call("aten.copy", state, new)
            if new is not state:
                self.program.update(state, new)


def changed_arguments(name: str) -> tuple[int, ...]:
    """The positions of the caches that an operator writes."""
    return _CACHES.get(name, ())
