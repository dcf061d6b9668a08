"""Lets the results of a graph's nodes take turns in shared memory."""

from bisect import bisect, insort
from collections.abc import Mapping
from typing import NamedTuple

from wgvk.compiler.program import Value
from wgvk.graph.graph import ComputeGraph
from wgvk.graph.shared import SharedObject, best_fit
from wgvk.layout.meta import TensorMeta


class Lifetime(NamedTuple):
    """The node that writes a tensor, and the last that reads it."""

    first: int
    last: int


class MemoryPlan:
    """Gives each tensor, the largest first, the shared object that suits it best among the free.

    Attributes:
        objects: The index of each tensor's shared object.
    """

    def __init__(
        self, graph: ComputeGraph, tensors: Mapping[Value, tuple[TensorMeta, Lifetime]]
    ) -> None:
        self._shared, self._busy = graph.shared_objects, list[list[Lifetime]]()
        self.objects: dict[Value, int] = {}
        sized = [
            (key, meta.evaluated(graph.symbols), life) for key, (meta, life) in tensors.items()
        ]
        for key, meta, lifetime in sorted(sized, key=lambda entry: -int(entry[1].nbytes)):
            index = best_fit(self.free_during(lifetime).items(), meta)
            if index is None:
                index = len(self._busy)
                self._busy.append([])
                self._shared[index] = SharedObject(graph.context)
            self._shared[index].place(meta)
            insort(self._busy[index], lifetime)
            self.objects[key] = index

    def free_during(self, lifetime: Lifetime) -> dict[int, SharedObject]:
        def is_free(taken: list[Lifetime]) -> bool:
            at = bisect(taken, lifetime.last, key=lambda other: other.first)
            return not at or taken[at - 1].last < lifetime.first

        return {index: self._shared[index] for index, x in enumerate(self._busy) if is_free(x)}
