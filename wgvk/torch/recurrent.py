"""The steps of an LSTM and a GRU, which PyTorch expects every accelerator to have fused."""

import torch
from torch import Tensor


def register(library: torch.library.Library) -> None:
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # autograd then records their parts
        library.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", gru_cell, key)


def lstm_cell(
    given: Tensor, hidden: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, ...]:
    enter, keep, new, leave = sum((b for b in biases if b is not None), given + hidden).chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(
    given: Tensor,
    hidden: Tensor,
    state: Tensor,
    given_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    terms = (x if b is None else x + b for x, b in ((given, given_bias), (hidden, hidden_bias)))
    reset, keep, new = zip(*(x.chunk(3, 1) for x in terms), strict=True)
    candidate = (new[0] + torch.add(*reset).sigmoid() * new[1]).tanh()
    return candidate.lerp(state, torch.add(*keep).sigmoid()), state.new_empty(0)
