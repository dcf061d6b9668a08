"""Chains of views, composed into one load, against the same chain in PyTorch."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import PLACEMENTS, assert_matches, randn, run_graph
from wgvk.ops.views import cat


def random_step(draw, x):
    """One view, as a function of a torch tensor and as a function of an operand."""
    dim = draw(st.integers(0, x.ndim - 1))
    size = x.shape[dim]
    match draw(st.sampled_from(["permute", "reshape", "narrow", "expand", "pad", "cat"])):
        case "permute":
            order = draw(st.permutations(range(x.ndim)))
            return lambda t: t.permute(*order), lambda o: o.permute(*order)
        case "reshape":
            sizes, rest = [], x.numel()
            for _ in range(draw(st.integers(0, 3))):
                sizes.append(draw(st.sampled_from([d for d in range(1, 25) if rest % d == 0])))
                rest //= sizes[-1]
            sizes = draw(st.permutations([*sizes, rest]))
            return lambda t: t.reshape(sizes), lambda o: o.reshape(*sizes)
        case "narrow":
            start, step = draw(st.integers(0, size - 1)), draw(st.sampled_from([1, 1, 2, 3]))
            kept = torch.arange(start, draw(st.integers(start + 1, size)), step)
            return lambda t: t.index_select(dim, kept), lambda o: o.narrow(
                dim, start, len(kept), step
            )
        case "expand":
            sizes = [4 if n == 1 else n for n in x.shape]
            return lambda t: t.expand(sizes), lambda o: o.expand(*sizes)
        case "pad":
            before, after = draw(st.sampled_from([0, 1, 4])), draw(st.integers(0, 5))
            ends = [0, 0] * (x.ndim - 1 - dim) + [before, after]
            return lambda t: torch.nn.functional.pad(t, ends, value=7), lambda o: o.pad(
                dim, before, after, 7
            )
    return lambda t: torch.cat([t, t], dim), lambda o: cat([o, o], dim)


@settings(max_examples=150)
@given(st.data())
def test_random_chains(data):
    sizes = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 6, 7, 8]), min_size=1, max_size=4))
    x = want = randn(
        *sizes, dtype=data.draw(st.sampled_from([torch.float32, torch.float16, torch.int8]))
    )
    steps = []
    for _ in range(data.draw(st.integers(1, 4))):
        reference, step = random_step(data.draw, want)
        want = reference(want)
        steps.append(step)

    def chain(operand):
        for step in steps:
            operand = step(operand)
        return operand

    storage, layout = data.draw(
        st.sampled_from(PLACEMENTS if max(want.shape) < 1000 else PLACEMENTS[:3])
    )
    assert_matches(run_graph(chain, x, like=want, storage=storage, layout=layout), want, floor=0)
