"""The sweep over timm's and transformers' architectures."""

import pytest

import wgvk

pytestmark = pytest.mark.slow


@pytest.fixture
def sweep():
    """Imported late, since timm and transformers take many seconds."""
    from benchmarks import sweep

    return sweep


def test_a_seeded_share_matches_pytorch(sweep):
    names = sweep.choose(["transformers/qwen3_moe", "transformers/mixtral", "timm/mlp_mixer"], 0.7)
    outcomes = {name: sweep.outcome_of(name, seconds=200) for name in names}
    assert outcomes == dict.fromkeys(names, sweep.Outcome(sweep.MATCHES)) and len(names) == 2
    assert sweep.outcome_of(names[0], seconds=0).causes == ("ran out of time",)


def test_refusals_are_grouped_by_cause(sweep):
    def refused(*problems):
        listed = "".join(f"\n  {problem}\n    at model.py:7: f(x)" for problem in problems)
        error = wgvk.errors.UnsupportedError(f"wgvk cannot run this model, which uses:{listed}")
        return sweep.Outcome(sweep.REFUSED, sweep.causes_of(error))

    outcomes = {
        "timm/a": refused("aten.f: not float32[2, 3]", "aten.g"),
        "timm/b": refused("aten.f: not float32[5]"),
        "timm/c": sweep.Outcome(sweep.MATCHES),
        "timm/d": sweep.Outcome(sweep.NOT_EXPORTED, ("a guard",)),
    }
    assert sweep.summary(outcomes).splitlines() == [
        "timm: 1 of 3 match; 1 not exported; 2 refused",
        "   2 refused: aten.f: not float32_",
        "       timm/a, timm/b",
        "   1 refused: aten.g",
        "       timm/a",
    ]
