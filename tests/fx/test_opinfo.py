"""PyTorch's own samples. Each call of a registered operator that one makes is run on the GPU too.

`pytest tests/fx/test_opinfo.py --all-samples` runs all; without the flag, a seeded share runs.
"""

import random
import re
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import wgvk
from tests.fx import opinfo_exceptions
from tests.support import assert_matches, get_test_context, run_program

pytestmark = pytest.mark.slow

DTYPES = [torch.float32, torch.float16, torch.int64, torch.bool]
CALLS_PER_TEST = 2
NOT_INFERENCE = "loss|entropy|dropout|kl_div|fractional|unpool|rrelu"
REGISTERED = {x.name.split(".")[1].strip("_") for x in wgvk.list_operators()}
REGISTERED -= {"cond", "fft"}  # wgvk's own operators, which share a name with one of OpInfo's


def is_relevant(info):
    names = {info.name.split(".")[-1], info.aten_name or "", *(a.name for a in info.aliases)}
    is_registered = any(name.strip("_") in REGISTERED for name in names)
    is_layer = info.name.startswith("nn.functional.") and not re.search(NOT_INFERENCE, info.name)
    return is_registered or is_layer or info.name in opinfo_exceptions.ALSO_REACH_OPERATORS


class Recorder(TorchDispatchMode):
    """Notes each call of a registered operator, with all its arguments in order."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = pytree.tree_map_only(torch.Tensor, keep, (args, kwargs or {}))
        result = op(*args, **kwargs or {})
        if wgvk.has_operator(str(op)):
            self.calls.append((op, *before))
        return result


def keep(tensor):
    is_plain = tensor.layout == torch.strided and not tensor.is_complex()
    return tensor.detach().clone(memory_format=torch.contiguous_format) if is_plain else tensor


def record(info, dtype):
    torch.manual_seed(0)
    recorder = Recorder()
    with warnings.catch_warnings(action="ignore"):
        for sample in info.sample_inputs("cpu", dtype):
            with recorder:
                info(sample.input, *sample.args, **sample.kwargs)
    return [call for call in recorder.calls if not opinfo_exceptions.reason_to_skip(*call)]


def check(op, args, kwargs, context):
    schema = op._schema.arguments
    given = {**dict(zip((p.name for p in schema), args, strict=False)), **kwargs}
    got = run_program(
        str(op), *(given.get(p.name, p.default_value) for p in schema), context=context
    )
    want = op(*args, **kwargs)
    if compare := opinfo_exceptions.COMPARISONS.get(str(op)):
        return compare(got, want, *args, **kwargs)
    floor = 1 if torch.Tag.pointwise in op.tags else None
    try:
        assert_matches(got, want, floor)
    except AssertionError:
        # Some of PyTorch's kernels round at each step, where wgvk computes in float32 throughout.
        precise = op(*pytree.tree_map(widen, args), **pytree.tree_map(widen, kwargs))
        assert_matches(got, pytree.tree_map(lambda x, y: x.to(y.dtype), precise, want), floor)


def widen(argument):
    is_float = isinstance(argument, torch.Tensor) and argument.is_floating_point()
    return argument.double() if is_float else argument


def describe(op, args, kwargs):
    shown = pytree.tree_map_only(
        torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs)
    )
    return f"{op}{shown}"


@pytest.mark.parametrize(
    ("info", "dtype"),
    [
        pytest.param(info, dtype, id=f"{info.full_name}-{str(dtype)[6:]}")
        for info in op_db
        if is_relevant(info)
        for dtype in DTYPES
        if info.supports_dtype(dtype, "cpu")
    ],
)
def test_samples(info, dtype, request):
    calls = list({describe(*call): call for call in record(info, dtype)}.items())
    if not calls:
        pytest.skip("its samples reach no registered operator")
    chance = random.Random(request.node.name)
    if not request.config.getoption("--all-samples"):
        calls = chance.sample(calls, min(len(calls), CALLS_PER_TEST))
    for description, call in calls:
        try:
            check(*call, get_test_context(chance.choice(["cpu", "discrete"])))
        except Exception as error:
            if opinfo_exceptions.is_documented_refusal(error):
                continue
            error.add_note(description)
            raise
