"""LSTMs, GRUs and plain RNNs: one GEMM for all of a layer's inputs, and one launch per step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Fill, KernelResult, Operand, Variable
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.guards import require_at_most, require_equal
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Size, Sizes
from wgvk.ops.activations import relu, sigmoid, tanh
from wgvk.ops.kernels.gemv import choose_split, dispatch_gemv
from wgvk.ops.matmul import linear, matmul
from wgvk.ops.pointwise import add, mul, sub
from wgvk.ops.promotion import require_floats, require_one_dtype, widened
from wgvk.ops.registry import operator
from wgvk.ops.views import cat

type _Gates = Sequence[Operand]


class _Cell(NamedTuple):
    """`step(from_input, from_hidden, h, c)` gives the next `h` and `c`."""

    gates: int
    step: Callable[[_Gates, _Gates, Operand, Operand], tuple[Operand, Operand]]


class _Layer(NamedTuple):
    """A layer's parameters, each stacked over its directions."""

    input_weight: Operand
    hidden_weight: Operand
    input_bias: Operand | None = None
    hidden_bias: Operand | None = None
    projection: Operand | None = None


def _lstm_step(given: _Gates, hidden: _Gates, h: Operand, c: Operand) -> tuple[Operand, Operand]:
    enter, keep, new, leave = map(add, given, hidden)
    c = add(mul(sigmoid(keep), c), mul(sigmoid(enter), tanh(new)))
    return mul(sigmoid(leave), tanh(c)), c


def _gru_step(given: _Gates, hidden: _Gates, h: Operand, c: Operand) -> tuple[Operand, Operand]:
    reset, keep = (sigmoid(add(given[gate], hidden[gate])) for gate in range(2))
    new = tanh(add(given[2], mul(reset, hidden[2])))
    return add(new, mul(keep, sub(h, new))), c


def _plain_cell(activation: Callable[[Operand], Operand]) -> _Cell:
    return _Cell(1, lambda given, hidden, h, c: (activation(add(given[0], hidden[0])), c))


def _stacked(
    cell: _Cell,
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
        stacks = [cat([p.unsqueeze(0) for p in own[at::count]]).to(wide) for at in range(count)]
        layer = _Layer(*stacks[: count - is_projected])
        layer = layer._replace(projection=stacks[-1] if is_projected else None)
        states = [state.narrow(0, start, directions).to(wide) for state in first]
        x, *ends = _run_layer(cell, x, layer, states[0], states[-1])
        last.append(ends[: len(first)])
    results = x.move(0, 1) if batch_first else x, *map(cat, zip(*last, strict=True))
    return tuple(result.to(input.dtype) for result in results)


def _run_layer(
    cell: _Cell, x: Operand, layer: _Layer, h: Operand, c: Operand
) -> tuple[Operand, Operand, Operand]:
    """The output for `x`, [steps, batch, features], and the last `h` and `c`."""
    (steps, batch, features), (directions, _, units) = x.sizes, c.sizes
    width, weight = directions * cell.gates * units, layer.hidden_weight
    message = f"the weights {layer.input_weight} and {weight} do not suit {x} and the state {h}"
    require_equal(layer.input_weight.numel, width * features, message)
    require_equal(weight.numel, width * h.sizes[2], message)
    require_equal(h.sizes[1], batch, message)

    def in_turn(step: Size, direction: Size) -> Size:
        return step + direction * (steps - 1 - 2 * step)

    bias = layer.input_bias and layer.input_bias.reshape(width)
    by_time = linear(x, layer.input_weight.reshape(width, features), bias)
    given = by_time.view(
        (steps, directions, batch, cell.gates * units),
        lambda i: (in_turn(*i[:2]), i[2], i[1] * cell.gates * units + i[3]),
    )
    if layer.projection:  # the steps carry the state as it is before its projection
        first = add(given.narrow(0, 0, 1), matmul(h, weight.move(1, 2)))
        given = cat([first, given.narrow(0, 1, steps - 1)])
        weight, h = matmul(weight, layer.projection), Fill(c.sizes, c.dtype, 0)

    states = _recur(cell, given, weight, layer.hidden_bias, h, c)
    hidden = states.narrow(0, 1, steps).move(0, 1)
    if layer.projection:
        hidden = matmul(hidden, layer.projection.move(1, 2).unsqueeze(1))
    size = hidden.sizes[-1]

    def locate(index: Sizes) -> Sizes:
        step, row, direction, unit = index
        return direction, in_turn(step, direction), row, unit

    y = hidden.view((steps, batch, directions, size), locate)
    last = hidden.select(1, steps - 1), states.select(0, steps + 1)
    return y.reshape(steps, batch, directions * size), *last


def _recur(
    cell: _Cell, given: Operand, weight: Operand, bias: Operand | None, h: Operand, c: Operand
) -> Operand:
    """The `state` of wgsl/gemm/recurrence.wgsl, after all steps."""
    steps, (directions, batch, units) = given.sizes[0], h.sizes
    sizes, dtype = (steps, directions, batch, units), h.dtype

    def gates_of(x: Operand) -> list[Operand]:
        return [x.narrow(x.rank - 1, gate * units, units) for gate in range(cell.gates)]

    def emit(builder: Builder, target: Operand) -> None:
        state = builder.scratch(TensorMeta(target.sizes, dtype))
        builder.assign(state.select(0, 0), h)
        builder.assign(state.select(0, steps + 1), c)
        hidden: list[Operand] = [Variable(sizes, dtype, f"gate{n}") for n in range(cell.gates)]
        if bias:
            hidden = list(map(add, hidden, gates_of(bias.unsqueeze(1))))
        before = (Variable(sizes, dtype, name) for name in "hc")
        next_h, next_c = cell.step(gates_of(given), hidden, *before)

        by_unit = weight.reshape(directions, cell.gates, units, units).pad(1, 0, 4 - cell.gates)
        b = builder.vectorised(by_unit.permute(0, 3, 2, 1).reshape(directions, units, 4 * units), 2)
        rows, vectors, k = (max(builder.typical(n), 1) for n in (batch, directions * units, units))
        split = choose_split(rows, vectors, k, dtype.itemsize, builder.traits)
        reads = {"next_h": KernelArgument(next_h), "next_c": KernelArgument(next_c)}
        dispatch_gemv(
            builder,
            "gemm/recurrence.wgsl",
            "recurrence",
            split,
            batch,
            b,
            reads,
            writes={},
            updates={"state": state},
            turns=steps,
            steps=steps,
            eps=None,
        )
        builder.assign(target, state)

    return KernelResult((steps + 2, *sizes[1:]), dtype, emit, lanes=3)


operator("aten.lstm.input")(partial(_stacked, _Cell(4, _lstm_step)))
operator("aten.gru.input")(partial(_stacked, _Cell(3, _gru_step)))
operator("aten.rnn_tanh.input")(partial(_stacked, _plain_cell(tanh)))
operator("aten.rnn_relu.input")(partial(_stacked, _plain_cell(relu)))
