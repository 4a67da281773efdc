"""The changes that help a fit most, each with its gain on refitting."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from misspec.core.tolerances import SAME_ENCODING
from misspec.errors import DataError, InferenceError, MisspecError
from misspec.inference import calibration
from misspec.inference.fit import Fit
from misspec.inference.fitting import fit as fit_model
from misspec.inference.repair.gains import gain, is_quasi
from misspec.inference.repair.random_intercept import random_intercept
from misspec.inference.repair.screening import screened_gains
from misspec.io.data import as_table
from misspec.models.call import Call, Change, ProposesChanges
from misspec.models.regression.variables import Variables
lazy from misspec.inference.comparison.grouped import in_same_groups
lazy from misspec.inference.hierarchical.by_row import given_drawn_effects

MOST_SEARCHED_ROWS = 30_000
"""Of a larger sample, about so many rows are refitted."""
REFITTED_FLEXIBLE = 2
"""How many splines with many knots are refitted. They are counted apart, so as to crowd out nothing else."""
MOST_SUGGESTIONS = 5
"""How many are listed."""


class Suggestion(NamedTuple):
    change: Change
    gain: float


class Search(NamedTuple):
    suggestions: list[Suggestion]
    """Those that gain enough, the best first."""
    n_rows: int
    """How many rows the gains rest on."""
    is_quasi: bool


def refit(fit: Fit, call: Call) -> Fit:
    """The same data, fitted by another call."""
    executor = None if fit.sample.fits_in_memory else fit.sample.workers.executor
    found: Fit = fit_model(call.formula, fit.data, call.family, executor=executor, **call.keywords)
    return found


def call_of(fit: Fit) -> Call:
    if fit.call is None or not isinstance(fit.estimate.model, ProposesChanges):
        raise InferenceError(
            "Changes are proposed only for the fit of a formula. Fit rivals of your own, and compare them."
        )
    return fit.call


def suggest(fit: Fit) -> Search:
    base, found = _baseline(fit), []
    with np.errstate(all="ignore"):
        for change in [*_worth_refitting(base), *random_intercept(base, call_of(base))]:
            with contextlib.suppress(MisspecError):  # a model with no estimate is no remedy
                before, after = base, refit(base, change.call)
                if after.sampling.group != base.sampling.group:
                    (before, after), _ = in_same_groups([before, after], common_rows=False)
                if after.nobs == before.nobs:
                    found.append(Suggestion(change, gain(before, after)))
    helpful = [each for each in found if each.gain >= calibration.LEAST_GAIN]
    best = sorted(helpful, key=lambda each: -each.gain)[:MOST_SUGGESTIONS]
    return Search(best, base.sample.n_rows, is_quasi(base.estimate))


def _baseline(fit: Fit) -> Fit:
    """The same model, fitted to the rows that are to be searched."""
    call, table = call_of(fit), as_table(fit.data)
    # Absorbed or random effects need their groups whole.
    share = 1 if fit.estimate.absorbing or fit.sampling.group else MOST_SEARCHED_ROWS / fit.sample.n_rows
    if share < 1:
        with contextlib.suppress(MisspecError):  # as when a rare level is lost, or weights are an array
            return refit(replace(fit, data=table.held(share)), call)
    again = refit(replace(fit, data=table.held() if share >= 1 or fit.sample.fits_in_memory else table), call)
    if again.nobs != fit.nobs or not math.isclose(again.loglik, fit.loglik, rel_tol=SAME_ENCODING):
        raise DataError("The data have changed since the fit. Fit again.")
    return again


def _worth_refitting(fit: Fit) -> Iterator[Change]:
    model = fit.estimate.model
    assert isinstance(model, ProposesChanges)
    if model.screened is None:
        yield from model.changes(call_of(fit), fit.sample.thinned(MOST_SEARCHED_ROWS).table)
        if fit.sampling.group:  # given their effects, the rows propose what a plain regression's would
            yield from _worth_refitting(given_drawn_effects(fit, np.random.default_rng(0)))
        return
    variables = Variables(model.screened)
    read = functools.partial(as_table(fit.data).read, variables.names, variables.encoder.formula.categories)
    estimate = replace(
        fit.estimate, sample=fit.estimate.sample.with_sources(variables.names, lambda: read()[0])
    )
    typical = estimate.sample.thinned(MOST_SEARCHED_ROWS).table
    changes = list(model.changes(call_of(fit), typical))
    yield from (change for change in changes if change.addition is None)

    additions = {change: change.addition for change in changes if change.addition}
    gains = screened_gains(estimate, variables, typical, [*additions.values()])
    least = 0 if model.screened is model else -math.inf  # other parameters make the screen too strict
    promising = {change: value for change, value in zip(additions, gains, strict=True) if value > least}
    ranked = sorted(promising, key=lambda change: -promising[change])
    yield from [change for change in ranked if not additions[change].is_flexible][
        : calibration.REFITTED_TERMS
    ]
    yield from [change for change in ranked if additions[change].is_flexible][:REFITTED_FLEXIBLE]
