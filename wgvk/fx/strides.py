"""Ties a Program to its examples' strides, if the module gives other results for other strides."""

import torch

from wgvk.fx.dim_orders import dim_order
from wgvk.fx.trials import Trials, random_floats, random_positives
from wgvk.layout.meta import TensorMeta
from wgvk.model.complex_tensors import as_real


def guard_strides(trials: Trials, has_writes: bool) -> None:
    """For a module that asks for strides, or `has_writes` to what may be a view or a copy."""
    layouts = (torch.Tensor.clone, torch.Tensor.contiguous, _reversed, _with_gaps)
    tried = (
        trials.run({}, random_floats, layout) or trials.run({}, random_positives, layout)
        for layout in layouts
    )
    runs = list(filter(None, tried))
    if not all(run.agrees and (not has_writes or run.formulas == runs[0].formulas) for run in runs):
        program = trials.program
        examples = (as_real(x) for x in trials.inputs_at({}) if isinstance(x, torch.Tensor))
        for value, x in zip(program.inputs, examples, strict=True):
            order = dim_order(x) or range(x.ndim)
            meta = TensorMeta(value.sizes, value.dtype, dim_order=tuple(order))
            program.strides[value] = meta.strides[: x.ndim]


def _reversed(x: torch.Tensor) -> torch.Tensor:
    dims = list(reversed(range(x.ndim)))
    return x.permute(dims).contiguous().permute(dims)


def _with_gaps(x: torch.Tensor) -> torch.Tensor:
    whole = x.new_zeros([2 * size + 1 for size in x.shape])
    return whole[tuple(slice(0, 2 * size, 2) for size in x.shape)].copy_(x)
