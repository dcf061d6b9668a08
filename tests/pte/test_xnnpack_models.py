"""Whole models, lowered afresh for XNNPACK, and for Vulkan with XNNPACK as the fallback.

The pretrained ones run with --all-samples.
"""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import wgvk
from tests.pte import models
from tests.pte.lowering import VulkanPartitioner, exir
from tests.pte.quantizing import dynamic_activations, layers_only, pt2e, with_torchao, xnnpack
from tests.pte.test_models import Apart, count_packed, errors
from tests.pte.xnnpack import in_executorch, load_both, surveyed, write
from tests.support import launches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

small_llama = partial(models.llama, 96, 160, 104)


@pytest.fixture(params=[False, True], ids=["alone", "after Vulkan"])
def with_vulkan(request):
    if request.node.get_closest_marker("network"):
        request.getfixturevalue("takes_long")
    return request.param


def pretrained(*values):
    return [pytest.param(value, marks=pytest.mark.network) for value in values]


def lower(folder, case, with_vulkan):
    """Vulkan would take all of these models, so it is kept from a few operators."""
    aten = exir.dialects._ops.ops.edge.aten
    options = {"require_dynamic_shapes": case.dynamic_shapes is not None}
    vulkan = VulkanPartitioner(options, [aten._softmax.default, aten.mean.dim])
    path = write(folder, case.exported(), vulkan=with_vulkan and vulkan)
    backends = {"XnnpackBackend", *["VulkanBackend"] * with_vulkan}
    assert set(surveyed(path)["delegates"]) == backends
    return path


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(small_llama, id="llama"),
        *pretrained(models.resnet18, models.mobilenet_v3, models.minilm),
    ],
)
def test_floats(tmp_path, build, with_vulkan):
    case = build()
    path = lower(tmp_path, case, with_vulkan)
    for model in load_both(path):
        assert max(errors(model, case.module, case.calls)) < 1e-5

    context = wgvk.Context(adapter_class="discrete")
    both = wgvk.load(path, context=context), wgvk.compile(case.exported(), context=context)
    for model in both:
        model(*case.calls[-1])
    ours, compiled = (Counter(launches(model)) for model in both)
    for kernel in ("convolution", "matmul", "attention", "rms_norm", "layer_norm", "copy"):
        assert ours[kernel] == compiled[kernel]
    # The file does not say that MiniLM's mask has the sizes of the ids, which costs it a kernel.
    assert ours.total() <= compiled.total() + (build is models.minilm)


def errors_of_quantized(path, model, case, with_vulkan):
    """Against XNNPACK itself where it can run the file, and else against the quantized module."""
    return errors(model, case.module if with_vulkan else in_executorch(path), case.calls)


def test_a_llama_with_4_bit_weights(tmp_path, with_vulkan):
    case = small_llama()
    with_torchao(case.module, dynamic_activations(32))
    path = lower(tmp_path, case, with_vulkan)
    optimised, as_exported = load_both(path)
    assert count_packed(optimised) == 2 * 4 + 1  # with the merged layers as one each
    if not with_vulkan:
        assert launches(optimised).count("quantize_rows") == count_packed(optimised)
    for model in (optimised, as_exported):
        assert max(errors_of_quantized(path, model, case, with_vulkan)) < 1e-5


def test_the_llama_of_executorch(tmp_path):
    """Its attention and its cache are CPU kernels between the delegates."""
    case = models.executorch_llama()
    for model in load_both(lower(tmp_path, case, False)):
        assert max(errors(model, case.module, case.calls)) < 1e-5


def mobilenet_v3_blocks():
    """In int8 this network magnifies one changed code, so each block gets an input of its own."""
    net, (image,), *_ = models.mobilenet_v3()
    blocks, inputs = [block for stage in net.blocks for block in stage], []
    for block in blocks:
        block.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    with torch.no_grad():
        net(image)
    for block in blocks:
        block._forward_pre_hooks.clear()
    return models.Case(Apart(blocks).eval(), (inputs,), None, [(inputs,)])


@pytest.mark.parametrize("build", pretrained(models.resnet18, mobilenet_v3_blocks, models.minilm))
def test_quantized(tmp_path, build, with_vulkan):
    """A sum next to a tie may round to the other code, so the measure is quantization's error."""
    floats = build()
    case = floats._replace(module=copy.deepcopy(floats.module))
    layers = {n: x for n, x in case.module.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)}
    if build is models.minilm:
        # Vulkan's exporter cannot lower the layer after an attention.
        layers = {n: x for n, x in layers.items() if not with_vulkan or "attention.output" not in n}
        for layer in layers.values():
            with_torchao(layer, dynamic_activations(32))
    else:
        is_lossy = with_vulkan and build is mobilenet_v3_blocks  # its exporter drops some rounding
        quantizer = layers_only() if is_lossy else xnnpack()
        case = case._replace(module=pt2e(case.module, case.args, quantizer))
    path = lower(tmp_path, case, with_vulkan)
    model = wgvk.load(path)
    merged = 2 * 6 * (build is models.minilm)  # each key and value layer joins its query
    assert count_packed(model) == len(layers) - merged
    found = errors_of_quantized(path, model, case, with_vulkan)
    limits = [error / 2 for error in errors(case.module, floats.module, case.calls)]
    assert all(error < limit for error, limit in zip(found, limits, strict=True))
