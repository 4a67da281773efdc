"""Read sequences from lists of labels, a long or wide table, or psifr's table of study and recall rows."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import DataError, SpecificationError, listing, row_listing, spelt
from misspec.io.data import as_table
from misspec.io.table import Column, Notes, Table
from misspec.models.sequence.sequences import Sequences, Study, name_of
from misspec.models.sequence.states import Labels, quoted, typed

PHASES = Labels(["study", "recall"])
"""The values of psifr's trial_type."""


@dataclass(frozen=True)
class Layout:
    """The columns that the user named. The rest take their usual names."""

    sequence: tuple[str, ...] = ()
    state: str | None = None
    order: str | None = None
    steps: tuple[str, ...] = ()
    """In a wide table, the columns of states in order."""

    @classmethod
    def of(
        cls, sequence: str | Sequence[str], state: str | Sequence[str] | None, order: str | None
    ) -> Layout:
        keys = (sequence,) if isinstance(sequence, str) else tuple(sequence)
        if state is None or isinstance(state, str):
            return cls(keys, state, order)
        steps = tuple(map(str, state))
        if order is not None or not 0 < len(steps) == len(set(steps)):
            raise SpecificationError(
                f"For a wide table, {spelt('state=')} lists distinct columns in the order of the steps, and "
                f"there is no {spelt('order=')}."
            )
        return cls(keys, steps=steps)

    def completed(self, table: Table) -> Layout:
        usual = ("subject", "list", "item") if has_study_rows(table) else ("sequence", "state")
        *keys, state, order = (_in_any_case(name, table) for name in (*usual, "position"))
        has_order = order in table.names or has_study_rows(table)
        full = Layout(
            self.sequence or tuple(keys), self.state or state, self.order or (order if has_order else None)
        )
        lacks_keys = not self.sequence and not set(keys) <= set(table.names)
        if lacks_keys or (not self.state and state not in table.names):
            raise DataError(
                f"Expected the columns {quoted([*full.sequence, full.state])}, but the table has "
                f"{quoted(table.names)}. Set {spelt('sequence=')} to the columns that tell sequences "
                f"apart, and {spelt('state=')} "
                "to the column of states. If each row is a sequence, set it to the columns of its steps."
            )
        return full


def _in_any_case(name: str, table: Table) -> str:
    return name if name in table.names else next((own for own in table.names if own.lower() == name), name)


def has_study_rows(table: Table) -> bool:
    return "trial_type" in table.names


def serial_positions(table: Table, order: str | None) -> list[str]:
    """The positions at which items were studied."""
    columns = table.read(["trial_type", order := order or _in_any_case("position", table)], ["trial_type"])[0]
    studied = pd.Series(columns[order][PHASES.codes(columns["trial_type"]) == 0])
    if studied.empty:
        raise DataError("The table has a trial_type, but no row where it is 'study'. Keep the study rows.")
    return list(map(typed, studied.dropna().sort_values().unique()))


def read_sequences(data: Any, states: Labels, layout: Layout) -> Sequences:
    is_table = isinstance(data, Table | Mapping | str | os.PathLike) or hasattr(data, "columns")
    if not is_table and isinstance(data, Iterable):
        return _from_lists(data, states)
    table = as_table(data)
    if layout.steps:
        return _from_wide(table, states, layout)
    return _from_table(table, states, layout.completed(table))


def _from_lists(data: Iterable[Any], states: Labels) -> Sequences:
    lists = list(data)
    if not lists:
        raise DataError("There are no sequences.")
    for kind in set(map(type, lists)):
        is_spelled = kind is str and all(len(str(label)) == 1 for label in states.labels)
        if not is_spelled and (issubclass(kind, str | set | Mapping) or not issubclass(kind, Sized)):
            raise DataError(
                f'Each sequence must be a list of states, as in [["a", "b"], ["c"]], but one is a '
                f"{kind.__name__}."
            )
    owners = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    labels = np.fromiter(itertools.chain.from_iterable(lists), dtype=object, count=len(owners))
    try:
        codes = states.codes(labels)
    except TypeError as error:
        raise DataError(
            "Each sequence must be a flat list of states, but one holds further lists."
        ) from error
    index = data.index if isinstance(data, pd.Series) else pd.RangeIndex(len(lists), name="sequence")
    return Sequences(index, len(states), owners, codes, labels)


def _from_table(table: Table, states: Labels, layout: Layout) -> Sequences:
    assert layout.state is not None
    labelled = [*layout.sequence, layout.state, *(["trial_type"] if has_study_rows(table) else [])]
    columns, notes = table.read(list(dict.fromkeys([*labelled, *filter(None, [layout.order])])), labelled)
    if not len(labels := columns[layout.state]):
        raise DataError("The table has no rows.")
    for name in columns.keys() - {layout.state}:
        if len(missing := np.flatnonzero(pd.isna(columns[name]))):
            raise DataError(f"{name} is missing in {row_listing(missing)}. Fill it in, or drop the rows.")
    owners, index = _number_sequences({name: columns[name] for name in layout.sequence})
    order = columns[layout.order] if layout.order else _row_order(owners, index)
    if isinstance(order, pd.Categorical):
        raise DataError(f"{layout.order} must hold numbers that put the steps in order, not {order[0]!r}.")

    if has_study_rows(table):
        is_step, codes, study = _match_recalls(columns, owners, index, states, layout)
    else:
        is_step, codes, study = np.ones(len(owners), dtype=bool), states.codes(labels), None
    is_alone = np.bincount(owners[is_step], minlength=len(index))[owners] == 1
    steps = np.flatnonzero(is_step & ~(is_alone & pd.isna(labels)))  # a lone blank is an empty sequence
    steps = steps[np.lexsort((order[steps], owners[steps]))]
    if len(ties := steps[1:][(np.diff(owners[steps]) == 0) & (np.diff(order[steps]) == 0)]):
        raise _twice(f"steps with {layout.order} {order[ties[0]]:g}", index, owners[ties[0]])
    found = Sequences(index, len(states), owners[steps], codes[steps], labels[steps], table, owners)
    notes = (*notes, *_late_starts(found, order[steps], layout.order))
    return replace(found, study=study, notes=notes, step_rows=steps)


def _from_wide(table: Table, states: Labels, layout: Layout) -> Sequences:
    """A sequence ends at its row's last value. A blank before that is a step that is not a state."""
    names = list(dict.fromkeys([*layout.sequence, *layout.steps]))
    columns, notes = table.read(names, names)
    labels = np.column_stack([np.asarray(columns[name], dtype=object) for name in layout.steps])
    if not len(labels):
        raise DataError("The table has no rows.")
    is_step = np.logical_or.accumulate(pd.notna(labels)[:, ::-1], axis=1)[:, ::-1]
    owners, places = np.nonzero(is_step)
    index = pd.RangeIndex(1, len(labels) + 1, name="data row")
    if layout.sequence:
        index = (
            pd.DataFrame({name: columns[name] for name in layout.sequence})
            .set_index(list(layout.sequence))
            .index
        )
    labels, rows = labels[is_step], np.arange(len(index))
    found = Sequences(index, len(states), owners, states.codes(labels), labels, table, rows, notes=notes)
    return replace(found, step_rows=owners, step_columns=places, n_columns=len(layout.steps))


def _late_starts(sequences: Sequences, order: Array, column: str | None) -> Notes:
    """A mistyped id splits a sequence in two, and one part then starts later than most sequences do."""
    owners, first = np.unique(sequences.owners, return_index=True)
    late = owners[order[first] > min(order[first], default=0)]
    if column is None or not 0 < len(late) < len(owners) / 2:
        return ()
    names = listing(map(sequences.name, late), most=3)
    return (f"Most sequences start at {column} {order.min():g}, but not {names}. Check for a mistyped id.",)


def _number_sequences(keys: Mapping[str, Column]) -> tuple[Array, pd.Index]:
    """Each row's sequence, numbered in order of first appearance, and the keys of each sequence."""
    frame = pd.DataFrame(keys)
    owners = frame.groupby(list(keys), sort=False, observed=True).ngroup().to_numpy()
    first = frame.iloc[np.unique(owners, return_index=True)[1]]
    return owners, first.set_index(list(keys)).index


def _row_order(owners: Array, index: pd.Index) -> Array:
    if len(returns := np.flatnonzero(np.diff(owners) < 0)):
        raise DataError(
            f"The rows of {name_of(index, owners[returns[0] + 1])} are not together, and no column gives "
            f"their order. Set {spelt('order=')} to such a column, or add one such as the subject to "
            f"{spelt('sequence=')}."
        )
    return np.arange(len(owners))


def _match_recalls(
    columns: Mapping[str, Any], owners: Array, index: pd.Index, states: Labels, layout: Layout
) -> tuple[Array, Array, Study]:
    """Which rows are recalls, each row's state (where its item was studied in that list), and the rest."""
    assert layout.state is not None and layout.order is not None
    phases = PHASES.codes(columns["trial_type"])
    if (phases < 0).any():
        raise DataError(
            "trial_type must be 'study' or 'recall', but is "
            f"{quoted(pd.unique(columns['trial_type'][phases < 0]))} in "
            f"{row_listing(np.flatnonzero(phases < 0))}. Correct or drop those rows."
        )
    rows = np.flatnonzero(phases == 0)
    if len(bare := np.flatnonzero(np.bincount(owners[rows], minlength=len(index)) == 0)):
        lists = listing((name_of(index, i) for i in bare.tolist()), most=2)
        raise DataError(
            f"There are no study rows for {lists}, so the recalls cannot be placed. Keep the study rows."
        )
    places = states.codes(positions := columns[layout.order][rows])
    if (places < 0).any():
        raise DataError(
            "With study rows, the states are the serial positions, but "
            f"{quoted(np.unique(positions[places < 0]))} are not among them. Set the states to "
            f"range({positions.min():g}, {positions.max() + 1:g})."
        )
    items, names = pd.factorize(columns[layout.state])
    if len(blank := rows[items[rows] < 0]):
        raise DataError(f"{layout.state} is missing in the study {row_listing(blank)}. Fill it in.")
    if len(ties := np.flatnonzero(pd.Index(owners[rows] * len(states) + places).duplicated())):
        raise _twice(f"study rows with {layout.order} {positions[ties[0]]:g}", index, owners[rows[ties[0]]])
    keys = owners * (len(names) + 1) + items + 1
    if len(again := rows[(studied := pd.Index(keys[rows])).duplicated()]):
        raise DataError(
            f"{quoted([names[items[again[0]]]])} was studied twice in {name_of(index, owners[again[0]])}, so "
            "its recall has no single position. Give the two different names, and credit each recall to one."
        )
    return phases == 1, np.append(places, -1)[studied.get_indexer(keys)], Study(rows, places, layout.state)


def _twice(what: str, index: pd.Index, sequence: int) -> DataError:
    return DataError(
        f"There are two {what} in {name_of(index, sequence)}. Remove one, or if they belong to different "
        f"sequences, add a column such as the subject or session to {spelt('sequence=')}."
    )
