"""`repair`: take the best change and check again, until the model passes or nothing helps."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from misspec.core.arrays import Array, Seed
from misspec.core.resampling import seed_sequence
from misspec.errors import InferenceError, MisspecError, SpecificationError, spelt
from misspec.inference.calibration import PLAIN_REJECTION, QUICK_CHECK_ROWS
from misspec.inference.effects.marginal import Effects, marginal_effects
from misspec.inference.fit import Fit
from misspec.inference.misspecification.omnibus import check
from misspec.inference.misspecification.results import Check, require_one_fit
from misspec.inference.repair.gains import gain
from misspec.inference.repair.holdout import split
from misspec.inference.repair.spelling import spelt_call
from misspec.inference.repair.suggestions import call_of, refit
from misspec.models.call import Call
from misspec.result import Result

SEARCHED = (
    "This model was chosen by a search on these same rows, which its errors and p-values ignore. For valid "
    "ones, repair the first model with {}."
)
"""The note on a repaired fit."""
HELD_OUT = "This model was chosen on other rows, so its errors and p-values are valid after the search."
"""And on one that was fitted to the rows held out."""


class Step(NamedTuple):
    change: str
    cause: str | None
    gain: float
    fit: Fit
    check: Check | None
    """None if the model cannot be checked."""


@dataclass(frozen=True, eq=False, repr=False)
class Repair(Result):
    start: str
    """The model that was repaired."""
    fit: Fit
    """The final model. With `holdout`, it is fitted to the rows that were held out."""
    steps: pd.DataFrame
    """Step 0 is the start. Each has its `change`, `cause`, `gain`, the `pvalue` of its check, its `call`, and
    its `movement`: the furthest that any of the `effects` lies from its start, in standard errors."""
    effects: pd.DataFrame
    """After each step, the average effect of each variable on the expected response."""
    checks: tuple[Check | None, ...]
    """That of each step, or None where the model cannot be checked."""
    stopped: str
    """Why the search ended."""
    notes: tuple[str, ...]

    view = "repair"
    exported = ("start", "verdict", "passes", "stopped", "steps", "effects", "fit", "notes")

    @property
    def passes(self) -> bool:
        """Whether the last check is passed."""
        return (last := self.checks[-1]) is not None and not last.rejected

    @property
    def verdict(self) -> str:
        """The outcome in plain words."""
        return str(self.summary().body[0])


def repair(fit: Fit, *, holdout: float | None = None, max_steps: int = 10, rng: Seed = 0) -> Repair:
    """Change a rejected model, one step at a time, until it passes `check` or nothing helps.

    Each step takes the first of the check's `suggestions`: another family, or a curve, a product or a
    changing dispersion in the model's own variables. No row and no variable is dropped.

    Parameters
    ----------
    fit
        The fit of a formula. Its clusters, weights and other keywords apply to every step.
    holdout
        The share of the rows or clusters to keep out of the search. The final model is fitted to those
        alone, so that its errors are valid. By default all rows serve for both, and the errors ignore the
        search.
    max_steps
        The most changes to make.
    rng
        A seed or generator, for the checks and for the rows to hold out.

    Returns
    -------
    Repair
        The final `fit`, the `steps` that led to it, and the `effects` of the variables after each.

    Notes
    -----
    Added terms are screened by their scores, in a zero part too, and the best five are refitted, as is each
    neighbouring family. A logged response is tried as "lognormal", so that all likelihoods are of one
    response. With an offset, an identity link is not swapped for another. With another family or a
    dispersion's terms, "hc1" to "hc3" give way to the default covariance.

    A first random intercept changes the observations and what the coefficients mean, so `check` may suggest
    one but it is never a step.

    With clusters, weights or HAC, a likelihood ratio is divided by its design effect before BIC's penalty is
    taken. Of more than 30,000 rows, about 30,000 are searched. From 1,000 rows, a check by multipliers stands
    if its p is at most 0.001. In each `call`, `data` stands for `fit.data`.

    References
    ----------
    Cox, D. R. (1975). A note on data-splitting for the evaluation of significance levels. Biometrika, 62,
    441-444.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + disea", "examples/randhie.csv", "poisson")
    >>> ms.repair(fit, max_steps=1).steps.change.tolist()
    ['none', 'the negbin family']
    """
    call = call_of(require_one_fit(fit))
    if not isinstance(max_steps, numbers.Integral) or max_steps < 1:
        raise SpecificationError(f"{spelt('max_steps')} must be a whole number from 1 up, not {max_steps!r}.")
    seed = seed_sequence(rng)
    note = SEARCHED.format(spelt("holdout", 0.5))
    if holdout is None:
        steps, stopped = _search(fit, max_steps, seed)
        final = _with_note(steps[-1].fit, note) if len(steps) > 1 else fit
        notes = [note] if len(steps) > 1 else []
    elif note in fit.data_notes:
        raise InferenceError(
            "This model was chosen by a search on all of its rows, so none is left to hold out. Repair the "
            f"first model with {spelt('holdout', holdout)}."
        )
    else:
        searched, held = split(fit, call, holdout, seed)
        steps, stopped = _search(_on_share(fit, call, searched, "searched"), max_steps, seed)
        final, steps, stopped = _on_held_out(steps, held, stopped)
        searched_rows = f"{steps[0].fit.nobs:,} {fit.estimate.model.observations}"
        notes = [
            f"The steps are those of {searched_rows}, and the fit is of {final.nobs:,} others. The calls fit "
            "both shares, so their errors ignore the search."
        ]

    effects, errors = _effects(steps)
    calls = [call_of(step.fit).with_keywords(subset=call.keywords.get("subset")) for step in steps]
    columns = {
        **{name: [getattr(step, name) for step in steps] for name in ("change", "cause", "gain")},
        "pvalue": np.array([step.check and step.check.pvalue for step in steps], dtype=float),
        "movement": ((effects - effects.iloc[0]).abs() / errors).max(axis=1),
        "call": [spelt_call(each, fit.data) for each in calls],
    }
    checks = tuple(step.check for step in steps)
    return Repair(fit.model, final, pd.DataFrame(columns), effects, checks, stopped, tuple(notes))


def _search(start: Fit, max_steps: int, seed: Seed) -> tuple[list[Step], str]:
    """The steps, and why there are no more."""
    result = check(start, rng=seed)
    steps = [Step("none", None, math.nan, start, result)]
    while result.advice is not None:
        if len(steps) > max_steps:
            return steps, f"It reached {spelt('max_steps', max_steps)}."
        if (step := _best_step(result)) is None:
            return (
                steps,
                result.advice.remark or "No change that helps can be fitted to all the same observations.",
            )
        try:
            result = _checked_again(step.fit, seed)
        except MisspecError as error:
            return [*steps, step], f"The last model cannot be checked. {error}"
        steps.append(step._replace(check=result))
    return steps, "The model is not rejected." if result.pvalue is not None else "The model is not testable."


def _checked_again(fit: Fit, seed: Seed) -> Check:
    """Simulating a large model is slow, and needless where the multipliers leave no doubt."""
    if fit.sampling.is_simple and fit.nobs >= QUICK_CHECK_ROWS:
        with contextlib.suppress(InferenceError):
            quick = check(fit, method="multipliers", rng=seed)
            if quick.pvalue is not None and quick.pvalue <= PLAIN_REJECTION:
                return quick
    return check(fit, rng=seed)


def _best_step(result: Check) -> Step | None:
    assert result.advice is not None
    before = result.advice.fit
    for change, _ in result.advice.suggestions:
        with contextlib.suppress(MisspecError):  # it may have been tried on a sample
            after = refit(before, change.call)
            if after.sampling.group == before.sampling.group:  # else it changes what the coefficients mean
                return Step(change.remedy, change.cause, gain(before, after), after, None)
    return None


def _on_share(fit: Fit, call: Call, rows: Array, which: str) -> Fit:
    try:
        return refit(fit, call.with_keywords(subset=rows))
    except MisspecError as error:
        raise type(error)(
            f"On the rows that are {which}: {error} Or change {spelt('holdout')}, or remove it."
        ) from error


def _on_held_out(steps: list[Step], rows: Array, stopped: str) -> tuple[Fit, list[Step], str]:
    """The last model that these rows can be fitted by, with the steps up to it."""
    last = steps[-1].fit
    try:
        return _with_note(_on_share(last, call_of(last), rows, "held out"), HELD_OUT), steps, stopped
    except MisspecError as error:
        if len(steps) == 1:
            raise
        return _on_held_out(steps[:-1], rows, f"The next change, {steps[-1].change}, failed. {error}")


def _with_note(fit: Fit, note: str) -> Fit:
    noted = replace(fit, data_notes=(note, *fit.data_notes))
    noted.sample.while_readable(noted.summary)
    return noted


def _effects(steps: Sequence[Step]) -> tuple[pd.DataFrame, pd.Series]:
    """Each step's effects, which are NaN where its response has no mean, and their errors at the start."""
    found: dict[int, Effects] = {}
    for place, step in enumerate(steps):
        with contextlib.suppress(MisspecError):
            found[place] = marginal_effects(step.fit)
    effects = pd.DataFrame({place: each.params for place, each in found.items()}).T
    errors = found[0].se if 0 in found else pd.Series(dtype=float)
    return effects.reindex(range(len(steps))), errors
