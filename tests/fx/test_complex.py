"""Modules with complex tensors, through `wgvk.compile`."""

import pickle

import numpy as np
import pytest
import torch
from torch import fft, nn
from torch.export import Dim
from torch.nn import functional
from torch.utils import _pytree as pytree

import wgvk
from tests.support import Function, assert_matches, get_test_context, launches, python, randn

slow = pytest.mark.slow


def crandn(*sizes, seed=0):
    return torch.view_as_complex(randn(*sizes, 2, seed=seed))


def assert_same(got, want):
    got, want = pytree.tree_leaves(got), pytree.tree_leaves(want)
    for ours, theirs in zip(map(torch.as_tensor, got), want, strict=True):
        assert ours.dtype == theirs.dtype
        if theirs.is_complex():
            ours, theirs = (torch.view_as_real(x.resolve_conj()) for x in (ours, theirs))
        assert_matches(ours, theirs)


def check(module, *args, context=None, **options):
    module = module if isinstance(module, nn.Module) else Function(module)
    model = wgvk.compile(module, args, context=context or get_test_context(), **options)
    assert_same(model(*args), module(*args))
    return model


def written(z, w):
    y = torch.zeros(3, 9, dtype=torch.complex64)
    y[:, 1:5] = z
    y.real.mul_(2)
    y.imag[0] = 3
    y[2] += 1j
    y[torch.tensor([1]), 5:] = w[:1]
    y.conj()[1].mul_(1 + 2j)
    return y, torch.empty(3, 4).copy_(z.real), torch.empty_like(z).copy_(w.imag)


ROWS = torch.tensor([2, 0, 2])
CASES = {
    "arithmetic": lambda z, w: (
        *(z + w[0], z - w, z * w, z / w, -z, 1 / z, 2 - z, 1j - z, z * (2 - 1j), z / 3, z / 2j),
        *(torch.add(z, w, alpha=2j), torch.sub(z, 1, alpha=3), z * ROWS[:, None], z.real * 1j),
        *(z.real / w, z + w.imag, z * w.real.half(), z.real + 1j),
    ),
    "parts": lambda z, w: (
        *(z.conj(), z.conj().imag, z.conj_physical() * w.conj(), z.abs(), z.angle(), z.sgn()),
        *(torch.polar(z.real, w.imag[0]), torch.complex(z.real[:, :1], w.imag[0])),
        *(z.view(torch.float32), torch.view_as_real(z).flatten(1).view(torch.complex64)),
        *(z.to(torch.bool), ROWS.to(torch.complex64)),
    ),
    "functions": lambda z, w: (
        *(z.exp(), z.log(), z.sqrt(), z.rsqrt(), z.sigmoid(), z.tanh(), z.tan()),
        *(z.sin(), z.cos(), z.sinh(), z.cosh()),
    ),
    "powers": lambda z, w: (z**2, z**-3, z**0, z**0.5, z**1.7, z**w, 2**z, z**1j, z.real**w),
    "tests": lambda z, w: (z == w, z != z.conj(), z == z.real, z.isnan(), z.isinf(), z.isfinite()),
    "reductions": lambda z, w: (
        *(z.sum(), z.sum(-1), z.mean(0, True), z.cumsum(-1), z.var(1), z.std()),
        *(torch.linalg.vector_norm(z, dim=1), z[0].dot(w[0]), z[0].vdot(w[0])),
    ),
    "products": lambda z, w: (
        *(z @ w.mH, z @ w[0], torch.einsum("bi,bo->io", z, w), functional.linear(z, w, w[:, 0])),
        torch.addmm(z[:, :3], z, w.T, beta=1j, alpha=2),
        functional.conv1d(z[None], w.view(2, 3, 2), w[0, :2], padding=1),
    ),
    "views": lambda z, w: (
        *(z.T.reshape(2, -1), z[-1, 1::2], z[None].expand(2, -1, -1), z.flip(-1), z.roll(1, -1)),
        *(*z.chunk(2, -1), *z.unbind(), z.diagonal(), z.repeat(1, 2), z.tril(), z[1, 2]),
        *(z[ROWS], z[:, ROWS], z.gather(-1, ROWS[None]), z.index_add(0, ROWS, w), z[:0]),
    ),
    "joins": lambda z, w: (
        *(torch.cat([z, w.real], -1), torch.stack([z, w], -1), torch.where(z.real > 0, z, 2j)),
        *(functional.pad(z, (1, 2), value=3.0), functional.pad(z, (2, 1), "reflect")),
        *(z.masked_fill(w.imag > 0, 1 - 1j), torch.ones_like(z), torch.full((2,), 1j)),
        *(torch.tensor([1 + 2j]), torch.zeros_like(z, dtype=torch.bool), z.new_ones(2)),
    ),
    "writes": written,
}


@slow
@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    check(CASES[name], crandn(3, 4), crandn(3, 4, seed=1))


@slow
def test_extreme_values(either_class):
    def function(z):
        w = z.flip(0)
        return z.abs(), z.angle(), z / w, z.sqrt(), z.log(), z.tanh(), z.sigmoid()

    z = torch.tensor([0, 3e30 + 4e30j, 1e-30 - 2e-30j, -4, 200, -200 + 1j, 2j, 1e-25j, 2e30j, 1])
    model = wgvk.compile(Function(function), (z,), context=either_class)
    for got, want in zip(model(z), function(z.cdouble()), strict=True):
        want = want.to(got.dtype)
        is_finite = want.isfinite()
        assert torch.equal(got.isfinite(), is_finite)
        torch.testing.assert_close(got[is_finite], want[is_finite], rtol=2e-5, atol=1e-37)


@slow
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_transforms(norm):
    def function(x, z):
        lines = [f(x, norm=norm) for f in (fft.fft, fft.rfft, fft.ihfft, fft.ifft2, fft.rfft2)]
        lines += [f(z, norm=norm) for f in (fft.ifft, fft.irfft, fft.hfft, fft.fftn, fft.irfftn)]
        return (
            *lines,
            fft.irfft2(z, (7, 5), (2, 0), norm),
            fft.rfftn(x, (3, 9), (2, 1), norm),
            fft.fftshift(fft.fft(z, 11, 0, norm)),
        )

    check(function, randn(2, 5, 6), crandn(2, 5, 6))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(80))

    def forward(self, x):
        spectrum = torch.stft(x, 80, 20, window=self.window, return_complex=True)
        return torch.istft(spectrum * spectrum.abs().sigmoid(), 80, 20, window=self.window)


@slow
def test_stft_and_back_with_dynamic_sizes(either_class):
    module, sizes = Denoiser(), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    model = check(module, randn(2, 400), dynamic_shapes=sizes, context=either_class)
    for x in (randn(1, 131), randn(3, 1000)):
        assert_same(model(x), module(x))
    assert len(launches(model)) < 30


@slow
def test_stft_options():
    def function(x):
        window = torch.hamming_window(10)
        whole = torch.stft(x, 15, 4, 10, window, False, "constant", True, False, True)
        return whole, torch.istft(whole, 15, 4, 10, window, True, True, False, 40, True)

    check(function, randn(64))


@slow
def test_fnet_mixes_any_number_of_tokens():
    module = Function(lambda x: functional.layer_norm(x + fft.fftn(x, dim=(1, 2)).real, (12,)))
    model = check(module, randn(2, 9, 12), dynamic_shapes={"args": ({1: Dim.DYNAMIC},)})
    for tokens in (1, 31, 300):
        assert_same(model(randn(2, tokens, 12)), module(randn(2, tokens, 12)))


class Rope(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(16.0), 0.5 ** torch.arange(4.0))
        self.register_buffer("freqs_cis", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.freqs_cis[: x.shape[1], None]).flatten(3).type_as(x)


def test_rope_with_a_complex_buffer():
    sizes = ({1: Dim("tokens", max=16)},)
    model = check(Rope(), randn(2, 5, 3, 8).half(), dynamic_shapes=sizes)
    assert_same(model(randn(2, 16, 3, 8).half()), Rope()(randn(2, 16, 3, 8).half()))
    assert len(launches(model)) <= 2


class SpectralConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(crandn(2, 3, 4, 4, 3))

    def forward(self, x):
        spectrum = fft.rfft2(x)
        mixed = spectrum.new_zeros(x.shape[0], 4, *spectrum.shape[2:])
        for rows, weight in zip((slice(4), slice(-4, None)), self.weight, strict=True):
            mixed[:, :, rows, :3] = torch.einsum(
                "bixy,ioxy->boxy", spectrum[:, :, rows, :3], weight
            )
        return fft.irfft2(mixed, x.shape[-2:])


@slow
def test_a_spectral_convolution(either_class):
    module, sizes = SpectralConvolution(), ({0: Dim.DYNAMIC},)
    model = check(module, randn(2, 3, 10, 9), dynamic_shapes=sizes, context=either_class)
    assert_same(model(randn(5, 3, 10, 9)), module(randn(5, 3, 10, 9)))


@slow
def test_a_complex_state():
    class Oscillator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("phase", crandn(3))

        def forward(self, x):
            return self.phase.mul_(torch.exp(1j * x)).imag + 0

    module, x = Oscillator(), randn(3)
    model = wgvk.compile(module, (x,))
    for _ in range(3):
        assert_same(model(x), module(x))


@pytest.fixture(scope="module")
def spectrum():
    return check(lambda z: {"y": [fft.fft(z)], "size": z.abs()}, crandn(3, 5))


def test_complex_inputs_and_outputs(spectrum):
    z = crandn(5, 3).T
    for given in (z, z.conj(), z.numpy(), z.numpy().astype(">c8")):
        want = given if isinstance(given, torch.Tensor) else z
        result = spectrum(given)
        assert type(result["y"][0]) is type(given)
        assert_same(result, {"y": [fft.fft(want)], "size": want.abs()})
    assert_same(pickle.loads(pickle.dumps(spectrum))(z), spectrum(z))
    assert spectrum.profile()
    with pytest.raises(wgvk.Error, match="no gradient"):
        spectrum(z.clone().requires_grad_())["y"][0].abs().sum().backward()


def test_bad_calls(spectrum):
    for wrong in (randn(3, 5, 2), np.ones((3, 5), complex), crandn(3, 5).cdouble(), [1j]):
        with pytest.raises(wgvk.Error, match="must be complex64, not"):
            spectrum(wrong)
    with pytest.raises(wgvk.Error, match=r"view_as_real\(.*\) must have sizes \[3, 5, 2\]"):
        spectrum(crandn(3, 4))
    with pytest.raises(wgvk.Error, match="neither out="):
        spectrum(crandn(3, 5), out=[crandn(3, 5), randn(3, 5)])


@slow
def test_a_file_runs_without_torch(spectrum, tmp_path):
    spectrum.save(tmp_path / "model.wgvk")
    code = """
        import sys, numpy as np, wgvk
        z = np.exp(1j * np.arange(15)).astype("complex64").reshape(3, 5)
        (y,) = wgvk.load(sys.argv[1])(z)["y"]
        assert y.dtype == z.dtype and abs(y - np.fft.fft(z)).max() < 1e-5
        assert "torch" not in sys.modules
    """
    done = python(code, tmp_path / "model.wgvk")
    assert done.returncode == 0, done.stderr


WIDE = crandn(4).cdouble()


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: fft.rfft(x).abs(), randn(4).double(), "complex128 is not supported"),
        (lambda z: z.abs(), WIDE, "complex128 is not supported"),
        (lambda x: (x * WIDE).real, randn(4), "complex128 is not supported"),
        (lambda z: z.acos(), crandn(4), "aten.acos.default with complex numbers"),
        (lambda z: z.mul_(2).abs(), crandn(4), "changes its complex input"),
    ],
)
def test_refusals(function, x, message):
    with pytest.raises(wgvk.Error, match=message):
        wgvk.compile(Function(function), (x,))
