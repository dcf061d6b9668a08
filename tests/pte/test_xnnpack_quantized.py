"""Quantized XNNPACK delegates, against XNNPACK itself.

The PyTorch modules differ a little from their files, whose biases and group scales are rounded.
"""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import wgvk
from tests.pte.quantizing import ao, dynamic_activations, pt2e, with_torchao, xnnpack
from tests.pte.xnnpack import (
    XnnpackPartitioner,
    exir,
    in_executorch,
    load_both,
    serialized_by,
    surveyed,
    write_pte,
)
from tests.support import Function, assert_matches, randn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

FOUR_BITS = {"weight_qmin": -8, "weight_qmax": 7}


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:], bias=False))


def packings(model):
    """How each weight that stays packed is packed."""
    return [node.args[4] for node in model.program.nodes if node.base_name == "dequantize"]


def check(path, inputs, packed):
    assert not any("quantize" in name for name in surveyed(path)["cpu_operators"])
    models, reference = load_both(path), in_executorch(path)
    assert packings(models[0]) == packed
    for model in models:
        for x in inputs:
            assert_matches(model(x), reference(x))


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.general = nn.Conv2d(3, 8, (3, 2), stride=(2, 1), padding=1)
        self.depthwise = nn.Conv2d(8, 16, 3, padding=1, groups=8)
        self.grouped = nn.Conv2d(16, 8, 1, groups=2, bias=False)
        self.transposed = nn.ConvTranspose2d(8, 6, 3, 2, 1, output_padding=1)

    def forward(self, x):
        x = self.general(x).relu()
        return self.transposed(self.grouped(F.hardtanh(self.depthwise(x), 0, 0.5)))


@pytest.mark.parametrize("is_per_channel", [False, True])
def test_static_convolutions(tmp_path, is_per_channel):
    x = randn(2, 3, 9, 7)
    module = pt2e(Convolutions(), x, xnnpack(is_per_channel))
    path = write_pte(tmp_path, module, (x,))
    check(path, [x], ["bytes"] * 4)


@pytest.mark.parametrize(
    ("options", "packing"),
    [({"is_per_channel": False}, "bytes"), ({}, "bytes"), (FOUR_BITS, "low_first")],
    ids=["tensor", "channel", "4 bits"],
)
def test_static_linear_layers(tmp_path, options, packing):
    x, shapes = randn(2, 3, 13), ({1: Dim("rows", max=9)},)
    module = pt2e(mlp(13, 20, 7), x, xnnpack(**options), shapes)
    check(write_pte(tmp_path, module, (x,), shapes), [x, randn(2, 9, 13)], [packing] * 2)


def test_static_nodes_without_weights(tmp_path):
    def function(x):
        y = F.max_pool2d(x, 2, 1)
        z = torch.cat([(y + x[:, :, 1:, 1:]).relu(), y * y], 1)
        return z.permute(0, 1, 3, 2) + z.mT, F.adaptive_avg_pool2d(z + z, (1, 1))

    x = randn(2, 3, 6, 6)  # the mean of an odd number of codes is never a tie
    module = pt2e(Function(function), x, xnnpack())
    path = write_pte(tmp_path, module, (x,))
    assert {"Add", "Multiply", "Concatenate2", "Convert"} <= {*surveyed(path)["xnnpack_operators"]}
    for model in load_both(path):
        assert_matches(model(x), module(x))


def test_a_result_that_the_exporter_loses_is_an_error(tmp_path):
    """ExecuTorch 1.7 writes this for a quantized model that ends in padding, and cannot load it."""

    def lose_the_output(graph, data, usual):
        for value in graph.xvalues:
            getattr(value.xvalue_union, "tensor_value", value.xvalue_union).flags &= 1
        return usual(graph, data)

    with serialized_by(lose_the_output):
        path = write_pte(tmp_path, nn.Linear(3, 2), (randn(1, 3),))
    with pytest.raises(wgvk.Error, match="does not write one of its results"):
        wgvk.load(path)


def test_codes_as_input_and_output(tmp_path):
    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs

    x = randn(1, 3, 6, 5)
    module = pt2e(nn.Conv2d(3, 4, 3), x, xnnpack())
    edge = exir.to_edge(torch.export.export(module, (x,)))
    edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
    path = tmp_path / "codes.pte"
    path.write_bytes(edge.to_backend(XnnpackPartitioner()).to_executorch().buffer)
    codes = randn(1, 3, 6, 5, dtype=torch.int8)
    (want,) = in_executorch(path)(codes)
    assert want.dtype is torch.int8
    for model in load_both(path):
        assert_matches(model(codes), want)


@pytest.mark.parametrize(("options", "packing"), [({}, "bytes"), (FOUR_BITS, "low_first")])
def test_dynamic_activations_have_a_range_per_row(tmp_path, options, packing):
    """The module has one range for the whole tensor, so it agrees only on a single row."""
    x, shapes = randn(3, 14), ({0: Dim("rows", max=9)},)
    module = pt2e(mlp(14, 20, 7), x, xnnpack(is_dynamic=True, **options), shapes)
    path = write_pte(tmp_path, module, (x,), shapes)
    rows = randn(5, 14) * torch.tensor([[1e-3], [1], [0], [30], [1]]) + torch.eye(5)[:, 4:] * 9
    check(path, [x, rows], [packing] * 2)
    assert_matches(wgvk.load(path)(x[:1]), module(x[:1]))


def test_dynamic_convolutions_have_a_range_per_image(tmp_path):
    x = randn(2, 3, 7, 6) * torch.tensor([1, 20]).view(2, 1, 1, 1)
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 4, 2, 2))
    path = write_pte(tmp_path, pt2e(layers, x, xnnpack(is_dynamic=True)), (x,))
    check(path, [x], ["bytes"] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_4_bit_weights_in_groups(tmp_path, dtype):
    x, shapes = randn(2, 3, 96, dtype=dtype), ({1: Dim("rows", max=9)},)
    module = with_torchao(nn.Sequential(nn.Linear(96, 7)).to(dtype), dynamic_activations(32))
    path = write_pte(tmp_path, module, (x,), shapes)
    check(path, [x, x[:, :1].clone()], ["low_first"])
    program = wgvk.load(path).program
    codes = next(node.args[0] for node in program.nodes if node.base_name == "dequantize")
    assert program.constants[codes].nbytes == 96 * 7 // 2
    assert not program.constants[codes].flags.writeable  # it is still in the file


def test_torchao_weights_per_channel(tmp_path):
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerAxis(0))
    module, x = with_torchao(mlp(64, 32, 7), config), randn(3, 64)
    path = write_pte(tmp_path, module, (x,))
    check(path, [x], ["low_first"] * 2)
