"""Lets the results of a graph's nodes take turns in shared memory."""

from wgvk.graph.graph import ComputeGraph
from wgvk.graph.shared import best_fit
from wgvk.graph.values import ValueRef
from wgvk.layout.meta import TensorMeta


class MemoryPlan:
    """Gives each new tensor the shared object that suits it best among those that are free."""

    def __init__(self, graph: ComputeGraph) -> None:
        self._graph = graph
        self._free: list[int] = []
        self._in_use: dict[ValueRef, int] = {}

    def add(self, meta: TensorMeta) -> ValueRef:
        objects = self._graph.shared_objects
        free = ((index, objects[index]) for index in self._free)
        index = best_fit(free, meta.evaluated(self._graph.symbols))
        if index is None:
            index = len(objects)
        else:
            self._free.remove(index)
        ref = self._graph.add_described_tensor(meta, index)
        self._in_use[ref] = index
        return ref

    def release(self, ref: ValueRef) -> None:
        if ref in self._in_use:
            self._free.append(self._in_use.pop(ref))
