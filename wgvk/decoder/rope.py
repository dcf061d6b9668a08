"""Rotary position embeddings, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from wgvk.errors import FileError
from wgvk.layout.dtypes import Array

_LARGEST_HEAD = 512


@dataclass(frozen=True, eq=False)
class Rope:
    """How the first features of each head turn, in pairs, as the position grows.

    Attributes:
        frequencies: For each pair, its angle per position.
        magnitude: What the turned features are multiplied by.
        long_frequencies: Those of a sequence that is longer than `original_length`, if they differ.
    """

    frequencies: Array
    magnitude: float = 1.0
    long_frequencies: Array | None = None
    original_length: int = 0

    @classmethod
    def of(cls, base: float, features: int) -> Self:
        if not (base > 1 and 0 < features <= _LARGEST_HEAD and features % 2 == 0):
            raise FileError(f"there is no rope with a base of {base} over {features} features")
        # In float32, as the models were trained: a last bit shows after thousands of positions.
        return cls(1 / np.float32(base) ** (np.arange(0, features, 2, dtype="f") / features))

    def slowed(self, factors: Array | float) -> Self:
        """Linear scaling: by one factor, or by one for each pair."""
        if not np.all(np.asarray(factors) > 0):
            raise FileError("a rope's scaling factors must be positive")
        return replace(self, frequencies=self.frequencies / np.asarray(factors, "f"))

    def llama3(self, factor: float, original_length: int, low: float, high: float) -> Self:
        """Slows the pairs that make under `low` turns in the original length; none over `high`."""
        turns = original_length * self.frequencies / (2 * math.pi)
        return self._blended(factor, np.clip((high - turns) / (high - low), 0, 1))

    def yarn(
        self,
        factor: float,
        original_length: int,
        magnitude: float | None = None,
        turns: tuple[float, float] = (32, 1),
        truncate: bool = True,
    ) -> Self:
        """Like `llama3`, with a ramp over the pairs' numbers, between those that make `turns`."""
        pairs, step = len(self.frequencies), -math.log(self.frequencies[1])
        first, last = (math.log(original_length / (2 * math.pi * count)) / step for count in turns)
        if truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        ramp = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        magnitude = yarn_magnitude(factor) if magnitude is None else magnitude
        return replace(self._blended(factor, ramp), magnitude=magnitude)

    def longrope(self, short: Array, long: Array, original_length: int, magnitude: float) -> Self:
        """Factors for each pair, of which a sequence's length chooses one set."""
        frequencies = (self.slowed(factors).frequencies for factors in (short, long))
        return type(self)(next(frequencies), magnitude, next(frequencies), original_length)

    def _blended(self, factor: float, share: Array) -> Self:
        return self.slowed(1 / (share / factor + 1 - share))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
