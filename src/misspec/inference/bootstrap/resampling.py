"""The resamples of one fit. They are remade from the seed when needed again, so none is kept."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import cannot_simulate
from misspec.core.matrices import scaled_inverse
from misspec.core.progress import progress
from misspec.core.resampling import block_resampled, over_batches, resampled, resampling_scheme
from misspec.core.sample import Sample
from misspec.core.terms import weighted_sum
from misspec.core.units import Units, total_over_units
from misspec.errors import InferenceError, SpecificationError, require_choice
from misspec.estimation.estimate import Estimate
from misspec.estimation.refit import Refits, refit
from misspec.estimation.replicates import batch_size, expanded, simulated
from misspec.estimation.score_products import sandwiches, score_products
from misspec.estimation.sums import loglik_sums
from misspec.inference.covariance.estimators import plain_sandwich
from misspec.inference.estimates import Fitted

METHODS = ("units", "blocks", "model")
"""Resample independent units or blocks of time, or simulate from the model."""


@dataclass(frozen=True, eq=False)
class Resampling:
    estimate: Estimate
    method: str
    block_length: int
    count: int
    seed: np.random.SeedSequence

    @classmethod
    def of(
        cls,
        fit: Fitted,
        method: str | None,
        block_length: int | None,
        count: int,
        seed: np.random.SeedSequence,
    ) -> Resampling:
        fit.require_free_parameter()
        estimate, lags = fit.estimate, fit.covariance.lags
        method = method or ("units" if lags is None and block_length is None else "blocks")
        require_choice("bootstrap method", method, METHODS)
        if method == "blocks":
            return cls(estimate, method, _block_length(estimate.sample, block_length, lags), count, seed)
        if block_length is not None:
            raise SpecificationError(f"block_length is for the method 'blocks', not {method!r}. Remove one.")
        if method == "model" and (reason := cannot_simulate(estimate.model)):
            raise InferenceError(f"{reason} Or resample, with the method 'units'.")
        return cls(expanded(estimate) if method == "model" else estimate, method, 1, count, seed)

    @property
    def description(self) -> str:
        sample = self.estimate.sample
        if self.method == "model":
            return "data sets simulated from the model"
        kind = resampling_scheme(sample).name
        if self.method == "blocks":
            return f"{kind} of moving blocks of {self.block_length:,} rows"
        if sample.sampling.clusters:
            return f"{kind} of the clusters of {sample.sampling.clusters[0]}"
        return f"{kind} of the {self.estimate.model.observations}"

    def refits(self, executor: Any) -> Refits:
        batches = list(self._over_refits(lambda _, refits: refits, executor))
        return Refits(
            np.concatenate([b.theta for b in batches]), np.concatenate([b.converged for b in batches])
        )

    def sandwiches(self) -> Iterator[Array]:
        """For each batch in turn, each resample's own sandwich on the user's scale."""
        if self.method == "blocks":
            raise InferenceError(
                "Resampled blocks have no HAC errors of their own. Use BCa or percentile intervals."
            )
        estimate, model = self.estimate, self.estimate.model

        def sandwich(batch: Sample, refits: Refits) -> Array:
            hessians = loglik_sums(model, batch, refits.theta).hessian
            hessians[~refits.converged] = estimate.hessian
            bread = estimate.basis @ scaled_inverse(hessians)
            return sandwiches(model, batch, refits.theta, bread, score_products(model, batch, refits.theta))

        return self._over_refits(sandwich)

    def sandwich(self) -> Array:
        """The same for the sample itself."""
        return self.estimate.basis @ plain_sandwich(self.estimate) @ self.estimate.basis.T

    def influence_moments(self, contrasts: Array) -> Array:
        """The sums over units of the squares and cubes of each unit's pull on each contrast."""
        estimate, model, sample = self.estimate, self.estimate.model, self.estimate.sample
        pull = contrasts @ estimate.basis @ estimate.inverse_hessian
        if self.method == "blocks":
            runs = sample.map(lambda block: replace(block, clusters=block.rows[:, None] // self.block_length))
            sample = runs.with_sampling(clusters=("block",))

        def influence(block: Block, units: Units) -> tuple[Array]:
            return (units.sum(pull @ model.evaluate(estimate.theta[None], block, 1).scores[0]),)

        def moments(pulls: Array, counts: Array | None) -> Array:
            return weighted_sum(np.vstack([pulls**2, pulls**3])[None], counts).reshape(2, -1)

        return total_over_units(sample, influence, moments, model.hints.block_rows)

    def _over_refits[Outcome](
        self, function: Callable[[Sample, Refits], Outcome], executor: Any = None
    ) -> Iterator[Outcome]:
        def run(rng: np.random.Generator, size: int) -> Outcome:
            batch = self._batch(rng, size)
            return function(batch, refit(self.estimate, batch, size))

        most = batch_size(self.estimate)
        batches = over_batches(run, self.count, most, self.seed, self.estimate.sample, executor)
        return progress(batches, -(-self.count // most), "Bootstrap")

    def _batch(self, rng: np.random.Generator, size: int) -> Sample:
        if self.method == "model":
            return simulated(self.estimate, rng, size)
        if self.method == "blocks":
            return block_resampled(self.estimate.sample, self.block_length, rng, size)
        return resampled(self.estimate.sample, rng, size)


def _block_length(sample: Sample, given: int | None, lags: int | None) -> int:
    """Blocks of lags + 1 rows weight the autocovariances just as the HAC covariance does."""
    if sample.sampling.clusters or sample.has_counts:
        raise InferenceError(
            "Blocks need one row per period, with no clusters or frequency weights. Resample 'units'."
        )
    if given is None:
        return math.ceil(sample.n_rows ** (1 / 3)) if lags is None else lags + 1
    if not isinstance(given, int | np.integer) or not 1 <= given <= sample.n_rows // 2:
        raise SpecificationError(
            f"block_length must be a whole number from 1 to {sample.n_rows // 2:,}, half the rows, not "
            f"{given!r}."
        )
    return int(given)
