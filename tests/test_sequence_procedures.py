"""Every procedure on sequence fits, Golden's findings on real recall, and fits that have no estimate."""

import functools
import runpy

import numpy as np
import pandas as pd
import pytest
from conftest import HERE
from matplotlib.figure import Figure
from scipy import stats
from test_sequence import POSITIONS, into, morton

import misspec as ms

EXAMPLES = HERE.parent / "examples"
STORY = runpy.run_path(EXAMPLES / "simulate_story_recall.py")
RECALLS = pd.read_csv(EXAMPLES / "story_recall.csv").eval("pair = (sequence - 1) // 2")
PAPER = {"forward": ms.lag_digraph(1), "backward": ms.lag_digraph(-1), "recency": into([22, 23, 24])}


def story_model(digraphs=("temporal", "causal"), **options):
    settings = {"mu": 0.3, "first_step": {"opening": ["storm"]}, "no_repeats": True, "length": "binomial"}
    chosen = {name: STORY["DIGRAPHS"][name] for name in digraphs}
    return ms.SequenceModel(STORY["EVENTS"], chosen, **settings | options)


@functools.cache
def story_fit(*digraphs, cluster=None, **options):
    return ms.fit(story_model(digraphs or STORY["DIGRAPHS"], **options), RECALLS, cluster=cluster)


def first_subjects():
    return morton()[morton().subject.isin(morton().subject.unique()[:24])]


def test_the_example_files_are_what_their_script_writes():
    written = pd.DataFrame(STORY["retellings"](np.random.default_rng(0)))
    pd.testing.assert_frame_equal(written, RECALLS.drop(columns="pair"), check_dtype=False)


def test_wald_tests_within_and_between_groups():
    groups = ms.fit(story_model(), RECALLS, by="delay")
    apart = {name: ms.fit(story_model(), rows) for name, rows in RECALLS.groupby("delay")}
    pd.testing.assert_frame_equal(groups.vcov, ms.stack(apart).vcov)
    late, soon = apart.values()
    z = (late.params - soon.params) / np.hypot(late.se, soon.se)
    assert ms.wald(groups, "delayed.p = immediate.p").statistic == pytest.approx(z["p"] ** 2)
    assert ms.between_groups(groups, "temporal").statistic == pytest.approx(z["temporal"] ** 2)
    assert ms.wald(late, "causal = 0").pvalue == pytest.approx(late.pvalues["causal"])


@pytest.mark.parametrize("unit", [None, "pair"])
def test_the_default_errors_are_near_those_of_refitting_without_each_unit(unit):
    data, model, column = RECALLS.query("sequence <= 30"), story_model(), unit or "sequence"
    fit = ms.fit(model, data, cluster=unit)
    moves = [ms.fit(model, data[data[column] != left]).params - fit.params for left in data[column].unique()]
    np.testing.assert_allclose(fit.se, np.linalg.norm(moves, axis=0), rtol=0.06)


def test_frequency_weights_are_repeated_sequences():
    lists, counts = RECALLS.groupby("sequence").state.agg(list), 1 + np.arange(80) % 3
    weighted, repeated = (
        ms.fit(story_model(), lists, freq_weights=counts),
        ms.fit(story_model(), lists.repeat(counts)),
    )
    pd.testing.assert_frame_equal(weighted.vcov, repeated.vcov)
    pd.testing.assert_frame_equal(ms.transitions(weighted).predicted, ms.transitions(repeated).predicted)


@pytest.mark.parametrize(
    "test",
    [
        functools.partial(ms.check, n_simulations=39),
        functools.partial(ms.check, method="multipliers"),
        lambda fit: ms.gimt(fit, "log_gaic", n_simulations=39),
    ],
)
def test_tellers_who_differ_are_detected_and_draws_from_the_fit_are_not(test):
    model, fit = story_model(), story_fit()
    assert test(fit).pvalue <= 0.05 < test(ms.fit(model, model.simulate(fit, 80))).pvalue


def test_check_allows_for_clusters_and_an_estimated_mu():
    result = ms.check(story_fit(cluster="pair", mu="estimate"))
    assert result.rejected
    assert "40 clusters" in " ".join(str(result).split())


@pytest.mark.parametrize("cluster", [None, "pair"])
def test_compare_tells_nested_theories_from_rival_ones(cluster):
    fit = functools.partial(story_fit, cluster=cluster)
    rivals, nested = ms.compare(fit("causal"), fit("temporal")), ms.compare(fit("causal"), fit())
    assert (rivals.method, rivals.preferred) == ("Shi's test", None)
    assert (nested.method, nested.preferred) == ("Robust likelihood ratio", 1)
    memory = ms.compare(fit(), fit(mu="estimate"))
    assert memory.wilks.pvalue == pytest.approx(
        stats.chi2.sf(2 * (fit(mu="estimate").loglik - fit().loglik), 1)
    )


def test_a_model_of_the_lengths_is_not_compared_with_one_that_takes_them_as_given():
    with pytest.raises(ms.InferenceError, match="lengths as given"):
        ms.compare(story_fit(), story_fit(length=None))


def test_resamples_match_the_robust_errors_and_draws_from_the_model_the_classical_ones():
    for fit in (story_fit(), story_fit(cluster="pair")):
        np.testing.assert_allclose(ms.bootstrap(fit, 400).se, fit.se, rtol=0.12)
    np.testing.assert_allclose(ms.bootstrap(story_fit(), 400, method="model").se, fit.classical_se, rtol=0.12)


def test_the_report_answers_all_four_questions(tmp_path):
    fits = {"both": story_fit(cluster="pair"), "causal": story_fit("causal", cluster="pair")}
    ms.report(fits, tmp_path / "report.html", n_resamples=50)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "was not done" not in page
    for words in ("80 sequences", "rejected as misspecified", "closer to the truth", "clusters of pair"):
        assert words in page


def test_figure_two():
    model = ms.SequenceModel(POSITIONS, PAPER, mu=0, start="uniform", unknown="drop")
    groups = ms.fit(model, first_subjects().query("list <= 8"), by="list")
    gaps = ms.bootstrap(groups, 300).gaps
    assert groups.vcov.shape == (32, 32)
    assert gaps["sandwich"] < 0.1
    assert gaps[["A^-1", "B^-1"]].tolist() == pytest.approx([0.965, 1.188], abs=0.05)


def test_a_self_loop_has_no_estimate_in_just_the_groups_where_nobody_says_a_word_twice_running():
    model = ms.SequenceModel(POSITIONS, PAPER | {"self": ms.lag_digraph(0)}, mu=0, unknown="drop")
    data, keys = first_subjects(), ["subject", "list", "item"]
    recalls = data.query("trial_type == 'recall'")[keys].merge(data.query("trial_type == 'study'")[keys])
    with_loops = set(recalls[(recalls == recalls.shift()).all(axis=1)].list)
    assert len(with_loops) == 48 - 14
    for number, rows in data.groupby("list"):
        if number in with_loops:
            assert "The maximum exists" in ms.fit(model, rows).notes[0]
        else:
            with pytest.raises(ms.SeparationError, match="the digraph 'self' falls"):
                ms.fit(model, rows)


@pytest.mark.parametrize(
    ("digraphs", "options", "error", "message"),
    [
        ({"stay": ms.lag_digraph(0)}, {}, ms.IdentificationError, "Theorem 3 fails.* the digraph 'stay'"),
        ({"a": [(0, 1)], "b": [(0, 1, 2)]}, {}, ms.IdentificationError, "digraph 'a' and the digraph 'b'"),
        ({"a": [(0, 2)]}, {"length": "binomial"}, ms.SeparationError, "every sequence visits all"),
        ({"a": [(0, 2)]}, {}, ms.SeparationError, "every sequence visits all"),
        ({"a": [(3, 0)]}, {"length": None, "mu": 0}, ms.SeparationError, "the digraph 'a' rises"),
    ],
)
def test_a_fit_with_no_estimate_names_the_part_at_fault(digraphs, options, error, message):
    data = [[0, 1, 2, 3], [0, 2, 1, 3], [3, 0, 1, 2], [1, 0, 2, 3], [2, 1, 3, 0]] * 2
    with pytest.raises(error, match=message):
        ms.fit(ms.SequenceModel(range(4), digraphs, no_repeats=True, **options), data)


def test_transitions_add_up_the_steps_and_their_probabilities():
    steps, chances = ms.transitions(story_fit()), story_model().probabilities(story_fit(), RECALLS)
    source = RECALLS.groupby("sequence").state.shift()
    assert steps.observed.loc["storm", "outage"] == ((source == "storm") & (RECALLS.state == "outage")).sum()
    taken = chances.loc[list(zip(RECALLS.sequence, RECALLS.position, strict=True))]
    np.testing.assert_allclose(steps.predicted, taken.groupby(source.to_numpy()).sum().loc[STORY["EVENTS"]])
    assert steps.first.loc["storm", "predicted"] == pytest.approx(steps.first.loc["storm", "observed"])


def test_the_lag_curve_is_psifrs():
    from psifr import fr

    data = morton().query("subject == 1")
    merged = fr.merge_free_recall(data).query("not intrusion and repeat == 0").copy()
    merged["output"] = merged.groupby("list").output.rank()
    expected = fr.lag_crp(merged).reset_index().set_index("lag").prob.dropna()
    model = ms.SequenceModel(POSITIONS, PAPER, no_repeats=True, unknown="drop", repeats="drop")
    np.testing.assert_allclose(ms.transitions(ms.fit(model, data)).by_lag.observed, expected)


def test_the_plots_show_the_fitted_numbers():
    fit = story_fit()
    digraphs, steps = ms.fitted_digraphs(fit), ms.transitions(fit)
    assert digraphs.total.loc["storm", "outage"] == pytest.approx(fit.params[["temporal", "causal"]].sum())
    arcs, matrix, pairs, lags = Figure().subplots(4)
    assert len(digraphs.plot(arcs).patches) == 22
    np.testing.assert_allclose(digraphs.plot(matrix, kind="matrix").images[0].get_array(), digraphs.total)
    assert steps.plot(pairs).collections[0].get_offsets().sum(axis=0).tolist() == pytest.approx([553, 553])
    np.testing.assert_allclose(steps.plot(lags, kind="lag").lines[1].get_ydata()[9], steps.by_lag.observed[1])
    assert "553 transitions" in str(steps)
    assert str(digraphs).splitlines()[-1].split() == ["causal", "1.549", "11", "1.549"]


def test_a_sample_that_lacks_rare_double_repeats_is_not_rejected_for_it():
    model = ms.SequenceModel(range(24), {"self": [(i, i) for i in range(24)]}, mu=0)
    data = model.simulate({"self": -2.3, "lambda": 12}, 1920, rng=3)
    assert ms.check(ms.fit(model, data, cluster=np.arange(1920) // 12)).pvalue > 0.1
