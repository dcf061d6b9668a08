"""A run of nodes in a `torch.compile` graph, as a Model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from wgvk.compiler.passes import optimise
from wgvk.compiler.program import Program, Value
from wgvk.errors import UnsupportedError
from wgvk.fx.calls import Calls
from wgvk.fx.sizes import SizeConverter
from wgvk.gpu.context import Context
from wgvk.model.model import Model


class Segment:
    """Takes nodes one by one. What they read from elsewhere becomes an input or a constant."""

    def __init__(
        self, placeholders: Sequence[Node], constants: Mapping[Node, Any], precision: str | None
    ) -> None:
        self.nodes: dict[Node, None] = {}
        self._constants, program = constants, Program()
        self._calls = Calls(program, SizeConverter(program, {}), self._outside, precision is None)
        self._precision = precision
        self._inputs: list[Node] = []
        self._outputs: list[Node] = []
        self._model: Model | None = None
        # Dynamo passes each dynamic size as an int. An empty tensor carries it into the Program.
        for node in placeholders:
            if _is_a_dynamic_size(size := node.meta.get("val")):
                program.input(node.name, [self._calls.size.declare(size), 0])
                self._inputs.append(node)

    def add(self, node: Node) -> None:
        """Raises a wgvk.Error for a node that PyTorch has to run."""
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor) and example.device.type != "cpu":
            raise UnsupportedError("a result on another device")
        if isinstance(example, torch.SymBool | torch.SymFloat):
            raise UnsupportedError("a dynamic float or bool")
        if isinstance(example, torch.SymInt):
            self._calls.argument(node)
        self._calls.add(node)
        self.nodes[node] = None

    def finish(self, context: Context) -> bool:
        """Compiles the nodes, and says whether anything needs them."""
        self._outputs = [node for node in self.nodes if not self.nodes.keys() >= node.users.keys()]
        if self._outputs:
            program, precision = self._calls.program, self._precision
            program.output(list(self._calls.argument(self._outputs)))
            self._model = Model.of(optimise(program, context, precision), context)
        del self._calls, self._constants  # the Model has its own weights
        return bool(self._outputs)

    def run(self, values: dict[Node, Any]) -> None:
        """Adds the results to `values`."""
        assert self._model
        given = (values[node] for node in self._inputs)
        results = self._model(*(torch.empty(x, 0) if isinstance(x, int) else x for x in given))
        for node, result in zip(self._outputs, results, strict=True):
            values[node] = _laid_out_like(result, node.meta.get("val"))

    def _outside(self, node: Node) -> Value:
        example, program = node.meta.get("val"), self._calls.program
        if not isinstance(example, torch.Tensor) or example.device.type != "cpu":
            raise UnsupportedError("an argument that is not a CPU tensor")
        if node in self._constants:
            value = program.constant(self._constants[node].clone())  # NumPy would pin the original
        else:
            value = program.parameters[node.name] = self._calls.like(example)
            self._inputs.append(node)
        self._calls.values[node] = value
        return value


def _is_a_dynamic_size(value: Any) -> bool:
    node: Any = value.node if isinstance(value, torch.SymInt) else None
    return bool(node and node.expr.is_Symbol and node.shape_env.var_to_range[node.expr].lower > 0)


def _laid_out_like(result: Any, example: Any) -> Any:
    """Later views in the graph count on the order of strides that PyTorch would have given."""
    if isinstance(example, tuple | list):
        return [_laid_out_like(*pair) for pair in zip(result, example, strict=True)]
    if not isinstance(example, torch.Tensor):
        return result
    result = torch.as_tensor(result).to(example.dtype)
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in example.stride()]
    order = sorted(range(example.ndim), key=lambda dim: -(strides[dim] or 1 << 62))
    return result.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
