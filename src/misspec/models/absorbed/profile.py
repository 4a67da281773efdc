"""The rows of a panel, a block at a time. What is held between passes belongs to levels, and not to rows.

As theta moves, the effects follow it. So the linear predictor moves along the design's residuals from the
dummies, and the scores and Hessian are those of an ordinary regression on those residuals.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.stream import Stream
from misspec.core.threads import in_parallel
from misspec.models.absorbed.equations import Equations, inverse_root
from misspec.models.absorbed.groupings import Grouping, Products, Sums, own_products, products, sums
from misspec.models.absorbed.projection import Projection
from misspec.models.absorbed.tallies import Lines
from misspec.models.families.family import Family
from misspec.models.index_terms import IndexTerms, Partials

BLOCK_ROWS = 2**16
"""Few enough that a line of values stays in the cache."""

type NewColumns = Callable[[Panel], Mapping[str, Array]]
"""Each has the rows on its last axis."""


@dataclass(frozen=True, eq=False)
class Point:
    """Values of theta and of the effects, with how the linear predictor moves when the effects follow."""

    theta: Array
    predictor: Array
    within: Array
    """Its derivative in the slopes: the design's residuals, shape (k, n)."""
    drift: Array | None = None
    """Its derivative in each auxiliary parameter, unless that is zero."""

    @classmethod
    def of(cls, theta: Array, block: Block) -> Point:
        drift = block.columns["drift"].T if "drift" in block.columns else None
        return cls(theta, block.columns["predictor"], block.columns["within"].T, drift)

    @property
    def auxiliary(self) -> Array:
        return self.theta[len(self.within) :]

    def change(self, move: Array) -> Array:
        """That of the linear predictor, for a move in theta."""
        change = move[: len(self.within)] @ self.within
        return change if self.drift is None else change + move[len(self.within) :] @ self.drift

    def at(self, theta: Array) -> Point:
        """The effects follow to first order."""
        return replace(self, theta=theta, predictor=self.predictor + self.change(theta - self.theta))

    def density(self, family: Family, block: Block, order: int) -> IndexTerms:
        """The family's own derivatives, with the effects held still."""
        extras = {name: block.column(name) for name in family.columns}
        predictors = [self.predictor[None], *self.auxiliary[:, None, None]]
        designs = [self.within, *[np.ones((1, len(block)))] * len(family.auxiliary)]
        return family.terms(designs, block.column("y"), predictors, extras, order)

    def following(self, density: IndexTerms) -> IndexTerms:
        """The same with the effects following theta."""
        designs = [self.within, *density.stored[1:]]
        return IndexTerms(designs, lambda: density.loglik, _along_drift(density, self.drift))


@dataclass(frozen=True, eq=False)
class Panel:
    """A block, with its rows' levels."""

    family: Family
    block: Block
    groupings: Sequence[Grouping]

    @functools.cached_property
    def weights(self) -> Array:
        return self.block.row_weights.reshape(-1)

    @property
    def extras(self) -> dict[str, Array]:
        return {name: self.block.columns[name] for name in self.family.columns}

    def weighted(self, values: Array) -> Array:
        """From a derivative of shape (1, n) or (1, 1) to one of shape (n,)."""
        if self.block.multiplier is None:
            return np.broadcast_to(values[0], len(self.block))
        return values[0] * self.weights

    def per_repeat(self, values: Array) -> Array:
        return values if self.block.counts is None else values / self.block.counts

    def density(self, theta: Array, order: int = 2) -> IndexTerms:
        """At the linear predictor that the block holds."""
        return Point.of(theta, self.block).density(self.family, self.block, order)

    def curvature(self, density: IndexTerms) -> Array:
        return -self.weighted(density.derivative(2)[0, 0])

    def projection(self, density: IndexTerms) -> Projection:
        """The block must hold all the rows."""
        return Projection(self.groupings, self.curvature(density))


@dataclass(frozen=True, eq=False)
class Layout:
    """It finds some factors in a block, with the keys and the slopes' basis that suit the arithmetic."""

    family: Family
    factors: tuple[tuple[int, int, int], ...]
    """Each one's number in the model, and how many levels and slopes it has."""

    @property
    def has_slopes(self) -> bool:
        return any(n_slopes for _, _, n_slopes in self.factors)

    def __call__(self, block: Block) -> Panel:
        columns = block.columns
        groupings = [
            Grouping(
                columns[f"levels{j} keys"],
                n_levels,
                [columns[f"levels{j} basis{m}"] for m in range(n_slopes)],
            )
            for j, n_levels, n_slopes in self.factors
        ]
        return Panel(self.family, block, groupings)


@dataclass(frozen=True, eq=False)
class Panels:
    """All the rows. A stream keeps the functions that change it, so they should hold nothing large."""

    sample: Sample
    panel_of: Layout

    @classmethod
    def of(cls, panel: Panel, point: Point) -> Panels:
        """One block that has all the rows, at any point."""
        columns = {**panel.block.columns, "predictor": point.predictor, "within": point.within.T}
        if point.drift is not None:
            columns["drift"] = point.drift.T
        for j, grouping in enumerate(panel.groupings):
            columns[f"levels{j} keys"] = grouping.codes
            columns |= {f"levels{j} basis{m}": values for m, values in enumerate(grouping.slopes)}
        factors = tuple((j, each.n_levels, len(each.slopes)) for j, each in enumerate(panel.groupings))
        return cls(Sample(Stream.of(replace(panel.block, columns=columns))), Layout(panel.family, factors))

    def total[Sum](self, function: Callable[[Panel], Sum]) -> Sum:
        panel_of = self.panel_of
        return self.sample.total(lambda block: function(panel_of(block)), BLOCK_ROWS)

    def with_columns(self, function: NewColumns) -> Panels:
        return replace(
            self, sample=self.sample.map(functools.partial(_with_columns, self.panel_of, function))
        )

    def without_columns(self, *names: str) -> Panels:
        def lightened(block: Block) -> Block:
            return replace(
                block, columns={key: own for key, own in block.columns.items() if key not in names}
            )

        return replace(self, sample=self.sample.map(lightened))

    def without(self, is_dropped: Callable[[Panel], Array]) -> Panels:
        panel_of = self.panel_of
        kept = self.sample.map(lambda block: block.take(np.flatnonzero(~is_dropped(panel_of(block)))))
        return replace(self, sample=kept)

    def regression(self, weights_and_pulls: Callable[[Panel], tuple[Array, Lines]]) -> tuple[Equations, Sums]:
        """On the dummies. A pull is a response times the weights."""

        def measure(panel: Panel) -> tuple[Products, Sums]:
            weights, pulls = weights_and_pulls(panel)
            return products(panel.groupings, weights), sums(panel.groupings, pulls)

        of_dummies, of_pulls = self.total(measure)
        return Equations(Products(*of_dummies)), Sums(*of_pulls)

    def roots(self, weights: Callable[[Panel], Array]) -> list[Array]:
        """What makes each factor's own columns orthonormal under these weights."""
        return list(
            map(inverse_root, self.total(lambda panel: own_products(panel.groupings, weights(panel))))
        )


def _with_columns(panel_of: Layout, function: NewColumns, block: Block) -> Block:
    first, *rest = pieces = block.split(BLOCK_ROWS)
    made = added = function(panel_of(first))
    if rest:
        added = {name: np.empty((*values.shape[:-1], len(block))) for name, values in made.items()}

        def fill(j: int) -> None:
            with np.errstate(all="ignore"):
                for name, values in (function(panel_of(pieces[j])) if j else made).items():
                    added[name][..., j * len(first) : (j + 1) * len(first)] = values

        list(in_parallel(fill, range(len(pieces))))
    return replace(block, columns={**block.columns, **{name: values.T for name, values in added.items()}})


def _along_drift(density: IndexTerms, drift: Array | None) -> Iterator[Partials]:
    """The chain rule, order by order: each auxiliary parameter acts directly, or through the predictor."""
    for order in (1, 2, 3):
        partials = density.derivative(order)
        keys = itertools.combinations_with_replacement(range(len(density.stored)), order)
        yield partials if drift is None else {key: _chained(partials, key, drift) for key in keys}


def _chained(partials: Partials, key: tuple[int, ...], drift: Array) -> Array:
    total = np.zeros((1, drift.shape[1]))
    for route in itertools.product(*((j, 0) if j else (0,) for j in key)):
        term = partials.get(tuple(sorted(route)), np.zeros((1, 1)))
        for j, taken in zip(key, route, strict=True):
            term = term if j == taken else term * drift[j - 1]
        total += term
    return total
