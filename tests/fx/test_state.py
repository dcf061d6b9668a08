"""What a forward pass changes on a module is carried or refused, and compiling changes nothing."""

import collections
import copy
import dataclasses
import functools
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import wgvk
from tests.support import assert_matches, randn


class Holder(nn.Module):
    """Holds `held`, and computes `step(self, x)`."""

    def __init__(self, held, step):
        super().__init__()
        self.held, self.step = held, step
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("unset", None)

    def forward(self, x):
        return self.step(self, x)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def swap(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    return old


def first(owner, name, value):
    if getattr(owner, name) is None:
        setattr(owner, name, value)
    return getattr(owner, name)


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def late_change(m, x):
    m.held += 1
    return x * (2 if m.held > 50 else 1)


def assign_data(m, x):
    m.total.data = m.total + x
    return m.total * 1


def assign_data_of_a_result(m, x):
    y = x * 2
    y.data = y.round()
    return y


def grow(m, x):
    m.total = torch.cat([m.total, x])
    return m.total.sum()


REFUSED = {
    "tensor": (lambda: torch.zeros(3), lambda m, x: swap(m, "held", m.held + x) + 1),
    "tuple": (lambda: (torch.zeros(3), 1), lambda m, x: swap(m, "held", (x, 1))[0] + x),
    "int": (lambda: 0, lambda m, x: x * swap(m, "held", m.held + 1)),
    "late_int": (lambda: 0, late_change),
    "flag": (lambda: True, lambda m, x: x * 2 if swap(m, "held", False) else x + 0),
    "list": (list, lambda m, x: m.held.append(x) or sum(m.held)),
    "deque": (lambda: collections.deque(maxlen=2), lambda m, x: m.held.append(x) or sum(m.held)),
    "dict": (lambda: {"a": {}}, lambda m, x: m.held["a"].setdefault("x", x) + x),
    "set": (set, lambda m, x: m.held.add(len(m.held)) or x * len(m.held)),
    "object": (lambda: types.SimpleNamespace(x=None), lambda m, x: first(m.held, "x", x) + x),
    "slots": (lambda: Slotted(1), lambda m, x: x * swap(m.held, "value", m.held.value * 2)),
    "array": (lambda: np.zeros(1), lambda m, x: x * float(np.add(m.held, 1, out=m.held)[0])),
    "iterator": (itertools.count, lambda m, x: x * next(m.held)),
    "iterator_in_tuple": (
        lambda: (0, (enumerate(itertools.cycle([1, 2])),)),
        lambda m, x: x * next(m.held[1][0])[1],
    ),
    "generator_in_tuple": (lambda: (random.Random(0),), lambda m, x: x * m.held[0].random()),
    "generator": (lambda: random.Random(0), lambda m, x: x * m.held.random()),
    "local": (threading.local, lambda m, x: vars(m.held).setdefault("x", x) + x),
    "closure": (counter, lambda m, x: x * m.held()),
    "unset_buffer": (lambda: None, lambda m, x: first(m, "unset", x) + x),
    "old_buffer": (lambda: None, lambda m, x: first(m, "held", m.total * 1) + m.total.add_(1)),
    "growing_buffer": (lambda: None, grow),
    "data": (lambda: None, assign_data),
    "data_of_a_result": (lambda: None, assign_data_of_a_result),
}
CARRIED = {
    "buffer_in_place": (lambda: None, lambda m, x: m.total.add_(x) * 1),
    "buffer_assigned": (lambda: None, lambda m, x: swap(m, "total", m.total + x) * 2),
    "buffer_data_in_place": (lambda: None, lambda m, x: m.total.data.add_(x) * 1),
    "by_keyword": (lambda: None, lambda m, x: nn.init.constant_(x * 2, 2.0) + x),
    "cached": (lambda: functools.cache(lambda: torch.arange(3.0)), lambda m, x: m.held() * x),
    "last_result": (lambda: None, lambda m, x: (swap(m, "held", [x * 2]), m.held[0] + 1)[1]),
    "table": (lambda: None, lambda m, x: first(m, "held", torch.tensor([1.0, 2, 3]).exp()) * x),
    "keyed_table": (dict, lambda m, x: m.held.setdefault("cpu", m.total.cumsum(0)) * x),
}
EITHER = {
    "tensor_in_place": (lambda: torch.zeros(3), lambda m, x: m.held.add_(x) * 1),
    "deep_in_place": (lambda: [Slotted(torch.zeros(3))], lambda m, x: m.held[0].value.add_(x) * 1),
    "deep_count": (lambda: Slotted(torch.zeros(())), lambda m, x: m.held.value.add_(1) * x),
    "parameter": (lambda: nn.Parameter(torch.zeros(3)), lambda m, x: m.held.add_(x) * 1),
}


@pytest.mark.parametrize("name", [*REFUSED, *CARRIED, *EITHER])
def test_state_is_carried_or_refused(name):
    make, step = (REFUSED | CARRIED | EITHER)[name]
    module, reference, model = Holder(make(), step), Holder(make(), step), None
    try:
        model = wgvk.compile(module, (randn(3),))
        assert name not in REFUSED
    except wgvk.Error as error:
        assert name not in CARRIED
        assert name in EITHER or any(x in str(error) for x in ("held", "unset", "total", ".data"))
    for seed in range(3):
        with torch.no_grad():
            want = reference(x := randn(3, seed=seed))
            assert_matches(module(x), want)  # it starts where a new one does
        if model:
            assert_matches(model(x), want)


def test_state_in_a_class_attribute_is_refused():
    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            Counted.calls += 1
            return x * Counted.calls

    with pytest.raises(wgvk.Error, match=r"Counted\.calls"):
        wgvk.compile(Counted(), (randn(3),))
    assert Counted.calls == 0


@pytest.mark.parametrize(
    ("step", "is_right"),
    [
        (lambda m, x: x * first(m, "held", x.shape[0]), False),
        (lambda m, x: x + first(m, "held", torch.arange(x.shape[0])), False),
        (lambda m, x: (swap(m, "held", max(m.held or 0, x.shape[0])), x * m.held)[1], False),
        (lambda m, x: (swap(m, "held", x.shape[0]), x * m.held)[1], True),
    ],
)
def test_a_dynamic_size_that_is_kept(step, is_right):
    module, shapes = Holder(None, step), ({0: Dim.DYNAMIC},)
    if is_right:
        model = wgvk.compile(module, (randn(6),), dynamic_shapes=shapes)
        assert_matches(model(randn(4)), randn(4) * 4)
    else:
        with pytest.raises(wgvk.Error, match=r"changes itself|keeps state"):
            wgvk.compile(module, (randn(6),), dynamic_shapes=shapes)
    assert module.held is None


def test_compiling_and_verifying_leave_no_mark():
    module = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), nn.LSTM(3, 2)).eval()
    module.register_forward_hook(lambda m, _, y: setattr(m, "last", y))
    module.register_buffer("calls", torch.zeros(()))
    module.register_forward_pre_hook(lambda m, _: m.calls.add_(1).new_empty(0).tolist() or None)
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    names = [{key: id(x) for key, x in vars(part).items()} for part in module.modules()]
    assert wgvk.verify(module, (randn(4, 3),))
    assert names == [{key: id(x) for key, x in vars(part).items()} for part in module.modules()]
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and len(module._forward_hooks) == 1


def test_threads_compile_one_module_at_once():
    module, x, results = nn.Sequential(nn.Linear(4, 5), nn.GELU()), randn(2, 4), []
    threads = [
        threading.Thread(target=lambda: results.append(wgvk.compile(module, (x,))(x)))
        for _ in range(3)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert_matches(results, [module(x)] * 3)
