import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from misspec.errors import SpecificationError
from misspec.inference.hypotheses.parsing import (
    MAX_CHARACTERS,
    MAX_NESTING,
    parse_expression,
    parse_hypothesis,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

NAMES = [
    *["a", "b", "x", "g[T.b]", "a:b", "C(plan, levels=['a', 'b'])[T.b]", "I(x ** 2)", "log(x)", "g[T.a, b]"],
    *["g[T.<=5]", "1|2", "zero:x", "young.age", "lag+1", "lag-1", "my col", "2:x", "b[0,1]", "größe", "年齢"],
    *["exp", "(Intercept)", "I(`my col` + 1)", "g[T.a;b=c]", "a b"],
]


def rows(text, names=("a", "b", "c")):
    """Each linear restriction as its coefficients, then its right-hand side."""
    zero = np.zeros(len(names))
    restrictions = parse_hypothesis(text, names)
    assert all(restriction.is_linear for restriction in restrictions)
    return [[*restriction.gradient(zero), -restriction.value(zero)] for restriction in restrictions]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", [[1, 0, 0, 0]]),
        ("a = b = 0", [[1, -1, 0, 0], [0, 1, 0, 0]]),
        ("a == b == 1", [[1, -1, 0, 0], [0, 1, 0, 1]]),
        ("a = -b", [[1, 1, 0, 0]]),
        ("a = \N{MINUS SIGN}1e\N{MINUS SIGN}1", [[1, 0, 0, -0.1]]),
        ("2*a + b = 1e-3", [[2, 1, 0, 1e-3]]),
        ("a, b = .5;\n c = 2.", [[1, 0, 0, 0], [0, 1, 0, 0.5], [0, 0, 1, 2]]),
        ("(a + b)/2 = c*3 - 1", [[0.5, 0.5, -3, -1]]),
        ("a - b - c", [[1, -1, -1, 0]]),
        ("a -\n b", [[1, -1, 0, 0]]),
        ("a / 2 / 4 * 16", [[2, 0, 0, 0]]),
        ("a = -2^2", [[1, 0, 0, -4]]),
        ("a = 2**3^2", [[1, 0, 0, 512]]),
        ("2^-1*a = +sqrt(9)", [[0.5, 0, 0, 3]]),
    ],
)
def test_linear_restrictions(text, expected):
    assert rows(text) == expected


def test_text_of_each_restriction():
    restrictions = parse_hypothesis(" a==b=0;g[T.b], 2*a +\n  b=1", NAMES)
    assert [each.text for each in restrictions] == ["a = b", "b = 0", "g[T.b] = 0", "2*a + b = 1"]


@pytest.mark.parametrize("text", ["a / b = 1", "exp(a) = 2", "a*b", "a^2", "2^a", "1/a", "a = b*(1 + a)"])
def test_nonlinear(text):
    assert not parse_hypothesis(text, NAMES)[0].is_linear


@pytest.mark.parametrize("name", NAMES)
def test_any_name_works_bare_and_quoted(name):
    unit = np.eye(len(NAMES) + 1)[NAMES.index(name)]
    assert_array_equal(rows(f"{name},2*{name}=0;-`{name}`", NAMES), [unit, 2 * unit, -unit])


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("I(x**2)", "I(x ** 2)"),
        ("`I(x**2)`", "I(x ** 2)"),
        ('C(plan,levels=["a","b"]) [T.b]', "C(plan, levels=['a', 'b'])[T.b]"),
        ("a : b", "a:b"),
        ("my   col", "my col"),
        ("b[0, 1]", "b[0,1]"),
        ("gro\N{COMBINING DIAERESIS}ße", "größe"),
    ],
)
def test_names_as_people_type_them(typed, name):
    assert parse_expression(typed, NAMES).value(np.arange(len(NAMES))) == NAMES.index(name)


def test_close_readings_that_are_told_apart():
    assert rows("g[a, b], g[a,b]", ["g[a,b]", "g[a, b]"]) == [[0, 1, 0], [1, 0, 0]]
    assert rows("`a-b`, `a`-b", ["a", "b", "a-b"]) == [[0, 0, 1, 0], [1, -1, 0, 0]]
    assert rows("`1` = 1.0", ["1"]) == [[1, 1]]
    assert rows("lag-10, lag-1.5", ["lag", "lag-1"]) == [[1, 0, 10], [1, 0, 1.5]]
    assert parse_expression("log(x)", ["x", "log(x)"]).value([1, 7]) == 7
    assert parse_expression("log(`x`)", ["x", "log(x)"]).value([1, 7]) == 0


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a-b = 0", ["a", "b", "a-b"]),
        ("a - b", ["a", "b", "a-b"]),
        ("a-b-c", ["a", "c", "a-b", "b-c"]),
        ("a = 1", ["a", "1"]),
        ("lag+1", ["lag", "lag+1"]),
        ("a, b", ["a", "b", "a, b"]),
        ("-1:x", ["1:x", "-1:x"]),
        ("g[a , b]", ["g[a,b]", "g[a, b]"]),
        ("log(a)-log(b)", ["a", "b", "log(a)-log(b)"]),
    ],
)
def test_two_readings_are_refused(text, names):
    with pytest.raises(SpecificationError, match=r"two ways.*backticks") as caught:
        parse_hypothesis(text, names)
    assert repr(names[-1]) in str(caught.value).partition("These fit")[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g[T.B] = 0", r"no parameter 'g\[T.B\]'. Did you mean 'g\[T.b\]'"),
        ("a = zero:z + 1", "no parameter 'zero:z'. Did you mean 'zero:x'"),
        ("a:bb", "no parameter 'a:bb'. Did you mean 'a:b'"),
        ("`mycol`", "Did you mean 'my col'"),
        ("2:z", "no parameter '2:z'"),
        ("ab", "no parameter 'ab'"),
        ("sin(a)", "functions are exp, log"),
        ("2a", r"as in 2\*a"),
        ("2 a", "operator is missing"),
        *[(f"a {sign} b", "Inequalities") for sign in ["<", ">=", "!=", "≤", "=>"]],
        *[(text, "empty") for text in ["", " \n", None]],
        *[(text, "any parameter") for text in ["1 = 1", "a, 5", "a = a", "0*a = 1", "a = 1 = 2"]],
        *[(text, "undefined") for text in ["a/0", "a = log(-1)", "a = 1e999", "a*b = 1/0"]],
        *[(text, "parentheses") for text in ["(a", "a)", "(a = b)", "log(a, b)"]],
        *[(text, "between digits") for text in ["a = 0,5", "a + 0,5*b = 1", "a = 1,000"]],
        ("a =", "ends too early"),
        ("a,,b", "missing before ',b'"),
        ("`a = 0", "backtick is unmatched"),
        ("a = 1\n-b = 0", "may continue"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(SpecificationError, match=message):
        parse_hypothesis(text, NAMES)


@pytest.mark.parametrize("text", ["a = b", "a, b"])
def test_a_quantity_is_not_a_hypothesis(text):
    with pytest.raises(SpecificationError, match="one quantity"):
        parse_expression(text, NAMES)


def test_limits():
    for text in ["(" * 2000 + "a" + ")" * 2000, "-" * 2000 + "a", "a^" * 2000 + "a", "exp(" * 2000 + "a"]:
        with pytest.raises(SpecificationError, match="nested"):
            parse_hypothesis(text, NAMES)
    with pytest.raises(SpecificationError, match="limit"):
        parse_hypothesis("a+" * MAX_CHARACTERS + "a", NAMES)
    with pytest.raises(SpecificationError, match="two ways"):
        parse_hypothesis("a-" * 2000 + "a", ["a", "a-a"])
    assert rows("(" * MAX_NESTING + "a" + ")" * MAX_NESTING) == [[1, 0, 0, 0]]
    assert rows("+".join("a" * 3000)) == [[3000, 0, 0, 0]]


def test_many_draws_at_once():
    draws = np.random.default_rng(0).normal(size=(4, 5, 2))
    assert_array_equal(parse_expression("a / b", ["a", "b"]).value(draws), draws[..., 0] / draws[..., 1])
    assert not np.shares_memory(parse_expression("a", ["a", "b"]).value(draws), draws)


def test_edges_of_the_domain():
    assert np.isnan(parse_expression("log(a)", ["a"]).value([-1]))
    assert_array_equal(parse_expression("a^2 + sqrt(b)", ["a", "b"]).gradient([-3, 0]), [-6, np.inf])


PIECES = [*NAMES, *"+-*/^()=,;`<. \n", "**", "==", "0", "1", "1e9", "log(", "logit("]


@seeded
@given(st.text(max_size=20) | st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_gives_expressions_or_a_specification_error(text):
    try:
        restrictions = parse_hypothesis(text, NAMES)
    except SpecificationError:
        return
    for restriction in restrictions:
        assert restriction.gradient(np.ones(len(NAMES))).shape == (len(NAMES),)
        assert parse_hypothesis(restriction.text, NAMES) == (restriction,)


# Generated expressions are (text, precedence, values). The values are at POINT, moved by a tiny imaginary
# step in each parameter in turn, so they hold the value and the gradient.
POINT = np.random.default_rng(1).uniform(0.2, 0.8, len(NAMES))
STEPPED = POINT + 1e-40j * np.eye(len(NAMES))
BINARY = {
    "+": (1, np.add),
    "-": (1, np.subtract),
    "*": (2, np.multiply),
    "/": (2, np.divide),
    "^": (4, np.power),
}
UNARY = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "logit": lambda x: np.log(x / (1 - x)),
}


def bracket(term, precedence):
    return term[0] if term[1] >= precedence else f"({term[0]})"


@np.errstate(all="ignore")
def combine(symbol, left, right, space):
    if symbol == "negate":
        return f"-{bracket(left, 3)}", 3, -left[2]
    if symbol in ("log", "sqrt", "logit", "^") and not 0.01 < left[2].real[0] < 0.99:
        return left
    if symbol in UNARY:
        text, precedence, values = f"{symbol}({left[0]})", 5, UNARY[symbol](left[2])
    else:
        precedence, function = BINARY[symbol]
        sides = bracket(left, precedence + (symbol == "^")), bracket(right, precedence + (symbol != "^"))
        text, values = f"{space}{symbol}{space}".join(sides), function(left[2], right[2])
    return (text, precedence, values) if 1e-3 < abs(values[0]) < 1e3 else left


LEAVES = [(name, 5, STEPPED[:, i]) for i, name in enumerate(NAMES) if name != "x"]
LEAVES += [(number, 5, np.full(len(NAMES), complex(number))) for number in ["2", "0.25", "3e-1"] * 3]
TERMS = st.recursive(
    st.sampled_from(LEAVES),
    lambda terms: st.builds(
        combine,
        st.sampled_from([*BINARY, *BINARY, *UNARY, "negate"]),
        terms,
        terms,
        st.sampled_from(["", " "]),
    ),
    max_leaves=12,
)


@seeded
@given(TERMS)
def test_generated_expressions_have_the_right_value_and_gradient(term):
    text, _, values = term
    assume(np.abs(values.imag).max() > 1e-50)
    expression = parse_expression(text, NAMES)
    assert_allclose(expression.value(POINT), values.real[0], rtol=1e-9)
    assert_allclose(expression.gradient(POINT), values.imag * 1e40, rtol=1e-8, atol=1e-9)
    if expression.is_linear:
        assert_allclose(expression.gradient(-3 * POINT), expression.gradient(POINT))
