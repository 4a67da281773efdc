"""Choose the rows of a fit, and attach their weights and clusters."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.counts import is_whole
from misspec.core.sample import Sample
from misspec.core.sampling import Sampling
from misspec.errors import DataError, SpecificationError, listing, row_listing
from misspec.formula.transforms import learn_in_memory
from misspec.io.columns.levels import numbers_behind
from misspec.io.memory import check_ids, typed
from misspec.io.parts.tables import is_streamed
from misspec.io.table import Column, Columns, Notes, Table, unmasked

GROUP = "(group)"
"""The block column that holds the codes of `by`."""

Encode = Callable[[Columns, Array], Mapping[str, Array]]
"""From any complete rows and their positions to new arrays that a model reads."""


@dataclass(frozen=True, eq=False)
class SamplingColumns:
    """Where to find how the rows were sampled: each a column's name, or an array with a value per row."""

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

    def request(self, names: Sequence[str], as_labels: Collection[str]) -> tuple[list[str], set[str]]:
        """All the columns to read beside a model's own, and which of them are labels or ids."""
        if not (wanted := list(dict.fromkeys([*names, *self.names()]))):
            raise DataError("The model uses no column of the data.")
        ids = [name for role, name in self.roles().items() if isinstance(name, str) and "weights" not in role]
        return wanted, {*as_labels, *(name for name in ids if name not in names)}


@dataclass(frozen=True, eq=False)
class Rows:
    """The complete rows of the columns a model uses, in the user's order."""

    columns: Columns
    sample: Sample
    """Their positions, weights and clusters, waiting for the model's own columns."""
    notes: Notes
    groups: tuple[Any, ...] = ()
    """The levels of `by`."""
    state: dict[Any, Any] = field(default_factory=dict)
    """What transforms have learnt from all the rows."""

    @property
    def positions(self) -> Array:
        return self.sample.table.rows

    def with_columns(self, columns: Mapping[str, Array]) -> Sample:
        """The finished sample, given the arrays that the model reads."""
        return self.sample.map(lambda b: replace(b, columns={**b.columns, **columns}).sorted_by_cluster())

    def encoded(self, encode: Encode) -> Sample:
        """Like `with_columns`, but also for streamed rows, which are encoded anew in each pass."""
        return self.with_columns(encode(self.columns, self.positions))


def scan_rows(
    table: Table,
    names: Sequence[str],
    sampling: SamplingColumns,
    as_labels: Collection[str] = (),
    factors: Sequence[Any] = (),
    distinct: Collection[Any] = (),
) -> Rows:
    """Like `select_rows`, but a table in parts is streamed, and then `columns` holds only a few rows.

    Those show every level of the columns and of the formula's `factors`, and every value of the `distinct`
    factors. So levels and types may be learnt from them, but not counts or sums.
    """
    if not is_streamed(table, len({*names, *sampling.names()})):
        rows = select_rows(table, names, sampling, as_labels)
        return replace(rows, state=learn_in_memory(factors, rows.columns, rows.sample.table.counts))
    from misspec.formula.first_pass import survey

    return survey(table, names, sampling, as_labels, factors, distinct)


def preview(table: Table, name: str) -> Column:
    """Values that show a column's type, shape and levels, and whether it is whole."""
    if is_streamed(table, len(table.names)):
        from misspec.formula.first_pass import survey

        return survey(table, [name], SamplingColumns(), (), (), ()).columns[name]
    return table.read([name])[0][name]


def select_rows(
    table: Table, names: Sequence[str], sampling: SamplingColumns, as_labels: Collection[str] = ()
) -> Rows:
    """Read `names`, and drop every row that lacks a value, an id or a weight, or has weight zero."""
    roles = sampling.roles()
    title = {role: source if isinstance(source, str) else role for role, source in roles.items()}
    columns, notes = table.read_masked(*sampling.request(names, as_labels))
    n_rows = len(next(iter(columns.values())))
    values = {
        role: _role_values(role, source, columns, n_rows, table.index) for role, source in roles.items()
    }
    keep, dropped = complete(columns | {title[role]: values[role] for role in roles}, title, n_rows)
    notes = (*notes, *dropped.notes())

    positions = np.flatnonzero(keep)
    kept = slice(None) if len(positions) == n_rows else positions
    columns = {name: without_unused_levels(without_mask(columns[name][kept])) for name in names}
    values = {role: without_mask(column[kept]) for role, column in values.items()}
    sample, groups = _sample(positions, values, title, table.index)
    return Rows(columns, sample, notes, groups)


@dataclass(frozen=True)
class Dropped:
    """How many rows were left out, and why."""

    n_rows: int = 0
    n_complete: int = 0
    n_kept: int = 0
    missing: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Dropped") -> "Dropped":
        missing = self.missing.copy()
        missing.update(other.missing)
        return Dropped(
            self.n_rows + other.n_rows,
            self.n_complete + other.n_complete,
            self.n_kept + other.n_kept,
            missing,
        )

    def notes(self) -> Notes:
        """What to tell the user. It is an error if no rows are left."""
        notes = []
        if counts := [f"{name} ({count:,})" for name, count in self.missing.items() if count]:
            incomplete = _count_rows(self.n_rows - self.n_complete)
            notes.append(f"Dropped {incomplete} of {self.n_rows:,} with no value in {listing(counts)}.")
        if self.n_kept < self.n_complete:
            notes.append(f"Dropped {_count_rows(self.n_complete - self.n_kept)} with weight zero.")
        if not self.n_kept:
            raise DataError(" ".join(["No rows are left to fit.", *notes, "Check the columns named."]))
        return tuple(notes)


def complete(
    columns: Columns, title: Mapping[str, str], n_rows: int, positions: Array | None = None
) -> tuple[Array, Dropped]:
    """Which rows to keep. `title` gives the column of each role, and `positions` are for errors."""
    keep = np.ones(n_rows, dtype=bool)
    counts = Counter(dict.fromkeys(columns, 0))
    for name, values in columns.items():
        if not isinstance(values, np.ndarray):
            missing = values.isna()
        elif values.dtype.kind == "f" and n_rows and np.isnan(values.max()):
            missing = np.isnan(values).reshape(n_rows, -1).any(axis=1)
        else:
            continue
        keep &= ~missing
        counts[name] = int(np.count_nonzero(missing))
    n_complete = int(np.count_nonzero(keep))
    for role, name in title.items():
        if "weights" in role:
            places = np.arange(n_rows) if positions is None else positions
            keep &= _checked_weights(columns[name], name, role, keep, places) != 0
        else:
            check_ids(columns[name], name)
    return keep, Dropped(n_rows, n_complete, int(np.count_nonzero(keep)), counts)


def _role_values(role: str, source: Any, columns: Columns, n_rows: int, index: pd.Index | None) -> Column:
    if isinstance(source, pd.Series) and index is not None and not source.index.equals(index):
        if not (source.index.is_unique and index.isin(source.index).all()):
            raise SpecificationError(
                f"{role} is a Series whose index does not match the data's. Pass the name of a column, or "
                "its .to_numpy() if its rows are in the data's order."
            )
        source = source.reindex(index)
    values = columns[source] if isinstance(source, str) else typed(source, role, "weights" not in role)[0]
    if values.shape != (n_rows,):
        two_at_most = " Give one or two column names." if role == "cluster" else ""
        raise SpecificationError(
            f"{role} must name a column or have one value for each of the {n_rows:,} rows, "
            f"but it has shape {values.shape}.{two_at_most}"
        )
    return values


def as_weights(values: Any) -> Any:
    """Floats, unless the values are labels that stand for no numbers."""
    numbers = numbers_behind(unmasked(values, as_labels=False))
    return numbers if isinstance(numbers, pd.Categorical) else numbers.astype(float)


def _checked_weights(values: Column, name: str, role: str, keep: Array, positions: Array) -> Array:
    weights = as_weights(values)
    if isinstance(weights, pd.Categorical):
        raise DataError(
            f"The weights in {name!r} must be numbers, but they are labels such as {values[0]!r}."
        )
    if len(bad := np.flatnonzero(keep & ((weights < 0) | np.isinf(weights)))):
        raise DataError(
            f"The weights in {name!r} are negative or infinite in {row_listing(positions[bad])}. Correct "
            "them."
        )
    if role == "freq_weights" and len(bad := np.flatnonzero(keep & ~is_whole(weights))):
        raise DataError(
            f"Frequency weights count repeats of a row, but {name!r} is not whole in "
            f"{row_listing(positions[bad])}. Pass sampling weights as weights."
        )
    return np.round(weights) if role == "freq_weights" else weights


def _sample(
    positions: Array, values: Columns, title: Mapping[str, str], index: pd.Index | None
) -> tuple[Sample, tuple[Any, ...]]:
    counts = np.round(as_weights(values["freq_weights"])) if "freq_weights" in values else None
    weights = as_weights(values["weights"]) if "weights" in values else None
    scale = 1.0
    if weights is not None:
        scale = float(np.average(weights / weights.max(), weights=counts) * weights.max())
        weights = weights / scale

    ways = [role for role in values if role.startswith("cluster")]
    factorised = [pd.factorize(values[role]) for role in ways]
    codes, ids = [way for way, _ in factorised], np.asarray(factorised[0][1]) if ways else None
    for role, way in zip(ways, codes, strict=True):
        if not way.any():
            raise one_cluster(title[role])
    if len(codes) == 2:
        codes.append(pd.factorize(codes[0] * (codes[1].max() + 1) + codes[1])[0])

    columns, groups = {}, ()
    if "by" in values:
        columns[GROUP], groups = pd.factorize(values["by"], sort=True)
    block = Block(columns, positions, weights, counts, np.column_stack(codes) if codes else None)
    sample = Sample(
        block, Sampling(tuple(title[role] for role in ways), ids, title.get("weights"), scale), index
    )
    return sample, tuple(groups)


def one_cluster(name: str) -> DataError:
    return DataError(f"All rows are in one cluster of {name!r}. Clustering needs at least two.")


def without_mask(values: Any) -> Column:
    """The complete rows of a column that may have had gaps."""
    return values if isinstance(values, np.ndarray | pd.Categorical) else values.to_numpy()


def without_unused_levels(values: Column) -> Column:
    if (
        isinstance(values, pd.Categorical)
        and not np.bincount(values.codes, minlength=len(values.categories)).all()
    ):
        return values.remove_unused_categories()
    return values


def _count_rows(count: int | np.integer) -> str:
    return f"{count:,} row{'s' * int(count != 1)}"
