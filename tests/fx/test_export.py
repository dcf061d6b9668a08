import collections

import numpy as np
import pytest
import torch
from torch import nn

import wgvk
from tests.support import Function, assert_matches, randn


def test_every_unsupported_operator_is_listed_with_its_line():
    class Exotic(nn.Module):
        def forward(self, x):
            spectrum = torch.fft.rfft(x).prod().abs()
            noise = torch.poisson(x[:3])
            return spectrum.relu() + noise, torch.i0(x) * 2

    with pytest.raises(NotImplementedError) as caught:
        wgvk.compile(Exotic(), (randn(4),))
    message = str(caught.value)
    for op, line in [
        ("prod.default with complex numbers", "torch.fft.rfft(x)"),
        ("poisson.default", "torch.poisson(x[:3])"),
        ("i0.default", "torch.i0(x)"),
    ]:
        assert f"aten.{op}\n    at {__file__}:" in message and line in message
    assert "aten.relu" not in message and isinstance(caught.value, wgvk.Error)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout(0.1), nn.Dropout2d(0.1)], ids=str)
def test_training_mode_is_refused(layer):
    module, x = nn.Sequential(nn.Conv2d(3, 3, 1), layer), randn(2, 3, 4, 4)
    state = {name: value.clone() for name, value in module.state_dict().items()}
    for arguments in ((module, (x,)), (torch.export.export(module, (x,)),)):
        with pytest.raises(wgvk.Error, match=r"training mode; call \.eval\(\)"):
            wgvk.compile(*arguments)
    torch.testing.assert_close(dict(module.state_dict()), state)
    assert_matches(wgvk.compile(module.eval(), (x,))(x), module(x))


def test_one_tensor_given_as_two_examples():
    ones = torch.ones(3)
    model = wgvk.compile(Function(lambda a, b: a - 2 * b), (ones, ones))
    assert_matches(model(randn(3), randn(3, seed=1)), randn(3) - 2 * randn(3, seed=1))


Pair = collections.namedtuple("Pair", "low high")


class Nested(nn.Module):
    def forward(self, pair, scale, *, extras):
        return Pair(pair[0] * scale, {"sum": pair[1] + extras["shift"], "nothing": None})


def test_structure_is_kept():
    pair, extras = [randn(2), randn(3)], {"shift": randn(1)}
    model = wgvk.compile(Nested(), (pair, 2), {"extras": extras})
    result = model(pair, scale=2, extras=extras)
    assert isinstance(result, Pair) and result.high["nothing"] is None
    assert_matches([result.low, result.high["sum"]], [pair[0] * 2, pair[1] + extras["shift"]])
    with pytest.raises(ValueError, match="scale was fixed as 2"):
        model(pair, 3, extras=extras)
    with pytest.raises(TypeError, match="list of 2 items"):
        model([*pair, pair[0]], 2, extras=extras)


def test_numpy_examples_exported_programs_and_later_changes_to_the_module():
    module, x = nn.Conv2d(3, 4, 3, padding="valid"), randn(1, 3, 8, 8)
    want = module(x)
    models = [wgvk.compile(module, (x.numpy(),)), wgvk.compile(torch.export.export(module, (x,)))]
    nn.init.zeros_(module.weight)
    for model in models:
        result = model(x.numpy())
        assert isinstance(result, np.ndarray)
        assert_matches(result, want)
    with pytest.raises(TypeError, match=r"\(x,\)"):
        wgvk.compile(module, x)


def test_dynamic_batch_and_image_sizes(either_class):
    layers = [
        nn.Conv2d(3, 6, 3, 2, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, 5),
    ]
    module, dynamic = nn.Sequential(*layers), torch.export.Dim.DYNAMIC
    shapes = ({0: torch.export.Dim("batch", max=8), 2: dynamic, 3: dynamic},)
    model = wgvk.compile(
        module, (randn(2, 3, 16, 20),), dynamic_shapes=shapes, context=either_class
    )
    compiled = either_class.compiled_shaders
    for sizes in ([2, 3, 16, 20], [1, 3, 35, 11], [8, 3, 12, 63]):
        assert_matches(model(randn(*sizes)), module(randn(*sizes)))
    assert either_class.compiled_shaders == compiled
    with pytest.raises(ValueError, match="between 1 and 8, not 9"):
        model(randn(9, 3, 16, 16))


def test_in_place_operators_on_views():
    def function(x):
        y = x * 2
        y[:, 1:3].add_(1)
        y.reshape(-1)[0] = 7
        return y.relu_()

    assert_matches(
        wgvk.compile(Function(function), (randn(3, 5),))(randn(3, 5)), function(randn(3, 5))
    )


def test_a_branch_on_data_gets_a_short_refusal(capfd):
    with pytest.raises(wgvk.Error, match=r"torch\.cond") as raised:
        wgvk.compile(Function(lambda x: x + 1 if x.sum() > 0 else x), (randn(3),))
    assert len(str(raised.value).splitlines()) < 7 and "def forward" not in capfd.readouterr().err


@pytest.mark.slow
def test_what_pytorch_can_decompose_compiles():
    def function(x):
        places = torch.tril_indices(4, 4)
        changed = x.diagonal_scatter(x[0] * 2), x[places[0], places[1]], x.dist(x.T, 3)
        return *changed, x.ldexp(x.round()), x.erfc().logaddexp(x), x.nansum(), x.deg2rad()

    assert_matches(wgvk.compile(Function(function), (x := randn(4, 4),))(x), function(x))


@pytest.mark.slow
def test_a_diffusers_model_returns_its_own_class():
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8,), norm_num_groups=2, **blocks).eval()
    inputs = randn(1, 3, 8, 8), torch.tensor([3])
    got, want = wgvk.compile(unet, inputs)(*inputs), unet(*inputs)
    assert type(got) is type(want)
    assert_matches(got.sample, want.sample)
