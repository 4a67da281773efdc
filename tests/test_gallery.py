"""Each example of the gallery runs, and agrees with another route to the same fit."""

import itertools
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from conftest import HERE
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import misspec as ms

GALLERY = HERE.parent / "examples" / "gallery"
pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")


def run(name):
    return SimpleNamespace(**runpy.run_path(str(GALLERY / f"{name}.py")))


def assert_is_maximum(fit, loglik, rel=1e-9):
    """`loglik` has the fit's value there, no slope, and the curvature of the classical errors."""
    params, steps = fit.params.to_numpy(), 1e-3 * np.linalg.cholesky(fit.with_cov("hessian").vcov).T
    centre = loglik(params)
    up, down = (np.array([loglik(params + sign * step) for step in steps]) for sign in (1, -1))
    assert centre == pytest.approx(fit.loglik, rel=rel)
    assert_allclose((up - down) / 2e-3, 0, atol=1e-4)
    assert_allclose((up + down - 2 * centre) / 1e-6, -1, atol=1e-3)


def test_every_example_is_tested_and_in_the_manual():
    manual = (HERE.parent / "docs" / "gallery.md").read_text(encoding="utf-8")
    paths = list(GALLERY.glob("*.py"))
    assert len(paths) >= 12
    assert [path.name for path in paths if f"test_{path.stem}" not in globals()] == []
    assert [path.name for path in paths if path.name not in manual] == []


def test_forgetting():
    """Both curves are binomial regressions with a log link."""
    example, family = run("forgetting"), sm.families.Binomial(sm.families.links.Log())
    trials = example.trials
    for fit, term in zip(example.fits, ["np.log1p(lag)", "lag"], strict=True):
        theirs = smf.glm(f"I(1 * correct) ~ {term}", trials, family=family).fit(
            start_params=[-0.2, -0.1],
            method="newton",
            cov_type="cluster",
            cov_kwds={"groups": trials.subject},
        )
        (log_a, minus_b), errors = theirs.params, theirs.bse * np.sqrt((len(trials) - 2) / (len(trials) - 1))
        assert_allclose(fit.params, [np.exp(log_a), -minus_b], rtol=1e-6)
        assert_allclose(fit.with_cov("sandwich").se, errors * [np.exp(log_a), 1], rtol=1e-5)
    assert example.comparison.preferred == 0


def test_processing_tree():
    """Three parameters for four outcomes: the estimate reproduces their shares."""
    example = run("processing_tree")
    assert_allclose(example.tree(*example.fit.params), example.subjects.mean() / example.PAIRS)
    assert example.check.pvalue < 0.05


def test_response_times():
    example = run("response_times")
    times, is_visual = example.times.ResponseTime, example.times.Stimulus == "visual"
    assert_is_maximum(
        example.fit, lambda p: stats.exponnorm.logpdf(times, p[3] / p[2], p[0] + p[1] * is_visual, p[2]).sum()
    )


def test_item_response():
    example = run("item_response")
    patterns, counts = np.unique(example.answers[example.ITEMS], axis=0, return_counts=True)
    abilities = np.linspace(-9, 9, 401)

    def loglik(p):
        own = p[0] + p[-1] * abilities[:, None]
        chance = special.expit(np.append(1, p[1:5]) * (own - np.append(0, p[5:9])))
        joint = np.where(patterns[:, None], chance, 1 - chance).prod(axis=2) * stats.norm.pdf(abilities)
        return counts @ np.log(integrate.trapezoid(joint, abilities))

    assert_is_maximum(example.fit, loglik, rel=1e-7)
    assert example.fit.dfs.min() > 100  # the rows' Hessians are far from definite, but no row is influential


def test_psychometric():
    example, effects = run("psychometric"), np.linspace(-7, 7, 57)[:, None]
    data = example.hearing
    loudness, correct, trials = data[["Loud", "Correct", "Trials"]].to_numpy().T
    is_own = data.ID.to_numpy()[:, None] == data.ID.unique()

    def loglik(params):
        threshold, incoherent, width, lapse, spread = params
        own = threshold + incoherent * (data.Noise == "incoherent").to_numpy() + spread * effects
        chance = 0.5 + (0.5 - lapse) * special.expit((loudness - own) / width)
        joint = np.exp(stats.binom.logpmf(correct, trials, chance) @ is_own) * stats.norm.pdf(effects)
        return np.log(integrate.trapezoid(joint, effects, axis=0)).sum()

    assert_is_maximum(example.fit, loglik, rel=1e-7)


def test_random_intercept():
    example = run("random_intercept")
    theirs = smf.mixedlm("Reaction ~ Days", example.sleep, groups="Subject").fit(reml=False, gtol=1e-10)
    spreads = np.sqrt([theirs.scale, theirs.cov_re.iloc[0, 0]])
    assert_allclose(example.fit.params, [*theirs.fe_params, *spreads], rtol=1e-4)
    assert example.fit.loglik == pytest.approx(theirs.llf, rel=1e-9)
    assert example.fit.se["days"] > 1.5 * example.fit.classical_se["days"]


def test_path_model():
    """A recursive model is a chain of regressions."""
    example = run("path_model")
    first, second = (smf.ols(f, example.countries).fit(cov_type="HC0") for f in ("y1 ~ x1", "y5 ~ y1 + x1"))
    assert_allclose(example.fit.params[:3], [*first.params[1:], *second.params[1:]])
    assert_allclose(example.fit.with_cov("sandwich").se[:3], [*first.bse[1:], *second.bse[1:]])
    total = smf.ols("y5 ~ x1", example.countries).fit().params["x1"]
    assert example.effects.params["total"] == pytest.approx(total)


def test_hidden_markov():
    """Against the sum over all 16 paths."""
    example = run("hidden_markov")
    seen = example.children.resp.to_numpy().reshape(-1, 1, 4)
    paths = np.array(list(itertools.product([0, 1], repeat=4)))

    def loglik(p):
        stay, wheeze = p[1:3][paths[:, :-1]], p[3:][paths]
        prior = np.where(paths[:, 0], p[0], 1 - p[0]) * np.where(np.diff(paths), 1 - stay, stay).prod(axis=1)
        return np.log(np.where(seen, wheeze, 1 - wheeze).prod(axis=2) @ prior).sum()

    assert_is_maximum(example.fit, loglik)


def test_markov_field():
    """The Ising model is the log-linear model of the table of patterns, with all two-way terms."""
    example = run("markov_field")
    table = example.answers[example.ITEMS].value_counts().reset_index()
    theirs = smf.poisson(f"count ~ ({' + '.join(example.ITEMS)}) ** 2", table).fit(disp=False)
    assert_allclose(example.fit.params, theirs.params[1:], rtol=1e-6)
    assert_allclose(example.fit.classical_se, theirs.bse[1:], rtol=1e-6)
    assert_allclose(ms.bootstrap(example.fit, 100, method="model").se, theirs.bse[1:], rtol=0.3)


def test_neural_network():
    example = run("neural_network")
    times, accel = example.crash.times.to_numpy(), example.crash.accel.to_numpy()
    theirs = optimize.least_squares(
        lambda p: p[6] + np.tanh((times[:, None] - p[:2]) / p[2:4]) @ p[4:6] - accel,
        [15, 25, 3, 3, -30, 30, 0],
        ftol=1e-14,
        xtol=1e-14,
    )
    assert_allclose(example.fit.params, [*theirs.x, theirs.fun.std()], rtol=1e-5)
    assert len(example.fit.maxima) > 1


def test_diffusion():
    """The series for long times (Feller 1968) is another formula for the same density."""
    example, k = run("diffusion"), np.arange(1, 400)[:, None]
    trials = example.trials

    def loglik(params):
        easy, hard, width, delay = params
        drift = np.where(trials.correct, 1, -1) * np.where(trials.condition == "easy", easy, hard)
        time = trials.rt.to_numpy() - delay
        series = np.sum(k * np.sin(k * np.pi / 2) * np.exp(-((k * np.pi / width) ** 2) * time / 2), axis=0)
        return np.sum(np.log(np.pi / width**2 * series) + drift * width / 2 - drift**2 * time / 2)

    assert_is_maximum(example.fit, loglik)


def test_garch():
    """From arch 9.0, with the sample's variance as its backcast. Its derivatives are numerical."""
    fit = run("garch").fit
    assert fit.loglik == pytest.approx(-3480.0883396, abs=1e-6)
    assert_allclose(fit.params, [0.05412546, 0.00464836, 0.0524241, 0.94411514], rtol=1e-5)
    assert_allclose(fit.with_cov("sandwich").se, [0.01451687, 0.00275808, 0.01484492, 0.01590352], rtol=3e-4)


def test_factor_model():
    example = run("factor_model")
    answers = example.people[example.ITEMS].to_numpy()
    patterns = ~np.isnan(answers)

    def loglik(params):
        mean, loading, unique = params.reshape(3, -1)
        covariance, total = np.outer(loading, loading) + np.diag(unique), 0
        for seen in np.unique(patterns, axis=0):
            law = stats.multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)])
            total += np.sum(law.logpdf(answers[(patterns == seen).all(axis=1)][:, seen]))
        return total

    assert example.fit.nobs == 2800 > patterns.all(axis=1).sum()
    assert_is_maximum(example.fit, loglik)


def test_q_learning():
    example = run("q_learning")
    own = example.trials.query("subject == 3")

    def loglik(params):
        (rate, beta, habit), values, last, total = params, [0.5, 0.5], None, 0.0
        for choice, reward in zip(own.choice, own.reward, strict=True):
            utilities = [beta * values[arm] + habit * (arm == last) for arm in (0, 1)]
            total += utilities[choice] - np.logaddexp(*utilities)
            values[choice] += rate * (reward - values[choice])
            last = choice
        return total

    assert_is_maximum(example.each[3], loglik)
    assert (example.comparison.relation, example.comparison.preferred) == ("nested", 1)
    lower, upper = example.mean_habit.conf_int().loc["Intercept"]
    assert lower < 0.4 < upper
