"""The statistics that `check` combines, studentised by their variance under the model where it is known."""

import functools
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import has_null_moments
from misspec.core.matrices import scaled_inverse
from misspec.core.products import gram
from misspec.core.quadratic_forms import Pairs
from misspec.core.sample import Sample
from misspec.core.tolerances import INDICATOR_RIDGE
from misspec.estimation.estimate import Estimate
from misspec.estimation.replicates import simulated
from misspec.inference import calibration
from misspec.inference.misspecification.information import Information, rows_per_block


def can_studentise(estimate: Estimate) -> bool:
    return has_null_moments(estimate.model) and len(estimate.theta) <= calibration.MOST_STUDENTISED_PARAMETERS


@dataclass(frozen=True, eq=False)
class Studentised:
    """The entries of D for a batch of data sets, in the axes where the fit's own A is I."""

    pairs: Pairs
    entries: Array
    """Shape (R, q), with what is left of the gradient projected out."""
    variance: Array
    ridge: Array
    """The part of the diagonal of `variance` that was added."""
    regression: Array
    """Of the entries on the score, shape (R, q, k)."""
    contrasts: dict[str, Array]
    """For each component, the combinations of the entries that it tests: shape (R or 1, m, q)."""

    @classmethod
    def of(cls, estimate: Estimate, sample: Sample, theta: Array, sums: Information) -> Studentised:
        model, root = estimate.model, estimate.inverse_root
        assert has_null_moments(model)
        pairs = Pairs(root, *np.triu_indices(len(root)))
        mm, mg, gg = sample.total(
            lambda block: model.null_moments(theta, block, pairs), _rows(estimate, len(theta), pairs)
        )
        regression = mg @ scaled_inverse(gg)
        entries = (root.T @ (sums.b - sums.a) @ root)[:, pairs.left, pairs.right]
        entries -= (regression @ sums.gradient[..., None])[..., 0]
        sizes = mm.diagonal(axis1=1, axis2=2)
        ridge = INDICATOR_RIDGE * (
            sizes + 0.01 * np.median(sizes[:, pairs.left == pairs.right], axis=1, keepdims=True)
        )
        variance = mm - regression @ mg.swapaxes(1, 2) + ridge[..., None] * np.eye(len(pairs))
        contrasts = _contrasts(model.n_mean_coefficients, pairs, theta, sums)
        return cls(pairs, entries, variance, ridge, regression, contrasts)

    @functools.cached_property
    def _variances(self) -> dict[str, Array]:
        return {name: each @ self.variance @ each.swapaxes(1, 2) for name, each in self.contrasts.items()}

    def statistics(self) -> dict[str, Array]:
        """Each component's chi-square statistic, shape (R,)."""
        values = {name: each @ self.entries[..., None] for name, each in self.contrasts.items()}
        return {
            name: np.sum(value * np.linalg.solve(self._variances[name], value), axis=(1, 2))
            for name, value in values.items()
        }

    def trend(self) -> Array:
        """The largest squared z among the entries that join the first axis to any other."""
        squares = self.entries**2 / self.variance.diagonal(axis1=1, axis2=2)
        return squares[:, self.pairs.left == 0].max(axis=1)

    def df(self) -> dict[str, int]:
        """The rank of each component in the first data set."""
        added = {name: gram(each[0], self.ridge[0]) for name, each in self.contrasts.items()}
        return {
            name: round(len(ridge) - float(np.trace(np.linalg.solve(self._variances[name][0], ridge))))
            for name, ridge in added.items()
        }

    def excess_variance(self, estimate: Estimate, rng: np.random.Generator) -> float:
        """The largest share by which a component's variance exceeds that of its chi-square law.

        That excess is the expected squared distance between the model's covariance of the entries and the
        one found in a data set drawn from it, so a single draw estimates it, apart from the data's responses.
        """

        def products(block: Block) -> Array:
            terms = estimate.model.evaluate(estimate.theta[None], block)
            return gram(terms.contraction(self.pairs)[0] - self.regression[0] @ terms.scores[0])

        found = simulated(estimate, rng, 1).total(
            products, rows_per_block(estimate.model, 1, len(self.pairs))
        )
        gap, shares = found - self.variance[0] + np.diag(self.ridge[0]), []
        for name, df in self.df().items():
            contrast = self.contrasts[name][0]
            relative = np.linalg.solve(self._variances[name][0], contrast @ gap @ contrast.T)
            shares.append(np.sum(relative * relative.T) / (2 * max(df, 1)))
        return max(shares)


def _rows(estimate: Estimate, batch: int, pairs: Pairs) -> int:
    """Few enough that all products of the entries fit in the cache, for one matrix product per batch."""
    if batch == 1:
        return rows_per_block(estimate.model, 1, len(pairs))
    return min(estimate.model.hints.rows_for(batch), max(2**20 // len(pairs) ** 2, 256))


def _contrasts(n_coefficients: int, pairs: Pairs, theta: Array, sums: Information) -> dict[str, Array]:
    root, left, right = pairs.columns, pairs.left, pairs.right
    copies, identity = np.where(left == right, 1, 2), np.eye(len(pairs))[None]
    contrasts = {
        "score": identity,
        "gaic": (np.linalg.inv(root.T @ sums.a @ root)[:, left, right] * copies)[:, None],
    }
    if n_coefficients > 1:
        place = slice(n_coefficients)
        slopes = np.zeros_like(theta)
        slopes[:, place] = np.linalg.solve(root[place, place], theta[:, place].T).T
        slopes[:, 0] = 0
        slopes[:, 1] += 1e-100  # a direction even if every slope is exactly zero
        slopes /= np.linalg.norm(slopes, axis=1, keepdims=True)
        level = np.broadcast_to(np.eye(len(root))[0], slopes.shape)
        products = ((level, level), (level, slopes), (slopes, slopes))
        contrasts["index"] = np.stack([u[:, left] * v[:, right] * copies for u, v in products], axis=1)
    return contrasts
