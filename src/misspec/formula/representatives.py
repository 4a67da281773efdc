"""A few rows that show all there is to learn about a table's columns, but for counts and sums.

They hold every level of each column of labels, and for each column of numbers its extremes and a value that
is not whole. The code that learns from a table in memory can therefore learn from them instead.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join
from misspec.core.counts import is_whole
from misspec.errors import LimitError
from misspec.formula.evaluation import State, evaluate
from misspec.formula.expression import Factor
from misspec.formula.factors import plain_columns

MOST_VALUES = 100_000


@dataclass(frozen=True, eq=False)
class Subjects:
    """The columns and expressions that need witnesses."""

    factors: Sequence[Factor]
    distinct: Collection[Factor] = ()
    """Those whose every value is wanted, even if they are numbers."""
    state: State = field(default_factory=dict)

    def witnesses(self, block: Block) -> "Witnesses":
        chosen = np.unique(np.concatenate([np.zeros(1, int), *self._places(block)]))
        return Witnesses(self, [block.take(chosen)])

    def _places(self, block: Block) -> Iterator[Array]:
        columns = dict(block.columns)
        for factor in self.factors:
            raw = evaluate(factor, columns, self.state)
            for values in plain_columns(raw):
                if np.shape(values)[:1] != block.rows.shape:
                    continue  # refused when the design is built
                if isinstance(values, pd.Categorical) or factor in self.distinct:
                    yield _first_of_each(factor.expr, values)
                else:
                    yield _extremes(values)


@dataclass(frozen=True, eq=False)
class Witnesses:
    subjects: Subjects
    blocks: list[Block]

    def __add__(self, later: "Witnesses") -> "Witnesses":
        both = Witnesses(self.subjects, self.blocks + later.blocks)
        is_long = sum(map(len, both.blocks)) > 2 * len(self.blocks[0]) + 1000
        return self.subjects.witnesses(join(both.blocks)) if is_long else both


def _first_of_each(name: str, values: Any) -> Array:
    codes = pd.factorize(
        values.codes if isinstance(values, pd.Categorical) else values, use_na_sentinel=False
    )[0]
    if (count := codes.max() + 1) > MOST_VALUES:
        raise LimitError(
            f"{name} has more than {MOST_VALUES:,} different values, which is the limit for a category in "
            "streamed data. If it is an id, remove it or pass it as the cluster."
        )
    return np.searchsorted(np.maximum.accumulate(codes), np.arange(count))


def _extremes(values: Array) -> Array:
    flat = values.reshape(-1)
    places = [flat.argmin(), flat.argmax()]
    if flat.dtype.kind == "f" and is_whole(flat[:1]):
        places += [np.argmax(flat != np.round(flat)), np.argmin(is_whole(flat))]
    return np.array([0, *places]) // (flat.size // len(values))
