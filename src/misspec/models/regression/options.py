"""Check the options of `fit` that belong to a family, and complete the family with them."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.errors import DataError, SpecificationError, listing, row_listing
from misspec.formula.parser import Formula, parse_formula
from misspec.models.families import FAMILIES, built_in
from misspec.models.families.family import Family


def configured(family: Family, given: Mapping[str, Any], names: Sequence[str]) -> Family:
    """The family for these options, all of which must apply. `names` are the columns of the data."""
    for name in given:
        if name not in family.options:
            takers = [other for other in FAMILIES if name in built_in(other).options]
            use = f" It is for {listing(takers, most=12)}." if takers and name != "offset" else ""
            raise SpecificationError(f"The {family.name} family does not take {name}.{use} Remove it.")
    if family.traits.build:
        settings = {name: given[name] for name in family.settings if name in given and name != "levels"}
        for name, value in settings.items():
            if isinstance(value, str) and value not in names:
                with contextlib.suppress(ValueError):  # as the command passes it, a number is text
                    settings[name] = float(value)
        family = family.traits.build(**settings)
    if missing := [name for name in family.columns if name not in given]:
        raise SpecificationError(f"The {family.name} family needs {listing(missing)}. Give its column.")
    return family.frozen()


def with_auxiliary_formulas(
    formula: Formula,
    family: Family,
    given: Mapping[str, Any],
    names: tuple[str, ...],
    reserved: tuple[str, ...],
) -> Formula:
    """With a further part for each auxiliary parameter, up to the last that was given a formula."""
    texts = {name: given[name] for name in family.auxiliary if name in given}
    if "dispersion" in given:
        if (first := family.auxiliary[0]) in texts:
            raise SpecificationError(f"dispersion and {first} are the same option. Give only one.")
        texts[first] = given["dispersion"]
    count = max((family.auxiliary.index(name) + 1 for name in texts), default=0)
    response = formula.text.partition("~")[0]
    for name in family.auxiliary[:count]:
        text = texts.get(name, "1")
        terms = text.strip().removeprefix("~").strip() if isinstance(text, str) else ""
        are_terms = terms and not re.match(rf"{re.escape(response.strip())}\s*~", terms)
        parts = parse_formula(f"{response}~ {terms}", names, reserved).parts if are_terms else ()
        if len(parts) != 1:
            raise SpecificationError(
                f'The formula for {name} must be terms such as "x + C(g)", not {text!r}.'
            )
        formula = replace(formula, text=f"{formula.text}, {name} ~ {terms}", parts=formula.parts + parts)
    return formula


def check_rows(
    family: Family, sources: Mapping[str, str], arrays: Mapping[str, Array], positions: Array
) -> None:
    """Refuse impossible responses and further columns. `sources` has the user's name for each."""

    def require(is_valid: Array, name: str, rule: str, remedy: str) -> None:
        if len(bad := np.flatnonzero(np.logical_not(is_valid))):
            raise DataError(
                f"For the {family.name} family {'the response' if name == 'y' else name} must be {rule}, "
                f"but {sources[name]} is {arrays[name][bad[0]]:.15g}{' or the like' * (len(bad) > 1)} in "
                f"{row_listing(positions[bad])}. {remedy}"
            )

    for name, rule in family.rules.items():
        require(rule.valid(arrays[name]), name, rule.support, rule.remedy)
    if family.valid:
        is_valid = family.valid(arrays["y"], **{name: arrays[name] for name in family.columns})
        require(is_valid, "y", family.support or "valid", "Correct those rows or choose another family.")
