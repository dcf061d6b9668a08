"""Packed weights, against NumPy's arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wgvk
from tests.support import assert_matches, check_op, randn, run_program, smallest_context


def nibbles(levels, low_first=True):
    even, odd = (F.pad(levels + 8, (0, -levels.shape[1] % 8))[:, k::2] for k in (0, 1))
    return (even + 16 * odd if low_first else 16 * even + odd).to(torch.uint8)


def levels(n, k, bits):
    found = (randn(n, k) * 2**bits / 3).round().clamp(-(2**bits) // 2, 2**bits // 2 - 1)
    found[0, :2] = torch.tensor([-(2**bits) // 2, 2**bits // 2 - 1])
    return found.long()


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("n", "k", "group"), [(7, 20, 4), (130, 256, 32), (3, 9, 9), (5, 30, 10)])
def test_4_bit_groups(either_class, rows, n, k, group):
    codes, scales, x, bias = levels(n, k, 4), randn(k // group, n), randn(2, rows, k), randn(n)
    want = F.linear(x, codes * scales.T.repeat_interleave(group, 1), bias)
    args = x, nibbles(codes), F.pad(scales, (0, -n % 4)), group, F.pad(bias, (0, -n % 4))
    for constants in ((1, 2, 4), ()):
        got = run_program("et_vk.linear_q4gsw", *args, context=either_class, constants=constants)
        assert_matches(got, want)


def test_4_bit_rows_and_embeddings(context):
    codes, scales, x, ids = levels(9, 16, 4), randn(9), randn(3, 16), torch.tensor([[8, 0, 3]])
    weight = codes * scales[:, None]
    got = run_program("et_vk.linear_qcs4w", x, nibbles(codes, False), scales, constants=(1, 2))
    assert_matches(got, x @ weight.T)
    for low_first in (True, False):
        args = nibbles(codes, low_first), scales[:, None].repeat(1, 2), 8, ids, low_first
        assert_matches(run_program("et_vk.embedding_q4gsw", *args, constants=(0, 1)), weight[ids])


@pytest.mark.parametrize("rows", [1, 6])
def test_8_bits_on_the_smallest_gpu(rows):
    args = randn(rows, 64), levels(12, 64, 8).to(torch.int8), randn(12)
    check_op("aten._weight_int8pack_mm", *args, context=smallest_context(), constants=(1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("scheme", "most_bytes"), [("rows", 1.1), ("groups", 1.2), ("int4", 0.7)])
def test_weight_only_torchao_models_stay_packed(scheme, most_bytes, dtype, tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "rows": ao.Int8WeightOnlyConfig(),
        "groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    }[scheme]
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(256, 192), nn.ReLU(), nn.Linear(192, 100, False)).to(dtype)
    ao.quantize_(module, config)
    x, elements = randn(2, 3, 256, dtype=dtype), 256 * 192 + 192 * 100
    model = wgvk.compile(module, (x,))
    assert_matches(model(x), module(x))
    resident = sum(memory.nbytes for memory in model.graph.constants.values())
    model.save(tmp_path / "model.wgvk")
    assert max(resident, (tmp_path / "model.wgvk").stat().st_size - 4000) < most_bytes * elements
