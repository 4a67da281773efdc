"""A fitted model."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.errors import listing
from misspec.inference.covariance.estimators import covariance
from misspec.inference.covariance.hac import HAC, with_periods
from misspec.inference.covariance.long_run import long_run_meat
from misspec.inference.estimates import Fitted
from misspec.models.call import Call
lazy from misspec.inference.absorbed.effects import absorbed_effects
lazy from misspec.inference.effects.predictions import predict
lazy from misspec.inference.hierarchical.group_effects import GroupEffects, group_effects


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Fitted):
    """Estimates with standard errors that stay valid when the model is wrong."""

    maxima: pd.DataFrame | None = None
    """With `starts`, each distinct local maximum that was found, the highest first."""
    call: Call | None = None
    """For a formula, the arguments that give this fit of `data`."""

    view = "fit"
    exported = (
        *("model", "cov", "params", "se", "classical_se", "pvalues", "vcov", "df", "dfs"),
        *("loglik", "nobs", "n_clusters", "aic", "bic", "tic", "boundary", "is_long_tailed", "notes"),
    )

    def with_cov(self, cov: str | HAC) -> Self:
        """The same fit with another covariance. Nothing is refitted, and a HAC keeps the fit's `time`."""
        choice = with_periods(cov, self.data, self.estimate.model, self.sample)
        call = self.call and self.call.with_keywords(cov=cov)
        return replace(self, covariance=covariance(self.estimate, choice), call=call)

    def predict(self, data: Any = None, **options: Any) -> pd.DataFrame:
        """The expected response with robust intervals. See `misspec.predict`."""
        return predict(self, data, **options)

    @property
    def group_effects(self) -> GroupEffects:
        """With random effects, each group's own with their errors: a `table`, and a caterpillar `plot`."""
        return group_effects(self)

    @property
    def absorbed_effects(self) -> pd.DataFrame:
        """With `absorb`, each effect's "estimate", "se", "lower" and "upper", by "term" and "level".

        The factor with most levels holds the constant, and the others have mean zero over the rows. An effect
        has no error if it rests on one cluster, or if the rows cannot tell it from another.
        """
        return absorbed_effects(self)

    @property
    def parts(self) -> Sequence[Fit]:
        return (self,)

    @property
    def df(self) -> float:
        """The nominal degrees of freedom, which `dfs` can lower. Infinity means the normal law."""
        return self.covariance.df.nominal

    @property
    def nobs(self) -> int:
        return self.estimate.sample.nobs

    @property
    def n_clusters(self) -> int | None:
        """With two-way clusters, the number of the first kind."""
        return self.estimate.sample.n_units if self.sampling.clusters else None

    @property
    def loglik(self) -> float:
        """The maximised log-likelihood. Sampling weights enter as given."""
        return self.estimate.loglik * self.sampling.weight_scale

    @property
    def aic(self) -> float:
        """In this and the other criteria, parameters on a bound count, and weights are scaled to mean 1."""
        return 2 * (len(self.names) + self.estimate.n_absorbed - self.estimate.loglik)

    @property
    def bic(self) -> float:
        return (len(self.names) + self.estimate.n_absorbed) * math.log(self.nobs) - 2 * self.estimate.loglik

    @functools.cached_property
    def tic(self) -> float:
        """Takeuchi's criterion (GAIC): AIC with tr(A^-1 B) for k, which stays right for a wrong model."""
        timeline = self.covariance.timeline
        penalty = (
            self.estimate.penalty if timeline is None else np.trace(long_run_meat(self.estimate, timeline))
        )
        n_others = int(self.is_held.sum()) + self.estimate.n_absorbed
        return 2 * (float(penalty) + n_others - self.estimate.loglik)

    @property
    def boundary(self) -> Mapping[str, float]:
        """The parameters that were estimated on a bound, with its value. They have no standard errors."""
        return dict(self.estimate.boundary)

    @property
    def notes(self) -> tuple[str, ...]:
        """Rows dropped, how columns were read, and anything else to know before using the numbers."""
        notes = [*self.estimate.notes, *self.long_tails.notes, *self.covariance.notes]
        unit = self.sampling.unit
        if missing := list(itertools.compress(self.names, np.isnan(self._errors) & ~self.is_held)):
            notes.append(
                f"There is no standard error for {listing(missing)}: each rests on a single {unit}, "
                "or on ones that do not vary. The other errors are valid."
            )
        if len(few := self.dfs[(self._dfs < self.df) & ~np.isnan(self._errors)]):
            laws = listing(f"{name} ({df:.1f})" for name, df in few.items())
            notes.append(
                f"A few {unit}s carry most of the information on some estimates, so these have fewer degrees "
                f"of freedom: {laws}."
            )
        if len(centres := (self.params - self.biases)[np.abs(self.biases) > self._errors]):
            moved = listing(f"{name} ({centre:.4g})" for name, centre in centres.items())
            notes.append(
                "The fitted coefficients take up much of the spread, so tests and intervals are centred on "
                f"an adjusted estimate for {moved}."
            )
        if weights := self.sampling.weights:
            notes.append(f"Sampling weights {weights}; AIC, BIC and TIC scale them to mean 1.")
        return (*notes, *self.data_notes)
