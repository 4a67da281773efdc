"""Score tests of the terms that a model says it may lack. `check` takes the strongest of each kind."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy import special

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import AddedTerms, ProposesTerms
from misspec.core.products import column_sums
from misspec.core.terms import Terms, weighted
from misspec.estimation.estimate import Estimate
from misspec.inference.laws import simes, two_sided_pvalue
from misspec.inference.misspecification.information import rows_per_block

ONE_SIDED = "zeros"
"""Only a surplus of this kind counts, as fitting many parameters leaves too few."""


@dataclass(frozen=True, eq=False)
class ScoreTests:
    """Each score is scaled as the entries of B - A are, so that its variance is about 1 / n."""

    added: AddedTerms
    totals: Array
    """The fit's own, shape (m,)."""
    slopes: Array
    """Their gradients in theta, shape (m, k)."""
    scales: Array
    estimate: Estimate

    @classmethod
    def of(cls, estimate: Estimate) -> ScoreTests | None:
        model, sample, theta = estimate.model, estimate.sample, estimate.theta
        if not isinstance(model, ProposesTerms) or not (added := model.added_terms(theta, sample)).kinds:
            return None

        def of_block(block: Block) -> tuple[Array, Array, Array]:
            terms = model.evaluate(theta[None], block)
            gradient = terms.gradient(block.multiplier)
            return _sums(added, theta[None], block, terms), added.gradients(block, terms), gradient[0]

        sums, slopes, gradient = sample.total(of_block, rows_per_block(model, 1, len(added.kinds)))
        totals, squares = sums[:, 0]
        scales = np.where(squares > 0, (sample.nobs * squares) ** -0.5, 0.0)
        totals = totals + slopes @ estimate.inverse_hessian @ gradient
        return cls(added, totals * scales, slopes * scales[:, None], scales, estimate)

    def __len__(self) -> int:
        return len(self.totals)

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

    def sums(self, theta: Array, block: Block, terms: Terms) -> Array:
        """What `standardised` takes, once it is added up over blocks."""
        return _sums(self.added, theta, block, terms)

    def standardised(self, sums: Array, gradient: Array) -> Array:
        """Each data set's scores, free of what is left of its gradient and of its own scale: shape (R, m)."""
        totals = sums[0] * self.scales + gradient @ self.estimate.inverse_hessian @ self.slopes.T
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


def _sums(added: AddedTerms, theta: Array, block: Block, terms: Terms) -> Array:
    """Each term's score, and the sum of the squares of its residuals: shape (2, R, m)."""
    each = []
    for columns, residuals in added.scores(theta, block, terms):
        repeated = weighted(residuals, block.multiplier)
        totals, squares = column_sums(columns, repeated), np.vecdot(repeated, residuals)
        each.append(np.stack([totals, np.broadcast_to(squares[:, None], totals.shape)]))
    return np.concatenate(each, axis=-1)
