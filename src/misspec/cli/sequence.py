"""`misspec sequence`: the digraph model, from a file of sequences and a file of edges."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter
lazy import pandas as pd

import misspec as ms
from misspec.cli.commands import OUTPUT, READING, RUNNING, SAMPLING, show_fit
from misspec.cli.models import number_or_word, sampling_keywords, table_of
from misspec.cli.options import (
    By,
    Check,
    Hypotheses,
    Output,
    Reading,
    Resamples,
    Running,
    Sampling,
    SkipFailed,
    Words,
)
from misspec.cli.output import printing
from misspec.errors import DataError, SpecificationError, listing, row_listing
lazy from misspec.models.sequence.edges import edge_columns
lazy from misspec.models.sequence.reading import has_study_rows, serial_positions
lazy from misspec.models.sequence.states import typed
lazy from misspec.reporting.analysis import each_group

Rule = Literal["refuse", "drop"]

_RANGE = re.compile(r"(-?\d{1,5})\.\.(-?\d{1,5})")
"""A run of states, such as 1..24."""


@Parameter(name="*", group=Group("Model", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class Digraphs:
    """
    Parameters
    ----------
    states
        The states in order: a,b,c or 1..24. By default, the serial positions of the study rows if there
        are any, and else the states in the edges file.
    lag
        Add a digraph of steps this far along the states: 1, or 2,-2. Repeat the flag for several.
    same
        Add a digraph between items with the same value in this column of the study rows.
    feature
        NAME=STATES, such as recency=22..24, for states favoured at every step. Or a column of the study rows.
        NAME=STATES*COLUMN multiplies it by a covariate.
    first_step
        Like --feature, for the first step only.
    mu
        How much of the memory survives each step, or estimate.
    start
        What is in memory before the first step: a state, or uniform. By default, nothing.
    length
        The law of the length. none takes the lengths as given.
    no_repeats
        A state that has been visited cannot come again.
    unknown
        What to do with steps that are not states, such as intrusions.
    repeats
        What to do with repeats under --no-repeats.
    sequence
        The column that tells sequences apart. Repeat the flag for several.
    state
        The column of states. For a wide table, the columns of the steps in order: t1,t2,t3.
    order
        The column of numbers that orders the steps.
    """

    states: Words = ()
    lag: Words = ()
    same: Words = ()
    feature: Words = ()
    first_step: Words = ()
    mu: Annotated[str, Parameter(allow_leading_hyphen=True)] = "0.5"
    start: str | None = None
    length: Literal["poisson", "binomial", "none"] = "poisson"
    no_repeats: bool = False
    unknown: Rule = "refuse"
    repeats: Rule = "refuse"
    sequence: Words = ()
    state: str | None = None
    order: str | None = None


DIGRAPHS = Digraphs()
"""Those flags at their defaults."""


def sequence(
    file: Path,
    edges: Path | None = None,
    /,
    *,
    by: By = (),
    skip_failed: SkipFailed = False,
    wald: Hypotheses = (),
    check: Check = True,
    bootstrap: Resamples = None,
    transitions: bool = False,
    reading: Reading = READING,
    edges_sheet: str | None = None,
    edges_encoding: str | None = None,
    model: Digraphs = DIGRAPHS,
    sampling: Sampling = SAMPLING,
    output: Output = OUTPUT,
    running: Running = RUNNING,
) -> None:
    """Weigh theories of which state follows which, as in story or list recall.

    For example:

        misspec sequence recalls.csv edges.csv --no-repeats --wald "causal = temporal"
        misspec sequence lists.csv --lag 1 --lag -1 --same category --unknown drop --cluster subject

    Parameters
    ----------
    file
        A row for each step, with the columns sequence, state and optionally position. Or psifr's layout of
        study and recall rows, with subject, list, trial_type, position and item.
    edges
        A row for each edge, with the columns from, to, and optionally digraph (its name) and weight.
    transitions
        Compare the observed steps between states with those predicted.
    edges_sheet
        Like --sheet, for the file of edges.
    edges_encoding
        Like --encoding, for the file of edges. By default it is --encoding, if both files have one suffix.
    """
    if edges is None and (edges_sheet or edges_encoding):
        raise SpecificationError("--edges-sheet and --edges-encoding need a file of edges. Name it second.")
    if edges is not None and edges.suffix.lower() == file.suffix.lower():
        edges_encoding = edges_encoding or reading.encoding
    inputs = [file] if edges is None else [file, edges]
    with printing(output, inputs, has_csv=True) as printer, running.workers() as executor:
        data = table_of([file], reading)
        specification, notes = _specification(
            model, data, edges, Reading(sheet=edges_sheet, encoding=edges_encoding)
        )
        fitted = ms.fit(
            specification,
            data,
            skip_failed=skip_failed,
            executor=executor,
            **sampling_keywords(sampling, by, data.names),
        )
        fitted = replace(fitted, data_notes=(*notes, *fitted.data_notes))
        show_fit(printer, fitted, wald, check, bootstrap, running.seed)
        if transitions:
            printer.show_required(each_group(fitted, "table of transitions", ms.transitions), "transitions")


def _specification(
    flags: Digraphs, data: Any, edges: Path | None, reading: Reading
) -> tuple[Any, Sequence[str]]:
    """The model, and notes on how it was read."""
    if edges is None and not (flags.lag or flags.same or flags.feature or flags.first_step):
        raise SpecificationError(
            "Give a file of edges after the file of sequences, or a flag such as --lag 1."
        )
    tables, notes = ([], []) if edges is None else _edge_tables(edges, reading)
    if not (states := _labels(flags.states)):
        states, origin = _implied_states(flags, data, [table for _, table in tables])
        notes.append(f"The {len(states):,} states are {origin}: {listing(states)}. --states sets them.")
    digraphs = [*tables, *map(_lag, flags.lag), *((f"same_{c}", ms.same_digraph(c)) for c in flags.same)]
    model = ms.SequenceModel(
        states,
        _distinct(digraphs),
        mu=number_or_word(flags.mu),
        start=flags.start,
        length=None if flags.length == "none" else flags.length,
        no_repeats=flags.no_repeats,
        features=_distinct([_feature(text, data.names) for text in flags.feature]),
        first_step=_distinct([_feature(text, data.names, "first_") for text in flags.first_step]),
        unknown=flags.unknown,
        repeats=flags.repeats,
        sequence=flags.sequence,
        state=flags.state if flags.state is None or flags.state in data.names else _columns(flags.state),
        order=flags.order,
    )
    return model, notes


def _edge_tables(path: Path, reading: Reading) -> tuple[list[tuple[str, Any]], list[str]]:
    """Each digraph's name and edges."""
    table = table_of([path], reading)
    if not (roles := edge_columns(table.names)):
        raise DataError(
            f"{path.name} needs the columns from and to, and may have digraph and weight, but it has "
            f"{listing(table.names)}. Rename them. The file of sequences comes first, and the edges second."
        )
    columns, notes = table.read(list(roles), [name for name in roles if roles[name] != "weight"])
    frame = pd.DataFrame({"digraph": path.stem} | {roles[name]: columns[name] for name in roles})
    if len(blank := frame.index[frame.isna().any(axis=1)]):
        raise DataError(f"{path.name} has a blank in {row_listing(blank)}. Fill it in, or remove the edge.")
    if unused := [name for name in table.names if name not in roles]:
        notes += (f"Ignored {listing(unused)}, as only digraph, from, to and weight are read.",)
    groups = frame.groupby("digraph", sort=False, observed=True)
    named = [(str(name), rows.drop(columns="digraph")) for name, rows in groups]
    return named, [f"{path.name}: {note}" for note in notes]


def _implied_states(flags: Digraphs, data: Any, tables: Sequence[Any]) -> tuple[list[Any], str]:
    if has_study_rows(data):
        return serial_positions(data, flags.order), "the serial positions"
    if flags.lag or not tables:
        raise SpecificationError("List the states in their order with --states, as in a,b,c or 1..24.")
    ends = (end for table in tables for edge in zip(table["from"], table["to"], strict=True) for end in edge)
    return list(dict.fromkeys(map(typed, ends))), "those of the edges"


def _labels(words: Sequence[str]) -> list[str]:
    """A list with commas and ranges, or else one label for each use of the flag."""
    if len(words) != 1:
        return list(words)
    labels: list[str] = []
    for word in map(str.strip, words[0].split(",")):
        ends = _RANGE.fullmatch(word)
        labels += map(str, range(int(ends[1]), int(ends[2]) + 1)) if ends else [word]
    return labels


def _lag(text: str) -> tuple[str, Any]:
    try:
        lags = list(map(int, _labels([text])))
    except ValueError:
        raise SpecificationError(f"--lag takes whole numbers, as in 1 or 2,-2, not {text!r}.") from None
    return "lag" + "".join(f"{lag:+d}" for lag in lags), ms.lag_digraph(*lags)


def _columns(text: str) -> str | list[str]:
    return [word.strip() for word in text.split(",")] if "," in text else text


def _feature(text: str, known: Sequence[str], prefix: str = "") -> tuple[str, Any]:
    name, equals, states = text.partition("=")
    chosen, _, covariate = map(str.strip, states.rpartition("*"))
    if chosen and covariate:
        return name.strip(), ms.covariate_feature(
            _labels([chosen]), covariate if covariate in known else _columns(covariate)
        )
    return (name.strip(), _labels([states])) if equals else (prefix + text, text)


def _distinct(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise SpecificationError(
            f"A name is used twice among {listing(name for name, _ in pairs)}. Change one."
        )
    return dict(pairs)
