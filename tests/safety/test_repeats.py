"""A result depends on nothing but the inputs: not on stale memory, nor on the GPU's timing."""

import pytest
import torch
from torch import nn

import wgvk
from tests.support import assert_matches, randn, spoil_model


class EveryKindOfKernel(nn.Module):
    """Each kernel whose invocations share memory or write to the same places."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        convolutions = nn.Conv2d(3, 35, 3, padding=1), nn.Conv2d(35, 35, 3, groups=35)
        self.stem = nn.Sequential(*convolutions, nn.GroupNorm(5, 35), nn.MaxPool2d(2))
        self.block = nn.TransformerEncoderLayer(35, 5, 67, batch_first=True)
        self.head = nn.Linear(35, 1301)

    def forward(self, image, rows):
        tokens = self.block(self.stem(image).flatten(2).mT)[0]
        scores = self.head(tokens.mean(0, keepdim=True)).softmax(1)
        bins = torch.zeros(3, 35).index_add(0, rows, tokens[: len(rows)])
        return tokens.cumsum(0), tokens.mT @ tokens, bins, scores.topk(9)[0], scores.sort()[0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_runs_are_bit_identical(either_class, precision):
    module, inputs = EveryKindOfKernel().eval(), (randn(1, 3, 29, 31), torch.arange(150) % 3)
    model = wgvk.compile(module, inputs, precision=precision, context=either_class)
    first = model(*inputs)
    if precision is None:
        assert_matches(first, module(*inputs))
    for run in range(30 if "llvmpipe" in either_class.name else 1000):
        if run % 10 == 0:
            spoil_model(model)
        assert all(map(torch.equal, model(*inputs), first))


def test_a_smaller_call_sees_nothing_of_a_larger_one(either_class):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(35, 5, 67, batch_first=True).eval()
    shapes = [{1: torch.export.Dim("length", max=200)}]
    model = wgvk.compile(block, (randn(2, 9, 35),), dynamic_shapes=shapes, context=either_class)
    for length in (1, 6, 33, 131):
        model(torch.full((2, 200, 35), torch.nan))
        assert_matches(model(x := randn(2, length, 35)), block(x))
