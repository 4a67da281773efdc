"""Recognise a row of totals that has no label by its arithmetic."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from misspec.data.files.layout import Grid
from misspec.data.files.source import Source
from misspec.errors import DataError

_FEWEST_TERMS = 8  # fewer can add up by chance


@dataclass
class _Running:
    """A column's last value, and a summary of those above it."""

    last: float = 0.0
    total: float = 0.0
    largest: float = 0.0
    terms: int = 0

    def add(self, values: NDArray[np.float64]) -> None:
        for above in np.array([self.last]), values[:-1]:
            with np.errstate(over="ignore", invalid="ignore"):
                total = above.sum()
                if not math.isfinite(total):
                    above = above[np.isfinite(above)]
                    total = above.sum()
            self.total += float(total)
            self.largest = max(self.largest, above.max(initial=0), -above.min(initial=0))
            if self.terms < _FEWEST_TERMS:
                self.terms += int(np.count_nonzero(above != 0))
        self.last = float(values[-1])

    @property
    def ends_in_sum(self) -> bool:
        return abs(self.last) > self.largest and math.isclose(self.last, self.total, rel_tol=1e-3)


def refuse_last_row_of_sums(frames: Iterable[Any], source: Source) -> Iterator[Any]:
    """Pass the frames or dicts of columns on, then refuse a last row that adds up the others."""
    rows = 0
    columns: dict[str, _Running] = {}
    for frame in frames:
        if isinstance(source, Grid):
            for name, values in frame.items():
                if values.dtype == np.float64:
                    columns.setdefault(name, _Running()).add(np.asarray(values))
            rows += len(values)
        yield frame
    summed = [name for name, column in columns.items() if column.ends_in_sum]
    if sum(columns[name].terms for name in summed) >= _FEWEST_TERMS:
        raise DataError(
            f"{source.origin.name}, {source.place(rows - 1)} looks like a row of totals: in column "
            f"{summed[0]!r} it is the sum of the rows above. Delete it, or move it up if it is an "
            "observation."
        )
