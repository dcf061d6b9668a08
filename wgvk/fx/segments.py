"""Segment: a run of nodes in a `torch.compile` graph, compiled as one Program."""

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from wgvk.caches import Cache
from wgvk.compiler.compiled import CompiledProgram
from wgvk.compiler.lowering import preferred_lanes
from wgvk.compiler.passes import optimise
from wgvk.compiler.program import Program, Value
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.errors import UnsupportedError
from wgvk.fx.calls import Calls, name_of
from wgvk.fx.dim_orders import Order, dim_order, inverse
from wgvk.fx.sizes import SizeConverter
from wgvk.fx.weights import interned, shared_prepacked
from wgvk.gpu.context import Context
from wgvk.layout.symbolic import Symbols
from wgvk.model.complex_tensors import as_real, is_complex
from wgvk.model.signature import Input, Signature
from wgvk.runtime.host import as_host
from wgvk.tensor.torch_device import NewTensors, device_tensors
from wgvk.tensor.vtensor import vTensor

_KEPT_FORMS = 1024
_REARRANGING = (torch.ops.aten.t.default, torch.ops.aten.view.default)


class _Call(NamedTuple):
    """What is the same in all calls on the device whose arguments have the same forms.

    Attributes:
        moved: The inputs that cannot be read where they lie.
    """

    symbols: Symbols
    moved: Sequence[int]
    allocate: NewTensors


class Segment:
    """Takes nodes one by one. What they read from elsewhere becomes an input or a constant.

    Args:
        given: The graph's inputs in its first call. Those in `steady` become constants.
        device: The type of the device that its results are on: "cpu" or "wgvk".
    """

    def __init__(
        self,
        given: Mapping[Node, Any],
        steady: Container[Node],
        device: str,
        precision: str | None,
    ) -> None:
        self.nodes: dict[Node, None] = {}
        self._given, self._steady, program = given, steady, Program()
        sizes, takes_complex = SizeConverter(program, {}), device == "cpu"
        self._calls = Calls(program, sizes, self._outside, precision is None, takes_complex)
        self._device, self._precision = device, precision
        self._inputs: dict[Node, Order] = {}
        # Dynamo passes each dynamic size as an int. An empty tensor carries it into the Program.
        for node in given:
            if _is_a_dynamic_size(size := node.meta.get("val")):
                program.input(node.name, [self._calls.size.declare(size), 0])
                self._inputs[node] = None

    def add(self, node: Node) -> None:
        """Raises a wgvk.Error for a node that PyTorch has to run."""
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor) and example.device.type != self._device:
            raise UnsupportedError("a result on another device")
        if isinstance(example, torch.SymBool | torch.SymFloat):
            raise UnsupportedError("a dynamic float or bool")
        if isinstance(example, torch.SymInt):
            self._calls.argument(node)
        self._calls.add(node)
        self.nodes[node] = None

    def finish(self, context: Context, saved: Container[Node]) -> "list[Segment | Node]":
        """Compiles the nodes. It gives the steps to run: itself, and the views that are used later.

        PyTorch makes those views, of results with its own strides, so that they alias as its would.
        A result that is only `saved` for the backward pass lies as its kernel likes.
        """
        needed = {node for node in self.nodes if not self.nodes.keys() >= node.users.keys()}
        views: list[Segment | Node] = []
        for node in reversed(self.nodes):
            if node in needed and _is_view(node) and not self._is_sole_alias(node):
                views.insert(0, node)
                needed.remove(node)
                needed.update(node.all_input_nodes)
        self._outputs = [node for node in self.nodes if node in needed]
        calls = self._calls
        del self._calls, self._given  # it must not keep the module's weights alive
        if not self._outputs:
            return views
        self._orders: list[Order] = []
        self._are_complex: list[bool] = []
        seen = {x for view in views if isinstance(view, Node) for x in view.all_input_nodes}
        free = {
            x
            for x in self._outputs
            if x in saved
            and x not in seen
            and all(y in self.nodes or y.op == "output" for y in x.users)
        }
        lanes = preferred_lanes(calls.program) if free else {}
        results = [
            self._ordered(calls, calls.argument(x), x.meta.get("val"), lanes if x in free else {})
            for x in self._outputs
        ]
        calls.program.output(results)
        calls.program.dim_orders = self._orders
        program = optimise(calls.program, context, self._precision)
        program.constants = {x: interned(array) for x, array in program.constants.items()}
        self._signature, self._known = Signature(program), Cache[Hashable, _Call](_KEPT_FORMS)
        self._parameters = list(zip(program.parameters, self._inputs.values(), strict=True))
        memory = WeightsAndState(context, shared_prepacked(context))
        if self._device == "wgvk":  # all graphs then share their scratch memory
            memory.allocator = context.allocator
        self._compiled = CompiledProgram(program, memory)
        return [self, *views]

    def run(self, values: dict[Node, Any]) -> None:
        """Adds the results to `values`. On the device it does not wait for them."""
        run = self._run_on_cpu if self._device == "cpu" else self._run_on_device
        made, symbols = run([*map(values.__getitem__, self._inputs)])
        results = (_filled(x, made, symbols) for x in self._compiled.program.result)
        values.update(zip(self._outputs, results, strict=True))

    def _run_on_cpu(self, given: Sequence[Any]) -> tuple[Iterator[Any], Symbols]:
        inputs, symbols = self._checked(given)
        ticket, outputs = self._compiled.submit(inputs, symbols, None, "torch")
        ticket.wait()
        return map(_as_tensor, outputs, self._orders, self._are_complex), symbols

    def _run_on_device(self, given: Sequence[Any]) -> tuple[Iterator[Any], Symbols]:
        """A training step has hundreds of tensors, so what their forms decide is kept."""
        forms, inputs = device_tensors().describe(given)
        symbols, moved, allocate = self._known.get(forms) or self._learn(forms, inputs, given)
        for at in moved:
            inputs[at] = self._signature.tensor(at, *self._argument(at, given[at]))
        outputs, made = allocate()
        self._compiled.submit(inputs, symbols, outputs, "device", is_deferred=True)
        return made, symbols

    def _learn(self, forms: Hashable, memory: Sequence[Any], given: Sequence[Any]) -> _Call:
        (inputs, symbols), context = self._checked(given), self._compiled.context
        moved = [
            at
            for at, (x, own) in enumerate(zip(inputs, memory, strict=True))
            if not (isinstance(x, vTensor) and x.meta.is_contiguous and x.allocation is own)
            or x.context is not context
        ]
        metas = self._compiled.metas(symbols)[len(inputs) :]
        allocate = device_tensors().allocator(context, metas, self._orders)
        return self._known.keep(forms, _Call(symbols, moved, allocate))

    def _checked(self, given: Sequence[Any]) -> tuple[list[Input], Symbols]:
        return self._signature.check([*starmap(self._argument, enumerate(given))])

    def _argument(self, at: int, given: Any) -> tuple[str, Any]:
        name, order = self._parameters[at]
        x = torch.empty(given, 0, device="cpu") if isinstance(given, int) else as_real(given)
        return name, x.permute(order) if order else x

    def _is_sole_alias(self, view: Node) -> bool:
        """Whether a view only rearranges a result that nothing else sees, and can replace it."""
        base = view.args[0]
        if not isinstance(base, Node) or base not in self.nodes or len(base.users) > 1:
            return False
        is_whole = view.target in _REARRANGING and all(
            type(n) is int for n in view.meta["val"].shape
        )
        return is_whole and (not _is_view(base) or self._is_sole_alias(base))

    def _ordered(
        self, calls: Calls, result: Any, example: Any, lanes: Mapping[Value, int | None]
    ) -> Any:
        """Notes how a result is to lie: with its `lanes` last, or else as PyTorch's would."""
        if isinstance(result, tuple):
            pairs = zip(result, example, strict=True)
            return tuple(self._ordered(calls, *x, lanes) for x in pairs)
        if not isinstance(result, Value):
            return result
        order, last, dims = None, lanes.get(result), range(len(result.sizes))
        if isinstance(example, torch.Tensor):
            if result.dtype is not (dtype := calls.like(example).dtype):
                result = calls.program.call("aten._to_copy", result, dtype)
            order = _order_as_real(example)
        self._are_complex.append(is_complex(example))
        if last is not None and not is_complex(example) and last != (order or dims)[-1]:
            order = [*(dim for dim in order or dims if dim != last), last]
        self._orders.append(order)
        return result

    def _outside(self, node: Node) -> Value:
        example, program = node.meta.get("val"), self._calls.program
        if not isinstance(example, torch.Tensor) or example.device.type not in (
            "cpu",
            self._device,
        ):
            raise UnsupportedError("an argument that is no tensor on the CPU or on the device")
        if node in self._steady:
            host = as_host(as_real(self._given[node].detach().cpu()))
            value = program.borrowed(interned(host.array), host.dtype)
        else:
            value, order = self._calls.like(example), _order_as_real(self._given.get(node, example))
            if order:
                value = program.value([value.sizes[dim] for dim in order], value.dtype)
            program.parameters[node.name], self._inputs[node] = value, order
            value = program.call("aten.permute", value, inverse(order)) if order else value
        self._calls.values[node] = value
        return value


def _filled(result: Any, tensors: Iterator[Any], symbols: Symbols) -> Any:
    """No closure, whose cycle would keep the tensors until the next collection."""
    if isinstance(result, tuple):
        return [_filled(part, tensors, symbols) for part in result]
    return next(tensors) if isinstance(result, Value) else symbols.evaluate(result)


def _order_as_real(tensor: torch.Tensor) -> Order:
    order = dim_order(tensor)
    return [*order, tensor.ndim] if order and tensor.is_complex() else order


def _as_tensor(download: Any, order: Order, has_pairs: bool) -> Any:
    tensor = download.as_torch()
    # `detach` keeps autograd from taking it for a view.
    tensor = tensor.permute(inverse(order)).detach() if order else tensor
    return torch.view_as_complex(tensor).detach() if has_pairs else tensor


def _is_view(node: Node) -> bool:
    if name_of(node) == "getitem":
        return isinstance(source := node.args[0], Node) and _is_view(source)
    return bool(getattr(node.target, "is_view", False))


def _is_a_dynamic_size(value: Any) -> bool:
    node: Any = value.node if isinstance(value, torch.SymInt) else None
    return bool(node and node.expr.is_Symbol and node.shape_env.var_to_range[node.expr].lower > 0)
