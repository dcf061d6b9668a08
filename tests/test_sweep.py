"""The sweep over timm's and transformers' architectures."""

import pytest

import wgvk
from tests.support import python

pytestmark = pytest.mark.slow


def test_a_seeded_share_matches_pytorch():
    code = """
        from benchmarks import sweep
        sweep.main()
        print(*sweep.sweep(["timm/resnet"], seconds=0))
    """
    run = python(code, "--share", 0.7, "--jobs", 2, "/mixtral", "/albert", "/internlm3")
    assert "transformers: 2 of 2 match" in run.stdout, run.stdout + run.stderr
    assert "ran out of time" in run.stdout


def test_refusals_are_grouped_by_cause():
    from benchmarks import sweep  # timm and transformers take many seconds to import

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
