"""`bootstrap` and its result."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr

from misspec.core.arrays import Array, Seed
from misspec.core.resampling import seed_sequence
from misspec.errors import InferenceError, LimitError, SpecificationError, require_choice, spelt
from misspec.inference.bootstrap import intervals
from misspec.inference.bootstrap.resampling import Resampling, in_step
from misspec.inference.bootstrap.validity import Validity, validity
from misspec.inference.calibration import MOST_FAILED_RESAMPLE_SHARE
from misspec.inference.covariance.estimators import variances
from misspec.inference.estimates import Estimates, require_estimates
from misspec.inference.hypotheses.quantities import Quantities, gradients, parameters, quantities
from misspec.inference.hypotheses.single_index import Curve, curves_of, straightened
from misspec.inference.intervals import interval_ends
from misspec.inference.laws import critical_value, probability
from misspec.result import Plottable

FEWEST_RESAMPLES = 20
"""With fewer, a standard error would be mostly noise."""
MOST_DRAWN_VALUES = 200_000_000
"""The limit on resamples times parameters."""
INTERVALS = ("studentized", "bca", "percentile", "t")
"""The methods of `conf_int`."""


def bootstrap(
    fit: Estimates,
    n_resamples: int = 1000,
    *,
    method: str | None = None,
    block_length: int | None = None,
    rng: Seed = 0,
    executor: Any = None,
) -> Bootstrap:
    """Refit many data sets like the sample, to see whether it is large enough for the fit's errors.

    Parameters
    ----------
    fit
        A fit, or a stack, whose groups are each resampled on their own unless they share units.
    n_resamples
        How many data sets to refit.
    method
        "units" resamples rows, sequences or clusters. "blocks" resamples runs of consecutive rows, and is
        the default for a HAC fit. "model" simulates responses from the fit, and so assumes that it is right.
    block_length
        For "blocks". By default it is as many periods as the persistence of the scores calls for.
    rng
        A seed or generator.
    executor
        A Dask client or `concurrent.futures` executor to refit on. By default it is the fit's, or threads.

    Returns
    -------
    Bootstrap
        With `se`, `conf_int()`, the `draws`, and a `verdict` on the fit's own errors.

    References
    ----------
    Efron, B. (1982). The jackknife, the bootstrap and other resampling plans. Philadelphia: SIAM.

    Golden, R. M. (1995). Making correct statistical inferences using a wrong probability model. Journal of
    Mathematical Psychology, 39, 3-20, Figure 2.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + physlm + disea", "examples/randhie.csv", "poisson")
    >>> boot = ms.bootstrap(fit, 200)
    >>> (boot.se / fit.se).round(1).tolist()
    [1.0, 1.0, 1.0, 1.0]
    """
    most = MOST_DRAWN_VALUES // len(require_estimates(fit).names)
    if not isinstance(n_resamples, int | np.integer) or n_resamples < FEWEST_RESAMPLES:
        raise SpecificationError(
            f"{spelt('n_resamples')} must be a whole number, at least {FEWEST_RESAMPLES}, "
            f"not {n_resamples!r}."
        )
    if n_resamples > most:
        raise LimitError(
            f"With {len(fit.names):,} parameters the limit is {most:,} resamples. Ask for fewer."
        )
    seeds = seed_sequence(rng).spawn(len(fit.parts))
    schemes = tuple(
        Resampling.of(part, method, block_length, int(n_resamples), seed)
        for part, seed in zip(fit.parts, seeds, strict=True)
    )
    for shared in fit.sharing:
        schemes = in_step(schemes, shared)
    refits = [scheme.refits(executor) for scheme in schemes]
    converged = np.array([found.converged for found in refits])
    thetas = tuple(found.theta[converged.all(axis=0)] for found in refits)
    return Bootstrap(fit, schemes, thetas, converged, parameters(fit))


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Plottable):
    """Estimates from resampled data. Resamples with no maximum are counted, and never averaged in."""

    fit: Estimates
    schemes: tuple[Resampling, ...]
    thetas: tuple[Array, ...]
    """For each group, its estimates from the resamples in which no group failed."""
    converged: Array
    """Shape (groups, resamples)."""
    target: Quantities

    view = "bootstrap"
    exported = ("method", "n_resamples", "n_failed", "params", "se", "vcov", "spectra", "gaps", "verdict")

    def of(self, quantity: Any) -> Self:
        """The bootstrap of functions of the parameters, given as for `delta`. Nothing is refitted."""
        return replace(self, target=quantities(self.fit, quantity))

    @property
    def method(self) -> str:
        return " and ".join(dict.fromkeys(scheme.description for scheme in self.schemes))

    @property
    def n_resamples(self) -> int:
        return int(self.converged.shape[1])

    @property
    def n_failed(self) -> int:
        return self.n_resamples - len(self.thetas[0])

    @property
    def reason(self) -> str | None:
        """Why there are no errors or intervals, if there are none."""
        if (
            1 - self.converged.mean(axis=1).min() <= MOST_FAILED_RESAMPLE_SHARE
            and len(self.thetas[0]) >= FEWEST_RESAMPLES / 2
        ):
            return None
        return (
            f"{self.n_failed:,} of {self.n_resamples:,} resamples have no interior maximum, so the rest are "
            "a biased selection and give no errors or intervals. Some parameter rests on a few units or "
            "lies near a boundary: merge rare levels or simplify the model."
        )

    @property
    def params(self) -> pd.Series:
        """The estimates from the sample itself."""
        return pd.Series(self.target.values, self.target.labels, name="estimate")

    @property
    def draws(self) -> pd.DataFrame:
        """One row for each resample that did not fail, indexed by its number."""
        return pd.DataFrame(self._draws, np.flatnonzero(self._is_kept), self.target.labels, copy=True)

    @property
    def se(self) -> pd.Series:
        return pd.Series(self._sound_draws().std(axis=0, ddof=1), self.target.labels, name="se")

    @property
    def vcov(self) -> pd.DataFrame:
        return pd.DataFrame(
            np.atleast_2d(np.cov(self._sound_draws().T)), self.target.labels, self.target.labels
        )

    @property
    def default_interval(self) -> str:
        return "t" if math.isfinite(self._design_df) else "studentized"

    def conf_int(self, confidence_level: float = 0.95, method: str | None = None) -> pd.DataFrame:
        """Intervals that are "studentized" (the default), "bca", "percentile" or "t" (a survey's default).

        A t interval has the bootstrap's error and the fit's degrees of freedom. A survey's BCa and
        percentile intervals are widened for those of its design.
        """
        method = (method or self.default_interval).lower().replace("ised", "ized")
        require_choice("interval", method, INTERVALS)
        with np.errstate(divide="ignore", invalid="ignore"):
            if method == "t":
                ends = self._t(confidence_level)
            elif method == "studentized":
                ends = self._studentized(self._tail(confidence_level))
            elif method == "bca":
                tail = self._tail(confidence_level)
                ends = intervals.bca(self._sound_draws(), self.target.values, self._acceleration(), tail)
            else:
                ends = intervals.percentile(self._sound_draws(), self._tail(confidence_level))
        ends = np.where(self._has_no_draws, np.nan, ends)
        return pd.DataFrame(ends.T, self.target.labels, ["lower", "upper"])

    def correlations(self, confidence_level: float = 0.95) -> pd.DataFrame:
        """The sandwich correlation of each pair of estimates, with its percentile interval."""
        if len(self.fit.independent(self.target.contrasts)) < len(
            list(self.fit.on_theta(self.target.contrasts))
        ):
            raise InferenceError(
                "These groups share units, and a resample has no joint sandwich. Choose one group's "
                "estimates with `of`, or use the stack's own corr."
            )
        tail, labels = self._tail(confidence_level), np.array(self.target.labels, dtype=object)
        first, second = np.triu_indices(len(labels), 1)
        if not 0 < len(first) * self.n_resamples <= MOST_DRAWN_VALUES / 4:
            raise SpecificationError(
                "Correlations need two or more estimates, and not thousands. Choose with `of`."
            )

        def correlation(matrices: Array) -> Array:
            errors = np.sqrt(matrices.diagonal(axis1=-2, axis2=-1))
            errors = np.where(self._has_no_draws, np.nan, errors)
            return matrices[..., first, second] / (errors[..., first] * errors[..., second])

        own = sum(rows @ scheme.sandwich() @ rows.T for scheme, rows in self._by_group(self.target.contrasts))
        drawn = np.concatenate([correlation(matrices) for matrices in self._draw_sandwiches()])
        table = np.column_stack([correlation(np.asarray(own)), intervals.percentile(drawn, tail).T])
        return pd.DataFrame(table, [labels[first], labels[second]], ["correlation", "lower", "upper"])

    @functools.cached_property
    def validity(self) -> Validity:
        self._sound_draws()
        long_tailed = list(self.fit.params.index[self.fit.is_long_tailed])
        return validity(self.fit.parts, self.thetas, long_tailed)

    @property
    def spectra(self) -> pd.DataFrame:
        """The eigenvalues of the fit's covariance, the sandwich, A^-1, B^-1 and the bootstrap covariance."""
        return self.validity.spectra

    @property
    def gaps(self) -> pd.Series:
        """How far each spectrum is from the bootstrap's: the root mean square gap of log eigenvalues."""
        return self.validity.agreement["gap"]

    @property
    def verdict(self) -> str:
        """Whether the sample is large enough for the fit's standard errors."""
        caution = next(filter(None, (scheme.caution for scheme in self.schemes)), None)
        return self.reason or caution or self.validity.verdict

    def to_dict(self) -> dict[str, Any]:
        if self.reason:
            given = ("method", "n_resamples", "n_failed", "verdict")
            return {name: getattr(self, name) if name in given else None for name in self.exported}
        return super().to_dict()

    @property
    def _is_kept(self) -> Array:
        """The resamples in which no group failed."""
        return np.asarray(self.converged.all(axis=0))

    @functools.cached_property
    def _params(self) -> Array:
        pairs = zip(self.schemes, self.thetas, strict=True)
        return np.hstack([scheme.estimate.params_at(theta) for scheme, theta in pairs])

    @functools.cached_property
    def _draws(self) -> Array:
        return self.target.at(self._params)

    def _sound_draws(self) -> Array:
        if self.reason:
            raise InferenceError(self.reason)
        undefined = np.where(self._has_no_draws, 0, (~np.isfinite(self._draws)).sum(axis=0))
        for label, count in zip(self.target.labels, undefined, strict=True):
            if count:
                raise InferenceError(
                    f"{label} is undefined in {count:,} of the resamples. Write it another way."
                )
        return np.where(self._has_no_draws, np.nan, self._draws)

    @functools.cached_property
    def _has_no_draws(self) -> Array:
        """A bound is held in every resample, and what rests on one cluster is never drawn anew."""
        if all(scheme.alone is None for scheme in self.schemes):
            return np.asarray(self.target.on_bound)
        return np.asarray(self.target.on_bound | np.isnan(self.fit.errors(self.target.contrasts)))

    @property
    def _design_df(self) -> float:
        return min(scheme.design_df for scheme in self.schemes)

    def _tail(self, confidence_level: float) -> float:
        tail = (1 - probability("confidence_level", confidence_level)) / 2
        if math.isfinite(self._design_df):
            tail = max(float(ndtr(-critical_value(confidence_level, self._design_df))), 1e-9)
        if tail * (len(self._sound_draws()) + 1) < 1 - 1e-9:
            raise InferenceError(
                f"A {100 * confidence_level:g}% interval needs at least {1 / tail - 1:,.0f} resamples. Take "
                "more, or use a t interval."
            )
        return tail

    def _by_group(self, contrasts: Array) -> Iterator[tuple[Resampling, Array]]:
        ends = np.cumsum([len(part.names) for part in self.fit.parts])
        return zip(self.schemes, np.split(contrasts, ends[:-1], axis=-1), strict=True)

    def _studentized(self, tail: float) -> Array:
        straight, values = self._straightened, self.target.values
        ends = intervals.studentized(straight._sound_draws(), values, *straight._errors, tail)
        return self._images(np.clip(ends - values, *self.fit.room(self.target.contrasts)))

    def _t(self, confidence_level: float) -> Array:
        """The fit's own interval, but for its error."""
        fit, contrasts = self.fit, self.target.contrasts
        dfs = fit.errors_and_dfs(contrasts)[1]
        margins = critical_value(confidence_level, dfs) * self._straightened.se.to_numpy()
        return self._images(interval_ends(-contrasts @ fit.biases, margins, *fit.room(contrasts)).T)

    def _images(self, changes: Array) -> Array:
        """As in `delta`, a function of one contrast takes the image of that contrast's interval."""
        ends = self.target.values + changes
        for place, curve in self._curves.items():
            ends[:, place] = curve.image(*changes[:, place])
        return ends

    @functools.cached_property
    def _curves(self) -> dict[int, Curve]:
        return curves_of(self.fit, self.target)

    @functools.cached_property
    def _straightened(self) -> Self:
        return replace(self, target=straightened(self.fit, self.target, self._curves))

    def _acceleration(self) -> Array:
        groups = self._by_group(self.target.contrasts)
        squares, cubes = np.sum([scheme.influence_moments(rows) for scheme, rows in groups], axis=0)
        return np.nan_to_num(cubes / (6 * squares**1.5))

    @functools.cached_property
    def _errors(self) -> tuple[Array, Array]:
        """The sandwich errors within each resample, and within the sample."""
        own = sum(
            variances(rows, scheme.sandwich()) for scheme, rows in self._by_group(self.target.contrasts)
        )
        drawn = np.concatenate(
            [matrices.diagonal(axis1=1, axis2=2).copy() for matrices in self._draw_sandwiches()]
        )
        return np.sqrt(np.maximum(drawn, 0)), np.sqrt(np.asarray(own))

    def _draw_sandwiches(self) -> Iterator[Array]:
        """The target's sandwich in each resample that did not fail, a few resamples at a time."""
        streams = [(matrix for batch in scheme.sandwiches() for matrix in batch) for scheme in self.schemes]
        each = (groups for *groups, ok in zip(*streams, self._is_kept, strict=True) if ok)
        step = max(2**18 // (len(self.fit.names) * max(len(self.fit.names), len(self.target.labels))), 1)
        for start in range(0, len(self._params), step):
            params = self._params[start : start + step]
            matrices = map(np.array, zip(*(next(each) for _ in params), strict=True))
            groups = zip(self._by_group(gradients(self.fit, self.target, params)), matrices, strict=True)
            yield np.sum([rows @ own @ rows.swapaxes(-1, -2) for (_, rows), own in groups], axis=0)
        list(each)  # let the threads finish
