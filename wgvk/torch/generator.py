"""The device's generator of random numbers: a key, and a count of the draws that were made."""

import numpy as np
import torch

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import Array
from wgvk.layout.symbolic import Symbols, symbol
from wgvk.locks import Lock
from wgvk.ops.views import cat

_WORDS = ("key_low", "key_high", "draws_low", "draws_high")


class Generator:
    """It lives on the host, so that saving and restoring it waits for nothing."""

    def __init__(self, key: int) -> None:
        self._lock = Lock()
        self.seed(key)

    def initial_seed(self) -> int:
        return int(self._state[0])

    def seed(self, key: int) -> None:
        self._state = np.array([int(key) % 2**64, 0], "<u8")

    def take(self, draws: int) -> Array:
        """The seed for the next so many draws."""
        with self._lock:
            seed = self._state.view("<i4").copy()
            self._state[1] += draws
            return seed

    def take_as_symbols(self) -> Symbols:
        """One draw's seed, as the values for `runtime_seed`."""
        return Symbols(dict(zip(_WORDS, self.take(1).view("<u4").tolist(), strict=True)))

    def get_state(self) -> torch.Tensor:
        return torch.from_numpy(self._state.view(np.uint8).copy())

    def set_state(self, state: torch.Tensor) -> None:
        if (state.dtype, state.shape) != (torch.uint8, (self._state.nbytes,)):
            raise ArgumentError("the state does not come from torch.wgvk.get_rng_state()")
        self._state = state.cpu().numpy().copy().view("<u8")


def runtime_seed() -> Operand:
    """A seed that is no part of a plan: each run gives its words."""
    return cat([_word(name) for name in _WORDS])


def _word(name: str) -> Operand:
    return IndexValue([1], lambda _: symbol(name, 0, 2**32 - 1))


generator = Generator(torch.initial_seed())
