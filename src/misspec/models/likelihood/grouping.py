"""Make each group of rows in a long table one observation, whose columns are padded arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.errors import DataError, LimitError, SpecificationError, listing
from misspec.io.rows import GROUP, SamplingColumns, select_rows
from misspec.io.table import Table
from misspec.models.hierarchical.groups import require_whole_groups, unit_keywords
from misspec.models.likelihood.row import PRESENT

MOST_PADDED_CELLS = 200_000_000
"""The most values in all the groups, with their padding."""


@dataclass(frozen=True, eq=False)
class Grouping:
    """Where each row of a table sits. A row that is dropped later leaves a gap, not a shorter series."""

    name: str
    group: Array
    place: Array

    @classmethod
    def of(cls, table: Table, names: Sequence[str]) -> Grouping:
        rows = select_rows(table, names, SamplingColumns(), as_labels=names)
        if any(values.ndim != 1 for values in rows.columns.values()):
            raise DataError(f"The group {listing(map(repr, names))} must have one value for each row.")
        ids = pd.DataFrame({name: pd.factorize(rows.columns[name])[0] for name in names})
        grouped = ids.groupby(list(names), sort=False)
        group, place = np.zeros((2, rows.positions[-1] + 1), dtype=int)
        group[rows.positions], place[rows.positions] = grouped.ngroup(), grouped.cumcount()
        return cls(listing(names), group, place)

    @classmethod
    def of_all(cls, n_rows: int) -> Grouping:
        return cls("", np.zeros(n_rows, dtype=int), np.arange(n_rows))

    def as_series(self, block: Block) -> Grouping:
        """For these rows alone, so that each series begins at its first."""
        group, place = np.zeros((2, len(self.group)), dtype=int)
        group[block.rows] = np.unique(self.group[block.rows], return_inverse=True)[1]
        places = pd.Series(self.place[block.rows])
        place[block.rows] = places - places.groupby(group[block.rows]).transform("min")
        return replace(self, group=group, place=place)

    @property
    def length(self) -> int:
        """The number of rows in the largest group."""
        return int(self.place.max()) + 1

    def padded(self, block: Block) -> dict[str, Array]:
        """Each column with a line for each group. Padding repeats a real row, so it is valid input."""
        first, group = np.unique(self.group[block.rows], return_index=True, return_inverse=True)[1:]
        width = sum(values[0].size for values in block.columns.values())
        if len(first) * self.length * width > MOST_PADDED_CELLS:
            raise LimitError(
                f"Padding {len(first):,} groups of {self.name} to the {self.length:,} rows of the largest "
                f"takes over {MOST_PADDED_CELLS:,} values, which is the limit. Split or shorten the "
                "largest groups."
            )
        source = np.repeat(first[:, None], self.length, axis=1)
        present = np.zeros(source.shape, dtype=bool)
        source[group, self.place[block.rows]] = np.arange(len(block))
        present[group, self.place[block.rows]] = True
        return {name: values[source] for name, values in block.columns.items() if name != GROUP} | {
            PRESENT: present
        }

    def gathered(self, sample: Sample, reads_present: bool) -> Sample:
        """From a sample of rows to a sample of groups."""
        block = sample.table
        arrays = self.padded(block)
        first, group = np.unique(self.group[block.rows], return_index=True, return_inverse=True)[1:]
        require_whole_groups(block, first[group], self.name, unit_keywords(sample.sampling, self.name))
        if not reads_present and not arrays[PRESENT].all():
            raise SpecificationError(
                f"The groups of {self.name} have from {arrays[PRESENT].sum(axis=1).min():,} to "
                f"{self.length:,} usable rows, so some are padded. Leave the padding out with row.present, "
                "as in jnp.sum(values, where=row.present)."
            )
        groups = block.take(first)
        groups = replace(groups, columns={**groups.columns, **arrays})
        return sample.subset(lambda _: groups.sorted_by_cluster())
