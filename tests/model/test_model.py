import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import wgvk
from tests.support import BUFFER, TEXTURE_3D, assert_matches, randn

WEIGHT = randn(7, 5)


def build(context, **limits):
    program = wgvk.Program()
    rows = program.symbol("rows", 3, **limits)
    x, shift = program.input("x", [rows, 5]), program.input("shift", [rows, 1])
    y = program.call("aten.add.Tensor", program.call("aten.linear", x, WEIGHT), shift)
    program.output({"y": y, "rest": [program.call("aten.sum", y), rows * 2, None]})
    return wgvk.compile(program, context=context)


@pytest.fixture
def model(context):
    return build(context, min=1, max=900)


def check(model, rows, seed=0):
    x, shift = randn(rows, 5, seed=seed), randn(rows, 1)
    result, want = model(x.numpy(), shift=shift.numpy()), x @ WEIGHT.T + shift
    assert_matches(result["y"], want)
    assert_matches(result["rest"][0], want.sum(), floor=want.abs().sum().item())
    assert result["rest"][1:] == [2 * rows, None]


def test_new_sizes_compile_nothing_and_memory_grows(either_class):
    model = build(either_class)
    compiled = either_class.compiled_shaders
    for rows in (3, 1, 5000, 0, 16, 3, 5001):
        check(model, rows)
    assert either_class.compiled_shaders == compiled


def test_a_call_is_one_submit(model, context):
    check(model, 3)
    before = context.queue.submits
    for seed in range(5):
        check(model, 3, seed)
    assert context.queue.submits == before + 5


def test_results_are_of_the_callers_kind(model, context):
    x, shift = randn(4, 5), randn(4, 1)
    want = x @ WEIGHT.T + shift
    assert isinstance(model(x.numpy(), shift.numpy())["y"], np.ndarray)
    assert isinstance(model(x, shift)["y"], torch.Tensor)
    results = [
        model(wgvk.to_vulkan(x, s, context=context), shift)["y"] for s in (BUFFER, TEXTURE_3D)
    ]
    check(model, 4, seed=1)
    for result in results:
        assert_matches(wgvk.from_vulkan(result), want)
    unusual = np.asfortranarray(x.numpy().astype(">f4"))
    assert_matches(model(unusual, shift.numpy())["y"], want)


def test_a_result_is_never_overwritten(model):
    first = model(np.ones((3, 5), "f"), np.ones((3, 1), "f"))["y"]
    kept = first.copy()
    check(model, 3)
    model.close()
    np.testing.assert_array_equal(first, kept)


X, SHIFT = np.zeros((3, 5), "f"), np.zeros((3, 1), "f")


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((X,), {}, TypeError, r"takes \(x: float32\[rows, 5\], shift: .*'shift' is missing"),
        ((X, SHIFT, X), {}, TypeError, "got 3 arguments"),
        ((X, SHIFT), {"x": X}, TypeError, "a second 'x'"),
        ((X,), {"shfit": SHIFT}, TypeError, "an unexpected 'shfit'"),
        ((X.astype("d"), SHIFT), {}, TypeError, "x must be float32, not float64"),
        ((X.tolist(), SHIFT), {}, TypeError, "not list"),
        ((X.T, SHIFT), {}, ValueError, r"x must have sizes \[rows, 5\], not \[5, 3\]"),
        ((X[0], SHIFT), {}, ValueError, r"not \[5\]"),
        ((X, SHIFT[:2]), {}, ValueError, r"shift must have .* where rows = 3"),
        ((X[:0], SHIFT[:0]), {}, ValueError, "dim 0 of x must be between 1 and 900, not 0"),
    ],
)
def test_a_wrong_call_is_refused_and_the_next_works(model, args, kwargs, error, message):
    with pytest.raises(error, match=message) as caught:
        model(*args, **kwargs)
    assert isinstance(caught.value, wgvk.Error)
    check(model, 3)


def test_sizes_that_an_operator_cannot_take_are_refused(context):
    program = wgvk.Program()
    x = program.input("x", [1, 1, program.symbol("n", 8)])
    program.output(program.call("aten.conv1d", x, np.ones((1, 1, 3), "f")))
    with pytest.raises(ValueError, match=r"conv1d.*window of 3 does not fit.*n = 2"):
        wgvk.compile(program, context=context)(np.zeros((1, 1, 2), "f"))


def test_many_threads(model):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda k: check(model, 1 + k % 7, seed=k), range(60)))


def test_closing_and_dropping_free_the_memory(context):
    gc.disable()
    try:
        for closes in (True, False):
            model = build(context)
            check(model, 3)
            graph = model.graph
            memory = [
                weakref.ref(a.resource) for a in (*graph.allocations, *graph.constants.values())
            ]
            if closes:
                model.close()
                with pytest.raises(wgvk.Error, match="closed"):
                    check(model, 3)
            else:
                del model, graph
            assert not any(ref() for ref in memory)
    finally:
        gc.enable()


def test_a_closed_model_keeps_no_weights_on_the_host(context):
    model = build(context)
    arrays = list(map(weakref.ref, model.program.constants.values()))
    model.close()
    gc.collect()
    assert arrays and not any(array() is not None for array in arrays)


def test_a_program_without_inputs_and_with_its_own_copy_of_the_weights():
    program, data = wgvk.Program(), np.float32([1, -2])
    program.output(program.call("aten.relu", data))
    data[0] = 9
    assert wgvk.compile(program)().tolist() == [1, 0]
    assert "aten.relu.default(%0,)" in str(program)


def test_wrong_programs():
    program = wgvk.Program()
    x = program.input("x", [2, 3])
    for call, message in [
        (
            lambda: program.call("aten.mm", x, x),
            r"aten.mm.default: cannot multiply float32\[2, 3\] by",
        ),
        (lambda: program.call("aten.relu", wgvk.Program().input("x", [1])), "another Program"),
        (lambda: program.call("aten.relu", x, alpha=1), "unexpected keyword"),
        (lambda: program.input("x", [1]), "already"),
        (lambda: wgvk.compile(program), "no outputs"),
        (lambda: wgvk.compile("model.onnx"), "not str"),
    ]:
        with pytest.raises(wgvk.Error, match=message):
            call()
