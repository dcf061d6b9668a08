"""LSTMs, GRUs and plain RNNs: one GEMM for all of a layer's inputs, and one launch per step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from wgvk.codegen.operands import Fill, Operand
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.guards import require_at_most, require_equal
from wgvk.layout.symbolic import Sizes
from wgvk.ops.activations import relu, sigmoid, tanh
from wgvk.ops.kernels.recurrence import recur
from wgvk.ops.matmul import linear, matmul
from wgvk.ops.pointwise import add, mul, sub
from wgvk.ops.promotion import require_floats, require_one_dtype, widened
from wgvk.ops.registry import operator
from wgvk.ops.views import cat

type Operands = Sequence[Operand]


class Cell(NamedTuple):
    """`step(from_input, from_hidden, state)` gives the next state: `h`, and for an LSTM `c`."""

    gates: int
    step: Callable[[Operands, Operands, Operands], Operands]

    def split(self, x: Operand) -> list[Operand]:
        """Each gate's part of the last dim."""
        units = x.sizes[-1] // self.gates
        return [x.narrow(x.rank - 1, gate * units, units) for gate in range(self.gates)]


class Layer(NamedTuple):
    """A layer's parameters, each stacked over its directions."""

    input_weight: Operand
    hidden_weight: Operand
    input_bias: Operand | None = None
    hidden_bias: Operand | None = None
    projection: Operand | None = None


def lstm_gates(given: Operands, hidden: Operands) -> Operands:
    enter, keep, new, leave = map(add, given, hidden)
    return sigmoid(enter), sigmoid(keep), tanh(new), sigmoid(leave)


def _lstm_step(given: Operands, hidden: Operands, state: Operands) -> Operands:
    enter, keep, new, leave = lstm_gates(given, hidden)
    c = add(mul(keep, state[1]), mul(enter, new))
    return mul(leave, tanh(c)), c


def gru_gates(given: Operands, hidden: Operands) -> Operands:
    reset, keep = (sigmoid(add(given[gate], hidden[gate])) for gate in range(2))
    return reset, keep, tanh(add(given[2], mul(reset, hidden[2])))


def _gru_step(given: Operands, hidden: Operands, state: Operands) -> Operands:
    _, keep, new = gru_gates(given, hidden)
    return [add(new, mul(keep, sub(state[0], new)))]


def _plain_cell(activation: Callable[[Operand], Operand]) -> Cell:
    return Cell(1, lambda given, hidden, _: [activation(add(given[0], hidden[0]))])


CELLS = {
    "lstm": Cell(4, _lstm_step),
    "gru": Cell(3, _gru_step),
    "rnn_tanh": _plain_cell(tanh),
    "rnn_relu": _plain_cell(relu),
}


def _stacked(
    cell: Cell,
    input: Operand,
    hx: Operand | Sequence[Operand],
    params: Sequence[Operand],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Operand, ...]:
    """The output, and the last hidden state of each layer. An LSTM has a cell state too."""
    if train and dropout and num_layers > 1:
        raise UnsupportedError("dropout is in training mode; call .eval() on the module first")
    first, directions = [hx] if isinstance(hx, Operand) else list(hx), 1 + bidirectional
    require_floats(input)
    require_one_dtype(input, *first, *params)
    count, spare = divmod(len(params), num_layers * directions)
    is_projected = count == 3 + 2 * has_biases
    if (
        any(x.rank != 3 for x in (input, *first))
        or spare
        or count - is_projected != 2 + 2 * has_biases
    ):
        raise ArgumentError(f"{len(params)} parameters do not suit {input} and the states {first}")

    wide = widened(input.dtype)
    x, last = (input.move(0, 1) if batch_first else input).to(wide), []
    require_at_most(1, x.sizes[0], "the sequence is empty")
    for start in range(0, num_layers * directions, directions):
        own = params[start * count : (start + directions) * count]
        stacks = stacked(own, directions)
        layer = Layer(*stacks[: count - is_projected])
        layer = layer._replace(projection=stacks[-1] if is_projected else None)
        x, *ends = _run_layer(
            cell, x, layer, [y.narrow(0, start, directions).to(wide) for y in first]
        )
        last.append(ends)
    results = x.move(0, 1) if batch_first else x, *map(cat, zip(*last, strict=True))
    return tuple(result.to(input.dtype) for result in results)


def stacked(params: Operands, directions: int) -> list[Operand]:
    """Each of a layer's parameters for all its directions, in the dtype that they compute in."""
    count, wide = len(params) // directions, widened(params[0].dtype)
    return [cat([p.unsqueeze(0) for p in params[at::count]]).to(wide) for at in range(count)]


def in_turns(x: Operand) -> Operand:
    """[steps, directions, ...] from the order of time into that of each direction, or back."""

    def locate(index: Sizes) -> Sizes:
        step, direction, *rest = index
        return step + direction * (x.sizes[0] - 1 - 2 * step), direction, *rest

    return x.view(x.sizes, locate)


def from_input(x: Operand, layer: Layer) -> Operand:
    """What `x`, [steps, batch, features], gives the gates: [turns, directions, batch, gates]."""
    (steps, batch, features), (directions, rows, _) = x.sizes, layer.input_weight.sizes
    bias = layer.input_bias and layer.input_bias.reshape(directions * rows)
    by_time = linear(x, layer.input_weight.reshape(directions * rows, features), bias)
    return in_turns(by_time.reshape(steps, batch, directions, rows).move(1, 2))


def states_of(cell: Cell, given: Operand, layer: Layer, first: Operands) -> list[Operand]:
    """`h`, and for an LSTM `c`, before each turn and after the last."""
    (directions, _, units), bias = first[0].sizes, layer.hidden_bias

    def step(hidden: Operands, state: Operands) -> Operands:
        if bias:
            hidden = list(map(add, hidden, cell.split(bias.unsqueeze(1))))
        return cell.step(cell.split(given), hidden, state)

    by_gate = layer.hidden_weight.reshape(directions, cell.gates, units, units)
    by_unit = by_gate.pad(1, 0, (4 - cell.gates) * (cell.gates > 1)).permute(0, 3, 2, 1)
    return recur(given.sizes[0], first, by_unit, step)


def _run_layer(cell: Cell, x: Operand, layer: Layer, first: Operands) -> Operands:
    """The output for `x`, [steps, batch, features], and the last state."""
    (steps, batch, features), (directions, _, units), h = x.sizes, first[-1].sizes, first[0]
    weights, weight = layer[:2], layer.hidden_weight
    message = f"the weights {weights} do not suit {x} and the state {h}"
    for matrix, length in zip(weights, (features, h.sizes[2]), strict=True):
        require_equal(matrix.rank, 3, message)
        require_equal(matrix.sizes[1], cell.gates * units, message)
        require_equal(matrix.sizes[2], length, message)
    for state in first:
        require_equal(state.sizes[1], batch, message)

    given = from_input(x, layer)
    if layer.projection:  # the steps carry the state as it is before its projection
        start = add(given.narrow(0, 0, 1), matmul(h, weight.move(1, 2)))
        given = cat([start, given.narrow(0, 1, steps - 1)])
        layer = layer._replace(hidden_weight=matmul(weight, layer.projection))
        first = [Fill(first[1].sizes, h.dtype, 0), first[1]]
    hidden, *others = states_of(cell, given, layer, first)
    hidden = hidden.narrow(0, 1, steps)
    if layer.projection:
        hidden = matmul(hidden.move(0, 1), layer.projection.move(1, 2).unsqueeze(1)).move(0, 1)
    y = in_turns(hidden).move(1, 2).reshape(steps, batch, directions * hidden.sizes[-1])
    return y, hidden.select(0, steps - 1), *(c.select(0, steps) for c in others)


for _name, _cell in CELLS.items():
    operator(f"aten.{_name}.input")(partial(_stacked, _cell))
