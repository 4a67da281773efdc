"""Edge lists, labelled tables and networkx graphs, as one matrix with the source on its rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from misspec.core.arrays import Array
from misspec.errors import SpecificationError
from misspec.models.sequence.states import Labels, distinct_values, quoted, typed

FORMS = "Give (from, to) or (from, to, weight) edges, a labelled table, a networkx graph or a matrix_digraph."
"""The remedy for a digraph that cannot be read."""
ROLES = {"source": "from", "target": "to"} | {role: role for role in ("from", "to", "weight", "digraph")}
"""What each name of a column means in a list of edges."""


@dataclass(frozen=True, eq=False)
class Edges:
    nodes: Labels
    matrix: Any
    """A sparse array of the weights, indexed [from, to]."""
    lists_all_nodes: bool
    """Whether a node with no edge would be here too, as it would not in a list of edges."""

    def among(self, states: Labels, owner: str) -> Any:
        """The same weights, indexed by the states."""
        codes, entries = states.require(self.nodes.labels, owner), self.matrix.tocoo()
        return sparse.csr_array((entries.data, (codes[entries.row], codes[entries.col])), (len(states),) * 2)


def read_edges(source: Any, owner: str) -> Edges:
    if hasattr(source, "to_pandas"):
        source = source.to_pandas()
    if isinstance(source, pd.DataFrame):
        return _from_table(source, owner)
    if hasattr(source, "is_directed"):
        return _from_graph(source, owner)
    if sparse.issparse(source) or _is_matrix(source):
        raise SpecificationError(
            f"{owner} is a matrix without labels, which could be read either way round. Pass "
            'ms.matrix_digraph(W, rows="from") if W[i, j] is the edge from i to j, or rows="to" if it is the '
            "edge from j to i, as in Golden's paper. If these are edges, write each as a tuple."
        )
    if isinstance(source, Mapping) and all(isinstance(pair, tuple) for pair in source):
        source = [(*pair, weight) for pair, weight in source.items()]
    if isinstance(source, str | Mapping) or not isinstance(source, Iterable):
        raise SpecificationError(f"{owner} is a {type(source).__name__}. {FORMS}")
    edges = list(source)
    for edge in edges:
        if not isinstance(edge, tuple | list | np.ndarray) or len(edge) not in (2, 3):
            raise SpecificationError(f"{owner} holds {edge!r}, which is not an edge. {FORMS}")
    weights = [edge[2] if len(edge) == 3 else 1.0 for edge in edges]
    return _edges([edge[0] for edge in edges], [edge[1] for edge in edges], weights, owner)


def edge_columns(names: Iterable[Any]) -> dict[Any, str]:
    """The role of each column that has one in a list of edges, or nothing if this is no such list."""
    roles = {name: ROLES[word] for name in names if (word := str(name).lower()) in ROLES}
    return roles if {"from", "to"} <= set(roles.values()) and len(set(roles.values())) == len(roles) else {}


def finite_numbers(values: Any, owner: str) -> Array:
    try:
        numbers = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise SpecificationError(f"{owner} must have numbers as its weights: {error}.") from error
    if not np.isfinite(numbers).all():
        raise SpecificationError(f"{owner} has a missing or infinite weight. Write 0 where there is none.")
    return numbers


def _is_matrix(source: Any) -> bool:
    """Three weighted edges between numbered states look like a matrix too, unless they are tuples."""
    if isinstance(source, np.ndarray):
        return source.dtype.kind in "biuf" and source.ndim > 1 and source.shape[-1] == source.shape[-2]
    return (
        isinstance(source, list | tuple)
        and len(source) > 1
        and all(isinstance(row, list | np.ndarray) and len(row) == len(source) for row in source)
        and all(isinstance(value, Real) for value in source[0])
    )


def _from_table(table: pd.DataFrame, owner: str) -> Edges:
    if roles := edge_columns(table.columns):
        table = table.rename(columns=roles)
        if "digraph" in table and table["digraph"].nunique() > 1:
            raise SpecificationError(
                f"{owner} lists the edges of several digraphs. Pass dict(list(table.groupby('digraph')))."
            )
        extra = [name for name in table.select_dtypes("number") if name not in ROLES]
        if extra and "weight" not in table:
            raise SpecificationError(
                f"{owner} has the numeric column {quoted(extra)}. Rename it 'weight', or drop it."
            )
        return _edges(table["from"], table["to"], table.get("weight", np.ones(len(table))), owner)
    if isinstance(table.index, pd.RangeIndex) and table.index.start == 0 and table.index.name is None:
        raise SpecificationError(
            f"{owner} is a table whose rows have no labels. Name its columns 'from', 'to' and 'weight' if "
            "it lists edges. If it is a matrix, label its rows with the states or use ms.matrix_digraph."
        )
    if table.index.name == "to" or table.columns.name == "from":
        table = table.T
    weights = finite_numbers(table, owner)
    source, target = np.nonzero(weights)
    nodes = [*table.index, *table.columns]
    return _edges(table.index[source], table.columns[target], weights[source, target], owner, nodes)


def _from_graph(graph: Any, owner: str) -> Edges:
    edges = list(graph.to_directed(as_view=True).edges(data="weight", default=1.0))
    source, target, weights = ([edge[j] for edge in edges] for j in range(3))
    return _edges(source, target, weights, owner, list(graph.nodes))


def _edges(source: Any, target: Any, weights: Any, owner: str, nodes: list[Any] | None = None) -> Edges:
    named = [*distinct_values(source)[1], *distinct_values(target)[1]] if nodes is None else nodes
    labels = Labels({typed(node): node for node in named}.values())
    size, weights = len(labels), finite_numbers(weights, owner)
    rows, columns = labels.codes(source), labels.codes(target)
    if (rows < 0).any() or (columns < 0).any():
        raise SpecificationError(f"{owner} has an edge with a missing end. Complete it or remove it.")
    _, first, copy_of = np.unique(rows * size + columns, return_index=True, return_inverse=True)
    if len(clashes := np.flatnonzero(weights != weights[first][copy_of])):
        ends = labels.labels[rows[clashes[0]]], labels.labels[columns[clashes[0]]]
        raise SpecificationError(f"{owner} gives the edge {ends!r} two different weights. Keep one.")
    matrix = sparse.coo_array((weights[first], (rows[first], columns[first])), (size, size))
    return Edges(labels, matrix, nodes is not None)
