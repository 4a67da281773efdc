"""Choose the rows of a fit, and attach their weights and clusters."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.data.sample import Sample
from misspec.data.table import Column, Columns, Notes, Table, as_column
from misspec.errors import DataError, SpecificationError, listing, row_listing

GROUP = "(group)"
"""The block column that holds the codes of `by`."""


@dataclass(frozen=True, eq=False)
class Sampling:
    """How the rows were sampled. Each entry is a column's name, or an array with a value per row."""

    cluster: Any = None
    weights: Any = None
    freq_weights: Any = None
    by: Any = None

    def roles(self) -> dict[str, Any]:
        """The entries that were given, with two-way clusters as "cluster" and "cluster 2"."""
        roles = {"cluster": self.cluster, "weights": self.weights, "freq_weights": self.freq_weights}
        if isinstance(self.cluster, list | tuple) and len(self.cluster) <= 2:
            roles |= dict(zip(("cluster", "cluster 2"), self.cluster or [None], strict=False))
        return {role: source for role, source in (roles | {"by": self.by}).items() if source is not None}

    def names(self) -> list[str]:
        return [source for source in self.roles().values() if isinstance(source, str)]


@dataclass(frozen=True, eq=False)
class Rows:
    """The complete rows of the columns a model uses, in the user's order."""

    columns: Columns
    sample: Sample
    """Their positions, weights and clusters, waiting for the model's own columns."""
    notes: Notes
    groups: tuple[Any, ...] = ()
    """The levels of `by`."""

    @property
    def positions(self) -> Array:
        return self.sample.table.rows

    def with_columns(self, columns: Mapping[str, Array]) -> Sample:
        """The finished sample, given the arrays that the model reads."""
        return self.sample.map(lambda b: replace(b, columns={**b.columns, **columns}).sorted_by_cluster())


def select_rows(
    table: Table, names: Sequence[str], sampling: Sampling, as_labels: Collection[str] = ()
) -> Rows:
    """Read `names`, and drop every row that lacks a value, an id or a weight, or has weight zero."""
    roles = sampling.roles()
    title = {role: source if isinstance(source, str) else role for role, source in roles.items()}
    ids = [title[role] for role in roles if "weights" not in role]
    wanted = list(dict.fromkeys([*names, *sampling.names()]))
    columns, notes = table.read(wanted, {*as_labels, *(name for name in ids if name not in names)})
    if not columns:
        raise DataError("The model uses no column of the data.")
    n_rows = len(next(iter(columns.values())))
    values = {role: _role_values(role, source, columns, n_rows) for role, source in roles.items()}

    keep, dropped = _usable_rows(columns | {title[role]: values[role] for role in roles}, n_rows)
    for role in ("weights", "freq_weights"):
        if role in values:
            values[role] = weights = _checked_weights(values[role], title[role], role, keep)
            if n_zero := np.count_nonzero(keep & (weights == 0)):
                keep = keep & (weights != 0)
                dropped += (f"Dropped {_count_rows(n_zero)} with weight zero.",)
    if not keep.any():
        raise DataError(" ".join(["No rows are left to fit.", *dropped, "Check the columns named."]))

    positions = np.flatnonzero(keep)
    kept = slice(None) if len(positions) == n_rows else positions
    columns = {name: _without_unused_levels(columns[name][kept]) for name in names}
    values = {role: column[kept] for role, column in values.items()}
    sample, groups = _sample(positions, values, title, table.index)
    return Rows(columns, sample, (*notes, *dropped), groups)


def _role_values(role: str, source: Any, columns: Columns, n_rows: int) -> Column:
    values = columns[source] if isinstance(source, str) else as_column(source, role, "weights" not in role)
    if values.shape != (n_rows,):
        two_at_most = " Give one or two column names." if role == "cluster" else ""
        raise SpecificationError(
            f"{role} must name a column or have one value for each of the {n_rows:,} rows, "
            f"but it has shape {values.shape}.{two_at_most}"
        )
    return values


def _usable_rows(columns: Columns, n_rows: int) -> tuple[Array, Notes]:
    keep = np.ones(n_rows, dtype=bool)
    counts = []
    for name, values in columns.items():
        if isinstance(values, pd.Categorical):
            missing = values.codes < 0
        elif values.dtype.kind == "f" and n_rows and np.isnan(values.max()):
            missing = np.isnan(values).reshape(n_rows, -1).any(axis=1)
        else:
            continue
        if missing.any():
            keep &= ~missing
            counts.append(f"{name} ({np.count_nonzero(missing):,})")
    if not counts:
        return keep, ()
    n_dropped = n_rows - np.count_nonzero(keep)
    return keep, (f"Dropped {_count_rows(n_dropped)} of {n_rows:,} with no value in {listing(counts)}.",)


def _checked_weights(values: Column, name: str, role: str, keep: Array) -> Array:
    if isinstance(values, pd.Categorical):
        raise DataError(
            f"The weights in {name!r} must be numbers, but they are labels such as {values[0]!r}."
        )
    weights = values.astype(float)
    if len(bad := np.flatnonzero(keep & ((weights < 0) | np.isinf(weights)))):
        raise DataError(
            f"The weights in {name!r} are negative or infinite in {row_listing(bad)}. Correct them."
        )
    if role == "freq_weights" and len(bad := np.flatnonzero(keep & (weights != np.round(weights)))):
        raise DataError(
            f"Frequency weights count repeats of a row, but {name!r} is not whole in {row_listing(bad)}. "
            "Pass sampling weights as weights."
        )
    return weights


def _sample(
    positions: Array, values: Columns, title: Mapping[str, str], index: pd.Index | None
) -> tuple[Sample, tuple[Any, ...]]:
    counts, weights, scale = values.get("freq_weights"), values.get("weights"), 1.0
    if weights is not None:
        scale = float(np.average(weights / weights.max(), weights=counts) * weights.max())
        weights = weights / scale

    ways = [role for role in values if role.startswith("cluster")]
    codes = [pd.factorize(values[role])[0] for role in ways]
    for role, way in zip(ways, codes, strict=True):
        if not way.any():
            raise DataError(f"All rows are in one cluster of {title[role]!r}. Clustering needs at least two.")
    if len(codes) == 2:
        codes.append(pd.factorize(codes[0] * (codes[1].max() + 1) + codes[1])[0])

    columns, groups = {}, ()
    if "by" in values:
        columns[GROUP], groups = pd.factorize(values["by"], sort=True)
    block = Block(columns, positions, weights, counts, np.column_stack(codes) if codes else None)
    sample = Sample(block, tuple(title[role] for role in ways), title.get("weights"), scale, index)
    return sample, tuple(groups)


def _without_unused_levels(values: Column) -> Column:
    if (
        isinstance(values, pd.Categorical)
        and not np.bincount(values.codes, minlength=len(values.categories)).all()
    ):
        return values.remove_unused_categories()
    return values


def _count_rows(count: int | np.integer) -> str:
    return f"{count:,} row{'s' * int(count != 1)}"
