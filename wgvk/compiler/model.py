"""Model: a compiled Program that is called like the module that it came from."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from wgvk.compiler.lowering import lower
from wgvk.compiler.program import Program, Value
from wgvk.compiler.signature import Signature
from wgvk.errors import ArgumentError, StateError
from wgvk.gpu.commands import BufferCopy
from wgvk.gpu.context import Context
from wgvk.gpu.memory import Allocation
from wgvk.gpu.staging import StagingBuffer
from wgvk.graph.config import GraphConfig
from wgvk.graph.graph import ComputeGraph
from wgvk.layout.dtypes import Array
from wgvk.layout.symbolic import Expr
from wgvk.tensor.copy import copy_, upload
from wgvk.tensor.host import HostTensor, as_host, is_torch_tensor, to_numpy, to_torch
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import leaves, map_leaves


class Model:
    """A model on the GPU, from `wgvk.compile`. Any number of threads may call it.

    Attributes:
        program: The Program, after the passes.
    """

    def __init__(
        self,
        program: Program,
        context: Context,
        precision: str | None = None,
        rebuild: Callable[[Any], Any] | None = None,
        config: GraphConfig | None = None,
    ) -> None:
        self.program, self.precision, self._rebuild = program, precision, rebuild
        self._signature = Signature(program)
        self._lock = threading.Lock()
        graph, self._states = lower(program, context, config, halves=precision == "fp16")
        self._graph: ComputeGraph | None = graph
        self._inputs, self._outputs = (
            [(graph.get_tensor(value), graph.get_staging(staging)) for value, staging in side]
            for side in (graph.inputs(), graph.outputs())
        )
        self._updated = [
            program.inputs.index(x) for x in program.updates if x not in program.states
        ]
        self._commit = [
            BufferCopy(new.allocation.buffer, old.allocation.buffer, old.allocation.nbytes)
            for old, new in self._states.values()
            if new
        ]
        self._returns_sizes = any(True for _ in leaves(program.result, Expr))
        self.reset()

    def __repr__(self) -> str:
        return f"<wgvk.Model ({self._signature}) -> {self.program.result}>"

    @property
    def graph(self) -> ComputeGraph:
        """The ComputeGraph that runs it."""
        if self._graph is None:
            raise StateError("this model has been closed")
        return self._graph

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model. It returns new vTensors if given any, else torch tensors, else arrays."""
        named = self._signature.flatten(args, kwargs)
        inputs, sizes = self._signature.check(named)
        for name, argument in (named[at] for at in self._updated):
            if not isinstance(argument, vTensor):
                role = f"{name}, which the model changes in place,"
                array = as_host(argument, role, writable=True).array
                arrays = (x.array for x in inputs if isinstance(x, HostTensor))
                if sum(np.may_share_memory(array, other) for other in arrays) > 1:
                    raise ArgumentError(f"{role} shares its memory with another input")
        if any(isinstance(x, vTensor) for x in inputs):
            take = _as_vtensor
        else:
            take = _as_torch if any(is_torch_tensor(x) for _, x in named) else _as_array
        with self._lock:
            graph = self.graph
            graph.symbols.update(sizes)
            for (tensor, staging), given in zip(self._inputs, inputs, strict=True):
                graph.fit_staging(staging)
                if isinstance(given, vTensor):
                    staging.flush()  # or a failed call's data would arrive on top of this
                    copy_(tensor, given)
                else:
                    staging.write(given.array)
            graph.execute(fetch_outputs=take is not _as_vtensor)
            # Only now, so that a call that raises leaves the state as it was.
            graph.context.queue.enqueue(self._commit)
            outputs = iter(self._outputs)
            result = map_leaves(lambda _: take(*next(outputs)), self.program.result, Value)
            for at, (tensor, _) in zip(self._updated, outputs, strict=True):
                copy_(named[at][1], tensor)
            if self._returns_sizes:
                result = map_leaves(graph.symbols.evaluate, result, Expr)
        return self._rebuild(result) if self._rebuild else result

    def reset(self) -> None:
        """Puts the buffers that calls change back to what they were when it was compiled."""
        with self._lock:
            for state, (tensor, _) in self._states.items():
                upload(HostTensor(self.program.states[state], state.dtype), tensor)

    def close(self) -> None:
        """Frees the GPU memory now. Dropping the last reference does the same."""
        with self._lock:
            if self._graph:
                self._graph.context.synchronize()
                self._graph.close()
            self._graph, self._states = None, {}
            self._inputs, self._outputs, self._commit = [], [], []

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(tensor: vTensor, staging: StagingBuffer) -> Array:
    array = np.empty(tensor.sizes, tensor.dtype.numpy)
    staging.read(array)
    return array


def _as_array(tensor: vTensor, staging: StagingBuffer) -> Any:
    return to_numpy(_read(tensor, staging), tensor.dtype)


def _as_torch(tensor: vTensor, staging: StagingBuffer) -> Any:
    return to_torch(_read(tensor, staging), tensor.dtype)


def _as_vtensor(tensor: vTensor, staging: StagingBuffer) -> Any:
    meta = tensor.meta
    return copy_(vTensor.over(Allocation.recycled(tensor.context, meta), meta), tensor)
