"""A few rows that show all there is to learn about a table's columns, but for counts and sums.

They hold every level of each column of labels, and for each column of numbers its extremes, a value
between them and one that is not whole. So a design can be learnt from them in place of a stream's rows.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.counts import is_whole
from misspec.errors import LimitError
from misspec.formula.evaluation import State, evaluate
from misspec.formula.expression import Factor
from misspec.formula.factors import plain_columns

MOST_STREAMED_LEVELS = 100_000
"""The most levels of one category, each of which needs a row in memory."""


def representatives(
    factors: Sequence[Factor], distinct: Collection[Factor], state: State, block: Block
) -> Block:
    """Every value of the `distinct` factors is shown, even if they are numbers."""
    columns, places = dict(block.columns), [np.zeros(1, int)]
    for factor in factors:
        for values in plain_columns(evaluate(factor, columns, state)):
            if np.shape(values)[:1] != block.rows.shape:
                continue  # refused when the design is built
            if isinstance(values, pd.Categorical) or factor in distinct:
                places.append(_first_of_each(factor.expr, values))
            else:
                places.append(_extremes(values))
    return block.take(np.unique(np.concatenate(places)))


def _first_of_each(name: str, values: Any) -> Array:
    codes = pd.factorize(
        values.codes if isinstance(values, pd.Categorical) else values, use_na_sentinel=False
    )[0]
    if (count := codes.max() + 1) > MOST_STREAMED_LEVELS:
        raise LimitError(
            f"{name} has more than {MOST_STREAMED_LEVELS:,} different values, which is the limit for a "
            "category in streamed data. If it is an id, remove it or pass it as the cluster."
        )
    return np.searchsorted(np.maximum.accumulate(codes), np.arange(count))


def _extremes(values: Array) -> Array:
    flat = values.reshape(-1)
    places = [flat.argmin(), flat.argmax()]
    low, high = flat[places]
    if not low < flat[0] < high:
        places.append(np.argmax((low < flat) & (flat < high)))
    if flat.dtype.kind == "f" and is_whole(flat[:1]):
        places += [np.argmax(flat != np.round(flat)), np.argmin(is_whole(flat))]
    return np.array([0, *places]) // (flat.size // len(values))
