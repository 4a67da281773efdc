"""The further columns that a family reads beside its response, and what each may hold."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.errors import SpecificationError
from misspec.models.families.follow_up import followed_up


class ColumnRule(NamedTuple):
    valid: Callable[[Array], Array] = np.isfinite
    support: str = "a number"
    """The valid values in words."""
    remedy: str = "Correct or remove those rows."
    label: str = "column is"
    """How a note goes on after the column's name."""
    is_count: bool = False
    observed: Callable[..., dict[str, Array]] | None = None
    """For a column that is an outcome too: `observed(rng, drawn, columns, design)` gives both anew."""
    moves_mean: bool = True
    """If not, a prediction does without it."""


def is_count(y: Array) -> Array:
    return (y >= 0) & (y == np.round(y))


def _is_trials(trials: Array) -> Array:
    return is_count(trials) & (trials > 0)


def _is_event(event: Array) -> Array:
    return (event == 0) | (event == 1)


def _observed_times(
    rng: np.random.Generator, failures: Array, columns: Mapping[str, Array], design: Array
) -> dict[str, Array]:
    """Follow-up is counted from each row's entry, on which its length may depend."""
    time, event = columns["y"], columns["event"]
    if (entry := columns.get("entry")) is None:
        return followed_up(rng, failures, time, event, design)
    seen = followed_up(rng, failures - entry, time - entry, event, np.vstack([design, entry]))
    return {**seen, "y": np.maximum(entry + seen["y"], np.nextafter(entry, np.inf))}


USUAL_RULES = {
    "trials": ColumnRule(_is_trials, "a whole number from 1 up", label="are", is_count=True),
    "event": ColumnRule(
        _is_event,
        "1 for a failure and 0 for a censored time",
        'For another coding, give a comparison such as "status == 2".',
        observed=_observed_times,
        moves_mean=False,
    ),
    "entry": ColumnRule(lambda entry: entry >= 0, "a time of zero or more", label="time is"),
}
"""The columns that mean the same in any family."""


def column_rule(name: str, given: Any) -> ColumnRule:
    """`given` is None, or a function that marks the valid values and the same in words."""
    if not (isinstance(name, str) and name.isidentifier()) or re.fullmatch(r"y|(x|codes)\d+|_.*", name):
        raise SpecificationError(f"A family's column cannot be named {name!r}. Use a word, such as 'sd'.")
    usual = USUAL_RULES.get(name, ColumnRule())
    match given:
        case None:
            return usual
        case ColumnRule():
            return given
        case (valid, str(support)) if callable(valid):
            return usual._replace(valid=valid, support=support)
    raise SpecificationError(
        f"The rule for the column {name} must be a function and words, as in (lambda t: t > 0, 'above zero')."
    )
