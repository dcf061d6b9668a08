"""What a Builder writes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from wgvk.codegen.module import Dispatch
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Size


@dataclass
class Recipe:
    """How to compute something, in terms of numbered slots of memory."""

    dispatches: list[Dispatch] = field(default_factory=list)
    scratch: dict[int, TensorMeta] = field(default_factory=dict)
    # Constants rearranged for their kernels: made once, by their own dispatches, and kept.
    packed: dict[int, tuple[TensorMeta, list[Dispatch]]] = field(default_factory=dict)
    # The recipe suits dynamic sizes only while none of these is negative.
    assumptions: list[Size] = field(default_factory=list)
    # For each problem that `wgvk tune` can time, its schedules, the likeliest first.
    choices: dict[str, Sequence[tuple[int, ...]]] = field(default_factory=dict)

    @property
    def all_dispatches(self) -> list[Dispatch]:
        return [*(d for _, packing in self.packed.values() for d in packing), *self.dispatches]
