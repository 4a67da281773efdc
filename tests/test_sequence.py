"""The sequence model's arithmetic: reference values, a plain reading of the paper, and identities."""

import functools
import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import reference
from scipy import stats
from scipy.special import log_softmax

import misspec as ms
from misspec.io.rows import SamplingColumns
from misspec.models.sequence import steps as step_batches

REFERENCE = reference("sequence")
POSITIONS = range(1, 25)
LAGS = {"lag+1": ms.lag_digraph(1), "lag-1": ms.lag_digraph(-1), "lag2": ms.lag_digraph(2, -2)}


@functools.cache
def morton():
    from psifr import fr

    return fr.sample_data("Morton2013")


def into(targets):
    return [(source, target) for source in POSITIONS for target in targets]


def bound(model, data):
    found = model.bind(data, SamplingColumns())
    return found.model, found.sample.table


def theta_of(model, params):
    return np.linalg.solve(model.basis, [params[name] for name in model.names])


def assert_matches(fit, expected, covs):
    assert fit.params.to_dict() == pytest.approx(expected["params"], rel=1e-9)
    assert fit.loglik == pytest.approx(expected["loglik"], rel=1e-12)
    for cov, name in covs.items():
        assert fit.with_cov(cov).se.to_dict() == pytest.approx(expected["se"][name], rel=1e-8)


def tiny_model():
    digraphs = {name: ms.matrix_digraph(w, rows="to") for name, w in REFERENCE["tiny"]["digraphs"].items()}
    return ms.SequenceModel(range(3), digraphs, mu=0.5, start=0)


@pytest.mark.parametrize("point", ["at_fixed_params", "at_mle"])
def test_terms_of_the_small_reference(point):
    expected = REFERENCE["tiny"][point]
    model, block = bound(tiny_model(), REFERENCE["tiny"]["sequences"])
    terms = model.evaluate(theta_of(model, expected["params"])[None], block)
    np.testing.assert_allclose(terms.loglik[0], expected["loglik_per_sequence"], atol=1e-12)
    np.testing.assert_allclose(terms.scores[0].T, expected["scores"], atol=1e-12)
    np.testing.assert_allclose(terms.hessian()[0] / 6, expected["A"], atol=1e-12)
    np.testing.assert_allclose(terms.outer()[0] / 6, expected["B"], atol=1e-12)


def test_fit_and_probabilities_of_the_small_reference():
    tiny, model = REFERENCE["tiny"], tiny_model()
    fit = ms.fit(model, tiny["sequences"])
    assert_matches(fit, tiny["at_mle"], {name: name for name in ("hessian", "opg", "sandwich")})
    least = np.linalg.eigvalsh(tiny["at_mle"]["A"])[0]
    assert f"unique by Theorem 3: the least eigenvalue of A is {least:.3g}" in fit.notes[0]
    params, expected = tiny["at_fixed_params"]["params"], tiny["at_fixed_params"]["first_sequence"]["q"]
    np.testing.assert_allclose(model.probabilities(params, tiny["sequences"]).loc[0][:3], expected)
    np.testing.assert_allclose(model.next_state(params, [1, 2]), expected[2])
    np.testing.assert_allclose(model.next_state(params), expected[0])


def morton_paper():
    digraphs = LAGS | {"self": ms.lag_digraph(0), "primacy": into([1]), "recency": into([22, 23, 24])}
    return ms.SequenceModel(POSITIONS, digraphs, mu=0.5, start="uniform", unknown="drop"), morton()


def morton_masked():
    model = ms.SequenceModel(
        POSITIONS,
        LAGS | {"same_category": ms.same_digraph("category")},
        features={"primacy": [1], "recency": [22, 23, 24]},
        first_step={"first_is_last": [24]},
        mu="estimate",
        no_repeats=True,
        length=None,
        unknown="drop",
        repeats="drop",
    )
    return model, morton().query("list_type == 'mixed'")


@pytest.mark.parametrize("expected", REFERENCE["morton2013"], ids=lambda case: case["id"])
def test_real_recall_reference(expected):
    model, data = {"morton_paper": morton_paper, "morton_masked": morton_masked}[expected["id"]]()
    fit = ms.fit(model, data)
    assert_matches(fit, expected, {name: name for name in ("hessian", "opg", "sandwich")})
    assert_matches(ms.fit(model, data, cluster="subject"), expected, {"sandwich": "cluster"})
    steps = ms.transitions(fit)
    assert steps.observed.sum().sum() + steps.first.observed.sum() == expected["n_steps"]
    assert fit.nobs == expected["nobs"]


# Five states, with a shared digraph, one for each sequence, a feature and a first-step feature.
RNG = np.random.default_rng(0)
DATA = [RNG.permutation(5)[:length].tolist() for length in (3, 0, 5, 1, 4, 2, 5)]
SHARED, EACH = 3 * RNG.normal(size=(5, 5)), RNG.normal(size=(len(DATA), 5, 5))
FEATURE, START = 2000 + RNG.normal(size=5), RNG.random(5)
PARAMS = {"shared": 0.2, "each": -0.6, "feature": 0.4, "first": 0.9, "lambda": 2.7, "p": 0.6, "mu": -0.4}
VARIANTS = {
    "paper": {},
    "markov": {"mu": 0, "varies": False},
    "shared": {"varies": False},
    "estimated": {"mu": "estimate"},
    "truncated": {"no_repeats": True},
    "binomial": {"no_repeats": True, "length": "binomial", "mu": "estimate"},
    "given": {"length": None, "mu": 1.1},
    "elementwise": {"update": lambda x, y: np.tanh(x + 0.7 * y)},
    "normalised": {"update": lambda x, y: (x + y) / (x + y).sum()},
}


def variant(varies=True, **options):
    digraphs = {"shared": SHARED, "each": EACH if varies else EACH[0]}
    return ms.SequenceModel(
        range(5),
        {name: ms.matrix_digraph(matrix, rows="to") for name, matrix in digraphs.items()},
        features={"feature": dict(enumerate(FEATURE))},
        first_step={"first": [2]},
        start=dict(enumerate(START)),
        **options,
    )


def plain_loglik(i, varies=True, mu=0.5, update=None, no_repeats=False, length="poisson"):
    """Equations 24 to 29, a step at a time."""
    p, sequence, memory, total = PARAMS, DATA[i], START, 0.0
    mu = p["mu"] if mu == "estimate" else mu
    for t, state in enumerate(sequence):
        logits = (p["shared"] * SHARED + p["each"] * EACH[i * varies]) @ memory + p["feature"] * FEATURE
        logits[2] += p["first"] * (t == 0)
        if no_repeats:
            logits[sequence[:t]] = -np.inf
        total += log_softmax(logits)[state]
        memory = update(np.eye(5)[state], memory) if update else np.eye(5)[state] + mu * memory
    if length == "binomial":
        return total + stats.binom.logpmf(len(sequence), 5, p["p"])
    if length == "poisson":
        law = stats.poisson(p["lambda"])
        return total + law.logpmf(len(sequence)) - no_repeats * law.logcdf(5)
    return total


@pytest.fixture(params=VARIANTS)
def case(request):
    model, block = bound(variant(**VARIANTS[request.param]), DATA)
    return model, block, theta_of(model, PARAMS), VARIANTS[request.param]


def test_loglik_is_the_papers(case):
    model, block, theta, options = case
    expected = [plain_loglik(i, **options) for i in range(len(DATA))]
    for order in range(3):
        np.testing.assert_allclose(model.evaluate(theta[None], block, order).loglik[0], expected, atol=1e-11)


def test_derivatives_match_differences(case):
    model, block, theta, _ = case
    k, step, weights = len(theta), 1e-5, np.arange(1.0, len(block) + 1)
    at, up, down = (model.evaluate(theta + s * np.eye(k)[: k if s else 1], block) for s in (0, step, -step))
    matrices = np.random.default_rng(1).normal(size=(1, 3, k, k))
    matrices += matrices.swapaxes(2, 3)

    def slope(of):
        return (of(up) - of(down)) / (2 * step)

    close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-6)
    close(at.scores[0], slope(lambda terms: terms.loglik))
    close(at.derivatives[2][0], -slope(lambda terms: terms.scores))
    close(at.trace_gradient(matrices, weights)[0].T, slope(lambda terms: terms.traces(matrices) @ weights))


@pytest.mark.parametrize(("n_thetas", "n_draws"), [(3, 3), (1, 3), (3, 1), (3, 0)])
def test_a_batch_is_its_members(case, n_thetas, n_draws):
    model, block, theta, _ = case
    thetas, k = theta * np.linspace(0.8, 1.1, n_thetas)[:, None], len(theta)
    draws = model.simulate(theta, block, np.random.default_rng(2), n_draws) if n_draws else {}
    together = model.evaluate(thetas, replace(block, draws=draws), 3)
    weights, matrix = np.random.default_rng(3).random((3, len(block))), np.ones((1, 1, k, k))
    for r in range(3):
        y = draws["y"][r % n_draws] if draws else block.columns["y"]
        alone = model.evaluate(thetas[[r % n_thetas]], replace(block, columns={**block.columns, "y": y}), 3)
        for batch, member in zip(together.derivatives, alone.derivatives, strict=True):
            np.testing.assert_allclose(batch[r], member[0], atol=1e-10)
        third = together.trace_gradient(matrix, weights)[r]
        np.testing.assert_allclose(third, alone.trace_gradient(matrix, weights[r])[0], atol=1e-9)


def test_blocks_batches_and_pooling_change_nothing(case, monkeypatch):
    model, block, theta, _ = case
    whole = model.evaluate(theta[None], block).derivatives
    monkeypatch.setattr(step_batches, "STEP_BATCH_CELLS", 70)
    monkeypatch.setattr(step_batches, "MOST_KEPT_CELLS", 70)
    terms = model.evaluate(theta[None], block)
    np.testing.assert_allclose(terms.loglik, whole[0], atol=1e-11)
    np.testing.assert_allclose(terms.gradient(), whole[1].sum(axis=-1), atol=1e-11)
    np.testing.assert_allclose(terms.hessian(), whole[2].sum(axis=-1), atol=1e-11)
    for size in (1, 4):
        parts = [model.evaluate(theta[None], part).derivatives for part in block.split(size)]
        for expected, pieces in zip(whole, zip(*parts, strict=True), strict=True):
            np.testing.assert_allclose(np.concatenate(pieces, axis=-1), expected, atol=1e-11)


def test_simulated_data_obey_the_score_and_information_identities(case):
    model, block, theta, _ = case
    draws = model.simulate(theta, block, np.random.default_rng(4), 1500)
    terms = model.evaluate(theta[None], replace(block, draws=draws))
    for values in (terms.gradient(), terms.outer() - terms.hessian()):
        assert np.abs(values.mean(axis=0) / stats.sem(values)).max() < 4


@pytest.mark.parametrize("length", ["poisson", "binomial"])
def test_sequences_without_repeats_have_a_proper_law_and_are_drawn_from_it(length):
    everything = [list(order) for size in range(4) for order in itertools.permutations("abc", size)]
    specification = ms.SequenceModel(
        "abc", {"shared": [("a", "b", 5), ("c", "a", -4)]}, no_repeats=True, length=length
    )
    model, block = bound(specification, everything)
    chances = np.exp(model.evaluate(theta_of(model, PARAMS)[None], block).loglik[0])
    assert chances.sum() == pytest.approx(1, abs=1e-12)
    drawn = specification.simulate({name: PARAMS[name] for name in model.names}, 20_000)
    assert stats.chisquare([drawn.count(each) for each in everything], 20_000 * chances).pvalue > 0.001


def test_weights_of_any_size_give_the_same_fit():
    data = tiny_model().simulate({"forward": 1, "home": 0.5, "lambda": 6}, 60)
    fits = [
        ms.fit(ms.SequenceModel(range(3), {"w": [(0, 1, unit), (1, 2, 2 * unit)]}), data)
        for unit in (1, 1e-9, 1e9)
    ]
    for fit, unit in zip(fits, (1, 1e-9, 1e9), strict=True):
        np.testing.assert_allclose(fit.params * [unit, 1], fits[0].params)
        np.testing.assert_allclose(fit.se * [unit, 1], fits[0].se)
        assert fit.notes[0].rpartition(" ")[2][0] != "-"


def test_many_states_are_held_sparse_with_the_closed_form_estimate():
    size, steps = 3000, np.random.default_rng(5).integers(3000, size=(200, 2))
    steps[:50, 1] = (steps[:50, 0] + 1) % size
    ring = [(state, (state + 1) % size) for state in range(size)]
    fit = ms.fit(ms.SequenceModel(range(size), {"ring": ring}, length=None), steps)
    share = np.mean((steps[:, 1] - steps[:, 0]) % size == 1)
    assert fit.params["ring"] == pytest.approx(np.log((size - 1) * share / (1 - share)))


def test_an_update_in_jax_runs_in_double_precision():
    import jax.numpy as jnp

    ours, theirs = (variant(update=lambda x, y, on=on: on.tanh(x + 0.7 * y)) for on in (np, jnp))
    params = {name: PARAMS[name] for name in ours.names}
    pd.testing.assert_frame_equal(
        ours.probabilities(params, DATA), theirs.probabilities(params, DATA), rtol=1e-12, atol=0
    )


def test_fitting_does_not_import_jax():
    script = (
        "import sys, misspec as ms\n"
        "model = ms.SequenceModel('abc', {'next': ms.lag_digraph(1)})\n"
        "print(ms.fit(model, ['abc', 'ba', 'cab', 'acbb']).nobs, 'jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["4", "False"]
