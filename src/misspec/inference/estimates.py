"""Named estimates with a covariance: what a fit and a stack of fits have in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.matrices import unit_scale
from misspec.core.sample import Sample
from misspec.core.sampling import Sampling
from misspec.core.shared_units import SharedUnits
from misspec.core.tolerances import NO_VARIATION
from misspec.errors import InferenceError, SpecificationError
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import MOST_LONE_SHARE
from misspec.inference.covariance.degrees_of_freedom import welch_df
from misspec.inference.covariance.dispersions import dispersion_bias
from misspec.inference.covariance.estimators import Covariance, lone_shares, variances
from misspec.inference.influence.long_tails import LongTails, long_tails
from misspec.inference.intervals import interval_ends
from misspec.inference.laws import critical_value, two_sided_pvalue
from misspec.result import Plottable


class Estimates(Plottable, ABC):
    """A contrast is a row of weights on the user's parameters. Methods take a matrix of them."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def parts(self) -> Sequence[Fitted]:
        """The fits whose parameters these are, in order."""

    @functools.cached_property
    def values(self) -> Array:
        return np.concatenate([fit.estimate.params_at(fit.estimate.theta) for fit in self.parts])

    @functools.cached_property
    def is_held(self) -> Array:
        """Which parameters are held on a bound."""
        return np.concatenate([fit.estimate.is_held for fit in self.parts])

    @functools.cached_property
    def biases(self) -> Array:
        """How far each estimate lies from the centre of its tests and intervals. Only a dispersion does."""
        return np.concatenate([fit.estimate.basis @ fit.theta_bias for fit in self.parts])

    @property
    def params(self) -> pd.Series:
        return self._series(self.values, "estimate")

    @property
    def se(self) -> pd.Series:
        """Standard errors. One that is on a bound or rests on a single unit is NaN, and `notes` names it."""
        return self._series(self._errors, "se")

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided tests that each parameter is zero."""
        centres = self.values - self.biases
        return self._series(two_sided_pvalue(centres / self._errors, self._dfs), "pvalue")

    @property
    def dfs(self) -> pd.Series:
        """The degrees of freedom of each test and interval: fewer for an estimate that few units inform."""
        return self._series(self._dfs, "df")

    @property
    def is_long_tailed(self) -> pd.Series:
        """Which parameters have an influence so long-tailed that their intervals cannot be relied on."""
        is_marked = np.concatenate([fit.long_tails.is_marked for fit in self.parts])
        return self._series(is_marked, "is_long_tailed")

    def long_tailed_in(self, contrasts: Array) -> tuple[str, ...]:
        """The long-tailed parameters that the contrasts involve."""
        return tuple(self._index[self.is_long_tailed.to_numpy() & contrasts.any(axis=0)])

    @property
    def vcov(self) -> pd.DataFrame:
        matrix = self.covariance_of(np.eye(len(self.values)), self._errors)
        return pd.DataFrame(matrix, index=self._index, columns=self._index)

    @property
    def corr(self) -> pd.DataFrame:
        """The correlations of the estimates. `Bootstrap.correlations` gives them intervals."""
        return self.vcov / np.outer(self._errors, self._errors)

    def conf_int(self, confidence_level: float = 0.95) -> pd.DataFrame:
        """Intervals that stay inside any bounds. Those of dispersions allow for the coefficients fitted."""
        margins = critical_value(confidence_level, self._dfs) * self._errors
        ends = interval_ends(self.values - self.biases, margins, *self.bounds)
        return pd.DataFrame(ends, self._index, ["lower", "upper"])

    @functools.cached_property
    def bounds(self) -> Array:
        """The lower and upper bound of each parameter, shape (2, k)."""
        return np.hstack([fit.estimate.bounds for fit in self.parts])

    def room(self, contrasts: Array) -> Array:
        """How far down and up each contrast can move, shape (2, m), if it is of one bounded parameter."""
        is_single = np.count_nonzero(contrasts, axis=1) == 1
        which = np.abs(contrasts).argmax(axis=1)
        with np.errstate(invalid="ignore"):
            reach = (self.bounds - self.values)[:, which] * contrasts.sum(axis=1)
        return np.where(is_single, np.sort(reach, axis=0), [[-np.inf], [np.inf]])

    def on_theta(self, contrasts: Array) -> Iterator[tuple[Fitted, Array]]:
        """Each fit that the contrasts involve, with their weights on its theta."""
        start = 0
        for fit in self.parts:
            rows = contrasts[:, start : (start := start + len(fit.names))]
            if rows[:, ~fit.is_held].any():
                yield fit, rows @ fit.estimate.basis

    @property
    def sharing(self) -> Sequence[SharedUnits]:
        """The sets of parts that have units in common."""
        return ()

    def independent(self, contrasts: Array) -> list[tuple[Covariance, Array]]:
        """The covariance of each independent piece that the contrasts involve, with their weights on it."""
        return [(fit.covariance, rows) for fit, rows in self.on_theta(contrasts)]

    def n_units_in(self, contrasts: Array) -> int:
        """How many independent units the contrasts rest on. One that several fits share counts once."""
        involved = [fit for fit, _ in self.on_theta(contrasts)]
        is_used = np.array([fit in involved for fit in self.parts])
        counts = is_used * [fit.estimate.sample.n_units for fit in self.parts]
        for shared in (each for each in self.sharing if not each.is_serial):  # a series counts its rows
            places = list(shared.members)
            counts[places] = 0
            counts[places[0]] = shared.count_among(is_used[places, None])[0]
        return int(counts.sum())

    def covariances(self, contrasts: Array) -> list[Array]:
        """What each of those pieces adds to the covariance of the contrasts."""
        return [covariance.of(rows) for covariance, rows in self.independent(contrasts)]

    def covariance_of(self, contrasts: Array, errors: Array) -> Array:
        """The covariance of contrasts with these errors. It is NaN wherever they are."""
        has_error = np.where(np.isnan(errors)[:, None], 0.0, contrasts)
        return with_errors(sum(self.covariances(has_error), np.zeros((len(errors),) * 2)), errors)

    def errors(self, contrasts: Array) -> Array:
        """Each contrast's standard error, or NaN if it has none."""
        variance, classical, alone = np.zeros((3, len(contrasts)))
        for covariance, rows in self.independent(contrasts):
            variance += covariance.variances(rows)
        for fit, rows in self.on_theta(contrasts):
            classical += variances(rows, fit.estimate.inverse_hessian) * fit.inflation
            if fit.covariance.alone is not None:
                used = rows.any(axis=1)
                alone[used] += lone_shares(rows[used], fit.covariance.alone, fit.estimate.inverse_hessian)
        is_missing = (alone > MOST_LONE_SHARE) | (variance <= NO_VARIATION * classical)
        return np.sqrt(np.where(is_missing, np.nan, variance))

    def errors_and_dfs(self, contrasts: Array) -> tuple[Array, Array]:
        """With each error, the degrees of freedom of its t test. Across fits they follow Welch's rule."""
        errors, involved = self.errors(contrasts), self.independent(contrasts)
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = [covariance.variances(rows) / errors**2 for covariance, rows in involved]
            dfs = welch_df(shares, [covariance.dfs(rows) for covariance, rows in involved])
        return errors, np.broadcast_to(dfs, errors.shape)

    @functools.cached_property
    def _errors(self) -> Array:
        return self.errors(np.eye(len(self.names)))

    @functools.cached_property
    def _dfs(self) -> Array:
        dfs = np.full(len(self.names), np.nan)
        dfs[~self.is_held] = np.concatenate(
            [fit.covariance.dfs(fit.estimate.model.basis) for fit in self.parts]
        )
        return dfs

    @functools.cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.names)

    def _series(self, values: Array, name: str) -> pd.Series:
        return pd.Series(values, index=self._index.view(), name=name, copy=True)


@dataclass(frozen=True, eq=False, repr=False)
class Fitted(Estimates):
    """One estimate with its covariance: all that tests and effects need of a `Fit`."""

    estimate: Estimate
    covariance: Covariance
    data_notes: tuple[str, ...] = ()
    data: Any = None
    """What the user passed as data, for procedures that need its original columns."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.estimate.names

    @property
    def parts(self) -> Sequence[Fitted]:
        return (self,)

    @property
    def model(self) -> str:
        return self.estimate.specified.description

    @property
    def cov(self) -> str:
        return self.covariance.name

    @property
    def classical_se(self) -> pd.Series:
        """The errors that most software prints, which are valid only if the model is right."""
        errors = np.sqrt(variances(self.estimate.basis, self.estimate.inverse_hessian))
        return self._series(np.where(self.is_held, np.nan, errors), "se")

    @functools.cached_property
    def long_tails(self) -> LongTails:
        return long_tails(self.estimate, ~np.isnan(self._errors))

    @functools.cached_property
    def theta_bias(self) -> Array:
        if not self.covariance.is_small_sample:
            return np.zeros_like(self.estimate.theta)
        return dispersion_bias(self.estimate, self.sample)

    @functools.cached_property
    def inflation(self) -> float:
        """The mean ratio of this covariance to the classical one, over all directions."""
        return float(np.sum(self.covariance.matrix * self.estimate.hessian)) / len(self.estimate.theta)

    @property
    def sampling(self) -> Sampling:
        """The sample's weights and clusters, with the order in time that the covariance allows for."""
        return self.sample.sampling

    @property
    def sample(self) -> Sample:
        """The fitted rows under that `sampling`, as `covariance_of_totals` needs them."""
        return self.estimate.sample.with_sampling(timeline=self.covariance.timeline)

    def require_free_parameter(self) -> None:
        if self.is_held.all():
            raise InferenceError(
                f"Every parameter of {self.model} is on a bound, so there is no error to check or resample. "
                "Widen the bounds, or pool these rows with others."
            )


def with_errors(covariance: Array, errors: Array) -> Array:
    """The same correlations with these errors, which differ only where two-way clusters were repaired."""
    scale = errors * unit_scale(covariance)
    return covariance * np.outer(scale, scale)


def require_estimates(fit: object) -> Estimates:
    if not isinstance(fit, Estimates):
        raise SpecificationError(f"The first argument must be a fit or a stack, not a {type(fit).__name__}.")
    return fit
