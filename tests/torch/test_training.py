"""Training on the device, eager and compiled, against the CPU."""

import copy
import gc
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from tests.support import assert_matches, python, randn, relative_error

both_ways = pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])


def on_device(module, compiles):
    torch.compiler.reset()
    module = copy.deepcopy(module).to("wgvk")
    return torch.compile(module, backend="wgvk") if compiles else module


def cnn():
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Conv2d(6, 8, 3, 2), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*stem, *head), randn(6, 3, 12, 12)


def transformer(dropout=0.0):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout, "gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(11, 16), layer, nn.Flatten(), nn.Linear(7 * 16, 5))
    return model, torch.arange(42).reshape(6, 7) * 5 % 11


def losses(model, x, steps, kind=torch.optim.SGD, **options):
    device, optimizer = next(model.parameters()).device, kind(model.parameters(), **options)
    x, labels, found = x.to(device), torch.arange(len(x), device=device) % 5, []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found).cpu()


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize(
    ("make", "options"),
    [(cnn, {"lr": 0.02, "momentum": 0.9}), (transformer, {"kind": torch.optim.AdamW, "lr": 1e-3})],
)
def test_the_loss_follows_the_cpus(make, options, compiles, recwarn):
    model, x = make()
    got, want = (
        losses(on_device(model, compiles), x, 50, **options),
        losses(model, x, 50, **options),
    )
    assert want[-1] < want[0] / 2
    torch.testing.assert_close(got, want, rtol=1e-3, atol=0)
    assert not [x for x in recwarn if "wgvk leaves" in str(x.message)]


@pytest.mark.slow
@both_ways
def test_a_seed_gives_the_same_bits_and_memory_stays_flat(compiles):
    model, x = transformer(0.3)
    model = on_device(model, compiles)
    first, runs, reserved = copy.deepcopy(model.state_dict()), [], []
    for seed in (1, 1, 2, 3):
        model.load_state_dict(first)
        torch.manual_seed(seed)
        runs.append(losses(model, x, 8, torch.optim.Adam))
        gc.collect()
        reserved.append(torch.wgvk.memory_reserved())
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert reserved[-1] <= reserved[1]


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(compiles, use_reentrant):
    def function(x):
        return checkpoint(lambda x: F.dropout(x * 2, 0.5).sin(), x, use_reentrant=use_reentrant)

    x = (randn(501).abs() % 0.3 + 0.1).to("wgvk").requires_grad_()
    y = (torch.compile(function, backend="wgvk") if compiles else function)(x)
    y.sum().backward()
    assert 200 < (y != 0).sum() < 300
    assert_matches(x.grad.cpu(), (4 * (4 * x).cos() * (y != 0)).cpu())


@pytest.mark.slow
def test_attention_draws_the_same_mask_with_and_without_gradients():
    x, results = randn(1, 2, 9, 4).to("wgvk").requires_grad_(), []
    for is_on in (False, True):
        torch.manual_seed(0)
        with torch.set_grad_enabled(is_on):
            results.append(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).cpu())
    assert torch.equal(*results)


@pytest.mark.slow
def test_a_masked_loss_has_its_gradient_on_the_gpu():
    x = randn(7, 3).to("wgvk").requires_grad_()
    x[x[:, 0] > 0].square().sum().backward()
    assert_matches(x.grad.cpu(), (2 * x * (x[:, :1] > 0)).cpu())


@pytest.mark.slow
def test_dynamo_does_not_trace_the_devices_own_code():
    def function(x):
        return torch.compiler.disable(torch.sin, recursive=False)(x[x > 0].cumsum(0)) + 1

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    x = randn(11)
    assert_matches(torch.compile(function, backend="wgvk")(x.to("wgvk")).cpu(), function(x))
    assert torch._dynamo.utils.counters["frames"]["total"] < 8


@pytest.mark.slow
def test_programs_for_the_cpu_still_work(tmp_path):
    done = python(
        """
        import pickle, sys, torch, safetensors, wgvk.torch, torch.distributed.checkpoint as saving
        from safetensors.torch import save_file

        folder, weights, generator = sys.argv[1], {"w": torch.ones(3)}, torch.Generator()
        assert type(generator) is type(pickle.loads(pickle.dumps(generator))) is torch.Generator
        assert issubclass(type(torch.default_generator), torch.Generator)
        save_file(weights, f"{folder}/w")
        assert isinstance(safetensors.safe_open(f"{folder}/w", "pt"), safetensors.safe_open | None)
        torch.distributed.init_process_group(None, f"file://{folder}/store", rank=0, world_size=1)
        torch.distributed.all_reduce(weights["w"])
        saving.save(weights, checkpoint_id=f"{folder}/checkpoint")
        saving.load(loaded := {"w": torch.zeros(3)}, checkpoint_id=f"{folder}/checkpoint")
        assert loaded["w"].tolist() == [1, 1, 1]
        """,
        tmp_path,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert done.returncode == 0, done.stderr


def test_the_generator_is_its_own_and_can_be_saved():
    def draws():
        at = {"device": "wgvk"}
        made = torch.randn(9, **at), torch.randint(99, (9,), **at), torch.randperm(19, **at)
        return [x.tolist() for x in (*made, F.dropout(torch.ones(30, **at)))]

    torch.manual_seed(7)
    on_cpu = torch.get_rng_state()
    with torch.random.fork_rng(device_type="wgvk"):
        first = draws()
    assert draws() == first and all(a != b for a, b in zip(draws(), first, strict=True))
    torch.manual_seed(7)
    assert draws() == first and torch.equal(torch.get_rng_state(), on_cpu)


@pytest.mark.parametrize("where", ["cpu", "wgvk"])
def test_a_generator_of_ones_own_gives_the_cpus_numbers(where):
    def draws(device, generator):
        given = {"generator": generator.manual_seed(3), "device": device}
        made = torch.randn(20, **given), torch.randint(9, (5,), **given), torch.randperm(7, **given)
        chosen = torch.multinomial(made[0].abs(), 3, generator=generator)
        return [x.tolist() for x in (*made, chosen)]

    assert isinstance(generator := torch.Generator(where), torch.Generator)
    assert draws("wgvk", generator) == draws("cpu", torch.Generator())


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_multiplies_in_16_bits_and_saves_memory(dtype, compiles):
    torch.manual_seed(0)
    model, x = nn.Sequential(*[nn.Linear(32, 32), nn.GELU()] * 3, nn.Linear(32, 5)), randn(600, 32)
    own, moved, labels, held = on_device(model, compiles), x.to("wgvk"), torch.arange(600) % 5, []
    for is_on in (False, True):
        own.zero_grad()
        before = torch.wgvk.memory_allocated()
        with torch.autocast("wgvk", dtype, enabled=is_on):
            loss = F.cross_entropy(y := own(moved), labels.to("wgvk"))
        held.append(torch.wgvk.memory_allocated() - before)
        (loss * 256).backward()
        dtypes = y.dtype, loss.dtype
        del y, loss
    assert dtypes == (dtype, torch.float32) and held[1] < 0.75 * held[0]
    F.cross_entropy(model(x), labels).mul(256).backward()
    for got, want in zip(own.parameters(), model.parameters(), strict=True):
        assert relative_error(got.grad.cpu(), want.grad) < 8 * torch.finfo(dtype).eps


def test_memory_and_time_are_reported():
    start, end = (torch.Event("wgvk", enable_timing=True) for _ in range(2))
    gc.collect()
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    start.record()
    before = torch.accelerator.memory_allocated()
    torch.empty(1 << 18, device="wgvk")
    end.record()
    assert torch.accelerator.max_memory_allocated() == before + (1 << 20)
    assert torch.accelerator.memory_stats()["allocated_bytes.all.current"] == before
    free, total = torch.accelerator.get_memory_info()
    assert 0 < free <= total and total > 1 << 28 and start.elapsed_time(end) > 0


@pytest.mark.slow
def test_compile_needs_no_backend():
    x = randn(4, 4)
    assert_matches(torch.compile(lambda x: (x @ x).relu())(x.to("wgvk")).cpu(), (x @ x).relu())


@pytest.mark.slow
def test_two_processes_train_as_one_does_on_both_batches(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
        import copy, sys, torch, torch.distributed as dist, wgvk.torch
        from torch import nn

        def train(rank, folder):
            torch.wgvk.set_strict(True)
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
            torch.manual_seed(0)
            x, whole = torch.randn(8, 4), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
            own = copy.deepcopy(whole).to("wgvk")
            own[0].bias.data += rank  # the first process's weights must replace these
            shared = nn.parallel.DistributedDataParallel(own)
            for model, batch in (whole, x), (shared, x.chunk(2)[rank].to("wgvk")):
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
                for _ in range(4):
                    optimizer.zero_grad()
                    model(batch).square().mean().backward()
                    optimizer.step()
            torch.testing.assert_close(own.state_dict(), whole.state_dict(), check_device=False)
            ranks = [torch.empty(1, device="wgvk") for _ in range(2)]
            dist.all_gather(ranks, torch.full([1], float(rank), device="wgvk"))
            got, other = ranks[0].clone(), 1 - rank
            for work in [dist.irecv(got, other), dist.isend(ranks[rank], other)]:
                work.wait()
            assert got.item() == 1 - rank
            dist.barrier()
            assert torch.cat(ranks).tolist() == [0, 1]
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, (sys.argv[1],), 2)
        """)
    )
    code = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    done = python(code, script, tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_attention_keeps_no_scores(p, compiles):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True, enable_gqa=True)

    torch.compiler.reset()
    given = [
        randn(1, heads, 301, 8, seed=at).requires_grad_() for at, heads in enumerate((4, 2, 2))
    ]
    q, k, v = moved = [x.detach().to("wgvk").requires_grad_() for x in given]
    before = torch.wgvk.memory_allocated()
    y = (torch.compile(attend, backend="wgvk") if compiles else attend)(q, k, v)
    assert torch.wgvk.memory_allocated() - before < 301 * 301
    y.square().sum().backward()
    if p:  # the result is linear in v, whichever weights were dropped
        assert_matches((v.grad * v).sum().cpu(), 2 * y.square().sum().cpu())
        assert (
            0.1
            < relative_error(
                y.cpu(), F.scaled_dot_product_attention(*given, is_causal=True, enable_gqa=True)
            )
            < 1
        )
    else:
        attend(*given).square().sum().backward()
        assert_matches([x.grad.cpu() for x in moved], [x.grad for x in given])


@pytest.mark.slow
def test_attention_has_a_second_derivative():
    def penalty(x):
        y = F.scaled_dot_product_attention(x, x, x)
        return torch.autograd.grad(
            torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum(), x
        )[0]

    x = randn(1, 2, 5, 4).requires_grad_()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = penalty(x)
    assert_matches(penalty(x.detach().to("wgvk").requires_grad_()).cpu(), want)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 7, 2, bidirectional=True, batch_first=True),
        lambda: nn.GRU(5, 6, bidirectional=True),
        lambda: nn.RNN(5, 9, 2, bias=False),
        lambda: nn.RNN(5, 3, nonlinearity="relu"),
    ],
    ids=["lstm", "gru", "tanh", "relu"],
)
def test_a_recurrent_layer_has_the_gradients_of_the_cpu(make):
    torch.manual_seed(0)
    module, x, found = make(), randn(4, 3, 5), []
    with torch.no_grad():
        first = pytree.tree_map(torch.randn_like, module(x)[1])
    for device in ("cpu", "wgvk"):
        own = copy.deepcopy(module).to(device)
        given = pytree.tree_map(lambda y: y.to(device).detach().requires_grad_(), (x, first))  # noqa: B023
        results, leaves = pytree.tree_leaves(own(*given)), pytree.tree_leaves(given)
        loss = sum((y * randn(*y.shape).to(device)).sum() for y in results)
        grads = torch.autograd.grad(loss, [*leaves, *own.parameters()], retain_graph=True)
        (slope,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), own.weight_hh_l0)
        found.append([y.detach().cpu() for y in (*results, *grads, *second)])
    assert_matches(found[1], found[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_vectorized_jacobian_of_a_recurrent_layer():
    module, x = nn.GRU(2, 3), randn(2, 1, 2)
    want = torch.autograd.functional.jacobian(module, x)
    got = torch.autograd.functional.jacobian(module.to("wgvk"), x.to("wgvk"), vectorize=True)
    assert_matches([y.cpu() for y in got], want)


@pytest.mark.slow
def test_gradients_through_a_conjugate_and_through_grouped_products():
    def gradients(device):
        a, x, w = leaves = [randn(*s).to(device).requires_grad_() for s in ([3], (7, 8), (3, 8, 4))]
        ends = torch.tensor([4, 4, 7], dtype=torch.int32, device=device)
        z = torch.complex(a, a * a).conj_physical_().conj()
        loss = z.abs().sum() + torch._grouped_mm(x, w, ends).square().sum()
        return [y.cpu() for y in torch.autograd.grad(loss, leaves)]

    assert_matches(gradients("wgvk"), gradients("cpu"))


def test_data_parallel_calls_its_module():
    module, x = nn.Linear(2, 3), randn(4, 2)
    assert torch.equal(nn.DataParallel(module)(x), module(x))
    torch.accelerator.reset_accumulated_memory_stats()
