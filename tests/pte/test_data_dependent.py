"""Files with branches, and with sizes that depend on data."""

import pytest
import torch
from torch import nn

import wgvk
from tests.pte.lowering import write_pte
from tests.support import Function, assert_matches, randn

pytestmark = pytest.mark.slow


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5)

    def forward(self, x):
        def inner(x):
            return torch.cond(x[0, 0] > 0, lambda x: self.layer(x), torch.neg, (x,))

        return torch.cond(x.sum() > 0, inner, lambda x: x.cos() * 2, (x + 0.1,)).relu()


@pytest.mark.parametrize("delegate", [False, True])
@pytest.mark.parametrize(
    "module",
    [Nested(), Function(lambda x: (x.relu().nonzero(), x.masked_select(x > 0) * 2))],
    ids=["branches", "sizes"],
)
def test_a_file_follows_its_module(module, delegate, tmp_path):
    x = randn(3, 5).abs()
    model = wgvk.load(write_pte(tmp_path, module, (x,), delegate=delegate))
    model.save(tmp_path / "model.wgvk")
    for given in (x, -x, x.index_put((torch.tensor(0),) * 2, torch.tensor(-1.0))):
        for call in (model, wgvk.load(tmp_path / "model.wgvk")):
            assert_matches(call(given), module(given))
