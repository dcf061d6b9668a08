"""Each family of operators, lowered afresh: in delegates, as exported, and with no delegate."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wgvk
from tests.pte.lowering import delegated_operators, exir, write_pte
from tests.support import Function, assert_matches, aten_op, randn
from wgvk.pte.names import kernel_name

pytestmark = pytest.mark.slow

IMAGE, MATRIX = randn(1, 6, 7, 9), randn(5, 7)


class Spatial(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.depthwise = nn.Conv2d(6, 5, 3, 2, 1), nn.Conv2d(6, 6, 3, groups=6)
        self.transposed, self.line = nn.ConvTranspose2d(6, 3, 2, 2), nn.Conv1d(7, 3, 2)

    def forward(self, x, grid):
        return (
            *(
                self.plain(x).relu(),
                F.relu6(self.depthwise(x)),
                self.transposed(x),
                self.line(x[0]),
            ),
            *(F.avg_pool2d(x, 3, 2, 1), *F.max_pool2d(x, 2, return_indices=True)),
            *(F.interpolate(x, scale_factor=2.0, mode=mode) for mode in ("nearest", "bilinear")),
            F.pixel_shuffle(x[:, :4], 2),
            F.grid_sample(x, grid, padding_mode="border", align_corners=True),
            F.pad(x, (1, 2, 0, 1), value=1.0),
        )


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.LayerNorm(9), nn.GroupNorm(3, 6), nn.BatchNorm2d(6), nn.RMSNorm(9, 1e-5)]
        )
        for tensor in self.state_dict().values():
            tensor.copy_(randn(*tensor.shape).abs())

    def forward(self, x):
        return tuple(layer(x) for layer in self.layers)


def unary(x):
    simple = (torch.abs, torch.cos, torch.exp, torch.neg, torch.round, torch.sigmoid, torch.sin)
    layers = (F.gelu, F.hardshrink, F.hardswish, F.hardtanh, F.leaky_relu, F.relu, torch.tanh)
    positive = (torch.log10, torch.rsqrt, torch.sqrt)
    return *(f(x) for f in simple + layers), *(f(x.abs()) for f in positive), x.clamp(-0.5, 1.0)


def binary(x, y):
    quotients = (torch.div(x, y, rounding_mode=mode) for mode in (None, "floor", "trunc"))
    return x + y, torch.sub(x, y, alpha=2), x * y, *quotients, x.minimum(y), x.abs() ** y, x**3


def comparisons(x, y):
    a, b = x < y, x >= 0.5
    logic = a & b, a | b, ~a, a.logical_and(b), a.logical_or(b), a.logical_not()
    return x == y, x <= y, x > y, x != 1, x < 0, torch.where(a, x, y), *logic


def products(x, y):
    batch = torch.stack([x, 2 * x])
    return x @ y.T, batch @ batch.mT, torch.addmm(y[:, 0], x, y.T), F.linear(x, y)


def reductions(x):
    pooled = x.sum(-1), x.mean((2, 3), True), x.amax(1, True), x.amin(-1)
    return *pooled, x[0, 0].argmax(-1), x[0, 0].argmin(-1), x.softmax(1), x.log_softmax(-1)


def shapes(x):
    views = x.view(6, 63), x.permute(0, 3, 1, 2), x[0, 2].t(), x.squeeze(0), x[:, :, None]
    parts = x[:, 1:5:2], *x.split([2, 4], 1), x[0, 0].unfold(1, 3, 2), x[:, :1].expand(2, 3, 7, 9)
    return (
        *(v * 2 for v in views + parts),
        torch.cat([x, -x], 2),
        x.repeat(2, 1, 1, 2),
        x.flip(1, 3),
    )


def indexing(x, i):
    return F.embedding(i, x), x.gather(1, i[None].expand(5, 3)), x.index_select(1, i), x[i]


def creation(x):
    filled = torch.full((5, 7), 2.5), torch.ones(7), torch.zeros_like(x), torch.full_like(x, -1)
    return *(x + y for y in filled), x * torch.arange(1, 15, 2), (x * 3).int(), x.half().float()


def only_for_the_cpu(x):
    scans = x.cumsum(1), x.var(0), x.prod(1), x.max(), x.mean(), (x > 0).any(), (x > 0).any(0)
    return *scans, *x.topk(2), *x.sort(), *x.max(1), x.erf(), x % 0.7, x.sum(0, dtype=torch.float64)


FAMILIES = {
    "unary": (Function(unary), IMAGE),
    "binary": (Function(binary), IMAGE, randn(7, 1)),
    "comparisons": (Function(comparisons), MATRIX, randn(7)),
    "products": (Function(products), MATRIX, randn(3, 7)),
    "reductions": (Function(reductions), IMAGE),
    "norms": (Norms().eval(), IMAGE),
    "spatial": (Spatial(), IMAGE, randn(1, 4, 5, 2)),
    "shapes": (Function(shapes), IMAGE),
    "indexing": (Function(indexing), MATRIX, torch.tensor([4, 0, 2])),
    "creation": (Function(creation), MATRIX),
    "only_for_the_cpu": (Function(only_for_the_cpu), MATRIX),
}


@pytest.mark.parametrize("delegate", [True, False], ids=["vulkan", "no_delegate"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family, delegate, tmp_path, context):
    module, *inputs = FAMILIES[family]
    path = write_pte(tmp_path, module, tuple(inputs), delegate=delegate)
    assert bool(delegated_operators(path)) == delegate or family == "only_for_the_cpu"
    for as_exported in (False, True):
        with warnings.catch_warnings(action="ignore"):
            model = wgvk.load(path, as_exported=as_exported, context=context)
        assert_matches(model(*inputs), module(*inputs))


def rare_kernels(x, counts):
    parts = *x.split(2, 1), *x.unbind(0), x.narrow_copy(1, -4, 3), torch.stack([x, -x], 1)
    running = *x.round().cummin(1), torch.bucketize(x, x[0].sort().values, right=True)
    repeated = x.repeat_interleave(counts, 0, output_size=9)
    return *parts, *running, repeated, F.glu(x[:, 1:]), x.logit(0.1), torch.rsub(x, 2, alpha=3)


def test_kernels_that_are_usually_decomposed(tmp_path):
    names = "glu logit rsub.Scalar stack narrow_copy split_copy.Tensor unbind_copy.int cummin"
    kept = [aten_op(f"aten.{name}") for name in [*names.split(), "split.Tensor", "unbind.int"]]
    inputs = MATRIX, torch.tensor([2, 0, 3, 1, 3])
    exported = torch.export.export(Function(rare_kernels), inputs)
    config = exir.EdgeCompileConfig(_check_ir_validity=False, preserve_ops=kept)
    path = tmp_path / "model.pte"
    path.write_bytes(exir.to_edge(exported, compile_config=config).to_executorch().buffer)
    called = {node.base_name for node in wgvk.load(path, as_exported=True).program.nodes}
    assert called >= {name.partition(".")[0] for name in names.split()}
    assert_matches(wgvk.load(path)(*inputs), rare_kernels(*inputs))


def test_floors_and_powers_of_sizes(tmp_path):
    def padded(x):
        return F.pad(x, (math.floor(x.shape[0] / 3), x.shape[0] ** 2))

    shapes = (({0: torch.export.Dim("length", min=3, max=11)},),)
    model = wgvk.load(
        write_pte(tmp_path, Function(padded), (randn(7),), None, shapes, delegate=False)
    )
    for x in (randn(3), randn(11), randn(8)):
        assert_matches(model(x), padded(x))


def test_each_out_variant_leads_back_to_its_operator():
    from executorch.exir.operator.convert import to_out_variant

    checked = 0
    for operator in (x for x in wgvk.list_operators() if x.name.startswith("aten.")):
        try:
            variant, _ = to_out_variant(aten_op(operator.name))
        except (AttributeError, RuntimeError, AssertionError):  # it has none
            continue
        found = kernel_name(variant._schema.name, variant._schema.overload_name)
        assert found and wgvk.get_operator(found).function is operator.function, str(variant)
        checked += 1
    assert checked > 200
