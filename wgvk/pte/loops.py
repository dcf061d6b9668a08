"""Finds the loops that ExecuTorch writes for `map` and `scan`. It cannot export `while_loop`.

Each counts up from 0, and ends in the same three instructions: add 1, compare, jump back.
"""

from collections.abc import Sequence
from typing import NamedTuple

from wgvk.errors import FileError
from wgvk.pte import schema
from wgvk.pte.names import STACK, kernel_name
from wgvk.pte.tables import Table, item

NO_LOOP = "it is damaged: its jumps make no loop"


class Loop(NamedTuple):
    """Positions of instructions, and numbers of values."""

    end: int  # of the body, before its results are put away
    after: int
    counter: int
    stride: int
    limit: int
    carried: dict[int, int]  # for each tensor, the one that it becomes for the next step
    stacked: dict[int, int]  # for each stack, the tensor that a step adds to it


def find_loops(plan: schema.Plan, calls: Sequence[Table]) -> dict[int, Loop]:
    """Each by the position of its first instruction."""

    def args_of(at: int, first: int, name: str, count: int) -> list[int]:
        """Those of an instruction in a loop if it calls `name`, and else none."""
        if at < first or not isinstance(call := calls[at], schema.KernelCall):
            return []
        operator = item(plan.operators, call.operator, "operator")
        is_same = name in (operator.name, kernel_name(operator.name, operator.overload))
        return list(call.args) if is_same and len(call.args) == count else []

    loops = {}
    for last, jump in enumerate(calls):
        if not isinstance(jump, schema.JumpCall) or (first := jump.target) > last:
            continue
        add, test = args_of(last - 2, first, "add", 3), args_of(last - 1, first, "eq", 3)
        counts = add and test and add[0] == add[2] == test[0] and test[2] == jump.test
        if not counts or first < 0 or first in loops:
            raise FileError(NO_LOOP)
        end, carried, stacked = last - 2, dict[int, int](), dict[int, int]()
        while (args := args_of(end - 1, first, STACK, 3)) and args[2] == add[0]:
            end, stacked[args[0]] = end - 1, args[1]
        while args := args_of(end - 1, first, "aten::copy_", 4):
            end, carried[args[0]] = end - 1, args[1]
        loops[first] = Loop(end, last + 1, add[0], add[1], test[1], carried, stacked)
    return loops
