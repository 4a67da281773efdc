"""A regression with absorbed effects, as the model that every procedure sees.

Once it is fitted, each row carries its linear predictor and its residual design, so any block can be
evaluated at the estimate. At any other theta, or for other weights or responses, the effects are found again,
which takes all the rows at once.
"""

import functools
import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Coefficient, LinearForm, Profile, Response
from misspec.core.model import Model, SolverHints
from misspec.core.sample import Sample
from misspec.core.terms import DenseTerms, Terms
from misspec.errors import InferenceError, SpecificationError, listing, spelt
from misspec.models.absorbed.factors import AbsorbedFactor, is_spanned
from misspec.models.absorbed.leverage import LeftOutClusters, cluster_excess, row_factors
from misspec.models.absorbed.maximum import Maximum, Search
from misspec.models.absorbed.profile import Panel, Point
from misspec.models.absorbed.projection import Grouping, Projection
from misspec.models.call import Call, Change
from misspec.models.families.family import Family
from misspec.models.index_terms import IndexTerms, Partials
from misspec.models.regression.incidental import has_unbiased_slopes
from misspec.models.regression.model import Regression

BATCH_CELLS = 2**22
"""Rows times parameters times data sets in a batch."""
FEWEST_GROUPS = 10
"""Fewer levels are not taken as clusters."""
_FITTED_COLUMNS = ("predictor", "within", "drift", "bias", "excess", "inflation", "plain")
"""Those of a block that belong to one estimate."""


def with_groupings(block: Block, groupings: Sequence[Grouping]) -> Block:
    columns = dict(block.columns)
    for j, grouping in enumerate(groupings):
        columns[f"levels{j}"] = grouping.codes
        columns |= {f"levels{j} slope{m}": values for m, values in enumerate(grouping.slopes)}
    return replace(block, columns=columns)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Hints(SolverHints):
    """A search moves theta, and so needs whole tables. Passes at the estimate do not."""

    rows_at_estimate: int

    @property
    def block_rows(self) -> int:
        return self.rows_at_estimate


@dataclass(frozen=True, eq=False, repr=False)
class Absorbed(Model):
    """The parameters are the regression's, less its intercept."""

    regression: Regression
    factors: tuple[AbsorbedFactor, ...]
    labels: tuple[pd.Index, ...]
    """Each factor's levels, in fitted rows or not."""
    corrects_bias: bool

    # The rest are known once it is fitted.
    theta: Array = field(default_factory=lambda: np.empty(0))
    n_rows: int = 0
    n_effects: int = 0
    absorbed: Mapping[str, int] = field(default_factory=dict)
    solved: tuple[int, ...] = ()
    """The factors that no other spans, the largest first."""
    lift: float = 0.0
    """What each row's log-likelihood gains, so that the total is the maximum despite a correction."""

    @property
    def family(self) -> Family:
        return self.regression.family

    @property
    def description(self) -> str:
        return f"{self.regression.description}, absorbing {listing(each.name for each in self.factors)}"

    @property
    def has_intercept(self) -> bool:
        return self.regression.encoder.designs[0].has_intercept

    @property
    def _first(self) -> int:
        return int(self.has_intercept)

    @property
    def names(self) -> tuple[str, ...]:
        return self.regression.names[self._first :]

    @property
    def basis(self) -> Array:
        return self.regression.basis[self._first :, self._first :]

    @functools.cached_property
    def hints(self) -> SolverHints:
        own = self.regression.hints
        return _Hints(
            rows_at_estimate=own.block_rows,
            rows_for=lambda batch: sys.maxsize,
            batch_size=lambda n_rows: int(np.clip(BATCH_CELLS // (n_rows * len(self.names)), 1, 32)),
            step_limits=None if own.step_limits is None else own.step_limits[self._first :],
            loglik_units=own.loglik_units,
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "hints"}

    def start(self, sample: Sample) -> Array:
        raise SpecificationError(f"With absorbed effects there is one start. Remove {spelt('starts')}.")

    def grouping(self, block: Block, j: int) -> Grouping:
        slopes = [block.columns[f"levels{j} slope{m}"] for m in range(len(self.factors[j].slopes))]
        return Grouping(block.columns[f"levels{j}"], len(self.labels[j]), slopes)

    def panel(self, block: Block) -> Panel:
        if len(block) != self.n_rows:
            raise InferenceError(
                "This procedure would refit part of the rows, which absorbed effects do not allow. Write the "
                "factors into the formula with C()."
            )
        return Panel(self.family, block, [self.grouping(block, j) for j in self.solved])

    def point(self, block: Block) -> Point:
        """The estimate."""
        drift = block.columns["drift"].T if "drift" in block.columns else None
        return Point(self.theta, block.columns["predictor"], block.columns["within"].T, drift)

    def total_effects(self, block: Block) -> Array:
        """What the effects add to each row's linear predictor, in the working basis."""
        theta = np.append(np.zeros(self._first), self.theta)
        return block.columns["predictor"] - self.regression.predictors(theta[None], block)[0][0]

    def profile(self, sample: Sample) -> Profile:
        columns = {
            name: values for name, values in sample.table.columns.items() if name not in _FITTED_COLUMNS
        }
        block = replace(sample.table, columns=columns)
        groupings = [self.grouping(block, j) for j in range(len(self.factors))]
        solved = _unspanned(groupings)
        panel = Panel(self.family, block, [groupings[j] for j in solved])
        search = Search(panel, self.regression.designs(block)[0][self._first :], self.names, self.basis)
        with np.errstate(all="ignore"):
            found = search.run(self.corrects_bias, self.regression.is_quasi)
        kept = found.panel.block
        tallies = (self.grouping(kept, j).tally() for j in range(len(self.factors)))
        model = replace(
            self,
            theta=found.point.theta,
            n_rows=len(kept),
            n_effects=found.n_effects,
            absorbed={
                each.name: int(np.count_nonzero(n)) for each, n in zip(self.factors, tallies, strict=True)
            },
            solved=solved,
            lift=found.loss / found.panel.weights.sum(),
        )
        sample = sample.map(lambda _: _with_estimate(found))
        if len(kept) < len(block):
            sample = sample.subset(lambda block: block)  # which gives the weights a mean of 1 again
        return Profile(model, sample, model.theta, (model._note, *found.notes, *model._warnings))

    @property
    def _note(self) -> str:
        factors = listing(f"{name} ({count:,} levels)" for name, count in self.absorbed.items())
        return (
            f"Absorbed {factors}: {self.n_effects:,} effects, which AIC, BIC and TIC count. One that "
            "lies within a cluster has no error, and nor has a row's prediction that uses it."
        )

    @property
    def _warnings(self) -> tuple[str, ...]:
        if self.corrects_bias or (has_unbiased_slopes(self.family) and not self.dispersions):
            return ()
        biased = listing(self.dispersions) if has_unbiased_slopes(self.family) else "the estimates"
        return (f"Fitting the effects biases {biased}. That is not corrected, and the intervals ignore it.",)

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> Terms:
        varying = block.multiplier, *block.draws.values()
        sizes = [len(each) for each in varying if each is not None and each.ndim > 1]
        if not sizes and np.array_equal(theta, self.theta[None]):
            return self._terms(self.point(block), block, order)
        size = max([len(theta), *sizes])
        blocks = [block.members(np.array([r])) for r in range(size)] if max(sizes, default=1) > 1 else [block]
        each = [self._moved(theta[r % len(theta)], blocks[r % len(blocks)]) for r in range(size)]
        return _Refitted.of(each)

    def _terms(self, point: Point, block: Block, order: int) -> IndexTerms:
        terms = point.following(point.density(self.family, block, order))
        if "bias" not in block.columns:
            return terms
        slopes: Partials = {(j,): slope - block.columns["bias"][:, j] for j, slope in enumerate(terms.slopes)}
        partials = itertools.chain([slopes], map(terms.derivative, (2, 3)))
        return IndexTerms(terms.stored, lambda: terms.loglik + self.lift, partials)

    def _moved(self, theta: Array, block: Block) -> _Member:
        """The correction for bias stays as it is at the estimate."""
        fitted, move = self.point(block), theta - self.theta
        near = replace(fitted, theta=theta, predictor=fitted.predictor + fitted.change(move))
        point = self.panel(block).at_best_effects(near) or replace(near, predictor=np.nan * near.predictor)
        terms = point.following(point.density(self.family, block, 2))
        if "bias" not in block.columns:
            return _Member(terms, terms.loglik[0], terms.scores[0])
        bias = block.columns["bias"].T
        tilt = np.vstack([fitted.within * bias[0], bias[1:]])
        return _Member(terms, terms.loglik[0] + self.lift - move @ tilt, terms.scores[0] - tilt)

    def for_leaving_out(self, sample: Sample, inverse_hessian: Array) -> Sample:
        block = sample.table
        panel, point = self.panel(block), self.point(block)
        inverse = inverse_hessian[: len(point.within), : len(point.within)]
        if block.clusters is None:
            added = {"inflation": row_factors(panel, point, inverse)}
        elif (excess := cluster_excess(panel, point, inverse)) is not None:
            added = {"excess": excess.T}
        else:
            return sample
        return sample.map(lambda block: replace(block, columns={**block.columns, **added}))

    def leave_out_terms(self, block: Block) -> Terms:
        point = self.point(block)
        terms = self._terms(point, block, 2)
        if block.clusters is None:
            return replace(terms, stored=[x * block.columns["inflation"] for x in terms.designs])
        if "excess" not in block.columns:
            return terms
        slope = terms.slopes[0] + (block.columns["bias"][:, 0] if "bias" in block.columns else 0.0)
        excess = block.columns["excess"].T
        return LeftOutClusters(
            terms.stored, terms.density, terms.partials, known=terms.known, excess=excess, slope=slope
        )

    def in_groups(self, sample: Sample) -> Sample:
        """Drawing rows would add to the bias of short levels. It does little harm where they are few."""
        name = self.factors[self.solved[0]].name
        if sample.sampling.clusters or self.absorbed[name] < max(FEWEST_GROUPS, math.sqrt(sample.nobs)):
            return sample

        def grouped(block: Block) -> Block:
            return replace(
                block, clusters=block.columns[f"levels{self.solved[0]}"][:, None]
            ).sorted_by_cluster()

        return sample.map(grouped).with_sampling(clusters=(name,))

    @property
    def cannot_simulate(self) -> str | None:
        if not has_unbiased_slopes(self.family):
            return "The absorbed effects are too noisy to simulate from, in a family whose slopes they bias."
        return self.regression.cannot_simulate

    @property
    def simulates_rows_alone(self) -> bool:
        return True

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        assert self.family.simulate is not None
        point = self.point(block)
        predictor = np.broadcast_to(point.predictor + point.change(theta - self.theta), (size, len(block)))
        return {"y": np.asarray(self.family.simulate(rng, predictor, *theta[len(point.within) :]), float)}

    def response(self, block: Block) -> Response:
        return self.regression.response(block)

    @property
    def screened(self) -> Regression:
        return self.regression

    def changes(self, call: Call, rows: Block) -> Iterator[Change]:
        """A spread or a shape would be biased by the fitted effects, so only the mean's terms change."""
        changes = self.regression.changes(call, rows)
        return (each for each in changes if each.addition and each.addition.predictors == (0,))

    def linear_form(self, block: Block) -> LinearForm:
        """Those of two models show whether one lies in the other only `with_plain_residuals`."""
        form = self.regression.linear_form(block)
        if "plain" not in block.columns:
            return replace(form, designs=[self.point(block).within])
        plain = block.columns["plain"].T
        return replace(form, designs=[plain[:-1]], offset=plain[-1])

    def with_plain_residuals(self, sample: Sample) -> Sample:
        """Those of the design and the offset, by weights that do not depend on the fit."""
        block = sample.table
        columns = [*self.point(block).within, block.columns.get("offset", np.zeros(len(block)))]
        plain = Projection(self.panel(block).groupings, np.ones(len(block))).residuals(columns)
        return sample.map(lambda block: replace(block, columns={**block.columns, "plain": plain.T}))

    @property
    def dispersions(self) -> tuple[str, ...]:
        return self.regression.dispersions

    @property
    def coefficients(self) -> Mapping[str, Coefficient]:
        return self.regression.coefficients

    def is_effect(self, name: str) -> bool:
        return self.regression.is_effect(name)


def _unspanned(groupings: Sequence[Grouping]) -> tuple[int, ...]:
    kept: list[int] = []
    for j in sorted(range(len(groupings)), key=lambda j: (-groupings[j].n_levels, -len(groupings[j].slopes))):
        if groupings[j].slopes or not any(is_spanned(groupings[j], groupings[m]) for m in kept):
            kept.append(j)
    return tuple(kept)


def _with_estimate(found: Maximum) -> Block:
    block, point = found.panel.block, found.point
    lines = {"predictor": point.predictor, "within": point.within, "drift": point.drift, "bias": found.bias}
    added = {name: values.T for name, values in lines.items() if values is not None}
    return replace(block, columns={**block.columns, **added})


@dataclass(frozen=True, eq=False)
class _Member:
    terms: IndexTerms
    loglik: Array
    scores: Array


@dataclass(frozen=True, eq=False)
class _Refitted(DenseTerms):
    """A batch whose members each have their own residual design. It has what a search and a sandwich need."""

    members: Sequence[IndexTerms]

    @classmethod
    def of(cls, members: Sequence[_Member]) -> _Refitted:
        def third(weights: Array | None) -> Array:
            raise InferenceError("This test is not available with absorbed effects. Use check or wald.")

        derivatives = np.array([each.loglik for each in members]), np.array([each.scores for each in members])
        return cls(derivatives, third, [each.terms for each in members])

    def hessian(self, weights: Array | None = None) -> Array:
        lines: Sequence[Array | None] = [None] if weights is None else list(np.atleast_2d(weights))
        return np.concatenate([terms.hessian(lines[r % len(lines)]) for r, terms in enumerate(self.members)])
