"""A column's name is only a name, and a term means the same on any rows. All data are simulated."""

import functools
import pickle
import re

import formulaic
import numpy as np
import pandas as pd
import pytest
from conftest import HERE, reference
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import misspec as ms
from misspec.formula import quantiles
from misspec.formula.parser import parse_formula


def simulated(n=240):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(5, 2, n).round(3), "z": rng.integers(1, 60, n)})
    data = data.assign(g=rng.choice(list("abc"), n), b=rng.integers(2, size=n), t=rng.uniform(1, 2, n))
    data["count"] = rng.poisson(data.t * np.exp(0.2 * data.x)) * (rng.random(n) < 0.7)
    return data.assign(y=1 + 0.5 * data.x + (data.g == "b") + rng.normal(size=n))


DATA = simulated()


def case(name):
    return pd.read_csv(next((HERE / "cases").glob(f"{name}_*.csv")))


def gaussian(formula, data=DATA, **options):
    return ms.fit(formula, data, "gaussian", **options)


def in_files(data, place):
    data[:70].to_csv(place / "0.csv", index=False)
    data[70:].to_csv(place / "1.csv", index=False)
    return place


@pytest.fixture(params=["table", "file", "folder"])
def stored(request, tmp_path):
    def store(data):
        if request.param == "file":
            data.to_csv(tmp_path / "data.csv", index=False)
            return tmp_path / "data.csv"
        return data if request.param == "table" else in_files(data, tmp_path)

    return store


# Names

AWKWARD = [
    *(
        "",
        " ",
        "0",
        "1",
        ".",
        "`",
        "``",
        "`x`",
        "'",
        '"',
        "\\",
        "a\\",
        "\n",
        "~",
        "a | b",
        "{",
        "(",
        "%in%",
        "#",
    ),
    *(
        "Intercept",
        "log_sigma",
        "C",
        "I",
        "Q",
        "np",
        "log",
        "center",
        "Sum",
        "float",
        "class",
        "True",
        "args",
    ),
    *("\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}", "m\N{SUPERSCRIPT TWO}", "m2", "dose 1", "dose_1"),
    *("factor_0", "factor_1", "column_0", "column__1", "np.pi", "(position)", "position", "group", "x0", "y"),
]
SPELT_OUT = "log(<y> + 9) ~ <x> * <b> + scale(<z>) + I(center(<z>) * np.log(<t> * np.pi)) + C(<g>, Sum)"


def numbers_with_names(names):
    new = dict(zip("yxzgbt", names, strict=True))
    data = DATA[list(new)].rename(columns=new)
    quoted = {old: "`" + name.replace("`", "``") + "`" for old, name in new.items()}
    found = []
    for template in (SPELT_OUT, "<y> ~ ."):
        fit = gaussian(re.sub("<(.)>", lambda match: quoted[match[1]], template), data)
        effects = ms.marginal_effects(fit, at={new["b"]: 1})
        found += [fit.params, fit.se, effects.params, effects.se, np.ravel(fit.predict(data[:4]))]
        assert fit.params.index.is_unique
        found.append([ms.compare(fit, gaussian(f"{quoted['y']} ~ 1", data)).pvalue])
    return np.concatenate(found)


@functools.cache
def numbers_with_plain_names():
    return numbers_with_names("yxzgbt")


def test_a_column_called_group_is_not_the_group_of_by(stored):
    def effects(name):
        stack = gaussian(f"y ~ log({name})", stored(DATA.rename(columns={"z": name})), by="b")
        return ms.marginal_effects(stack.fits["1"]).params

    assert_allclose(effects("group"), effects("z"))


@given(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), min_size=6, max_size=6, unique=True))
@example(["y", "a", "b", "g", "a:b", "g[T.b]"])
@example(["y", "Intercept", "`Intercept`", "g", "log_sigma", "scale(``Intercept``)"])
@settings(max_examples=15)
def test_renaming_columns_changes_no_number(names):
    assert_allclose(numbers_with_names(names), numbers_with_plain_names(), rtol=1e-12)


@pytest.mark.parametrize("first", range(0, len(AWKWARD), 5))
def test_each_awkward_name_changes_no_number(first):
    names = (AWKWARD + AWKWARD)[first : first + 6]
    assert_allclose(numbers_with_names(names), numbers_with_plain_names(), rtol=1e-12)


@pytest.mark.parametrize(
    ("terms", "names", "plain"),
    [
        (".", (0, 1), "x + z"),
        ("I(`dose 1` * dose_1)", ("dose 1", "dose_1"), "I(x * z)"),
        ("scale(`change ($)`) + scale(`change (%)`)", ("change ($)", "change (%)"), "scale(x) + scale(z)"),
        ("log(`\N{MICRO SIGN}g`)", ("x", "\N{MICRO SIGN}g"), "log(z)"),
        ("log(m\N{SUPERSCRIPT TWO}) + I(m2)", ("m2", "m\N{SUPERSCRIPT TWO}"), "log(z) + x"),
        ("log(`class`)", ("x", "class"), "log(z)"),
        ("log(log) + np.square(np)", ("np", "log"), "log(z) + I(x**2)"),
        ("`log(z)` + log(z)", ("log(z)", "z"), "x + log(z)"),
        ("""Q("a'b") + log(Q('`'))""", ("a'b", "`"), "x + log(z)"),
    ],
)
def test_a_name_in_a_term_means_its_column(terms, names, plain):
    renamed = DATA[["x", "z", "y"]].set_axis([*names, "y"], axis=1)
    assert_allclose(gaussian(f"y ~ {terms}", renamed).params, gaussian(f"y ~ {plain}").params)


def test_only_a_name_that_another_parameter_has_is_shown_in_backticks():
    data = DATA.rename(columns={"x": "Intercept", "z": "my z"})
    fit = gaussian("y ~ Intercept + `my z` + log(`my z`)", data)
    assert fit.names == ("Intercept", "`Intercept`", "my z", "log(`my z`)", "log_sigma")


# Operators

OPERATORS = st.recursive(
    st.sampled_from("abcd"),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "+", "*", ":", "/", "%in%"]), inner)
        | st.builds("({} + e + {})**2".format, inner, inner)
    ),
    max_leaves=6,
)


@given(
    st.sampled_from(["", "0 + ", "-1 + "]), OPERATORS, st.sampled_from(["", " - a", " - 1", " + 1", " - b:a"])
)
def test_the_terms_are_formulaics(start, middle, end):
    text = f"y ~ {start}{middle}{end}"
    (terms,) = parse_formula(text, tuple("yabcde")).parts
    assert [":".join(f.expr for f in term) or "1" for term in terms] == [
        *map(str, formulaic.Formula(text).rhs)
    ]


@pytest.mark.parametrize(
    "terms",
    ["a * b:c / d", "a - -b + 0", "a %in% b * c - 0", "-a + b:(c + d)^2", "a:b / (c - 1) +- a:b", "(0 + a)"],
)
def test_operators_without_brackets_bind_as_formulaics(terms):
    (parsed,) = parse_formula(f"y ~ {terms}", tuple("yabcd")).parts
    expected = formulaic.Formula(f"y ~ {terms}").rhs
    assert [":".join(f.expr for f in term) or "1" for term in parsed] == [*map(str, expected)]


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        ("a b", r"an operator such as \+ is missing before b"),
        ("a +", "a term or a closing bracket is missing"),
        ("(a + b", "a term or a closing bracket is missing"),
        ("a + b)", r"\) is out of place"),
        ("a 0", "0 is out of place"),
        ("a ~ b", "~ is out of place"),
        ("a * 0", "0 is a bare number"),
        ("((a))**2", "would mean just a"),
        ("a + (a - 1)**2", "would mean just a"),
        ("(a - b)^2", "would mean just a"),
    ],
)
def test_a_misplaced_operator_is_named(terms, reason):
    with pytest.raises(ms.SpecificationError, match=reason):
        parse_formula(f"y ~ {terms}", tuple("yab"))


@pytest.mark.parametrize("levels", ["[]", "['a']"])
def test_too_few_levels_do_not_drop_the_term(levels):
    with pytest.raises(ms.SpecificationError, match="levels must list every value"):
        gaussian(f"y ~ x + C(g, levels={levels})")


def test_one_module_imports_formulaic():
    source = HERE.parent / "src"
    importing = re.compile(r"^\s*(lazy )?(from|import) formulaic", re.M)
    assert [p.name for p in source.rglob("*.py") if importing.search(p.read_text("utf-8"))] == [
        "formulaic_api.py"
    ]


def test_too_many_columns_are_refused_before_any_is_read():
    unreadable = dict.fromkeys(map("x{}".format, range(20_000)), None)
    for terms in (".", ".**2", " + ".join(list(unreadable)[:6000])):
        with pytest.raises(ms.LimitError, match="the limit is 5,000"):
            gaussian(f"y ~ {terms}", {"y": DATA.y} | unreadable)


def test_a_long_design_of_thousands_of_dummies_is_pointed_to_absorb():
    rows = np.arange(500_000)
    with pytest.raises(ms.LimitError, match=r"4,500 columns.*absorb"):
        gaussian("y ~ C(g)", {"y": np.sin(rows), "g": rows % 4500})


# Conditions and dates


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I(b & (z > 30))", (DATA.b == 1) & (DATA.z > 30)),
        ("I(~b)", 1 - DATA.b),
        ("I(not b or 20 < z <= 30)", (DATA.b == 0) | DATA.z.between(21, 30)),
        ("I((z > 30) - (x > 5))", 1 * (DATA.z > 30) - 1 * (DATA.x > 5)),
        ("I(-(z > 30))", -1 * (DATA.z > 30)),
        ("exp(z > 30)", np.exp(1.0 * (DATA.z > 30))),
        ("I(z.astype(int) ** 12)", (1.0 * DATA.z) ** 12),
    ],
)
def test_conditions_mean_the_same_from_every_source(term, values, stored):
    expected = gaussian("y ~ v", DATA.assign(v=values)).params
    assert_allclose(gaussian(f"y ~ {term}", stored(DATA)).params, expected)


def test_a_number_is_not_taken_for_a_condition():
    with pytest.raises(ms.SpecificationError, match="Put each comparison in brackets"):
        gaussian("y ~ I(b & z > 30)")


def test_labels_keep_their_order_on_new_rows():
    data = DATA.assign(g=pd.Categorical(DATA.g, ["c", "b", "a"], ordered=True))
    fit = gaussian("y ~ I(g > 'b') + I(g.cat.codes)", data)
    assert_allclose(fit.predict({"g": DATA.g[:2].tolist()}), fit.predict()[:2])


@pytest.mark.parametrize(
    "formula", ["y ~ I(k)", "k ~ x", "y ~ log(k) + I(k == 2)", "y ~ poly(k, 2)", "y ~ k.isin([1, 5])"]
)
def test_value_labels_are_their_codes_where_a_number_is_needed(formula, tmp_path):
    data = DATA.assign(k=np.resize([1, 2, 5], len(DATA)))
    data.to_stata(path := tmp_path / "data.dta", value_labels={"k": {1: "low", 2: "mid", 5: "high"}})
    labelled, plain = (gaussian(formula, source, offset="k / 2") for source in (path, data))
    assert_allclose(labelled.params, plain.params)
    assert_allclose(labelled.predict(path), plain.predict())


def dated():
    return case("r49").assign(day=lambda data: pd.to_datetime(data.day))


def timed(zone=None):
    data = dated()
    return data.assign(day=(data.day + pd.to_timedelta(data.index % 3, "h")).dt.tz_localize(zone))


@pytest.mark.parametrize(
    "expression",
    [
        *("day.dt.month", "day.dt.day_of_week", "day.dt.hour", "day.dt.day_name()", "day.dt.quarter > 1"),
        "day.between('2021-02-01', '2021-03-04', inclusive='left')",
        *("day.dt.strftime('%Y-%m-%d') == '2021-02-02'", "day.dt.normalize() > '2021-02-02'"),
    ],
)
def test_the_calendar_is_that_of_pandas(expression, stored):
    data = timed()
    fit = gaussian(f"y ~ day + C({expression})", stored(data))
    expected = gaussian("y ~ day + C(v)", data.assign(v=eval(expression, {"day": data.day})))
    assert_allclose(fit.params, expected.params, rtol=1e-6)
    assert_allclose(fit.predict(data[:3]), expected.predict()[:3], rtol=1e-6)


@pytest.mark.parametrize("cluster", [None, "day"])
@pytest.mark.parametrize("kinds", [[], [str], ["category"], [str, "category"]], ids=str)
def test_the_hour_of_another_zone_is_refused(kinds, cluster):
    zoned = timed("Asia/Tokyo")
    for kind in kinds:
        zoned = zoned.astype({"day": kind})
    with pytest.raises(ms.DataError, match=r"tz_localize|category of \d+ dates"):
        ms.fit("y ~ I(day.dt.hour)", zoned, "gaussian", cluster=cluster)
    with pytest.raises(ms.DataError, match=r"tz_localize|category of \d+ dates"):
        ms.fit("y ~ I(day.dt.hour)", timed(), "gaussian", cluster=cluster).predict(zoned)


@pytest.mark.parametrize("unit", [1, 0.1])
def test_rounding_errors_make_no_levels(unit, stored):
    exact = DATA.assign(k=((DATA.z % 4 + 1) * unit).round(1))
    rough = exact.assign(k=exact.k * np.where(DATA.b, 0.1 * 3 / 0.3, 1))
    fit, expected = gaussian("y ~ C(k)", stored(rough)), gaussian("y ~ C(k)", exact)
    assert_allclose(fit.params, expected.params)
    assert_allclose(fit.predict(rough), expected.predict())
    assert_allclose(expected.predict(rough), expected.predict())


@pytest.mark.parametrize(("g", "b"), [("c", 1), ("a", 0), ("a", 1)])
def test_a_cell_that_is_empty_in_part_of_the_rows_is_named(g, b):
    is_in_cell, message = (DATA.g == g) & (DATA.b == b), rf"about g = {g} with C\(b\) = {b}, as.*Merge levels"
    grouped = DATA.assign(half=DATA.z > 30)[~is_in_cell | (DATA.z > 30)]
    with pytest.raises(ms.IdentificationError, match=message):
        gaussian("y ~ x + g * C(b)", grouped, by="half")
    with pytest.raises(ms.IdentificationError, match=message):
        ms.fit("k ~ x + g * C(b) | x", DATA.assign(k=DATA["count"] * ~is_in_cell), "hurdle_poisson")


def test_a_parameter_that_is_shown_in_backticks_is_written_so():
    fit = gaussian("y ~ x + Intercept", DATA.rename(columns={"z": "Intercept"}))
    difference = fit.params["`Intercept`"] - fit.params["Intercept"]
    assert ms.delta(fit, "`Intercept` - Intercept").params.item() == pytest.approx(difference)


def test_a_trend_can_start_at_a_date():
    terms = ("day.clip('2021-03-01')", "day.clip(18687)")
    written, in_days = (ms.marginal_effects(gaussian(f"y ~ {term}", dated())) for term in terms)
    assert_allclose(written.params, in_days.params)


def test_a_date_is_a_trend_in_days(stored):
    assert gaussian("y ~ x + day", stored(dated())).params["x"] == pytest.approx(0.5816513)  # R's lm


@pytest.mark.parametrize(
    ("terms", "in_days"),
    [
        ("day + I(day >= '2021-03-01')", "day + I(day >= 18687)"),
        ("day + C(day < '2021-03-01 12:00')", "day + C(day < 18687.5)"),
        (
            "I(day - '2021-01-01') + day.isin(['2021-01-05', '2021-02-01'])",
            "I(day - 18628) + day.isin([18632, 18659])",
        ),
        ("bs(day, knots=['2021-03-01'])", "bs(day, knots=[18687])"),
        ("I(day) + C(day % 7)", "day + C(day % 7)"),
    ],
)
def test_a_date_can_be_written_in_a_term_and_asked_for(terms, in_days, stored):
    fit = gaussian(f"y ~ {terms}", stored(dated()))
    plain = gaussian(f"y ~ {in_days}", dated().assign(day=18628 + np.arange(200)))
    assert_allclose(fit.params, plain.params)
    expected = plain.predict({"day": [18690]})
    for day in ("2021-03-04", pd.Timestamp("2021-03-04"), np.datetime64("2021-03-04")):
        assert_allclose(fit.predict({"day": day}), expected)
        assert_allclose(fit.predict(at={"day": day})[:1], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gaussian("y ~ day + C(day % 7)", dated()), r"write I\(day\)"),
        (lambda: gaussian("y ~ I(day > '1/2/2021')", dated()), "YYYY-MM-DD"),
        (lambda: gaussian("y ~ C(day % 7)", timed()), r"write day\.dt\.day_of_week"),
        (lambda: gaussian("y ~ I((day + 3) % 7 == 0)", timed()), "times of day"),
        (lambda: gaussian("y ~ I((day - day).dt.days)", dated()), "already a number of days"),
        (lambda: gaussian("y ~ C(z.dt.month)"), "must follow a column of dates"),
        (lambda: gaussian("y ~ C(day.dt.hour)", timed("Asia/Tokyo")), "tz_localize"),
        (lambda: gaussian("y ~ x.between('2021-01-01', '2021-02-01')"), "x holds numbers"),
        (lambda: gaussian("y ~ I(x > '2021-01-01')", dated()), "x holds numbers"),
        (lambda: gaussian("y ~ day", dated()).predict(at={"day": "March"}), "YYYY-MM-DD"),
        (lambda: gaussian("y ~ x").predict(at={"x": "2021-01-01"}), "x held numbers"),
        (lambda: gaussian("y ~ x").predict({"x": "2021-01-01"}), "x did not hold dates"),
    ],
)
def test_a_date_that_could_be_misread_is_refused(call, message):
    with pytest.raises(ms.MisspecError, match=message):
        call()


# Transforms


def wrapped(pattern, inner):
    return pattern.replace("@", inner)


NUMBERS = st.recursive(
    st.sampled_from(["x", "z", "log(t)"]),
    lambda inner: st.builds(
        wrapped,
        st.sampled_from(["center(@)", "scale(@)", "standardize(@ * t)", "(center(@) * center(@))"]),
        inner,
    ),
    max_leaves=3,
)
BASES = ["I(@)", "poly(@, 2)", "bs(@, df=4)", "ns(@, df=3)", "cr(@, df=3, constraints='center')"]
TERMS = st.builds(wrapped, st.sampled_from([*BASES, "C(center(@) > 0)"]), NUMBERS)
PARTS = st.builds("{}{}".format, TERMS, st.sampled_from(["", " * g", ":b", " + C(g, contr.sum)"]))


@given(
    PARTS, st.none() | TERMS, st.sampled_from([None, "log(t)", "scale(x) / 9"]), st.booleans(), st.randoms()
)
def test_predictions_on_some_fitted_rows_are_their_fitted_values(
    tmp_path_factory, first, second, offset, is_streamed, random
):
    data = in_files(DATA, tmp_path_factory.mktemp("parts")) if is_streamed else DATA
    formula, family = (
        (f"count ~ {first} | {second}", "hurdle_poisson") if second else (f"count ~ {first}", "poisson")
    )
    fit = ms.fit(formula, data, family, offset=offset, cov="sandwich")
    rows = random.sample(range(len(DATA)), random.choice([1, 2, 30]))
    assert_allclose(fit.predict(DATA.iloc[rows]), fit.predict().iloc[rows], rtol=1e-7)


def test_a_transform_that_is_called_twice_remembers_both_times():
    twice, once = gaussian("y ~ x + I(center(x) * center(x))"), gaussian("y ~ x + I(center(x) ** 2)")
    stored_away = pickle.loads(pickle.dumps(twice))
    assert_allclose(stored_away.predict({"x": [7.0, 9.0]}), once.predict({"x": [7.0, 9.0]}))


@pytest.mark.parametrize(
    "terms",
    [
        *(
            "0 + cr(x, df=4)",
            "0 + cc(x, df=4)",
            "cr(z, df=3, constraints='center')",
            "0 + cs(x, knots=[4, 6])",
        ),
        *("bs(x, df=5, include_intercept=True)", "bs(x, df=3, degree=0)", "poly(x, 2, raw=True)"),
        *("bs(x, 4, lower_bound=2, upper_bound=8, extrapolation='clip')", "scale(x, center=False)"),
    ],
)
def test_transforms_have_formulaics_columns(terms):
    design = formulaic.model_matrix(terms, DATA, context={})
    expected = pd.Series(np.linalg.lstsq(design, DATA.y)[0], design.columns)
    assert gaussian(f"y ~ {terms}").params.iloc[:-1].to_dict() == pytest.approx(expected.to_dict(), rel=1e-9)


@pytest.mark.parametrize(("terms", "expected"), reference("splines").items())
def test_splines_equal_rs_within_and_past_their_knots(terms, expected):
    fit = gaussian(f"y ~ {terms}", case("r47").assign(floored=lambda data: data.x.clip(0)))
    at = np.array([-6, -1, 0.3, 2, 5])
    assert_allclose(fit.params.iloc[:-1], expected["params"], rtol=1e-8)
    assert_allclose(
        fit.predict({"x": at, "floored": at.clip(0)}).estimate, expected["predictions"], rtol=1e-8
    )


def test_a_rise_may_pass_the_last_knot():
    effects = ms.marginal_effects(gaussian("y ~ bs(x, df=4)", case("r47")), {"x": 0.1})
    assert effects.params.item() == pytest.approx(0.05528022)  # R


@pytest.mark.parametrize("most_tallied", [1, 1000])
@given(st.lists(st.tuples(st.floats(-1e150, 1e150), st.integers(1, 3)), min_size=2, max_size=30))
@settings(max_examples=15)
def test_quantiles_of_parts_with_counts_are_exact(most_tallied, pairs):
    values, counts = np.transpose(pairs)

    def total(function):
        return function(values[:1], counts[:1]) + function(values[1:], counts[1:])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantiles, "MOST_TALLIED", most_tallied)
        found = quantiles.quantiles(total, 3)
    expected = np.quantile(np.repeat(values, counts.astype(int)), np.arange(4) / 3)
    assert_allclose(found, expected, atol=1e-13 * np.abs(values).max())


def test_frequency_weights_may_stand_for_any_number_of_rows():
    many = gaussian("y ~ ns(center(x), df=1)", DATA.assign(n=10**9), freq_weights="n")
    assert_allclose(many.params, gaussian("y ~ ns(center(x), df=1)").params)


@pytest.mark.parametrize(
    "term",
    [
        *("x.rank()", "x.cumsum()", "np.sort(x)", "x.groupby(g).transform('mean')", "center(x / x.size)"),
        *(
            "x.clip(upper=x.quantile(0.99))",
            "I(x * np.arange(240))",
            "g.map(g.value_counts())",
            "z.duplicated()",
        ),
    ],
)
def test_any_step_that_reads_other_rows_is_found(term):
    with pytest.raises(ms.InferenceError, match="may depend on other rows"):
        gaussian(f"y ~ {term}").predict(DATA)


# Slopes


def test_the_slope_through_the_log_of_an_income_with_zeros():
    effects = ms.marginal_effects(gaussian("y ~ log(income + 1)", case("r38")))
    assert effects.params["income"] == pytest.approx(0.03750541)


SMOOTH = (
    "cbrt square reciprocal exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh arctan arcsinh arccosh"
)


@pytest.mark.parametrize(
    "terms",
    [
        *(f"np.{name}(t + 0.6)" for name in [*SMOOTH.split(), "radians", "degrees"]),
        *(f"np.{name}(t / 3)" for name in ("arcsin", "arccos", "arctanh")),
        *(
            f"np.{name}(t, 3 - t)"
            for name in ["power", "divide", "hypot", "arctan2", "logaddexp", "maximum", "minimum"]
        ),
        *(
            "exp10(-t):g",
            "sqrt(t) * scale(t * z)",
            "abs(t - 1.5)",
            "t.clip(upper=1.5)",
            "np.clip(t, 1.2, 1.7)",
        ),
        *("np.where(t > 1.5, t**2, -t)", "t.where(b == 1, 0)", "t.mask(g == 'a', 2 * t)", "I(t % 0.3)"),
        *(
            "np.select([t > 1.7, t > 1.3], [t, exp(t)])",
            "np.interp(t, [1.2, 1.5, 1.8], [0, 2, 1])",
            "t:C(t > 1.5)",
        ),
        *(
            "poly(t, 3)",
            "poly(t, 2)[:, 1]",
            "scale(poly(t, 2, raw=True))",
            "bs(t, df=4, degree=1)",
            "cc(t, df=4)",
        ),
        *(
            "ns(log(t), df=3, lower_bound=0.2)",
            "bs(t, lower_bound=1.2, extrapolation='clip')",
            "t.astype(float)",
        ),
    ],
)
def test_a_slope_is_the_limit_of_a_small_change(terms):
    fit = gaussian(f"y ~ {terms}", cov="sandwich")
    below, above = (
        fit.predict(DATA.assign(t=DATA.t + h), average=True).estimate.item() for h in (-1e-6, 1e-6)
    )
    assert ms.marginal_effects(fit, {"t": "slope"}).params["t"] == pytest.approx(
        (above - below) / 2e-6, rel=1e-5
    )


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
@pytest.mark.parametrize(
    ("term", "derivative"),
    [
        ("log(v + 1)", lambda v: 1 / (v + 1)),
        ("sqrt(v + 1e-9)", lambda v: 0.5 / np.sqrt(v + 1e-9)),
        ("I(1 / (v + 0.001))", lambda v: -1 / (v + 0.001) ** 2),
        ("I(v**1.5)", lambda v: 1.5 * np.sqrt(v)),
        ("I(v * sqrt(v))", lambda v: 1.5 * np.sqrt(v)),
        ("np.where(v > 0, v**2 * log(v), 0)", lambda v: v * (2 * np.log(v + (v == 0)) + 1)),
    ],
)
def test_a_slope_is_exact_whatever_the_units_and_skew(term, derivative, unit):
    data = DATA.assign(v=DATA.b * np.exp(2 * DATA.x) * unit)
    fit = gaussian(f"y ~ {term}", data)
    expected = fit.params.iloc[1] * derivative(data.v).mean()
    assert ms.marginal_effects(fit, {"v": "slope"}).params["v"] == pytest.approx(expected, rel=1e-8, abs=0)


@pytest.mark.parametrize(
    "term", ["np.maximum(z - 30, 0)", "I((z - 30) * (z > 30))", "np.where(z < 30, 0, z - 30)"]
)
def test_at_a_kink_the_slope_is_the_mean_of_both_sides(term):
    fit = gaussian(f"y ~ {term}")
    expected = fit.params.iloc[1] * np.heaviside(DATA.z - 30, 0.5).mean()
    assert (DATA.z == 30).any()
    assert ms.marginal_effects(fit, {"z": "slope"}).params["z"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "term", ["sqrt(z - 1)", "I(z // 10)", "C(z > 30)", "z.map(np.sqrt)", "bs(z, knots=[30] * 4)"]
)
def test_a_slope_that_does_not_exist_or_is_not_known_is_refused(term):
    with pytest.raises(ms.SpecificationError, match="Ask for a change instead"):
        ms.marginal_effects(gaussian(f"y ~ {term}"), {"z": "slope"})


# Redundant columns


def test_an_empty_cell_is_dropped_and_never_predicted(stored):
    data = case("r43")
    fit = gaussian("y ~ x + g * h", stored(data))
    assert fit.params["x"] == pytest.approx(0.5689151)  # R's lm
    assert any(note.startswith("Dropped g[T.b]:h[T.w], which") for note in fit.notes)
    assert_allclose(fit.predict(data), fit.predict())
    assert ms.marginal_effects(fit, "x").params["x"] == pytest.approx(fit.params["x"])
    assert np.isfinite(ms.marginal_effects(fit, {"g": ["a", "c"]}).se).all()
    for ask in (
        lambda: fit.predict({"x": 0, "g": "b", "h": "w"}),
        lambda: fit.predict(at={"g": "b"}, average=True),
        lambda: ms.marginal_effects(fit, "h"),
    ):
        with pytest.raises(ms.InferenceError, match=r"it needs g\[T.b\]:h\[T.w\]"):
            ask()


@given(
    st.sets(st.integers(0, 11), min_size=1, max_size=3),
    st.sampled_from(["g * C(k)", "g / C(k)", "0 + g:C(k)", "C(g, Sum) * C(k, Helmert)"]),
)
@settings(max_examples=15)
def test_whichever_cells_are_empty_only_the_others_are_predicted(empty, terms):
    cells = DATA.assign(g=np.resize(list("abc"), len(DATA)), k=np.arange(len(DATA)) // 3 % 4)
    data = cells[~np.isin(np.arange(len(cells)) % 12, list(empty))]
    fit = gaussian(f"y ~ {terms}", data)
    assert_allclose(fit.predict(data).estimate, data.groupby(["g", "k"]).y.transform("mean"))
    for cell in empty:
        with pytest.raises(
            (ms.InferenceError, ms.DataError), match=r"cannot be estimated|not one of its levels"
        ):
            fit.predict(cells[cell : cell + 1])


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_slope_that_a_group_does_not_show_is_refused(unit):
    data = DATA.assign(x=np.where(DATA.g == "a", 3, DATA.x) * unit)
    fit = gaussian("y ~ g * x", data)
    assert_allclose(fit.predict(data), fit.predict())
    alone = gaussian("y ~ x", data[data.g == "c"]).params["x"]
    assert ms.marginal_effects(fit, "x", at={"g": "c"}).params["x"] == pytest.approx(alone, rel=1e-7, abs=0)
    with pytest.raises(ms.InferenceError, match="The slope of x cannot be estimated"):
        ms.marginal_effects(fit, "x")


@pytest.mark.parametrize("spline", ["bs(v, df=7)", "ns(v, df=5)"])
@pytest.mark.parametrize("values", [DATA.x.clip(lower=5), DATA.x.clip(upper=5)])
def test_knots_tied_at_a_bound_lose_their_columns_and_nothing_else(spline, values):
    fit = gaussian(f"y ~ {spline}", DATA.assign(v=values))
    placed = np.quantile(values, np.arange(1, 5) / 5)
    untied = gaussian(f"y ~ {spline[:2]}(v, knots={placed[placed != 5].tolist()})", DATA.assign(v=values))
    assert len(fit.names) == len(untied.names)
    assert_allclose(
        fit.predict({"v": [-3, 4, 5, 6, 13]}), untied.predict({"v": [-3, 4, 5, 6, 13]}), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("terms", "spanned"),
    [
        ("C(z // 20) + C(z // 10)", "C(z // 20)"),
        ("C(z) + z", "z"),
        ("x + bs(x, df=4)", "x"),
        ("g * b + I(1 - b)", "I(1 - b)"),
    ],
)
def test_a_whole_term_that_others_span_is_refused(terms, spanned, stored):
    with pytest.raises(ms.IdentificationError, match=re.escape(f"Remove {spanned}, which adds nothing")):
        gaussian(f"y ~ {terms}", stored(DATA))


@pytest.mark.parametrize("time", ["2024-01-01 00:00+09:00", pd.Timestamp("2024-01-01", tz="Asia/Tokyo")])
def test_the_hour_of_another_zone_is_refused_as_a_setting(time):
    fit = ms.fit("y ~ I(day.dt.hour)", timed(), "gaussian")
    with pytest.raises(ms.DataError, match="tz_localize"):
        fit.predict(at={"day": time})
    assert_allclose(fit.predict(at={"day": "2024-01-01 00:00"})["estimate"], fit.params["Intercept"])
