"""Finds the way to compute each ATen operator: the registry, a decomposition, or the CPU."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from wgvk.errors import ArgumentError, ArgumentTypeError, DeviceError, UnsupportedError
from wgvk.ops.recurrent import CELLS
from wgvk.ops.registry import get_operator, has_operator, list_operators
from wgvk.ops.sized_by_data import RULES, rule_for
from wgvk.tensor.torch_device import device_tensors, is_on_device
from wgvk.torch import adaptors
from wgvk.torch.complex_tensors import has_complex_form, is_complex_call, run_complex
from wgvk.torch.cpu_fallback import call_on_cpu, run_on_cpu
from wgvk.torch.plans import Kernel
from wgvk.torch.registered import call_registered
from wgvk.torch.runtime import Declined, OnHost, get_runtime
from wgvk.torch.tensors import NAME
from wgvk.trees import leaves

aten: Any = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format"}
# The registry's forms of these see no storage, or leave out what only a gradient needs.
_NOT_EAGER = {"as_strided_copy", "resize", "_unsafe_view", "_embedding_bag", "lift_fresh_copy"}
_WITH_OWN_GRADIENTS = {"scaled_dot_product_attention", "_fused_rms_norm", *CELLS}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_USUAL = frozenset([*_PLAIN, bool, int, float, str, list, type(None)])


class _Decomposing(threading.local):
    def __init__(self) -> None:
        self.ops: set[Any] = set()


_decomposing = _Decomposing()


def register(library: torch.library.Library) -> None:
    """Gives the device the registry's operators and their twins that work in place."""
    for op in dict.fromkeys([*_registered(), *adaptors.FUNCTIONS]):
        kernel = _kernel_for(op)
        if _is_composite(op) and _base_name(op) not in _WITH_OWN_GRADIENTS:
            library.impl(op, partial(run_unless_recorded, op), "AutogradPrivateUse1")
        learns = op in (aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
        run = partial(_train_batch_norm, op) if learns else partial(_run, kernel)
        library.impl(op, run, "PrivateUse1")
        for twin in overloads(_base_name(op).removesuffix("_functional") + "_"):
            is_own = not _is_composite(twin) and twin is not aten.copy_.default
            if is_own and _functional(twin) is op and torch.Tag.inplace_view not in twin.tags:
                library.impl(
                    twin, partial(_run, kernel._replace(op=twin, in_place=True)), "PrivateUse1"
                )


def _train_batch_norm(op: Any, /, *args: Any) -> Any:
    """It changes the running statistics, although its schema does not say so."""
    if not args[5] or args[3] is None or args[4] is None or not args[0].numel():
        return run_operator(op, *args)
    *results, mean, variance = run_operator(aten._native_batch_norm_legit_functional.default, *args)
    for old, new in zip(args[3:5], (mean, variance), strict=True):
        device_tensors().donate(old, new)
    return tuple(results)


def run_operator(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run(_kernel_for(op), *args, **kwargs)


def run_in_place(op: Any, functional: Any, *args: Any) -> Any:
    return _run(Kernel(op, get_operator(str(functional)), in_place=True), *args)


def fall_back(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For any operator that has no kernel of its own on the device."""
    if op.namespace != "aten" and _is_eager(op):
        return run_operator(op, *args, **kwargs)
    functional = _functional(op)
    if functional and _has_gpu_form(functional):
        return _through_functional(op, functional, args, kwargs)
    return _decompose(op, args, kwargs)


def _run(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    if kernel.draws and kwargs.get("generator") is not None:
        return call_on_cpu(kernel.op, args, kwargs)  # the generator is the CPU's
    try:
        return get_runtime().run(kernel, args, kwargs)
    except OnHost:
        reason = None
    except Declined as declined:
        reason = declined.args[0]
    if reason is None:
        args, kwargs = _uploaded(kernel, args, kwargs)
        return _run(kernel, *args, **kwargs)
    if _is_composite(kernel.op):
        return spelled_out(kernel.op, *args, **kwargs)
    if is_complex_call(kernel.op, args, kwargs):
        if kernel.in_place:
            return fall_back(kernel.op, *args, **kwargs)
        reason = UnsupportedError("with complex numbers")
    if isinstance(reason, UnsupportedError):
        if kernel.op is aten.copy_.default and args[0].dtype is args[1].dtype:
            raise UnsupportedError(*reason.args)  # the way to the CPU takes this very copy
        return _decompose(kernel.op, args, kwargs, reason)
    return run_on_cpu(kernel.op, args, kwargs, reason)


def run_unless_recorded(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a composite operator, whose parts autograd and tracers must see."""
    wants_gradient = torch.is_grad_enabled()
    is_recorded = is_traced()
    if wants_gradient or not _USUAL.issuperset(map(type, args)):
        is_recorded = is_recorded or any(
            type(x) not in _PLAIN or (wants_gradient and x.requires_grad)
            for x in leaves(args, torch.Tensor)
        )
    if is_recorded:
        return spelled_out(op, *args, **kwargs)
    return _run(_kernel_for(op), *args, **kwargs)


def spelled_out(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A composite operator, as PyTorch makes it of others."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_traced() -> bool:
    """Whether a transform or a dispatch mode must see each operator."""
    return is_transformed() or bool(torch._C._len_torch_dispatch_stack())


def is_transformed() -> bool:
    """Whether forward-mode autograd or one of torch.func's transforms is at work."""
    return forward_ad._current_level >= 0 or bool(torch._C._are_functorch_transforms_active())


def _uploaded(kernel: Kernel, args: Any, kwargs: Any) -> Any:
    """As on CUDA, a tensor of rank 0 and an index may be on the CPU."""

    def upload(is_index: bool, x: torch.Tensor) -> torch.Tensor:
        if is_on_device(x):
            return x
        if (
            x.device.type != "cpu"
            or (x.ndim and not is_index)
            or (kernel.in_place and x is args[0])
        ):
            raise DeviceError(
                f"Expected all tensors to be on the same device, but {kernel.op} found at least "
                f"two devices, {NAME}:0 and {x.device}"
            )
        return x.to(NAME, torch.complex64 if x.is_complex() else None)  # as a Python number

    names = (parameter.name for parameter in kernel.op._schema.arguments)
    moved = [
        pytree.tree_map_only(
            torch.Tensor, partial(upload, name == "indices" and type(x) is list), x
        )
        for name, x in zip(names, args, strict=False)
    ]
    return moved, pytree.tree_map_only(torch.Tensor, partial(upload, False), kwargs)


def _decompose(op: Any, args: Any, kwargs: Any, reason: Exception | None = None) -> Any:
    """A decomposition may end in the operator itself, which then has to run on the CPU."""
    is_complex = is_complex_call(op, args, kwargs)
    if sized := rule_for(str(op), [*args, *kwargs.values()]):
        if is_complex:
            return run_on_cpu(op, args, kwargs, UnsupportedError("with complex numbers"))
        with suppress(UnsupportedError):
            return sized(call_registered, lambda x: int(x.item()), *args, **kwargs)
    if is_complex and has_complex_form(op):
        with suppress(UnsupportedError):
            return run_complex(op, args, kwargs)
    rule = _decompositions().get(op)
    if rule and op not in _decomposing.ops:
        _decomposing.ops.add(op)
        try:
            result = rule(*args, **kwargs)
        finally:
            _decomposing.ops.remove(op)
        if result is not NotImplemented:
            return result if op._schema.is_mutable else _own_storage(result, (args, kwargs))
    return run_on_cpu(op, args, kwargs, reason)


def _own_storage(result: Any, inputs: Any) -> Any:
    """A decomposition may return a view, where its operator promises a new tensor."""
    taken = {x.untyped_storage()._cdata for x in pytree.tree_leaves(inputs) if is_on_device(x)}

    def own(x: torch.Tensor) -> torch.Tensor:
        if x.untyped_storage()._cdata in taken or x.untyped_storage().nbytes() != x.nbytes:
            x = x.clone()
        taken.add(x.untyped_storage()._cdata)
        return x

    return pytree.tree_map_only(torch.Tensor, own, result)


def _through_functional(op: Any, functional: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Computes new tensors, and copies them into `out` or into the first argument."""
    outs = [kwargs.pop(x.name) for x in op._schema.arguments if x.is_out] or [args[0]]
    outs = pytree.tree_leaves(outs)
    names = {parameter.name for parameter in functional._schema.arguments}
    if "dtype" in names and kwargs.get("dtype") is None and outs[0] is not args[0]:
        kwargs["dtype"] = outs[0].dtype
    if _is_eager(functional):
        results = run_operator(functional, *args, **kwargs)
    else:
        placement = {"device": outs[0].device} if "device" in names else {}
        results = _decompose(functional, args, kwargs | placement)
    for out, result in zip(outs, pytree.tree_leaves(results), strict=True):
        if not torch.can_cast(result.dtype, out.dtype):
            raise ArgumentTypeError(
                f"{op}: a {result.dtype} result cannot be stored as {out.dtype}"
            )
        if out.shape != result.shape and any(out is arg for arg in args):
            raise ArgumentError(f"{op}: sizes {list(result.shape)} do not fit {list(out.shape)}")
        out.resize_(result.shape).copy_(result)
    return None if not op._schema.returns else outs[0] if len(outs) == 1 else tuple(outs)


def _registered() -> Iterator[Any]:
    """Those that make or rearrange tensors are left to PyTorch, which reduces them to a few."""
    for operator in list_operators():
        space, name, overload = operator.name.split(".")
        op = getattr(getattr(aten, name, None), overload, None) if space == "aten" else None
        if op and _is_eager(op) and not {"device", "memory_format"} & _names(op):
            yield op


def _is_composite(op: Any) -> bool:
    """Whether PyTorch spells it out in other operators, and so gives it no derivative."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


def _is_eager(op: Any) -> bool:
    is_new = not any(result.alias_info for result in op._schema.returns)
    return has_operator(str(op)) and is_new and _base_name(op) not in _NOT_EAGER


def _has_gpu_form(op: Any) -> bool:
    return (
        _is_eager(op)
        or str(op) in RULES
        or (op in _decompositions() and op not in _decomposing.ops)
    )


@cache
def _kernel_for(op: Any) -> Kernel:
    if op in adaptors.FUNCTIONS:
        return Kernel(op, adaptors.FUNCTIONS[op])
    properties = (operator := get_operator(str(op))).properties
    weight = properties.weight if properties.factors else None
    return Kernel(op, operator, False, weight, properties.takes_runtime_floats, properties.draws)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Without those of random operators, some of which end in one another."""
    from torch._decomp import decomposition_table

    seeded = torch.Tag.nondeterministic_seeded
    # PyTorch's own loop over the groups, for the gradient of a mixture's weights.
    grouped, key = aten._grouped_mm.default, torch._C.DispatchKey.CompositeExplicitAutograd
    rules = (decomposition_table | {grouped: partial(grouped._op_dk, key)}).items()
    return {op: rule for op, rule in rules if seeded not in getattr(op, "tags", [seeded])}


@cache
def _functional(op: Any) -> Any:
    """The operator that returns what `op` stores in `out` or in its first argument."""
    if op.namespace != "aten" or not op._schema.is_mutable:
        return None
    name = _base_name(op)
    candidates = overloads(name if name.endswith("__") else name.removesuffix("_"))
    candidates = [*candidates, *overloads(f"{name}functional")]
    wanted = _inputs(op)
    return next((x for x in candidates if not x._schema.is_mutable and _inputs(x) == wanted), None)


def _inputs(op: Any) -> list[tuple[str, str]]:
    parameters = (x for x in op._schema.arguments if not x.is_out and x.name not in _PLACEMENT)
    return [(x.name, str(x.type)) for x in parameters]


def overloads(name: str) -> Sequence[Any]:
    """Those that the dispatcher knows; others exist only for TorchScript."""
    packet = getattr(aten, name, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())]


def _names(op: Any) -> set[str]:
    return {parameter.name for parameter in op._schema.arguments}


def _base_name(op: Any) -> str:
    return str(op._schema.name).partition("::")[2]
