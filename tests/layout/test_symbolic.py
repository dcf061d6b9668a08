import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wgvk
from wgvk.layout.guards import check_guards, collecting_guards, require_equal
from wgvk.layout.symbolic import (
    Symbols,
    bounds,
    flatten,
    index_variable,
    maximum,
    minimum,
    recombine,
    substitute,
    surely_less,
    symbol,
    unflatten,
)

n, m = symbol("n", 1, 40), symbol("m", 1)
i, j = index_variable("i", n), index_variable("j", 4)
VARIABLES = {"n": n, "m": m, "i": i, "j": j}
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "min": (minimum, min),
    "max": (maximum, max),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
}

divisors = st.sampled_from([1, 2, 3, 4, 8, 12, "n", "m", ("*", 4, "n"), ("+", "m", 1)])
trees = st.recursive(
    st.sampled_from([*VARIABLES]) | st.integers(-9, 16),
    lambda tree: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), tree, tree)
        | st.tuples(st.sampled_from(["//", "%"]), tree, divisors)
    ),
    max_leaves=8,
)


def fold(tree, values, side):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][side](*(fold(branch, values, side) for branch in tree[1:]))
    return values.get(tree, tree)


@settings(max_examples=1500)
@given(trees, trees, st.integers(1, 40), st.integers(1, 99), st.integers(0, 39), st.integers(0, 3))
def test_simplifying_keeps_the_value(tree, other, n, m, i, j):
    values = {"n": n, "m": m, "i": i % n, "j": j}
    expression, want = fold(tree, VARIABLES, 0), fold(tree, values, 1)
    assert substitute(expression, values) == substitute(recombine(expression), values) == want
    assert bounds(expression)[0] <= want <= bounds(expression)[1]
    if surely_less(expression, fold(other, VARIABLES, 0)):
        assert want < fold(other, values, 1)


def test_a_reshape_and_its_inverse_cancel():
    sizes = (3, n, 5, m)
    position = index_variable("p", 15 * n * m)
    assert flatten(unflatten(position, sizes), sizes) == position
    assert unflatten(flatten((i, j), (n, 4)), (n, 4)) == (i, j)
    assert unflatten(flatten((j, i), (4, n)), (4, n)) == (j, i)


def test_a_comparison_that_cannot_be_decided_raises():
    assert n < 41
    with pytest.raises(NotImplementedError, match="dynamic size"):
        assert n < 20


def test_an_undecided_check_is_made_later():
    with collecting_guards() as guards:
        require_equal(n, m, "sizes differ")
    symbols = Symbols()
    symbols.update({"n": 3, "m": 3})
    check_guards(guards, symbols)
    symbols.update({"m": 4})
    with pytest.raises(wgvk.Error, match="sizes differ, where n = 3, m = 4"):
        check_guards(guards, symbols)
