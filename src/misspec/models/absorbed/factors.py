"""What `absorb` names, and each row's level of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import DataError, SpecificationError, row_listing, suggestion
from misspec.io.columns.levels import ids_of, numbers_behind
from misspec.io.memory import check_ids
from misspec.io.table import Columns
from misspec.models.absorbed.projection import Grouping

_TERM = re.compile(r"(?P<ids>[^\[\]]+)(?:\[(?P<slopes>[^\[\]]+)\])?")
"""Columns joined by colons, and then any slopes in square brackets."""


@dataclass(frozen=True)
class AbsorbedFactor:
    ids: tuple[str, ...]
    """The columns whose combinations are its levels."""
    slopes: tuple[str, ...] = ()
    """The columns that have a slope in each level."""

    @property
    def name(self) -> str:
        return ":".join(self.ids) + (f"[{', '.join(self.slopes)}]" if self.slopes else "")

    def grouping(self, columns: Columns, positions: Array) -> Grouping:
        for name in self.ids:
            check_ids(columns[name], name)
        codes, n_levels = _numbered(ids_of(columns[self.ids[0]]))
        for name in self.ids[1:]:
            own, count = _numbered(ids_of(columns[name]))
            codes, n_levels = _numbered(codes * count + own)
        return Grouping(codes, n_levels, [_slope(name, columns[name], positions) for name in self.slopes])

    def labels(self, columns: Columns, grouping: Grouping) -> pd.Index:
        example = np.empty(grouping.n_levels, dtype=np.intp)
        example[grouping.codes] = np.arange(len(grouping.codes))
        each = [pd.Index(np.asarray(columns[name][example]), name=name) for name in self.ids]
        return each[0] if len(each) == 1 else pd.MultiIndex.from_arrays(each)


def parse_factors(absorb: Any, names: Sequence[str]) -> tuple[AbsorbedFactor, ...]:
    """`names` are the columns of the data. Terms with the same levels are merged."""
    texts = [absorb] if isinstance(absorb, str) else absorb
    if not isinstance(texts, list | tuple) or not texts or not all(isinstance(text, str) for text in texts):
        raise SpecificationError(
            'absorb must name columns of the data, as in ["firm", "country:year", "state[year]"].'
        )
    merged: dict[frozenset[str], AbsorbedFactor] = {}
    for term in (term for text in texts for term in _split(text, r"[+,](?![^\[]*\])", names)):
        factor = _parse_term(term, names)
        known = merged.get(frozenset(factor.ids), factor)
        slopes = tuple(dict.fromkeys(known.slopes + factor.slopes))
        merged[frozenset(factor.ids)] = AbsorbedFactor(known.ids, slopes)
    return tuple(merged.values())


def columns_of(factors: Sequence[AbsorbedFactor]) -> Mapping[str, bool]:
    """Each column that they read, and whether it only holds ids."""
    ids = {name: True for factor in factors for name in factor.ids}
    return ids | {name: False for factor in factors for name in factor.slopes}


def is_spanned(coarse: Grouping, fine: Grouping) -> bool:
    """Whether each level of `fine` lies within one of `coarse`."""
    level_of = np.zeros(fine.n_levels, dtype=np.intp)
    level_of[fine.codes] = coarse.codes
    return np.array_equal(level_of.take(fine.codes), coarse.codes)


def _split(text: str, separator: str, names: Sequence[str]) -> list[str]:
    """A column's own name is never split."""
    return [text] if text in names else [piece.strip() for piece in re.split(separator, text)]


def _parse_term(text: str, names: Sequence[str]) -> AbsorbedFactor:
    if text in names:
        return AbsorbedFactor((text,))
    if not (found := _TERM.fullmatch(text)):
        raise SpecificationError(
            f'Cannot read the absorbed factor {text!r}. Write "firm", "country:year" or "state[year]".'
        )
    ids = _split(found["ids"].strip(), ":", names)
    slopes = _split(found["slopes"], "[+,]", names) if found["slopes"] else []
    for name in (*ids, *slopes):
        if name not in names:
            raise DataError(f"The data have no column {name!r} to absorb. {suggestion(name, names)}")
    return AbsorbedFactor(tuple(dict.fromkeys(ids)), tuple(slopes))


def _numbered(ids: Array) -> tuple[Array, int]:
    """Codes from 0 in the order of the ids. Whole numbers that lie close together need no hashing."""
    if ids.dtype.kind == "i" and int(ids.max()) - int(ids.min()) < len(ids):
        shifted = ids.astype(np.intp, copy=False) - int(ids.min())
        code_of = np.cumsum(np.bincount(shifted) > 0) - 1
        return code_of.take(shifted), int(code_of[-1]) + 1
    codes, levels = pd.factorize(ids, sort=True)
    return codes, len(levels)


def _slope(name: str, values: Any, positions: Array) -> Array:
    if isinstance(numbers := numbers_behind(values), pd.Categorical):
        raise DataError(f"A slope by level needs numbers, but {name} holds labels. Convert it to numbers.")
    if len(bad := np.flatnonzero(~np.isfinite(numbers))):
        raise DataError(f"{name} is infinite in {row_listing(positions[bad])}. Correct those rows.")
    return numbers.astype(float)
