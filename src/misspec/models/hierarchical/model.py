"""A regression with random effects behind the model interface."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Coefficient, LinearForm, Reduced
from misspec.core.matrices import is_invertible, scaled_inverse
from misspec.core.model import SolverHints
from misspec.core.products import Stored
from misspec.core.sample import PROBE_ROWS, Sample
from misspec.core.stream import Stream
from misspec.models.call import Call, Change
from misspec.models.hierarchical.changes import slope_changes
from misspec.models.hierarchical.cross_products import PRODUCTS, CrossProducts, with_products
from misspec.models.hierarchical.groups import LEVELS, SIZE, Packing, cut
from misspec.models.hierarchical.integrated import MOST_KNOWN_CELLS, Integrated, starting_sds
from misspec.models.hierarchical.normal import ClosedForm
from misspec.models.hierarchical.quadrature import Quadrature
from misspec.models.regression.model import START_ROWS, Regression

ROWS_PER_BLOCK = 2**14
"""Rows times data sets. A closed form takes more, as its work is by the group."""
HESSIAN_CELLS_PER_BLOCK = 2**20
"""Entries in the groups' Hessians."""
PILOT_ROWS = 4000
"""A large sample takes its early steps, and chooses its nodes, on about this many rows."""
WIDE_EFFECTS = 30.0
"""Effects so many times as large as the start's leave the coefficients to the contrasts within groups."""
RIVAL_DISTANCE = 0.5
"""In one group's variances. Coefficients nearer than this to a maximum lie on its own hill."""
SHIFT = "(random effects)"
"""The column that holds what they add to each row's first predictor."""


@dataclass(frozen=True, eq=False, repr=False)
class Conditional(Regression):
    """The regression of the rows, given their groups' effects."""

    @classmethod
    def of(cls, regression: Regression) -> Conditional:
        return cls(*(getattr(regression, each.name) for each in fields(Regression)))

    def _predictors(self, theta: Array, block: Block, designs: Sequence[Stored]) -> list[Array]:
        first, *others = super()._predictors(theta, block, designs)
        return [first + block.column(SHIFT), *others]


@dataclass(frozen=True, eq=False, repr=False)
class Hierarchical(Integrated):
    """theta is the regression's own, and then the parameters of the `structure`."""

    regression: Regression
    packing: Packing
    ids: tuple[str, ...]
    """The columns that tell the innermost groups apart."""
    mean_size: float
    """Rows in an outermost group."""

    @property
    def given(self) -> Regression:
        return self.regression

    @property
    def has_closed_form(self) -> bool:
        return self.regression.family.traits.least_squares

    @functools.cached_property
    def hints(self) -> SolverHints:
        own, endless = self.regression.hints, np.full(len(self.structure.names), np.inf)
        return SolverHints(
            rows_for=self._rows_for,
            batch_size=self._batch_size,
            step_limits=None if own.step_limits is None else np.append(own.step_limits, endless),
            has_exact_start=not self.structure.is_linear,
            pilot_rows=max(int(PILOT_ROWS / self.mean_size), 30 * len(self.names)),
            loglik_units=_unit_of_a_density,
            advice=own.advice,
        )

    def _rows_for(self, batch: int) -> int:
        n_rows = ROWS_PER_BLOCK * (4 if self.has_closed_form else 1)
        most = min(n_rows / self.mean_size, HESSIAN_CELLS_PER_BLOCK / len(self.names) ** 2)
        return max(int(most / batch), 4)

    def _batch_size(self, n_groups: int) -> int:
        return int(np.clip(2**17 / (n_groups * self.mean_size), 1, 50))

    def rows(self, block: Block) -> Block:
        """The rows of a block's groups, as the regression reads them."""
        return self.packing.rows(block)

    def groups(self, rows: Block, units: str = "cluster") -> Block:
        """The reverse. `units` is what an error calls the cluster codes."""
        return self.packing.groups(rows, str(self.labels[0].name), units)

    def ungrouped(self, sample: Sample) -> Sample:
        """The sample of those rows."""
        return Sample(sample.stream.map(self.rows), index=sample.index, workers=sample.workers)

    def sum_by_group(self, values: Array, block: Block) -> Array:
        sizes = block.columns[SIZE]
        return np.add.reduceat(values, np.cumsum(sizes) - sizes)

    def z(self, rows: Block) -> Array:
        """The design of the random effects, shape (n, q)."""
        encoder = self.regression.encoder
        designs = [np.asarray(encoder.stored(rows.columns, term.part)) for term in self.structure.terms]
        return np.vstack([np.empty((0, len(rows))), *designs]).T

    def integral(self, theta: Array, block: Block) -> ClosedForm | Quadrature:
        own, factor = theta[:, : self.n_fixed], self.structure.factor(theta[:, self.n_fixed :])
        sizes = block.columns[SIZE]
        if self.has_closed_form:
            return ClosedForm(self._products(own, block), sizes, own, factor, self.structure.levels)
        rows = self.rows(block)
        return Quadrature(self.regression, rows, sizes, self.z(rows), own, factor, self.n_nodes)

    def _products(self, theta: Array, block: Block) -> CrossProducts:
        if PRODUCTS in block.columns and not block.draws:
            return CrossProducts.recalled(block, theta[:, :-1])
        rows = self.rows(block)
        return CrossProducts.of_rows(self.regression, rows, block.columns[SIZE], self.z(rows), theta)

    def summarised(self, sample: Sample) -> Sample:
        """Where its cross-products say all about a group, they are kept, and no pass reads its rows."""
        if sample.is_streamed or not self.has_closed_form or len(self.labels) > 1:
            return sample
        if sample.n_rows * (self.n_fixed + len(self.structure.levels)) ** 2 > MOST_KNOWN_CELLS:
            return sample
        rows = self.rows(sample.thinned(PROBE_ROWS).table)
        theta = np.zeros((1, self.n_fixed))
        residuals = rows.columns["y"] - self.regression.predictors(theta, rows)[0][0]
        theta[0, :-1] = np.linalg.lstsq(self.regression.designs(rows)[0].T, residuals)[0]
        pieces = sample.total(lambda block: [self._products(theta, block).value], self.hints.block_rows)
        return sample.map(functools.partial(with_products, np.concatenate(pieces, axis=-1), theta[0, :-1]))

    # Simulation

    simulates_rows_alone = False

    @property
    def cannot_simulate(self) -> str | None:
        return self.regression.cannot_simulate

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        """New effects for every group, and then new responses."""
        rows, sizes = self.rows(block), block.columns[SIZE]
        factors = self.structure.factors(theta[None, self.n_fixed :])
        shift, outermost = np.zeros((size, len(rows))), np.repeat(np.arange(len(block)), sizes)
        for term, factor in zip(self.structure.terms, factors, strict=True):
            loadings = factor.value[0].T @ self.regression.encoder.stored(rows.columns, term.part)
            codes = np.unique(
                rows.columns[LEVELS][:, term.level] * len(block) + outermost, return_inverse=True
            )[1]
            for loading in loadings:
                shift += loading * rng.standard_normal((size, codes.max() + 1))[:, codes]
        given = replace(rows, draws={SHIFT: shift})
        drawn = Conditional.of(self.regression).simulate(theta[: self.n_fixed], given, rng, size)
        return {name: np.stack([cut(each, sizes) for each in values]) for name, values in drawn.items()}

    def probe_functions(self, theta: Array, sample: Sample) -> None:
        if self.regression.family.traits.uses_jax:
            self.regression.probe_functions(theta[: self.n_fixed], self.ungrouped(sample.thinned(PROBE_ROWS)))

    # The search

    def start(self, sample: Sample) -> Array:
        """The regression's own, and for each effect the excess variance of its groups' scores."""
        groups = sample.thinned(max(int(START_ROWS / self.mean_size), 30 * len(self.names))).table
        rows = replace(self.rows(groups), clusters=None)
        own = self.regression.start(self._with_every_level(rows, sample))
        terms, values = self.regression.evaluate(own[None], rows), []
        slope, curvature = terms.derivative(1)[0,][0], np.abs(terms.derivative(2)[0, 0][0])
        for term in self.structure.terms:
            z = np.asarray(self.regression.encoder.stored(rows.columns, term.part))
            codes = rows.columns[LEVELS][:, term.level]
            scores, information = (
                np.stack([np.bincount(codes, x) for x in each]) for each in (slope * z, curvature * z**2)
            )
            values.append(self.start_of(term, starting_sds(scores, information)))
        return np.concatenate([own, *values])

    def second_start(
        self, first: Array, theta: Array, hessian: Array, sample: Sample
    ) -> tuple[Array, Array] | None:
        """Where slopes differ within and between groups, each can have a maximum (Maddala 1971).

        The first start is near the pooled slopes. If each bracket's first effect, as a rule its intercept, is
        made very wide, a Newton step finds those within.
        """
        if not self.structure.terms:
            return None
        k, main = self.n_fixed, self.regression.slices[0]
        widening = [WIDE_EFFECTS if a == 0 else 1.0 for term in self.structure.terms for a, _ in term.entries]
        point = np.append(theta[:k], widening * first[k:])
        terms = self.evaluate(point[None], sample.table)
        weights = sample.table.multiplier
        gradient, curvature = terms.gradient(weights)[0, main], terms.hessian(weights)[0, main, main]
        if not is_invertible(curvature):
            return None
        step = scaled_inverse(curvature) @ gradient
        point[main] += step
        is_far = step @ hessian[main, main] @ step > RIVAL_DISTANCE
        return (point, np.eye(len(point), k)) if is_far else None

    def _with_every_level(self, rows: Block, sample: Sample) -> Sample:
        """A regression's start refuses rows that lack a level of the response."""
        if len(np.unique(rows.columns["y"])) < len(self.regression.family.levels):
            return self.ungrouped(sample).map(lambda block: replace(block, clusters=None))
        return Sample(Stream.of(rows))

    def reduced(self, theta: Array, moving: Mapping[str, float]) -> Reduced | None:
        """At a limit of the family. Those of the random effects are found by `settled`."""
        if (limit := self.regression.reduced(theta[: self.n_fixed], moving)) is None:
            return None
        assert isinstance(limit.model, Regression)
        return replace(
            limit,
            model=replace(self, regression=limit.model),
            is_reached=lambda sample: limit.is_reached(self.ungrouped(sample)),
        )

    def empty_cells(self, flat: Array) -> list[str]:
        return self.regression.empty_cells(flat[: self.n_fixed])

    screened = None

    def changes(self, call: Call, rows: Block) -> Iterator[Change]:
        return slope_changes(self.regression, self.structure, call, self.rows(rows))

    # What shows which models lie inside this one

    @property
    def dispersions(self) -> tuple[str, ...]:
        return (*self.regression.dispersions, *self.structure.names)

    @property
    def coefficients(self) -> Mapping[str, Coefficient]:
        return self.regression.coefficients

    def is_effect(self, name: str) -> bool:
        return name in self.regression.names and self.regression.is_effect(name)

    def linear_form(self, block: Block) -> LinearForm:
        form = self.regression.linear_form(self.rows(block))
        return replace(form, random=frozenset(self.structure.names))


def _unit_of_a_density(block: Block) -> float:
    return 1.0
