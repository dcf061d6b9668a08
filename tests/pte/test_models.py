"""Whole models, lowered afresh. Those that take long run with --all-samples."""

import copy
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import wgvk
from tests.pte import models
from tests.pte.lowering import delegated_operators, lowered
from tests.pte.quantizing import (
    dynamic_activations,
    layers_only,
    pt2e,
    weight_only,
    with_torchao,
    xnnpack,
)
from tests.support import launches, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def load_both(folder, case, operator):
    """The case's file, which must hold `operator`: with the passes, and as exported."""
    options = {"require_dynamic_shapes": case.dynamic_shapes is not None}
    (path := folder / "model.pte").write_bytes(lowered(case.exported(), options).buffer)
    assert operator in delegated_operators(path)
    return wgvk.load(path), wgvk.load(path, as_exported=True)


def errors(model, module, calls):
    """For each result of each call. The module's buffers are left as they are."""
    module = copy.deepcopy(module)
    got = [model(*tree_leaves(args) if isinstance(model, wgvk.Model) else args) for args in calls]
    want = [module(*args) for args in calls]
    return [relative_error(*pair) for pair in zip(*map(tree_leaves, (got, want)), strict=True)]


def check(folder, case, operator):
    both = load_both(folder, case, operator)
    for model in both:
        assert max(errors(model, case.module, case.calls)) < 1e-5
    return both[0]


def compiled_launches(case):
    """The kernels of `wgvk.compile`, for the case's last call."""
    model = wgvk.compile(case.exported())
    model(*case.calls[-1])
    return launches(model)


@pytest.mark.network
def test_resnet18(tmp_path):
    case = models.resnet18()
    assert launches(check(tmp_path, case, "et_vk.conv2d.with_epilogue")) == compiled_launches(case)


@pytest.mark.network
def test_mobilenet_v3(tmp_path, takes_long):
    case = models.mobilenet_v3()
    assert launches(check(tmp_path, case, "et_vk.conv2d.with_epilogue")) == compiled_launches(case)


@pytest.mark.network
def test_minilm_at_any_length(tmp_path):
    case = models.minilm()
    ours, theirs = launches(check(tmp_path, case, "aten.linear.default")), compiled_launches(case)
    assert ours.count("attention") == 6
    # The file does not say that the mask has the sizes of the ids, which costs it a kernel.
    assert len(ours) <= len(theirs) + 1
    assert ours[ours.index("attention") :] == theirs[theirs.index("attention") :]


def test_a_llama_with_a_cache(tmp_path):
    case = models.llama()
    names = launches(check(tmp_path, case, "et_vk.swiglu.default"))
    assert [names.count(name) for name in ("attention", "put")] == [2, 4]
    assert names == compiled_launches(case)


def test_the_llama_of_executorch(tmp_path, takes_long):
    names = launches(check(tmp_path, models.executorch_llama(), "llama.custom_sdpa.default"))
    assert [names.count(name) for name in ("attention", "put")] == [1, 2]


def count_packed(model):
    return sum(node.base_name == "dequantize" for node in model.program.nodes)


@pytest.mark.parametrize(
    ("config", "operator"),
    [(dynamic_activations(32), "linear_dq8ca_q4gsw"), (weight_only(4, 32), "linear_q4gsw")],
    ids=["8da4w", "4w"],
)
def test_a_llama_with_4_bit_weights(tmp_path, config, operator, request):
    if operator == "linear_q4gsw":
        request.getfixturevalue("takes_long")
    case = models.llama(96, 64, 104)
    with_torchao(case.module, config)
    model = check(tmp_path, case, f"et_vk.{operator}.default")
    assert count_packed(model) == 2 * 4 + 1  # with the merged layers as one each


@pytest.mark.network
def test_minilm_with_4_bit_weights(tmp_path, takes_long):
    case = models.minilm()
    for name, layer in list(case.module.named_modules()):
        # The exporter cannot lower the layer after an attention, whose input is not contiguous.
        if isinstance(layer, nn.Linear) and "attention.output" not in name:
            with_torchao(layer, weight_only(4, 32))
    assert count_packed(check(tmp_path, case, "et_vk.linear_q4gsw.default")) >= 6 * 3


def check_int8(folder, case, quantizer):
    """A sum next to a tie may round to the other code, so the measure is quantization's error."""
    quantized = case._replace(module=pt2e(case.module, *case.args, quantizer))
    limits = [error / 2 for error in errors(quantized.module, case.module, case.calls)]
    for model in load_both(folder, quantized, "et_vk.q8ta_conv2d.default"):
        found = errors(model, quantized.module, case.calls)
        assert all(error < limit for error, limit in zip(found, limits, strict=True))


@pytest.mark.network
def test_resnet18_in_int8(tmp_path, takes_long):
    check_int8(tmp_path, models.resnet18(), xnnpack())


class Apart(nn.ModuleList):
    def forward(self, inputs):
        return [stage(x) for stage, x in zip(self, inputs, strict=True)]


@pytest.mark.network
def test_mobilenet_v3_in_int8(tmp_path, takes_long):
    """In int8 this network magnifies one changed code, so each block gets an input of its own."""
    net, (image,), *_ = models.mobilenet_v3()
    head = net.global_pool, net.conv_head, net.act2, net.flatten, net.classifier
    blocks = [block for stage in net.blocks for block in stage]
    stages = [nn.Sequential(net.conv_stem, net.bn1), *blocks, nn.Sequential(*head)]
    with torch.no_grad():
        args = (list(accumulate(stages[:-1], lambda x, stage: stage(x), initial=image)),)
    check_int8(tmp_path, models.Case(Apart(stages).eval(), args, None, [args]), layers_only())


def test_the_llama_of_executorch_as_a_language_model(tmp_path):
    case, tokens = models.executorch_llama(), [3, 1, 4, 1, 5]
    file = lowered(case.exported(), {"require_dynamic_shapes": True})
    (path := tmp_path / "model.pte").write_bytes(file.buffer)
    with pytest.raises(wgvk.Error, match="pass max_length"):
        wgvk.LanguageModel(path)
    llm, rows = wgvk.LanguageModel(path, max_length=16), []
    for at in range(9):
        rows.append(case.module(torch.tensor([[tokens[at]]]), {"input_pos": torch.tensor([at])}))
        tokens += [rows[-1].argmax().item()] * (at >= 4)
    assert llm.generate(tokens[:5], 5).tokens == tokens[5:]
    assert relative_error(llm.logits(tokens[:9]), torch.cat(rows).reshape(9, -1)) < 1e-5
