"""Quantized models, lowered by ExecuTorch, against the PyTorch modules that they came from."""

import pytest
import torch
from torch import nn

import wgvk
from tests.pte.lowering import write_pte
from tests.pte.quantizing import (
    dynamic_activations,
    pt2e,
    vulkan,
    weight_only,
    with_torchao,
    xnnpack,
)
from tests.support import Function, assert_matches, get_test_context, randn
from wgvk.errors import UnsupportedError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TOKENS = torch.tensor([[3, 0, 10, 7, 3]])


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:], bias=False))


def check(path, module, inputs, operators, packed):
    """The file has `operators`, gives the module's results, and keeps `packed` weights packed."""
    for as_exported in (True, False):
        model = wgvk.load(path, as_exported=as_exported, context=get_test_context())
        nodes = model.program.nodes
        if as_exported:
            assert set(operators.split()) <= {node.base_name for node in nodes}
        else:
            assert len({node.args[0] for node in nodes if node.base_name == "dequantize"}) == packed
        for x in inputs:
            assert_matches(model(x), module(x))


def lower_and_check(folder, module, x, operators, packed, **settings):
    check(write_pte(folder, module, (x,), **settings), module, [x], operators, packed)


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.general = nn.Conv2d(3, 8, (3, 2), stride=(2, 1), padding=1)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.pointwise = nn.Conv2d(8, 5, 1, bias=False)
        self.transposed = nn.ConvTranspose2d(5, 6, 3, 2, 1, output_padding=1)

    def forward(self, x):
        x = self.general(x).relu()
        return self.transposed(self.pointwise(self.depthwise(x) + x))


def test_static_convolutions(tmp_path):
    x = randn(1, 3, 9, 7)
    operators = "q8ta_conv2d q8ta_conv2d_dw q8ta_conv2d_pw q8ta_conv2d_transposed q8ta_add"
    lower_and_check(tmp_path, pt2e(Convolutions(), x, xnnpack()), x, operators, 4)


def test_static_linear_on_one_row(tmp_path):
    x = randn(1, 12)
    lower_and_check(tmp_path, pt2e(nn.Linear(12, 7), x, xnnpack()), x, "q8ta_linear_gemv", 1)


def fake_quantized(x, scale, zero):
    ops, parameters = torch.ops.quantized_decomposed, (scale, zero, -128, 127, torch.int8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *parameters), *parameters)


class Unannotated(nn.Module):
    """What the stock quantizers leave in floats, or fuse into the layer before."""

    def __init__(self, bias):
        super().__init__()
        self.register_buffer("bias", bias)
        self.register_buffer("codes", randn(4, 8, dtype=torch.int8))
        self.register_buffer("scales", randn(4).abs() / 50)
        self.register_buffer("zeros", torch.zeros(4, dtype=torch.int64))

    def forward(self, x):
        x = fake_quantized(fake_quantized(x, 0.021, -3).relu(), 0.013, -128)
        x = fake_quantized(torch.pixel_shuffle(x, 2), 0.013, -128)
        weight = torch.ops.quantized_decomposed.dequantize_per_channel(
            self.codes, self.scales, self.zeros, 0, -128, 127, torch.int8
        )
        return nn.functional.linear(x, weight, self.bias)


def test_static_relu_pixel_shuffle_and_float_result(tmp_path):
    operators = "q8ta_relu q8ta_pixel_shuffle linear_q8ta_q8csw"
    lower_and_check(tmp_path, Unannotated(randn(4)), randn(1, 16, 3, 4), operators, 1)


def test_a_float_result_that_the_exporter_declares_as_int8_is_refused(tmp_path):
    path = write_pte(tmp_path, Unannotated(None), (randn(1, 16, 3, 4),))
    with pytest.raises(UnsupportedError, match="bias"):
        wgvk.load(path)


@pytest.mark.parametrize(("bits", "operator"), [(8, "_weight_int8pack_mm"), (4, "linear_qcs4w")])
def test_weight_only_per_channel(tmp_path, bits, operator):
    x = randn(3, 10)
    module = pt2e(nn.Linear(10, 7), x, vulkan(weight_bits=bits))
    lower_and_check(tmp_path, module, x, operator, 1)


def test_weight_only_in_groups(tmp_path):
    module = mlp(12, 20, 12)  # the exporter takes only multiples of 4
    with_torchao(module[0], weight_only(4, 4))
    with_torchao(module[2], weight_only(4, 4))
    lower_and_check(tmp_path, module, randn(2, 3, 12), "linear_q4gsw", 2)


def test_dynamic_activations_on_a_dynamic_sequence(tmp_path):
    module = with_torchao(mlp(16, 24, 12), dynamic_activations())
    shapes = ({1: torch.export.Dim("sequence", max=9)},)
    path = write_pte(tmp_path, module, (randn(1, 5, 16),), dynamic_shapes=shapes)
    inputs = [randn(1, length, 16) for length in (9, 1, 4)]
    check(path, module, inputs, "choose_qparams_affine linear_dq8ca_q4gsw", 2)


def test_parameters_chosen_in_a_delegate(tmp_path):
    ops = torch.ops.quantized_decomposed

    def quantize(x):
        whole = ops.choose_qparams.tensor(x, 0, 255, 1e-7, torch.uint8)
        rows = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        return (
            ops.quantize_per_tensor.tensor(x, *whole, 0, 255, torch.uint8),
            ops.quantize_per_token(x, *rows, -128, 127, torch.int8),
        )

    operators = "choose_qparams choose_qparams_per_token_asymmetric quantize_per_token"
    lower_and_check(tmp_path, Function(quantize), randn(3, 13), operators, 0)


def test_static_linear_on_a_dynamic_batch(tmp_path):
    x, shapes = randn(4, 12), ({0: torch.export.Dim("batch", max=6)},)
    module = pt2e(mlp(12, 20, 7), x, xnnpack(), shapes)
    path = write_pte(tmp_path, module, (x,), dynamic_shapes=shapes)
    check(path, module, [randn(rows, 12) for rows in (2, 6, 1)], "q8ta_linear", 2)


@pytest.mark.parametrize("is_tied", [False, True])
def test_embedding(tmp_path, is_tied):
    module = nn.Sequential(nn.Embedding(12, 64), nn.Linear(64, 12, bias=False))
    if is_tied:
        module[1].weight = module[0].weight
    with_torchao(module, weight_only(4, 32), nn.Embedding | nn.Linear)
    lower_and_check(tmp_path, module, TOKENS, "embedding_q4gsw linear_q4gsw", 2 - is_tied)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            with_torchao(nn.Embedding(11, 24), weight_only(bits), nn.Embedding) for bits in (4, 8)
        )

    def forward(self, tokens):
        return [table(tokens) for table in self.tables]


def test_embeddings_without_a_delegate(tmp_path):
    settings = {"delegate": False, "do_quant_fusion_and_const_prop": True}
    lower_and_check(tmp_path, Tables(), TOKENS, "embedding_4bit embedding_byte", 2, **settings)


@pytest.mark.parametrize(
    "is_dynamic",
    [False, True],
)
def test_without_a_delegate(tmp_path, is_dynamic):
    x = randn(3, 12)
    module = pt2e(nn.Linear(12, 7), x, xnnpack(is_dynamic=is_dynamic))
    operators = "quantize_per_tensor dequantize_per_tensor dequantize_per_channel"
    lower_and_check(tmp_path, module, x, operators, 1, delegate=False)
