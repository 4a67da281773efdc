"""The noise of the absorbed effects, which gives errors to them and to the predictions of single rows.

Each unit moves theta by its score, and the effects by (D'WD)^-1 D's, where s are its rows' slopes. A variance
is the sum of the squares of those moves, as in the sandwich of written-out dummies. That takes a solution for
each unit, so in a large sample several units share one, with random signs. The rows of one level stay apart.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.tolerances import FULL_LEVERAGE
from misspec.estimation.replicates import expanded
from misspec.inference.absorbed.requirements import absorbed_model
from misspec.inference.calibration import EFFECT_SOLUTION_CELLS, FEWEST_EFFECT_DF, FEWEST_EFFECT_SOLUTIONS
from misspec.inference.choices import CLASSICAL_COVARIANCES
from misspec.inference.covariance.degrees_of_freedom import welch_df
from misspec.inference.covariance.long_run import in_blocks
from misspec.inference.estimates import Fitted
from misspec.inference.misspecification.independent_units import each_way
from misspec.models.absorbed.groupings import Grouping, is_spanned
from misspec.models.absorbed.projection import Projection

SOLVED_CELLS = 2**18
"""Rows times solutions that are found at once."""

type Reader = Callable[[Array], Array]
"""From a line of `Projection.coefficients` to m quantities that are linear in the effects."""


@dataclass(frozen=True, eq=False)
class Spread:
    """What the effects' noise adds to m quantities."""

    variances: Array
    covariances: Array
    """With theta, shape (m, k)."""
    dfs: Array
    """NaN where there is no error."""

    def errors_and_dfs(self, gradients: Array, errors: Array, dfs: Array) -> tuple[Array, Array]:
        """Given those that theta alone causes, through these gradients."""
        both = errors**2 + self.variances
        total = both + 2 * np.vecdot(gradients, self.covariances)
        # The parts are estimated in different ways, so their sum could imply a correlation below -1.
        total = np.maximum(total, (errors - np.sqrt(self.variances)) ** 2)
        with np.errstate(invalid="ignore"):
            dfs = welch_df([errors**2 / both, self.variances / both], [dfs, self.dfs])
        return np.sqrt(np.where(np.isnan(self.dfs), np.nan, total)), dfs


@dataclass(frozen=True, eq=False)
class Noise:
    """That of the units of one way of clustering, or of the rows."""

    fit: Fitted
    block: Block
    """The fitted rows, with repeats written out."""
    added: Sequence[Grouping]
    """For each factor, the levels of any further rows. These follow the fitted ones, and have no weight."""

    @classmethod
    def each(cls, fit: Fitted, added: Sequence[Grouping] = ()) -> list[Noise]:
        estimate = expanded(fit.estimate)
        if (timeline := fit.covariance.timeline) is not None:
            count = timeline.n_blocks if timeline.lags is None else timeline.n_periods // (timeline.lags + 1)
            estimate = in_blocks(estimate, timeline, max(count, 1))
        if fit.cov in CLASSICAL_COVARIANCES:
            return [cls(fit, replace(estimate.sample.table, clusters=None), added)]
        return [cls(fit, way.table, added) for way in each_way(estimate.sample)]

    @functools.cached_property
    def fitted_groupings(self) -> list[Grouping]:
        model = absorbed_model(self.fit.estimate)
        return [model.grouping(self.block, j) for j in model.solved]

    @functools.cached_property
    def projection(self) -> Projection:
        model, groupings = absorbed_model(self.fit.estimate), self.fitted_groupings
        if self.added:
            groupings = [extended(own, self.added[j]) for own, j in zip(groupings, model.solved, strict=True)]
        return Projection(groupings, self.padded(self._curvatures))

    def padded(self, values: Array) -> Array:
        return np.pad(values, (0, len(self.added[0].codes))) if self.added else values

    @functools.cached_property
    def _derivatives(self) -> tuple[Array, Array]:
        """Each row's slope and curvature in its linear predictor, weighted."""
        model, weights = absorbed_model(self.fit.estimate), self.block.row_weights
        density = model.point(self.block).density(model.family, self.block, 2)
        return density.slopes[0][0] * weights, -density.derivative(2)[0, 0][0] * weights

    @property
    def _curvatures(self) -> Array:
        return self._derivatives[1]

    @functools.cached_property
    def _units(self) -> Array:
        """Codes from 0. Rows are numbered level by level."""
        if self.block.clusters is not None:
            return np.unique(self.block.clusters[:, 0], return_inverse=True)[1]
        return np.argsort(np.argsort(self.fitted_groupings[0].codes, kind="stable"))

    @functools.cached_property
    def _shares(self) -> list[tuple[Array, Array]]:
        """For each factor, the leverage of each row's unit in its level, and each level's degrees of freedom.

        A later factor learns only from what the first leaves: a firm from the workers who change firms.
        One whose levels hold the first's whole is there for its slopes, which all its rows inform.
        """
        found, first, weights = [], self.fitted_groupings[0], self._curvatures
        for grouping in self.fitted_groupings:
            information: Array = weights
            if not is_spanned(grouping, first):
                left: Array = 1 - _share_of_cells(first, grouping.codes, weights)
                kept: Array = np.where(left > FULL_LEVERAGE, left, 0.0)
                information = weights * kept
            dummies = grouping.orthonormal(information)
            leverages = [information * each.entries**2 for each in dummies]
            cells = _cells(grouping.codes, self._units)
            own, total = (np.bincount(cells, each)[cells] for each in (leverages[0], sum(leverages)))
            squares = grouping.tally(own * leverages[0])
            dfs = 1 / np.where(squares > 0, squares, np.inf) - 1  # Kish's count of units, less one
            n_units = grouping.tally(leverages[0] / np.where(own > 0, own, np.inf))
            dfs = np.minimum(dfs, n_units - len(dummies))
            found.append((total, np.where(dfs < FEWEST_EFFECT_DF, np.nan, dfs)))
        return found

    def level_dfs(self, place: int) -> Array:
        """Of each level of one of the solved factors. NaN if it rests on one unit, whose residual is zero."""
        dfs = self._shares[place][1]
        return np.full(len(dfs), np.inf) if self.fit.cov in CLASSICAL_COVARIANCES else dfs

    @functools.cached_property
    def _pulls(self) -> Array:
        """Each row's slope. The default covariance gives back what the fitted effects took from it."""
        slopes, n_units = self._derivatives[0], self._units.max() + 1
        if self.fit.cov in CLASSICAL_COVARIANCES:
            return np.sqrt(self._curvatures)
        if not self.fit.covariance.is_small_sample:
            return slopes * np.sqrt(1 if self.block.clusters is None else n_units / (n_units - 1))
        left = [np.where(share < 1 - FULL_LEVERAGE, 1 - share, 1.0) for share, _ in self._shares]
        return slopes / np.sqrt(np.prod(left, axis=0))

    def spread(self, read: Reader, dfs: Array) -> Spread:
        """`dfs` are those of the levels on which each quantity rests."""
        covariances = np.zeros((len(dfs), len(self.fit.estimate.theta)))
        if np.isnan(dfs).all():
            return Spread(np.zeros(len(dfs)), covariances, dfs)
        units, pulls = self._units, self._pulls
        if self.fit.cov not in CLASSICAL_COVARIANCES:
            covariances = np.column_stack([read(each) for each in self._solved(pulls * self._moves())])
        n_units = int(units.max()) + 1
        count = min(
            n_units, max(EFFECT_SOLUTION_CELLS // len(self.projection.weights), FEWEST_EFFECT_SOLUTIONS)
        )
        if count < n_units:
            rng, first = np.random.default_rng(0), self.fitted_groupings[0]
            pulls, dfs = pulls * rng.choice([-1, 1], n_units)[units], 1 / (1 / dfs + 1 / count)
            if self.block.clusters is None:  # or the periods of a balanced panel would keep meeting
                units = units + rng.integers(count, size=first.n_levels)[first.codes]
        variances, places = np.zeros(len(dfs)), units % count
        for batch in np.array_split(np.arange(count), min(1 + count * len(units) // SOLVED_CELLS, count)):
            for coefficients in self._solved(pulls * (places == batch[:, None])):
                variances += read(coefficients) ** 2
        return Spread(variances, covariances, dfs)

    def _moves(self) -> Array:
        """How far each row's unit moves theta, shape (k, n)."""
        estimate, units = self.fit.estimate, self._units
        scores = estimate.model.evaluate(estimate.theta[None], self.block, 1).scores[0]
        moves = estimate.inverse_hessian @ (scores * self.block.row_weights)
        factor = 1 if self.block.clusters is None else np.sqrt(1 + 1 / units.max())
        return factor * np.array([np.bincount(units, each)[units] for each in moves])

    def _solved(self, pulls: Array) -> Array:
        return self.projection.coefficients([self.padded(each) for each in pulls])


def added_up(spreads: Sequence[Spread]) -> Spread:
    """Two-way clusters count each way's variance whole, which errs on the safe side."""
    variances = np.sum([each.variances for each in spreads], axis=0)
    dfs = np.min([each.dfs for each in spreads], axis=0)
    return Spread(variances, np.mean([each.covariances for each in spreads], axis=0), dfs)


def extended(grouping: Grouping, added: Grouping) -> Grouping:
    slopes = [np.append(*both) for both in zip(grouping.slopes, added.slopes, strict=True)]
    return Grouping(np.append(grouping.codes, added.codes), grouping.n_levels, slopes)


def random_effects(grouping: Grouping, rng: np.random.Generator) -> Array:
    """What arbitrary effects of size 1 add to each row. Fitting them again shows what the rows identify."""
    columns = [np.ones(1), *((x - x.mean()) / (x.std() or 1.0) for x in grouping.slopes)]
    return np.sum([x * rng.standard_normal(grouping.n_levels)[grouping.codes] for x in columns], axis=0)


def _cells(codes: Array, others: Array) -> Array:
    return np.unique(codes.astype(np.int64) * (int(others.max()) + 1) + others, return_inverse=True)[1]


def _share_of_cells(grouping: Grouping, others: Array, weights: Array) -> Array:
    """For each row, the share of its level's weight that lies in rows with the same one of the `others`."""
    cells, totals = _cells(grouping.codes, others), grouping.tally(weights)
    return np.bincount(cells, weights)[cells] / np.where(totals > 0, totals, np.inf)[grouping.codes]
