"""The .wgvk file, and pickling."""

import collections
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import wgvk
from tests.safety.fuzz import check_mutations
from tests.support import assert_matches, get_test_context, randn

Pair = collections.namedtuple("Pair", "low high")
KEPT = Path(__file__).parent / "files"


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.table = nn.Linear(3, 5), nn.Embedding(4, 3, dtype=torch.bfloat16)
        self.register_buffer("total", torch.ones(5))
        self.register_buffer("unused", torch.zeros(100_000))

    def forward(self, x, extras, *, mode):
        y = self.layer(x + self.table(extras["ids"][0])).masked_fill(extras["hide"], -math.inf)
        self.total += y.softmax(1).sum(0)
        self.unused[0] = 1
        return {"range": Pair(y.amin(), y.amax()), "rest": [self.total * 1, x.shape[0] // 2, None]}


def arguments(rows):
    extras = {"ids": [torch.arange(rows) % 4], "hide": torch.arange(5) == 1}
    return (randn(rows, 3), extras), {"mode": "fast"}


def compiled(context=None):
    rows = {0: Dim("rows", max=9)}
    shapes = (rows, {"ids": [rows], "hide": None}, None)
    return wgvk.compile(Everything(), *arguments(3), shapes, context=context)


def check(model, reference, rows):
    (x, extras), kwargs = arguments(rows)
    got, want = model(x=x, extras=extras, **kwargs), reference(x, extras, **kwargs)
    assert got["rest"][1:] == want["rest"][1:] and type(got["rest"]) is list
    assert_matches(
        [got["range"].low, got["range"].high, got["rest"][0]], [*want["range"], want["rest"][0]]
    )
    return got


def test_a_saved_model_runs_on_other_adapters(tmp_path):
    model, path = compiled(get_test_context("cpu")), tmp_path / "naïve model.wgvk"
    check(model, Everything(), 4)
    model.save(path)
    assert (
        path.stat().st_size < 5000 and str(Path(__file__).parent).encode() not in path.read_bytes()
    )
    for context in (
        get_test_context("discrete"),
        get_test_context("cpu", max_texture_dimension_2d=8),
    ):
        loaded, reference = wgvk.load(path, context=context), Everything()
        for rows in (9, 2):
            check(loaded, reference, rows)
        with pytest.raises(ValueError, match="between 1 and 9"):
            check(loaded, reference, 10)
    loaded.save(path)  # over the file that it has mapped
    check(wgvk.load(path), Everything(), 5)


def test_a_model_output_keeps_its_fields(tmp_path):
    sizes = {"hidden_size": 12, "intermediate_size": 5, "num_hidden_layers": 1, "vocab_size": 9}
    module, ids = (
        transformers.BertModel(transformers.BertConfig(**sizes)).eval(),
        torch.tensor([[3, 8]]),
    )
    model, want = wgvk.compile(module, kwargs={"input_ids": ids}), module(ids)
    model.save(tmp_path / "bert.wgvk")
    got = pickle.loads(pickle.dumps(wgvk.load(tmp_path / "bert.wgvk")(input_ids=ids)))
    assert_matches([got[0], got.pooler_output, got["pooler_output"]], [want[0], want[1], want[1]])
    assert type(pickle.loads(pickle.dumps(model))(input_ids=ids)) is type(want)


def test_a_pickle_carries_the_current_state():
    model, reference = compiled(), Everything()
    check(model, reference, 4)
    twin = pickle.loads(pickle.dumps(model))
    assert type(check(twin, reference, 2)["range"]) is Pair
    twin.reset()
    check(twin, Everything(), 3)


def test_version_1_still_opens():
    """tests/model/files/README.md says what the file holds."""
    model, data = wgvk.load(KEPT / "version-1.wgvk"), np.load(KEPT / "version-1.npz")
    for call in range(3):
        got = model(data[f"ids{call}"], data[f"positions{call}"], image=data["image"])
        assert_matches(
            [got.logits, got.classes], [torch.tensor(data[f"{n}{call}"]) for n in got._fields]
        )


@pytest.mark.slow
def test_nonsense_with_a_right_checksum_gives_an_error_or_a_model():
    check_mutations(KEPT / "version-1.wgvk")
