"""`out=`, `map`, profiles, tuning, and submits of bounded length."""

import gc
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import wgpu

import wgvk
from tests.support import Function, assert_matches, check_op, get_test_context, launches, randn
from wgvk import progress
from wgvk.gpu import probe
from wgvk.gpu.adapter import AdapterClass, Traits
from wgvk.gpu.tunings import tunings_path

TABLE = randn(9, 5).numpy()


def lookup(context, counts=False):
    program = wgvk.Program()
    ids = program.input("ids", [program.symbol("n", 3)], "int32")
    rows = program.call("aten.embedding", TABLE, ids)
    if counts:
        calls = program.state(np.float32(0).reshape(()))
        program.update(calls, program.call("aten.add.Tensor", calls, 1))
        rows = program.call("aten.add.Tensor", rows, calls)
    program.output({"rows": rows, "odd": program.call("aten.gt.Scalar", ids, 4), "n": ids.sizes[0]})
    return wgvk.compile(program, context=context)


def ids(count):
    return np.arange(count, dtype=np.int32) * 7 % 9


def test_out_is_filled_and_returned(either_class):
    model, backing = lookup(either_class), np.zeros((5, 8), ">f4")
    on_gpu = wgvk.vTensor([4, 5], context=either_class)
    for rows in (backing.T[::2], torch.zeros(4, 5), on_gpu):
        odd = np.zeros(4, bool)
        got = model(ids(4), out={"rows": rows, "odd": odd})
        assert got["rows"] is rows and got["odd"] is odd and got["n"] == 4
        assert (
            (wgvk.from_vulkan(rows) if rows is on_gpu else np.asarray(rows)) == TABLE[ids(4)]
        ).all()
    assert not backing[:, 1::2].any()
    for out, complaint in [
        (np.zeros((4, 5), "f"), "must hold 2 tensor"),
        (
            (np.zeros((3, 5), "f"), odd),
            r"tensor 0 of out must be float32\[4, 5\], not float32\[3, 5\]",
        ),
        ((np.broadcast_to(np.float32(0), (4, 5)), odd), "read-only"),
    ]:
        with pytest.raises(wgvk.Error, match=complaint):
            model(ids(4), out=out)


def test_out_is_matched_by_key_and_checked_before_the_state_changes(context):
    model, rows, odd = lookup(context, counts=True), np.zeros((4, 5), "f"), np.zeros(4, bool)
    foreign = wgvk.vTensor([4, 5], context=get_test_context("integrated"))
    with pytest.raises(TypeError, match="out has the keys"):
        model(ids(4), out={"rows": rows, "even": odd})
    with pytest.raises(ValueError, match="different contexts"):
        model(ids(4), out=(foreign, odd))
    with pytest.raises(ValueError, match="different contexts"):
        model(wgvk.to_vulkan(ids(4), context=foreign.context))
    model(ids(4), out={"odd": odd, "rows": rows})
    assert (rows == TABLE[ids(4)]).all() and (odd == (ids(4) > 4)).all()


def test_threads_share_a_model_through_calls_and_maps(either_class):
    model = lookup(either_class)

    def work(count):
        results = [*model.map([ids(count)] * 3), model(ids(count))]
        return all((result["rows"] == TABLE[ids(count)]).all() for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 40)))
    counter = lookup(either_class, counts=True)
    with ThreadPoolExecutor(4) as pool:
        calls = pool.map(lambda _: counter(ids(1))["rows"][0, 0] - TABLE[0, 0], range(40))
    assert sorted(map(round, calls)) == list(range(40))


def test_out_may_be_an_input(either_class):
    program, x = wgvk.Program(), randn(7).numpy()
    program.output(program.call("aten.flip", program.input("x", [7]), [0]))
    assert (wgvk.compile(program, context=either_class)(x, out=x) == randn(7).numpy()[::-1]).all()


def test_out_may_not_be_an_input_that_changes_or_be_nested_otherwise(context):
    module = Function(lambda x: {"pair": (x.add_(1) * 2, x * 3), "one": x * 4})
    model, (x, a, b, c) = wgvk.compile(module, (randn(3),), context=context), torch.ones(3, 4).T
    with pytest.raises(ValueError, match="shares its memory with out"):
        model(x, out=(a, b, x))
    with pytest.raises(TypeError, match=r"out\['pair'\] must hold 2 tensor"):
        model(x, out={"pair": a, "one": (b, c)})
    with pytest.raises(ValueError, match="tensor 2 of out shares its memory"):
        model(x, out=(a, b, a))
    model(x, out={"one": c, "pair": (a, b)})
    assert [t[0] for t in (x, a, b, c)] == [2, 4, 6, 8]


def test_map_reads_an_endless_iterator_one_ahead(either_class):
    model, taken, reused = lookup(either_class), [], np.zeros(4000, np.int32)

    def batches():
        for count in itertools.cycle([3, 1, 4000, 2, 0]):
            taken.append(count)
            reused[:count] = ids(count)
            yield [reused[:count], (reused[:count],), {"ids": reused[:count]}][len(taken) % 3]

    results = []
    for result in itertools.islice(model.map(batches()), 12):
        results.append(result)
        assert len(taken) == len(results) + 1
        assert (model(ids(5))["rows"] == TABLE[ids(5)]).all()  # a call in between disturbs nothing
    for count, result in zip(taken, results, strict=False):
        assert np.array_equal(result["rows"], TABLE[ids(count)]) and result["n"] == count
    assert list(model.map([])) == []


@pytest.mark.parametrize("bad", [np.int32([1, 9]), np.float32([1])], ids=["index", "dtype"])
def test_map_raises_at_the_bad_batch(bad, context):
    model = lookup(context)
    results = model.map([ids(2), torch.from_numpy(ids(3)), bad, ids(4)])
    assert len(next(results)["rows"]) == 2 and torch.is_tensor(next(results)["rows"])
    assert (model(ids(5))["rows"] == TABLE[ids(5)]).all()
    with pytest.raises((IndexError, TypeError)):
        next(results)
    assert (model(ids(5))["rows"] == TABLE[ids(5)]).all()


def test_map_keeps_state_in_order(context):
    results = lookup(context, counts=True).map([ids(1)] * 3)
    assert_matches([r["rows"] for r in results], [torch.tensor(TABLE[:1] + n) for n in range(3)])


def test_an_abandoned_map_leaves_the_state_at_its_last_result(context):
    model = lookup(context, counts=True)
    list(itertools.islice(model.map(itertools.repeat(ids(1))), 3))
    assert_matches(model(ids(1))["rows"], torch.tensor(TABLE[:1] + 3))


def test_each_thread_gets_its_own_errors_and_results(context):
    model = lookup(context)

    def call(count):
        if count % 3:
            return np.array_equal(model(ids(count))["rows"], TABLE[ids(count)])
        with pytest.raises(IndexError):
            model(ids(count) + 9)
        return True

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, [*range(1, 40)] * 4))


def product(context, m=70):
    program = wgvk.Program()
    y = program.call(
        "aten.linear", program.input("x", [m, 90]), randn(150, 90), source="net.py:3: \x1b"
    )
    program.output(program.call("aten.relu", y))
    return wgvk.compile(program, context=context)


def needs_timestamps(context):
    if "timestamp-query" not in context.traits.features:
        pytest.skip("the adapter has no timestamps")


def test_a_profile_counts_work_and_keeps_state(context):
    needs_timestamps(context)
    profile = product(get_test_context("discrete")).profile()
    (kernel,) = (k for k in profile.kernels if k.flops)
    assert (kernel.operators, kernel.flops) == ("linear+relu", 2 * 70 * 90 * 150)
    assert kernel.bytes == 4 * (70 * 90 + 90 * 150 + 70 * 150) and kernel.microseconds > 0
    assert "net.py:3" in repr(profile) and "\x1b" not in repr(profile)
    assert len(json.loads(json.dumps(profile.trace()))["traceEvents"]) == len(profile.kernels)
    model = lookup(context, counts=True)
    model(ids(1))
    model.profile(ids(6))
    assert_matches(model(ids(1))["rows"], torch.tensor(TABLE[:1] + 1))


def test_long_work_is_cut_into_submits(monkeypatch):
    monkeypatch.setattr("wgvk.gpu.adapter._SECONDS_AT_THE_PEAK", 1e-7)
    monkeypatch.setattr("wgvk.gpu.context.recall_flops", lambda _: 6e12)
    context = wgvk.Context(adapter_class="integrated", check_bounds=True)
    model, x = product(context, 301), randn(301, 90)
    before = context.queue.submits
    assert_matches(model(x), (x @ randn(150, 90).T).relu())
    assert context.queue.submits - before >= launches(model).count("matmul") >= 10


@pytest.mark.parametrize("op", ["aten.amax", "aten.cumsum", "aten._softmax", "aten.sort"])
def test_any_long_kernel_is_cut(op, monkeypatch):
    monkeypatch.setattr("wgvk.gpu.adapter._SECONDS_AT_THE_PEAK", 1e-7)
    monkeypatch.setattr("wgvk.gpu.context.recall_flops", lambda _: 6e12)
    context = wgvk.Context(adapter_class="integrated", check_bounds=True)
    more = {"aten.amax": [[1]], "aten._softmax": [1, False]}.get(op, [1])
    check_op(op, randn(301, 331).argsort() / 50, *more, context=context)
    assert context.queue.submits >= 8


def test_the_size_of_a_gpu_is_measured_once(context, monkeypatch):
    flops = probe.recall_flops(context.device)
    monkeypatch.delattr(probe, "measure_flops")
    assert probe.recall_flops(context.device) == flops > 0
    sizes = [Traits.of(context.device, AdapterClass.DISCRETE, False, {}, x) for x in (5e10, 6e13)]
    assert [(x.cores, x.work_per_submit) for x in sizes] == [(2, 1 << 31), (128, 1 << 39)]


@pytest.mark.parametrize("adapter_class", ["cpu", "discrete"])
def test_tuned_schedules_are_kept_and_used(adapter_class, tmp_path, monkeypatch, context):
    needs_timestamps(context)
    monkeypatch.setenv("WGVK_CACHE", str(tmp_path))
    context, x = wgvk.Context(adapter_class=adapter_class), randn(70, 90)
    model = product(context)
    assert wgvk.tune(model, candidates=3).problems == 1
    ((problem, schedules),) = model.graph.execute_nodes[0].schedule.choices.items()
    path = tunings_path(context.adapter)
    assert tuple(json.loads(path.read_text())[problem]) in schedules[:3]
    for text, used in [
        (json.dumps({problem: schedules[2]}), 2),
        (json.dumps({problem: [0, 1]}), 0),
        ("{", 0),
    ]:
        path.write_text(text)
        model = product(wgvk.Context(adapter_class=adapter_class))
        assert_matches(model(x), (x @ randn(150, 90).T).relu())
        source = model.graph.execute_nodes[0].schedule.dispatches[-1].shader.source
        assert f"sum_{schedules[used].rows - 1}_{schedules[used].vectors - 1} " in source
        assert f"local % {schedules[used].across}u" in source


def test_only_a_terminal_sees_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    assert list(progress.tracked([1, 2], "Working")) == [1, 2] and not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert list(progress.tracked([1, 2], "Working")) == [1, 2]
    assert "Working" in capsys.readouterr().err


def test_runs_that_were_encoded_ahead_go_with_their_model(either_class):
    def native_objects():
        gc.collect()
        either_class.synchronize()
        counts = wgpu.diagnostics.wgpu_native_counts.get_dict()
        return [counts[kind]["count"] for kind in ("CommandBuffer", "BindGroup", "Buffer")]

    def use():
        with lookup(either_class) as model:
            for count in range(1, 50):  # more than stay encoded
                for _ in range(3):
                    model(ids(count))

    use()
    before = native_objects()
    use()
    assert all(now <= then for now, then in zip(native_objects(), before, strict=True))
