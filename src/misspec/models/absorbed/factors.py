"""What `absorb` names, and each row's level of it."""

import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block, source_key
from misspec.core.sample import PROBE_ROWS, Sample
from misspec.errors import DataError, SpecificationError, row_listing, suggestion
from misspec.io.columns.levels import ids_of, labels_of, numbers_behind, places_in
from misspec.io.memory import check_ids
from misspec.models.absorbed.tallies import KEYS_PER_ROW, MOST_UNMERGED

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


@dataclass(frozen=True, eq=False)
class Numbering:
    """Codes from 0 in the order of some ids."""

    ids: pd.Index

    @functools.cached_property
    def _table(self) -> Array | None:
        """Whole numbers that lie close together need no hashing."""
        ids = self.ids.to_numpy()
        if ids.dtype.kind != "i" or int(ids[-1]) - int(ids[0]) > KEYS_PER_ROW * len(ids):
            return None
        table = np.zeros(int(ids[-1]) - int(ids[0]) + 1, dtype=np.intp)
        table[ids.astype(np.intp) - int(ids[0])] = np.arange(len(ids))
        return table

    def __call__(self, ids: Array) -> Array:
        if self._table is None:
            return places_in(self.ids, ids)
        return self._table.take(ids.astype(np.intp, copy=False) - int(self.ids[0]))


@dataclass(frozen=True, eq=False)
class _Distinct:
    """Ids, which are merged as they pile up."""

    pieces: list[Array]

    def __add__(self, later: _Distinct) -> _Distinct:
        pieces = self.pieces + later.pieces
        is_long = sum(map(len, pieces)) > 2 * len(pieces[0]) + MOST_UNMERGED
        return _Distinct([_distinct(np.concatenate(pieces))] if is_long else pieces)


def with_levels(sample: Sample, j: int, factor: AbsorbedFactor) -> tuple[Sample, pd.Index]:
    """The sample with the codes and slopes of factor j, from its source columns, and the levels' labels."""
    key, labels = f"levels{j}", list[Array]()
    for name in factor.ids:
        if not labels:
            sample, ids = _numbered(sample, key, functools.partial(_ids, name))
            labels = [labels_of(_some(sample, name), ids)]
            continue
        sample, ids = _numbered(sample, "next level", functools.partial(_ids, name))
        sample, pairs = _numbered(sample, key, functools.partial(_pairs, key, len(ids)))
        earlier, own = np.divmod(pairs.to_numpy(), len(ids))
        labels = [*(each[earlier] for each in labels), labels_of(_some(sample, name), ids)[own]]

    # Rows are sorted by cluster, and sorted keys are the quickest to tally.
    is_cluster = factor.ids == sample.sampling.clusters[:1] and sample.sampling.strata is None

    def with_slopes(block: Block) -> Block:
        columns = {name: values for name, values in block.columns.items() if name != "next level"}
        keys = block.clusters[:, 0] if is_cluster and block.clusters is not None else columns[key]
        columns[f"{key} keys"] = np.ascontiguousarray(keys, dtype=np.intp)
        for m, name in enumerate(factor.slopes):
            slope = _slope(name, columns[source_key(name)], block.rows)
            columns |= {f"{key} slope{m}": slope, f"{key} basis{m}": slope}
        return replace(block, columns=columns)

    each = [pd.Index(values, name=name) for values, name in zip(labels, factor.ids, strict=True)]
    return sample.map(with_slopes), each[0] if len(each) == 1 else pd.MultiIndex.from_arrays(each)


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


def _some(sample: Sample, name: str) -> Any:
    return sample.thinned(PROBE_ROWS).table.columns[source_key(name)]


def _ids(name: str, block: Block) -> Array:
    check_ids(values := block.columns[source_key(name)], name)
    return ids_of(values)


def _pairs(key: str, count: int, block: Block) -> Array:
    return block.columns[key] * count + block.columns["next level"]


def _numbered(sample: Sample, key: str, ids_in: Callable[[Block], Array]) -> tuple[Sample, pd.Index]:
    found = sample.total(lambda block: _Distinct([_distinct(ids_in(block))]), sys.maxsize)
    numbering = Numbering(pd.Index(_distinct(np.concatenate(found.pieces))))

    def coded(block: Block) -> Block:
        return replace(block, columns={**block.columns, key: numbering(ids_in(block))})

    return sample.map(coded), numbering.ids


def _distinct(ids: Array) -> Array:
    """In order."""
    if ids.dtype.kind == "i" and int(ids.max()) - (low := int(ids.min())) < len(ids):
        return np.flatnonzero(np.bincount(ids.astype(np.intp, copy=False) - low)) + low
    return np.sort(pd.unique(ids))


def _slope(name: str, values: Any, positions: Array) -> Array:
    if isinstance(numbers := numbers_behind(values), pd.Categorical):
        raise DataError(f"A slope by level needs numbers, but {name} holds labels. Convert it to numbers.")
    if len(bad := np.flatnonzero(~np.isfinite(numbers))):
        raise DataError(f"{name} is infinite in {row_listing(positions[bad])}. Correct those rows.")
    return numbers.astype(float)
