"""Check the options of `fit` that belong to a family, and complete the family with them."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.errors import DataError, SpecificationError, listing, row_listing
from misspec.models.families import FAMILIES, Family, Template
from misspec.models.families.counts import is_count

COLUMN_OPTIONS = ("offset", "trials", "event")
_COLUMN_RULES = {
    "trials": (lambda n: is_count(n) & (n > 0), "a whole number from 1 up", "Correct or remove those rows."),
    "event": (
        lambda event: (event == 0) | (event == 1),
        "1 for a failure and 0 for a censored time",
        'For another coding, give a comparison such as "status == 2".',
    ),
}


def given_options(
    choice: Family | Template, options: Mapping[str, Any], names: tuple[str, ...]
) -> dict[str, Any]:
    """Those that were set, all of which must apply. `names` are the columns of the data."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        if name not in choice.options:
            takers = [family.name for family in FAMILIES.values() if name in family.options]
            use = "" if name == "offset" else f" It is for {listing(takers)}."
            raise SpecificationError(f"The {choice.name} family does not take {name}.{use} Remove it.")
    if isinstance(choice, Family) and (missing := [name for name in choice.columns if name not in given]):
        raise SpecificationError(f"The {choice.name} family needs {listing(missing)}. Give its column.")
    for name in ("left", "right"):
        if name in given and not isinstance(given[name], numbers.Real):
            raise SpecificationError(f"{name} must be one number, the same for all rows.")
    trials = given.get("trials")
    if (
        isinstance(choice, Template)
        and isinstance(trials, str)
        and trials.isdecimal()
        and trials not in names
    ):
        given["trials"] = int(trials)
    return given


def column_options(choice: Family | Template, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are read from the data. A built-in family's trials may be a plain number."""
    is_fixed = isinstance(choice, Template) and isinstance(given.get("trials"), numbers.Real)
    return {
        name: given[name] for name in COLUMN_OPTIONS if name in given and not (is_fixed and name == "trials")
    }


def completed(choice: Family | Template, given: Mapping[str, Any], levels: tuple[str, ...]) -> Family:
    if isinstance(choice, Family):
        return choice.frozen()
    settings = {name: value for name, value in given.items() if name != "offset"}
    return choice.build(**settings | ({"levels": levels} if "levels" in choice.options else {}))


def check_rows(
    family: Family, sources: Mapping[str, str], arrays: Mapping[str, Array], positions: Array
) -> None:
    """Refuse impossible responses, trials and events. `sources` has the user's name for each."""

    def require(is_valid: Array, name: str, rule: str, remedy: str) -> None:
        if len(bad := np.flatnonzero(~is_valid)):
            raise DataError(
                f"For the {family.name} family {'the response' if name == 'y' else name} must be {rule}, "
                f"but {sources[name]} is {arrays[name][bad[0]]:.15g}{' or the like' * (len(bad) > 1)} in "
                f"{row_listing(positions[bad])}. {remedy}"
            )

    for name in family.columns:
        test, rule, remedy = _COLUMN_RULES[name]
        require(test(arrays[name]), name, rule, remedy)
    if family.valid:
        is_valid = np.asarray(family.valid(arrays["y"], **{name: arrays[name] for name in family.columns}))
        require(is_valid, "y", family.support or "valid", "Correct those rows or choose another family.")
