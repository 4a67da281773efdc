"""Score tests of the terms that a model says it may lack. `check` takes the strongest of each kind."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy import special

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import AddedTerms, ProposesTerms
from misspec.core.matrices import pseudo_inverse
from misspec.core.products import column_sums
from misspec.core.sample import Sample
from misspec.core.terms import Terms, weighted
from misspec.core.units import Units
from misspec.estimation.estimate import Estimate
from misspec.inference import calibration
from misspec.inference.laws import simes, two_sided_pvalue
from misspec.inference.misspecification.effective_size import effective_size
from misspec.inference.misspecification.independent_units import unit_total
from misspec.inference.misspecification.information import rows_per_block, share_of

ONE_SIDED = "zeros"
"""Only a surplus of this kind counts, as fitting many parameters leaves too few."""


@dataclass(frozen=True, eq=False)
class ScoreTests:
    """Each score is scaled as the entries of B - A are, so that its variance is about 1 / n."""

    estimate: Estimate
    share: Sample
    """The rows from which the rest was found."""
    added: AddedTerms
    scales: Array
    pull: Array
    """A term's influence is its own score plus this times that of theta. Shape (m, k)."""

    @classmethod
    def of(cls, estimate: Estimate) -> ScoreTests | None:
        model, theta = estimate.model, estimate.theta[None]
        if not isinstance(model, ProposesTerms):
            return None
        share = share_of(estimate)
        if not (added := model.added_terms(estimate.theta, share)).kinds:
            return None

        def of_block(block: Block) -> tuple[Array, Array, Array]:
            terms, weights = model.evaluate(theta, block), block.multiplier
            scores = added.scores(theta, block, terms)
            each = zip(scores, added.gradients(block, terms), strict=True)
            slopes = np.vstack([columns @ weighted(gradients, weights).T for (columns, _), gradients in each])
            return _sums(scores, weights)[1, 0], slopes, terms.hessian(weights)[0]

        squares, slopes, hessian = share.total(of_block, rows_per_block(model, 1, len(added.kinds)))
        scales = np.where(squares > 0, np.sqrt(share.nobs / squares) / estimate.sample.nobs, 0.0)
        return cls(estimate, share, added, scales, scales[:, None] * slopes @ pseudo_inverse(hessian))

    def __len__(self) -> int:
        return len(self.scales)

    @functools.cached_property
    def kinds(self) -> dict[str, Array]:
        """Where the tests of each kind are among all."""
        kinds = self.added.kinds
        return {kind: np.flatnonzero(np.array(kinds) == kind) for kind in dict.fromkeys(kinds)}

    def of_rows(self, block: Block, terms: Terms) -> Array:
        """Each row's scores at the fit, shape (R, m, n)."""
        scores = self.added.scores(self.estimate.theta[None], block, terms)
        each = np.concatenate([columns * residuals[:, None] for columns, residuals in scores], axis=1)
        each *= self.scales[:, None]
        return each

    def shrinkage(self) -> Array | float:
        """By what factor fitting has shrunk each standard error, where a few units pull the fit their way.

        In the variance, one of a unit's two sums is moved to the fit without that unit, by one step.
        """
        estimate, sample = self.estimate, self.estimate.sample
        n_units = min(sample.n_units, effective_size(estimate))
        if n_units > calibration.MOST_SHRUNK_UNITS or sample.sampling.is_two_way:
            return 1.0
        theta, rows = estimate.theta[None], rows_per_block(estimate.model, 1, len(self))
        of_clusters = _cluster_scores(estimate, rows)

        def influence(block: Block) -> Array:
            terms = estimate.model.evaluate(theta, block)
            if of_clusters is None or block.clusters is None:
                step = -estimate.inverse_hessian @ weighted(terms.scores[0], block.weights)
            else:
                step = -estimate.inverse_hessian @ of_clusters[:, block.clusters[:, 0]]
            scores, gradients = self.added.scores(theta, block, terms), self.added.gradients(block, terms)
            each = zip(scores, gradients, strict=True)
            moved = np.vstack([columns * np.sum(slopes * step, axis=0) for (columns, _), slopes in each])
            change = self.scales[:, None] * moved - self.pull @ terms.hessian_times(step[None])[0]
            return np.stack([self.of_rows(block, terms)[0] + self.pull @ terms.scores[0], change])

        def products(sums: Array, counts: Array | None) -> Array:
            return np.vecdot(weighted(sums[0], counts), sums)

        squares, added = unit_total(sample, influence, products, rows)
        return np.sqrt(1 + np.fmax(added / squares, 0))

    def sums(self, theta: Array, block: Block, terms: Terms) -> Array:
        """What `standardised` takes, once it is added up over blocks."""
        return _sums(self.added.scores(theta, block, terms), block.multiplier)

    def standardised(self, sums: Array, gradient: Array) -> Array:
        """Each data set's scores, free of what is left of its gradient and of its own scale: shape (R, m)."""
        totals = sums[0] * self.scales + gradient @ self.pull.T
        return np.where(sums[1] * self.scales > 0, totals / (np.sqrt(sums[1]) * self.scales), 0.0)

    def strongest(self, z: Array) -> dict[str, Array]:
        """Each kind's largest squared z, from shape (R, m) to (R,). A term that the model has is left out."""
        squares = {
            kind: (z[:, places].clip(0) if kind == ONE_SIDED else z[:, places]) ** 2
            for kind, places in self.kinds.items()
            if z[:, places].any()
        }
        return {kind: each.max(axis=1) for kind, each in squares.items()}

    def by_normal_law(self, z: Array) -> dict[str, tuple[float, float, float]]:
        """Each kind's largest squared z, with no degrees of freedom, and Simes' p-value for all its terms."""
        found = {}
        for kind, (square,) in self.strongest(np.nan_to_num(z)[None]).items():
            own = z[self.kinds[kind]]
            own = own[~np.isnan(own)]
            pvalues = special.ndtr(-own) if kind == ONE_SIDED else two_sided_pvalue(own)
            found[kind] = (square, np.nan, simes(pvalues))
        return found


def _sums(scores: list[tuple[Array, Array]], weights: Array | None) -> Array:
    """Each term's score, and the sum of the squares of its residuals: shape (2, R, m)."""
    each = []
    for columns, residuals in scores:
        repeated = weighted(residuals, weights)
        totals, squares = column_sums(columns, repeated), np.vecdot(repeated, residuals)
        each.append(np.stack([totals, np.broadcast_to(squares[:, None], totals.shape)]))
    return np.concatenate(each, axis=-1)


def _cluster_scores(estimate: Estimate, rows: int) -> Array | None:
    """The score of theta for each cluster code, if there are clusters."""
    if (sizes := estimate.sample.cluster_sizes) is None:
        return None
    shape = len(estimate.theta), len(sizes)

    def of_block(block: Block) -> Array:
        assert block.clusters is not None
        terms = estimate.model.evaluate(estimate.theta[None], block, 1)
        units, sums = Units(block), np.zeros(shape)
        sums[:, block.clusters[units.starts, 0]] = units.sum(terms.scores[0])
        return sums

    return estimate.sample.total(of_block, rows)
