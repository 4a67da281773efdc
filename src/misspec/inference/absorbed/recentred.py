"""The regression that `check` tests: one whose rows have lost what fitting the effects adds to B - A.

That is of order 1/T in each row. It is measured on responses that are drawn from the fit, with the effects
fitted again. The draws keep each level's score near the data's, so they hardly depend on its noisy effect. In
a logit or a Poisson regression, they keep its total. The noise of so few draws adds to each unit's own, so
the test allows for it.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import is_definite, scaled_inverse
from misspec.core.model import Model, SolverHints
from misspec.core.quadratic_forms import Symmetric
from misspec.core.sample import Sample
from misspec.core.terms import Terms, weighted
from misspec.errors import EstimationError, InferenceError
from misspec.estimation.estimate import Estimate
from misspec.estimation.replicates import expanded
from misspec.estimation.sums import total_terms
from misspec.inference import calibration
from misspec.inference.absorbed.means import as_regression
from misspec.inference.absorbed.requirements import absorbed_model, corrected, in_independent_units
from misspec.models.absorbed.ascent import towards_best_effects
from misspec.models.absorbed.model import Absorbed
from misspec.models.absorbed.profile import Panel, Point
from misspec.models.absorbed.projection import Projection
from misspec.models.index_terms import IndexTerms, Partials
from misspec.models.regression.added_terms import RegressionTerms
from misspec.models.regression.model import Regression

MOST_REDRAWS = 50
"""After so many tries, a level keeps the data's responses."""
REFIT_STEPS = 3
"""Of Newton's method, for the effects of a draw."""
_REMEDY = "The robust errors do not depend on the test."
_NOTE = (
    "What the absorbed effects take from the residuals is found as if the rows of a level were independent, "
    "so serial correlation can also cause a rejection."
)


def recentred(estimate: Estimate, rng: np.random.Generator) -> Estimate:
    estimate = expanded(in_independent_units(corrected(estimate), "The test", _REMEDY))
    model, block = absorbed_model(estimate), estimate.sample.table
    if model.family.simulate is None:
        raise InferenceError(f"With absorbed effects, the test needs a family with simulate=. {_REMEDY}")
    panel = Panel(model.family, block, [model.grouping(block, j) for j in model.solved])
    kinds, lacking = _lacking_terms(estimate)
    with np.errstate(all="ignore"):
        added = _centred_columns(panel, model.point(block), lacking, rng)
    sample = estimate.sample.map(lambda block: replace(block, columns={**block.columns, **added}))
    tested = Recentred(model, _Lacking(kinds, len(lacking)))
    hessian = total_terms(tested, sample, estimate.theta[None], lambda t, b: t.hessian(b.multiplier))[0]
    if not (np.isfinite(hessian).all() and is_definite(hessian)):
        raise InferenceError(
            f"The data are too unlike those that the {model.family.name} family gives for the test to allow "
            f"for the absorbed effects. {_REMEDY}"
        )
    return replace(estimate, model=tested, sample=sample, hessian=hessian, notes=(_NOTE,))


def _lacking_terms(estimate: Estimate) -> tuple[list[str], list[Array]]:
    """The kinds of a regression's score tests, and the columns that they add to its mean and dispersion."""
    rows = as_regression(estimate)
    assert isinstance(rows.model, Regression)
    block, theta = rows.sample.table, rows.theta[None]
    added = replace(RegressionTerms.of(rows.model, rows.theta, rows.sample, False), has_zeros=False)
    return added.kinds, [
        columns for columns, _ in added.scores(theta, block, rows.model.evaluate(theta, block))
    ]


def _centred_columns(
    panel: Panel, point: Point, lacking: list[Array], rng: np.random.Generator
) -> dict[str, Array]:
    """What `Recentred` reads. Each row's slopes and part of B - A get a mean of zero under the model."""
    n, p = len(panel.block), 1 + len(point.auxiliary)
    count = int(np.clip(calibration.CENTRING_CELLS // n, *calibration.CENTRING_DRAWS))
    density, (left, right) = point.density(panel.family, panel.block, 2), np.transpose(_pairs(p))
    slopes = np.vstack(density.slopes)
    means, products = np.zeros((p + len(left), n)), np.zeros((p + len(left), p, n))
    for drawn in itertools.islice(_refitted_draws(panel, point, count, rng), count):
        values = _values(drawn)
        means += values / count
        products += values[:, None] * values[:p] / count
    # These are the covariances of a row less its `means`, whose noise they include.
    covariances = (products - means[:, None] * means[:p]) * (count + 1) / (count - 1)
    spreads = covariances[left, right]
    rates = covariances[p:] - means[left, None] * covariances[right] - means[right, None] * covariances[left]
    expected = means[p:] - products[left, right]
    second = np.vstack(
        [density.derivative(2)[pair] - each for pair, each in zip(_pairs(p), expected, strict=True)]
    )
    slopes, second = slopes - means[:p], second - spreads

    # The curvatures that weight the design's residuals must not depend on the rows' own responses.
    projection = Projection(panel.groupings, np.maximum(-expected[0], 0) * panel.weights)
    within = projection.residuals(point.within)
    added = {f"lacking{j}": (each if j else projection.residuals(each)).T for j, each in enumerate(lacking)}

    # The means are moved to the theta at which the centred scores sum to zero.
    designs, weights = [within, *np.ones((p - 1, 1, n))], panel.block.multiplier
    linear = IndexTerms(designs, lambda: np.zeros((1, n)), _partials(slopes, -spreads))
    move = scaled_inverse(linear.hessian(weights)[0]) @ linear.gradient(weights)[0]
    along = np.array([move[place] @ x for place, x in zip(linear.slices, designs, strict=True)])
    slopes -= np.einsum("vjn,jn->vn", covariances[:p], along)
    second -= np.einsum("vjn,jn->vn", rates, along)
    return added | {"within": within.T, "slopes": slopes.T, "second": second.T, "rates": -rates.T}


def _partials(slopes: Array, second: Array) -> Iterator[Partials]:
    yield {(j,): each[None] for j, each in enumerate(slopes)}
    yield dict(zip(_pairs(len(slopes)), second[:, None], strict=True))


def _pairs(p: int) -> list[tuple[int, ...]]:
    return list(itertools.combinations_with_replacement(range(p), 2))


def _values(density: IndexTerms) -> Array:
    """Each row's slopes in its p predictors, and then its part of B - A in each pair of them."""
    slopes, second = density.slopes, density.derivative(2)
    return np.vstack([*slopes, *(slopes[j] * slopes[m] + second[j, m] for j, m in _pairs(len(slopes)))])


def _refitted_draws(panel: Panel, point: Point, count: int, rng: np.random.Generator) -> Iterator[IndexTerms]:
    """The data's own fit did not fail, so a draw whose refit does is replaced."""
    scores = panel.groupings[0].tally(point.density(panel.family, panel.block, 2).slopes[0][0])
    for _ in range(calibration.MOST_ATTEMPTS_PER_DRAW * count):
        block = replace(panel.block, columns={**panel.block.columns, **_draw(panel, point, scores, rng)})
        with contextlib.suppress(EstimationError):
            found = towards_best_effects(replace(panel, block=block), point, REFIT_STEPS)
            yield found.density(panel.family, block, 2)
    raise InferenceError(
        f"Most data sets that are drawn from the fit have no best absorbed effects. {_REMEDY}"
    )


def _draw(panel: Panel, point: Point, scores: Array, rng: np.random.Generator) -> dict[str, Array]:
    """Each level of the largest factor is drawn again and again, until its score is near that in `scores`."""
    family, grouping, columns = panel.family, panel.groupings[0], panel.block.columns
    assert family.simulate is not None
    rows, ends = np.arange(len(panel.block)), _ends_of_follow_up(panel, point, rng)
    kept = {name: columns[name].copy() for name in (["y"] if ends is None else ["y", "event"])}
    for _ in range(MOST_REDRAWS):
        predictors = [point.predictor[None, rows], *point.auxiliary[:, None, None]]
        extras = {name: columns[name][None, rows] for name in family.columns}
        y = np.asarray(family.simulate(rng, *predictors, **extras), float)
        if family.traits.least_squares:  # the residuals do not depend on the effects
            return {"y": y[0]}
        if ends is not None:
            y, extras["event"] = np.minimum(y, ends[rows]), (y <= ends[rows]).astype(float)
        density, codes = family.terms([], y, predictors, extras, 2), grouping.codes[rows]
        own = np.bincount(codes, density.derivative(1)[0,][0], len(scores))
        curvatures = np.broadcast_to(-density.derivative(2)[0, 0], y.shape)
        information = np.bincount(codes, curvatures[0], len(scores))
        is_near = ((own - scores) ** 2 < calibration.NEAR_SCORE**2 * information)[codes]
        for name, values in kept.items():
            values[rows[is_near]] = extras.get(name, y)[0, is_near]
        if not len(rows := rows[~is_near]):
            break
    return kept


def _ends_of_follow_up(panel: Panel, point: Point, rng: np.random.Generator) -> Array | None:
    """Where there is an event, the time at which each row would be censored if it never failed."""
    if (rule := panel.family.rules.get("event")) is None or rule.observed is None:
        return None
    never = np.full((1, len(panel.block)), np.inf)
    return rule.observed(rng, never, panel.block.columns, point.within)["y"][0]


@dataclass(frozen=True, eq=False)
class _Terms(IndexTerms):
    rates: Array = field(kw_only=True)
    """The expected derivative of a row's part of B - A, by predictor and pair: shape (p, pairs, n)."""

    def contraction_gradient(
        self, matrices: Symmetric, weights: Array | None, outer: float = 1, hessian: float = -1
    ) -> Array:
        """Only that of B - A is known, and it is put down to B."""
        pieces = []
        for rates, x in zip(self.rates, self.designs, strict=True):
            values: Partials = dict(zip(_pairs(len(self.rates)), outer * rates[:, None], strict=True))
            pieces.append(matrices.contract(self, values) @ weighted(x, weights).T)
        return np.concatenate(pieces, axis=-1)


@dataclass(frozen=True, eq=False)
class _Lacking:
    """The `AddedTerms` of the first `n_predictors`, whose columns are in the blocks."""

    kinds: list[str]
    n_predictors: int

    def scores(self, theta: Array, block: Block, terms: Terms) -> list[tuple[Array, Array]]:
        assert isinstance(terms, IndexTerms)
        return [(block.columns[f"lacking{j}"].T, terms.slopes[j]) for j in range(self.n_predictors)]

    def gradients(self, block: Block, terms: Terms) -> list[Array]:
        assert isinstance(terms, IndexTerms)
        second = terms.derivative(2)
        return [
            np.vstack([second[min(j, m), max(j, m)] * x for m, x in enumerate(terms.designs)])
            for j in range(self.n_predictors)
        ]


@dataclass(frozen=True, eq=False, repr=False)
class Recentred(Model):
    """It is known only at the estimate."""

    absorbed: Absorbed
    lacking: _Lacking

    @property
    def description(self) -> str:
        return self.absorbed.description

    @property
    def names(self) -> tuple[str, ...]:
        return self.absorbed.names

    @property
    def basis(self) -> Array:
        return self.absorbed.basis

    @functools.cached_property
    def hints(self) -> SolverHints:
        return replace(self.absorbed.regression.hints, step_limits=self.absorbed.hints.step_limits)

    def start(self, sample: Sample) -> Array:
        return self.absorbed.theta

    def added_terms(self, theta: Array, sample: Sample) -> _Lacking:
        return self.lacking

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> Terms:
        if not np.array_equal(theta, self.absorbed.theta[None]):
            raise InferenceError("With absorbed effects, the test cannot refit. Use the default variance.")
        slopes, second, rates = (block.columns[name].T for name in ("slopes", "second", "rates"))
        designs = [block.columns["within"].T, *np.ones((len(slopes) - 1, 1, len(block)))]
        loglik = np.zeros((1, len(block)))
        return _Terms(designs, lambda: loglik, _partials(slopes, second), rates=rates.swapaxes(0, 1))
