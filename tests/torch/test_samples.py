"""PyTorch's own samples on the device: as they are, non-contiguous, in place, and backwards.

A seeded share runs, or all of them with `--all-samples`.
"""

import random
import re
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import wgvk
from tests.fx.opinfo_exceptions import DTYPES as SUPPORTED_DTYPES
from tests.fx.test_opinfo import DTYPES, is_relevant, widen
from tests.support import BASE, assert_matches, get_test_context
from tests.torch.cpu_fallbacks import LISTED_FOR, ON_THE_CPU

pytestmark = pytest.mark.slow

# Their results are unspecified, or so is their order among ties. Other tests cover them.
UNSPECIFIED = {"empty", "empty_like", "empty_strided", "resize_", "topk", "sort"}
# The device has a generator of its own. tests/ops/test_random.py covers these.
RANDOM = {x.name.split(".")[1] for x in wgvk.list_operators() if x.properties.draws}


def moved(argument):
    """A tensor on the device, with its whole storage and the same view of it."""
    if isinstance(argument, torch.device) or (isinstance(argument, str) and argument == "cpu"):
        return "wgvk"
    if not isinstance(argument, torch.Tensor):
        return argument
    whole = torch.empty(0, dtype=argument.dtype).set_(argument.untyped_storage()).to("wgvk")
    view = whole.as_strided(argument.shape, argument.stride(), argument.storage_offset())
    return view.requires_grad_(argument.requires_grad)


def is_supported(leaf):
    if isinstance(leaf, str | torch.device):
        return "cuda" not in str(leaf)
    if isinstance(leaf, torch.Tensor):
        return leaf.is_cpu and leaf.layout == torch.strided and leaf.dtype in SUPPORTED_DTYPES
    return (
        leaf in SUPPORTED_DTYPES if isinstance(leaf, torch.dtype) else not isinstance(leaf, complex)
    )


def results(function, call, backwards):
    """What a call returns, then its inputs afterwards or else their gradients."""
    first, args, kwargs = call
    torch.manual_seed(0)
    outputs = [
        x for x in pytree.tree_leaves(function(first, *args, **kwargs)) if torch.is_tensor(x)
    ]
    inputs = [x for x in pytree.tree_leaves(call) if torch.is_tensor(x)]
    if not backwards:
        return outputs + inputs
    ends, starts = ([x for x in side if x.requires_grad] for side in (outputs, inputs))
    seeds = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in ends]
    found = torch.autograd.grad(ends, starts, seeds, materialize_grads=True) if ends else ()
    return list(found)


def check(function, sample, backwards=False):
    call = sample.input, sample.args, sample.kwargs
    precise, on_device = pytree.tree_map(widen_copy, call), pytree.tree_map(moved, call)
    try:
        want = results(function, call, backwards)
    except (RuntimeError, TypeError):  # such as a result that its input cannot hold in place
        return
    got = [x.detach().cpu() for x in results(function, on_device, backwards)]
    if re.search("native_(batch|layer)_norm", getattr(function, "name", "")) and not backwards:
        got[1:3] = [x.to(want[1].dtype) for x in got[1:3]]  # saved as float32, as on CUDA
    try:
        assert_matches(got, want)
    except AssertionError:
        # Some of PyTorch's kernels round at each step, and a gradient's terms may cancel.
        want = [
            x.to(y.dtype) for x, y in zip(results(function, precise, backwards), want, strict=True)
        ]
        largest = [
            x.detach().nan_to_num(0, 0, 0).abs().max()
            for x in want
            if x.is_floating_point() and x.numel()
        ]
        assert_matches(got, want, floor=float(max([1, *largest])))


def widen_copy(argument):
    if not isinstance(argument, torch.Tensor):
        return argument
    return widen(argument.detach().clone()).requires_grad_(argument.requires_grad)


@pytest.mark.parametrize(
    ("info", "dtype"),
    [
        pytest.param(info, dtype, id=f"{info.full_name}-{str(dtype)[6:]}")
        for info in op_db
        if is_relevant(info) and info.name not in UNSPECIFIED | RANDOM
        for dtype in DTYPES
        if info.supports_dtype(dtype, "cpu")
    ],
)
def test_samples(info, dtype, request, monkeypatch):
    chance, runs_all = random.Random(request.node.name), request.config.getoption("--all-samples")
    if not runs_all and dtype is not torch.float32 and chance.random() < 0.7:
        pytest.skip("not in the seeded share")
    torch.wgvk.set_context(get_test_context(chance.choice(["cpu", "discrete"])))
    on_cpu = set()
    monkeypatch.setattr("wgvk.torch.cpu_fallback._announce", lambda op, _: on_cpu.add(str(op)))

    def samples(**options):
        torch.manual_seed(0)
        found = info.sample_inputs("cpu", dtype, **options)
        found = [
            x
            for x in found
            if all(map(is_supported, pytree.tree_leaves((x.input, x.args, x.kwargs))))
        ]
        for sample in found:  # dropout's mask would not be the CPU's
            if "dropout_p" in sample.kwargs:
                sample.kwargs["dropout_p"] = 0.0
            if info.name.endswith("multi_head_attention_forward"):
                sample.kwargs["training"] = False
        return found if runs_all else chance.sample(found, min(len(found), 1))

    with warnings.catch_warnings(action="ignore"):
        variants = [(info, sample) for sample in samples()]
        variants += [(info, x.noncontiguous()) for x in samples() if "as_strided" not in info.name]
        if info.inplace_variant:
            in_place = (
                x
                for x in samples() + [x.noncontiguous() for x in samples()]
                if not x.broadcasts_input
            )
            variants += [(info.inplace_variant, sample) for sample in in_place]
        if dtype is torch.float32 and info.supports_autograd:
            variants += [(info, sample, True) for sample in samples(requires_grad=True)]
        for variant in variants:
            try:
                check(*variant)
            except Exception as error:
                error.add_note(f"{variant[0]}, {variant[1].summary()}, {variant[2:]}")
                raise
    # A sample that falls back compares the CPU with itself, so each must be known.
    if torch.__version__.startswith(LISTED_FOR) and not runs_all and not BASE.get("limits"):
        assert on_cpu <= ON_THE_CPU
