"""Schedule: compiled work as plain data, which a Builder writes and an Executable runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from wgvk.codegen.module import Dispatch
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Size, Symbols


@dataclass
class Schedule:
    """Dispatches over numbered slots of memory. Slots not listed here are the caller's."""

    dispatches: list[Dispatch] = field(default_factory=list)
    scratch: dict[int, TensorMeta] = field(default_factory=dict)
    # Constants rearranged for their kernels: made once, by their own dispatches, and kept.
    packed: dict[int, tuple[TensorMeta, list[Dispatch]]] = field(default_factory=dict)
    # The schedule suits dynamic sizes only while none of these is negative.
    assumptions: list[Size] = field(default_factory=list)
    # For each problem that `wgvk tune` can time, its schedules, the likeliest first.
    choices: dict[str, Sequence[tuple[int, ...]]] = field(default_factory=dict)

    def suits(self, symbols: Symbols) -> bool:
        return all(symbols.evaluate(slack) >= 0 for slack in self.assumptions)

    @property
    def all_dispatches(self) -> list[Dispatch]:
        return [*(d for _, packing in self.packed.values() for d in packing), *self.dispatches]
