"""A converted fit keeps the dependence between its rows, and finds them in data that have changed."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.discrete.truncated_model import TruncatedLFPoisson
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

import misspec as ms

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels", "ignore:The inplace keyword")

N = 200
QUIET = {"disp": False, "maxiter": 200}


@pytest.fixture
def data():
    """Simulated rows in 20 sites and 12 years."""
    rng = np.random.default_rng(3)
    x, site, t = rng.uniform(1, 3, N), rng.integers(20, size=N), rng.uniform(1, 2, N)
    eta = 0.4 * x + rng.normal(0, 0.5, 20)[site]
    columns = {"x": x, "t": t, "z": rng.normal(size=N), "g": rng.choice(list("abc"), N)}
    columns |= {"site": site, "year": rng.integers(12, size=N), "times": rng.integers(1, 4, N)}
    columns |= {"real": np.exp(eta + rng.normal(size=N) / 2), "yes": 1 * (eta + rng.logistic(size=N) > 1)}
    columns |= {
        "count": rng.poisson(t * np.exp(eta)) * (rng.random(N) < 0.8),
        "share": rng.beta(eta**2 + 1, 2),
    }
    return pd.DataFrame(columns)


def assert_same_errors(fit, expected):
    assert_allclose(fit.se, expected.se, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        *((kind, ["site"]) for kind in ("cluster", "cluster-crv3", "cluster-jk", "Cluster", "CLUSTER-JK")),
        *((kind, ["site", "year"]) for kind in ("cluster", "Cluster")),
    ],
)
def test_every_kind_of_clustering_is_kept(data, kind, names):
    model, groups = smf.ols("real ~ x", data), data[names].squeeze()
    expected = ms.fit("real ~ x", data, "gaussian", cluster=names)
    if kind == "Cluster":
        result = model.fit().get_robustcov_results(kind, groups=groups)
    else:
        result = model.fit(cov_type=kind, cov_kwds={"groups": groups})
    assert_same_errors(ms.from_statsmodels(result), expected)
    assert_same_errors(ms.from_statsmodels(result, cov="sandwich"), expected.with_cov("sandwich"))


@pytest.mark.parametrize(
    "make",
    [
        lambda data: smf.glm("count ~ x", data, family=sm.families.Poisson()),
        lambda data: smf.logit("yes ~ x", data),
        lambda data: smf.poisson("count ~ x", data),
        lambda data: smf.negativebinomial("count ~ x", data),
        lambda data: sm.NegativeBinomialP.from_formula("count ~ x", data),
        lambda data: sm.GeneralizedPoisson.from_formula("count ~ x", data),
        lambda data: sm.ZeroInflatedPoisson.from_formula("count ~ x", data),
        lambda data: smf.mnlogit("times ~ x", data),
        lambda data: OrderedModel(data.times, data[["x"]], distr="logit"),
        lambda data: BetaModel.from_formula("share ~ x", data),
    ],
)
def test_each_class_of_model_keeps_its_clusters_and_lags(data, make):
    clustered = make(data).fit(cov_type="cluster", cov_kwds={"groups": data.site}, **QUIET)
    assert ms.from_statsmodels(clustered).n_clusters == 20
    fit = ms.from_statsmodels(make(data).fit(cov_type="hac", cov_kwds={"maxlags": 5}, **QUIET))
    assert_same_errors(fit, fit.with_cov(ms.HAC(5)))


@pytest.mark.parametrize("options", [{"maxlags": None}, {"maxlags": 0}, {"maxlags": 7, "kernel": "bartlett"}])
def test_the_lags_are_those_of_statsmodels(data, options):
    result = smf.ols("real ~ x", data.sort_values("site")).fit(cov_type="HAC", cov_kwds=options)
    assert_allclose(ms.from_statsmodels(result).se[:2], result.bse)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("HAC", {"kernel": "uniform"}, r"not Bartlett's.*ms\.HAC\(2\)"),
        ("HAC", {"weights_func": lambda lags: 0.5 ** np.arange(lags + 1)}, "not Bartlett's"),
    ],
)
def test_dependence_that_cannot_be_kept_is_refused(data, kind, options, message):
    result = smf.ols("real ~ x", data).fit(cov_type=kind, cov_kwds={"maxlags": 2, **options})
    with pytest.raises(ms.SpecificationError, match=message):
        ms.from_statsmodels(result)
    assert "covariance is replaced, as asked" in " ".join(ms.from_statsmodels(result, cluster="site").notes)


def test_an_unknown_covariance_is_refused_and_a_fixed_scale_is_known(data):
    result = smf.ols("real ~ x", data).fit().get_robustcov_results("fixed scale", scale=9.0)
    assert_same_errors(ms.from_statsmodels(result), ms.fit("real ~ x", data, "gaussian"))
    result.cov_type = "spatial"
    with pytest.raises(ms.SpecificationError, match="no covariance like 'spatial'"):
        ms.from_statsmodels(result)


def test_groups_that_statsmodels_took_in_the_wrong_order_are_refused(data):
    result = smf.ols("real ~ x", data.sort_values("z")).fit(
        cov_type="cluster", cov_kwds={"groups": data.site}
    )
    with pytest.raises(ms.DataError, match="in another order"):
        ms.from_statsmodels(result)
    expected = ms.fit("real ~ x", data, "gaussian", cluster="site")
    assert_same_errors(ms.from_statsmodels(result, cluster=data.site), expected)


@pytest.mark.parametrize(
    "groups",
    [lambda data: data[["site", "year"]], lambda data: [data.site, data.year], lambda data: data.site.values],
)
def test_groups_of_any_form_in_the_wrong_order_are_refused(data, groups):
    moved = data.sort_values("z")
    wrong, right = (
        smf.ols("real ~ x", moved).fit(cov_type="cluster", cov_kwds={"groups": groups(rows)})
        for rows in (data, moved)
    )
    with pytest.raises(ms.DataError, match="in another order"):
        ms.from_statsmodels(wrong)
    assert ms.from_statsmodels(right).nobs == N


def test_clusters_that_could_follow_either_order_are_refused(data):
    frame = data.copy()
    result = smf.ols("real ~ x", frame).fit()
    frame.sort_values("z", inplace=True, ignore_index=True)
    for cluster in (frame.site // 2, frame.site.to_numpy() // 2, (frame.site // 2).sort_values()):
        with pytest.raises(ms.DataError, match="Add it to the data as a column"):
            ms.from_statsmodels(result, cluster=cluster)
    frame["pair"] = frame.site // 2
    expected = ms.fit("real ~ x", frame, "gaussian", cluster="pair")
    assert_same_errors(ms.from_statsmodels(result, cluster="pair"), expected)


@pytest.mark.parametrize("cell", ["g == 'c' and times == 2", "g == 'a' and times == 1"])
def test_an_empty_cell_is_dropped_as_in_any_fit(data, cell):
    rows, formula = data[~data.eval(cell)], "count ~ x + g * C(times)"
    for family, model in [
        ("gaussian", smf.ols(formula, rows)),
        ("poisson", smf.glm(formula, rows, family=sm.families.Poisson())),
    ]:
        fit, expected = ms.from_statsmodels(model.fit()), ms.fit(formula, rows, family)
        assert_allclose(fit.params, expected.params, rtol=1e-6)
        assert "stopped short" not in " ".join(fit.notes)


def extend(frame):
    frame.loc["new"] = frame.iloc[1]


CHANGES = {
    "none": lambda frame: None,
    "sorted": lambda frame: frame.sort_values("z", inplace=True),
    "renumbered": lambda frame: frame.sort_values("z", inplace=True, ignore_index=True),
    "indexed": lambda frame: frame.set_index("t", inplace=True),
    "completed": lambda frame: frame.dropna(inplace=True),
    "extended": extend,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("labels", [np.arange(N), np.arange(N) % 50], ids=["distinct", "repeated"])
def test_rows_are_found_in_a_frame_that_has_changed(data, change, labels):
    data = data.assign(x=data.x.mask(data.year == 0)).set_axis(labels)
    formula, frame = "real ~ x * g + I(x**2)", data.copy()
    result, expected = smf.ols(formula, frame).fit(), ms.fit(formula, data, "gaussian", cluster="site")
    CHANGES[change](frame)
    renamed = (
        frame.site.astype("category"),
        frame.site.astype(str),
        frame.site.to_numpy() + 1,
        -data.site,
    )
    for cluster in ("site", frame.site, frame.site.to_numpy(), data.site, data.site.to_numpy(), *renamed):
        fit = ms.from_statsmodels(result, cluster=cluster)
        assert_same_errors(fit, expected)
    pd.testing.assert_frame_equal(fit.predict(), expected.predict())
    assert_same_errors(ms.marginal_effects(fit), ms.marginal_effects(expected))


@pytest.mark.parametrize("formula", ["yes ~ x + I(x**2)", "yes ~ np.log(x)"])
def test_an_edited_column_changes_no_estimate(data, formula):
    frame = data.copy()
    result = smf.logit(formula, frame).fit(**QUIET)
    frame["x"] *= 10
    fit, expected = (
        ms.from_statsmodels(result, cluster="site"),
        ms.fit(formula, data, "logit", cluster="site"),
    )
    assert_same_errors(fit, expected)
    if "log" in formula:
        assert "each column of statsmodels' design is a variable" in " ".join(fit.notes)
    else:
        assert_same_errors(ms.marginal_effects(fit), ms.marginal_effects(expected))


@pytest.mark.parametrize(
    ("formula", "change"),
    [
        ("real ~ x", lambda frame: frame.query("z > 0", inplace=True)),
        ("np.log(real) ~ np.log(x)", CHANGES["renumbered"]),
        ("yes ~ g", lambda frame: frame.sort_values(["yes", "z"], inplace=True, ignore_index=True)),
    ],
)
def test_rows_that_cannot_be_told_are_refused(data, formula, change):
    data = data.sort_values("yes", ignore_index=True)
    frame = data.copy()
    result = smf.ols(formula, frame).fit()
    change(frame)
    for cluster in ("site", frame.site, frame.site + 1, frame.site.to_numpy()):
        with pytest.raises(ms.DataError, match="changed since the fit"):
            ms.from_statsmodels(result, cluster=cluster)
    expected = ms.fit(formula, data, "gaussian", cluster="site")
    assert_same_errors(ms.from_statsmodels(result, cluster=data.site.to_numpy()), expected)


def test_series_are_matched_by_label_without_a_formula(data):
    data = data.assign(x=data.x.mask(data.year == 0))
    result = sm.OLS(data.real, sm.add_constant(data.x), missing="drop").fit()
    expected, moved = ms.fit("real ~ x", data, "gaussian", cluster=["site", "g"]), data.sort_values("z")
    for cluster in (moved[["site", "g"]], [moved.site, list(data.g)], data[["site", "g"]].to_numpy()):
        assert_same_errors(ms.from_statsmodels(result, cluster=cluster), expected)
    with pytest.raises(ms.DataError, match="index does not match"):
        ms.from_statsmodels(result, cluster=data.site[50:])
    with pytest.raises(ms.SpecificationError, match="a value for each"):
        ms.from_statsmodels(result, cluster=[1, 2, 3])


def test_a_truncated_model_has_the_clusters_of_the_rows_it_kept(data):
    whole, positive = (
        ms.from_statsmodels(TruncatedLFPoisson.from_formula("count ~ x", rows).fit(**QUIET), cluster="site")
        for rows in (data, data[data["count"] > 0])
    )
    assert_same_errors(whole, positive)


@pytest.mark.parametrize("has_formula", [True, False])
@pytest.mark.parametrize(
    "name", ["exposure", "offset", "weights", "freq_weights", "groups", "statsmodels_exposure", "y"]
)
def test_a_regressor_can_have_the_name_of_a_role(data, name, has_formula):
    def converted(name):
        frame = data.rename(columns={"x": name})
        roles = {"exposure": data.t * 2, "offset": data.z / 9, "var_weights": data.share + 1}
        roles |= {"freq_weights": data.times + 1, "family": sm.families.Poisson()}
        if has_formula:
            model = smf.glm(f"count ~ {name} + I({name}**2)", frame, **roles)
        else:
            model = sm.GLM(data["count"].to_numpy(), sm.add_constant(frame[name]), **roles)
        return ms.from_statsmodels(model.fit(cov_type="cluster", cov_kwds={"groups": data.site.to_numpy()}))

    fit, expected = converted(name), converted("x")
    assert_same_errors(fit, expected)
    assert_same_errors(ms.marginal_effects(fit, name), ms.marginal_effects(expected, "x"))


@pytest.mark.parametrize("name", ["trials", "y"])
def test_a_binomial_response_leaves_the_regressors_alone(data, name):
    frame = data.assign(wins=data.times, losses=data["count"]).rename(columns={"x": name})
    result = smf.glm(f"wins + losses ~ np.log({name})", frame, family=sm.families.Binomial()).fit()
    expected = ms.fit(f"wins ~ log({name})", frame.eval("n = wins + losses"), "binomial", trials="n")
    assert_same_errors(ms.marginal_effects(ms.from_statsmodels(result)), ms.marginal_effects(expected))


def test_new_rows_are_read_from_the_columns_that_were_fitted(data):
    data = data.assign(exposure=data.share, weights=data.share)
    expected = ms.fit("count ~ x", data, "poisson", offset="log(t)", weights="times")
    for options in ({"exposure": data.t}, {"offset": np.log(data.t)}):
        model = smf.glm("count ~ x", data, family=sm.families.Poisson(), var_weights=data.times, **options)
        fit = ms.from_statsmodels(model.fit())
        pd.testing.assert_frame_equal(fit.predict(data[:9]), expected.predict(data[:9]))
        assert_same_errors(*(ms.marginal_effects(each, data=data[:9]) for each in (fit, expected)))
    of_arrays = sm.Poisson(data["count"], data[["x"]], exposure=data.t).fit(**QUIET)
    with pytest.raises(ms.MisspecError, match="statsmodels_exposure"):
        ms.from_statsmodels(of_arrays).predict(data)


def test_clusters_whose_index_was_reset_are_refused(data):
    frame = data.reset_index(drop=True).sort_values("z")
    result = smf.ols("real ~ x", frame).fit()
    with pytest.raises(ms.DataError, match="match by position"):
        ms.from_statsmodels(result, cluster=frame.site.reset_index(drop=True))


def test_clusters_whose_index_was_reset_are_refused_if_rows_were_dropped(data):
    frame = data.reset_index(drop=True).sort_values("z")
    frame.loc[frame.index[3], "x"] = np.nan
    result = smf.ols("real ~ x", frame).fit()
    with pytest.raises(ms.DataError, match="match by position"):
        ms.from_statsmodels(result, cluster=frame.site.reset_index(drop=True))
    by_position = ms.from_statsmodels(result, cluster=frame.site.to_numpy())
    assert by_position.se.equals(ms.from_statsmodels(result, cluster="site").se)


@pytest.mark.parametrize("has_formula", [True, False])
def test_a_reset_index_is_refused_though_the_clusters_are_no_column(data, has_formula):
    frame = data.reset_index(drop=True).sort_values("z")
    pairs = frame.site // 2
    model = smf.ols("real ~ x", frame) if has_formula else sm.OLS(frame.real, sm.add_constant(frame.x))
    with pytest.raises(ms.DataError, match="match by position"):
        ms.from_statsmodels(model.fit(), cluster=pairs.reset_index(drop=True))
    expected = ms.fit("real ~ x", frame.assign(pair=pairs), "gaussian", cluster="pair")
    for cluster in (pairs, pairs.reset_index(drop=True).to_numpy(), pairs.sort_index().loc[frame.index]):
        assert_same_errors(ms.from_statsmodels(model.fit(), cluster=cluster), expected)


def test_a_reset_index_that_turns_firms_into_years_is_refused(data):
    panel = data[:144].reset_index(drop=True).assign(firm=np.arange(144) // 12, year=np.arange(144) % 12)
    panel = panel.sort_values(["year", "firm"])
    with pytest.raises(ms.DataError, match="match by position"):
        ms.from_statsmodels(smf.ols("real ~ x", panel).fit(), cluster=panel.firm.reset_index(drop=True))
