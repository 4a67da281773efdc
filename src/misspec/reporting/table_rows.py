"""The numbers in one column of a table: which rows it has, what they are called, and on what scale."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
import pandas as pd

from misspec.core.capabilities import coefficients_of
from misspec.errors import SpecificationError, listing, require_choice
from misspec.inference.fit import Fit
from misspec.inference.hypotheses.delta import Delta
from misspec.inference.hypotheses.terms import names_by_term
from misspec.reporting.fit import coefficients

type Column = Fit | Delta
type Names = str | Sequence[str]

PLAIN = "estimate"
"""The scale of a row that is not exponentiated."""


def numbers_of(column: Column) -> pd.DataFrame:
    if isinstance(column, Fit):
        return coefficients(column)
    frame = pd.DataFrame({"estimate": column.params, "se": column.se, "classical_se": np.nan})
    return frame.assign(pvalue=column.pvalues, **column.conf_int(), is_long_tailed=bool(column.long_tailed))


def exponentiated(column: Column, frame: pd.DataFrame) -> pd.DataFrame:
    """The interval is the image of the coefficient's, and the test is the same."""
    scales = dict.fromkeys(frame.index, PLAIN)
    if isinstance(column, Fit) and (described := coefficients_of(column.estimate.specified)):
        scales |= {name: each.ratio for name, each in described.items() if each.ratio}
    elif isinstance(column, Fit):
        scales = dict.fromkeys(frame.index, "exp(estimate)")
    frame = frame.assign(scale=pd.Series(scales))
    is_ratio = frame.scale != PLAIN
    with np.errstate(over="ignore", invalid="ignore"):
        for name in ("estimate", "lower", "upper"):
            frame.loc[is_ratio, name] = np.exp(frame[name])
        for name in ("se", "classical_se"):
            frame.loc[is_ratio, name] *= frame.estimate
    return frame


def chosen_rows(columns: Sequence[Column], keep: Names | None, drop: Names | None) -> list[str]:
    """In the order of `keep`, or else of the columns."""
    every = list(dict.fromkeys(str(name) for column in columns for name in column.params.index))
    known = {name: [name] for name in every}
    for column in columns:
        for term, names in _terms(column).items():
            known.setdefault(term, []).extend(names)

    def named(given: Names) -> list[str]:
        keys = [given] if isinstance(given, str) else given
        for key in keys:
            require_choice("parameter or term", key, known)
        return [name for key in keys for name in known[key]]

    dropped = set(named(drop or []))
    rows = [name for name in dict.fromkeys(every if keep is None else named(keep)) if name not in dropped]
    if not rows:
        raise SpecificationError("keep and drop leave no rows. Keep at least one.")
    return rows


def _terms(column: Column) -> dict[str, list[str]]:
    if isinstance(column, Fit):
        return names_by_term(column)
    found: dict[str, list[str]] = {}
    for name in map(str, column.params.index):
        found.setdefault(name.partition("[")[0], []).append(name)
    return found


def row_labels(rows: Sequence[str], every: Sequence[str], labels: Mapping[str, str]) -> dict[str, str]:
    """A label for a category replaces its name before each level. Labels carry into interactions."""
    if not isinstance(labels, Mapping):
        raise SpecificationError('labels is a dict, as in {"treated": "Treated"}.')
    known = [*every, *(factor for name in every for factor in _factors(name))]
    for key in labels:
        require_choice("parameter or term", key, [*known, *(name.partition("[")[0] for name in known)])

    def label(name: str) -> str:
        if name in labels:
            return str(labels[name])
        term, bracket, rest = name.partition("[")
        is_labelled_whole = term in labels and len(_factors(term)) > 1
        if len(factors := _factors(name)) > 1 and not is_labelled_whole:
            texts = list(map(label, factors))
            are_labelled = all(map(operator.ne, texts, factors, strict=True))
            return (" \N{MULTIPLICATION SIGN} " if are_labelled else ":").join(texts)
        if term not in labels:
            return name
        level = rest.removeprefix("T.")
        is_one_level = level.find("]") == len(level) - 1
        return f"{labels[term]}: {level[:-1]}" if is_one_level else f"{labels[term]}{bracket}{rest}"

    found = {name: label(name) for name in rows}
    counts = Counter(found.values())
    if twins := [name for name, text in found.items() if counts[text] > 1]:
        raise SpecificationError(f"{listing(twins)} would have the same label. Change one.")
    return found


def _factors(name: str) -> list[str]:
    """The name cut at each colon that is outside brackets."""
    depths = accumulate((mark in "([") - (mark in ")]") for mark in name)
    cuts = [place for place, depth in enumerate(depths) if name[place] == ":" and not depth]
    return [name[start + 1 : end] for start, end in pairwise([-1, *cuts, len(name)])]
