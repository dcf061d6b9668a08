"""The gradients of a recurrent layer. It is run again, and then once backwards through time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from wgvk.codegen.operands import Fill, Operand
from wgvk.ops.activations import tanh
from wgvk.ops.kernels.recurrence import recur
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.matmul import matmul
from wgvk.ops.pointwise import add, gt, mul, sub, where
from wgvk.ops.recurrent import (
    CELLS,
    Layer,
    Operands,
    from_input,
    gru_gates,
    in_turns,
    lstm_gates,
    stacked,
    states_of,
)
from wgvk.ops.registry import operator
from wgvk.ops.views import cat, flip


class _Turn(NamedTuple):
    """What a cell has had from the input and from `h`, and its state before and after."""

    given: Operands
    hidden: Operands
    before: Operands
    after: Operands


def _through_sigmoid(grad: Operand, y: Operand) -> Operand:
    return mul(grad, mul(y, sub(1, y)))


def _through_tanh(grad: Operand, y: Operand) -> Operand:
    return mul(grad, sub(1, mul(y, y)))


def _lstm(turn: _Turn, for_h: Operand, carried: Operand) -> Operands:
    (enter, keep, new, leave), squashed = lstm_gates(*turn[:2]), tanh(turn.after[1])
    for_c = add(carried, _through_tanh(mul(for_h, leave), squashed))
    return (
        _through_sigmoid(mul(for_c, new), enter),
        _through_sigmoid(mul(for_c, turn.before[1]), keep),
        _through_tanh(mul(for_c, enter), new),
        _through_sigmoid(mul(for_h, squashed), leave),
        mul(for_c, keep),
    )


def _gru(turn: _Turn, for_h: Operand, carried: Operand) -> Operands:
    (reset, keep, new), for_h = gru_gates(*turn[:2]), add(for_h, carried)
    for_new = _through_tanh(mul(for_h, sub(1, keep)), new)
    return (
        _through_sigmoid(mul(for_new, turn.hidden[2]), reset),
        _through_sigmoid(mul(for_h, sub(turn.before[0], new)), keep),
        mul(for_new, reset),
        for_new,
        mul(for_h, keep),
    )


# Each gives the gradients of what `h` has added to the gates, that of the input's share in the last
# gate if it differs, and what is carried to the turn before: `c`'s gradient, or else more of `h`'s.
_RULES: dict[str, tuple[int, Callable[[_Turn, Operand, Operand], Operands]]] = {
    "lstm": (5, _lstm),
    "gru": (5, _gru),
    "rnn_tanh": (2, lambda turn, grad, zero: (_through_tanh(grad, turn.after[0]), zero)),
    "rnn_relu": (2, lambda turn, grad, zero: (where(gt(turn.after[0], 0), grad, 0), zero)),
}


@operator("wgvk.rnn_backward")
def rnn_backward(
    grads: Sequence[Operand],
    input: Operand,
    hx: Sequence[Operand],
    params: Sequence[Operand],
    kind: str,
) -> tuple[Operand, ...]:
    """The gradients of the input, the first state and the parameters of one layer.

    `kind` names the operator, such as "lstm", and `grads` are those of its results. The batch is
    not first, and there is no projection.
    """
    (steps, batch, features), (directions, _, units) = input.sizes, hx[0].sizes
    cell, (count, rule), layer = CELLS[kind], _RULES[kind], Layer(*stacked(params, int(directions)))
    weight = layer.hidden_weight
    x, for_y, *for_last = (y.to(weight.dtype) for y in (input, *grads))

    def as_rows(y: Operand) -> Operand:
        return y.move(0, 1).reshape(directions, steps * batch, y.sizes[-1])

    def backwards(*sequences: Operand) -> list[Operand]:
        return [flip(y, [0]) for y in sequences]

    given = from_input(x, layer)
    states = states_of(cell, given, layer, [y.to(x.dtype) for y in hx])
    before, after = ([y.narrow(0, start, steps) for y in states] for start in (0, 1))
    hidden = matmul(as_rows(before[0]), weight.move(1, 2))
    hidden = add(hidden, layer.hidden_bias.unsqueeze(1)) if layer.hidden_bias else hidden
    hidden = hidden.reshape(directions, steps, batch, cell.gates * units).move(0, 1)
    turn = _Turn(*(backwards(*y) for y in (cell.split(given), cell.split(hidden), before, after)))
    (for_h,) = backwards(in_turns(for_y.reshape(steps, batch, directions, units).move(1, 2)))
    for_h = add(for_h, for_last[0].unsqueeze(0).pad(0, 0, steps - 1))

    zero = Fill(hx[0].sizes, x.dtype, 0)
    *fields, carried = recur(
        steps,
        [*[zero] * (count - 1), (*for_last, zero)[1]],
        weight.unsqueeze(3),
        lambda products, fields: rule(turn, add(for_h, products[0]), fields[-1]),
    )
    fields, carried = backwards(*(y.narrow(0, 1, steps) for y in fields)), carried.select(0, steps)
    for_hidden = cat(fields[: cell.gates], 3)
    for_given = in_turns(cat([*fields[: cell.gates - 1], fields[-1]], 3))

    for_first = matmul(for_hidden.select(0, 0), weight)
    for_hx = [for_first, carried] if hx[1:] else [add(for_first, carried)]
    by_time = for_given.move(1, 2).reshape(steps * batch, directions * cell.gates * units)
    for_x = matmul(by_time, layer.input_weight.reshape(by_time.sizes[1], features))
    terms = as_rows(for_given), as_rows(for_hidden)
    inputs = x.reshape(steps * batch, features), as_rows(before[0])
    for_params = [matmul(y.move(1, 2), read) for y, read in zip(terms, inputs, strict=True)]
    for_params += [reduce(y, [1], "sum") for y in terms if layer.hidden_bias]
    each = (y.select(0, direction) for direction in range(int(directions)) for y in for_params)
    return tuple(y.to(input.dtype) for y in (for_x.reshape(*input.sizes), *for_hx, *each))
