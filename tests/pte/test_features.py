"""Methods, weights in other files, dynamic shapes, state and `as_exported`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import wgvk
from tests.pte.lowering import delegated_operators, lowered, write_pte
from tests.support import (
    Function,
    assert_matches,
    get_test_context,
    launches,
    randn,
    relative_error,
)

pytestmark = pytest.mark.slow

DYNAMIC = {"require_dynamic_shapes": True}
both_ways = pytest.mark.parametrize("as_exported", [False, True], ids=["passes", "as_exported"])


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 33), nn.GELU(), nn.LayerNorm(33), nn.Linear(33, 5)).eval()


def test_constants_inside_the_delegate(tmp_path, monkeypatch):
    from executorch.backends.vulkan.serialization import vulkan_graph_builder as upstream

    def add_inline(builder, node):
        if not upstream.is_param_node(builder.program, node):
            return -1
        builder.const_tensors.append(builder.get_param_tensor(node))
        return len(builder.const_tensors) - 1

    monkeypatch.setattr(upstream.VkGraphBuilder, "maybe_add_constant_tensor", add_inline)
    path = write_pte(tmp_path, mlp(), (randn(3, 7),), extract_delegate_segments=False)
    assert_matches(wgvk.load(path)(randn(3, 7)), mlp()(randn(3, 7)))


@pytest.mark.parametrize("delegate", [True, False])
def test_weights_in_ptd_files(tmp_path, delegate):
    options = {"external_constants_max_data_bytes": 1000}
    program = lowered(export(mlp(), (randn(3, 7),)), options, delegate, external_constants=True)
    (path := tmp_path / "model.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(tmp_path))
    data = sorted(tmp_path.glob("*.ptd"))
    model = wgvk.load(path, data=data if delegate else data[0])
    assert_matches(model(randn(3, 7)), mlp()(randn(3, 7)))
    with pytest.raises(wgvk.Error, match=r"pass its \.ptd as data="):
        wgvk.load(path)
    with pytest.raises(wgvk.Error, match="pass it as data="):
        wgvk.load(data[0])
    data[0].write_bytes(data[0].read_bytes()[:-200])
    with pytest.raises(wgvk.Error, match=f"{data[0].name}.*incomplete"):
        wgvk.load(path, data=data)


def test_a_channels_last_constant_and_input(tmp_path):
    module = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    x = randn(1, 3, 5, 6).to(memory_format=torch.channels_last)
    assert_matches(wgvk.load(write_pte(tmp_path, module, (x,), delegate=False))(x), module(x))


def test_a_width_that_only_a_product_fixes_is_static(tmp_path):
    shapes = ({0: Dim("batch", max=4)},)
    path = write_pte(tmp_path, mlp(), (randn(2, 7),), {}, shapes, options=DYNAMIC)
    assert wgvk.load(path).program.inputs[0].sizes[1] == 7


@both_ways
def test_dynamic_sizes_are_told_from_fixed_ones(tmp_path, as_exported, context):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = mlp()

        def forward(self, x, *, mask):
            y = self.mlp(x) * mask[..., None] + torch.arange(x.shape[1])[:, None]
            return y.flatten(0, 1), y.sum(1) / x.shape[1]

    sizes = {0: Dim("batch", max=4), 1: Dim("length", max=9)}
    example = (randn(2, 3, 7),), {"mask": randn(2, 3)}
    path = write_pte(tmp_path, Pooled(), *example, (sizes, sizes), options=DYNAMIC)
    model = wgvk.load(path, as_exported=as_exported, context=context)
    compiled = context.compiled_shaders
    for shape in ((4, 9), (1, 1), (3, 5), (4, 9)):
        x, mask = randn(*shape, 7), randn(*shape)
        assert_matches(model(x, mask=mask), Pooled()(x, mask=mask))
    assert context.compiled_shaders == compiled
    for shape, mask, complaint in [
        ((2, 10, 7), (2, 10), "dim 1 of arg0 must be between 1 and 9"),
        ((2, 3, 6), (2, 3), "arg0 must have sizes"),
        ((2, 3, 7), (2, 4), "mask must have sizes"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            model(randn(*shape), randn(*mask))


@pytest.mark.parametrize("delegate", [True, False])
def test_sizes_that_are_read_from_inputs(tmp_path, delegate):
    def window(x, span):
        start, count = span[0].item(), span[1].item()
        for holds in (start >= 0, count >= 1, count <= 6, start + count <= 9):
            torch._check(holds)
        return x.narrow(0, start, count) * 2, x.narrow(0, start, 1) + 1

    x = randn(9, 3)
    model = wgvk.load(
        write_pte(tmp_path, Function(window), (x, torch.tensor([1, 2])), delegate=delegate)
    )
    for span in torch.tensor([[1, 2], [3, 6], [8, 1]]):
        assert_matches(model(x, span), window(x, span))
    with pytest.raises(ValueError, match="must hold a size or a position"):
        model(x, torch.tensor([-1, 2]))


def test_an_int_input_and_a_float_that_depends_on_a_size(tmp_path):
    def stretched(x, n):
        return nn.functional.interpolate(x, size=(x.shape[2] // 2 + 2,)) + n

    shapes = (({2: Dim("width", min=2, max=20)}, Dim.DYNAMIC),)
    path = write_pte(
        tmp_path, Function(stretched), (randn(1, 2, 8), 3), None, shapes, delegate=False
    )
    for width, n in ((20, 3), (7, -11)):
        assert_matches(wgvk.load(path)(randn(1, 2, width), n), stretched(randn(1, 2, width), n))


@both_ways
def test_force_fp16(tmp_path, as_exported):
    x = randn(3, 7)
    model = wgvk.load(
        write_pte(tmp_path, mlp(), (x,), options={"force_fp16": True}), as_exported=as_exported
    )
    assert model(x).dtype is torch.float32
    assert 1e-5 < relative_error(model(x), mlp()(x)) < 3e-3


def test_an_int64_that_the_delegate_would_cut_short_raises(tmp_path):
    module = nn.Embedding(10, 3)
    model = wgvk.load(write_pte(tmp_path, module, (torch.tensor([1, 2]),)))
    for bad in (2**32 + 5, -(2**32) + 5, 10):
        with pytest.raises(IndexError):
            model(torch.tensor([1, bad]))
    assert_matches(model(torch.tensor([9, 0])), module(torch.tensor([9, 0])))


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x, y: x[:, 1:] * y, lambda b, n: ((b, n + 1, 4), (b, n, 4))),
        (lambda x, y: x.view(-1, 4).sum(0) + y, lambda b, n: ((b, n, 4), (b, 7 * n, 4))),
        (lambda x, y: x + y.repeat_interleave(2, 1), lambda b, n: ((b, 2 * n, 4), (b, n, 4))),
    ],
    ids=["shifted", "flattened", "doubled"],
)
def test_sizes_that_depend_on_each_other_stay_dynamic(tmp_path, function, sizes):
    shapes = tuple(dict(enumerate(x[:2])) for x in sizes(Dim("b", max=4), Dim("n", min=2, max=9)))
    example = tuple(randn(*x) for x in sizes(2, 3))
    model = wgvk.load(
        write_pte(tmp_path, Function(function), example, None, (shapes,), options=DYNAMIC)
    )
    for b, n in ((2, 3), (4, 9), (3, 5)):
        inputs = [randn(*x) for x in sizes(b, n)]
        assert_matches(model(*inputs), function(*inputs))


def test_a_result_that_a_delegate_returns_twice(tmp_path):
    def unlike(x):
        return (y := x.sin()), y.sum(1), y.clone()

    def alike(x):
        return (y := x.sin()), y.relu(), y.clone()

    x = randn(3, 4)
    for function in (unlike, alike):
        assert_matches(wgvk.load(write_pte(tmp_path, Function(function), (x,)))(x), function(x))


def test_views_that_have_no_instruction(tmp_path):
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 3))

        def forward(self, x):
            before = self.total.view(6) * x.view(6).sin().view(3, 2).cos().view(6)
            self.total.view(3, 2).add_(x)
            return before + self.total.view(6)

    model, module = (
        wgvk.load(write_pte(tmp_path, Viewing(), (randn(3, 2),), delegate=False)),
        Viewing(),
    )
    for seed in range(3):
        assert_matches(model(randn(3, 2, seed=seed)), module(randn(3, 2, seed=seed)))


class Running(nn.Module):
    def __init__(self, ambiguous):
        super().__init__()
        self.bias = nn.Parameter(randn(4 if ambiguous else 1))
        self.register_buffer("total", torch.ones(4))
        self.register_buffer("decayed", torch.full((4,) if ambiguous else (1, 4), 2.0))

    def forward(self, x):
        before = self.total * self.decayed
        self.total.add_(x + self.bias)
        self.decayed.mul_(x.sigmoid())
        return before + self.total


@both_ways
@pytest.mark.parametrize(
    "settings",
    [
        {"options": {"alias_buffer_mutations": True}},
        {},
        {"delegate": False, "passes": "keep the first values"},
    ],
    ids=["aliased", "surplus_outputs", "no_delegate"],
)
def test_mutable_buffers(tmp_path, settings, as_exported):
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    if "passes" in settings:
        settings = {**settings, "passes": [InitializedMutableBufferPass(["total", "decayed"])]}
    ambiguous = "options" in settings
    model = wgvk.load(
        write_pte(tmp_path, Running(ambiguous), (randn(4),), **settings), as_exported=as_exported
    )
    for _ in range(2):
        reference = Running(ambiguous)
        for seed in range(3):
            assert_matches(model(randn(4, seed=seed)), reference(randn(4, seed=seed)))
        model.reset()


def test_a_buffer_that_the_file_does_not_identify_is_refused(tmp_path):
    with pytest.raises(NotImplementedError, match="alias_buffer_mutations"):
        wgvk.load(write_pte(tmp_path, Running(ambiguous=True), (randn(4),)))


def test_a_changed_input_and_results_that_are_no_tensors(tmp_path):
    def bump(x, n):
        y = x.add_(1).sin()
        return y, y, n, None

    model, x = wgvk.load(write_pte(tmp_path, Function(bump), (randn(4), 3))), randn(4)
    first, second, *others = model(x, 3)
    assert_matches([x, first, second], [randn(4) + 1, *bump(randn(4), 3)[:2]])
    assert others == [3, None]
    with pytest.raises(ValueError, match="arg1 was fixed as 3"):
        model(x, 4)


@pytest.mark.parametrize("setting", ["emit_mutable_buffer_names", "memory_planning_pass"])
def test_methods_share_weights_and_state(tmp_path, setting):
    from executorch.exir.passes import MemoryPlanningPass

    class Memory(nn.Module):
        def __init__(self, writes):
            super().__init__()
            self.mlp, self.writes = mlp().requires_grad_(False), writes
            self.register_buffer("rows", torch.zeros(4, 5))

        def forward(self, x, at):
            self.rows.index_put_([at], self.mlp(x) * self.writes, accumulate=self.writes < 0)
            return self.rows.sum(0)

    example = randn(1, 7), torch.tensor([2])
    methods = {"forward": export(Memory(1), example), "undo": export(Memory(-1), example)}
    value = setting == "emit_mutable_buffer_names" or MemoryPlanningPass(share_mutable_buffers=True)
    program = lowered(methods, constant_methods={"get_rows": 4}, **{setting: value})
    (path := tmp_path / "model.pte").write_bytes(program.buffer)
    first = wgvk.load(path, "undo")
    first.save(tmp_path / "model.wgvk")
    for model in (first, wgvk.load(tmp_path / "model.wgvk"), pickle.loads(pickle.dumps(first))):
        assert sorted(model.methods) == ["forward", "get_rows", "undo"]
        assert model.methods["get_rows"]() == 4
        x, y = randn(1, 7), randn(1, 7, seed=1)
        model.methods["forward"](x, example[1])
        resident = len(model.graph.constants)
        assert_matches(model.methods["undo"](y, example[1]), (mlp()(x) - mlp()(y))[0])
        assert len(model.methods["undo"].graph.constants) == resident
    with pytest.raises(KeyError, match=r"no method 'decode'; there are \[.*'undo'"):
        wgvk.load(path, "decode")


def test_as_exported_keeps_operators_storages_and_layouts(tmp_path):
    module, x = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Sigmoid(), nn.Flatten()), randn(1, 3, 20, 23)
    path = write_pte(tmp_path, module, (x,))

    def placed(model):
        nodes = model.graph.execute_nodes
        return {n.name: (n.writes[0].storage_type.name, n.writes[0].packed_dim) for n in nodes}

    model = wgvk.load(path, as_exported=True)
    assert delegated_operators(path) <= placed(model).keys()
    assert placed(model)["aten.convolution.default"] == ("TEXTURE_3D", 2)
    assert placed(model)["aten.sigmoid.default"] == ("TEXTURE_3D", 2)
    assert placed(copy.deepcopy(model)) == placed(model)
    small = get_test_context(max_texture_dimension_3d=256)
    with pytest.warns(UserWarning, match=r"float32\[1, 1890\] does not fit a TEXTURE_3D"):
        fallen_back = wgvk.load(path, as_exported=True, context=small)
    assert_matches([model(x), fallen_back(x)], [module(x)] * 2)


class Attention(nn.Module):
    """ExecuTorch's own operators for a cache, and for rotary embeddings."""

    def __init__(self):
        super().__init__()
        for name in "kv":
            self.register_buffer(name, torch.zeros(1, 12, 2, 8))
        self.register_buffer("angles", randn(12, 4))

    def forward(self, q, k, v, position):
        start, count = position[0].item(), q.shape[1]
        torch._check(start >= 0)
        torch._check(start + count <= 12)
        angles = self.angles.narrow(0, start, count)
        q, k = torch.ops.et_vk.apply_rotary_emb(q, k, angles.cos(), angles.sin())
        torch.ops.llama.update_cache(k, self.k, start)
        torch.ops.llama.update_cache(v, self.v, start)
        return torch.ops.llama.custom_sdpa(q, self.k, self.v, start, None, 0.0, True)


@both_ways
@pytest.mark.parametrize(
    "operator", ["llama.custom_sdpa.default", "sdpa_with_kv_cache.default", None]
)
def test_attention_with_a_cache(tmp_path, operator, as_exported, either_class):
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    def inputs(start, count):
        tensors = (randn(1, count, heads, 8, seed=start + k) for k, heads in enumerate((6, 2, 2)))
        return *tensors, torch.tensor([start])

    module, delegate = Attention(), operator is not None
    shapes = (*[{1: Dim("count", max=8)}] * 3, None)
    if operator != "llama.custom_sdpa.default":
        module.forward = lambda q, k, v, position: torch.ops.llama.sdpa_with_kv_cache(
            q, k, v, module.k, module.v, position[0].item(), q.shape[1], None, 0.0, True
        )
    path = write_pte(
        tmp_path, module, inputs(0, 3), None, shapes, options=DYNAMIC, delegate=delegate
    )
    assert (operator in delegated_operators(path)) == delegate
    model = wgvk.load(path, as_exported=as_exported, context=either_class)
    for step in ((0, 5), (5, 1), (6, 1), (7, 5), (2, 2)):
        assert_matches(model(*inputs(*step)), module(*inputs(*step)))
    assert launches(model).count("put") == 2
    assert as_exported or not model.graph.symbols.values.get("number0")
    with pytest.raises((IndexError, ValueError)):
        model(*inputs(11, 2))


def test_arrays_in_and_out(tmp_path):
    path = write_pte(tmp_path, mlp(), (randn(3, 7),))
    y = wgvk.load(str(path))(np.asfortranarray(randn(3, 7).numpy()))
    assert type(y) is np.ndarray
    assert_matches(y, mlp()(randn(3, 7)))
