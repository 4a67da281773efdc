"""Tests of a formula's whole terms, such as all the dummies of a category."""

from collections.abc import Sequence

import numpy as np

from misspec.core.arrays import Array
from misspec.core.capabilities import coefficients_of
from misspec.errors import SpecificationError, listing, require_choice
from misspec.inference.estimates import Estimates


def names_by_term(fit: Estimates) -> dict[str, list[str]]:
    """A term has its coefficients in every equation of the mean, and with a prefix, those in one equation.

    Where there is no formula, the entries of an array are a term.
    """
    found: dict[str, list[str]] = {}
    names = iter(fit.names)
    for part in fit.parts:
        described = coefficients_of(part.estimate.specified)
        for own, name in zip(part.names, names, strict=False):
            keys = described[own].terms if own in described else [own.partition("[")[0]]
            for key in keys:
                found.setdefault(key, []).append(name)
    return found


def term_rows(fit: Estimates, terms: str | Sequence[str]) -> tuple[Array, str]:
    """The contrasts that pick these terms' coefficients, and the hypothesis that they are zero."""
    known, terms = names_by_term(fit), [terms] if isinstance(terms, str) else list(terms)
    if not terms:
        raise SpecificationError('terms is empty. Name at least one, as in terms=["C(region)"].')
    for term in terms:
        require_choice("term", term, known)
    is_tested = np.isin(fit.names, [name for term in terms for name in known[term]])
    return np.eye(len(is_tested))[is_tested], f"every coefficient of {listing(terms)} is 0"
