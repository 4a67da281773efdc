"""Drop the rows that are outside the subset, lack a value or have weight zero, and count them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.counts import is_whole
from misspec.errors import DataError, listing, row_listing
from misspec.io.columns.levels import numbers_behind
from misspec.io.memory import check_ids
from misspec.io.table import Column, Notes, unmasked

NUMBER_ROLES = ("weights", "freq_weights", "fpc", "subset")
"""The roles whose columns hold numbers. The others hold ids."""


@dataclass(frozen=True)
class Dropped:
    """How many rows were left out, and why."""

    n_rows: int = 0
    n_complete: int = 0
    n_kept: int = 0
    missing: Counter[str] = field(default_factory=Counter)
    n_outside: int = 0
    """The rows outside the subset, which the other numbers leave out."""

    def __add__(self, other: Dropped) -> Dropped:
        missing = self.missing.copy()
        missing.update(other.missing)
        return Dropped(
            self.n_rows + other.n_rows,
            self.n_complete + other.n_complete,
            self.n_kept + other.n_kept,
            missing,
            self.n_outside + other.n_outside,
        )

    def notes(self, subset: str | None = None) -> Notes:
        """What to tell the user. It is an error if no rows are left."""
        notes = []
        if subset is not None:
            named = "subset" if subset == "subset" else f"subset {subset}"  # an array has no name
            notes.append(f"Left out {_count_rows(self.n_outside)} not in the {named}.")
        if counts := [f"{name} ({count:,})" for name, count in self.missing.items() if count]:
            incomplete = _count_rows(self.n_rows - self.n_complete)
            notes.append(f"Dropped {incomplete} of {self.n_rows:,} with no value in {listing(counts)}.")
        if self.n_kept < self.n_complete:
            notes.append(f"Dropped {_count_rows(self.n_complete - self.n_kept)} with weight zero.")
        if not self.n_kept:
            raise DataError(" ".join(["No rows are left to fit.", *notes, "Check the columns named."]))
        return tuple(notes)


def complete_rows(
    roles: Mapping[str, str], raw: Block, may_lack: Collection[str] = ()
) -> tuple[Block, Dropped]:
    """`roles` gives the column of each kind of weight or id, and of the subset."""
    n_rows = len(raw)
    if "subset" in roles:
        raw = raw.take(np.flatnonzero(~_is_outside(raw.columns[roles["subset"]], roles["subset"])))
    keep = np.ones(len(raw), dtype=bool)
    counts = Counter(dict.fromkeys(raw.columns, 0))
    for name, values in raw.columns.items():
        is_needed = name not in may_lack or name in roles.values()
        if is_needed and (missing := _missing(values)) is not None:
            keep &= ~missing
            counts[name] = int(np.count_nonzero(missing))
    n_complete = int(np.count_nonzero(keep))
    for role, name in roles.items():
        if "weights" in role:
            keep &= _checked_weights(raw.columns[name], name, role, keep, raw.rows) != 0
        elif role not in NUMBER_ROLES:
            check_ids(raw.columns[name], name)
    block = raw if keep.all() else raw.take(np.flatnonzero(keep))
    columns: Any = {name: unmasked(values, as_labels=False) for name, values in block.columns.items()}
    return replace(block, columns=columns), Dropped(
        len(raw), n_complete, len(block), counts, n_rows - len(raw)
    )


def not_a_condition(name: str) -> DataError:
    return DataError(
        f"The subset {name} must be true or false, or 1 or 0, in each row. Write a comparison, such as "
        "age >= 18 or sex == 'F'."
    )


def _is_outside(values: Column, name: str) -> Array:
    """A row in which the condition is unknown stays, to be counted among those that lack a value."""
    numbers = as_weights(values)
    if isinstance(numbers, pd.Categorical) or not np.isin(numbers[~np.isnan(numbers)], (0, 1)).all():
        raise not_a_condition(name)
    return numbers == 0


def _missing(values: Any) -> Any:
    """Which rows have no value, or None if it is plain that all have one."""
    if not isinstance(values, np.ndarray):
        return values.isna()
    if values.dtype.kind == "f" and len(values) and np.isnan(values.max()):
        return np.isnan(values).reshape(len(values), -1).any(axis=1)
    return None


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


def _count_rows(count: int | np.integer) -> str:
    return f"{count:,} row{'s' * int(count != 1)}"
