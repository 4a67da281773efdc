"""The condition that chooses a subpopulation, as one more column of each block."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.io.complete_rows import complete_rows
from misspec.io.table import Notes


@dataclass(frozen=True, eq=False)
class Condition:
    text: str
    """As the user wrote it, and the name of its column."""
    variables: Sequence[str]
    as_labels: Collection[str]
    evaluate: Callable[[Any, Array, Notes, bool], Array]
    """From complete columns, their positions, how they were read and whether other blocks follow."""

    def added(self, notes: Notes, is_streamed: bool, raw: Block) -> Block:
        """The block with a column of 1 and 0, which is missing wherever one of the variables is."""
        known, _ = complete_rows({}, Block({name: raw.columns[name] for name in self.variables}, raw.rows))
        values = np.full(len(raw), np.nan)
        if len(known):
            places = np.searchsorted(raw.rows, known.rows)
            values[places] = self.evaluate(known.columns, known.rows, notes, is_streamed)
        return replace(raw, columns={**raw.columns, self.text: values})
