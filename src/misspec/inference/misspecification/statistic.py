"""W = s' V^-1 s, for any function s(A, B) and any of the four estimates of its variance V."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import unit_scale
from misspec.core.products import gram
from misspec.core.resampling import block_resampled, over_batches, resampled
from misspec.core.sample import Sample, add_up
from misspec.estimation.estimate import Estimate
from misspec.estimation.refit import refit
from misspec.estimation.replicates import batch_size, expanded, simulated
from misspec.inference.misspecification.expansions import Expansion, Test
from misspec.inference.misspecification.grouping import Grouping
from misspec.inference.misspecification.information import Information, information, rows_per_block
from misspec.models.null_moments import has_null_moments, null_moments
from misspec.models.quadratic_forms import Matrices, contraction, contraction_gradient

MODEL_DRAWS = 40_000
"""About how many responses are drawn to find the model's variance, where it has no closed form."""


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A test's function, taking sums in a model's working basis."""

    test: Test
    estimate: Estimate
    combinations: Array | None = None
    """Of the function's components, those that are tested: shape (r, m)."""

    @functools.cached_property
    def frame(self) -> Array:
        """F such that F' A F is the matrix that the function takes."""
        if self.test.is_invariant:
            return self.estimate.inverse_root
        return np.linalg.inv(self.estimate.model.basis) / np.sqrt(self.estimate.sample.nobs)

    def expand(self, a: Array, b: Array) -> Expansion:
        frame = self.frame
        value, *slopes = self.test.function(frame.T @ a @ frame, frame.T @ b @ frame)
        if (mix := self.combinations) is not None:
            value = value @ mix.T
            slopes = [(mix @ s.reshape(*s.shape[:2], -1)).reshape(len(s), -1, *a.shape[1:]) for s in slopes]
        return Expansion(value, *(frame @ slope @ frame.T for slope in slopes))

    def null_slopes(self, a: Array) -> Array:
        """The matrices L for which s is tr(L (B - A)) to first order."""
        return self.expand(a, a).in_b


@dataclass(frozen=True, eq=False)
class Statistic:
    hypothesis: Hypothesis
    variance: str
    grouping: Grouping
    n_resamples: int

    def of(self, sample: Sample, theta: Array, sums: Information, rng: np.random.Generator) -> Array:
        """W for each data set of a batch, shape (R,)."""
        expansion = self.hypothesis.expand(sums.a, sums.b)
        estimate = replace(self.hypothesis.estimate, sample=sample)
        if self.variance == "model":
            variances = _under_model(estimate, theta, self.hypothesis.null_slopes(sums.a), rng)
        elif self.variance == "bootstrap":
            members = (_member(estimate, theta, sums, j) for j in range(len(theta)))
            variances = np.stack([gram(self.resampled_deviations(each, rng).T) for each in members])
        else:
            variances = self._from_influence(estimate, theta, sums, expansion)
        return quadratic_form(expansion.value, variances)

    def _from_influence(
        self, estimate: Estimate, theta: Array, sums: Information, slopes: Expansion
    ) -> Array:
        """The sum over units of psi psi', where psi allows for theta having been estimated."""
        model, sample = estimate.model, estimate.sample
        in_a, in_b = Matrices(slopes.in_a), Matrices(slopes.in_b)
        parts = [(in_b, 1, -1)] if np.array_equal(in_a.values, -in_b.values) else [(in_a, 0, 1), (in_b, 1, 0)]
        rows = rows_per_block(model, len(theta), len(in_a) + theta.shape[1])
        is_analytic = self.variance == "analytic"

        def slope(block: Block) -> Array:
            terms, weights = model.evaluate(theta, block), block.multiplier
            if is_analytic:
                return add_up(contraction_gradient(terms, p, weights, *how) for p, *how in parts)
            values = sum(contraction(terms, *part) for part in parts)
            return -(values if weights is None else values * weights) @ terms.scores.swapaxes(1, 2)

        pull = sample.total(slope, rows) @ _inverse(sums.a if is_analytic else sums.b)
        centre = (in_a.of(sums.a) + in_b.of(sums.b))[..., None] / sample.nobs

        def influence(block: Block) -> Array:
            terms = model.evaluate(theta, block)
            return sum((contraction(terms, *part) for part in parts), pull @ terms.scores - centre)

        return replace(self.grouping, estimate=estimate).total(influence, gram, rows)

    def resampled_deviations(self, estimate: Estimate, rng: np.random.Generator) -> Array:
        """s on each resample with a maximum, centred and scaled so that the products add up to V."""

        def run(generator: np.random.Generator, size: int) -> Array:
            if self.grouping.run:
                batch = block_resampled(estimate.sample, self.grouping.run, generator, size)
            else:
                batch = resampled(estimate.sample, generator, size)
            refits = refit(estimate, batch, size)
            a, b, _ = information(estimate.model, batch, refits.theta)
            return self.hypothesis.expand(a[refits.converged], b[refits.converged]).value

        values = np.vstack([*over_batches(run, self.n_resamples, batch_size(estimate), rng, estimate.sample)])
        values = values[np.isfinite(values).all(axis=1)]
        if len(values) <= values.shape[1] + 1:
            return np.full((2, values.shape[1]), np.nan)
        return (values - values.mean(axis=0)) / np.sqrt(len(values) - 1)


def quadratic_form(values: Array, variances: Array) -> Array:
    """s' V^-1 s for a batch, ignoring directions of no variance. It is NaN where either is not finite."""
    is_finite = np.isfinite(values.sum(axis=1) + variances.sum(axis=(1, 2)))
    variances = np.where(is_finite[:, None, None], variances, 0.0)
    scale = unit_scale(variances)
    sizes, axes = np.linalg.eigh(variances * scale[:, :, None] * scale[:, None])
    along = ((values * scale)[:, None] @ axes)[:, 0]
    return np.where(is_finite, np.sum(along**2 / np.where(sizes > 1e-14, sizes, np.inf), axis=1), np.nan)


def _inverse(matrices: Array) -> Array:
    """B is singular if a parameter rests on one row, and the regression on the scores then leaves it out."""
    scale = unit_scale(matrices)
    both = scale[:, :, None] * scale[:, None]
    return np.linalg.pinv(matrices * both, 1e-14, hermitian=True) * both


def _member(estimate: Estimate, theta: Array, sums: Information, j: int) -> Estimate:
    """One data set of a batch, as if it had been fitted alone."""

    sample = estimate.sample.map(lambda block: block.as_drawn(j))
    return replace(estimate, sample=sample, theta=theta[j], hessian=sums.a[j])


def _under_model(estimate: Estimate, theta: Array, slopes: Array, rng: np.random.Generator) -> Array:
    model, sample = estimate.model, estimate.sample
    if has_null_moments(model):
        rows = rows_per_block(model, len(slopes), slopes.shape[1])
        mm, mg, gg = sample.total(lambda block: null_moments(model, theta, block, Matrices(slopes)), rows)
    else:
        each = (
            _drawn_moments(expanded(replace(estimate, theta=own)), slopes[j % len(slopes)], rng)
            for j, own in enumerate(theta)
        )
        mm, mg, gg = map(np.stack, zip(*each, strict=True))
    return mm - mg @ _inverse(gg) @ mg.swapaxes(1, 2)


def _drawn_moments(estimate: Estimate, slopes: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    model, m = estimate.model, len(slopes)
    size = min(-(-MODEL_DRAWS // estimate.sample.n_rows), 2**22 // (len(estimate.theta) ** 2 * 256) + 1)

    def products(block: Block) -> Array:
        terms = model.evaluate(estimate.theta[None], block)
        both = np.concatenate([contraction(terms, Matrices(slopes[None])), terms.scores], axis=1)
        return gram(both).mean(axis=0)

    total = simulated(estimate, rng, size).total(products, rows_per_block(model, size, m))
    return total[:m, :m], total[:m, m:], total[m:, m:]
