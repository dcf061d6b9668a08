"""Complex tensors in `torch.compile` and `wgvk.verify`, and at the edge of a dynamic model."""

import warnings

import numpy as np
import pytest
import torch
from torch import fft
from torch.export import Dim

import wgvk
from tests.fx.test_complex import Denoiser, Rope, SpectralConvolution, assert_same, check, crandn
from tests.support import Function, randn
from wgvk.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def whole_graphs():
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "wgvk leaves")
        yield


@torch.no_grad()
@pytest.mark.parametrize(
    ("make", "sizes"), [(Rope, (5, 3, 8)), (Denoiser, (200,)), (SpectralConvolution, (3, 10, 9))]
)
def test_the_backend_takes_whole_modules(make, sizes):
    module = make()
    compiled = torch.compile(module, backend="wgvk")
    for batch in (2, 3):
        assert_same(compiled(randn(batch, *sizes)), module(randn(batch, *sizes)))


@torch.no_grad()
def test_the_backend_sees_a_complex_buffer_change():
    module, x = Rope(), randn(2, 5, 3, 8)
    compiled = torch.compile(module, backend="wgvk")
    for _ in range(3):
        assert_same(compiled(x), module(x))
        module.freqs_cis.mul_(2j)


@torch.no_grad()
def test_complex_edges_of_segments():
    def function(z):
        y = fft.fft(z.T, dim=0) * 2
        return y, y.conj(), y.conj().imag, (y.acos() + z.T).sum(), (z.cdouble() * 2).abs()

    compiled = torch.compile(function, backend="wgvk")
    with pytest.warns(UserWarning, match="acos"):
        for z in (crandn(3, 4), crandn(3, 4).conj()):
            got, want = compiled(z), function(z)
            assert_same(got, want)
            assert [x.stride() for x in got] == [x.stride() for x in want]


def test_gradients_pass_through_the_backend():
    def loss(x):
        return (fft.rfft(x) * gains).abs().sum()

    x, gains = randn(3, 8).requires_grad_(), crandn(5)
    got, want = (torch.autograd.grad(f(x), x) for f in (torch.compile(loss, backend="wgvk"), loss))
    assert_same(got, want)


def test_dynamic_complex_inputs_and_outputs():
    model = check(fft.fft, crandn(2, 5), dynamic_shapes={"args": ({0: Dim.DYNAMIC},)})
    for rows in (1, 7):
        assert_same(model(crandn(rows, 5)), fft.fft(crandn(rows, 5)))


def test_a_numpy_example():
    z = crandn(3, 2).T
    assert_same(wgvk.compile(Function(torch.exp), (z.numpy(),))(z.numpy()), z.exp())


def test_results_that_depend_on_a_complex_inputs_strides():
    model = check(lambda z: z.as_strided((2,), (2,)) + 0, crandn(2, 3))
    with pytest.raises(wgvk.Error, match="must have the strides"):
        model(crandn(3, 2).T)


def test_verify_compares_complex_results():
    verdict = wgvk.verify(Function(lambda z: fft.fft(z).conj()), (crandn(3, 7),))
    assert verdict and verdict.error > 0


def test_the_command_line(tmp_path):
    z, model, given, right = crandn(4), *(str(tmp_path / x) for x in ("m.wgvk", "z.npy", "y.npy"))
    wgvk.compile(Function(fft.fft), (z,)).save(model)
    np.save(given, z.numpy())
    np.save(right, fft.fft(z).numpy())
    assert [main(["run", model, given, "--expect", x]) for x in (right, given)] == [0, 1]
