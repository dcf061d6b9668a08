import numpy as np
import pytest
import torch

import wgvk
from tests.support import randn, run_program

DRAWS = 400


def draw(logits, *settings, context=None):
    """At evenly spaced random numbers, so that each token's count is its probability."""
    table = torch.tensor(
        [[*settings, (n + 0.5) / DRAWS] for n in range(DRAWS)], dtype=torch.float32
    )
    return run_program("wgvk.sample", logits.expand(DRAWS, -1), table, context=context)


def probabilities(logits, temperature, top_k, top_p, min_p):
    sorted_p, order = (logits.double() / temperature).softmax(0).sort(descending=True)
    sorted_p[top_k or len(order) :] = 0
    sorted_p[(sorted_p.cumsum(0) - sorted_p) / sorted_p.sum() >= top_p] = 0
    sorted_p[sorted_p < min_p * sorted_p[0]] = 0
    return torch.zeros_like(sorted_p).scatter(0, order, sorted_p / sorted_p.sum()).numpy()


@pytest.mark.parametrize(
    "settings",
    [
        (1, 0, 1, 0),
        (2, 7, 1, 0),
        (0.7, 0, 0.8, 0),
        (1.5, 0, 1, 0.1),
        (3, 40, 0.6, 0.5),
        (1, 5000, 1e-9, 0),
    ],
    ids=str,
)
def test_tokens_are_drawn_by_their_probabilities(settings):
    logits = 3 * randn(1283) - 50
    logits[::7] = -torch.inf
    want = probabilities(logits, *settings)
    counts = np.bincount(draw(logits, *settings), minlength=len(logits))
    assert np.abs(counts - DRAWS * want).max() <= 1.01
    assert not counts[want == 0].any()


def test_the_first_of_the_largest_is_the_greedy_token(either_class):
    logits = randn(3, 5003) * torch.tensor([[1], [1e30], [1e-30]])
    logits[0, [4100, 77, 3000]] = 9
    got = run_program("wgvk.sample", logits, torch.zeros(3, 5), context=either_class)
    assert got.tolist() == [77, *logits[1:].argmax(1).tolist()]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    with pytest.raises(wgvk.Error, match="NaN or infinity"):
        run_program("wgvk.sample", torch.tensor([[0, value, 1]]), torch.zeros(1, 5))
