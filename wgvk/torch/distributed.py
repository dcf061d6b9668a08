"""`torch.distributed` for the device: a collective runs on copies, through the CPU's backend."""

import threading
import warnings
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

_PREFIX = "c10d::"


def register(library: torch.library.Library) -> None:
    if not torch.distributed.is_available():
        return
    names = (x for x in torch._C._dispatch_get_all_op_names() if x.startswith(_PREFIX))
    for name in names:
        op = getattr(torch.ops.c10d, name.removeprefix(_PREFIX)).default
        if any(str(result.type).endswith("Work") for result in op._schema.returns):
            with warnings.catch_warnings(action="ignore"):  # PyTorch's own want a backend in C++
                library.impl(op, partial(_on_copies, op), "PrivateUse1", allow_override=True)


def _on_copies(op: Any, /, *args: Any) -> Any:
    """The first argument receives, in all but a `send`. A collective is done when this returns."""
    c10d: Any = torch._C._distributed_c10d
    with torch.no_grad():
        copies = pytree.tree_map_only(torch.Tensor, lambda x: x.cpu().contiguous(), args)
    result, future = op(*copies), torch.futures.Future[Any]()
    own = [] if op is torch.ops.c10d.send.default else pytree.tree_leaves(args[0])
    is_between_two = op in (torch.ops.c10d.send.default, torch.ops.c10d.recv_.default)

    @torch.no_grad()
    def finish() -> None:
        try:
            c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
            for tensor, copy in zip(own, pytree.tree_leaves(copies[0]), strict=False):
                tensor.copy_(copy)
        except Exception as error:
            if not is_between_two:
                raise
            future.set_exception(error)
        else:
            future.set_result(own)

    if is_between_two:
        threading.Thread(target=finish, daemon=True).start()  # its partner may come later
    else:
        finish()
    work = c10d._create_work_from_future(future).boxed()
    return (args[0], work) if isinstance(result, tuple) else work
