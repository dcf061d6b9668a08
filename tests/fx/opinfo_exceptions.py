"""Where the OpInfo test departs from "run every sample and compare", and why."""

import math

import torch
from torch.utils import _pytree as pytree

import wgvk
from tests.support import assert_matches


def same_sizes_and_dtype(got, want, *args, **kwargs):
    """The contents are unspecified."""
    assert (tuple(got.shape), str(got.dtype).removeprefix("torch.")) == (
        tuple(want.shape),
        str(want.dtype).removeprefix("torch."),
    )


def any_order_of_ties(got, want, x, k, dim=-1, largest=True, sorted=True):
    """Which of equal elements `topk` takes is open, and without `sorted`, so is the order."""
    values, places = map(torch.as_tensor, got)
    assert_matches(values, want[0].sort(dim, descending=largest).values)
    assert_matches(values, x.gather(dim, places))
    ordered = torch.atleast_1d(places).sort(dim).values
    assert ordered.diff(dim=dim).all()


def as_stable_sort(got, want, x, dim=-1, descending=False, stable=True):
    """Unless it is asked to be stable, PyTorch orders ties as it likes. wgvk is always stable."""
    assert_matches(got, torch.sort(x, dim=dim, descending=descending, stable=True))


def same_bags(got, want, *args, **kwargs):
    """The other results serve a backward pass, and PyTorch's vary with its device and path."""
    assert_matches(got[0], want[0])


# OpInfos that are not named like the operators that they reach.
ALSO_REACH_OPERATORS = {
    "__getitem__",
    "cdist",
    "grid_sampler_2d",
    "native_batch_norm",
    "true_divide",
    "split",
    "to",
}

# Operators whose result PyTorch leaves partly open: `compare(got, want, *args, **kwargs)`.
COMPARISONS = {
    "aten._embedding_bag.default": same_bags,
    "aten._embedding_bag_forward_only.default": same_bags,
    "aten.sort.default": as_stable_sort,
    "aten.sort.stable": as_stable_sort,
    "aten.topk.default": any_order_of_ties,
    "aten.empty.memory_format": same_sizes_and_dtype,
    "aten.empty_strided.default": same_sizes_and_dtype,
    "aten.empty_like.default": same_sizes_and_dtype,
}

BATCH_NORMS = {
    torch.ops.aten.native_batch_norm.default,
    torch.ops.aten._native_batch_norm_legit.default,
}

DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def is_mask(index):
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def leaves_its_tensor(x, size, stride, storage_offset=None):
    last = sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    return 0 not in size and (storage_offset or 0) + last >= x.numel()


def reason_to_skip(op, args, kwargs):
    for leaf in pytree.tree_leaves((args, kwargs)):
        dtype = leaf if isinstance(leaf, torch.dtype) else getattr(leaf, "dtype", torch.float32)
        if isinstance(leaf, complex) or dtype not in DTYPES:
            return "wgvk has no complex or exotic dtypes"
        if isinstance(leaf, torch.Tensor) and (leaf.layout != torch.strided or leaf.ndim > 8):
            return "wgvk has dense tensors up to rank 8"
        if isinstance(leaf, torch.device) and leaf.type != "cpu":
            return "on a machine with CUDA, some samples ask for a result there"
    if wgvk.get_operator(str(op)).properties.draws:
        return "wgvk has a generator of its own; tests/ops/test_random.py covers these"
    if op in BATCH_NORMS and args[3] is not None and args[5]:
        return "it updates running statistics, and wgvk refuses a batch norm in training mode"
    is_cut = op is torch.ops.aten.arange.start_step and kwargs.get("dtype") is torch.int64
    if is_cut and torch.__version__ < "2.14" and any(n % 1 for n in args):
        return (
            "older PyTorch truncates the bounds first; compile refuses if the lengths then differ"
        )
    if op is torch.ops.aten.as_strided.default and leaves_its_tensor(*args):
        return "it reads the storage around a view, which the recorded copy does not have"
    if op is torch.ops.aten.resize_.default and math.prod(args[1]) > args[0].numel():
        return "the elements that resize_ adds are unspecified"
    return None


def is_documented_refusal(error):
    """A few samples ask for float64 through `dtype=`, which some functions lack."""
    return isinstance(error, NotImplementedError) and "Vulkan has no float64" in str(error)
