"""Where the OpInfo test departs from "run every sample and compare", and why."""

import torch
from torch.utils import _pytree as pytree


def same_sizes_and_dtype(got, want, *args, **kwargs):
    """The contents are unspecified."""
    assert (tuple(got.shape), str(got.dtype).removeprefix("torch.")) == (
        tuple(want.shape),
        str(want.dtype).removeprefix("torch."),
    )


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
    "aten.empty.memory_format": same_sizes_and_dtype,
    "aten.empty_strided.default": same_sizes_and_dtype,
    "aten.empty_like.default": same_sizes_and_dtype,
}

DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def reason_to_skip(op, args, kwargs):
    for leaf in pytree.tree_leaves((args, kwargs)):
        dtype = leaf if isinstance(leaf, torch.dtype) else getattr(leaf, "dtype", torch.float32)
        if isinstance(leaf, complex) or dtype not in DTYPES:
            return "wgvk has no complex or exotic dtypes"
        if isinstance(leaf, torch.Tensor) and (leaf.layout != torch.strided or leaf.ndim > 8):
            return "wgvk has dense tensors up to rank 8"
    return None


def is_documented_refusal(error):
    """A few samples ask for float64 through `dtype=`, and Vulkan has no float64 exp or log."""
    return isinstance(error, NotImplementedError) and "Vulkan has no float64" in str(error)
