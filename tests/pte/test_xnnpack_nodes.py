"""Each kind of XNNPACK node, in floats, against PyTorch."""

import re
import typing
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import wgvk
from tests.pte.xnnpack import (
    in_executorch,
    load_both,
    serialized_by,
    surveyed,
    write_pte,
)
from tests.support import Function, assert_matches, launches, randn
from wgvk.pte.xnnpack.registry import TRANSLATIONS
from wgvk.pte.xnnpack.schema import NODE_KINDS

# isort: split
# The imports above skip these tests where executorch is missing.
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def unary(x):
    positive = x.abs() + 0.5
    rounded = x.ceil(), x.floor(), -x, x**2, x.clone()
    curves = x.sin(), x.cos(), x.exp(), x.tanh(), x.sigmoid(), F.hardswish(x), x.softmax(-1)
    gates = F.gelu(x), F.gelu(x, approximate="tanh"), F.elu(x, 0.7), F.leaky_relu(x, 0.2)
    limits = x.relu(), x.clamp(-0.3, 0.8), x.clamp(max=0.1), F.hardtanh(x, 0, 6)
    return *rounded, *curves, *gates, *limits, positive.log(), positive.sqrt(), positive.rsqrt()


def binary(x, y):
    sums = (x + y).relu(), F.hardtanh(x - y), 2 - x, x * y, 3 * x, x / (y.abs() + 1)
    return *sums, torch.maximum(x, y), torch.minimum(y, x), x.mean((0, 1, 2)) * y


def views(x):
    a, b, c = x.split([1, 2, 4], -1)
    joined = [torch.cat([a, b, c, b, a][:count], 2) for count in range(2, 6)]
    moved = x.permute(2, 0, 1), x.view(-1, 3), x[:, 1:4], F.pad(x, (1, 2, 0, 3), value=0.5)
    return *joined, *moved, x.mean(1), x.mean((0, 2), keepdim=True), x.transpose(0, 2).mean(1)


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.biased, self.plain = nn.Linear(7, 5), nn.Linear(5, 6, bias=False)
        self.matrix, self.offset = nn.Parameter(randn(7, 3)), nn.Parameter(randn(3))

    def forward(self, x):
        flat, y = x.flatten(0, 1), self.plain(self.biased(x).relu())
        return y, flat @ self.matrix, torch.addmm(self.offset, flat, self.matrix), x @ x.mT


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2))
        self.branches = nn.ModuleList(
            [
                nn.Conv2d(8, 6, 3, groups=2, bias=False),
                nn.Conv2d(8, 16, (2, 3), padding=1, groups=8),
                nn.Sequential(nn.ZeroPad2d((0, 1, 2, 1)), nn.Conv2d(8, 5, 3, 2), nn.ReLU6()),
                nn.ConvTranspose2d(8, 5, (3, 2), 2, (1, 0), output_padding=(1, 0)),
                nn.ConvTranspose2d(8, 6, 2, (1, 2), groups=2),
                nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 3, 4, 3, 1)),
                nn.PReLU(8, -0.3),
            ]
        )
        nn.init.normal_(self.branches[-1].weight)

    def forward(self, x):
        x = self.first(x).relu()
        return tuple(branch(x - 0.2) for branch in self.branches)


def images(x):
    x = F.max_pool2d(x, (3, 2), (2, 1), (1, 0))  # the rest then get NHWC
    pools = F.max_pool2d(x, 2, 3, ceil_mode=True), F.max_pool2d(x, 2, 1, dilation=(1, 2))
    means = F.avg_pool2d(x, (3, 2), 2, (1, 0), count_include_pad=False), x.mean((2, 3), True)
    resized = [F.interpolate(x, (7, 5), mode="bilinear", align_corners=c) for c in (False, True)]
    moved = torch.cat([x, -x], 1), x[:, 1:, :, 2:], F.pad(x, (1, 0, 0, 2, 1, 1)), x.mT
    doubled = F.interpolate(x, scale_factor=2.0)
    return *pools, *means, *resized, *moved, doubled, x * x[0, 0], x.softmax(-1), x.flatten(1)


CASES = {
    "unary": (
        lambda: Function(unary),
        [(3, 7)],
        "Abs Ceiling Floor Negate Square Copy Sin Cos Exp Tanh Sigmoid Hardswish Softmax Gelu "
        "ApproxGelu ELU LeakyReLU Clamp Log SquareRoot ReciprocalSquareRoot",
    ),
    "binary": (
        lambda: Function(binary),
        [(2, 3, 5), (3, 1)],
        "Add Subtract Multiply Div Maximum Minimum",
    ),
    "views": (
        lambda: Function(views),
        [(3, 5, 7)],
        "Concatenate2 Concatenate3 Concatenate4 Concatenate5 StaticSlice StaticTranspose "
        "StaticReshape StaticConstantPad StaticMean",
    ),
    "products": (Products, [(2, 3, 7)], "FullyConnected BatchMatrixMultiply"),
    "convolutions": (Convolutions, [(2, 3, 9, 7)], "Conv2d DepthwiseConv2d ConvTranspose2d PReLU"),
    "images": (
        lambda: Function(images),
        [(2, 3, 9, 8)],
        "MaxPooling2d AvgPooling2d GlobalAvgPooling2d StaticResizeBilinear2D DepthToSpace2d",
    ),
}


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


def test_every_kind_in_the_installed_schema_is_known():
    kinds = {kind.__name__.removeprefix("XNN") for kind in typing.get_args(xnn.XNodeUnion)}
    assert kinds == set(TRANSLATIONS)
    text = Path(xnn.__file__).with_name("schema.fbs").read_text()
    members = re.search(r"(?s)union XNodeUnion {(.*?)}", text)[1]
    assert re.findall(r"(?m)^ *XNN(\w+)", members) == list(NODE_KINDS)
    cased = {kind for *_, names in CASES.values() for kind in names.split()}
    assert kinds - cased == {"Convert", "ArgMaxPooling2d", "ScaledDotProductAttention"}  # below


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_nodes(tmp_path, case, dtype):
    make, shapes, kinds = CASES[case]
    module, args = make().eval().to(dtype), tuple(randn(*sizes, dtype=dtype) for sizes in shapes)
    path = write_pte(tmp_path, module, args)
    assert set(kinds.split()) <= set(surveyed(path)["xnnpack_operators"])
    want = [y.to(dtype) for y in module.float()(*(x.float() for x in args))]
    for model in load_both(path):
        assert_matches(model(*args), want)


def test_conversions_and_bfloat16(tmp_path):
    layer = nn.Linear(8, 5).bfloat16()
    module = Function(lambda x: (layer(x.bfloat16()), x.half(), (x.half().abs()).float()))
    module.layer, x = layer, randn(3, 8)
    path = write_pte(tmp_path, module, (x,), enable_bf16=True)
    assert {"Convert", "FullyConnected"} <= set(surveyed(path)["xnnpack_operators"])
    for model in load_both(path):
        assert_matches(model(x), module(x))


def replacing_nodes(make):
    """The installed exporter has some nodes in its schema that it does not choose."""

    def serialize(graph, data, usual):
        ends = sorted((v.xvalue_union for v in graph.xvalues), key=lambda v: v.external_id)
        ids = [value.id_out for value in ends if value.flags]
        graph.xnodes = [xnn.XNode(make(*ids), 0)]
        return usual(graph, data)

    return serialized_by(serialize)


@pytest.mark.parametrize("shared_heads", [False, True])
def test_the_attention_node(tmp_path, shared_heads):
    heads = (2,) if shared_heads else (2, 3)
    args = randn(2, 3, 5, 5), randn(*heads, 5, 5), randn(*heads, 5, 5, seed=1)
    args += randn(5), randn(5, 5)
    per_head = (lambda x: x[:, None]) if shared_heads else (lambda x: x)
    # It only lends its inputs and its output to the node.
    stand_in = Function(lambda q, k, v, s, m: q * (k * v).mean(0) * s * m)
    with replacing_nodes(lambda *ids: xnn.XNNScaledDotProductAttention(*ids, 0)):
        path = write_pte(tmp_path, stand_in, args)
    query, key, value, scale, mask = args
    want = (query * scale @ per_head(key).mT + mask).softmax(-1) @ per_head(value)
    for model in load_both(path):
        assert_matches(model(*args), want)


@pytest.mark.parametrize("dim", [2, 3])
def test_the_argmax_node(tmp_path, dim):
    from executorch.backends.xnnpack.partition.config import MaxDimConfig

    module, x = Function(lambda x: tuple(x.max(dim, keepdim=True))), randn(2, 3, 5, 7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MaxDimConfig, "check_constraints", lambda *_: True)
        path = write_pte(tmp_path, module, (x,))
    assert "ArgMaxPooling2d" in surveyed(path)["xnnpack_operators"]
    for model in load_both(path):
        assert_matches(model(x), module(x))


def test_inputs_and_outputs_with_their_channels_last(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Sigmoid())
    x = randn(2, 3, 5, 7).contiguous(memory_format=torch.channels_last)
    path = write_pte(tmp_path, module, (x,))
    assert_matches(in_executorch(path)(x), module(x))
    for model in load_both(path):
        assert_matches(model(x), module(x))


def test_dynamic_sizes(tmp_path):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Conv2d(8, 8, 1, groups=8)
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), Function(lambda x: x.view(-1, 8)))
    module.append(nn.Linear(8, 5))
    shapes = ({0: Dim("n", max=4), 2: Dim("h", min=6, max=20), 3: Dim("w", min=6, max=24)},)
    path = write_pte(tmp_path, module, (randn(2, 3, 9, 11),), shapes)
    assert {"Conv2d", "StaticReshape"} <= set(surveyed(path)["xnnpack_operators"])
    for model in load_both(path):
        for x in (randn(1, 3, 6, 24), randn(4, 3, 20, 7)):
            assert_matches(model(x), module(x))
        with pytest.raises(wgvk.Error, match="20"):
            model(randn(1, 3, 21, 8))


def test_transposes_cancel_and_activations_fuse(tmp_path):
    gate = Function(lambda x: x * x.cumsum(1))  # which ends the first delegate
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), gate, nn.Conv2d(8, 4, 1), nn.Tanh()
    module, x = nn.Sequential(*layers).eval(), randn(1, 3, 9, 9)
    context = wgvk.Context(adapter_class="discrete")
    model, as_exported = load_both(write_pte(tmp_path, module, (x,)), context=context)
    assert_matches(model(x), module(x))
    assert launches(model) == launches(wgvk.compile(module, (x,), context=context))
    permuted = [node.args[0] for node in model.program.nodes if node.base_name == "permute"]
    assert all(value in model.program.constants for value in permuted)

    first = next(node for node in as_exported.program.nodes if node.base_name == "convolution")
    assert re.fullmatch(r"instruction 0 .* node 1 \(Conv2d\) of its XNNPACK delegate", first.source)
    layout = as_exported.program.placements[first.args[0]].layout
    assert layout == wgvk.GPUMemoryLayout.TENSOR_CHANNELS_PACKED
