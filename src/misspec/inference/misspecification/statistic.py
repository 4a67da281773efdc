"""W = s' V^-1 s, for any function s(A, B) and any of the four estimates of its variance V."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import has_null_moments
from misspec.core.matrices import pseudo_inverse, unit_scale
from misspec.core.products import gram
from misspec.core.quadratic_forms import Matrices
from misspec.core.resampling import resampled
from misspec.core.sample import Sample
from misspec.core.stream import add_up
from misspec.core.tolerances import NULL_EIGENVALUE
from misspec.estimation.estimate import Estimate
from misspec.estimation.refit import refit
from misspec.estimation.replicates import batch_size, expanded, simulated
from misspec.inference import calibration
from misspec.inference.misspecification.expansions import Expansion, Test
from misspec.inference.misspecification.independent_units import unit_total
from misspec.inference.misspecification.information import Information, information, rows_per_block
from misspec.inference.monte_carlo import Replicates, seed_and_children


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A test's function, taking sums in a model's working basis."""

    test: Test
    estimate: Estimate
    combinations: Array | None = None
    """Of the function's components, those that are tested: shape (r, m)."""

    @property
    def df(self) -> int:
        assert self.combinations is not None
        return len(self.combinations)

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


class Bootstrapped(NamedTuple):
    variance: Array
    n_resamples: int
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Statistic:
    hypothesis: Hypothesis
    variance: str
    n_resamples: int

    def of(self, sample: Sample, theta: Array, sums: Information, rng: np.random.Generator) -> Array:
        """W for each data set of a batch, shape (R,)."""
        expansion = self.hypothesis.expand(sums.a, sums.b)
        estimate = replace(self.hypothesis.estimate, sample=sample)
        if self.variance == "model":
            variances = _under_model(estimate, theta, self.hypothesis.null_slopes(sums.a), rng)
        elif self.variance == "bootstrap":
            members = (_member(estimate, theta, sums, j) for j in range(len(theta)))
            variances = np.stack([self.bootstrap_variance(each, rng).variance for each in members])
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
                return add_up(terms.contraction_gradient(p, weights, *how) for p, *how in parts)
            values = add_up(terms.contraction(*part) for part in parts)
            return -(values if weights is None else values * weights) @ terms.scores.swapaxes(1, 2)

        pull = sample.total(slope, rows) @ pseudo_inverse(sums.a if is_analytic else sums.b)
        centre = (in_a.of(sums.a) + in_b.of(sums.b))[..., None] / sample.nobs

        def influence(block: Block) -> Array:
            terms = model.evaluate(theta, block)
            return sum((terms.contraction(*part) for part in parts), pull @ terms.scores - centre)

        return unit_total(sample, influence, gram, rows)

    def bootstrap_variance(self, estimate: Estimate, rng: np.random.Generator) -> Bootstrapped:
        """The variance of s over refitted resamples, which is NaN if too few have a maximum."""
        sample = estimate.sample

        def draw(generator: np.random.Generator, size: int) -> Array:
            batch = resampled(sample, generator, size)
            refits = refit(estimate, batch, size)
            a, b, _ = information(estimate.model, batch, refits.theta)
            values = self.hypothesis.expand(a[refits.converged], b[refits.converged]).value
            return values[np.isfinite(values).all(axis=1)]

        resamples = Replicates(draw, seed_and_children(rng), batch_size(estimate), sample)
        values, df = resamples.first(self.n_resamples), self.hypothesis.df
        variance = np.atleast_2d(np.cov(values.T)) if len(values) > df + 1 else np.full((df, df), np.nan)
        return Bootstrapped(variance, len(values), resamples.notes("Resamples"))


def quadratic_form(values: Array, variances: Array) -> Array:
    """s' V^-1 s for a batch, ignoring directions of no variance. It is NaN where either is not finite."""
    is_finite = np.isfinite(values.sum(axis=1) + variances.sum(axis=(1, 2)))
    variances = np.where(is_finite[:, None, None], variances, 0.0)
    scale = unit_scale(variances)
    correlations: Array = variances * scale[:, :, None] * scale[:, None]
    sizes, axes = np.linalg.eigh(correlations)
    along = ((values * scale)[:, None] @ axes)[:, 0]
    forms = np.sum(along**2 / np.where(sizes > NULL_EIGENVALUE, sizes, np.inf), axis=1)
    return np.where(is_finite, forms, np.nan)


def _member(estimate: Estimate, theta: Array, sums: Information, j: int) -> Estimate:
    """One data set of a batch, as if it had been fitted alone."""
    sample = estimate.sample.map(lambda block: block.as_drawn(j))
    return replace(estimate, sample=sample, theta=theta[j], hessian=sums.a[j])


def _under_model(estimate: Estimate, theta: Array, slopes: Array, rng: np.random.Generator) -> Array:
    model, sample = estimate.model, estimate.sample
    if has_null_moments(model):
        rows = rows_per_block(estimate.model, len(slopes), slopes.shape[1])
        mm, mg, gg = sample.total(lambda block: model.null_moments(theta, block, Matrices(slopes)), rows)
    else:
        each = (
            _drawn_moments(expanded(replace(estimate, theta=own)), slopes[j % len(slopes)], rng)
            for j, own in enumerate(theta)
        )
        mm, mg, gg = map(np.stack, zip(*each, strict=True))
    return mm - mg @ pseudo_inverse(gg) @ mg.swapaxes(1, 2)


def _drawn_moments(estimate: Estimate, slopes: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    model, m = estimate.model, len(slopes)
    size = min(
        -(-calibration.MODEL_VARIANCE_DRAWS // estimate.sample.n_rows),
        2**22 // (len(estimate.theta) ** 2 * 256) + 1,
    )

    def products(block: Block) -> Array:
        terms = model.evaluate(estimate.theta[None], block)
        both = np.concatenate([terms.contraction(Matrices(slopes[None])), terms.scores], axis=1)
        return gram(both).mean(axis=0)

    total = simulated(estimate, rng, size).total(products, rows_per_block(model, size, m))
    return total[:m, :m], total[:m, m:], total[m:, m:]
