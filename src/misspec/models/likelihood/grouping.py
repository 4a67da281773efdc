"""Make each group of rows in a long table one observation, whose columns are padded arrays."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.sample import Sample
from misspec.errors import DataError, LimitError, SpecificationError, row_listing
from misspec.io.rows import GROUP, SamplingColumns, select_rows
from misspec.io.table import Table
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
    def of(cls, table: Table, name: str) -> Grouping:
        rows = select_rows(table, [name], SamplingColumns(), as_labels=[name])
        if rows.columns[name].ndim != 1:
            raise DataError(f"The group {name!r} must have one value for each row.")
        codes = pd.Series(pd.factorize(rows.columns[name])[0])
        group, place = np.zeros((2, rows.positions[-1] + 1), dtype=int)
        group[rows.positions], place[rows.positions] = codes, codes.groupby(codes).cumcount()
        return cls(name, group, place)

    @property
    def length(self) -> int:
        """The number of rows in the largest group."""
        return int(self.place.max()) + 1

    def gathered(self, sample: Sample, reads_present: bool) -> Sample:
        """From a sample of rows to a sample of groups. Padding repeats a real row, so it is valid input."""
        block = sample.table
        first, group = np.unique(self.group[block.rows], return_index=True, return_inverse=True)[1:]
        width = sum(values[0].size for values in block.columns.values())
        if len(first) * self.length * width > MOST_PADDED_CELLS:
            raise LimitError(
                f"Padding {len(first):,} groups of {self.name} to the {self.length:,} rows of the largest "
                f"takes over {MOST_PADDED_CELLS:,} values, which is the limit. Split or shorten the "
                "largest groups."
            )
        unit = "cluster" if sample.sampling.strata is None else "cluster and strata"
        shared = {"weights": block.weights, "freq_weights": block.counts, unit: block.clusters}
        for role, values in (shared | {"by": block.columns.get(GROUP)}).items():
            if values is not None and len(odd := np.nonzero(values != values[first[group]])[0]):
                raise DataError(
                    f"Each group of {self.name} is one observation, so {role} must be the same in all its "
                    f"rows, but it changes in {row_listing(block.rows[odd[:1]])}."
                )
        source = np.repeat(first[:, None], self.length, axis=1)
        present = np.zeros(source.shape, dtype=bool)
        source[group, self.place[block.rows]] = np.arange(len(block))
        present[group, self.place[block.rows]] = True
        if not reads_present and not present.all():
            raise SpecificationError(
                f"The groups of {self.name} have from {present.sum(axis=1).min():,} to {self.length:,} "
                "usable rows, so some are padded. Leave the padding out with row.present, as in "
                "jnp.sum(values, where=row.present)."
            )
        groups = block.take(first)
        arrays = {name: values[source] for name, values in block.columns.items() if name != GROUP}
        groups = replace(groups, columns={**groups.columns, **arrays, PRESENT: present})
        return sample.subset(lambda _: groups.sorted_by_cluster())
