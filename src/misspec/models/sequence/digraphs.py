"""The ways to state a digraph or a feature, and how each is joined to the states and the data."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from misspec.core.arrays import Array
from misspec.errors import DataError, LimitError, SpecificationError
from misspec.models.sequence.adjacency import (
    Adjacency,
    BetweenItems,
    Chosen,
    Feature,
    SameClass,
    Shared,
    largest,
)
from misspec.models.sequence.edges import finite_numbers, read_edges
from misspec.models.sequence.sequences import Sequences
from misspec.models.sequence.states import Labels, distinct_values, quoted

MOST_DIGRAPH_WEIGHTS = 10**8
"""The limit on the weights that one digraph holds."""


@dataclass(frozen=True, eq=False)
class PerSequence[Term: (Adjacency, Feature)]:
    """A term that differs by sequence, and so waits for the data."""

    join: Callable[[Sequences, str], tuple[Term, Array]]
    """From the sequences and a name for its block column, the term and that column."""


@dataclass(frozen=True, eq=False)
class Digraph:
    """A rule that makes a digraph once the states are known."""

    build: Callable[[Labels, str], Any]
    """From the states and the name to use in errors, a matrix indexed [from, to], or a `PerSequence`."""


@dataclass(frozen=True, eq=False)
class CovariateFeature:
    """Some states' values, to be multiplied by a covariate once the states and data are known."""

    states: Any
    columns: tuple[str, ...]


def covariate_feature(states: Any, column: str | Sequence[str]) -> CovariateFeature:
    """A feature that favours some states in proportion to a covariate, such as a person's age.

    Parameters
    ----------
    states
        A state, a list of states, or a dict from states to numbers.
    column
        A column of numbers. In a long table it may change from step to step, and a row's value acts on the
        choice of that row's state. In a wide table, a list of columns gives a value for each step.

    Returns
    -------
    CovariateFeature
        For the `features` or `first_step` of a `SequenceModel`.

    Examples
    --------
    >>> import misspec as ms
    >>> features = {"ill": "ill", "ill by age": ms.covariate_feature("ill", "age")}
    >>> model = ms.SequenceModel(["well", "ill"], {"stay": ms.lag_digraph(0)}, features=features)
    """
    columns = tuple(column) if isinstance(column, list | tuple) else (column,)
    if not columns or not all(isinstance(name, str) for name in columns):
        raise SpecificationError(
            'covariate_feature takes states and then a column, as in (["a", "b"], "age").'
        )
    return CovariateFeature(states, columns)


def lag_digraph(*lags: int) -> Digraph:
    """Edges from each state to those `lags` places later in the order of the states.

    Parameters
    ----------
    *lags
        Whole numbers: 1 steps forward, 2 and -2 skip one either way, and 0 stays.

    Returns
    -------
    Digraph
        For the `digraphs` of a `SequenceModel`.

    Examples
    --------
    >>> import misspec as ms
    >>> model = ms.SequenceModel("abcd", {"forward": ms.lag_digraph(1), "skip": ms.lag_digraph(2, -2)})
    """
    if not lags or not all(isinstance(lag, Integral) for lag in lags):
        raise SpecificationError(f"lag_digraph takes whole numbers, as in lag_digraph(2, -2), not {lags!r}.")

    def build(states: Labels, owner: str) -> Any:
        size = len(states)
        return sum(
            (sparse.eye_array(size, k=lag, format="csr") for lag in set(lags) if abs(lag) < size),
            sparse.csr_array((size, size)),
        )

    return Digraph(build)


def same_digraph(attribute: Any) -> Digraph:
    """Edges between different states that have the same value of an attribute, such as a category.

    Parameters
    ----------
    attribute
        A dict from states to values, a value for each state, or the name of a column of the study rows.
        A state with no value has no edges.

    Returns
    -------
    Digraph
        For the `digraphs` of a `SequenceModel`.

    Examples
    --------
    >>> import misspec as ms
    >>> model = ms.SequenceModel(["cat", "dog", "oak"], {"kind": ms.same_digraph(["pet", "pet", "tree"])})
    """

    def of_study_rows(sequences: Sequences, column: str) -> tuple[Adjacency, Array]:
        return SameClass(column), sequences.by_state(distinct_values(sequences.studied(attribute))[0], -1)

    def build(states: Labels, owner: str) -> Any:
        if isinstance(attribute, str):
            return PerSequence(of_study_rows)
        is_keyed = isinstance(attribute, Mapping | pd.Series)
        if not is_keyed and (not isinstance(attribute, Collection) or len(attribute) != len(states)):
            raise SpecificationError(
                f"{owner} needs a value for each of the {len(states):,} states, a dict from states to "
                "values, or the name of a column."
            )
        pairs = dict(attribute.items() if is_keyed else zip(states.labels, attribute, strict=True))
        codes, (classes, names) = states.require(pairs, owner), distinct_values(pairs.values())
        _require_room(int(np.sum(np.bincount(classes[classes >= 0]) ** 2)), owner)
        entries = np.ones(np.count_nonzero(classes >= 0)), (codes[classes >= 0], classes[classes >= 0])
        members = sparse.csr_array(entries, (len(states), len(names)))
        return members @ members.T - sparse.diags_array(members.sum(axis=1))

    return Digraph(build)


def matrix_digraph(matrix: Any, *, rows: Literal["from", "to"]) -> Digraph:
    """A dense or sparse matrix in the order of the states, or a stack with one for each sequence.

    Parameters
    ----------
    matrix
        The weights, of shape (states, states) or (sequences, states, states).
    rows
        With "from", `matrix[i, j]` is the edge from i to j. With "to" it is the edge from j to i, as in
        Golden (1995).

    Returns
    -------
    Digraph
        For the `digraphs` of a `SequenceModel`.

    Examples
    --------
    >>> import misspec as ms
    >>> model = ms.SequenceModel("ab", {"a to b": ms.matrix_digraph([[0, 1], [0, 0]], rows="from")})

    References
    ----------
    Golden, R. M. (1995). Making correct statistical inferences using a wrong probability model.
    Journal of Mathematical Psychology, 39, 3-20.
    """
    if rows not in ("from", "to"):
        raise SpecificationError(f"rows must be 'from' or 'to', not {rows!r}.")

    def build(states: Labels, owner: str) -> Any:
        if sparse.issparse(matrix):
            weights = sparse.csr_array(matrix if rows == "from" else matrix.T, dtype=float)
            finite_numbers(weights.data, owner)
        else:
            weights = finite_numbers(matrix, owner)
        if weights.shape[-2:] != (len(states),) * 2 or weights.ndim > 3:
            raise SpecificationError(
                f"{owner} has shape {weights.shape}, but needs a row and a column for each of the "
                f"{len(states):,} states."
            )
        if rows == "to" and not sparse.issparse(weights):
            weights = weights.swapaxes(-1, -2).copy()

        def one_each(sequences: Sequences, column: str) -> tuple[Adjacency, Array]:
            if len(weights) != len(sequences):
                raise DataError(
                    f"{owner} has {len(weights):,} matrices, but there are {len(sequences):,} sequences. "
                    "Give one for each, in the order in which the sequences first appear."
                )
            return Chosen(weights, column), np.arange(len(weights))

        return weights if weights.ndim == 2 else PerSequence(one_each)

    return Digraph(build)


def varying_digraph(digraphs: Mapping[Any, Any], *, by: str) -> Digraph:
    """A different digraph for each value of the column `by`, such as one causal network for each story.

    Parameters
    ----------
    digraphs
        For each value of the column, a digraph in any form that does not vary itself.
    by
        A column that has one value in each sequence.

    Returns
    -------
    Digraph
        For the `digraphs` of a `SequenceModel`.

    Examples
    --------
    >>> import misspec as ms
    >>> causal = ms.varying_digraph({"flood": [("a", "b")], "fire": [("a", "c")]}, by="story")
    >>> model = ms.SequenceModel("abc", {"causal": causal})
    """
    if not isinstance(digraphs, Mapping) or not digraphs:
        raise SpecificationError(f"varying_digraph takes a dict from the values of {by!r} to digraphs.")

    def build(states: Labels, owner: str) -> PerSequence[Adjacency]:
        _require_room(len(digraphs) * len(states) ** 2, owner)
        each = [_built(source, states, f"{owner} for {key!r}") for key, source in digraphs.items()]
        if any(isinstance(matrix, PerSequence) for matrix in each):
            raise SpecificationError(f"{owner} must choose among digraphs that do not vary themselves.")
        matrices, keys = np.stack([sparse.csr_array(matrix).toarray() for matrix in each]), Labels(digraphs)

        def join(sequences: Sequences, column: str) -> tuple[Adjacency, Array]:
            codes = keys.codes(values := sequences.constant(by, as_labels=True))
            if (codes < 0).any():
                raise DataError(
                    f"{owner} has no entry for {by} = {quoted(pd.unique(values[codes < 0]))}. Add one, which "
                    "may be an empty list of edges."
                )
            return Chosen(matrices, column), codes

        return PerSequence(join)

    return Digraph(build)


def item_digraph(edges: Any) -> Digraph:
    """A digraph between the items that were studied, such as a table of semantic similarities.

    Parameters
    ----------
    edges
        Edges, a labelled table or a networkx graph. Each list looks up its own items, so the data need
        study rows.

    Returns
    -------
    Digraph
        For the `digraphs` of a `SequenceModel`.

    Examples
    --------
    >>> import misspec as ms
    >>> similar = ms.item_digraph([("cat", "dog", 0.8), ("dog", "cat", 0.8)])
    >>> model = ms.SequenceModel(range(1, 25), {"similar": similar})
    """

    def build(states: Labels, owner: str) -> PerSequence[Adjacency]:
        found = read_edges(edges, owner)

        def join(sequences: Sequences, column: str) -> tuple[Adjacency, Array]:
            codes = found.nodes.codes(items := sequences.studied_items())
            if (codes < 0).any() if found.lists_all_nodes else (codes < 0).all():
                raise DataError(
                    f"{owner} lacks the studied items {quoted(pd.unique(items[codes < 0]))}. Add them, "
                    "spelled as in the data."
                )
            used = np.unique(codes[codes >= 0])
            _require_room(len(used) ** 2, owner)
            matrix = found.matrix.tocsr()[used][:, used].toarray()
            places = np.where(codes < 0, -1, np.searchsorted(used, codes))
            return BetweenItems(matrix, column), sequences.by_state(places, -1)

        return PerSequence(join)

    return Digraph(build)


def as_adjacency(source: Any, states: Labels, name: str) -> Adjacency | PerSequence[Adjacency]:
    built = _built(source, states, f"The digraph {name!r}")
    return built if isinstance(built, PerSequence) else Shared(built)


def as_feature(source: Any, states: Labels, name: str) -> Feature | PerSequence[Feature]:
    """Only differences between states matter, so the least value is moved to 0."""

    def of_study_rows(sequences: Sequences, column: str) -> tuple[Feature, Array]:
        values = sequences.studied(source, as_labels=False)
        if isinstance(values, pd.Categorical) or not np.isfinite(values).all():
            raise DataError(f"The feature {name!r} needs a number in {source!r} on every study row.")
        scaled, scale = _unit_range(values.astype(float))
        return Feature(column, scale), sequences.by_state(scaled, 0.0)

    def with_covariate(sequences: Sequences, column: str) -> tuple[Feature, Array]:
        by_step = sequences.by_step(source.columns)
        size = largest(by_step)
        return Feature(values, scale * size, column), by_step / size

    if isinstance(source, CovariateFeature):
        values, scale = _unit_range(state_values(source.states, states, f"The feature {name!r}"))
        return PerSequence(with_covariate)
    if isinstance(source, str) and source not in states:
        return PerSequence(of_study_rows)
    return Feature(*_unit_range(state_values(source, states, f"The feature {name!r}")))


def state_values(source: Any, states: Labels, owner: str) -> Array:
    """A number for each state, from a dict of numbers, or 1 for a state or each in a list. The rest are 0."""
    values = np.zeros(len(states))
    if isinstance(source, Mapping | pd.Series):
        pairs = dict(source.items())
        values[states.require(pairs, owner)] = finite_numbers(list(pairs.values()), owner)
        return values
    is_list = isinstance(source, Iterable) and not isinstance(source, str) and source not in states
    codes = states.codes(given := list(source) if is_list else [source])
    if len(given) == len(states) or len(set(codes[codes >= 0])) < np.count_nonzero(codes >= 0):
        raise SpecificationError(
            f"{owner} must list some of the states, each once. To give a number for each state, pass "
            "dict(zip(states, numbers))."
        )
    values[states.require(given, owner)] = 1.0
    return values


def _built(source: Any, states: Labels, owner: str) -> Any:
    if isinstance(source, Digraph):
        return source.build(states, owner)
    return read_edges(source, owner).among(states, owner)


def _unit_range(values: Array) -> tuple[Array, float]:
    scale = float(np.ptp(values)) or 1.0
    return (values - values.min()) / scale, scale


def _require_room(cells: int, owner: str) -> None:
    if cells > MOST_DIGRAPH_WEIGHTS:
        raise LimitError(f"{owner} would hold {cells:,} weights, and the limit is {MOST_DIGRAPH_WEIGHTS:,}.")
