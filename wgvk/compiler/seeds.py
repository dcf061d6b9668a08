"""Seeds for the calls of a Program that draws random numbers."""

import sys
from typing import Literal

import numpy as np

from wgvk.layout.dtypes import Array
from wgvk.tensor.torch_device import device_tensors

type Library = Literal["numpy", "torch", "device"]


def new_seed(library: Library, draws: int) -> Array:
    """From the generator of the library whose tensors the caller uses, so that it can be set."""
    if library == "device":
        return device_tensors().take_seed(draws)
    if library == "numpy":
        return np.random.randint(-(2**31), 2**31, 4, np.int32)
    torch = sys.modules["torch"]
    return np.asarray(torch.randint(-(2**31), 2**31, (4,), dtype=torch.int32, device="cpu"))
