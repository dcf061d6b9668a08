"""Files with branches and loops, and with sizes that depend on data."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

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


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5).requires_grad_(False)

    def forward(self, x):
        first = x[0].cos()

        def step(carried, row):
            h, total = carried
            h = (self.layer(h) + row * first).tanh()
            return (h, total + h.sum()), (h.view(1, 5) * 2, h > 0)

        (h, total), (ys, signs) = scan(step, (first.clone(), torch.zeros(())), x)
        return h + first, total, ys.relu(), signs


def nested(x):
    def row(x):
        y = map_rows(lambda pair: pair * x[0] + 1, x[:4].view(2, 2) * 1)
        return torch.cond(y.sum() > 4, torch.sin, torch.neg, (y,))

    return map_rows(row, x) + 1


@pytest.mark.parametrize(
    ("module", "delegate", "is_dynamic"),
    [(Recurrent(), False, True), (Recurrent(), True, False), (Function(nested), False, False)],
    ids=["dynamic scan", "delegated scan", "nested maps"],
)
def test_a_loop_follows_its_module(module, delegate, is_dynamic, tmp_path):
    shapes = ({0: torch.export.Dim("rows", max=7)},) if is_dynamic else None
    settings = {"delegate": delegate, "remove_view_copy": not isinstance(module, Recurrent)}
    model = wgvk.load(write_pte(tmp_path, module, (randn(7, 5),), None, shapes, **settings))
    model.save(tmp_path / "model.wgvk")
    for seed, rows in enumerate((7, 1, 3) if is_dynamic else (7, 7)):
        x = randn(rows, 5, seed=seed)
        with torch.no_grad():
            want = module(x)
        for call in (model, wgvk.load(tmp_path / "model.wgvk")):
            assert_matches(call(x), want)


def test_a_view_that_a_loop_has_lost_is_refused(tmp_path):
    """ExecuTorch itself reads memory there that nothing has written."""
    with pytest.raises(NotImplementedError, match="remove_view_copy=False"):
        wgvk.load(write_pte(tmp_path, Recurrent(), (randn(7, 5),), delegate=False))


def test_a_jump_back_that_is_no_loop_is_refused(tmp_path):
    module = Function(lambda x: map_rows(torch.sin, x))
    path = write_pte(tmp_path, module, (randn(3, 2),), delegate=False)
    path.write_bytes(path.read_bytes().replace(b"executorch_prim::eq", b"executorch_prim::lt"))
    with pytest.raises(wgvk.Error, match="its jumps make no loop"):
        wgvk.load(path)
