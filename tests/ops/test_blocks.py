import numpy as np
import pytest

import wgvk
from tests.support import assert_matches, get_test_context, randn, run_program
from wgvk.ops.kernels import gemv
from wgvk.ops.quantized.blocks import FORMATS

gguf = pytest.importorskip("gguf")
torch = pytest.importorskip("torch")


def random_blocks(name, rows, blocks):
    """Any bytes, but those that would make a weight huge or not finite. Also their values."""
    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    raw = rng.integers(0, 256, (20 * rows * blocks, FORMATS[name].nbytes), np.uint8)
    with np.errstate(all="ignore"):
        raw = raw[np.abs(gguf.dequantize(raw, kind)).max(1) < 1e4][: rows * blocks].reshape(
            rows, -1
        )
    return raw, torch.from_numpy(gguf.dequantize(raw, kind))


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_values_of_the_gguf_package(name, either_class, monkeypatch):
    # In runs as long as a large matrix gets, a compiler sees more constants, and folds more.
    monkeypatch.setattr(gemv, "choose_split", lambda *_: gemv.Split(8, 4, 8))
    raw, want = random_blocks(name, 7, 2)
    program, x = wgvk.Program(), randn(1, want.shape[1])
    weight = program.call("wgvk.dequantize_blocks", raw, name)
    rows = program.call("aten.embedding", weight, program.input("ids", [7], "int64"))
    program.output([rows, program.call("aten.linear", program.input("x", x.shape), weight)])
    model = wgvk.compile(program, context=either_class)
    rows, product = model(torch.arange(7), x)
    # A driver may fuse the scaling with the offset, which changes the last bit.
    by_block = (y.reshape(14, -1) for y in (rows, want))
    for got, expected in zip(*by_block, strict=True):
        assert (got - expected).abs().max() <= 2e-7 * expected.abs().max() + 1e-37
    assert_matches(product, x @ want.T)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
@pytest.mark.parametrize(
    "split", [(4, 32, 8), (8, 16, 4), (2, 16, 2), (4, 2, 8), (4, 32, 4, 3)], ids=str
)
def test_a_normed_product_with_each_kind_of_schedule(name, split, monkeypatch):
    monkeypatch.setattr(gemv, "choose_split", lambda *_: gemv.Split(*split))
    monkeypatch.setattr(gemv, "_SMALLEST_MATRIX", 0)
    raw, want = random_blocks(name, 21, 5)
    program, x = wgvk.Program(), randn(gemv.Split(*split).rows, 1280) + 3
    weight, gain = program.call("wgvk.dequantize_blocks", raw, name), randn(1280)
    given = program.input("x", x.shape), gain.numpy(), 1e-5, weight
    program.output(program.call("wgvk.normed_linear", *given))
    model = wgvk.compile(program, context=get_test_context("discrete"))
    assert_matches(model(x), torch.rms_norm(x, [1280], gain, 1e-5) @ want.T)


@pytest.mark.parametrize("name", ["Q5_1", "Q6_K", "IQ4_NL"])
def test_blocks_that_are_no_constant(name):
    raw, want = random_blocks(name, 3, 1)
    assert_matches(run_program("wgvk.dequantize_blocks", torch.from_numpy(raw), name), want)


def test_rows_must_be_whole_blocks():
    with pytest.raises(wgvk.Error, match="no whole blocks of Q4_0"):
        run_program("wgvk.dequantize_blocks", torch.zeros(2, 19, dtype=torch.uint8), "Q4_0")
