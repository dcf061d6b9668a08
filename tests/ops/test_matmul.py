import pytest
import torch

import wgvk
from tests.support import check_op, check_op_everywhere, get_test_context, randn, smallest_context
from wgvk.ops.kernels import gemm, gemv
from wgvk.ops.kernels.tiling import CPU_TILINGS, gpu_tilings

TILINGS = gpu_tilings(4, get_test_context("discrete").traits) + CPU_TILINGS


@pytest.mark.parametrize("tiling", TILINGS, ids=lambda t: "-".join(map(str, t[:6])))
def test_every_tiling(tiling, monkeypatch):
    monkeypatch.setattr(gemm, "rank_tilings", lambda *_: [tiling])
    m, n, k = tiling.block_rows + 3, 4 * tiling.block_vectors + 5, 2 * tiling.k_per_trip + 7
    check_op("aten.bmm", randn(2, m, k), randn(2, k, n), context=get_test_context("discrete"))


@pytest.mark.parametrize(
    "split", [(32, 1, 1), (8, 4, 8), (4, 8, 2), (2, 128, 1), (8, 32, 4)], ids=str
)
def test_each_kind_of_gemv_schedule(split, monkeypatch):
    monkeypatch.setattr(gemv, "choose_split", lambda *_: split)
    n, k = 4 * split[0] + 5, 8 * split[1] * split[2] + 7
    check_op("aten.bmm", randn(2, 1, k), randn(2, k, n), context=get_test_context("discrete"))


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
