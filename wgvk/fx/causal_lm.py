"""Imports a causal model of `transformers`, with a cache of fixed length as its state."""

import inspect
from typing import Any

import torch
from transformers.cache_utils import Cache, StaticLayer

from wgvk.compiler.program import Program
from wgvk.errors import UnsupportedError
from wgvk.fx.export import borrowed, import_module

_CHECKED_TOKENS = 5


def trained_length(model: Any) -> int | None:
    """LongRoPE changes all keys past its original length, which one Program and cache cannot."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def import_causal_lm(model: Any, length: int, chunk: int) -> Program:
    """A Program of `ids`, [1, count], and `positions`, [count]. It gives each token's logits."""
    with borrowed(model), torch.no_grad():
        module = _Cached(model.eval(), length)
        _check_cache(module)
        count = torch.export.Dim("count", max=min(length, chunk))
        example = torch.zeros(1, 2, dtype=torch.int64), torch.arange(2)
        shapes = {1: count}, {0: count}
        return import_module(module, example, {}, shapes, keeps_float64=False).program


class _Layer(StaticLayer):  # type: ignore[no-untyped-call]
    """Holds every position, so that the model's own masks make any window."""

    def __init__(self, owner: "_Cached", number: int, positions: torch.Tensor) -> None:
        super().__init__(owner.length)
        self._owner, self._number, self._positions = owner, number, positions
        self.is_initialized, self.cumulative_length = True, positions[0]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        written = []
        for name, rows in ((f"keys{self._number}", keys), (f"values{self._number}", values)):
            if not hasattr(self._owner, name):
                sizes = (*rows.shape[:2], self._owner.length, rows.shape[3])
                self._owner.register_buffer(name, rows.new_zeros(sizes))
            written.append(getattr(self._owner, name).index_copy_(2, self._positions, rows))
        return tuple(written)


class _Cached(torch.nn.Module):
    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length
        self._parameter_names = list(inspect.signature(model.forward).parameters)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> Any:
        count = self.model.config.get_text_config().num_hidden_layers
        cache = Cache(layers=[_Layer(self, number, positions) for number in range(count)])
        inputs = {"position_ids": positions[None], "cache_position": positions}
        inputs = {name: x for name, x in inputs.items() if name in self._parameter_names}
        name = "cache" if "cache" in self._parameter_names else "past_key_values"
        return self.model(ids, **inputs, **{name: cache}, use_cache=True).logits


def _check_cache(module: _Cached) -> None:
    """A model with another kind of memory would otherwise forget, unnoticed."""
    model, positions = module.model, torch.arange(min(_CHECKED_TOKENS, module.length))
    problem = f"{type(model).__name__} does not work with a plain cache of keys and values"
    ids = (positions[None] * 7 + 3) % model.get_input_embeddings().weight.shape[0]
    try:
        want = model(ids, use_cache=False).logits.float()
        parts = [module(ids[:, at], at) for at in (positions[:-1], positions[-1:])]
    except Exception as error:
        raise UnsupportedError(f"{problem}: {error!r:.300}") from error
    tolerance = 1e-3 if parts[0].dtype is torch.float32 else 0.1
    if not (torch.cat(parts, 1).float() - want).norm() <= tolerance * want.norm():
        raise UnsupportedError(problem)
    for buffer in module.buffers(recurse=False):
        buffer.zero_()
