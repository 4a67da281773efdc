"""The rows of a fit, with what its formula must learn from all of them before any is encoded."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.formula.evaluation import evaluate
from misspec.formula.expression import Factor
from misspec.formula.factors import plain_columns
from misspec.formula.representatives import representatives
from misspec.formula.transforms import is_stateful, learn_state
from misspec.io.parts.tables import is_streamed
from misspec.io.rows import Representatives, Rows, SamplingColumns, by_columns, distinct_rows, select_rows
from misspec.io.table import Column, Table


def scan_rows(
    table: Table,
    names: Sequence[str],
    sampling: SamplingColumns,
    as_labels: Collection[str] = (),
    factors: Sequence[Factor] = (),
    distinct: Collection[Factor] = (),
    ids: Collection[str] = (),
) -> Rows:
    """Like `select_rows`, but a table in parts is streamed.

    Its representatives show every level of the columns and of the formula's `factors`, and every value of the
    `distinct` factors. The columns that are only `ids` are left out, and so may have any number of levels.
    """
    by = [Factor.of_column(name) for name in by_columns(sampling.by) if isinstance(name, str)]
    shown = [Factor.of_column(name) for name in names if name not in ids]
    stateless = [*shown, *by, *(f for f in factors if not is_stateful(f))]
    represent = functools.partial(representatives, list(dict.fromkeys(stateless)), {*distinct, *by}, {})
    rows = select_rows(table, names, sampling, as_labels, represent, ids)
    sample = rows.sample

    def total(function: Callable[[Any, Array | None], Any]) -> Any:
        return sample.stream.total(lambda block: function(block.sources(names), block.counts), sample.workers)

    rows = replace(rows, state=learn_state(factors, total, rows.columns, rows.has_every_observation))
    return rows if len(rows.positions) == sample.n_rows else _with_learnt_labels(rows, factors, distinct)


def preview(table: Table, name: str) -> Column:
    """Values that show a column's type, shape and levels, and whether it is whole."""
    if is_streamed(table, 1):
        return scan_rows(table, [name], SamplingColumns()).columns[name]
    return table.read([name])[0][name]


def _with_learnt_labels(rows: Rows, factors: Sequence[Factor], distinct: Collection[Factor]) -> Rows:
    """Labels that are made from a transform can be represented only once it has been learnt."""

    def gives_labels(factor: Factor) -> bool:
        values = plain_columns(evaluate(factor, rows.columns, rows.state))
        return factor in distinct or isinstance(values[0], pd.Categorical)

    if not (later := [factor for factor in factors if is_stateful(factor) and gives_labels(factor)]):
        return rows
    names, represent = list(rows.columns), functools.partial(representatives, later, distinct, rows.state)

    def of_block(block: Block) -> Representatives:
        return Representatives(represent, [represent(Block(block.sources(names), block.rows))])

    more = rows.sample.stream.total(of_block, rows.sample.workers)
    shown: Any = distinct_rows([Block(rows.columns, rows.positions), *more.blocks])
    return replace(rows, columns=shown.columns, positions=shown.rows)
