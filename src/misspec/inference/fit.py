"""A fitted model."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.core.sampling import Sampling
from misspec.errors import InferenceError, listing
from misspec.estimation.estimate import Estimate
from misspec.inference.covariance.estimators import Covariance, covariance, variances
from misspec.inference.covariance.hac import HAC
from misspec.inference.estimates import Estimates


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimates):
    """Estimates with standard errors that stay valid when the model is wrong."""

    estimate: Estimate
    covariance: Covariance
    data_notes: tuple[str, ...] = ()
    data: Any = None
    """What the user passed as data, for procedures that need its original columns."""
    maxima: pd.DataFrame | None = None
    """With `starts`, each distinct local maximum that was found, the highest first."""

    view = "fit"
    exported = (
        *("model", "cov", "params", "se", "classical_se", "pvalues", "vcov", "df", "dfs"),
        *("loglik", "nobs", "n_clusters", "aic", "bic", "tic", "boundary", "notes"),
    )

    def with_cov(self, cov: str | HAC) -> Self:
        """The same fit with another covariance. Nothing is refitted."""
        return replace(self, covariance=covariance(self.estimate, cov))

    def predict(self, data: Any = None, **options: Any) -> pd.DataFrame:
        """The expected response with robust intervals. See `misspec.predict`."""
        from misspec.inference.effects.marginal import predict

        return predict(self, data, **options)

    @property
    def sampling(self) -> Sampling:
        """The sample's weights and clusters, with the order in time that the covariance allows for."""
        return replace(self.estimate.sample.sampling, lags=self.covariance.lags)

    def require_free_parameter(self) -> None:
        if self.is_held.all():
            raise InferenceError(
                f"Every parameter of {self.model} is on a bound, so there is no error to check or resample. "
                "Widen the bounds, or pool these rows with others."
            )

    @property
    def names(self) -> tuple[str, ...]:
        return self.estimate.names

    @property
    def parts(self) -> Sequence["Fit"]:
        return (self,)

    @property
    def model(self) -> str:
        return self.estimate.model.description

    @property
    def cov(self) -> str:
        return self.covariance.name

    @property
    def df(self) -> float:
        """The nominal degrees of freedom, which `dfs` can lower. Infinity means the normal law."""
        return self.covariance.df

    @property
    def classical_se(self) -> pd.Series:
        """The errors that most software prints, which are valid only if the model is right."""
        errors = np.sqrt(variances(self.estimate.basis, self.estimate.inverse_hessian))
        return self._series(np.where(self.is_held, np.nan, errors), "se")

    @functools.cached_property
    def inflation(self) -> float:
        """The mean ratio of this covariance to the classical one, over all directions."""
        return float(np.sum(self.covariance.matrix * self.estimate.hessian)) / len(self.estimate.theta)

    @property
    def nobs(self) -> int:
        return self.estimate.sample.nobs

    @property
    def n_clusters(self) -> int | None:
        """With two-way clusters, the number of the first kind."""
        return self.estimate.sample.n_units if self.estimate.sample.sampling.clusters else None

    @property
    def loglik(self) -> float:
        """The maximised log-likelihood. Sampling weights enter as given."""
        return self.estimate.loglik * self.estimate.sample.sampling.weight_scale

    @property
    def aic(self) -> float:
        """In this and the other criteria, parameters on a bound count, and weights are scaled to mean 1."""
        return 2 * (len(self.names) - self.estimate.loglik)

    @property
    def bic(self) -> float:
        return len(self.names) * math.log(self.nobs) - 2 * self.estimate.loglik

    @property
    def tic(self) -> float:
        """Takeuchi's criterion (GAIC): AIC with tr(A^-1 B) for k, which stays right for a wrong model."""
        return 2 * (self.estimate.penalty + int(self.is_held.sum()) - self.estimate.loglik)

    @property
    def boundary(self) -> Mapping[str, float]:
        """The parameters that were estimated on a bound, with its value. They have no standard errors."""
        return dict(self.estimate.boundary)

    @property
    def notes(self) -> tuple[str, ...]:
        """Rows dropped, how columns were read, and anything else to know before using the numbers."""
        notes = [*self.estimate.notes, *self.covariance.notes]
        unit = "cluster" if self.estimate.sample.sampling.clusters else "observation"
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
        if weights := self.estimate.sample.sampling.weights:
            notes.append(f"Sampling weights {weights}; AIC, BIC and TIC scale them to mean 1.")
        return (*notes, *self.data_notes)
