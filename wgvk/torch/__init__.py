"""Importing this package gives PyTorch the device "wgvk"."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from wgvk.tensor import foreign
from wgvk.torch import autograd, backend, dispatch, primitives, recurrent, support
from wgvk.torch.convert import DeviceTensors, convert, convert_dtype, convert_quantized
from wgvk.torch.tensors import NAME

__all__ = ["convert", "convert_dtype", "convert_quantized"]

_setup_privateuseone_for_python_backend(NAME, backend, device_guard=autograd.Guard())
_aten, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _module in (primitives, dispatch, recurrent, autograd, support):
    _module.register(_aten)
_others.fallback(dispatch.fall_back, "PrivateUse1")
foreign.bridge = DeviceTensors()
