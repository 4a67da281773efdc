"""A family with its designs: the model behind every formula."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Coefficient, LinearForm, Reduced, Response
from misspec.core.frozen import PROBE_ROWS, Frozen, probe_at
from misspec.core.model import Model, SolverHints
from misspec.core.products import Stored
from misspec.core.quadratic_forms import Designs, Symmetric
from misspec.core.sample import Sample
from misspec.errors import DataError, listing
from misspec.models.call import Call, Change
from misspec.models.families.family import Family
from misspec.models.index_terms import IndexTerms
from misspec.models.regression.added_terms import RegressionTerms
from misspec.models.regression.aliasing import cells_moved
from misspec.models.regression.encoder import Encoder
from misspec.models.regression.incidental import dummy_notes
from misspec.models.regression.null_moments import summed_moments
from misspec.models.regression.start_values import guessed_start, least_squares, resistant_starts
lazy from misspec.models.regression.changes import regression_changes

DESIGN_CELLS_PER_BLOCK = 2**19
"""Rows times parameters in a block."""
RESPONSES_PER_BATCH = 2**16
"""Rows times data sets in a block that is refitted."""
DERIVATIVES_PER_BLOCK = 2**21
"""The same, times the derivatives that each of those holds."""
START_ROWS = 5000
"""The start comes from about this many rows, and 50 more for each parameter."""
ENDLESS_PREDICTOR = 12.0
"""A log or a log-odds of this size is as good as infinite."""
LARGEST_AUXILIARY_STEP = 3.0
"""Auxiliary parameters are mostly logs, so a longer step can overflow."""


def rows_per_block(encoder: Encoder, n_parameters: int) -> int:
    """Few enough for the cache, and enough that matrix products run at full speed. Codes take less room."""
    cells = DESIGN_CELLS_PER_BLOCK * (4 if encoder.has_codes else 1)
    return min(max(cells // n_parameters, 2048), 2**15)


@dataclass(frozen=True, eq=False, repr=False)
class Regression(Model):
    """Reads the block columns that its encoder makes."""

    family: Family
    encoder: Encoder
    is_quasi: bool = False
    """Whether the responses are outside the family's distribution, as a Poisson's fractions are."""

    @property
    def description(self) -> str:
        return f"{self.family.name}: {self.encoder.formula.text}"

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        designs = self.encoder.designs
        coefficients = [prefix + name for prefix, part in self.family.parts for name in designs[part].names]
        if self.family.cutpoint:
            coefficients = [*coefficients[1:], self.family.cutpoint]
        return (*coefficients, *self.family.auxiliary)

    @property
    def axis_names(self) -> tuple[str, ...]:
        """An ordered model holds its first cutpoint as an intercept."""
        family = self.family
        return (*self.encoder.designs[0].names, *family.auxiliary) if family.cutpoint else self.names

    @functools.cached_property
    def slices(self) -> list[slice]:
        """The entries of theta that belong to each linear predictor."""
        slices, start = [], 0
        for _, part in self.family.parts:
            slices.append(slice(start, start := start + len(self.encoder.designs[part].names)))
        return slices

    @property
    def _first_auxiliary(self) -> int:
        """Where the auxiliary parameters begin in theta, with or without formulas."""
        return self.slices[-1 - len(self.family.traits.varying)].stop

    @functools.cached_property
    def basis(self) -> Array:
        basis = np.eye(len(self.names))
        for place, (_, part) in zip(self.slices, self.family.parts, strict=True):
            basis[place, place] = self.encoder.standardisers[part].basis
        if self.family.cutpoint:
            count, intercept = self.slices[0].stop, basis[0]
            return np.vstack([basis[1:count], -intercept, basis[count:] - intercept])
        return basis

    @functools.cached_property
    def hints(self) -> SolverHints:
        family = self.family
        is_auxiliary = np.arange(len(self.names)) >= self._first_auxiliary
        return SolverHints(
            rows_for=self._rows_for,
            batch_size=self._batch_size,
            step_limits=np.where(is_auxiliary, LARGEST_AUXILIARY_STEP, np.inf)
            if is_auxiliary.any()
            else None,
            has_exact_start=family.traits.least_squares,
            has_cheap_gradient=not family.traits.uses_jax,
            other_starts=self._other_starts,
            loglik_units=self._loglik_units,
            advice=dict.fromkeys(("no maximum", "convergence"), family.traits.advice),
        )

    @property
    def cannot_simulate(self) -> str | None:
        if self.is_quasi:
            return f"The response is not whole, so it cannot come from a {self.family.name} distribution."
        return None if self.family.simulate else f"The family {self.family.name!r} has no simulator."

    @property
    def simulates_rows_alone(self) -> bool:
        return not any(rule.observed for rule in self.family.rules.values())

    def _batch_size(self, n_rows: int) -> int:
        by_rows = int(np.clip(2**19 // n_rows, 16, 128))
        return max(min(by_rows, 2**23 // n_rows, 2**21 // len(self.names) ** 2), 1)

    def _rows_for(self, batch: int) -> int:
        """Each pair of linear predictors has a derivative in every cell, and so has each triple."""
        cells = max(DERIVATIVES_PER_BLOCK // (len(self.slices) ** 2 + 10 * len(self.family.auxiliary)), 1024)
        most = rows_per_block(self.encoder, len(self.names))
        return min(most, max(RESPONSES_PER_BATCH // batch, 256), max(cells // batch, 16))

    def stored(self, block: Block) -> list[Stored]:
        """The transposed design of each linear predictor."""
        parts = [self.encoder.stored(block.columns, part) for part in range(len(self.encoder.designs))]
        return [parts[part] for _, part in self.family.parts]

    def designs(self, block: Block) -> list[Array]:
        """The same, written out."""
        return [np.asarray(design) for design in self.stored(block)]

    def predictors(self, theta: Array, block: Block) -> list[Array]:
        """The linear predictors, shape (R, n), and then the auxiliary parameters, shape (R, 1)."""
        return self._predictors(theta, block, self.stored(block))

    def _predictors(self, theta: Array, block: Block, designs: Sequence[Stored]) -> list[Array]:
        linear = [theta[:, place] @ x for place, x in zip(self.slices, designs, strict=False)]
        if "offset" in block.columns:
            linear[0] += block.columns["offset"]
        return [*linear, *theta.T[self.slices[-1].stop :, :, None]]

    def extras(self, block: Block) -> dict[str, Array]:
        return {name: block.column(name) for name in self.family.columns}

    def _all_designs(self, block: Block) -> list[Stored]:
        designs, n_auxiliary = self.stored(block), len(self.family.auxiliary)
        return designs + [np.ones((1, len(block)))] * n_auxiliary if n_auxiliary else designs

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> IndexTerms:
        designs = self._all_designs(block)
        predictors = self._predictors(theta, block, designs)
        return self.family.terms(designs, block.column("y"), predictors, self.extras(block), order)

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        assert self.family.simulate is not None
        predictors = [
            np.broadcast_to(value, (size, len(block))) for value in self.predictors(theta[None], block)
        ]
        drawn = np.asarray(self.family.simulate(rng, *predictors, **self.extras(block)), dtype=float)
        for rule in self.family.rules.values():
            if rule.observed:
                return rule.observed(rng, drawn, block.columns, self.designs(block)[0])
        return {"y": drawn}

    def probe_functions(self, theta: Array, sample: Sample) -> None:
        family = self.family
        if not family.traits.uses_jax:
            return
        block = sample.thinned(PROBE_ROWS).table
        predictors = self.predictors(theta[None], block)
        for function, arguments in (
            (family.simulate, [np.random.default_rng(0), *np.broadcast_arrays(*predictors)]),
            (family.mean, predictors),
            (family.cdf, [block.column("y"), *predictors]),
            (family.sf, [block.column("y"), *predictors]),
            (family.censoring, [block.column("y")]),
        ):
            if isinstance(function, Frozen):
                function.hold_to(probe_at(*arguments, **self.extras(block)))

    @property
    def has_null_moments(self) -> bool:
        return bool(self.family.traits.null_moments) and not (self.is_quasi or self.family.traits.varying)

    @property
    def n_mean_coefficients(self) -> int:
        return self.slices[0].stop

    def null_moments(self, theta: Array, block: Block, matrices: Symmetric) -> tuple[Array, Array, Array]:
        assert self.family.traits.null_moments is not None
        moments = self.family.traits.null_moments(*self.predictors(theta, block), **self.extras(block))
        return summed_moments(moments, Designs(self._all_designs(block)), matrices, block.counts)

    @property
    def screened(self) -> Regression:
        return self

    def changes(self, call: Call, rows: Block) -> Iterator[Change]:
        return regression_changes(self, call, rows)

    def added_terms(self, theta: Array, sample: Sample) -> RegressionTerms:
        return RegressionTerms.of(self, theta, sample, self.is_quasi)

    def _start_rows(self, sample: Sample) -> Block:
        return sample.thinned(START_ROWS + 50 * len(self.names)).table

    def _other_starts(self, start: Array, sample: Sample) -> list[Array]:
        if not self.family.traits.resists_outliers:
            return []
        block = self._start_rows(sample)
        return resistant_starts(self.family, self.stored(block), block, start[self.slices[0]])

    def start(self, sample: Sample) -> Array:
        block = self._start_rows(sample)
        if self.family.levels and not self._level_counts(block).all():
            self._require_every_level(sample)

        def loglik(theta: Array) -> float:
            return self.evaluate(theta[None], block, 0).loglik.sum()

        theta = guessed_start(self.family, self.stored(block), block, loglik)
        if self.family.traits.least_squares and (len(block) < sample.n_rows or block.multiplier is not None):
            return least_squares(self.stored, sample, theta, self.hints.block_rows)
        return theta

    def _level_counts(self, block: Block) -> Array:
        return np.bincount(block.columns["y"].astype(np.intp), minlength=len(self.family.levels))

    def _require_every_level(self, sample: Sample) -> None:
        counts = sample.total(self._level_counts, self.hints.block_rows)
        if empty := [repr(level) for level, n in zip(self.family.levels, counts, strict=True) if not n]:
            raise DataError(
                f"{self.encoder.formula.response.expr} is never {listing(empty)} in these rows, and an empty "
                "level has no estimate. Merge it with another level."
            )

    def _loglik_units(self, block: Block) -> Array | float:
        return block.columns["y"] if self.is_quasi else np.inf if self.family.traits.uses_jax else 1.0

    def response(self, block: Block) -> Response:
        formula, family, y = self.encoder.formula, self.family, block.columns["y"]
        extras = {name: block.columns[name] for name in family.columns}
        return Response(
            formula.response.expr,
            y,
            family.discrete,
            formula.response.variables,
            censoring=family.censoring(y, **extras) if family.censoring else None,
            trials=extras.get("trials"),
            given="survival until entry" if "entry" in extras else "",
            is_quasi=self.is_quasi,
            entry=extras.get("entry"),
        )

    def linear_form(self, block: Block) -> LinearForm:
        family, offset = self.family, block.columns.get("offset")
        prefixes = [prefix for prefix, _ in family.parts]
        return LinearForm(self.designs(block), prefixes, offset, family.name, family.limiting)

    @property
    def dispersions(self) -> tuple[str, ...]:
        return () if self.family.cutpoint else self.names[self._first_auxiliary :]

    @functools.cached_property
    def coefficients(self) -> dict[str, Coefficient]:
        family, found = self.family, {}
        ratios = itertools.chain(self._ratios, itertools.repeat(None))
        for (prefix, part), ratio in zip(family.parts, ratios, strict=False):
            design = self.encoder.designs[part]
            for recipe, name in zip(design.recipes, design.names, strict=True):
                term = ":".join(factor.expr for factor in recipe.term) or name
                is_effect = self.is_effect(prefix + name) and bool(recipe.term)
                terms = dict.fromkeys([term, prefix + term] if is_effect else [prefix + term])
                found[prefix + name] = Coefficient(tuple(terms), ratio if is_effect else None, is_effect)
        return {name: found[name] for name in self.names if name in found}

    @property
    def _ratios(self) -> tuple[str | None, ...]:
        """For each linear predictor."""
        if self.family.traits.uses_jax:
            return ("exp(estimate)",) * len(self.family.parts)
        return ("ratio of geometric means",) if self.is_of_log else self.family.traits.ratios

    @property
    def is_of_log(self) -> bool:
        """Whether it is a least-squares fit of a column's natural log."""
        response = self.encoder.formula.response
        is_logged = response.expr.removeprefix("np.") in (f"log({name})" for name in response.variables)
        return is_logged and self.family.traits.least_squares

    def is_effect(self, name: str) -> bool:
        parts = [prefix for prefix, part in self.family.parts if self.encoder.designs[part].has_intercept]
        intercepts = [f"{prefix}Intercept" for prefix in parts if not self.family.cutpoint]
        return name not in (*intercepts, *self.dispersions, *self.family.auxiliary, self.family.cutpoint)

    def remarks(self, hessian: Array, nobs: int) -> tuple[str, ...]:
        return tuple(dummy_notes(self.family, self.encoder.designs[0], nobs))

    def empty_cells(self, flat: Array) -> list[str]:
        designs, standardisers = self.encoder.designs, self.encoder.standardisers
        cells = []
        for place, (_, part) in zip(self.slices, self.family.parts, strict=True):
            cells += cells_moved(designs[part], standardisers[part].basis, flat[place])
        return list(dict.fromkeys(cells))

    def reduced(self, theta: Array, moving: Mapping[str, float]) -> Reduced | None:
        for name, (_, end) in self.family.traits.limits.items():
            at = f"on its boundary at {'0' if end < 0 else 'infinity'}"
            rest = replace(self, family=(limit := self.family.limit(name)))
            where = f"where the {self.family.name} model is the {limit.name} model. This is that reduced fit"
            if name in self.family.auxiliary and moving.get(name) == np.sign(end):
                note = (
                    f"The estimate of {name.removeprefix('log_')} is {at}, {where}, "
                    f"so {name} has no standard error or test."
                )
                return Reduced(rest, {name: end}, note)
            lost = [term for term in self.names if term not in rest.names]
            if name not in self.family.auxiliary and any(term in moving for term in lost):
                note = (
                    f"What the {name} terms describe is {at} in every row, "
                    f"{where}, so those terms have no estimates or tests."
                )
                boundary = dict.fromkeys(lost[:1] if lost[0] == f"{name}Intercept" else lost, end)
                return Reduced(rest, boundary, note, functools.partial(self._is_at_limit, name, theta))
        return None

    def _is_at_limit(self, prefix: str, theta: Array, sample: Sample) -> bool:
        """Whether the predictor with this prefix is as good as infinite in every row."""
        j = [start for start, _ in self.family.parts].index(prefix)
        sign = np.sign(self.family.traits.limits[prefix].at)
        return not sample.total(
            lambda block: np.count_nonzero(sign * self.predictors(theta[None], block)[j] < ENDLESS_PREDICTOR),
            self.hints.block_rows,
        )
