"""`torch.distributed` for the device: a collective runs on copies, through the CPU's backend."""

import warnings
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

_PREFIX = "c10d::"


def register() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    names = (x for x in torch._C._dispatch_get_all_op_names() if x.startswith(_PREFIX))
    for name in names:
        op = getattr(torch.ops.c10d, name.removeprefix(_PREFIX)).default
        if any(str(result.type).endswith("Work") for result in op._schema.returns):
            with warnings.catch_warnings(action="ignore"):  # PyTorch's own want a backend in C++
                library.impl(op, partial(_on_copies, op), "PrivateUse1", allow_override=True)
    return library


def _on_copies(op: Any, /, *args: Any) -> Any:
    """The first argument receives, in all but a `send`. The work is done when this returns."""
    c10d: Any = torch._C._distributed_c10d
    with torch.no_grad():
        copies = pytree.tree_map_only(torch.Tensor, lambda x: x.cpu().contiguous(), args)
        result = op(*copies)
        c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        received = pytree.tree_leaves(args[0])
        if op is not torch.ops.c10d.send.default:
            for tensor, copy in zip(received, pytree.tree_leaves(copies[0]), strict=True):
                tensor.copy_(copy)
    future = torch.futures.Future[Any]()
    future.set_result(received)
    work = c10d._create_work_from_future(future).boxed()
    return (args[0], work) if isinstance(result, tuple) else work
