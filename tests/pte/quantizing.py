"""Quantizes modules as ExecuTorch's users do."""

import torch
from torch import nn

import tests.pte.lowering  # noqa: F401

# isort: split
# The import above skips the tests where executorch is missing.
import executorch.kernels.quantized  # noqa: F401 (it registers the CPU kernels)
from executorch.backends.vulkan.quantizer import vulkan_quantizer
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def pt2e(module, x, quantizer, dynamic_shapes=None):
    args = x if isinstance(x, tuple) else (x,)
    exported = torch.export.export(module.eval(), args, dynamic_shapes=dynamic_shapes)
    prepared = prepare_pt2e(exported.module(), quantizer)
    prepared(*args)
    return convert_pt2e(prepared)


def xnnpack(is_per_channel=True, **options):
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel, **options)
    return xnnpack_quantizer.XNNPACKQuantizer().set_global(config)


def layers_only():
    """Static int8 for convolutions and linear layers. The exporter drops most other rounding."""
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer()
    for op in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default):
        quantizer.set_operator_type(op, config)
    return quantizer


def vulkan(**options):
    config = vulkan_quantizer.get_symmetric_quantization_config(**options)
    return vulkan_quantizer.VulkanQuantizer().set_global(config)


def with_torchao(module, config, kinds=nn.Linear):
    ao.quantize_(module.eval(), config, lambda layer, _: isinstance(layer, kinds))
    return module


def weight_only(bits=4, group_size=8):
    dtype = torch.int4 if bits == 4 else torch.int8
    return ao.IntxWeightOnlyConfig(dtype, ao.PerGroup(group_size))


def dynamic_activations(group_size=8):
    return ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(group_size))
