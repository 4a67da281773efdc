"""Sequences as they were read, and the rule for intrusions and repeats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import DataError, LimitError, listing, spelt
from misspec.io.table import Column, Notes, Table
from misspec.models.sequence.states import CODE, quoted, typed

MOST_PADDED_CELLS = 2 * 10**8
"""The limit on the number of sequences times the length of the longest."""


@dataclass(frozen=True, eq=False)
class Study:
    """The rows of a table that say what was studied."""

    rows: Array
    states: Array
    item: str
    """The column that names the items."""


@dataclass(frozen=True, eq=False)
class Sequences:
    index: pd.Index
    """What each sequence is called."""
    n_states: int
    owners: Array
    """The sequence of each step. Steps are in order."""
    codes: Array
    """The state of each step, or -1 if it is unknown."""
    labels: Any
    """Each step as the user wrote it."""
    table: Table | None = None
    row_owners: Array | None = None
    """The sequence of each row of the table."""
    study: Study | None = None
    notes: Notes = ()
    step_rows: Array | None = None
    """The table's row for each step."""
    step_columns: Array | None = None
    """In a wide table, which of the columns of states each step is in."""
    n_columns: int = 1
    """How many such columns there are."""

    def __len__(self) -> int:
        return len(self.index)

    def name(self, sequence: int) -> str:
        if self.table is None:
            return f"sequence {sequence + 1} (counting from 1)"
        return name_of(self.index, sequence)

    def constant(self, name: str, as_labels: bool) -> Column:
        """Each sequence's value in a column of the table."""
        if self.table is None:
            raise DataError(
                f"Lists of states have no column {name!r}. Pass a long table, or for cluster and weights, "
                "an array with a value for each sequence."
            )
        return self.one_each(self.table.read([name], [name] if as_labels else [])[0][name], name)

    def one_each(self, values: Column, name: str) -> Column:
        """From a value for each row of the table to the one that each sequence's rows share."""
        assert self.row_owners is not None
        codes = pd.factorize(values)[0]
        present = np.flatnonzero(codes >= 0)
        example = np.empty(len(self), dtype=int)
        example[self.row_owners] = np.arange(len(codes))
        example[self.row_owners[present]] = present
        if len(differing := present[codes[present] != codes[example][self.row_owners[present]]]):
            raise DataError(
                f"{name} changes within {self.name(self.row_owners[differing[0]])}, but it must have one "
                "value for each sequence. If those rows are several sequences, "
                f"add it to {spelt('sequence=')}."
            )
        return values[example]

    def by_step(self, names: Sequence[str]) -> Array:
        """A covariate at each step, shape (n, steps), or (n, 1) if it never changes. The last value lasts."""
        if self.table is None or self.step_rows is None or self.row_owners is None:
            raise DataError(f"Lists of states have no column {names[0]!r}. Pass a long or wide table.")
        if len(names) not in (1, self.n_columns):
            raise DataError(
                f"The covariate has {len(names):,} columns, and the states {self.n_columns:,}. Name one "
                "column, or in a wide table one for each step."
            )
        columns = self.table.read(list(names))[0]
        for name, values in columns.items():
            if isinstance(values, pd.Categorical) or values.ndim > 1:
                raise DataError(f"The covariate {name} must be numbers. Code a category as 0 and 1.")
        table = np.column_stack([columns[name] for name in names]).astype(float)
        known = pd.DataFrame(table).groupby(self.row_owners)
        first = known.first().bfill(axis=1)[0].to_numpy()
        is_constant = len(names) == 1 and (known.nunique() <= 1).all(axis=None)
        at_steps = (
            first[self.owners]
            if is_constant
            else table[self.step_rows, self.step_columns if len(names) > 1 else 0]
        )
        if len(bad := np.flatnonzero(~np.isfinite(at_steps))):
            raise DataError(
                f"The covariate {listing(names)} is missing or infinite at {len(bad):,} steps, first in "
                f"{self.name(self.owners[bad[0]])}. Fill it in, or drop those sequences."
            )
        first = np.nan_to_num(first, posinf=0.0, neginf=0.0)[:, None]  # an empty sequence needs none
        if is_constant:
            return first
        lengths = np.bincount(self.owners, minlength=len(self))
        places = np.minimum(np.arange(max(int(lengths.max()), 1)), lengths[:, None] - 1)
        held = np.append(at_steps, 0.0)[(lengths.cumsum() - lengths)[:, None] + places]
        return np.where(lengths[:, None] > 0, held, first)

    def studied(self, name: str, as_labels: bool = True) -> Column:
        """A column's values on the study rows."""
        rows = self._study(f"The column {name!r}").rows
        assert self.table is not None
        return self.table.read([name], [name] if as_labels else [])[0][name][rows]

    def studied_items(self) -> Column:
        return self.studied(self._study("An item_digraph").item)

    def by_state(self, values: Array, fill: Any) -> Array:
        """From a value for each study row to one for each sequence and state."""
        assert self.study is not None and self.row_owners is not None
        spread = np.full((len(self), self.n_states), fill, dtype=values.dtype)
        spread[self.row_owners[self.study.rows], self.study.states] = values
        return spread

    def _study(self, what: str) -> Study:
        if self.study is None:
            raise DataError(
                f"{what} must be read from study rows, but the data have none. Pass a table in psifr's "
                "layout, with the columns subject, list, trial_type, position and item."
            )
        return self.study

    def padded(self, no_repeats: bool, drop_unknown: bool, drop_repeats: bool) -> tuple[Array, Self]:
        """The state codes with a row for each sequence, ending in -1s, and the steps that were kept."""
        keep, notes = self.codes >= 0, []
        if not keep.all():
            what = "not a state" if self.study is None else "not in the list that was studied"
            notes.append(self._dropped(~keep, what, "unknown", drop_unknown))
            if not keep.any():
                raise DataError(f"No step is a known state. The first is {quoted(self.labels[:1])}.")
        if no_repeats:
            repeats = keep & pd.Index(self.owners * (self.n_states + 1) + self.codes + 1).duplicated()
            if repeats.any():
                notes.append(
                    self._dropped(
                        repeats, f"a repeat, which {spelt('no_repeats')} forbids", "repeats", drop_repeats
                    )
                )
                keep &= ~repeats
        lengths = np.bincount(self.owners[keep], minlength=len(self))
        if len(self) * lengths.max() > MOST_PADDED_CELLS:
            raise LimitError(
                f"There are {len(self):,} sequences and the longest has {lengths.max():,} steps. The limit "
                f"on their product is {MOST_PADDED_CELLS:,}, so split or shorten the longest."
            )
        y = np.full((len(self), lengths.max()), -1, dtype=CODE)
        y[np.arange(y.shape[1]) < lengths[:, None]] = self.codes[keep]
        of_steps = {
            name: getattr(self, name) for name in ("owners", "codes", "labels", "step_rows", "step_columns")
        }
        kept = {name: values[keep] for name, values in of_steps.items() if values is not None}
        return y, replace(self, **kept, notes=(*self.notes, *notes))

    def _dropped(self, steps: Array, fault: str, option: str, is_allowed: bool) -> str:
        where = np.flatnonzero(steps)
        count = f"{len(where):,} of the {len(steps):,} steps"
        if is_allowed:
            return f"Dropped {count} and closed the gaps, as each is {fault}."
        examples = (f"{quoted(self.labels[i : i + 1])} in {self.name(self.owners[i])}" for i in where[:3])
        raise DataError(
            f"In {count} the response is {fault}{', such as' if len(where) > 3 else ':'} "
            f"{listing(examples)}. Correct the data, or set {spelt(option, 'drop')} to leave such steps out."
        )


def name_of(index: pd.Index, sequence: int) -> str:
    key = index[sequence] if index.nlevels > 1 else (index[sequence],)
    return ", ".join(f"{column} {typed(value)}" for column, value in zip(index.names, key, strict=True))
