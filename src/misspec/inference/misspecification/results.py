"""What `check` and `gimt` take and return."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array, Seed
from misspec.core.capabilities import HasSeries
from misspec.core.model import Model
from misspec.core.resampling import seed_sequence
from misspec.core.sampling import Sampling
from misspec.errors import SpecificationError
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import SLIGHT_ERROR_CHANGE
from misspec.inference.fit import Fit
from misspec.inference.misspecification.effective_size import require_effective_size
from misspec.inference.misspecification.independent_units import with_independent_units
from misspec.result import Plottable, Result
lazy from misspec.inference.absorbed.recentred import recentred
lazy from misspec.inference.repair.advice import Advice
lazy from misspec.inference.repair.spelling import spelt_call
lazy from misspec.inference.repair.suggestions import Suggestion

LEVEL = 0.05
"""Of the verdict, and of the limits for each parameter."""
NOT_TESTABLE = "not testable"
"""The method of a test whose statistic is zero whatever the data."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MisspecificationTest(Result):
    model: str
    statistic: float | None = None
    df: int | None = None
    pvalue: float | None = None
    """None if the model is not testable."""
    method: str = NOT_TESTABLE
    """Where the p-value comes from."""
    null: str
    notes: tuple[str, ...]
    n_simulations: int = 0
    """How many simulated data sets the p-value rests on."""

    @property
    def rejected(self) -> bool:
        """Whether the null hypothesis is rejected at the 5% level."""
        return self.pvalue is not None and self.pvalue <= LEVEL

    @property
    def verdict(self) -> str:
        """The outcome in plain words."""
        return str(self.summary().body[0])


# What every misspecification test exports.
_SHARED = ("model", "verdict", "rejected", "statistic", "df", "pvalue", "method", "null", "n_simulations")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Check(MisspecificationTest, Plottable):
    """`statistic` and `df` are those of the strongest component. `pvalue` allows for having chosen it."""

    components: pd.DataFrame
    """The statistics that were combined, each with its own `statistic`, `df` and `pvalue`."""
    parameters: pd.DataFrame
    """Each parameter's `ratio` of robust to classical error, with `lower` and `upper` limits that a correct
    model keeps all ratios within 95% of the time, and an adjusted `pvalue`. That takes the rows as
    independent and of equal weight. `fit_ratio` is the fit's own, with its clusters, weights or HAC."""
    directions: pd.DataFrame
    """For pairs of parameters, strongest first: the `departure` of B from A, `z` and an adjusted `pvalue`."""
    spectrum: Array
    """The eigenvalues of A^-1 B, which are near 1 in a correct model."""
    effects: tuple[str, ...]
    """The parameters that are neither intercepts nor dispersions."""
    advice: Advice | None = None
    """After a rejection."""
    data: Any = None
    """What the suggested calls name as their data."""

    view = "check"
    exported = (
        *(*_SHARED, "cause", "remedy", "suggestions", "blamed_rows", "hardly_moves_errors"),
        *("components", "parameters", "directions", "spectrum", "notes"),
    )

    @property
    def _suggested(self) -> list[Suggestion]:
        return self.advice.suggestions if self.advice else []

    @property
    def suggestions(self) -> pd.DataFrame:
        """After a rejection, the refitted changes that help, the best first.

        Each has the `change`, the `cause` that it points to, its `gain` in BIC and the `call` that fits it.
        """
        rows = [
            (change.remedy, change.cause, gain, spelt_call(change.call, self.data))
            for change, gain in self._suggested
        ]
        return pd.DataFrame(rows, range(1, len(rows) + 1), ["change", "cause", "gain", "call"])

    @property
    def cause(self) -> str | None:
        """What the first suggestion says is wrong."""
        return next((change.cause for change, _ in self._suggested), None)

    @property
    def remedy(self) -> str | None:
        """The first suggestion, in words."""
        return next((change.remedy for change, _ in self._suggested), None)

    @property
    def blamed_rows(self) -> list[Any]:
        """The labels of a few rows without which the model is not rejected, if there are such."""
        return list(self.advice.blame.rows) if self.advice and self.advice.blame else []

    @property
    def hardly_moves_errors(self) -> bool:
        """Whether the robust error of every effect is near its classical one."""
        ratios = self.parameters.ratio[list(self.effects)]
        return len(ratios) > 0 and bool(((ratios - 1).abs() <= SLIGHT_ERROR_CHANGE).all())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GIMT(MisspecificationTest):
    test: str
    variance: str
    estimate: Array
    """The value of s(A, B), which tends to zero in a correct model."""
    asymptotic_pvalue: float | None = None
    """From the chi-square law, or F with the bootstrap variance. None where no sample size makes it right."""

    view = "gimt"
    exported = ("test", "variance", *_SHARED, "asymptotic_pvalue", "estimate", "notes")


def require_one_fit(fit: object) -> Fit:
    if not isinstance(fit, Fit):
        advice = "Test each of its .fits." if hasattr(fit, "fits") else "Pass the result of ms.fit."
        raise SpecificationError(f"The test takes one fit, but it was given a {type(fit).__name__}. {advice}")
    return fit


def tested_estimate(given: object, executor: Any, rng: Seed) -> Estimate:
    """The fit's estimate, with a sample that knows its independent units and where its work runs."""
    fit = require_one_fit(given)
    fit.require_free_parameter()
    require_effective_size(fit.estimate)
    estimate = replace(fit.estimate, sample=fit.sample.on(executor))
    if estimate.absorbing:
        estimate = recentred(estimate, np.random.default_rng(seed_sequence(rng)))
    return with_independent_units(estimate)


def distribution_null(model: Model) -> str:
    """The null hypothesis of a test that simulates, or uses the variance under the model."""
    exact = "has exactly the distribution that the model gives it"
    if isinstance(model, HasSeries):
        return f"each series {exact}"
    return f"the {model.observations} are independent, and each {exact}"


def equality_null(sampling: Sampling) -> str:
    """The null hypothesis of a test that does not simulate."""
    where = " in the population that the weights stand for" if sampling.weights else ""
    null = f"the model is right for one observation at a time{where}, so that A = B"
    if sampling.is_serial:
        return f"{null}, whatever the dependence of nearby rows"
    return f"{null}, whatever the dependence within clusters" if sampling.clusters else null
