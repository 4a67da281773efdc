"""A regression with random effects behind the model interface."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Coefficient, LinearForm, Reduced
from misspec.core.differences import central_difference
from misspec.core.matrices import is_invertible, scaled_inverse, unit_scale
from misspec.core.model import Model, SolverHints
from misspec.core.products import Stored
from misspec.core.sample import Sample
from misspec.core.stream import Stream
from misspec.core.terms import DenseTerms
from misspec.core.tolerances import (
    DIFFERENCE_STEP,
    NEGLIGIBLE_VARIANCE_GAIN,
    QUADRATURE_ERROR,
    QUADRATURE_ERROR_PER_GROUP,
    REFIT_ZERO,
    WORST_QUADRATURE_ERROR,
)
from misspec.errors import ConvergenceError, listing
from misspec.models.call import Call, Change
from misspec.models.hierarchical.changes import slope_changes
from misspec.models.hierarchical.groups import LEVELS, SIZE, Packing, cut
from misspec.models.hierarchical.normal import ClosedForm
from misspec.models.hierarchical.quadrature import Quadrature
from misspec.models.hierarchical.structure import Structure
from misspec.models.regression.model import START_ROWS, Regression

NODES = (5, 7, 9, 11, 14, 18, 23, 29, 37, 47, 59, 74, 93, 117, 147, 184, 230)
"""The numbers of nodes for each effect that are tried in turn. Each is checked against the next."""
MOST_NODES = 40_000
"""The limit on their product."""
ROWS_PER_BLOCK = 2**14
"""Rows times data sets."""
HESSIAN_CELLS_PER_BLOCK = 2**20
"""Entries in the groups' Hessians."""
PILOT_ROWS = 4000
"""A large sample takes its early steps, and chooses its nodes, on about this many rows."""
WIDE_EFFECTS = 30.0
"""Effects so many times as large as the start's leave the coefficients to the contrasts within groups."""
RIVAL_DISTANCE = 0.5
"""In one group's variances. Coefficients nearer than this to a maximum lie on its own hill."""
KNOWN, KNOWN_AT = ("(loglik)", "(score)", "(hessian)"), "(theta)"
"""The columns that hold each group's terms at the estimate, and that estimate."""
MOST_KNOWN_CELLS = 2**25
"""Larger Hessians are computed again whenever they are wanted."""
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
class Hierarchical(Model):
    """theta is the regression's own, and then the parameters of the `structure`."""

    regression: Regression
    structure: Structure
    packing: Packing
    labels: Sequence[pd.Index]
    """For each level from the outermost, what the groups' codes stand for."""
    ids: tuple[str, ...]
    """The columns that tell the innermost groups apart."""
    mean_size: float
    """Rows in an outermost group."""
    n_nodes: int = NODES[0]

    @property
    def observations(self) -> str:  # type: ignore[override]
        return f"groups of {self.labels[0].name}"

    @property
    def description(self) -> str:
        return self.regression.description

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return (*self.regression.names, *self.structure.names)

    @property
    def n_fixed(self) -> int:
        return len(self.regression.names)

    @functools.cached_property
    def basis(self) -> Array:
        return block_diag(self.regression.basis, np.eye(len(self.structure.names)))

    @functools.cached_property
    def bounds(self) -> tuple[Array, Array] | None:
        if self.structure.is_linear:
            return None
        endless, is_sd = np.full(self.n_fixed, np.inf), self.structure.is_sd
        return np.append(-endless, np.where(is_sd, 0, -1)), np.append(endless, np.where(is_sd, np.inf, 1))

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
        most = min(ROWS_PER_BLOCK / self.mean_size, HESSIAN_CELLS_PER_BLOCK / len(self.names) ** 2)
        return max(int(most / batch), 4)

    def _batch_size(self, n_groups: int) -> int:
        return int(np.clip(2**17 / (n_groups * self.mean_size), 1, 50))

    def rows(self, block: Block) -> Block:
        """The rows of a block's groups, as the regression reads them."""
        return self.packing.rows(block)

    def groups(self, rows: Block) -> Block:
        """The reverse."""
        return self.packing.groups(rows, str(self.labels[0].name))

    def sum_by_group(self, values: Array, block: Block) -> Array:
        sizes = block.columns[SIZE]
        return np.add.reduceat(values, np.cumsum(sizes) - sizes)

    def z(self, rows: Block) -> Array:
        """The design of the random effects, shape (n, q)."""
        encoder = self.regression.encoder
        designs = [np.asarray(encoder.stored(rows.columns, term.part)) for term in self.structure.terms]
        return np.vstack([np.empty((0, len(rows))), *designs]).T

    def integral(self, theta: Array, block: Block) -> ClosedForm | Quadrature:
        rows, own = self.rows(block), theta[:, : self.n_fixed]
        factor = self.structure.factor(theta[:, self.n_fixed :])
        given = self.regression, rows, block.columns[SIZE], self.z(rows), own, factor
        return (
            ClosedForm(*given, self.structure.levels)
            if self.has_closed_form
            else Quadrature(*given, self.n_nodes)
        )

    @np.errstate(all="ignore")
    def evaluate(self, theta: Array, block: Block, order: int = 2) -> DenseTerms:
        known = block.columns.get(KNOWN_AT)
        if (
            known is not None
            and not (block.draws or self.structure.is_linear)
            and np.array_equal(known[:1], theta)
        ):
            derivatives = tuple(np.moveaxis(block.columns[name], 0, -1)[None].copy() for name in KNOWN)
        else:
            derivatives = self.integral(theta, block).derivatives(min(order, 2))
        return DenseTerms(derivatives, functools.partial(self._third, theta, block, derivatives))

    def remembered(self, theta: Array, sample: Sample) -> Sample:
        if sample.n_rows * len(theta) ** 2 > MOST_KNOWN_CELLS:
            return sample

        def of_block(block: Block) -> tuple[list[Array], ...]:
            return tuple(
                [np.moveaxis(each[0], -1, 0)] for each in self.integral(theta[None], block).derivatives(2)
            )

        with np.errstate(all="ignore"):
            known = dict(
                zip(KNOWN, map(np.concatenate, sample.total(of_block, self.hints.block_rows)), strict=True)
            )
        known[KNOWN_AT] = np.tile(theta, (sample.n_rows, 1))
        return sample.map(lambda block: replace(block, columns={**block.columns, **known}))

    def _third(self, theta: Array, block: Block, known: Sequence[Array], weights: Array | None) -> Array:
        """By differences, in steps that one group would hardly notice and that stay within the bounds."""
        scores, hessians = known[1:]
        sizes = np.abs(hessians.diagonal(axis1=1, axis2=2)).mean(axis=1) + np.mean(scores**2, axis=2)
        lower, upper = self.bounds or (-np.inf, np.inf)
        below, above = theta - lower, upper - theta
        room: Array = np.minimum(below, above)
        errors: Array = np.where(sizes > 0, sizes, 1.0) ** -0.5
        reach = np.minimum(errors, room)

        def along(j: int) -> Array:
            move = DIFFERENCE_STEP * reach * (np.arange(theta.shape[1]) == j)
            return central_difference(
                lambda n: self.evaluate(theta + n * move, block).hessian(weights), move[:, j, None, None], 2
            )

        return np.stack([along(j) for j in range(theta.shape[1])], axis=-1)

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
        rows = self.rows(sample.thinned(self._rows_for(1)).table)
        self.regression.probe_functions(theta[: self.n_fixed], Sample(Stream.of(rows)))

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
            noise = information.sum(axis=1)
            excess = np.maximum(np.vecdot(scores, scores) - noise, 0.3 * noise)
            sds = np.nan_to_num(np.sqrt(excess / np.vecdot(information, information)), nan=1.0, posinf=1.0)
            found = term.coordinates(np.diag(sds))
            if not self.structure.is_linear:
                described = term.described(np.diag(sds))[1]
                found = np.array([described[term.name(*entry)] for entry in term.free])
            values.append(found)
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
            rows = replace(self.rows(sample.table), clusters=None)
        return Sample(Stream.of(rows))

    @property
    def search_form(self) -> Hierarchical:
        return replace(self, structure=self.structure.linear)

    def to_search(self, theta: Array) -> Array:
        factors = self.structure.factors(theta[None, self.n_fixed :])
        pairs = zip(self.structure.terms, factors, strict=True)
        return np.concatenate([theta[: self.n_fixed], *(term.coordinates(f.value[0]) for term, f in pairs)])

    def from_search(self, points: Array, hessian: Array) -> tuple[Array, Array]:
        k, identity = self.n_fixed, np.eye(points.shape[1])
        is_zero = np.abs(points) < REFIT_ZERO * unit_scale(hessian)
        factors = self.structure.linear.factors(np.where(is_zero, 0.0, points)[:, k:])
        values, jacobians, end = [points[:, :k]], [np.tile(identity[:k], (len(points), 1, 1))], k
        for term, factor in zip(self.structure.terms, factors, strict=True):
            start, end = end, end + len(term.entries)
            for value, gradient in term.reported(factor):
                values.append(value[:, None])
                jacobians.append(gradient[:, None] @ identity[start:end])
        return np.hstack(values), np.hstack(jacobians)

    @property
    def _is_approximate(self) -> bool:
        return not self.has_closed_form and len(self.structure.levels) > 0

    def _logliks(self, theta: Array, sample: Sample, n_nodes: int) -> Array:
        model = replace(self, n_nodes=n_nodes)
        pieces = sample.total(lambda b: [model.evaluate(theta[None], b, 0).loglik[0]], self.hints.block_rows)
        return np.concatenate(pieces)

    def is_exact(self, theta: Array, sample: Sample, loglik: float) -> bool:
        if not self._is_approximate:
            return True
        finer = self._logliks(theta, sample, _finer(self.n_nodes)) @ sample.table.row_weights
        return bool(abs(finer - loglik) <= _allowed_error(sample.n_rows))

    def refined(self, theta: Array, sample: Sample, n_groups: int) -> Hierarchical:
        """The model with enough nodes for `n_groups` like the sample's. It is this one if that has enough."""
        if not self._is_approximate:
            return self
        n_effects, allowed = len(self.structure.levels), _allowed_error(n_groups)
        ladder = [n for n in NODES[:-1] if n >= self.n_nodes and n**n_effects <= MOST_NODES]
        logliks = functools.cache(functools.partial(self._logliks, theta, sample))
        for n_nodes in ladder:
            error = np.abs(logliks(n_nodes) - logliks(_finer(n_nodes))).mean() * n_groups
            if not error > allowed:
                break
        if error > max(WORST_QUADRATURE_ERROR, allowed) and self.n_nodes == n_nodes:
            raise ConvergenceError(
                f"The likelihood cannot be integrated over the effects of {self.labels[0].name}: with "
                f"{n_nodes} nodes each it is still uncertain by {error:.2g}. They are enormous, as when the "
                "response hardly varies within groups. Use fewer random effects, or cluster in their place."
            )
        return self if n_nodes == self.n_nodes else replace(self, n_nodes=n_nodes)

    def settled(self, theta: Array, hessian: Array) -> tuple[Hierarchical, Reduced | None, Array]:
        """From the search's maximum: the model to report, what remains at any bound, and theta there."""
        gains = (theta / unit_scale(hessian)) ** 2
        values = np.where(gains < NEGLIGIBLE_VARIANCE_GAIN, 0.0, theta)[None, self.n_fixed :]
        terms, found = [], dict[str, float]()
        for term, factor in zip(self.structure.terms, self.structure.factors(values), strict=True):
            ranked, own = term.described(factor.value[0])
            terms.append(ranked)
            found |= own
        whole, rest = (
            replace(self, structure=Structure(tuple(each))) for each in (self.structure.terms, terms)
        )
        theta = np.append(theta[: self.n_fixed], [found[name] for name in rest.structure.names])
        held = {
            name: value for name, value in found.items() if name not in rest.names and not np.isnan(value)
        }
        if not held:
            return whole, None, theta
        note = (
            "The covariance of the random effects is on its boundary, at "
            f"{listing(f'{name} = {value:.4g}' for name, value in held.items())}. There is no standard error "
            f"for {listing(held)}, and the other errors take the boundary as given."
        )
        return whole, Reduced(rest, held, note), theta

    def reduced(self, theta: Array, moving: Mapping[str, float]) -> Reduced | None:
        """At a limit of the family. Those of the random effects are found by `settled`."""
        if (limit := self.regression.reduced(theta[: self.n_fixed], moving)) is None:
            return None
        assert isinstance(limit.model, Regression)
        return replace(
            limit,
            model=replace(self, regression=limit.model),
            is_reached=lambda sample: limit.is_reached(Sample(Stream.of(self.rows(sample.table)))),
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


def _finer(n_nodes: int) -> int:
    return NODES[NODES.index(n_nodes) + 1]


def _allowed_error(n_groups: int) -> float:
    return max(QUADRATURE_ERROR, QUADRATURE_ERROR_PER_GROUP * n_groups)
