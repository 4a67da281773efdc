"""The marks on long-tailed parameters, and each unit's pull on the estimates."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import misspec as ms


def incomes(n=1000, seed=3):
    """Simulated. The noise is Pareto, with no variance, and the largest is in the row labelled "id7"."""
    rng = np.random.default_rng(seed)
    noise = ((np.arange(n) + 0.5) / n) ** -0.8
    noise[1:] = rng.permutation(noise[1:])
    x, y = rng.normal(size=n), np.roll(noise, 7)
    x[7] = 1.5
    data = {"x": x, "y": y, "firm": [f"f{i // 4}" for i in range(n)], "w": rng.uniform(1, 2, n)}
    return pd.DataFrame(data, [f"id{i}" for i in range(n)])


@pytest.fixture(scope="module")
def marked():
    return ms.fit("y ~ x", incomes(), "gaussian")


def note_of(fit):
    (note,) = (note for note in fit.notes if "long-tailed" in note)
    return note


def test_a_long_tailed_fit_names_the_rows_and_a_transform_that_cures_it(marked):
    assert marked.is_long_tailed.to_dict() == {"Intercept": True, "x": True, "log_sigma": True}
    assert "labelled id7" in note_of(marked)
    assert "try log(y) as the response." in note_of(marked)
    assert not ms.fit("log(y) ~ x", incomes(), "gaussian").is_long_tailed[["Intercept", "x"]].any()


def test_only_the_parameters_that_the_outliers_pull_are_marked():
    data = pd.concat([incomes().assign(g="a"), incomes().assign(g="b", y=lambda d: np.cos(7 * d.x))])
    fit = ms.fit("y ~ 0 + g", data, "gaussian")
    assert fit.is_long_tailed.to_dict() == {"g[a]": True, "g[b]": False, "log_sigma": True}
    both = ms.fit("y ~ 1", data, "gaussian", by="g")
    assert both.is_long_tailed.tolist() == [True, True, False, False]


def test_a_skewed_covariate_is_offered_its_log():
    rng = np.random.default_rng(0)
    size = rng.lognormal(0, 0.7, 1000)
    data = {"floor area": size, "price": rng.poisson(300 * size**2)}
    note = note_of(ms.fit("price ~ `floor area`", data, "poisson"))
    assert "log(`floor area`) in place of `floor area`, or log(price) as the response of a gaussian" in note
    assert f"{size.argmax() + 1}" in note
    assert not ms.fit("price ~ log(`floor area`)", data, "poisson").is_long_tailed.any()


@pytest.mark.parametrize(("shift", "transform"), [(0, "log1p(y)"), (-1, "np.arcsinh(y)")])
def test_the_transform_suits_the_range(shift, transform):
    data = incomes().assign(y=lambda d: d.y - d.y.min() + shift)
    assert transform in note_of(ms.fit("y ~ x", data, "gaussian"))
    assert ms.fit(f"{transform} ~ x", data, "gaussian").nobs == len(data)


@pytest.mark.parametrize("unit", [1e-6, 1, 1000])
def test_a_poisson_fits_marks_do_not_depend_on_the_responses_units(unit):
    data = incomes()
    assert ms.fit("y ~ x", data.assign(y=data.y // 2 * unit), "poisson").is_long_tailed.all()
    assert not ms.fit("y ~ x", data.assign(y=(data.y > 20) * unit), "poisson").is_long_tailed.any()


def test_clusters_are_named_by_their_ids():
    assert "in firm f1 and firm f200" in note_of(ms.fit("y ~ x", incomes(), "gaussian", cluster="firm"))


def test_a_likelihood_of_ones_own_is_marked_like_the_family(marked):
    def loglik(p, row):
        return -0.5 * ((row["y"] - p["a"] - p["b"] * row["x"]) / p["sigma"]) ** 2 - jnp.log(p["sigma"])

    jnp = pytest.importorskip("jax.numpy")
    fit = ms.fit(ms.Likelihood(loglik, {"a": 1.0, "b": 0.0, "sigma": ms.positive(10.0)}), incomes())
    assert fit.is_long_tailed.tolist() == marked.is_long_tailed.tolist()
    assert "id7" in note_of(fit)


@pytest.mark.parametrize("design", [{}, {"cluster": "firm"}, {"weights": "w"}])
def test_a_stream_is_marked_like_a_table_even_once_its_files_are_gone(design, tmp_path):
    data = incomes().reset_index(drop=True)
    for part in range(3):
        data.iloc[part * 334 : (part + 1) * 334].to_parquet(tmp_path / f"{part}.parquet", index=False)
    streamed = ms.fit("y ~ x", tmp_path, "gaussian", **design)
    for path in tmp_path.iterdir():
        path.unlink()
    assert note_of(streamed) == note_of(ms.fit("y ~ x", data.to_dict("list"), "gaussian", **design))


def test_repeats_count_as_rows():
    data = incomes(200)
    for times in (1, 30):  # thirty copies of each row make a short, flat tail
        counted = ms.fit("y ~ x", data.assign(n=times), "gaussian", freq_weights="n")
        written_out = ms.fit("y ~ x", pd.concat([data] * times), "gaussian")
        assert counted.is_long_tailed.any() == written_out.is_long_tailed.any() == (times == 1)


@pytest.mark.parametrize("seed", range(3))
def test_rare_levels_rare_events_ties_and_few_clusters_are_not_marked(seed):
    rng, n = np.random.default_rng(seed), 1000
    x, rows = rng.normal(size=n), np.arange(n)
    data = {"x": x, "few": rows < 5, "some": rows % 40 == 0, "y": rng.normal(size=n)}
    data |= {"event": rng.random(n) < expit(x - 4.5), "count": rng.poisson(0.05, n)}
    fits = [
        ms.fit("y ~ x + few + some", data, "gaussian"),
        ms.fit("event ~ x", data, "logit"),
        ms.fit("count ~ 1", data, "poisson"),
        ms.fit("y ~ x", incomes(), "gaussian", cluster=rows % 12),
    ]
    assert not any(fit.is_long_tailed.any() for fit in fits)
    assert not any("!" in repr(fit) for fit in fits)


def test_every_output_shows_the_mark(marked):
    plain = ms.fit("np.cos(y) ~ x", incomes(), "gaussian")
    assert [line.split()[0] for line in repr(marked).splitlines() if line.endswith("  !")] == [*marked.names]
    table = ms.table(marked, plain)
    assert table.to_markdown().count(")!") == 3
    assert table.to_frame().is_long_tailed.tolist() == [True] * 3 + [False] * 3
    assert json.loads(json.dumps(marked.to_dict()))["is_long_tailed"]["x"] is True
    report = ms.report(marked, check=False, n_resamples=0).to_html()
    assert "No interval can be relied on for Intercept, x and log_sigma" in report


def test_the_bootstrap_never_finds_a_long_tailed_sample_large_enough():
    boot = ms.bootstrap(ms.fit("y ~ 1", incomes().assign(y=lambda d: d.y.round()), "poisson"), 1000)
    assert boot.validity.agreement.loc["sandwich", "lowest"] > 0.9
    assert boot.verdict.startswith("The sample is too small for Intercept, whose influence is long-tailed.")
    assert "large enough" not in repr(boot)


@pytest.mark.parametrize("design", [{}, {"cluster": "firm"}, {"weights": "w"}])
@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_a_pull_is_the_change_from_leaving_the_unit_out(family, design):
    data = incomes(80)
    fit = ms.fit("y ~ x", data, family, **design)
    found = ms.influence(fit)
    units = data.firm if "cluster" in design else data.index
    assert sorted(found.pulls.index) == sorted(set(units))
    for unit in [found.largest(1).index[0], *found.pulls.index[:2]]:
        change = fit.params - ms.fit("y ~ x", data[units != unit], family, **design).params
        assert np.abs((found.pulls.loc[unit] - change) / fit.se)[:2].max() < 0.01
    assert found.table.unit["Intercept"] == ("f1" if "cluster" in design else "id7")


def test_squared_pulls_add_up_to_the_jackknife_variance():
    counts = np.arange(100) % 3 + 1
    fit = ms.fit("y ~ x", incomes(100).assign(n=counts), "gamma", freq_weights="n")
    found = ms.influence(fit)
    assert (counts @ found.standardized**2).to_numpy() == pytest.approx(1, rel=1e-6)
    assert found.table.share.to_numpy() == pytest.approx(found.table.standardized**2, rel=1e-6)


def test_pulls_of_a_stream_and_of_sequences(tmp_path):
    data = incomes(100).reset_index(drop=True)
    for part in range(2):
        data.iloc[50 * part : 50 * part + 50].to_parquet(tmp_path / f"{part}.parquet", index=False)
    streamed, held = (ms.influence(ms.fit("y ~ x", rows, "gaussian")) for rows in (tmp_path, data))
    pd.testing.assert_frame_equal(
        streamed.pulls, held.pulls.set_axis(held.pulls.index + 1), check_index_type=False
    )

    model, recalls = (
        ms.SequenceModel("abc", {"next": ms.lag_digraph(1)}),
        ["abc", "acb", "ab", "bca", "cba"] * 4,
    )
    fit = ms.fit(model, recalls)
    change = fit.params["next"] - ms.fit(model, recalls[1:]).params["next"]
    assert ms.influence(fit).pulls["next"].iloc[0] == pytest.approx(change, rel=0.05)


def test_influence_prints_plots_and_exports(marked):
    found = ms.influence(marked)
    assert "the row that pulls it most, of 1,000" in repr(found)
    assert json.loads(json.dumps(found.to_dict()))["table"]["x"]["unit"] == "id7"
    ax = found.plot(pytest.importorskip("matplotlib.figure").Figure().subplots(), terms=["x"])
    assert [text.get_text() for text in ax.texts] == ["id7"]
    assert ax.get_yticklabels()[0].get_text() == "x !"


def test_a_parameter_with_no_error_has_no_pulls_and_a_stack_is_refused():
    data = incomes(60).assign(lone=np.arange(60) == 3, half=np.arange(60) % 2)
    found = ms.influence(ms.fit("y ~ x + lone", data, "gaussian"))
    assert found.pulls.isna().all().tolist() == [False, False, True, False]
    assert "id7" in repr(found)
    with pytest.raises(ms.SpecificationError, match="one of its fits"):
        ms.influence(ms.fit("y ~ x", data, "gaussian", by="half"))


def test_the_psus_of_a_survey_are_named_with_their_strata():
    data = incomes().assign(stratum=np.arange(1000) // 20, psu=np.arange(1000) // 5 % 4)
    fit = ms.fit("y ~ x", data, "gaussian", cluster="psu", strata="stratum")
    unit = ms.influence(fit).table.unit["Intercept"]
    assert unit == "1 in stratum 0"
    assert str(unit) in note_of(fit)
    bare = ms.fit("y ~ x", data.to_dict("list"), "gaussian", strata="stratum")
    assert ms.influence(bare).table.unit["Intercept"] == 8
