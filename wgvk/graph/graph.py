"""ComputeGraph: values, and the nodes that are run on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from wgvk.caches import Cache
from wgvk.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, StateError
from wgvk.gpu.allocator import check_limits
from wgvk.gpu.commands import Command
from wgvk.gpu.context import Context, context_or_default
from wgvk.gpu.queue import Recording
from wgvk.graph.config import GraphConfig
from wgvk.graph.nodes import ExecuteNode, OperatorNode
from wgvk.graph.operators import operator_node
from wgvk.graph.order import check_staging_order
from wgvk.graph.prepack import PrepackNode
from wgvk.graph.querypool import QueryPool, Timed
from wgvk.graph.staging import add_staging_to_tensor_node, add_tensor_to_staging_node
from wgvk.graph.tensors import Graph
from wgvk.graph.values import IOValueRef, TypeTag, ValueRef, kDummyValueRef
from wgvk.layout.dtypes import Array, ScalarType, convert_dtype
from wgvk.layout.meta import TensorMeta, as_sizes
from wgvk.layout.symbolic import Sizes
from wgvk.progress import tracked
from wgvk.runtime.host import HostTensor, as_host, to_numpy
from wgvk.runtime.prepack import Prepacked
from wgvk.tensor.staging_buffer import StagingBuffer
from wgvk.tensor.vtensor import vTensor

_KEPT_COMMANDS = 1 << 16  # of the runs at earlier sizes


@dataclass
class _Run:
    """The commands for one set of sizes."""

    commands: list[Command] = field(default_factory=list)
    timed: list[Timed] = field(default_factory=list)
    output_sizes: dict[StagingBuffer, tuple[int, ...]] = field(default_factory=dict)
    node_id: int = 0

    @cached_property
    def recording(self) -> Recording:
        return Recording(self.commands)


class ComputeGraph(Graph):
    """A list of GPU operations that is built once and run many times.

    Add inputs, constants, operators and outputs; call `prepare` and `prepack`; then, for each
    run, `copy_into_staging`, `execute` and `copy_from_staging`. One thread at a time may use it.
    """

    def __init__(
        self, config: GraphConfig | None = None, *, context: Context | None = None
    ) -> None:
        if not isinstance(config, GraphConfig | None):
            raise ArgumentTypeError(f"expected a GraphConfig, not {config!r}")
        super().__init__(config or GraphConfig(), context_or_default(context))
        self.prepack_nodes: list[PrepackNode] = []
        self.execute_nodes: list[ExecuteNode] = []
        self.querypool = QueryPool(self.context, self.config.enable_querypool)
        self._inputs: list[IOValueRef] = []
        self._outputs: list[IOValueRef] = []
        self._staged: dict[StagingBuffer, vTensor] = {}
        self._fetched: list[StagingBuffer] = []
        self._computed: dict[StagingBuffer, tuple[int, ...]] = {}
        self._stagings: list[StagingBuffer] = []
        self._prepared_nodes: list[ExecuteNode] = []
        self._prepacked_nodes: list[PrepackNode] | None = None
        self._needs_propagation = False
        self._runs = Cache[Hashable, _Run](16)
        self._runs_epoch = -1
        self._encoding: _Run | None = None

    def __repr__(self) -> str:
        counts = f"{len(self._inputs)} inputs, {len(self._outputs)} outputs"
        nodes = len(self.execute_nodes)
        return f"<wgvk.ComputeGraph of {nodes} nodes, {counts}, on {self.context.name}>"

    def inputs(self) -> list[IOValueRef]:
        """The inputs, in the order in which they were set."""
        return list(self._inputs)

    def outputs(self) -> list[IOValueRef]:
        """The outputs, in the order in which they were set."""
        return list(self._outputs)

    def add_input_tensor(self, *args: Any, **kwargs: Any) -> IOValueRef:
        """`add_tensor`, then `set_input_tensor`."""
        self.set_input_tensor(self.add_tensor(*args, **kwargs))
        return self._inputs[-1]

    def set_input_tensor(self, ref: ValueRef, use_staging: bool = True) -> ValueRef:
        """Makes a tensor an input, filled at this point of the run. Returns its staging buffer."""
        tensor, staging = self.get_tensor(ref), kDummyValueRef
        if use_staging:
            staging = self.add_staging(tensor.dtype, tensor.staging_buffer_numel)
            add_staging_to_tensor_node(self, staging, ref)
        self._inputs.append(IOValueRef(int(ref), staging))
        return staging if use_staging else ref

    def set_output_tensor(self, ref: ValueRef, use_staging: bool = True) -> ValueRef:
        """Makes a tensor an output, read at this point of the run. Returns its staging buffer."""
        tensor, staging = self.get_tensor(ref), kDummyValueRef
        if use_staging:
            staging = self.add_staging(tensor.dtype, tensor.staging_buffer_numel)
            add_tensor_to_staging_node(self, ref, staging)
        self._outputs.append(IOValueRef(int(ref), staging))
        return staging if use_staging else ref

    def add_staged_tensor(self, sizes: Sizes, dtype: ScalarType, is_output: bool) -> IOValueRef:
        """Adds an input or output that lives in its staging buffer, and so needs no kernel."""
        meta = TensorMeta(as_sizes(sizes), convert_dtype(dtype))
        staging = self.add_staging(dtype, self.symbols.evaluate(meta.numel))
        pair = IOValueRef(self._add_over(self.get_staging(staging).allocation, meta), staging)
        self.link_staging(self.get_staging(staging), self.get_tensor(pair.value), is_output)
        (self._outputs if is_output else self._inputs).append(pair)
        return pair

    def set_val_as_input(self, ref: ValueRef) -> None:
        """Lists any value among the inputs."""
        self.get_val_type(ref)
        self._inputs.append(IOValueRef(ref, kDummyValueRef))

    def set_val_as_output(self, ref: ValueRef) -> None:
        """Lists any value among the outputs."""
        self.get_val_type(ref)
        self._outputs.append(IOValueRef(ref, kDummyValueRef))

    def add_op(self, name: str | Callable[..., Any], args: Sequence[ValueRef]) -> None:
        """Appends an operator. `args` are its schema's arguments, then its output.

        Trailing arguments that have defaults may be left out. Several outputs are a value list,
        in which None stands for one that is not wanted. In place of a name, an operator's function
        can be given without registering it.
        """
        if isinstance(node := operator_node(self, name, args), PrepackNode):
            self.prepack_nodes.append(node)
        else:
            self.execute_nodes.append(node)

    def prepare(self) -> None:
        """Compiles the kernels and lays out memory. Call it when the graph is complete."""
        self._check_open()
        prepacked = {self.get_tensor(node.packed).allocation for node in self.prepack_nodes}
        check_staging_order(self.execute_nodes, prepacked)
        for node_id, node in enumerate(tracked(self.execute_nodes, "Compiling kernels")):
            node.node_id = node_id
            node.prepare(self)
        self._stagings = [value for tag, value in self._values if tag is TypeTag.STAGING]
        self._prepared, self._prepared_nodes = True, list(self.execute_nodes)
        self._runs.clear()

    def prepare_pipelines(self) -> None:
        """Nothing is left to do here: `prepare` has compiled them."""
        self._check_prepared("prepare_pipelines()")

    def prepack(self, shared: Prepacked | None = None) -> None:
        """Uploads the constants, and waits. A graph that has none may skip it.

        Given another graph's `constants` as `shared`, it uploads only what that one has not.
        """
        self._check_prepared("prepack()")
        self.constants = {} if shared is None else shared
        self._runs.clear()
        for prepack_node in self.prepack_nodes:
            prepack_node.encode(self)
        for node in tracked(self.execute_nodes, "Uploading weights"):
            node.prepack(self)
        self.context.synchronize()
        self._prepacked_nodes = list(self.prepack_nodes)

    def copy_into_staging(self, ref: ValueRef, data: Any, numel: int | None = None) -> None:
        """Writes an array's elements, or its first `numel`, in row-major order, unconverted."""
        staging, host = self.get_staging(ref), as_host(data, "the data")
        self._check_array(staging, host, numel)
        self.fit_staging(staging)
        staging.write(_first(host.array, numel))

    def copy_from_staging(self, ref: ValueRef, data: Any = None, numel: int | None = None) -> Any:
        """Reads into `data`, or else into a new array of the tensor's current sizes."""
        staging = self.get_staging(ref)
        if staging in self._fetched and self._computed.get(staging) != self._staged[staging].sizes:
            raise StateError(
                "this output has not been computed at these sizes; execute() comes first"
            )
        if data is None:
            tensor = self._staged.get(staging)
            shape = tensor.sizes if tensor else (staging.numel,)
            array: Array = np.empty(shape if numel is None else numel, staging.dtype.numpy)
            staging.read(array)
            return to_numpy(array, staging.dtype)
        host = as_host(data, "the destination", writable=True)
        self._check_array(staging, host, numel)
        if numel is not None and not host.array.flags.c_contiguous:
            raise ArgumentError("a destination that is filled only in part must be contiguous")
        staging.read(_first(host.array, numel))
        return data

    def resize_input(self, idx: int, new_sizes: Sequence[int]) -> None:
        """Resizes input number `idx`, which is a position among the inputs and not a ValueRef."""
        if idx not in range(len(self._inputs)):
            raise OutOfRangeError(
                f"there is no input number {idx}; the graph has {len(self._inputs)}"
            )
        self.get_tensor(self._inputs[idx].value).virtual_resize(new_sizes)
        self._needs_propagation = True

    def propagate_resize(self) -> None:
        """Resizes each node's outputs in turn."""
        self._check_open()
        self._needs_propagation = True
        for node in self.execute_nodes:
            node.trigger_resize(self)
        self._fit_tensors()
        self._needs_propagation = False

    def execute(self, fetch_outputs: bool = True) -> None:
        """Runs the nodes in one submit, and waits.

        Without `fetch_outputs`, staging buffers cross to the host only when they are read.
        """
        self._check_prepared("execute()")
        if self._needs_propagation:
            raise StateError("an input has been resized; propagate_resize() comes before execute()")
        if self._prepacked_nodes != self.prepack_nodes:
            self._check_has_no_constants()
        run, self._computed, queue = self._current_run(), {}, self.context.queue
        sends = [transfer for x in self._stagings if (transfer := x.start_run())]
        counts = {x: math.prod(sizes) for x, sizes in run.output_sizes.items() if fetch_outputs}
        fetches = {staging: staging.fetch(count) for staging, count in counts.items() if count}
        queue.submit(run.recording, sends, list(fetches.values())).wait()
        if queue.deferred:
            queue.raise_faults({ticket for x in self.allocations for ticket in x.tickets})
        self._computed, self.querypool.last_run = run.output_sizes, run.timed
        for staging in self._stagings:
            staging.end_run(fetches.get(staging))

    def commands(self, fetch_outputs: bool = True) -> list[Command]:
        """What the nodes record at the current sizes. The staging buffers' copies are not in it."""
        self._check_prepared("commands()")
        return list(self._current_run().commands)

    @contextmanager
    def timing(self) -> Iterator[QueryPool]:
        """Times the runs inside a `with` block, whatever `config` says."""
        before, self.querypool = self.querypool, QueryPool(self.context, True)
        self._runs.clear()
        try:
            yield self.querypool
        finally:
            self.querypool = before
            self._runs.clear()

    def close(self) -> None:
        """Lets go of all GPU memory now. Dropping the last reference does the same."""
        super().close()
        self._runs.clear()
        self._staged, self._computed = {}, {}
        self._fetched, self._stagings, self.execute_nodes, self._prepared_nodes = [], [], [], []
        self.querypool = QueryPool(self.context, False)

    def record(self, commands: Iterable[Command]) -> None:
        """Takes a node's commands, during its `encode`. At any other time, queues them."""
        run = self._encoding
        if run is None:
            self.context.queue.enqueue(list(commands))
            return
        for command in commands:
            run.commands += self.querypool.instrument(command, run.node_id, run.timed)

    def link_staging(self, staging: StagingBuffer, tensor: vTensor, is_output: bool) -> None:
        """Notes whose elements a staging buffer holds."""
        self._staged[staging] = tensor
        if is_output and staging not in self._fetched:
            self._fetched.append(staging)

    def _current_run(self) -> _Run:
        if self._runs_epoch != self.symbols.epoch:
            self._runs.clear()
        key = tuple(self.symbols.values.values())
        return self._runs.get(key) or self._runs.keep(key, self._encode())

    def _encode(self) -> _Run:
        for staging in self._staged:
            self.fit_staging(staging)
        for node in self.execute_nodes:
            node.prepare(self)
        self._fit_tensors()
        if self._runs_epoch != self.symbols.epoch:
            self._runs.clear()
        run = self._encoding = _Run()
        try:
            for node in self.execute_nodes:
                run.node_id = node.node_id
                node.encode(self)
        finally:
            self._encoding = None
        self._runs.capacity = max(_KEPT_COMMANDS // (len(run.commands) + 32), 16)
        run.output_sizes = {staging: self._staged[staging].sizes for staging in self._fetched}
        self._runs_epoch = self.symbols.epoch
        return run

    def fit_staging(self, staging: StagingBuffer) -> None:
        """Grows a staging buffer along with the symbolic sizes of the tensor that lives in it."""
        tensor = self._staged.get(staging)
        if tensor and tensor in self._growing and tensor.numel > staging.numel:
            check_limits(tensor.meta, self.context.traits)
            self.symbols.epoch += 1
            staging.reserve(tensor.numel)

    def _check_array(self, staging: StagingBuffer, host: HostTensor, numel: int | None) -> None:
        """A vector is raw elements. An array of the tensor's rank must have its sizes."""
        if host.dtype.numpy != staging.dtype.numpy:
            raise ArgumentTypeError(f"the staging buffer holds {staging.dtype}, not {host.dtype}")
        tensor, shape = self._staged.get(staging), host.array.shape
        if tensor and numel is None and len(shape) == tensor.dim > 1 and shape != tensor.sizes:
            raise ArgumentError(
                f"the tensor has sizes {list(tensor.sizes)}, and the array {list(shape)}"
            )

    def _check_prepared(self, call: str) -> None:
        self._check_open()
        if not self._prepared:
            raise StateError(f"prepare() comes before {call}")
        if self._prepared_nodes != self.execute_nodes:
            raise StateError(f"nodes have changed since prepare(); call it again before {call}")

    def _check_has_no_constants(self) -> None:
        readers = (
            n for n in self.execute_nodes if isinstance(n, OperatorNode) and n.reads_constants
        )
        if self.prepack_nodes or any(readers):
            raise StateError("this graph has constants, so prepack() comes before execute()")
        self._prepacked_nodes = []


def _first(array: Array, numel: int | None) -> Array:
    if numel is None:
        return array
    if not 0 <= numel <= array.size:
        raise ArgumentError(f"cannot copy {numel} elements of an array of {array.size}")
    return array.reshape(-1)[:numel]
