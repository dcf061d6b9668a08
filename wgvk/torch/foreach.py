"""PyTorch's `_foreach_` operators. What a ListProgram cannot take goes tensor by tensor."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from wgvk.codegen.operands import Operand
from wgvk.layout.dtypes import convert_dtype
from wgvk.ops.registry import get_operator
from wgvk.tensor.torch_device import is_on_device
from wgvk.torch.list_programs import Argument, Function, ListProgram, Tensors
from wgvk.torch.memory import Layouts, Memory
from wgvk.torch.registered import call_registered
from wgvk.torch.runtime import get_runtime
from wgvk.torch.tensors import Form, forms_of, new_tensor, whole_order

aten: Any = torch.ops.aten
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_UNARY = "abs ceil exp floor log log1p neg reciprocal rsqrt sigmoid sign sqrt tanh"
_OPERATORS = {
    **{name: f"aten.{name}" for name in [*_UNARY.split(), "addcdiv", "addcmul"]},
    **{name: f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div", "lerp")},
    **dict.fromkeys(("maximum", "clamp_min"), "aten.maximum"),
    **dict.fromkeys(("minimum", "clamp_max"), "aten.minimum"),
    "pow": "aten.pow.Tensor_Tensor",
    "zero": "aten.zeros_like",
}
_TENSORS_IN_A_NORM = 24
_LOOP = torch._C.DispatchKey.CompositeExplicitAutograd


def register(library: torch.library.Library) -> None:
    functions = {name: _returning_a_list(get_operator(x)) for name, x in _OPERATORS.items()}
    for name, function in functions.items():
        for packet in (getattr(aten, f"_foreach_{name}{end}", None) for end in ("", "_")):
            for overload in packet.overloads() if packet else ():
                is_odd = overload == "ScalarAndTensor" or (
                    name[:4] == "addc" and overload == "Tensor"
                )
                if not is_odd and not overload.endswith("out"):
                    op = getattr(packet, overload)
                    library.impl(op, partial(_elementwise, op, function), "PrivateUse1")
    library.impl("_foreach_copy_", _copy, "PrivateUse1")
    library.impl("_foreach_norm.Scalar", _norm, "PrivateUse1")


def apply(function: Function, reads: Sequence[Any], writes: Sequence[Sequence[Tensor]]) -> bool:
    """Queues `writes = function(*reads)`, if it can. Each list that is written is also read."""
    with get_runtime().context.queue.lock:
        arguments = _arguments(reads)
        if arguments is None:
            return False
        described = dict(zip(map(id, reads), arguments, strict=True))
        written: list[Any] = [described[id(tensors)] for tensors in writes]
        if not _hold_back(function, arguments, written):
            return False
        for tensors, (memories, *_) in zip(writes, written, strict=True):
            torch.autograd.graph.increment_version(tensors)
            for memory in memories:
                memory.note_write()
        return True


def longest_vector() -> int:
    """The most elements of a tensor that `apply` takes."""
    return get_runtime().context.traits.binding_bytes // 4


def norms(tensors: Sequence[Tensor], order: float) -> list[tuple[list[int], Tensor]]:
    """Vectors of norms, each after the positions of its tensors, which are alike."""
    alike, runtime = defaultdict[Hashable, list[int]](list), get_runtime()
    for at, x in enumerate(tensors):
        alike[x.numel(), x.dtype].append(at)
    width = min(_TENSORS_IN_A_NORM, runtime.list_kernels.bindings)
    parts = (x[at : at + width] for x in alike.values() for at in range(0, len(x), width))
    return [
        (part, call_registered("wgvk.norms", [tensors[at] for at in part], float(order)))
        for part in parts
    ]


def _returning_a_list(operator: Callable[..., Operand]) -> Function:
    return lambda *operands: [operator(*operands)]


def _elementwise(op: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    reads = [*args, *kwargs.values()]
    if op._schema.is_mutable:
        if apply(function, reads, [args[0]]):
            return None
    elif results := _into_new_tensors(function, reads):
        return results
    return op._op_dk(_LOOP, *args, **kwargs)


def _into_new_tensors(function: Function, reads: Sequence[Any]) -> list[Tensor] | None:
    runtime = get_runtime()
    with runtime.context.queue.lock:
        arguments = _arguments(reads)
        lists = [x for x in arguments or () if isinstance(x, Tensors)]
        if not arguments or any(
            (x.dtype, x.forms) != (lists[0].dtype, lists[0].forms) for x in lists
        ):
            return None
        memories = [Memory(x.layout) for x in lists[0].memories]
        if not _hold_back(function, arguments, [lists[0]._replace(memories=memories)]):
            return None
        return [
            new_tensor(memory, x.dtype, x.shape, () if x.is_contiguous() else x.stride(), x.nbytes)
            for memory, x in zip(memories, reads[0], strict=True)
        ]


def _take_second(_: Operand, source: Operand) -> list[Operand]:
    return [source]


def _copy(tensors: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    if not apply(_take_second, [tensors, sources], [tensors]):
        aten._foreach_copy_.default._op_dk(_LOOP, tensors, sources)


def _norm(tensors: list[Tensor], ord: float = 2, dtype: Any = None) -> list[Tensor]:
    if (
        not tensors
        or dtype
        or not all(is_on_device(x) and x.dtype in _FLOATS and x.numel() for x in tensors)
    ):
        return list(aten._foreach_norm.Scalar._op_dk(_LOOP, tensors, ord, dtype))
    found = {
        at: y for part, x in norms(tensors, ord) for at, y in zip(part, x.unbind(), strict=True)
    }
    return [found[at] for at in range(len(tensors))]


def _hold_back(function: Function, reads: Sequence[Argument], writes: Sequence[Tensors]) -> bool:
    runtime, forms = get_runtime(), writes[0].forms
    queue, scalars = runtime.context.queue, [((), None)] * len(forms)
    if any(x.forms not in (forms, scalars) for x in reads if isinstance(x, Tensors)):
        return False
    if type(held := queue.held_back) is ListProgram and held.add(function, reads, writes):
        return True
    if not (program := ListProgram(runtime.list_kernels, forms)).add(function, reads, writes):
        return False
    queue.hold_back(program)
    return True


def _arguments(reads: Sequence[Any]) -> list[Argument] | None:
    """None unless all are numbers, or whole tensors of floats on the device."""
    arguments: list[Argument] = []
    for x in reads:
        if isinstance(x, Tensor):
            if x.ndim:
                return None
            x = x.item() if x.is_cpu else (found := _tensors([x])) and found.memories[0]
        elif isinstance(x, list):
            if not x or len(x) != len(reads[0]):
                return None
            x = _tensors(x) if isinstance(x[0], Tensor) else x
        numbers = [] if isinstance(x, Tensors | Memory) else x if isinstance(x, list) else [x]
        if not {int, float}.issuperset(map(type, numbers)):
            return None
        arguments.append(x)
    return arguments


def _tensors(tensors: Sequence[Tensor]) -> Tensors | None:
    try:
        memories, forms = forms_of(tensors)
    except AttributeError:  # one is not on the device
        return None
    if not (found := _as_columns(forms, (runtime := get_runtime()).layouts)):
        return None
    arrangements, scattered = found
    for at in scattered:
        with runtime.contiguous(tensors[at], is_written=False) as memories[at]:
            pass
    return Tensors(memories, arrangements, convert_dtype(tensors[0].dtype))


@lru_cache(256)
def _as_columns(forms: Sequence[Form], owner: Layouts) -> tuple[list[Hashable], list[int]] | None:
    """How each tensor's elements are arranged, and which are not yet in a contiguous buffer.

    None unless all are whole, not shared, and of one floating dtype.
    """
    arrangements: list[Hashable] = []
    for form in forms:
        layout, dtype, sizes, *_ = form
        if dtype is not forms[0][1] or dtype not in _FLOATS or not layout.shelf:
            return None
        order = whole_order(form)
        if order is None or layout.owner is not owner or not 0 < sizes.numel() <= longest_vector():
            return None
        arrangements.append((sizes, None if order == sorted(order) else tuple(order)))
    return arrangements, [at for at, x in enumerate(forms) if not x[0].meta.is_contiguous]
