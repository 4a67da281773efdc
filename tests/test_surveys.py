"""Strata, finite population corrections and subpopulations: R's survey package, identities and refusals."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from command_line import misspec
from conftest import HERE, public_data, reference
from numpy.testing import assert_allclose

import misspec as ms

DESIGN = {"weights": "w", "cluster": "psu", "strata": "stratum"}
SCHOOLS = {"weights": "w", "cluster": "psu", "strata": "lea"}
IN_R = {
    "schools": ("score ~ gcsescore + gender", "gaussian", SCHOOLS),
    "schools, fpc": ("score ~ gcsescore + gender", "gaussian", SCHOOLS | {"fpc": "n_schools"}),
    "schools, subset": ("score ~ age", "gaussian", SCHOOLS | {"subset": "gcsescore > 7.3 and gender == 'F'"}),
    "schools, logit": ("I(score >= 8) ~ gcsescore + age", "logit", SCHOOLS | {"fpc": "n_schools"}),
    "no strata": (
        "score ~ age",
        "gaussian",
        {"weights": "w", "cluster": "school", "subset": "gcsescore < 5"},
    ),
    "no clusters": ("score ~ gcsescore", "gaussian", {"weights": "w", "strata": "lea", "subset": "age > 0"}),
}


def schools():
    """Of the real A-level results in Chem97, every ninth school of each authority that has 20 or more."""
    data = public_data("mlmRev", "Chem97")
    within = data.groupby("lea").school
    data = data.assign(n_schools=within.transform("nunique"), place=within.rank("dense").astype(int))
    data = data[(data.n_schools >= 20) & (data.place % 9 == 0)]
    drawn = data.groupby("lea").school.transform("nunique")
    return data.assign(psu=data.place // 9, w=data.n_schools / drawn)


def survey():
    """Simulated, with PSUs numbered from 1 in each stratum."""
    return pd.read_csv(HERE / "cases" / "survey.csv")


@functools.cache
def large_survey():
    """Simulated: 20 strata of 2 to 4 PSUs in shuffled rows, with gaps in x."""
    rng = np.random.default_rng(0)
    stratum = rng.integers(20, size=1200)
    psu = rng.integers(2 + stratum % 3)
    shared = rng.normal(size=(20, 4))[stratum, psu]
    x, z = rng.normal(size=(2, 1200))
    columns = {
        "y": rng.poisson(np.exp(0.3 + 0.3 * x + 0.3 * z + 0.3 * shared)),
        "x": np.where(np.arange(1200) % 97 == 5, np.nan, x),
        "z": z,
        "age": np.round(40 + 15 * shared + 10 * rng.normal(size=1200)),
        "sex": rng.choice(["f", "m"], 1200),
        "stratum": np.char.add("s", stratum.astype(str)),
        "psu": psu + 1,
        "w": rng.uniform(0.5, 2, 1200),
        "n_psu": 10 + stratum,
    }
    return pd.DataFrame(columns)


def in_files(data, folder):
    for part, start in enumerate(range(0, len(data), 500)):
        data[start : start + 500].to_parquet(folder / f"part-{part}.parquet", index=False)
    return folder


@pytest.mark.parametrize("name", IN_R)
def test_samples_of_a_real_population_agree_with_r(name):
    formula, family, design = IN_R[name]
    expected = reference("surveys")[name]
    fit = ms.fit(formula, schools(), family, **design)
    k = len(expected["params"])
    assert_allclose(fit.params[:k], expected["params"], rtol=1e-6)
    assert_allclose(fit.with_cov("sandwich").se[:k], expected["sandwich"], rtol=1e-6)
    # One Newton step is exact for a linear model, and close to R's refits for a logit.
    assert_allclose(fit.se[:k], expected["jackknife"], rtol=1e-4 if family == "gaussian" else 0.03)
    if "subset" not in design:
        assert fit.df == expected["df"]


@pytest.mark.parametrize(
    ("formula", "family", "options", "in_r"),
    [
        ("y ~ x", "gaussian", {}, [0.0817283573, 0.0639251797]),
        ("b ~ x", "logit", {}, [0.1247027212, 0.0969518198]),
        ("y ~ x", "gaussian", {"fpc": "n_psu"}, [0.0697612624, 0.0532184433]),
        ("y ~ x", "gaussian", {"subset": "x > 0.8"}, [0.397288862, 0.229335570]),
    ],
)
def test_psus_are_numbered_within_strata(formula, family, options, in_r):
    fit = ms.fit(formula, survey(), family, cov="sandwich", **DESIGN, **options)
    assert_allclose(fit.se[:2], in_r, rtol=1e-6)


def test_the_jackknife_is_that_of_reweighted_refits():
    data = survey().assign(inside=lambda d: d.x > 1.2)
    assert not data.groupby(["stratum", "psu"]).inside.any().all()
    fit = ms.fit("y ~ x", data, "gaussian", fpc="n_psu", subset="inside", **DESIGN)
    variance = 0
    for (stratum, psu), rows in data.groupby(["stratum", "psu"]):
        n = data.psu[data.stratum == stratum].nunique()
        weights = data.inside * data.w * np.where(data.stratum == stratum, (data.psu != psu) * n / (n - 1), 1)
        step = np.polyfit(data.x, data.y, 1, w=np.sqrt(weights))[::-1] - fit.params[:2]
        variance += (1 - n / rows.n_psu.iloc[0]) * (n - 1) / n * step**2
    assert_allclose(fit.se[:2], np.sqrt(variance), rtol=1e-4)


@pytest.mark.parametrize("cov", ["jackknife", "sandwich"])
def test_equivalent_designs_agree(cov):
    data = large_survey().assign(row=np.arange(1200), everywhere=1, quarter=0.25)
    data["id"] = data.stratum + "/" + data.psu.astype(str)
    data["fraction"] = data.groupby("stratum").psu.transform("nunique") / data.n_psu

    def errors(rows=data, **design):
        return ms.fit("y ~ x", rows, "poisson", cov=cov, weights="w", **design).se

    nested = errors(cluster="psu", strata="stratum")
    assert_allclose(errors(cluster="id", strata="stratum"), nested)
    assert_allclose(errors(cluster=data.psu.to_numpy(), strata=data.stratum), nested)
    assert_allclose(errors(data[::-1], cluster="psu", strata="stratum"), nested)
    assert_allclose(errors(cluster="psu", strata="stratum", fpc="quarter"), nested * np.sqrt(0.75))
    counted = errors(cluster="psu", strata="stratum", fpc="n_psu")
    assert_allclose(errors(cluster="psu", strata="stratum", fpc="fraction"), counted)
    assert_allclose(errors(strata="stratum"), errors(cluster="row", strata="stratum"))
    if cov == "sandwich":
        assert_allclose(errors(cluster="id", strata="everywhere"), errors(cluster="id"))


def test_every_way_of_leaving_rows_out_keeps_the_design():
    data = large_survey()
    inside = data.age >= 55
    fit = functools.partial(ms.fit, "y ~ z", family="poisson", **DESIGN)
    expected = fit(data, subset="age >= 55")
    assert expected.n_clusters < data.groupby(["stratum", "psu"]).ngroups
    assert f"Left out {(~inside).sum():,} rows not in the subset age >= 55." in expected.notes
    for same in (
        fit(data, subset=inside),
        fit(data, subset=inside.to_numpy()),
        fit(data.assign(**{"is old": inside * 1}), subset="is old"),
        fit(data.assign(age=data.age.where(inside)), subset="age > 0"),
        fit(data.assign(y=data.y.where(inside))),
        fit(data.assign(w=data.w * inside)),
    ):
        assert_allclose(same.vcov, expected.vcov)
        assert same.df == expected.df


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"cluster": ["stratum", "age"]}])
def test_without_a_design_a_subset_is_its_rows(options):
    data = large_survey()
    chosen = ms.fit("y ~ scale(x) + sex", data, "poisson", subset="30 < age < 50", **options)
    expected = ms.fit("y ~ scale(x) + sex", data.query("30 < age < 50"), "poisson", **options)
    assert_allclose(chosen.conf_int(), expected.conf_int())
    assert_allclose(ms.marginal_effects(chosen).params, ms.marginal_effects(expected).params)


def everything(data, **design):
    fit, smaller, rival = (ms.fit(f, data, "poisson", **design) for f in ("y ~ age + z", "y ~ z", "y ~ age"))
    return np.hstack(
        [
            *(fit.se, fit.dfs, fit.tic, fit.with_cov("sandwich").se),
            *(test(fit, "age = 0.01, z = 0.3").pvalue for test in (ms.wald, ms.score_test)),
            ms.marginal_effects(fit).se,
            ms.check(fit).pvalue,
            ms.compare(fit, smaller).pvalue,
            ms.compare(smaller, rival).pvalue,
            ms.bootstrap(fit, 100).se,
        ]
    )


@pytest.mark.parametrize(("cluster", "fpc"), [("psu", "n_psu"), (None, None)])
def test_streamed_surveys_agree_with_those_in_memory(cluster, fpc, tmp_path):
    design = DESIGN | {"cluster": cluster, "fpc": fpc, "subset": "(age > 30) & (sex == 'f')"}
    folder = in_files(large_survey(), tmp_path)
    with ThreadPoolExecutor(1) as executor:
        streamed = everything(folder, executor=executor, **design)
    assert_allclose(streamed, everything(large_survey(), **design), rtol=1e-4)


def test_a_likelihood_has_the_design_of_the_formula():
    import jax.numpy as jnp

    def poisson(params, row):
        mean = params["a"] + params["b"] * row["z"]
        return row["y"] * mean - jnp.exp(mean)

    def summed(params, row):
        return jnp.sum(poisson(params, row), where=row.present)

    data, design = large_survey(), {"strata": "stratum", "fpc": "n_psu", "subset": "age > 40"}
    expected = ms.fit("y ~ z", data, "poisson", cluster="psu", **design)
    by_row = ms.fit(ms.Likelihood(poisson, {"a": 0.0, "b": 0.0}), data, cluster="psu", **design)
    assert_allclose(by_row.se, expected.se, rtol=1e-5)
    data = data.assign(id=data.stratum + "/" + data.psu.astype(str))
    by_group = ms.fit(ms.Likelihood(summed, {"a": 0.0, "b": 0.0}, group="id"), data, **design)
    assert_allclose(by_group.se, expected.se, rtol=1e-5)


def test_the_bootstrap_has_the_variance_of_the_design():
    design = DESIGN | {"fpc": "n_psu", "subset": "age > 35"}
    fit = ms.fit("y ~ z", large_survey(), "poisson", cov="sandwich", **design)
    resampled = ms.bootstrap(fit, 2000)
    assert_allclose(resampled.se, fit.se, rtol=0.06)
    for method in "t", "bca", "percentile":
        assert_allclose(np.diff(resampled.conf_int(method=method)), np.diff(fit.conf_int()), rtol=0.1)
    assert "Rao-Wu" in str(resampled)
    with pytest.raises(ms.InferenceError, match="Use t, BCa or percentile"):
        resampled.conf_int(method="studentized")


def test_an_average_prediction_has_the_error_of_the_weighted_mean():
    fit = functools.partial(ms.fit, data=large_survey(), family="poisson", cov="sandwich", **DESIGN)
    design = {"fpc": "n_psu", "subset": "age > 50"}
    average = ms.predict(fit("y ~ z", **design), average=True)
    assert_allclose(average.se, ms.delta(fit("y ~ 1", **design), "exp(Intercept)").se, rtol=1e-6)


def test_strata_that_count_unequally_have_satterthwaites_degrees_of_freedom():
    sizes, weights = np.array([2, 3, 6]), np.array([3.0, 2.0, 1.0])
    stratum = np.repeat(np.arange(3), sizes)
    data = {"y": np.arange(11) % 4, "stratum": stratum, "w": weights[stratum]}
    fit = ms.fit("y ~ 1", data, "poisson", weights="w", strata="stratum")
    variances = sizes * weights**2
    assert fit.df == 8
    assert_allclose(fit.dfs, variances.sum() ** 2 / np.sum(variances**2 / (sizes - 1)))
    assert_allclose(ms.wald(fit, "Intercept = 0").pvalue, fit.pvalues)


def test_tests_of_the_model_take_no_credit_for_the_design():
    data = large_survey().assign(id=lambda d: d.stratum + "/" + d.psu.astype(str))
    clustered = ms.fit("y ~ z", data, "poisson", weights="w", cluster="id")
    surveyed = ms.fit("y ~ z", data, "poisson", fpc="n_psu", **DESIGN)
    assert_allclose(ms.check(surveyed).pvalue, ms.check(clustered).pvalue)
    assert_allclose(ms.gimt(surveyed).statistic, ms.gimt(clustered).statistic)
    uneven = data.assign(w=np.where(data.index < 10, 1000, 1))
    with pytest.raises(ms.InferenceError, match="1,200 rows count as 13"):
        ms.check(ms.fit("y ~ z", uneven, "poisson", **DESIGN))


def test_sequences_keep_their_design():
    rng = np.random.default_rng(0)
    states = pd.DataFrame({"sequence": np.repeat(np.arange(48), 6), "state": rng.choice(list("abc"), 288)})
    data = states.assign(stratum=states.sequence % 4, psu=states.sequence % 3, age=states.sequence, f=0.36)
    model = ms.SequenceModel(list("abc"), {"next": [("a", "b"), ("b", "c")]})
    fit = functools.partial(ms.fit, model, data, cluster="psu", strata="stratum")
    chosen = fit(subset="age < 11")
    assert (chosen.nobs, chosen.df) == (11, 8)
    assert_allclose(chosen.se, fit(weights=1.0 * (np.arange(48) < 11)).se)
    assert_allclose(fit(subset="age < 11", fpc="f").se, 0.8 * chosen.se)


def test_the_command_and_its_report_state_the_design(tmp_path):
    flags = [
        "--weights",
        "w",
        "--cluster",
        "psu",
        "--strata",
        "stratum",
        "--fpc",
        "n_psu",
        "--subset",
        "x > 0",
    ]
    job = [HERE / "cases" / "survey.csv", "y ~ x", "-f", "gaussian", *flags]
    fit = ms.fit("y ~ x", survey(), "gaussian", fpc="n_psu", subset="x > 0", **DESIGN)
    assert fit.covariance.description in misspec("fit", *job).words
    assert f"{fit.se['x']:.4g}" in misspec("fit", *job).words
    misspec("report", *job, "-o", tmp_path / "report.html")
    report = " ".join((tmp_path / "report.html").read_text(encoding="utf-8").split())
    for words in "strata of stratum", "subset x &gt; 0", "Krewski, D.", "Rao and Wu 1988":
        assert words in report


def test_a_comparison_has_the_variance_of_the_design():
    data = large_survey()
    first, second = (ms.fit(f, data, "poisson", fpc="n_psu", **DESIGN) for f in ("y ~ z", "y ~ age"))
    means = [fit.predict().estimate.to_numpy() for fit in (first, second)]
    ratios = data.w / data.w.mean() * (data.y * np.log(means[0] / means[1]) - means[0] + means[1])
    totals = ratios.groupby([data.stratum, data.psu]).sum().groupby("stratum")
    fractions = totals.size() / data.groupby("stratum").n_psu.first()
    variance = ((1 - fractions) * totals.size() * totals.var()).sum()
    comparison = ms.compare(first, second)
    assert_allclose(comparison.omega2 * first.n_clusters, variance)
    assert_allclose(
        comparison.contributions["2 in stratum s3"], ratios[(data.stratum == "s3") & (data.psu == 2)].sum()
    )
    with pytest.raises(ms.InferenceError, match="different designs"):
        ms.compare(first, ms.fit("y ~ age", data, "poisson", **DESIGN))


def test_groups_that_share_strata_get_their_joint_covariance():
    data = large_survey().assign(half=lambda d: np.where(d.stratum < "s2", "a", "b"))
    fit = functools.partial(ms.fit, "y ~ z", data, "poisson", **DESIGN)
    assert_allclose(fit(by="half")["b"].conf_int(), fit(subset="half == 'b'").conf_int())
    assert not fit(by="half").sharing
    expected = ms.fit("y ~ z * sex", data, "poisson", cov="sandwich", **DESIGN).se["z:sex[T.m]"]
    copies = {s: ms.fit("y ~ z", data.copy(), "poisson", subset=f"sex == '{s}'", **DESIGN) for s in "fm"}
    for both in fit(by="sex"), ms.stack(copies):
        assert ms.delta(both.with_cov("sandwich"), "m.z - f.z").se.item() == pytest.approx(expected)
    assert ms.bootstrap(both, 400).of("m.z - f.z").se.item() == pytest.approx(expected, rel=0.15)


def test_a_subset_in_few_psus_says_so():
    fit = ms.fit("y ~ z", large_survey(), "poisson", subset="stratum.isin(['s1', 's2'])", **DESIGN)
    assert "7 PSUs have fitted rows" in fit.covariance.description
    assert "so few PSUs (7)" in " ".join(fit.notes)


def test_unequal_sampling_fractions_ask_for_weights():
    fit = functools.partial(ms.fit, "y ~ z", large_survey(), "poisson", fpc="n_psu", **DESIGN)
    assert "different rates" in " ".join(fit(weights=None).notes)
    assert "different rates" not in " ".join(fit().notes)


def test_a_stratum_with_one_psu_is_named_and_each_choice_works():
    data = large_survey()
    data = data[(data.stratum != "s7") | (data.psu == 1)]
    alone = data.stratum == "s7"
    fit = functools.partial(ms.fit, "y ~ 1", family="poisson", cov="sandwich", **DESIGN)
    with pytest.raises(ms.DataError, match=r"one PSU in the stratum stratum = s7.*subset.*fpc.*merge"):
        fit(data)
    merged = data.assign(stratum=data.stratum.mask(alone, "s8"), psu=data.psu.mask(alone, 9))
    assert fit(merged).df == fit(data, subset=~alone).df + 1

    certain = fit(data, fpc=alone * 1.0)
    scores = (data.w * (data.y / np.exp(certain.params.iloc[0]) - 1) / data.w.sum())[~alone]
    totals = scores.groupby([data.stratum, data.psu]).sum().groupby("stratum")
    assert_allclose(certain.se**2, (totals.size() * totals.var()).sum())
    assert_allclose(certain.with_cov("jackknife").se, certain.se, rtol=0.02)
    assert_allclose(ms.bootstrap(certain, 1000).se, certain.se, rtol=0.08)


def test_psu_numbers_without_their_strata_are_not_taken_as_clusters():
    data = large_survey()
    fit = functools.partial(ms.fit, "y ~ z", data, "poisson", cluster="psu")
    with pytest.raises(ms.DataError, match=r"only 4 values.*pass strata"):
        fit(weights="w")
    assert any("pass strata" in note for note in fit().notes)
    assert fit(weights="w", strata=np.ones(len(data))).df == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fpc": "w"}, "varies within each of the strata"),
        ({"fpc": "sex"}, "labels or negative"),
        ({"fpc": np.full(1200, 3)}, "less than the number of PSUs"),
        ({"fpc": np.ones(1200)}, "no sampling error"),
        ({"cluster": ["psu", "sex"]}, "one column"),
        ({"cluster": None, "freq_weights": "psu"}, "cannot stand for several"),
        ({"cov": "hc3"}, "'jackknife' or 'sandwich'"),
        ({"cov": "hac"}, "cluster"),
        ({"subset": "age"}, "true or false"),
        ({"subset": "sex"}, "true or false"),
        ({"subset": "age + 1"}, "true or false"),
        ({"subset": "age = 3"}, "Cannot read"),
        ({"subset": "agee > 3"}, "Did you mean 'age'"),
        ({"subset": "sex == 'F'"}, "not one of the labels"),
        ({"subset": "age > 300"}, "No rows are left"),
        ({"subset": "center(age) > 0"}, "columns as they are"),
        ({"subset": [True, False]}, "one value for each"),
    ],
)
def test_bad_designs_are_refused(options, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.fit("y ~ z", large_survey(), "poisson", **DESIGN | options)


def test_a_streamed_subset_cannot_depend_on_other_rows(tmp_path):
    with pytest.raises(ms.SpecificationError, match="depends on other rows"):
        ms.fit("y ~ z", in_files(large_survey(), tmp_path), "poisson", subset="age > age.mean()")


def test_one_wild_psu_lowers_the_degrees_of_freedom_of_a_dispersion_and_of_a_joint_test():
    data = large_survey()
    is_wild = (data.stratum == "s0") & (data.psu == 1)
    calm, wild = (
        ms.fit("y ~ x + z", data.assign(y=data.age + shift * is_wild * data.z), "gaussian", **DESIGN)
        for shift in (0, 200)
    )
    assert wild.dfs.log_sigma < 3 < 10 < calm.dfs.log_sigma
    assert ms.wald(wild, "x = z = 0").df_denominator < ms.wald(calm, "x = z = 0").df_denominator / 2
