"""Runs one lowered Program: arguments in, one submit, results out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from wgvk.compiler.lowering import lower
from wgvk.compiler.program import Program, Value
from wgvk.compiler.residents import Residents
from wgvk.gpu.memory import Allocation
from wgvk.gpu.staging import StagingBuffer
from wgvk.layout.dtypes import Array
from wgvk.layout.symbolic import Expr
from wgvk.model.gradients import needing_gradients, refuse_writes, without_gradient
from wgvk.model.out_arguments import Given, check_changeable, destinations
from wgvk.model.signature import Signature
from wgvk.tensor import foreign
from wgvk.tensor.copy import copy_
from wgvk.tensor.host import is_torch_tensor, new_torch_tensor, to_numpy
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import leaves, map_leaves


class Runner:
    """One thread at a time may call it."""

    def __init__(self, program: Program, residents: Residents) -> None:
        self.program, self.signature = program, Signature(program)
        self.graph, self._commit = lower(program, residents)
        self.inputs, self.outputs = (
            [(self.graph.get_tensor(x), self.graph.get_staging(staging)) for x, staging in side]
            for side in (self.graph.inputs(), self.graph.outputs())
        )
        self._updated = [
            program.inputs.index(x) for x in program.updates if x not in program.states
        ]
        self._returns_sizes = any(True for _ in leaves(program.result, Expr))

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        out = None
        if "out" in kwargs and "out" not in self.program.parameters:
            out, kwargs = kwargs["out"], {name: x for name, x in kwargs.items() if name != "out"}
        named, graph = self.signature.flatten(args, kwargs), self.graph
        inputs, sizes = self.signature.check(named)
        take: Callable[[vTensor, StagingBuffer], Any]
        if stays_on_gpu := any(isinstance(x, vTensor) for x in inputs):
            is_own = any(isinstance(x, vTensor) for _, x in named)
            take = _as_vtensor if is_own else _as_device_tensor
        else:
            take = _as_torch if any(is_torch_tensor(x) for _, x in named) else _as_array
        graph.symbols.update(sizes)
        places: list[Given] = []
        if out is not None:
            places = destinations(out, self.program.result, [tensor for tensor, _ in self.outputs])
            take = partial(_into, iter(places))
        for at in self._updated:
            check_changeable(at, named, inputs, places)
        recorded = needing_gradients(x for _, x in named)
        if places or self._updated:
            refuse_writes(recorded + needing_gradients(x for x, _ in places))
        for (tensor, staging), given in zip(self.inputs, inputs, strict=True):
            graph.fit_staging(staging)
            if isinstance(given, vTensor):
                staging.flush()  # or a failed call's data would arrive on top of this
                copy_(tensor, given)
            else:
                staging.write(given.array)
        graph.execute(fetch_outputs=not stays_on_gpu)
        graph.context.queue.enqueue(self._commit)
        outputs = iter(self.outputs)
        result = map_leaves(
            lambda _: without_gradient(take(*next(outputs)), recorded), self.program.result, Value
        )
        for at, (tensor, _) in zip(self._updated, outputs, strict=True):
            _write(named[at][1], tensor)
        if stays_on_gpu or out is not None:
            graph.context.queue.flush()  # other code on the device may use the results next
        return map_leaves(graph.symbols.evaluate, result, Expr) if self._returns_sizes else result

    @property
    def has_effects(self) -> bool:
        """Whether a call changes a state or an input."""
        return bool(self.program.updates)


def _into(places: Iterator[Given], tensor: vTensor, staging: StagingBuffer) -> Any:
    item, dest = next(places)
    if isinstance(dest, vTensor):
        _write(item, tensor)
    else:
        staging.read(dest.array)
    return item


def _write(dest: Any, tensor: vTensor) -> None:
    if foreign.bridge and foreign.bridge.owns(dest):
        dest.copy_(foreign.bridge.copy_of(tensor))
    else:
        copy_(dest, tensor)


def _read(tensor: vTensor, staging: StagingBuffer) -> Array:
    array = np.empty(tensor.sizes, tensor.dtype.numpy)
    staging.read(array)
    return array


def _as_array(tensor: vTensor, staging: StagingBuffer) -> Any:
    return to_numpy(_read(tensor, staging), tensor.dtype)


def _as_torch(tensor: vTensor, staging: StagingBuffer) -> Any:
    result, elements = new_torch_tensor(tensor.sizes, tensor.dtype)
    staging.read(elements)
    return result


def _as_vtensor(tensor: vTensor, staging: StagingBuffer) -> Any:
    meta = tensor.meta
    return copy_(vTensor.over(Allocation.recycled(tensor.context, meta), meta), tensor)


def _as_device_tensor(tensor: vTensor, staging: StagingBuffer) -> Any:
    assert foreign.bridge
    return foreign.bridge.copy_of(tensor)
