import pytest
import torch

import wgvk
from tests.support import (
    assert_matches,
    check_op,
    check_op_everywhere,
    get_test_context,
    launches,
    randn,
    relative_error,
    run_program,
    smallest_context,
)
from wgvk.ops.kernels import gemm, gemv
from wgvk.ops.kernels.tiling import CPU_TILINGS, Tiling, gpu_tilings


def tilings(kind):
    return gpu_tilings(kind, 4, get_test_context("discrete").traits).schedules


def name_of(tiling):
    return "-".join(map(str, tiling[:6]))


@pytest.mark.parametrize("tiling", tilings("direct") + tilings("staged") + CPU_TILINGS, ids=name_of)
def test_every_tiling(tiling, monkeypatch):
    monkeypatch.setattr(gemm, "rank_tilings", lambda *_: [tiling])
    m, n, k = tiling.block_rows + 17, 4 * tiling.block_vectors + 5, 2 * tiling.k_per_trip + 7
    check_op("aten.bmm", randn(2, m, k), randn(2, k, n), context=get_test_context("discrete"))


@pytest.mark.parametrize("parts", [2, 3, 64])
def test_a_product_in_parts(parts, monkeypatch):
    monkeypatch.setattr(gemm, "rank_tilings", lambda *_: [Tiling(4, 1, 4, 8, 2, 2, parts=parts)])
    tensors = randn(21, 333), randn(18, 333), randn(18)
    check_op("aten.linear", *tensors, context=get_test_context("discrete"))


def product_in_halves(tiling, a, b, monkeypatch):
    def only(problem, traits):
        assert problem.halves
        return [tiling]

    if "shader-f16" not in (context := get_test_context("discrete")).traits.features:
        pytest.skip("the adapter has no fp16 arithmetic")
    monkeypatch.setattr(gemm, "rank_tilings", only)
    program = wgvk.Program()
    wide = program.call(
        "aten._to_copy", program.input("a", a.shape, a.dtype), wgvk.ScalarType.Float
    )
    program.output(program.call("aten.mm", wide, b.float()))
    return wgvk.compile(program, precision="fp16", context=context)(a)


@pytest.mark.parametrize("tiling", tilings("halves"), ids=name_of)
def test_every_tiling_of_halves(tiling, monkeypatch):
    m, n, k = tiling.block_rows + 17, 4 * tiling.block_vectors + 5, 2 * tiling.k_per_trip + 12
    # Sums of small integers are exact in fp16.
    a, b = ((2 * x).round().half() for x in (randn(m, k), randn(k, n)))
    assert torch.equal(product_in_halves(tiling, a, b, monkeypatch), a.float() @ b.float())


@pytest.mark.parametrize("slices", [1, 2])
def test_halves_give_way_where_their_range_ends(slices, monkeypatch):
    a, b = randn(70, 300).half(), (randn(300, 40) / 64).half()
    a[3], a[38], a[39], a[50, 7] = a[3] / 4096, 65000, 0, torch.inf
    b[:, 5] *= 64
    got = product_in_halves(Tiling(4, 2, 8, 4, 4, slices, halves=True), a, b, monkeypatch)
    want = (a.double() @ b.double()).float()
    for row in (3, 39, 50):
        assert_matches(got[row], want[row])
    assert_matches(got[38, 5], want[38, 5])
    assert max(relative_error(got[row, 6:], want[row, 6:]) for row in (0, 38)) < 1e-3


@pytest.mark.parametrize(
    "split",
    [
        (32, 1, 1),
        (8, 4, 8),
        (4, 8, 2),
        (2, 128, 1),
        (8, 32, 4),
        (8, 16, 2, 2),
        (4, 16, 8, 7),
        (4, 8, 8, 1, True),
        (8, 4, 4, 2, True),
        (4, 32, 2, 3),
        (8, 2, 1, 5),
    ],
    ids=str,
)
def test_each_kind_of_gemv_schedule(split, monkeypatch):
    split = gemv.Split(*split)
    monkeypatch.setattr(gemv, "choose_split", lambda *_: split)
    monkeypatch.setattr(gemv, "_SMALLEST_MATRIX", 0)
    m, n, k = 2 * split.rows - 1, 4 * split.across + 5, 8 * split.slices * split.run + 7
    check_op("aten.bmm", randn(2, m, k), randn(2, k, n), context=get_test_context("discrete"))


@pytest.mark.parametrize("rows", [(2,), (3, 3), (16,)], ids=str)
def test_a_few_rows_take_the_gemv_kernel(rows):
    layer, x = torch.nn.Linear(301, 250), randn(*rows, 301)
    for context in (get_test_context("discrete"), smallest_context()):
        model = wgvk.compile(layer, (x,), context=context)
        assert_matches(model(x), layer(x))
        assert launches(model)[-1] == "gemv"


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 67), (67, 301)),
        ((2, 1, 5, 7), (3, 7, 2)),
        ((9,), (4, 9, 3)),
        ((3, 5, 9), (9,)),
        ((3, 0), (0, 4)),
    ],
    ids=str,
)
def test_matmul_broadcasts(either_class, left, right):
    for constants in ((), (1,)):
        check_op(
            "aten.matmul", randn(*left), randn(*right), context=either_class, constants=constants
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32], ids=str)
def test_addmm_everywhere(dtype):
    check_op_everywhere("aten.addmm", *(randn(*s, dtype=dtype) for s in [(6,), (5, 7), (7, 6)]))


def test_infinity_stays_in_its_own_row_and_column(either_class):
    a, b = randn(6, 7), randn(7, 5)
    a[5, 6], b[6, 4] = torch.inf, torch.nan
    check_op("aten.mm", a, b, context=either_class)


def test_the_smallest_gpu():
    check_op(
        "aten.linear", randn(300, 130), randn(270, 130), randn(270), context=smallest_context()
    )


def test_repeated_runs_are_the_same_bits():
    x = randn(1, 150, 384)
    model = wgvk.compile(torch.nn.Linear(384, 384), (x,), context=get_test_context("discrete"))
    first = model(x)
    assert all(torch.equal(model(x), first) for _ in range(20))


def test_int8_products_are_summed_in_int32(either_class):
    x, y = randn(19, 1030, dtype=torch.int8), randn(1030, 9, dtype=torch.int8)
    x[0], y[:, 0] = -128, -127
    check_op("aten._int_mm", x, y, context=either_class, constants=[1])


@pytest.mark.parametrize(("name", "batch"), [("mm", ()), ("bmm", (2,))])
def test_halves_with_a_float32_product(name, batch):
    x, y = (randn(*batch, *sizes, dtype=torch.float16) * 300 for sizes in ((5, 9), (9, 3)))
    assert_matches(run_program(f"aten.{name}.dtype", x, y, torch.float32), x.float() @ y.float())
