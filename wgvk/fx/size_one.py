"""Dynamic sizes of 1 and 0, which export treats as cases apart.

It makes an example's size of 1 static, and it traces as if no dynamic size were 1, without noting
where the module asked. Most programs are right for 1 all the same; this finds those that are not.
It does the same for 0, where that has been asked for.
"""

import contextlib
from collections.abc import Collection, Hashable, Iterable, Mapping
from functools import reduce
from itertools import combinations, islice, product
from typing import Any

import torch
from torch.export import Dim
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path

from wgvk.compiler.program import symbol_names
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.fx.sizes import NOT_ONE, NOT_ZERO
from wgvk.fx.trials import Point, Trials, random_floats, random_positives
from wgvk.layout.guards import Guard
from wgvk.layout.symbolic import Size, bounds, is_less, maximum, surely_less

_MOST_POINTS = 64


def dynamic_dims(
    module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any
) -> tuple[Any, dict[int, dict[int, Any]]]:
    """`shapes` with an entry for every input, and the dynamic dims of each example by its id."""
    inputs: Any = _combine_args(module, args, kwargs)
    if isinstance(shapes, Mapping):
        shapes = {**dict.fromkeys(inputs), **shapes}
    else:
        inputs = type(shapes)(inputs.values())
    found: dict[int, dict[int, Any]] = {}

    def note(_: object, example: Any, spec: Any) -> None:
        if isinstance(example, torch.Tensor) and spec:
            dims = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
            found[id(example)] = {
                dim: size
                for dim, size in dims
                if size not in (None, Dim.STATIC)
                and not isinstance(size, int)
                and dim < example.ndim
            }

    _tree_map_with_path(note, inputs, shapes, tree_name="inputs")
    return shapes, found


def may_be_zero(declaration: Any) -> bool:
    """Whether it is a hint such as `Dim.DYNAMIC(min=0)`. A named Dim has that min by default."""
    return isinstance(declaration, type(Dim.DYNAMIC)) and declaration.min == 0


def widened(example: torch.Tensor, dims: Mapping[int, Any]) -> torch.Tensor:
    """An example that is repeated along each dynamic dim of size 1, or is zeros for one of 0."""
    for dim in dims:
        if example.shape[dim] == 0:
            example = example.new_zeros(
                [2 if d == dim % example.ndim else n for d, n in enumerate(example.shape)]
            )
        example = torch.cat([example, example], dim) if example.shape[dim] == 1 else example
    return example


def guard_sizes_of_one(trials: Trials, conditions: Iterable[Any]) -> None:
    """Makes calls refuse the sizes at which the module does something else than its trace.

    Args:
        conditions: What the module has asked of its sizes. Each must hold in a call, unless a size
            is 1 or 0 and the other branch has been found to compute the same.
    """
    program, slacks, late = trials.program, dict[Any, Size](), trials.program.late_symbols
    for condition in conditions:
        with contextlib.suppress(UnsupportedError):  # it is about data, or about floats
            slack = trials.size.slack(condition)
            if late.isdisjoint(symbol_names([slack])):
                slacks[condition] = slack
    sizes = {str(size): size for size in trials.size.symbols if bounds(size)[0] <= 1}
    small = {name: range(int(bounds(size)[0]), 2) for name, size in sizes.items()}
    harmless, room = set[Any](), max(_MOST_POINTS, sum(map(len, small.values())))
    for count in range(1, len(sizes) + 1):
        points = (
            dict(zip(names, values, strict=True))
            for names in combinations(sizes, count)
            for values in product(*map(small.__getitem__, names))
        )
        chosen = list(islice(points, room + 1))
        if (room := room - len(chosen)) < 0:
            above_one = sum(is_less(1, size) for size in sizes.values())
            too_many = f"{count} or more dynamic sizes cannot be 1 at once; fix some of them"
            program.guards.append(
                Guard(above_one - len(sizes) + count - 1, too_many, ArgumentError)
            )
            break
        for point in filter(trials.accepts, chosen):
            symbols = trials.symbols_at(point)
            broken = {key for key, slack in slacks.items() if symbols.evaluate(slack) < 0}
            if _is_right_at(trials, point, broken):
                harmless |= broken
            else:
                # Other sizes that are below 2 as well make another point.
                slack = sum(
                    maximum(n - point[name], point[name] - n)
                    if name in point
                    else maximum(2 - n, 0)
                    for name, n in sizes.items()
                )
                message = NOT_ONE if all(point.values()) else NOT_ZERO
                program.guards.append(Guard(slack - 1, message, ArgumentError))
    for condition, slack in slacks.items():
        if condition in harmless:
            slack = reduce(maximum, (1 - size for size in sizes.values()), slack)
        if not surely_less(-1, slack):
            program.guards.append(trials.size.guard(condition, slack))


def _is_right_at(trials: Trials, point: Point, broken: Collection[Hashable]) -> bool:
    """`broken` are the conditions that do not hold at that point."""
    draws = [lambda x: x, random_floats, random_positives]
    runs = [run for draw in (draws if broken else draws[1:2]) if (run := trials.run(point, draw))]
    if runs and not broken:
        return runs[0].agrees
    if trials.run({}, draws[0]) is None:  # PyTorch cannot run it at all: an operator may be wgvk's
        return not broken
    runs = runs or list(filter(None, [trials.run(point, draws[0])]))
    if not runs or not all(run.agrees for run in runs):
        return False
    # A module that has code of its own for tracers differs from its trace at any size.
    return trials.has_traced_formulas(point) or not trials.has_traced_formulas({})
