"""The PyTorch device, against the CPU."""

import copy
import gc
import io
import pickle
import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import wgvk
from tests.fx import test_data_dependent
from tests.support import Function, assert_matches, get_test_context, python, randn, spoil
from wgvk.fx.versions import relying_on_torch
from wgvk.gpu.allocator import Allocator
from wgvk.gpu.staging import Staging, Transfer


def on_both(function, *inputs):
    got = function(*(x.to("wgvk") for x in inputs))
    assert all(x.device.type == "wgvk" for x in got)
    want = function(*(x.clone() for x in inputs))
    assert_matches([x.cpu() for x in got], want)
    return got, want


@pytest.fixture
def any_class(either_class):
    torch.wgvk.set_context(either_class)
    return either_class


@pytest.mark.parametrize(
    "dtype",
    ["bool", "uint8", "int8", "int16", "int32", "int64", "half", "bfloat16", "float", "double"],
)
def test_round_trips_keep_values_and_strides(dtype):
    x = randn(3, 5, 2, 7, dtype=getattr(torch, dtype))
    for view in (
        x,
        x.permute(0, 3, 1, 2),
        x[1:, ::2, 1],
        x[0, 0, 0, 0],
        x[:0],
        x[:1].expand(4, 5, 2, 7),
    ):
        back = view.to("wgvk").cpu()
        assert torch.equal(back, view) and back.stride() == view.clone().stride()
    assert torch.equal(x.to("wgvk")[1:, ::2].to("cpu", torch.float64), x[1:, ::2].double())
    host = torch.zeros(2, 5, 2, 7)
    assert torch.equal(host.copy_(x.to("wgvk")[2]), x[2].float().expand_as(host))


def test_views_alias_and_are_written_through(any_class):
    def function(x, weight):
        y = F.conv2d(x, weight)  # its memory is not in row-major order
        flat, turned, detached = y.view(-1), y.transpose(1, 3), y.detach()
        turned.mul_(2)
        flat[3::5] = -1
        y[:, 1:].add_(y[:, :-1].clone())
        y[0, 2, :, 1] = torch.arange(3.0)
        y.diagonal(0, 2, 3).zero_()
        y[:, [0, 3]] += 1
        y.view(torch.int32)[0, 0].bitwise_and_(0x7FFFFFFF)
        return y, flat, turned, detached, y.unfold(3, 2, 1)

    on_both(function, randn(2, 3, 4, 5), randn(5, 3, 2, 2))


def test_an_elementwise_result_keeps_its_input_order():
    got, want = on_both(lambda x: [x.permute(2, 0, 1).sin() + 1], randn(3, 4, 5))
    assert got[0].stride() == want[0].stride()


@pytest.mark.parametrize("is_weight_too", [False, True])
@torch.no_grad()
def test_channels_last_is_kept_where_pytorch_keeps_it(is_weight_too, any_class):
    def function(x, weight):
        y = F.batch_norm(F.conv2d(x, weight), x.new_zeros(6), x.new_ones(6)).relu()
        pooled = F.max_pool2d(y, 2), F.avg_pool2d(y, 2), F.adaptive_avg_pool2d(y, 2)
        others = F.interpolate(y, scale_factor=2), torch.cat([y, y], 1), y.softmax(1), y.sum(0)
        return [y, y.permute(0, 2, 3, 1).view(-1, 6), *pooled, *others]

    x, weight = randn(2, 3, 6, 7).contiguous(memory_format=torch.channels_last), randn(6, 3, 3, 3)
    if is_weight_too:
        weight = weight.contiguous(memory_format=torch.channels_last)
    got, want = on_both(function, x, weight)
    assert [y.stride() for y in got] == [y.stride() for y in want]


def test_views_follow_a_storage_that_grows():
    def function(x):
        view = x[:4]
        x.resize_(16)[2:].fill_(5)
        return [view, x]

    on_both(function, randn(8))
    assert torch.ones(4, device="wgvk").untyped_storage().new().nbytes() == 0


def test_factories_items_and_out():
    def function(x):
        at, out = {"device": x.device}, x.new_empty(0)
        seeded = at | {"generator": torch.Generator().manual_seed(3)}
        filled = (
            torch.zeros(2, 3, **at),
            torch.full((2,), 2**40, **at),
            torch.ones_like(x),
            torch.eye(3, **at),
        )
        ramps = (
            torch.arange(2, 9, 3, **at),
            torch.linspace(0, 1, 5, **at),
            torch.tensor([[1.5]], **at),
        )
        drawn = (
            torch.randn(20, **seeded),
            torch.rand(3, **seeded),
            torch.randint(9, (4,), **seeded),
            torch.randperm(5, **seeded),
        )
        scalars = x * torch.tensor(2.5), x + x.sum().item(), x[torch.tensor([1, 0])], x * -0.0
        return (
            *filled,
            *ramps,
            *drawn,
            *scalars,
            torch.add(x, 1, out=out),
            out,
            x.clone().resize_(4),
        )

    on_both(function, randn(2, 3))


@pytest.mark.parametrize("number", [2**31, 2**32 - 1, -(2**31) - 1, 2**63 - 1, -(2**63), 7])
def test_large_integer_arguments(number):
    on_both(lambda x: [x + number, x < number, x.clamp(max=number)], torch.tensor([0, -5, 2**40]))


def test_printing_copying_and_saving():
    module = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).to("wgvk")
    y = module.eval()(randn(1, 2, 2, 2).to("wgvk")).detach()
    assert repr(y) == repr(y.cpu())[:-1] + ", device='wgvk:0')"
    assert f"{y[0, 0, 0, 0]:.3f}" == f"{y.cpu()[0, 0, 0, 0]:.3f}" and y.tolist() == y.cpu().tolist()
    saved, state = io.BytesIO(), {**module.state_dict(), "y": y, "part": y[0, 1:]}
    torch.save(state, saved)
    for twin in (
        copy.deepcopy(state),
        torch.load(io.BytesIO(saved.getvalue())),
        pickle.loads(pickle.dumps(state)),
    ):
        assert all(x.device.type == "wgvk" and torch.equal(x, state[k]) for k, x in twin.items())
        twin["y"].zero_()
    twin = copy.deepcopy(state)
    twin["y"].zero_()
    assert y.any() and not twin["part"].any()
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue()), map_location="cpu")["y"], y.cpu())


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    module = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = module[1].weight = module[0].weight
    for device in ("wgvk", "cpu"):
        module.to(device)
        assert module[1].weight is module[0].weight is weight and weight.device.type == device
        assert len(list(copy.deepcopy(module).parameters())) == 2


@torch.no_grad()
def test_a_weight_that_changes_is_packed_again(any_class):
    layer, x = nn.Linear(7, 5).to("wgvk"), randn(3, 7)
    changes = (lambda w: w.mul_(2), lambda w: w.data[1].fill_(3), lambda w: w.copy_(randn(5, 7)))
    done = []

    def shared(w):
        wgvk.copy_(wgvk.torch.convert(w), randn(5, 7, seed=w.numel() + len(done)))

    for change in (*changes, shared, shared):
        layer(x.to("wgvk"))
        done.append(change(layer.weight))
        assert_matches(layer(x.to("wgvk")).cpu(), F.linear(x, layer.weight.cpu(), layer.bias.cpu()))


def test_the_cpu_is_announced_once_or_refused():
    x = randn(4, 4)
    with pytest.raises(NotImplementedError, match=r"aten\.kthvalue.*strict"):
        x.to("wgvk").kthvalue(2)
    torch.wgvk.set_strict(False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            on_both(lambda x: [x.kthvalue(2)[1], x.i0_()], x.tanh())
    assert sorted(str(w.message).split(".")[1] for w in caught) == ["i0", "kthvalue"]


def test_mistakes_are_named_and_the_next_call_works():
    x = randn(3, 4).to("wgvk")
    for mistake, complaint in [
        (lambda: x + randn(3, 4), "same device"),
        (lambda: x + x.t(), "must match the size"),
        (lambda: x.long().add_(0.5), "can't be cast"),
        (lambda: x[0].expand(2, 4).add_(1), "more than one element"),
        (lambda: x.to(torch.complex128), "complex128"),
        (lambda: x.to("wgvk:1"), "no wgvk:1"),
        (lambda: x[torch.tensor([3])].cpu(), "out of range"),
    ]:
        with pytest.raises((RuntimeError, TypeError, IndexError), match=complaint):
            mistake()
        assert_matches((x + 1).cpu(), randn(3, 4) + 1)


def test_new_shapes_and_numbers_reuse_shaders_and_memory(any_class):
    def step(n):
        x = torch.ones(n, n + 1, device="wgvk")
        assert ((x * (n / 4) + n).sum(1)[-1] / (n + 1)).item() == pytest.approx(1.25 * n)

    for n in range(64, 96):
        step(n)
    gc.collect()
    compiled, allocated = any_class.compiled_shaders, torch.wgvk.memory_allocated()
    for n in range(96, 127):
        step(n)
    assert any_class.compiled_shaders <= compiled + 1
    assert torch.wgvk.memory_allocated() == allocated < torch.wgvk.memory_reserved()
    torch.wgvk.empty_cache()
    assert torch.wgvk.memory_reserved() == allocated


def test_operators_are_submitted_in_batches(context):
    x = torch.zeros(5, device="wgvk")
    before = context.queue.submits
    for _ in range(200):
        x = x + 1
    assert x.tolist() == [200] * 5 and context.queue.submits - before < 12
    assert torch.wgvk.is_available() and torch.wgvk.device_count() == 1


def test_memory_that_was_in_a_reference_cycle_can_be_used_again():
    for n in range(3):
        cycle = [torch.full((3, 1234), n, device="wgvk")]
        assert cycle[0].sum().item() == 3702 * n
        cycle.append(cycle)
        torch.wgvk.empty_cache()
        del cycle
        gc.collect()


def test_threads():
    def work(seed):
        x = randn(9, 9, seed=seed).to("wgvk")
        for _ in range(50):
            x = (x @ x.t()).softmax(1)
        return x.cpu()

    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(work, range(4))), list(map(work, range(4))), floor=0)


def cnn():
    layers = nn.Conv2d(3, 5, 3, 2, 1), nn.BatchNorm2d(5), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(
        *layers, nn.Conv2d(5, 5, 2, groups=5), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(429, 17), nn.LayerNorm(17), nn.GELU(), nn.Linear(17, 5)
    )


@pytest.mark.parametrize("optimiser", ["SGD", "Adam"])
@pytest.mark.parametrize("build", [mlp, cnn])
def test_training_matches_the_cpu(build, optimiser, any_class):
    def function(x, labels):
        torch.manual_seed(0)
        module = build().to(x.device)
        options = {"momentum": 0.9} if optimiser == "SGD" else {"eps": 0.1}
        steps = getattr(torch.optim, optimiser)(module.parameters(), 0.05, **options)
        for _ in range(3):
            steps.zero_grad()
            F.cross_entropy(module(x), labels).backward()
            steps.step()
        return [tensor.detach() for tensor in module.state_dict().values()]

    on_both(function, randn(6, 3, 11, 13), torch.arange(6) % 5)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    def function(x):
        torch.manual_seed(0)
        module = kind(5, 3, 2, bidirectional=True).to(x.device)
        module(x)[0].square().sum().backward()
        with torch.inference_mode():
            return [module(x)[0], *(parameter.grad for parameter in module.parameters())]

    on_both(function, randn(4, 2, 5))


@torch.no_grad()
def test_an_encoder_with_a_padding_mask():
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    mask = torch.tensor([[False, False], [False, True]])
    on_both(lambda x, m: [module.to(x.device)(x, None, m)[:, 0]], randn(2, 2, 8), mask)


def test_another_default_dtype():
    torch.wgvk.set_strict(False)
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(action="ignore"):
            on_both(lambda x: [x / 3, x.float() / 3], torch.arange(4))
    finally:
        torch.set_default_dtype(torch.float32)


SCRIPT = """
import pytest, torch
torch.ones(1, requires_grad=True).backward()
import wgvk.torch
x = torch.ones(3, device="wgvk", requires_grad=True)
y = x * 2
y.register_hook(lambda gradient: 1 / 0)
with pytest.raises(ZeroDivisionError):
    y.sum().backward()
assert len(list(torch.utils.data.DataLoader(torch.ones(4, 2), 2, pin_memory=True))) == 2
torch.accelerator.synchronize()
(x * 3).sum().backward()
assert x.grad.to("cpu", non_blocking=True).tolist() == [3, 3, 3]
x.sum().backward()
"""


@pytest.mark.slow
def test_a_late_import_an_error_in_backward_and_exit():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_backward_pass_through_a_compiled_model_raises(context):
    x = randn(3).to("wgvk").requires_grad_()
    y = wgvk.compile(nn.Tanh(), (randn(3),), context=context)(x)
    with pytest.raises(NotImplementedError, match="no gradient"):
        (y.sum() + x.sum()).backward()


def test_other_kinds_of_derivative():
    def function(x, w):
        def loss(x):
            return F.linear(x, w).tanh().sum()

        (first,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), x)
        return (
            second,
            torch.func.grad(loss)(x.detach()),
            torch.func.jvp(loss, (x.detach(),), (w,))[1],
        )

    on_both(function, randn(3, 4), randn(3, 4, seed=1))


def test_a_model_takes_and_returns_these_tensors(context, monkeypatch):
    module = Function(lambda x, y: (x.add_(1) @ y, y * 2))
    model = wgvk.compile(module, (randn(3, 5), randn(5, 2)), context=context)
    x, y = randn(5, 3).to("wgvk").t(), (randn(5, 4).to("wgvk") + 0)[:, ::2]
    with monkeypatch.context() as patch:
        patch.delattr(Staging, "send")
        patch.delattr(Transfer, "read")
        got = model(x, y)
    host = randn(5, 3).t()
    assert_matches([t.cpu() for t in (*got, x)], [*module(host, randn(5, 4)[:, ::2]), host])


def test_out_may_be_these_tensors(context):
    model = wgvk.compile(Function(lambda x: (x + 1, x * 2)), (randn(3, 5),), context=context)
    x, wide = randn(3, 5).to("wgvk"), torch.zeros(3, 10, device="wgvk")
    out = model(-x)[0], wide[:, ::2]
    assert all(got is given for got, given in zip(model(x, out=out), out, strict=True))
    assert_matches([out[0].cpu(), wide.cpu()[:, ::2]], [randn(3, 5) + 1, randn(3, 5) * 2])
    assert not wide[:, 1::2].any()


def queued_kernels(monkeypatch):
    queue, names = get_test_context().queue, []
    encode = queue._encode
    monkeypatch.setattr(
        queue,
        "_encode",
        lambda c: names.extend(x.name for x in c if hasattr(x, "name")) or encode(c),
    )
    return names


@torch.no_grad()
def test_what_follows_a_convolution_runs_in_its_kernel(monkeypatch):
    block = torchvision.models.resnet.BasicBlock(8, 8).eval()
    block.bn1.running_mean.normal_(), block.bn2.weight.normal_()
    x = randn(2, 8, 5, 7)
    want, block, x = block(x), block.to("wgvk"), x.to("wgvk")
    block(x).cpu()
    names = queued_kernels(monkeypatch)
    assert_matches(block(x).cpu(), want)
    assert not {"batch_norm", "relu_", "add_"} & set(names) and names.count("convolution") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_operators_that_are_held_back_keep_their_order(seed, dtype):
    """Any tensor may be kept, dropped, read again or overwritten between a product and its use."""

    def program(device):
        rng, held = random.Random(seed), [randn(5, 5, seed=k).to(device, dtype) for k in range(3)]
        weight = nn.Parameter(randn(5, 5, seed=9).to(device, dtype) / 3)
        steps = [
            lambda x, _: F.linear(x, weight),
            lambda x, y: x @ y / 4,
            lambda x, _: x.tanh_(),
            lambda x, y: x.add_(y.clone()),
            lambda x, y: y.mul_(x.tanh()),
            lambda x, y: x.t() - y,
            lambda x, y: x * x.sigmoid() + y[:1],
            lambda x, y: (y[1].zero_(), x)[1],
            lambda x, y: (y.copy_(torch.ones(5, 5)), x)[1],
            lambda x, _: (weight.neg_(), x)[1],
            lambda x, _: (held.append(x), x.relu())[1],
        ]
        x = held[0].clone()
        for step in range(40):
            x = rng.choice(steps[: 2 if step % 5 == 0 else None])(x, rng.choice(held))
            x = x.tanh() if step % 5 == 4 else x
        return [y.cpu().float() for y in (x, *held)]

    tolerance = 1e-4 if dtype is torch.float32 else 3e-2
    torch.testing.assert_close(program("wgvk"), program("cpu"), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("pending", range(18, 26))
def test_small_uploads_around_a_chain_that_fills_a_batch(pending):
    x = randn(4, 4).to("wgvk")
    torch.wgvk.synchronize()
    before = [torch.full([4], float(k)).to("wgvk") for k in range(pending)]
    product = x @ x
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wgvk.gpu.queue, "_MOST_UNFINISHED", 0)  # each full batch is waited for
        after = [torch.full([4 * pending + 4], -float(k)).to("wgvk") for k in range(3)]
    assert [set(y.tolist()) for y in before + after] == [{k} for k in (*range(pending), 0, -1, -2)]
    assert_matches(product.cpu(), randn(4, 4) @ randn(4, 4))


@torch.no_grad()
def test_a_product_that_lacks_memory_fails_in_its_own_call(monkeypatch):
    def refuse_copies_of_the_weight(allocator, room, create=Allocator.create):
        if room.nbytes >= 4 * 301 * 203:
            raise wgvk.errors.OutOfMemoryError("no room")
        return create(allocator, room)

    torch.wgvk.set_context(get_test_context("cpu"))  # whose products read a packed copy
    layer, x = nn.Linear(301, 203), randn(9, 301)
    want, layer, x = layer(x), layer.to("wgvk"), x.to("wgvk")
    torch.wgvk.empty_cache()
    with monkeypatch.context() as patch:
        patch.setattr(Allocator, "create", refuse_copies_of_the_weight)
        with pytest.raises(MemoryError, match="no room"):
            layer(x)
        assert_matches((x + 1).cpu(), randn(9, 301) + 1)
    assert_matches(layer(x).cpu(), want)


@torch.no_grad()
def test_work_that_needs_more_bindings_than_there_are():
    def scaled(x, w, r):
        return [(x @ w) * r[0] + r[:, :1]]

    limits = {"max_storage_buffer_binding_size": 1024, "max_storage_buffers_per_shader_stage": 8}
    runtime = wgvk.torch.runtime.set_context(get_test_context("cpu", **limits))
    on_both(scaled, randn(60, 4), randn(4, 16), randn(60, 16))
    assert None in runtime._fused.values()  # the chain ran as separate kernels
    with pytest.raises(NotImplementedError, match="8 bindings of 1,024 bytes"):
        randn(1500, 2).to("wgvk")[:, 0].cpu()


@pytest.mark.parametrize("method", ["_encode", "_send", "enqueue"])
@torch.no_grad()
def test_queued_work_outlasts_a_ctrl_c(method, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    x = randn(5, 5).to("wgvk")
    y, z = x + 1, (x @ x).relu_()
    monkeypatch.setattr(get_test_context().queue, method, interrupt)
    with pytest.raises(KeyboardInterrupt):
        torch.wgvk.synchronize()
    assert_matches([y.cpu(), z.cpu()], [randn(5, 5) + 1, (randn(5, 5) @ randn(5, 5)).relu()])


def test_an_input_that_a_model_changes_may_not_overlap_another(context):
    module = Function(lambda a, b: a.add_(1) * b)
    model, x = wgvk.compile(module, (randn(4), randn(4)), context=context), randn(8).to("wgvk")
    plain = wgvk.to_vulkan(randn(4), context=context)
    for overlapping in ((x[:4], x[3:7]), (x[::2], x[:4]), (plain, plain)):
        with pytest.raises(ValueError, match="shares its memory"):
            model(*overlapping)
    assert_matches(model(x[:4], x[4:]).cpu(), module(*randn(8).chunk(2)))


def test_pooled_memory_may_hold_anything():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(63, 5)
    module, x = nn.Sequential(*layers), randn(2, 3, 9, 9)
    twin, runtime = copy.deepcopy(module).to("wgvk"), wgvk.torch.runtime.get_runtime()

    def gradients(module, x):
        weights = module[0].weight, module[-1].weight
        return [g.cpu() for g in torch.autograd.grad(module(x).square().sum(), weights)]

    first = gradients(twin, x.to("wgvk"))
    allocator = runtime.context.allocator
    free = [block for block in allocator.blocks if not (block.loan and block.loan())]
    spoil(runtime.context, [block.resource for block in free])
    assert all(map(torch.equal, gradients(twin, x.to("wgvk")), first))
    assert_matches(first, gradients(module, x))


SCATTERS = {
    "index_put_": lambda x, i, v: x.index_put_((i,), v),
    "accumulate": lambda x, i, v: x.index_put_((i,), v, accumulate=True),
    "two_dims": lambda x, i, v: x.view(2, -1).index_put_((i * 0, i), v),
    "index_copy_": lambda x, i, v: x.index_copy_(0, i, v),
    "index_add_": lambda x, i, v: x.index_add_(0, i, v),
    "index_fill_": lambda x, i, v: x.index_fill_(0, i, -1.0),
    "scatter_": lambda x, i, v: x.scatter_(0, i, v),
    "scatter_add_": lambda x, i, v: x.scatter_add_(0, i, v),
    "scatter_reduce_": lambda x, i, v: x.scatter_reduce_(0, i, v, "amin", include_self=False),
}


@pytest.mark.parametrize("count", [2, 3000])
@pytest.mark.parametrize("name", SCATTERS)
def test_a_bad_index_changes_no_element(name, count):
    first = torch.arange(1.0, 1001.0)
    index, values = torch.full((count,), 5), -torch.ones(count)
    index[::2] = torch.tensor([1000, -1001, 2**32]).repeat(count)[: count // 2]
    x = first.to("wgvk")
    with pytest.raises(IndexError):
        SCATTERS[name](x, index.to("wgvk"), values.to("wgvk"))
        x.cpu()
    SCATTERS[name](first, index[1::2], values[1::2])
    assert torch.equal(x.cpu(), first)


def test_a_bad_mask_changes_no_element_and_a_pending_error_drops_no_write():
    x, y = (torch.arange(1.0, 5.0).to("wgvk") for _ in "xy")
    with pytest.raises(IndexError):
        x.masked_scatter_(x > 0, x.new_full([1], 9))
        y[torch.tensor([2], device="wgvk")] = 7
        x.cpu()
    assert (x.tolist(), y.tolist()) == ([9, 2, 3, 4], [1, 2, 7, 4])


def test_a_bad_index_is_raised_where_its_result_is_read():
    table, bad = torch.arange(4.0).to("wgvk"), torch.tensor([99]).to("wgvk")
    with ThreadPoolExecutor(1) as other:
        y = table[bad]
        assert other.submit(lambda: (table * 2).tolist()).result() == [0, 2, 4, 6]
        with pytest.raises(IndexError):
            y.cpu()
        y = table[bad] + 1
        with pytest.raises(IndexError):
            other.submit(y.cpu).result()


def test_changing_floats_trace_nothing_more(monkeypatch):
    def train(device, steps):
        weight = nn.Parameter(randn(5, 7).to(device))
        optimiser = torch.optim.AdamW([weight], lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)
        for step in range(steps):
            weight.grad = randn(5, 7, seed=step).to(device)
            optimiser.step()
            schedule.step()
        return weight.detach().cpu()

    train("wgvk", 6)
    monkeypatch.delattr("wgvk.torch.runtime.Runtime._trace")
    assert_matches(train("wgvk", 30), train("cpu", 30))


def test_a_bug_in_an_operator_is_not_hidden_by_the_cpu(monkeypatch):
    torch.wgvk.set_strict(False)
    monkeypatch.setattr("wgvk.ops.scan.KernelResult", None)
    with pytest.raises(wgvk.Error, match=r"cumsum.*NoneType"):
        torch.ones(3, 17, device="wgvk").cumsum(1)


@pytest.mark.parametrize(("version", "age"), [("2.99.0", "new"), ("2.4.1+cpu", "old")])
def test_an_untested_torch_is_named(version, age, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.warns(UserWarning, match=f"may be too {age}"), relying_on_torch("the device"):
        pass
    with pytest.raises(wgvk.Error, match=f"is too {age}"), relying_on_torch("the device"):
        _ = torch.a_name_that_has_gone


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["nonzero", "rows", "elements", "unique", "repeats", "counts", "nms"]
)
def test_sizes_that_depend_on_data_stay_on_the_gpu(name, monkeypatch):
    for x in test_data_dependent.INPUTS[:2]:
        want = test_data_dependent.FUNCTIONS[name](x)
        with monkeypatch.context() as patch:
            patch.setattr(test_data_dependent, "WEIGHT", test_data_dependent.WEIGHT.to("wgvk"))
            got = test_data_dependent.FUNCTIONS[name](x.to("wgvk"))
        assert_matches(torch.utils._pytree.tree_map(torch.Tensor.cpu, got), want)


@pytest.mark.slow
def test_a_context_that_was_replaced_is_freed():
    done = python("""
        import gc, weakref, torch, wgvk, wgvk.torch

        torch.wgvk.set_context(first := wgvk.Context())
        tensors, first = [torch.ones(3, device="wgvk")], weakref.ref(first)
        torch._foreach_add_(tensors, 1.0)
        assert tensors.pop().cpu().tolist() == [2, 2, 2]
        torch.wgvk.set_context(wgvk.Context())
        gc.collect()
        assert first() is None
    """)
    assert done.returncode == 0, done.stderr
