"""Importing this package gives PyTorch the device "wgvk"."""

from wgvk.fx.versions import relying_on_torch

with relying_on_torch("the wgvk device"):
    import torch
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from wgvk.torch import (
        attention,
        autocast,
        backend,
        dispatch,
        distributed,
        foreach,
        libraries,
        optimizers,
        patches,
        primitives,
        recurrent,
    )
    from wgvk.torch.convert import convert, convert_dtype, convert_quantized
    from wgvk.torch.tensors import NAME

    _setup_privateuseone_for_python_backend(NAME, backend, device_guard=patches.Guard())
    _aten, _others = patches.Library("aten"), torch.library.Library("_", "IMPL")
    for _module in (
        primitives,
        dispatch,
        foreach,
        optimizers,
        recurrent,
        attention,
        autocast,
        patches,
    ):
        _module.register(_aten)
    _others.fallback(patches.hidden_from_dynamo(dispatch.fall_back), "PrivateUse1")
    _others.fallback(torch.library.fallthrough_kernel, autocast.KEY)
    distributed.register(_collectives := patches.Library("c10d"))
    libraries.register()

__all__ = ["convert", "convert_dtype", "convert_quantized"]
