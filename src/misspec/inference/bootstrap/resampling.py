"""The resamples of one fit. They are remade from the seed when needed again, so none is kept."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasSearchForm, cannot_simulate
from misspec.core.matrices import is_invertible, scaled_inverse
from misspec.core.progress import progress
from misspec.core.resampling import over_batches, resampled, resampled_among, resampling_scheme
from misspec.core.sample import Sample
from misspec.core.shared_units import OwnUnits, SharedUnits
from misspec.core.terms import weighted_sum
from misspec.core.timeline import Timeline
from misspec.core.tolerances import UNDRAWN_WEIGHT
from misspec.core.units import Units, total_over_deviations
from misspec.errors import InferenceError, SpecificationError, require_choice
from misspec.estimation.estimate import Estimate
from misspec.estimation.refit import Refits, refit
from misspec.estimation.replicates import batch_size, expanded, simulated
from misspec.estimation.score_products import sandwiches, score_products
from misspec.estimation.sums import loglik_sums
from misspec.inference.bootstrap.rao_wu import rao_wu_resampled
from misspec.inference.calibration import FEWEST_BLOCKS, FEWEST_BLOCKS_TO_AGREE
from misspec.inference.covariance.degrees_of_freedom import residual_df
from misspec.inference.covariance.estimators import plain_sandwich
from misspec.inference.covariance.hac import HAC, placed, timeline_of
from misspec.inference.covariance.long_run import correction_of_theta, in_blocks, score_persistence
from misspec.inference.covariance.persistence import Persistence
from misspec.inference.estimates import Fitted

METHODS = ("units", "blocks", "model")
"""Resample independent units or blocks of time, or simulate from the model."""


@dataclass(frozen=True, eq=False)
class Resampling:
    estimate: Estimate
    method: str
    count: int
    seed: np.random.SeedSequence
    persistence: Persistence | None = None
    """Of the scores, if blocks of time are resampled. They are the clusters of `estimate`."""
    among: tuple[OwnUnits, int] | None = None
    """If other fits draw the same units: this one's, and how many there are in all."""
    batch: int | None = None
    """The size of batch that those fits have agreed on."""
    alone: Array | None = None
    """Where clusters have parameters of their own, as with a dummy for each, their part of (nA)^-1."""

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
        estimate, timeline = fit.estimate, fit.covariance.timeline
        method = method or ("units" if timeline is None and block_length is None else "blocks")
        require_choice("bootstrap method", method, METHODS)
        if method == "blocks":
            timeline = timeline or _rows_as_periods(fit)
            persistence = score_persistence(estimate, timeline)
            blocks = in_blocks(estimate, timeline, _count_blocks(timeline, persistence, block_length))
            return cls(blocks, method, count, seed, persistence)
        if block_length is not None:
            raise SpecificationError(f"block_length is for the method 'blocks', not {method!r}. Remove one.")
        if method == "model" and (reason := cannot_simulate(estimate.model)):
            raise InferenceError(f"{reason} Or resample, with the method 'units'.")
        if method == "units" and estimate.absorbing:
            estimate = replace(estimate, sample=estimate.absorbing.in_groups(estimate.sample))
        if method == "units" and fit.sampling.clusters and fit.sampling.strata is None:
            return cls(estimate, method, count, seed, alone=fit.covariance.alone)
        return cls(expanded(estimate) if method == "model" else estimate, method, count, seed)

    @property
    def description(self) -> str:
        sample = self.estimate.sample
        if self.method == "model":
            return "data sets simulated from the model"
        kind = resampling_scheme(sample).name if self.among is None else "joint resamples"
        if (timeline := sample.sampling.timeline) is not None:
            return f"{kind} of {timeline.describe_blocks(timeline.n_blocks)}"
        if (strata := sample.sampling.strata) is not None:
            return f"Rao-Wu resamples of {strata.describe(sample.sampling.clusters[0])}"
        if sample.sampling.clusters:
            return f"{kind} of the clusters of {sample.sampling.clusters[0]}"
        return f"{kind} of the {self.estimate.model.observations}"

    @property
    def design_df(self) -> float:
        """Of a survey, whose resamples spread as if its variance were known. Otherwise infinite."""
        sample = self.estimate.sample
        return math.inf if sample.sampling.strata is None else residual_df(sample, 0)

    def refits(self, executor: Any) -> Refits:
        batches = list(self._over_refits(lambda _, refits: refits, executor))
        theta, _ = self._reported(np.concatenate([b.theta for b in batches]))
        return Refits(theta, np.concatenate([b.converged for b in batches]))

    @functools.cached_property
    def _searched(self) -> Estimate:
        """The estimate in the parameters that are refitted, where a variance of zero is no failure."""
        estimate, model = self.estimate, self.estimate.model
        if not isinstance(model, HasSearchForm) or self.alone is not None:
            return estimate
        form, theta = model.search_form, model.to_search(estimate.theta)
        hessian = loglik_sums(form, estimate.sample, theta[None]).hessian[0]
        return Estimate(form, estimate.sample, theta, estimate.loglik, hessian)

    def _reported(self, points: Array) -> tuple[Array, Array | None]:
        """From those parameters to theta, with the Jacobians if they differ."""
        if self._searched is self.estimate:
            return points, None
        assert isinstance(self.estimate.model, HasSearchForm)
        return self.estimate.model.from_search(points, self._searched.hessian)

    def sandwiches(self) -> Iterator[Array]:
        """For each batch in turn, each resample's own sandwich on the user's scale.

        A parameter that reaches a bound has no variance there, and takes that in the sample.
        """
        if self.estimate.sample.sampling.strata is not None:
            raise InferenceError(
                "A resample of a survey can have one PSU in a stratum, and so has no errors of its own. Use "
                "t, BCa or percentile intervals, and the fit's own correlations."
            )
        model, own = self._searched.model, np.diag(self.sandwich().diagonal())

        def sandwich(batch: Sample, refits: Refits) -> Array:
            hessians = loglik_sums(model, batch, refits.theta).hessian
            hessians[~refits.converged] = self._searched.hessian
            _, jacobians = self._reported(refits.theta)
            basis = self.estimate.basis if jacobians is None else self.estimate.basis @ jacobians
            bread, meat = basis @ scaled_inverse(hessians), score_products(model, batch, refits.theta)
            is_on_bound = ~basis.any(axis=-1, keepdims=True)
            return sandwiches(model, batch, refits.theta, bread, meat) + is_on_bound * own

        return self._over_refits(sandwich)

    def sandwich(self) -> Array:
        """The same for the sample itself. Its blocks of time depend on each other, as those drawn do not."""
        estimate, basis = self.estimate, self.estimate.basis
        if self.persistence is not None:
            basis = basis @ correction_of_theta(estimate, self.persistence, estimate.sample.n_units)
        return basis @ plain_sandwich(estimate) @ basis.T

    @property
    def caution(self) -> str | None:
        """Why agreement with these resamples would show nothing, if it would not."""
        if self.persistence is None:
            return None
        if min(self.persistence.n_independent, self.estimate.sample.n_units) >= FEWEST_BLOCKS_TO_AGREE:
            return None
        return (
            "The series has room for too few independent blocks of time, so the resamples share the errors' "
            "faults and cannot vouch for them. The intervals of HAC without lags allow for that."
        )

    def influence_moments(self, contrasts: Array) -> Array:
        """The sums over units of the squares and cubes of each unit's pull on each contrast."""
        estimate, model, sample = self.estimate, self.estimate.model, self.estimate.sample
        pull = contrasts @ estimate.basis @ estimate.inverse_hessian

        def influence(block: Block, units: Units) -> tuple[Array]:
            return (units.sum(pull @ model.evaluate(estimate.theta[None], block, 1).scores[0]),)

        def moments(pulls: Array, counts: Array | None) -> Array:
            return weighted_sum(np.vstack([pulls**2, pulls**3])[None], counts).reshape(2, -1)

        return total_over_deviations(sample, influence, moments, model.hints.block_rows)

    def _over_refits[Outcome](
        self, function: Callable[[Sample, Refits], Outcome], executor: Any = None
    ) -> Iterator[Outcome]:
        def run(rng: np.random.Generator, size: int) -> Outcome:
            batch = self._batch(rng, size)
            if self.alone is None:
                return function(batch, refit(self._searched, batch, size))
            return function(*_with_undrawn_clusters(self.estimate, self.alone, batch, size))

        most = self.batch or batch_size(self.estimate)
        batches = over_batches(run, self.count, most, self.seed, self.estimate.sample, executor)
        return progress(batches, -(-self.count // most), "Bootstrap")

    def _batch(self, rng: np.random.Generator, size: int) -> Sample:
        if self.method == "model":
            return simulated(self.estimate, rng, size)
        if (strata := self.estimate.sample.sampling.strata) is not None:
            return rao_wu_resampled(self.estimate.sample, strata, rng, size)
        if self.among is not None:
            return resampled_among(self.estimate.sample, *self.among, rng, size)
        return resampled(self.estimate.sample, rng, size)


def _with_undrawn_clusters(
    estimate: Estimate, alone: Array, batch: Sample, size: int
) -> tuple[Sample, Refits]:
    """A trace of each cluster stays, to settle its own parameters. All others must rest on those drawn."""

    def with_traces(block: Block) -> Block:
        assert block.cluster_counts is not None
        return replace(block, cluster_counts=np.maximum(block.cluster_counts, UNDRAWN_WEIGHT))

    found = refit(estimate, batch := batch.redrawn(with_traces), size)
    hessians, hessian = loglik_sums(estimate.model, batch, found.theta).hessian, estimate.hessian
    is_settled = is_invertible(hessians + hessian @ alone @ hessian - 10 * UNDRAWN_WEIGHT * hessian)
    return batch, Refits(
        np.where(is_settled[:, None], found.theta, estimate.theta), found.converged & is_settled
    )


def in_step(schemes: Sequence[Resampling], shared: SharedUnits) -> tuple[Resampling, ...]:
    """The schemes, with the fits that share units drawing the same ones: one seed, and one size of batch."""
    if shared.is_serial:
        raise InferenceError(
            "The groups share periods, which their resamples would not. Bootstrap each group's own fit, or "
            "one model with interactions."
        )
    linked = [schemes[place] for place in shared.members]
    if any(scheme.method != "units" for scheme in linked):
        raise InferenceError(
            "The groups share units, so they must be resampled together, by the method 'units'."
        )
    if any(
        scheme.estimate.absorbing and scheme.estimate.sample.n_units != len(own.codes)
        for scheme, own in zip(linked, shared.members.values(), strict=True)
    ):
        raise InferenceError(
            "These fits share rows, and absorbed levels are drawn whole. Cluster by the levels."
        )
    seed, batch = linked[0].seed, min(batch_size(scheme.estimate) for scheme in linked)
    return tuple(
        replace(scheme, seed=seed, among=(shared.members[place], shared.count), batch=batch)
        if place in shared.members
        else scheme
        for place, scheme in enumerate(schemes)
    )


def _rows_as_periods(fit: Fitted) -> Timeline:
    model, sample = fit.estimate.model, fit.estimate.sample
    if sample.sampling.clusters or sample.has_counts:
        raise InferenceError(
            "Blocks need one row per period, with no clusters or frequency weights. Resample 'units'."
        )
    return placed(sample, timeline_of(HAC(), fit.data, model, sample))


def _count_blocks(timeline: Timeline, persistence: Persistence, length: int | None) -> int:
    """Blocks of lags + 1 periods weight the lags as Bartlett does, and would share a choice of too few."""
    n_periods = timeline.n_periods
    if length is None and timeline.lags is None:
        return persistence.count_blocks(n_periods)
    if length is None and timeline.lags is not None:
        allowed = max(persistence.n_independent, FEWEST_BLOCKS)
        return int(max(min(allowed, n_periods // (timeline.lags + 1)), 2))
    if not isinstance(length, int | np.integer) or not 1 <= length <= n_periods // 2:
        raise SpecificationError(
            f"block_length must be a whole number from 1 to {n_periods // 2:,}, half the {timeline.period}s, "
            f"not {length!r}."
        )
    return n_periods // int(length)
