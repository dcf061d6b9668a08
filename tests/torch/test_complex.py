"""complex64 tensors on the device, against the CPU."""

import pytest
import torch

import wgvk
from tests.support import assert_matches, randn

pytestmark = pytest.mark.slow
X = randn(3, 35)
Z = torch.complex(randn(3, 7), randn(3, 7, seed=1))


def in_place(x, z):
    z = z.clone()
    z[1] = 2 - 1j
    z[:, ::2].mul_(z[:, :1].conj().clone()).add_(x[:, :4])
    z.imag[2].zero_()
    return z


def round_trip(x, z):
    window = torch.hann_window(16, device=x.device)
    spectrum = torch.stft(x, 16, 4, window=window, return_complex=True)
    return spectrum.abs(), torch.istft(spectrum, 16, 4, window=window)


FUNCTIONS = {
    "stft": round_trip,
    "fft": lambda x, z: (torch.fft.rfft(x), torch.fft.ifft2(z), torch.fft.irfft(z.T, dim=0)),
    "arithmetic": lambda x, z: ((z * z.conj()[0] + 1j).exp() / z, x * 2j, z @ z.mH, z.angle()),
    "making": lambda x, z: (torch.polar(x.abs(), x), x.cfloat(), z.new_zeros(2), z[:0] * 2),
    "views": lambda x, z: (z.conj(), z.T[1:], z.real, torch.cat([z, z.conj()]), z.bool(), z.sum()),
    "in place": in_place,
}


def pairs(results):
    results = [x.cpu() for x in (results if isinstance(results, tuple) else [results])]
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_are_the_cpus(name):
    function = FUNCTIONS[name]
    assert_matches(pairs(function(X.to("wgvk"), Z.to("wgvk"))), pairs(function(X, Z)))


def test_a_spectral_loss_has_gradients():
    def gradient(x):
        x = x.clone().requires_grad_()
        (torch.fft.rfft(x) * (1 + 2j)).abs().log1p().sum().backward()
        return x.grad.cpu()

    assert_matches(gradient(X.to("wgvk")), gradient(X))


def test_what_is_missing_is_named():
    with pytest.raises(wgvk.Error, match="complex128"):
        Z.to("wgvk") * X[:, :7].double().to("wgvk")
    with pytest.raises(wgvk.Error, match=r"prod.*with complex numbers.*strict"):
        Z.to("wgvk").prod(1)
    with pytest.raises(wgvk.Error, match=r"index.*with complex numbers.*strict"):
        Z.to("wgvk")[Z.real.to("wgvk") > 0]
