"""Groups as observations. A group's entry in a column is an array of its rows, so nothing is padded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import SOURCE, Block, concatenated
from misspec.core.sample import GROUP_CODE
from misspec.core.sampling import Sampling
from misspec.errors import DataError, SpecificationError, row_listing, spelt
from misspec.io.rows import GROUP, SamplingColumns

PACKED, SIZE = "(rows)", "(size)"
"""A group's columns, beside "y": the rest of its rows' values, and how many rows it has."""
LEVELS = "(levels)"
"""A row's column of codes for the groups that it is in, from the outermost."""
MOST_PADDING = 1.25
"""Groups are stacked together if the longest is at most this many times the shortest."""


@dataclass(frozen=True, eq=False)
class Packing:
    """Where each column of the rows lies in a group's matrix, whose first column is their positions."""

    places: Mapping[str, int | slice]
    types: Mapping[str, np.dtype]

    @classmethod
    def of(cls, rows: Block) -> Self:
        places, end = dict[str, int | slice](), 1
        for name, values in rows.columns.items():
            if name not in ("y", GROUP) and not name.startswith(SOURCE):
                start, end = end, end + values[0].size
                places[name] = start if values.ndim == 1 else slice(start, end)
        return cls(places, {name: rows.columns[name].dtype for name in places})

    def groups(self, rows: Block, name: str, units: str) -> Block:
        """From rows in any order, with their `LEVELS`, to a block with an entry for each outermost group."""
        rows = rows.sorted_by_row()
        order = np.argsort(rows.columns[LEVELS][:, 0], kind="stable")
        if (np.diff(order) < 0).any():
            rows = rows.take(order)
        codes = rows.columns[LEVELS][:, 0]
        starts = run_starts(codes)
        sizes = np.diff(starts, append=len(rows))
        require_whole_groups(rows, np.repeat(starts, sizes), name, units)
        packed = np.column_stack([rows.rows, *(rows.columns[name] for name in self.places)])
        columns = {PACKED: cut(packed, sizes), "y": cut(rows.columns["y"], sizes), SIZE: sizes}
        columns |= {key: cut(values, sizes) for key, values in rows.columns.items() if key.startswith(SOURCE)}
        by = {GROUP: rows.columns[GROUP]} if GROUP in rows.columns else {}
        groups = replace(rows, columns={GROUP_CODE: codes, **by}).take(starts)
        groups = replace(groups, columns=columns | dict(groups.columns))
        return groups.sorted_by_row().sorted_by_cluster()

    def rows(self, groups: Block) -> Block:
        """The rows of some groups, one group after another, each with its group's weight and cluster."""
        packed, sizes = np.concatenate(groups.columns[PACKED].tolist()), groups.columns[SIZE]
        columns = {
            name: packed[:, at].astype(self.types[name], copy=False) for name, at in self.places.items()
        }
        columns["y"] = np.concatenate(groups.columns["y"].tolist())
        sources = (key for key in groups.columns if key.startswith(SOURCE))
        columns |= {key: concatenated(groups.columns[key].tolist()) for key in sources}
        return Block(
            columns,
            packed[:, 0].astype(np.int64),
            weights=None if groups.weights is None else np.repeat(groups.weights, sizes),
            clusters=None if groups.clusters is None else np.repeat(groups.clusters, sizes, axis=0),
            draws={
                name: np.concatenate(values.ravel().tolist()).reshape(len(values), -1)
                for name, values in groups.draws.items()
            },
        )


def cut(values: Array, sizes: Array) -> Array:
    """An array of arrays: the runs of these sizes along the first axis."""
    ends = np.cumsum(sizes).tolist()
    runs = map(slice, [0, *ends[:-1]], ends, strict=True)
    return np.fromiter(map(values.__getitem__, runs), dtype=object, count=len(sizes))


def labelled(ids: Sequence[Array]) -> pd.Index:
    """What to call the groups with these values in one or more columns."""
    labels = [pd.Index(np.asarray(values)) for values in ids]
    return labels[0] if len(labels) == 1 else pd.Index(list(zip(*labels, strict=True)), tupleize_cols=False)


def run_starts(codes: Array) -> Array:
    return np.flatnonzero(np.diff(codes, prepend=-1))


def stacks(sizes: Array, most_rows: int) -> Iterator[tuple[Array, Array, Array]]:
    """Runs of like length, to be worked on as one array of about `most_rows` rows at most.

    Yields which U runs they are, the place in its run of each of their m rows, and which of those are real.
    Padding repeats a run's last row, so that it is valid input.
    """
    order = np.argsort(sizes, kind="stable")
    ordered, start = sizes[order], 0
    while start < len(order):
        alike = int(np.searchsorted(ordered, MOST_PADDING * ordered[start], side="right"))
        stop = min(alike, start + max(most_rows // int(ordered[start]), 1))
        own, places = ordered[start:stop, None], np.arange(ordered[stop - 1])
        yield order[start:stop], np.minimum(places, own - 1), (places < own).astype(float)
        start = stop


def with_psus(sampling: SamplingColumns, groups: Sequence[Sequence[str]]) -> SamplingColumns:
    """In a survey with no clusters, the outermost groups are the PSUs. Each of `groups` lists its columns."""
    if not groups or sampling.cluster is not None or (sampling.strata is None and sampling.fpc is None):
        return sampling
    outermost, *others = min(groups, key=len)
    if others or not all(outermost in each for each in groups):
        raise SpecificationError(
            f"With several group columns, name the survey's PSUs as the {spelt('cluster')}."
        )
    return replace(sampling, cluster=outermost)


def unit_keywords(sampling: Sampling, group: str) -> str:
    """Those of `fit` that the cluster codes come from. A survey's PSUs are by default the groups."""
    if sampling.strata is None:
        return "cluster"
    return "strata" if sampling.clusters == (group,) else "cluster and strata"


def require_whole_groups(rows: Block, firsts: Array, name: str, units: str) -> None:
    """Each row must be sampled as the first of its group is, whose place is in `firsts`."""
    shared = {"weights": rows.weights, "freq_weights": rows.counts, units: rows.clusters}
    for role, values in (shared | {"by": rows.columns.get(GROUP)}).items():
        if values is not None and len(odd := np.nonzero(values != values[firsts])[0]):
            raise DataError(
                f"Each group of {name} is one observation, so {role} must be the same in all its rows, but "
                f"it changes in {row_listing(rows.rows[odd[:1]])}. Give a column that describes whole groups."
            )
