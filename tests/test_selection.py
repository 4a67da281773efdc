"""Comparisons against reference values, and the identities they must keep."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import public_data, reference
from matplotlib.figure import Figure
from scipy import stats

import misspec as ms
from misspec.inference.calibration import SHI_DIMENSIONS, SHI_SIGMAS


def simulated(n=300, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.standard_normal((n, 3)), columns=["a", "b", "c"])
    data["y"] = 1 + 0.8 * data.a + 0.3 * data.b + rng.standard_normal(n)
    data["count"] = rng.poisson(np.exp(0.5 + 0.4 * data.a) * rng.gamma(2, 0.5, n))
    return data.assign(g=rng.integers(30, size=n), h=rng.integers(20, size=n), m=rng.integers(1, 4, n))


DATA = simulated()
RELATIONS = {
    "non-nested": (("y ~ a", "gaussian"), ("y ~ b + c", "gaussian")),
    "nested": (("y ~ a", "gaussian"), ("y ~ a + b + c", "gaussian")),
    "boundary": (("count ~ a", "poisson"), ("count ~ a", "negbin")),
}


def fits(relation, data=DATA, **options):
    return [ms.fit(formula, data, family, **options) for formula, family in RELATIONS[relation]]


def gaussian(formula, data=DATA, **options):
    return ms.fit(formula, data, "gaussian", **options)


def numbers(c):
    return [c.lr, c.omega2, c.statistic, c.pvalue, *c.criteria.difference]


def row_ratios(first, second):
    """The gaussian log-likelihood ratios, without the package's own terms."""

    def loglik(fit):
        slopes = fit.params.drop(["Intercept", "log_sigma"])
        mean = fit.params["Intercept"] + DATA[slopes.index] @ slopes
        return stats.norm.logpdf(DATA.y, mean, np.exp(fit.params["log_sigma"]))

    return pd.Series(loglik(first) - loglik(second))


@pytest.mark.parametrize(
    "entry", reference("vuong"), ids=lambda e: f"{e['item']}-{e['family2']}-{e['nested']}"
)
def test_reference_values(entry):
    data = public_data(entry["package"], entry["item"])
    first, second = (ms.fit(entry[f"formula{j}"], data, entry[f"family{j}"]) for j in (1, 2))
    c, exact = ms.compare(first, second), dict(entry["exact"])
    assert c.relation == ("nested" if entry["nested"] else "non-nested")
    assert c.nobs == entry["n"]
    np.testing.assert_allclose(c.weights, exact.pop("weights"), rtol=0, atol=1e-6)
    found = {
        "omega2": c.omega2,
        "variance_stat": c.variance_test.statistic,
        "variance_p": c.variance_test.pvalue,
    }
    for j, fit, column in (1, first, "first"), (2, second, "second"):
        found |= {f"loglik{j}": fit.loglik, f"k{j}": len(fit.params)}
        found[f"tic_penalty{j}"] = c.criteria.loc["tic", column] / 2 + fit.loglik
    if entry["nested"]:
        found |= {"lr_stat": c.robust_lr.statistic, "wilks_p": c.wilks.pvalue}
        found |= {"reduced_weights": c.robust_lr.weights, "nested_p_reduced": c.robust_lr.pvalue}
        found["nested_p"] = ms.wchi2.sf(2 * c.lr, c.weights)
    else:
        z, half = c.vuong.statistic, c.vuong.pvalue / 2
        found |= {"z": z, "p_model1_better": half if z > 0 else 1 - half}
        found["p_model2_better"] = half if z < 0 else 1 - half
        for name in "aic", "bic":
            row = c.criteria.loc[name]
            found |= {f"z_{name}": row.z, f"{name}_diff_ci95": [row.lower, row.upper]}
        shi = entry["shi_monte_carlo"]
        for name, value in {"stat": c.statistic, "c": c.shi.c, "p": c.shi.asymptotic_pvalue}.items():
            assert value == pytest.approx(shi[name], abs=shi["tolerance"][name])
    assert found.keys() == exact.keys()
    for name, value in exact.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("relation", RELATIONS)
def test_order_only_flips_the_verdict(relation):
    first, second = fits(relation)
    forth, back = ms.compare(first, second), ms.compare(second, first)
    assert forth.relation == back.relation == relation
    assert forth.preferred == (0 if relation == "non-nested" else 1) == 1 - back.preferred
    assert forth.pvalue == pytest.approx(back.pvalue)
    assert forth.lr == pytest.approx(first.loglik - second.loglik) == -back.lr
    assert forth.weights.sum() == pytest.approx((first.tic - second.tic) / 2 + forth.lr)
    assert forth.verdict.startswith("The first" if forth.preferred == 0 else "The second")
    assert json.loads(json.dumps(forth.to_dict()))["test"]["pvalue"] == forth.pvalue
    assert forth.method in " ".join(str(forth).split())


@pytest.mark.parametrize("relation", RELATIONS)
@pytest.mark.parametrize("cluster", [None, "g"])
def test_frequency_weights_equal_repeated_rows(relation, cluster):
    counted = ms.compare(*fits(relation, freq_weights="m", cluster=cluster))
    repeated = ms.compare(*fits(relation, DATA.loc[DATA.index.repeat(DATA.m)], cluster=cluster))
    np.testing.assert_allclose(numbers(counted), numbers(repeated), rtol=1e-6)
    assert counted.contributions.sum() == pytest.approx(counted.lr)


@pytest.mark.parametrize("relation", RELATIONS)
def test_units_of_weights_and_covariates_do_not_matter(relation):
    plain = ms.compare(*fits(relation, weights="m"))
    scaled = ms.compare(*fits(relation, DATA.assign(m=DATA.m * 1e6, a=DATA.a * 1e9 + 3e9), weights="m"))
    np.testing.assert_allclose(numbers(plain), numbers(scaled), rtol=1e-6)


@pytest.mark.parametrize("options", [{"cluster": "g"}, {"weights": "m"}, {"cluster": "g", "weights": "m"}])
def test_z_is_that_of_the_units_sums(options):
    pair = fits("non-nested", **options)
    ratios = row_ratios(*pair) * (DATA.m / DATA.m.mean() if "weights" in options else 1)
    sums = ratios.groupby(DATA.g, sort=False).sum() if "cluster" in options else ratios
    c = ms.compare(*pair)
    assert c.omega2 == pytest.approx(sums.var(ddof=0))
    assert c.vuong.statistic == pytest.approx(sums.mean() / sums.std(ddof=0) * np.sqrt(len(sums)))
    np.testing.assert_allclose(c.contributions, sums, atol=1e-9)


def test_shis_test_allows_for_a_long_tail_only_if_it_opposes_the_lead():
    def compared(seed):
        rng = np.random.default_rng(seed)
        a, b, noise = rng.standard_normal((3, 60))
        data = {"y": a + b**2 / np.sqrt(2) + noise, "a": a, "b": b**2}
        return ms.compare(gaussian("y ~ a", data), gaussian("y ~ b", data))

    results = [compared(seed) for seed in range(12)]
    skews = np.array([np.sign(c.statistic) * stats.skew(c.contributions) / np.sqrt(60) for c in results])
    assert skews.min() < 0 < skews.max()
    for c, skew in zip(results, skews, strict=True):
        df = max(1 / (2 * skew) ** 2, 4) if skew < 0 else np.inf
        assert c.shi.variance_df == pytest.approx(df)
        assert c.pvalue == pytest.approx(max(c.shi.asymptotic_pvalue, 2 * stats.t.sf(abs(c.statistic), df)))


def test_a_large_difference_in_one_row_does_not_hide_a_lead():
    rng = np.random.default_rng(0)
    data = {"x": rng.standard_normal(200), "y": rng.negative_binomial(0.3, 0.1, 200)}
    data["y"][0] = 60
    fits = {family: ms.fit("y ~ x", data, family) for family in ("negbin", "zip")}
    c = ms.compare(*fits.values())
    assert (c.preferred, c.pvalue) == (0, c.shi.asymptotic_pvalue)
    assert ms.rank(fits).contenders == ("negbin",)


def test_the_variance_for_clusters_is_near_that_of_refitting_without_each():
    from misspec.inference.comparison.moments import moments_of

    data = simulated(40).loc[np.arange(120) // 3].assign(g=np.arange(120) // 3)
    formulas = "y ~ a", "y ~ b + c + m"
    c = ms.compare(*(gaussian(formula, data, cluster="g") for formula in formulas))
    left = [np.subtract(*(gaussian(f, data[data.g != g]).loglik for f in formulas)) for g in range(40)]
    moments = moments_of(c.pair, c.lr)
    assert moments.inflation > 1.1
    assert moments.variance * moments.inflation == pytest.approx(40 * np.var(left, ddof=1), rel=0.05)


def test_overfitting_on_few_clusters_does_not_pick_the_larger_model():
    """Eight covariates are as good as one, and on ten clusters they overfit more than the sandwich sees."""

    def compared(seed):
        rng, cluster = np.random.default_rng(seed), np.arange(200) // 20
        w, noise, *x = rng.standard_normal((10, 10))[:, cluster] + rng.standard_normal((10, 200))
        data = {"y": sum(x) / np.sqrt(8) + w + noise, "w": w} | dict(zip("abcdefgh", x, strict=True))
        formulas = "y ~ " + " + ".join("abcdefgh"), "y ~ w"
        return ms.compare(*(gaussian(formula, data, cluster=cluster) for formula in formulas))

    results = [compared(seed) for seed in range(40)]
    assert sum(c.shi.asymptotic_pvalue <= 0.05 and c.statistic > 0 for c in results) >= 4
    assert sum(c.preferred == 0 for c in results) <= 1


def test_two_way_clusters_add_and_subtract_variances():
    c = ms.compare(*fits("non-nested", cluster=["g", "h"]))
    groupings = (DATA.g, DATA.h, [DATA.g, DATA.h])
    g, h, both = (row_ratios(*c.fits).groupby(by).sum() for by in groupings)
    expected = sum(sign * len(s) * s.var(ddof=0) for sign, s in ((1, g), (1, h), (-1, both)))
    assert c.variance_test.statistic == pytest.approx(expected)


def test_hac_fits_use_the_long_run_variance():
    pair = fits("non-nested", cov=ms.HAC(3))
    d = row_ratios(*pair).to_numpy()
    e = d - d.mean()
    variance = e @ e + 2 * sum((1 - j / 4) * e[j:] @ e[:-j] for j in (1, 2, 3))
    assert ms.compare(*pair).vuong.statistic == pytest.approx(d.sum() / np.sqrt(variance))
    mixed = ms.compare(pair[0], pair[1].with_cov("sandwich"))
    assert mixed.lags == 3 and "Both get 3 lags" in mixed.notes[0]


def test_clusters_stop_repeated_rows_from_counting_as_evidence():
    data = simulated(60, seed=3).reset_index(names="subject")
    trials = data.loc[data.index.repeat(40)]
    naive = ms.compare(gaussian("y ~ b", trials), gaussian("y ~ c", trials))
    c = ms.compare(*(gaussian(formula, trials, cluster="subject") for formula in ("y ~ b", "y ~ c")))
    once = ms.compare(gaussian("y ~ b", data), gaussian("y ~ c", data))
    assert naive.preferred is not None and c.preferred is None
    assert c.statistic == pytest.approx(once.statistic)


@pytest.mark.parametrize(
    ("small", "large", "df"),
    [
        ("y ~ I(a + b)", "y ~ a + b", 1),
        ("y ~ a", "y ~ poly(a, 3)", 2),
        ("y ~ m", "y ~ 0 + C(m)", 1),
        ("y ~ 0 + a", "y ~ a + b", 2),
        ("y ~ 1", "y ~ a * b", 3),
        ("y ~ a", "y ~ I(a + 1e-4 * c) + b", None),
        ("y ~ a", "y ~ 0 + a + b + c", None),
    ],
)
def test_nesting_is_read_from_the_designs(small, large, df):
    c = ms.compare(gaussian(small), gaussian(large))
    assert (c.larger, c.df) == ((1, df) if df else (None, None))


def test_nesting_allows_for_offsets_and_families():
    large = ms.fit("count ~ a + b", DATA, "poisson")
    assert ms.compare(large, ms.fit("count ~ a", DATA, "poisson", offset="b / 5")).df == 1
    assert ms.compare(large, ms.fit("count ~ a", DATA, "poisson", offset="c / 5")).larger is None
    logit = ms.fit("I(y > 1) ~ a + b", DATA, "logit")
    assert ms.compare(logit, ms.fit("I(y > 1) ~ a", DATA, "probit")).larger is None
    ordered = [ms.fit(f"m ~ {terms}", DATA, "ordered_logit") for terms in ("a", "a + b")]
    assert ms.compare(*ordered).df == 1


def test_one_row_outside_the_span_rules_out_nesting():
    data = simulated(20_000)
    data["almost"] = data.a + (data.index == 12_345)
    assert ms.compare(gaussian("y ~ almost", data), gaussian("y ~ a + b", data)).larger is None
    assert ms.compare(gaussian("y ~ a", data), gaussian("y ~ a + b", data)).larger == 1


def test_the_nested_test_of_one_term_matches_its_wald_weight():
    small, large = gaussian("y ~ a"), gaussian("y ~ a + b")
    c = ms.compare(small, large)
    ratio = (large.se["b"] / large.classical_se["b"]) ** 2
    assert c.pvalue == pytest.approx(stats.f.sf(c.statistic / ratio, 1, large.df), rel=1e-8)
    assert ms.compare(small, large, nested="b = 0").pvalue == pytest.approx(c.pvalue)
    assert ms.compare(small, large, method="wilks").pvalue == pytest.approx(stats.chi2.sf(c.statistic, 1))
    assert ms.compare(small, large, method="robust_lr").pvalue == c.robust_lr.pvalue
    assert ms.compare(small, large, nested=False).method == "Shi's test"


@pytest.mark.parametrize("cov", ["jackknife", "sandwich", "hessian"])
def test_the_nested_test_has_few_degrees_of_freedom_if_few_clusters_are_treated(cov):
    small, large = (gaussian(f, cluster="g", cov=cov) for f in ("y ~ a", "y ~ a + I(1.0 * (g < 3))"))
    c, large = ms.compare(small, large), large.with_cov("jackknife")
    ratio, df = (large.se / large.classical_se).iloc[2] ** 2, large.dfs.iloc[2]
    assert df < 6
    assert c.pvalue == pytest.approx(stats.f.sf(c.statistic / ratio, 1, int(df)))


def test_classical_methods():
    pair = gaussian("y ~ b"), gaussian("y ~ c")
    c = ms.compare(*pair, method="two_step")
    assert c.pvalue == max(c.vuong.pvalue, c.variance_test.pvalue)
    assert ms.compare(*pair, method="vuong").pvalue == pytest.approx(2 * stats.norm.sf(abs(c.statistic)))
    assert ms.compare(*pair, alpha=0.01).shi.c > c.shi.c


def test_many_weights_share_a_draw_without_changing_the_test():
    """Shi's limit law is drawn here with a normal variable for each weight."""
    data = simulated(600).assign(g=np.arange(600) % 120)
    c = ms.compare(gaussian("y ~ C(g) + a", data), gaussian("y ~ a + b", data))
    assert len(c.weights) > 2 * SHI_DIMENSIONS
    weights = np.array(sorted(c.weights, key=abs, reverse=True)) / np.linalg.norm(c.weights)
    z = np.random.default_rng(0).standard_normal((len(weights), 50_000))
    sigmas = np.array(SHI_SIGMAS)[:, None] * np.sign(weights[0])
    lead = sigmas * z[0] + weights @ (z**2 - 1) / 2
    variance = (sigmas + weights[0] * z[0]) ** 2 + weights[1:] ** 2 @ z[1:] ** 2
    draws = np.abs(lead) / np.sqrt(variance + c.shi.c)
    worst = np.mean(draws > abs(c.shi.statistic), axis=1).max()
    assert c.shi.asymptotic_pvalue == pytest.approx(worst, abs=0.005)


def test_a_boundary_has_only_a_simulated_pvalue():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"a": rng.standard_normal(400)})
    data["count"] = rng.poisson(np.exp(1 + 0.3 * data.a) * rng.gamma(25, 1 / 25, 400))
    pair = fits("boundary", data)
    c = ms.compare(*pair, n_simulations=1999)
    assert c.vuong is c.wilks is c.variance_test is c.robust_lr is None and c.criteria.lower.isna().all()
    assert c.null == "the first model is right"
    assert 0.02 < c.pvalue == pytest.approx(stats.chi2.sf(c.statistic, 1) / 2, abs=0.025)
    with ms.threads(1):
        alone = ms.compare(*pair).pvalue
    assert ms.compare(*pair).pvalue == alone


def test_draws_on_a_boundary_whose_refit_fails_are_replaced():
    def density(p, row):
        return -0.5 * (row["y"] - p.get("mean", 0.0) - p["b"] * row["a"]) ** 2

    def draw(p, data, rng):
        lost = np.nan if rng.random() < 0.3 else 0.0
        return {"y": rng.normal(p["b"] * data["a"]) + lost}

    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.standard_normal(100), "y": rng.normal(1, 1, 100)})
    options = {"response": "y", "discrete": False}
    small = ms.Likelihood(density, {"b": 0.0}, draw, **options)
    large = ms.Likelihood(density, {"b": 0.0, "mean": ms.positive()}, **options)
    c = ms.compare(ms.fit(small, data), ms.fit(large, data), nested="boundary", n_simulations=39)
    assert (c.pvalue, c.test.n_simulations) == (1 / 40, 39)
    assert any("left out" in note for note in c.notes)


@pytest.mark.parametrize(
    ("small", "large"),
    [("poisson", "zip"), ("poisson", "zinb"), ("zip", "zinb"), ("hurdle_poisson", "hurdle_negbin")],
)
def test_families_on_a_boundary(small, large):
    data = public_data("pscl", "bioChemists")
    data["art"] *= np.random.default_rng(0).random(len(data)) > 0.3
    c = ms.compare(*(ms.fit("art ~ ment", data, family) for family in (large, small)), n_simulations=19)
    assert (c.relation, c.preferred, c.pvalue) == ("boundary", 0, 0.05)


def test_identical_fits_are_indistinguishable():
    underdispersed = DATA.assign(count=DATA.m)
    for pair in (
        (gaussian("y ~ a + b"), gaussian("y ~ I(a + b) + I(a - b)")),
        fits("boundary", underdispersed),
    ):
        c = ms.compare(*pair)
        assert (c.relation, c.preferred, c.pvalue) == ("identical", None, 1)
        assert "indistinguishable" in str(c)


def test_ties_are_seldom_broken():
    rng = np.random.default_rng(1)
    picked = []
    for _ in range(150):
        a, b, noise = np.repeat(rng.standard_normal((3, 30)), 10, axis=1)
        data = {"a": a, "b": b, "y": a + b + noise + rng.standard_normal(300), "g": np.arange(300) // 10}
        picked.append(ms.compare(*(gaussian(f, data, cluster="g") for f in ("y ~ a", "y ~ b"))).preferred)
    assert np.mean([pick is not None for pick in picked]) < 0.09


@pytest.mark.parametrize("relation", RELATIONS)
def test_streamed_fits_compare_as_those_in_memory(relation, tmp_path):
    for part, start in enumerate(range(0, len(DATA), 110)):
        DATA.iloc[start : start + 110].to_parquet(tmp_path / f"{part}.parquet")
    streamed, held = fits(relation, tmp_path, cluster="g"), fits(relation, cluster="g")
    for pair in streamed, (held[0], streamed[1]):
        np.testing.assert_allclose(numbers(ms.compare(*pair)), numbers(ms.compare(*held)), rtol=1e-6)


def test_rank_orders_by_tic_and_adjusts_every_pair():
    models = {terms: gaussian(f"y ~ {terms}") for terms in ("c", "a", "a + b", "a + b + c")}
    ranking = ms.rank(models)
    tic = pd.Series({name: fit.tic for name, fit in models.items()}).sort_values()
    pd.testing.assert_series_equal(ranking.table.tic, tic, check_names=False)
    assert ranking.best == "a + b" and ranking.contenders == ("a + b", "a + b + c")
    assert "cannot tell" in ranking.verdict
    direct = ms.compare(models["c"], models["a + b"])
    assert ranking.table.loc["c", "upper"] == pytest.approx(direct.criteria.upper["tic"])
    pairs = ranking.pairs.sort_values("pvalue")
    holm = np.maximum.accumulate(pairs.pvalue * np.arange(6, 0, -1))
    np.testing.assert_allclose(pairs.adjusted_pvalue, np.minimum(holm, 1))
    assert ranking.table.n_beaten_by["c"] == 3 and "cannot tell" in str(ranking)
    assert json.loads(json.dumps(ranking.to_dict()))["best"] == "a + b"
    assert "closer to the truth than every other" in ms.rank([models["c"], models["a"]]).verdict


def test_rank_puts_all_models_on_one_scale_and_one_set_of_rows():
    data = DATA.assign(y=np.exp(DATA.y), b=DATA.b.mask(DATA.index < 5), c=DATA.c.mask(DATA.index > 290))
    formulas = ["log(y) ~ a", "log(y) ~ b", "y ~ c", "y ~ c"]
    ranking = ms.rank([gaussian(formula, data) for formula in formulas], common_rows=True)
    kept = data.dropna()
    expected = [gaussian(f, kept).loglik - ("log" in f) * np.log(kept.y).sum() for f in formulas]
    np.testing.assert_allclose(ranking.table.loglik, expected)
    assert list(ranking.table.index[2:]) == ["gaussian: y ~ c (3)", "gaussian: y ~ c (4)"]


def test_plots_show_the_numbers_and_keep_names_as_text():
    pair = fits("non-nested", cluster="g")
    c = ms.compare(*pair, names=("$a^{", "b"))
    ax = c.plot(Figure().subplots())
    assert sum(bar.get_height() for bar in ax.patches) == pytest.approx(c.lr)
    assert ax.texts[0].get_text() == f"g {row_ratios(*pair).groupby(DATA.g).sum().abs().idxmax()}"
    ax.figure.draw_without_rendering()
    ranking = ms.rank({"$x^{$": pair[0], "b": pair[1]})
    ax = ranking.plot(Figure().subplots())
    assert ax.lines[1].get_xdata()[0] == pytest.approx(pair[1].tic - pair[0].tic)
    ax.figure.draw_without_rendering()


@pytest.mark.parametrize(
    ("own", "rivals", "relation"),
    [
        ("ment", "ment", "boundary"),
        (None, "ment", "boundary"),
        ("1", None, "boundary"),
        (None, "0 + ment", "non-nested"),
        ("ment", None, "non-nested"),
        ("ment", "phd", "non-nested"),
    ],
)
def test_a_boundary_when_the_dispersion_has_a_formula(own, rivals, relation):
    data = public_data("pscl", "bioChemists")
    negbin = ms.fit("art ~ kid5 + ment", data, "negbin", dispersion=own)
    zinb = ms.fit("art ~ kid5 + ment | ment", data, "zinb", dispersion=rivals)
    assert ms.compare(negbin, zinb, n_simulations=19).relation == relation
