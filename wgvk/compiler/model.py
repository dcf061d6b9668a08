"""Model: a compiled Program that is called like the module that it came from."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from wgvk.compiler.lowering import lower
from wgvk.compiler.program import Program, Value
from wgvk.compiler.signature import Signature
from wgvk.errors import StateError
from wgvk.gpu.context import Context
from wgvk.gpu.staging import StagingBuffer
from wgvk.graph.config import GraphConfig
from wgvk.graph.graph import ComputeGraph
from wgvk.layout.meta import GPUMemoryLayout, StorageType
from wgvk.layout.symbolic import Expr
from wgvk.tensor.copy import copy_
from wgvk.tensor.host import is_torch_tensor, to_numpy, to_torch
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import map_leaves


class Model:
    """A model on the GPU, from `wgvk.compile`. Any number of threads may call it.

    Attributes:
        program: The Program, after the passes.
    """

    def __init__(
        self,
        program: Program,
        context: Context,
        rebuild: Callable[[Any], Any] | None = None,
        config: GraphConfig | None = None,
    ) -> None:
        self.program, self._rebuild = program, rebuild
        self._signature = Signature(program)
        self._lock = threading.Lock()
        graph = lower(program, context, config)
        self._graph: ComputeGraph | None = graph
        self._inputs, self._outputs = (
            [(graph.get_tensor(value), graph.get_staging(staging)) for value, staging in side]
            for side in (graph.inputs(), graph.outputs())
        )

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
        on_gpu = any(isinstance(x, vTensor) for x in inputs)
        convert = to_torch if any(is_torch_tensor(x) for _, x in named) else to_numpy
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
            graph.execute(fetch_outputs=not on_gpu)
            outputs = iter(
                [
                    _on_gpu(y) if on_gpu else convert(_read(y, staging), y.dtype)
                    for y, staging in self._outputs
                ]
            )
            result = map_leaves(graph.symbols.evaluate, self.program.result, Expr)
        result = map_leaves(lambda _: next(outputs), result, Value)
        return self._rebuild(result) if self._rebuild else result

    def close(self) -> None:
        """Frees the GPU memory now. Dropping the last reference does the same."""
        with self._lock:
            if self._graph:
                self._graph.close()
            self._graph, self._inputs, self._outputs = None, [], []

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(tensor: vTensor, staging: StagingBuffer) -> Any:
    array = np.empty(tensor.sizes, tensor.dtype.numpy)
    staging.read(array)
    return array


def _on_gpu(tensor: vTensor) -> vTensor:
    storage, layout = StorageType.BUFFER, GPUMemoryLayout.TENSOR_WIDTH_PACKED
    return copy_(
        vTensor(tensor.sizes, tensor.dtype, storage, layout, context=tensor.context), tensor
    )
