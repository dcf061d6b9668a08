"""Complex tensors at a Program's edge. Inside it, each is float32 with a last dim of 2.

Among the parameters and in the result, such a tensor is marked: it is the only item of a dict.
"""

import sys
from typing import Any

import numpy as np

from wgvk.errors import ArgumentTypeError, UnsupportedError
from wgvk.runtime.host import HostTensor, is_torch_tensor
from wgvk.trees import map_leaves

_KEY = "wgvk.complex64"


def mark(pairs: Any) -> dict[str, Any]:
    return {_KEY: pairs}


def is_marked(tree: Any) -> bool:
    return isinstance(tree, dict) and _KEY in tree


def unmarked(tree: Any) -> Any:
    """What is marked, or else `tree` itself."""
    return tree[_KEY] if is_marked(tree) else tree


def has_marks(tree: Any) -> bool:
    """Whether a nest holds a complex tensor."""
    children = tree.values() if isinstance(tree, dict) else tree
    return is_marked(tree) or (
        isinstance(tree, tuple | list | dict) and any(map(has_marks, children))
    )


def require_complex64(dtype: object) -> None:
    """Refuses PyTorch's other complex dtypes."""
    if (name := str(dtype).removeprefix("torch.")) != "complex64":
        raise UnsupportedError(
            f"{name} is not supported; use complex64, which float32 tensors give"
        )


def is_complex(tensor: Any) -> bool:
    """Whether it is a complex NumPy array or torch tensor."""
    if is_torch_tensor(tensor):
        return bool(tensor.is_complex())
    return isinstance(tensor, np.ndarray | np.generic) and tensor.dtype.kind == "c"


def as_pairs(tensor: Any, role: str = "a complex tensor") -> Any:
    """A complex64 tensor's own memory as floats. Only a conjugated view has to be copied."""
    dtype = getattr(tensor, "dtype", type(tensor).__name__)
    if str(dtype) == "torch.complex64":
        return sys.modules["torch"].view_as_real(tensor.resolve_conj())
    if not is_complex(tensor) or is_torch_tensor(tensor) or tensor.itemsize != 8:
        name = str(dtype).removeprefix("torch.")
        raise ArgumentTypeError(f"{role} must be complex64, not {name}; convert it before the call")
    return np.asanyarray(tensor)[..., None].view(tensor.real.dtype)


def as_real(tensor: Any) -> Any:
    """`as_pairs` of a complex tensor. Anything else stays as it is."""
    return as_pairs(tensor) if is_complex(tensor) else tensor


def as_complex(pairs: Any) -> Any:
    """The inverse of `as_pairs`."""
    if is_torch_tensor(pairs):
        return sys.modules["torch"].view_as_complex(pairs)
    array = pairs.array if isinstance(pairs, HostTensor) else pairs
    return array.view(np.complex64)[..., 0]


def with_complex(tree: Any) -> Any:
    """The same nest with a complex tensor in place of each marked one."""

    def convert(items: dict[Any, Any]) -> Any:
        if is_marked(items):
            return as_complex(items[_KEY])
        return type(items)((key, with_complex(child)) for key, child in items.items())

    return map_leaves(convert, tree, dict)
