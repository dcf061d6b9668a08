"""Dynamic sizes of 1, which export treats as a case apart.

It makes an example's size of 1 static, and it traces as if no dynamic size were 1, without noting
where the module asked. Most programs are right for 1 all the same; this finds those that are not.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from wgvk.fx.reference import flat_inputs, relative_error, run_graph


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


def widened(example: torch.Tensor, dims: Mapping[int, Any]) -> torch.Tensor:
    """An example that is repeated along each dynamic dim of size 1."""
    for dim in dims:
        example = torch.cat([example, example], dim) if example.shape[dim] == 1 else example
    return example


def symbols_wrong_at_one(
    module: torch.nn.Module, exported: ExportedProgram, declared: list[dict[int, Any]]
) -> set[Any]:
    """The symbols that may not be 1: by their `min`, or since the program then leaves the module.

    Both run in PyTorch, on the examples cut down to that size.
    """
    specs = zip(
        exported.graph.find_nodes(op="placeholder"),
        exported.graph_signature.input_specs,
        strict=True,
    )
    traced = [node.meta.get("val") for node, spec in specs if spec.kind is InputKind.USER_INPUT]
    sizes = [
        {
            dim: n.node.expr
            for dim, n in enumerate(getattr(x, "shape", ()))
            if isinstance(n, torch.SymInt)
        }
        for x in traced
    ]
    wrong = {
        size
        for own, dims in zip(sizes, declared, strict=True)
        for dim, size in own.items()
        if (getattr(dims.get(dim), "min", None) or 0) > 1
    }
    examples = flat_inputs(exported, *exported.example_inputs)
    lengths = {
        size: x.shape[dim]
        for x, own in zip(examples, sizes, strict=True)
        for dim, size in own.items()
        if size.is_Symbol and size not in wrong
    }
    # Sizes that are equal in the examples may have to be equal, or may not.
    alone = {frozenset([symbol]) for symbol in lengths}
    together = {frozenset(s for s in lengths if lengths[s] == n) for n in lengths.values()}

    def agrees(ones: frozenset[Any]) -> bool:
        inputs = []
        for x, own in zip(examples, sizes, strict=True):
            for dim, size in own.items():
                if (cut := size.subs(dict.fromkeys(ones, 1))).is_Integer:
                    x = x.narrow(dim, 0, int(cut))
            inputs.append(x.clone() if isinstance(x, torch.Tensor) else x)
        got, _ = run_graph(exported, inputs, keep=False)
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        args, kwargs = pytree.tree_unflatten(inputs, exported.call_spec.in_spec)
        want = pytree.tree_leaves(torch.func.functional_call(module, buffers, args, kwargs))
        return all(map(_are_close, got, want))

    for ones in alone | together:
        # Sizes that PyTorch cannot run are caught by the Program's own checks.
        with contextlib.suppress(Exception), torch.no_grad():
            wrong |= set() if agrees(ones) else ones
    return wrong


def _are_close(got: Any, want: Any) -> bool:
    if not isinstance(want, torch.Tensor):
        return bool(got == want)
    tolerance = max(1e-4, 8 * torch.finfo(want.dtype).eps) if want.is_floating_point() else 0
    return got.shape == want.shape and relative_error(got, want) <= tolerance
