import pytest
import torch
from torch import nn

import wgvk
from tests.support import assert_matches, launches, randn

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7),
    "deep lstm": lambda: nn.LSTM(5, 38, 2, bidirectional=True, batch_first=True, dropout=0.5),
    "projected lstm": lambda: nn.LSTM(5, 9, 2, bias=False, bidirectional=True, proj_size=6),
    "gru": lambda: nn.GRU(5, 8, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(5, 3, bias=False),
    "relu": lambda: nn.RNN(5, 1, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_one_launch_for_each_step(name, either_class):
    torch.manual_seed(0)
    module, x = LAYERS[name]().eval(), 3 * randn(11, 6, 5)
    _, first = module(x.flip(0))
    model = wgvk.compile(module, (x, first), context=either_class)
    with torch.no_grad():
        assert_matches(model(x, first), module(x, first))
    steps = x.shape[module.batch_first]
    assert launches(model).count("recurrence") == steps * module.num_layers


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_dynamic_lengths_and_batches(dtype, either_class):
    module, program = nn.GRU(5, 6, bidirectional=True).requires_grad_(False), wgvk.Program()
    steps, batch = program.symbol("steps", 4, min=1), program.symbol("batch", 2, min=1)
    x, h = program.input("x", (steps, batch, 5), dtype), program.input("h", (2, batch, 6), dtype)
    weights = [program.constant(weight) for weight in module.to(dtype).parameters()]
    program.output(program.call("aten.gru.input", x, h, weights, True, 1, 0, False, True, False))
    model = wgvk.compile(program, context=either_class)
    for steps, batch in ((1, 1), (1100, 3), (2, 19)):
        x, h = randn(steps, batch, 5, dtype=dtype), randn(2, batch, 6, dtype=dtype)
        want = module.float()(x.float(), h.float())
        assert_matches(model(x, h), [y.to(dtype) for y in want])


def test_dropout_between_layers_is_refused():
    with pytest.raises(wgvk.Error, match=r"call \.eval\(\)"):
        wgvk.compile(nn.LSTM(2, 2, 2, dropout=0.5), (randn(3, 1, 2),))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_a_module_takes_any_length(kind):
    module = kind(5, 6, 2, bidirectional=True, batch_first=True).eval()
    dynamic = dict.fromkeys(range(2), torch.export.Dim.DYNAMIC)
    model = wgvk.compile(module, (randn(2, 4, 5),), dynamic_shapes=[dynamic])
    for x in (randn(3, 9, 5), randn(1, 1, 5)):
        assert_matches(model(x), module(x))
