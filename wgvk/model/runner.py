"""Runner: takes a call's arguments to a run of a CompiledProgram, and its outputs to results."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from wgvk.compiler.compiled import Allocate, CompiledProgram, Download
from wgvk.compiler.program import Program, Value, symbol_names
from wgvk.compiler.seeds import Library
from wgvk.compiler.stages import StagedProgram, has_stages
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.errors import UnsupportedError
from wgvk.graph.graph import ComputeGraph
from wgvk.layout.symbolic import Expr, Symbols
from wgvk.model.complex_tensors import has_marks, with_complex
from wgvk.model.gradients import needing_gradients, refuse_writes, without_gradient
from wgvk.model.graph_view import as_graph
from wgvk.model.out_arguments import Given, check_changeable, destinations
from wgvk.model.signature import Signature
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.host import HostTensor, as_host, is_torch_tensor, to_numpy
from wgvk.tensor.copy import copy_
from wgvk.tensor.torch_device import device_tensors, is_on_device
from wgvk.tensor.vtensor import vTensor
from wgvk.trees import leaves, map_leaves


class Runner:
    """One method of a model. Any number of threads may call it."""

    def __init__(self, program: Program, memory: WeightsAndState) -> None:
        self.program, self.signature = program, Signature(program)
        self.runnable = (StagedProgram if has_stages(program) else CompiledProgram)(program, memory)
        self._updated = [program.inputs.index(x) for x in program.updates if x in program.inputs]
        self._result_count = sum(1 for _ in leaves(program.result, Value))
        sizes = symbol_names(y.sizes for y in leaves(program.result, Value))
        self._has_late_results = not sizes.isdisjoint(program.late_symbols)
        self._returns_complex = has_marks(program.result)
        self._returns_sizes = any(True for _ in leaves(program.result, Expr))

    @property
    def compiled(self) -> CompiledProgram:
        """For those who need one list of kernels."""
        if isinstance(self.runnable, StagedProgram):
            raise UnsupportedError(
                "the model's kernels depend on its data, so it has no graph, profile or tuning"
            )
        return self.runnable

    @cached_property
    def graph(self) -> ComputeGraph:
        return as_graph(self.compiled)

    def start(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
        """Submits a call. What it returns finishes the call, and gives its result."""
        out, compiled = None, self.runnable
        if "out" in kwargs and "out" not in self.program.parameters:
            out, kwargs = kwargs["out"], {name: x for name, x in kwargs.items() if name != "out"}
        named = self.signature.flatten(args, kwargs)
        inputs, symbols = self.signature.check(named)
        given = [x for _, x in named]
        places: list[Given] = []
        if self._returns_complex and (out is not None or any(map(_is_on_gpu, given))):
            raise UnsupportedError(
                "a complex result is a new tensor on the host, so the call takes neither out= nor "
                "tensors on the GPU; return torch.view_as_real() of it from the module"
            )
        if isinstance(compiled, StagedProgram):
            symbols = Symbols(symbols.values)  # which the run adds to
        if out is not None:
            if self._has_late_results:
                raise UnsupportedError("out= cannot take results whose sizes depend on data")
            places = destinations(out, self.program.result, symbols, compiled.context)
        for at in self._updated:
            check_changeable(at, named, inputs, places)
        recorded = needing_gradients(given)
        if places or self._updated:
            refuse_writes(recorded + needing_gradients(x for x, _ in places))
        allocate, take = self._kind_of_results(given, inputs, [x for x, _ in places])
        if self.program.updates:  # an earlier fault must not surface once they have been made
            self._raise_earlier_faults(inputs)
        ticket, outputs = compiled.start(inputs, symbols, allocate, library=_library_of(given))

        def finish() -> Any:
            queue, rest = compiled.context.queue, iter(outputs)
            # New arrays are made ready during the run. The caller's own wait for its success.
            fresh = [] if places else [take(next(rest)) for _ in range(self._result_count)]
            if ticket.faults or not allocate:
                ticket.wait()
                self._raise_earlier_faults(inputs)
            results = iter(fresh or [_write(x, next(rest)) for x, _ in places])
            result = map_leaves(
                lambda _: without_gradient(next(results), recorded), self.program.result, Value
            )
            for at in self._updated:
                _write(given[at], next(rest))
            if allocate and (places or self._updated):
                queue.flush()  # other code on the device may use the results next
            result = with_complex(result) if self._returns_complex else result
            return map_leaves(symbols.evaluate, result, Expr) if self._returns_sizes else result

        return finish

    def _raise_earlier_faults(self, inputs: Sequence[HostTensor | vTensor]) -> None:
        if (queue := self.runnable.context.queue).deferred:
            on_gpu = (x for x in inputs if isinstance(x, vTensor))
            queue.raise_faults({y for x in on_gpu for y in x.allocation.tickets})

    def _kind_of_results(
        self, given: Sequence[Any], inputs: Sequence[HostTensor | vTensor], places: Sequence[Any]
    ) -> tuple[Allocate | None, Callable[[Any], Any]]:
        """What gives the outputs GPU memory, if they stay there, and what makes results of them."""
        if all(isinstance(x, HostTensor) for x in inputs) and not any(map(_is_on_gpu, places)):
            return None, Download.as_torch if any(map(is_torch_tensor, given)) else _as_array
        if any(map(is_on_device, (*given, *places))):
            has_vtensors = any(isinstance(x, vTensor) for x in given)
            return device_tensors().allocate, (
                lambda x: x
            ) if has_vtensors else device_tensors().adopt
        return partial(Allocation.recycled, allocator=self.runnable.memory.allocator), lambda x: x


def _library_of(given: Sequence[Any]) -> Library:
    if not (tensors := [x for x in given if is_torch_tensor(x)]):
        return "numpy"
    return "device" if any(map(is_on_device, tensors)) else "torch"


def _is_on_gpu(tensor: Any) -> bool:
    return isinstance(tensor, vTensor) or is_on_device(tensor)


def _write(dest: Any, output: Download | vTensor) -> Any:
    if isinstance(output, Download):
        output.read(as_host(dest, writable=True).array)
    elif is_on_device(dest):
        dest.copy_(device_tensors().adopt(output))
    else:
        copy_(dest, output)
    return dest


def _as_array(download: Download) -> Any:
    return to_numpy(download.read(), download.meta.dtype)
