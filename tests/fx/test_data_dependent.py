"""Sizes that depend on data, branches and loops, against PyTorch."""

import pickle

import pytest
import torch
import torchvision
from torch import nn
from torch._higher_order_ops import scan, while_loop

import wgvk
from tests.support import Function, assert_matches, get_test_context, randn

pytestmark = pytest.mark.slow
WEIGHT = randn(5, 5)
# With many, with none, with one and with all elements above 0.
INPUTS = [randn(7, 5), -randn(7, 5).abs(), torch.eye(35)[9].view(7, 5) * 2 - 1, randn(7, 5).abs()]


def counted(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count <= 7)
    torch._check(count >= 0)
    return (
        x[:count] * count,
        torch.arange(count),
        x.clamp(max=x.mean().item()),
        x + x[0, 0].long().item(),
    )


def detect(x):
    boxes = torch.cat([x[:, :2], x[:, :2] + x[:, 2:4].abs() + 1], 1)
    chosen = x[:, 4] > 0
    boxes, scores = boxes[chosen], x[:, 4][chosen]
    return boxes[torchvision.ops.nms(boxes, scores, 0.1)]


def detect_classes(x):
    x = x[x[:, 4] > 0]
    boxes = torch.cat([x[:, :2].abs(), x[:, :2].abs() + 3], 1)
    return torchvision.ops.batched_nms(boxes, x[:, 4], (x[:, 3] > 0.5).long(), 0.3)


def sliced(x):
    at = (x > 0).sum().item() // 2 - 9  # before the start, counted from the end, and past it
    return x[:at] * 2, x[at:].sum(0), x[:, -at::2], x[at // 2]


def branches(x):
    y = torch.cond(x.sum() > 0, lambda x: (x @ WEIGHT).sin(), lambda x: x.cos(), (x,))
    return y, torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x + 2, (x,))


def halvings(x):
    return while_loop(
        lambda n, y: y.abs().max() > 0.3, lambda n, y: (n + 1, y / 2), (torch.tensor(0), x)
    )


def running(x):
    weight = x[:5].sin()

    def step(h, row):
        h = (h @ weight + row).tanh()
        return h, (h.clone(), h > 0)

    return scan(step, torch.zeros(5), x)


FUNCTIONS = {
    "nonzero": lambda x: (x.relu().nonzero(), torch.where(x > 0)),
    "rows": lambda x: (x[x[:, 4] > 0] @ WEIGHT).softmax(1),
    "columns": lambda x: x[:, x[0] > 0].sum(1),
    "elements": lambda x: (x[x > 0].sum(), x.masked_select(x[0] > 0), x[x > 0] + x[x > 0]),
    "twice": lambda x: (y := x[x > 0])[y > 0.5].sort()[0],
    "unique": lambda x: torch.unique(x.relu().round(), return_inverse=True, return_counts=True),
    "repeats": lambda x: x.repeat_interleave((x[:, 4] > 0) * 3, dim=0),
    "counts": lambda x: x[x > 0].mul(3).long().bincount(minlength=2),
    "items": counted,
    "nms": detect,
    "batched_nms": detect_classes,
    "slices": sliced,
    "cond": branches,
    "cond of sizes": lambda x: torch.cond(x.sum() > 0, lambda x: x[:2] * 1, lambda x: x * 2, (x,)),
    "while": halvings,
    "scan": running,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_model_and_its_file_follow_pytorch(name, tmp_path):
    function, context = FUNCTIONS[name], get_test_context("discrete" if len(name) % 2 else "cpu")
    model = wgvk.compile(Function(function), (INPUTS[0],), context=context)
    model.save(tmp_path / "model.wgvk")
    for call, inputs in ((model, INPUTS), (wgvk.load(tmp_path / "model.wgvk"), INPUTS[1:] * 2)):
        for x in inputs:
            assert_matches(call(x), function(x))


@pytest.mark.parametrize("precision", [None, "fp32"])
def test_dynamic_inputs_and_other_precisions(precision):
    def function(x):
        y = torch.cond(x.shape[0] > 4, lambda x: x * 2, lambda x: x * 3, (x,))
        return y[y[:, 0] > 0] + 1

    shapes, x = (({0: torch.export.Dim.DYNAMIC},),), randn(9, 3).half()
    model = wgvk.compile(Function(function), (x,), dynamic_shapes=shapes, precision=precision)
    for rows in (9, 3):
        assert_matches(pickle.loads(pickle.dumps(model))(x[:rows]), function(x[:rows]))


def test_only_the_branch_that_is_taken_can_fail_and_state_is_then_kept():
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x, at):
            self.total += 1
            return self.total + torch.cond(x[0] > 0, lambda: x[at], lambda: x[:1] * 1)

    x, near, far = torch.tensor([1.0, 5.0]), torch.tensor([1]), torch.tensor([9])
    model = wgvk.compile(Module(), (x, near))
    assert model(-x, far).item() == 0
    with pytest.raises(IndexError):
        model(x, far)
    assert model(x, near).item() == 7


def test_what_the_trace_has_assumed_is_checked():
    def function(x):
        y = x[x > 0]
        torch._check(y.shape[0] >= 3)
        return y[2]

    model = wgvk.compile(Function(function), (INPUTS[0],))
    assert_matches(model(INPUTS[3]), function(INPUTS[3]))
    with pytest.raises(wgvk.Error):
        model(INPUTS[2])
    with pytest.raises(wgvk.Error, match="depend on its data"):
        model.profile()


@pytest.mark.parametrize("name", ["while", "scan", "rows"])
def test_a_dynamic_input_with_a_bound(name):
    function, shapes = FUNCTIONS[name], (({0: torch.export.Dim("rows", min=5, max=64)},),)
    model = wgvk.compile(Function(function), (INPUTS[0],), dynamic_shapes=shapes)
    for rows in (5, 12):
        assert_matches(model(randn(rows, 5)), function(randn(rows, 5)))


def test_branches_of_different_dynamic_sizes_may_give_one_row():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2] * 1, lambda x: x * 2, (x,)) + 1

    shapes = (({0: torch.export.Dim.DYNAMIC},),)
    model = wgvk.compile(Function(function), (INPUTS[0],), dynamic_shapes=shapes)
    for rows in (1, 2, 7):
        x = INPUTS[3][:rows]
        assert_matches(model(x), x[:2] + 1)
        assert_matches(model(-x), 1 - 2 * x)


def test_a_size_of_zero_is_taken_where_it_is_asked_for_and_right():
    def compiled(function, **bounds):
        shapes = (({0: torch.export.Dim.DYNAMIC(**bounds)},),)
        return wgvk.compile(Function(function), (INPUTS[0][:0],), dynamic_shapes=shapes)

    def function(x):
        return (x @ WEIGHT).softmax(1), x.sum(0), x.mean(0), x.T @ x, torch.cat([x, WEIGHT])

    model = compiled(function, min=0)
    for rows in (0, 7, 1, 0):
        assert_matches(model(INPUTS[0][:rows]), function(INPUTS[0][:rows]))
    with pytest.raises(wgvk.Error, match="between 1 and"):
        compiled(torch.sin)(INPUTS[0][:0])
    model = compiled(lambda x: x.sum(0) if x.shape[0] > 0 else x.new_ones(5), min=0)
    assert_matches(model(INPUTS[0][:1]), INPUTS[0][0])
    with pytest.raises(wgvk.Error, match="cannot be 0"):
        model(INPUTS[0][:0])


def test_an_assertion_on_a_tensor_is_checked_in_each_call():
    def function(x):
        torch._assert_async(x.sum() > 0, "the sum is too low")
        return x[:0], x * 2

    model = wgvk.compile(Function(function), (INPUTS[3],))
    with pytest.raises(wgvk.Error, match="the sum is too low"):
        model(INPUTS[1])
    assert_matches(model(INPUTS[3]), function(INPUTS[3]))


def test_istft_checks_the_overlap_of_its_windows():
    def function(z, window):
        return torch.istft(z, 16, 8, window=window)

    window = torch.hann_window(16)
    z = torch.stft(randn(64), 16, 8, window=window, return_complex=True)
    model = wgvk.compile(Function(function), (z, window))
    assert_matches(model(z, window), function(z, window))
    with pytest.raises(wgvk.Error, match="leave a sample uncovered"):
        model(z, window * (window > 0.6))


def test_an_input_that_an_early_stage_changes_is_written_back():
    def function(x):
        return x.mul_(2)[x > 0]

    model, ours, theirs = wgvk.compile(Function(function), (randn(7),)), randn(7), randn(7)
    assert_matches((model(ours), ours), (function(theirs), theirs))


def test_an_input_may_hold_a_negative_bound():
    def function(x, n):
        return x[: n.item()] * 2, x[n.item() :].sum(0)

    model = wgvk.compile(Function(function), (INPUTS[0], torch.tensor(2)))
    for n in map(torch.tensor, (2, -2, -9, 9, 0)):
        assert_matches(model(INPUTS[0], n), function(INPUTS[0], n))


def test_a_python_assert_on_an_item_is_checked_in_each_call():
    # From source text, since pytest rewrites the asserts of this file.
    source = "def function(x):\n assert (x > 0).sum().item() <= 5\n return x * 2"
    exec(compile(source, "model.py", "exec"), names := {"__name__": "model"})
    model = wgvk.compile(Function(names["function"]), (INPUTS[2],))
    assert_matches(model(INPUTS[1]), INPUTS[1] * 2)
    with pytest.raises(wgvk.Error):
        model(INPUTS[3])
