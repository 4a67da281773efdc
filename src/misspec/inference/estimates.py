"""Named estimates with a covariance: what a fit and a stack of fits have in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import SpecificationError
from misspec.inference.covariance.estimators import NO_VARIATION, lone_shares, variances
from misspec.inference.covariance.jackknife import ALONE
from misspec.inference.laws import critical_value, two_sided_pvalue
from misspec.result import Plottable

if TYPE_CHECKING:
    from misspec.inference.fit import Fit


class Estimates(Plottable, ABC):
    """A contrast is a row of weights on the user's parameters. Methods take a matrix of them."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def parts(self) -> Sequence["Fit"]:
        """The independent fits whose parameters these are, in order."""

    @functools.cached_property
    def values(self) -> Array:
        return np.concatenate([fit.estimate.params_at(fit.estimate.theta) for fit in self.parts])

    @functools.cached_property
    def is_held(self) -> Array:
        """Which parameters are held on a bound."""
        return np.concatenate([fit.estimate.is_held for fit in self.parts])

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
        return self._series(two_sided_pvalue(self.values / self._errors, self._dfs), "pvalue")

    @property
    def dfs(self) -> pd.Series:
        """The degrees of freedom of each test and interval: fewer for an estimate that few units inform."""
        return self._series(self._dfs, "df")

    @property
    def vcov(self) -> pd.DataFrame:
        matrix = self.covariance_of(np.eye(len(self.values)), self._errors)
        return pd.DataFrame(matrix, index=self._index, columns=self._index)

    @property
    def corr(self) -> pd.DataFrame:
        """The correlations of the estimates. `Bootstrap.correlations` gives them intervals."""
        return self.vcov / np.outer(self._errors, self._errors)

    def conf_int(self, confidence_level: float = 0.95) -> pd.DataFrame:
        margin = critical_value(confidence_level, self._dfs) * self._errors
        return pd.DataFrame({"lower": self.values - margin, "upper": self.values + margin}, index=self._index)

    def on_theta(self, contrasts: Array) -> Iterator[tuple["Fit", Array]]:
        """Each fit that the contrasts involve, with their weights on its theta."""
        start = 0
        for fit in self.parts:
            rows = contrasts[:, start : (start := start + len(fit.names))]
            if rows[:, ~fit.is_held].any():
                yield fit, rows @ fit.estimate.basis

    def covariances(self, contrasts: Array) -> list[Array]:
        """What each fit that is involved adds to the covariance of the contrasts."""
        return [rows @ fit.covariance.matrix @ rows.T for fit, rows in self.on_theta(contrasts)]

    def covariance_of(self, contrasts: Array, errors: Array) -> Array:
        """The covariance of contrasts with these errors. It is NaN wherever they are."""
        return sum(self.covariances(contrasts), 0 * np.outer(errors, errors))

    def errors(self, contrasts: Array) -> Array:
        """Each contrast's standard error, or NaN if it has none."""
        variance, classical, alone = np.zeros((3, len(contrasts)))
        for fit, rows in self.on_theta(contrasts):
            variance += variances(rows, fit.covariance.matrix)
            classical += variances(rows, fit.estimate.inverse_hessian) * fit.inflation
            if fit.covariance.alone is not None:
                used = rows.any(axis=1)
                alone[used] += lone_shares(rows[used], fit.covariance.alone, fit.estimate.inverse_hessian)
        is_missing = (alone > ALONE) | (variance <= NO_VARIATION * classical)
        return np.sqrt(np.where(is_missing, np.nan, variance))

    def errors_and_dfs(self, contrasts: Array) -> tuple[Array, Array]:
        """With each error, the degrees of freedom of its t test. Across fits they follow Welch's rule."""
        errors, noise = self.errors(contrasts), np.zeros(len(contrasts))
        with np.errstate(divide="ignore", invalid="ignore"):
            for fit, rows in self.on_theta(contrasts):
                noise += (variances(rows, fit.covariance.matrix) / errors**2) ** 2 / fit.covariance.dfs(rows)
            return errors, np.where(noise > 0, 1 / noise, np.inf)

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


def require_estimates(fit: object) -> Estimates:
    if not isinstance(fit, Estimates):
        raise SpecificationError(f"The first argument must be a fit or a stack, not a {type(fit).__name__}.")
    return fit
