"""Runs a model on one batch after another, and moves the data of each while its neighbours run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from wgvk.compiler.program import Value
from wgvk.gpu.commands import BufferCopy, Command, Launch, TakeStatus
from wgvk.gpu.context import Context
from wgvk.gpu.queue import raise_fault, status_in
from wgvk.gpu.resources import HostBuffer
from wgvk.gpu.staging import elements_in
from wgvk.gpu.transfer import copy_array, whole_words
from wgvk.layout.symbolic import Expr
from wgvk.model.bundle import Bundle
from wgvk.model.gradients import needing_gradients
from wgvk.model.runner import Runner
from wgvk.tensor.host import HostTensor, is_torch_tensor, to_numpy, to_torch
from wgvk.trees import map_leaves

Result = Callable[[], Any]


def stream(bundle: Bundle, method: str, batches: Iterable[Any]) -> Iterator[Any]:
    """Two lanes take turns: the host fills and empties one while the GPU has the other."""
    lanes = [_Lane(bundle.context) for _ in range(2)]
    previous: Result | None = None
    items = iter(batches)
    while True:
        try:
            batch = next(items, lanes)
            if batch is lanes:
                break
            with bundle.lock:
                started = bundle.use(method, partial(lanes[0].start, batch, lanes[1]))
        except Exception:
            if previous:  # the batches before a bad one are not lost
                yield previous()
            raise
        if previous:
            yield previous()
        previous, lanes = started, lanes[::-1]
    if previous:
        yield previous()


class _Lane:
    """The host's side of one run's inputs, outputs and status."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._buffers: dict[tuple[bool, int], HostBuffer] = {}

    def start(self, batch: Any, other: "_Lane", runner: Runner) -> Result:
        """Submits a run, as soon as the other lane's has finished."""
        is_named = isinstance(batch, Mapping)
        args = () if is_named else batch if isinstance(batch, tuple | list) else (batch,)
        kwargs = batch if is_named else {}
        named, graph, queue = (
            runner.signature.flatten(args, kwargs),
            runner.graph,
            self._context.queue,
        )
        inputs, sizes = runner.signature.check(named)
        hosts = [x for x in inputs if isinstance(x, HostTensor)]
        if runner.has_effects or needing_gradients(x for _, x in named) or len(hosts) < len(inputs):
            result = runner(args, kwargs)
            return lambda: result

        graph.symbols.update(sizes)
        for _, staging in runner.inputs:
            staging.flush()  # what a failed call has left
        kernels, commands = graph.commands(fetch_outputs=False), list[Command]()
        for at, ((_, staging), host) in enumerate(zip(runner.inputs, hosts, strict=True)):
            buffer = self._buffer(True, at, host.array.nbytes)
            copy_array(elements_in(buffer.mapped(), host.dtype, host.array.shape), host.array)
            commands.append(
                BufferCopy(buffer, staging.allocation.buffer, whole_words(host.array.nbytes))
            )
        commands += kernels
        outputs = []
        for at, (tensor, staging) in enumerate(runner.outputs):
            nbytes = tensor.numel * tensor.dtype.itemsize
            outputs.append((self._buffer(False, at, nbytes), tensor.dtype, tensor.sizes))
            commands.append(
                BufferCopy(staging.allocation.buffer, outputs[-1][0], whole_words(nbytes))
            )
        status = self._buffer(False, -1, 4)
        with queue.lock:
            encoded = list(queue.encode([*commands, TakeStatus(status)]))
            queue.wait()
            for buffer in other._buffers.values():
                buffer.mapped()  # later, that would wait for this run too
            queue.submit(encoded)

        convert = to_torch if any(is_torch_tensor(x) for _, x in named) else to_numpy
        structure = map_leaves(graph.symbols.evaluate, runner.program.result, Expr)

        def finish() -> Any:
            if code := status_in(status):
                launches = (command for command in kernels if isinstance(command, Launch))
                raise_fault(code, {fault.code: fault for x in launches for fault in x.faults})
            results = []
            for buffer, dtype, shape in outputs:
                results.append(np.empty(shape, dtype.numpy))
                copy_array(results[-1], elements_in(buffer.mapped(), dtype, shape))
            arrays = iter(results)
            return map_leaves(lambda value: convert(next(arrays), value.dtype), structure, Value)

        return finish

    def _buffer(self, write: bool, number: int, nbytes: int) -> HostBuffer:
        buffer = self._buffers.get((write, number))
        if buffer is None or buffer.buffer.size < nbytes:
            size = max(whole_words(nbytes), 16)
            buffer = self._buffers[write, number] = HostBuffer(self._context.device, size, write)
        return buffer
