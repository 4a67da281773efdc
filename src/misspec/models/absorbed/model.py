"""A regression with absorbed effects, as the model that every procedure sees.

Once it is fitted, each row carries its linear predictor and its residual design, so any block can be
evaluated at the estimate. At any other theta, or for other weights or responses, the effects are found again,
which `evaluate` can do only for all the rows at once.
"""

import functools
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from misspec.models.absorbed.ascent import Ascent, at_best_effects
from misspec.models.absorbed.factors import AbsorbedFactor
from misspec.models.absorbed.groupings import Grouping, are_spanned
from misspec.models.absorbed.leverage import LeftOutClusters, with_cluster_excess, with_row_factors
from misspec.models.absorbed.maximum import Search, summed_bias
from misspec.models.absorbed.profile import Layout, Panel, Panels, Point
from misspec.models.absorbed.projection import Projection
from misspec.models.absorbed.slopes import with_orthogonal_slopes
from misspec.models.absorbed.tallies import Tallies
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

    def _layout(self, factors: Iterable[int]) -> Layout:
        return Layout(
            self.family, tuple((j, len(self.labels[j]), len(self.factors[j].slopes)) for j in factors)
        )

    def panels(self, sample: Sample) -> Panels:
        return Panels(sample, self._layout(self.solved))

    def panel(self, block: Block) -> Panel:
        """The block must hold all the rows."""
        if len(block) != self.n_rows:
            raise InferenceError(
                "This procedure needs all the rows at once, to refit the absorbed effects. If the data are "
                "streamed, read them into a table and fit that. Otherwise, write the factors into the "
                "formula with C()."
            )
        return self._layout(self.solved)(block)

    def point(self, block: Block) -> Point:
        """The estimate."""
        return Point.of(self.theta, block)

    def total_effects(self, block: Block) -> Array:
        """What the effects add to each row's linear predictor, in the working basis."""
        theta = np.append(np.zeros(self._first), self.theta)
        return block.columns["predictor"] - self.regression.predictors(theta[None], block)[0][0]

    def profile(self, sample: Sample) -> Profile:
        every = Panels(sample.held(), self._layout(range(len(self.factors)))).without_columns(
            *_FITTED_COLUMNS
        )
        solved = self._unspanned(every)
        with np.errstate(all="ignore"):
            panels = with_orthogonal_slopes(Panels(every.sample, self._layout(solved)))
            search = Search(self.family, panels, self._design, self.names, self.basis)
            found = search.run(self.corrects_bias, self.regression.is_quasi)
        kept = found.panels.sample
        counts = replace(every, sample=kept).total(_rows_in_levels)
        model = replace(
            self,
            theta=found.theta,
            n_rows=kept.n_rows,
            n_effects=found.n_effects,
            absorbed={
                each.name: int(np.count_nonzero(n.dense()))
                for each, n in zip(self.factors, counts, strict=True)
            },
            solved=solved,
            lift=found.lift,
        )
        if search.dropped:
            kept = kept.subset(lambda block: block)  # which gives the weights a mean of 1 again
        return Profile(model, kept, model.theta, (model._note, *found.notes, *model._warnings))

    def _design(self, block: Block) -> Array:
        return self.regression.designs(block)[0][self._first :]

    def _unspanned(self, every: Panels) -> tuple[int, ...]:
        order = sorted(
            range(len(self.factors)), key=lambda j: (-len(self.labels[j]), -len(self.factors[j].slopes))
        )
        pairs = [(j, m) for m, j in itertools.combinations(order, 2) if not self.factors[j].slopes]
        if not pairs:
            return tuple(order)
        found = are_spanned(
            every.total, lambda panel: [(panel.groupings[j], panel.groupings[m]) for j, m in pairs]
        )
        spanned = {j for j, _ in itertools.compress(pairs, found)}
        return tuple(j for j in order if j not in spanned)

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
        near = fitted.at(theta)
        point = at_best_effects(self.panel(block), near) or replace(near, predictor=np.nan * near.predictor)
        terms = point.following(point.density(self.family, block, 2))
        if "bias" not in block.columns:
            return _Member(terms, terms.loglik[0], terms.scores[0])
        bias = block.columns["bias"].T
        tilt = np.vstack([fitted.within * bias[0], bias[1:]])
        return _Member(terms, terms.loglik[0] + self.lift - move @ tilt, terms.scores[0] - tilt)

    def moved(self, theta: Array, sample: Sample) -> Profile | None:
        panels, start = self.panels(sample), self.theta
        panels = panels.with_columns(
            lambda panel: {"predictor": Point.of(start, panel.block).at(theta).predictor}
        )
        if (last := Ascent(panels, theta, None).last()) is None:
            return None
        return Profile(
            replace(self, theta=theta), panels.with_columns(last.taken().columns).sample, theta, ()
        )

    def refit(self, sample: Sample) -> tuple[Array, Array] | None:
        panels, theta = self.panels(sample), self.theta
        tilt = panels.total(lambda panel: summed_bias(panel) if "bias" in panel.block.columns else 0 * theta)
        with np.errstate(all="ignore"):
            step = Ascent(panels, theta, tilt).last()
        return None if step is None else (theta + step.reached.move, step.hessian)

    def for_leaving_out(self, sample: Sample, inverse_hessian: Array) -> Sample:
        theta, k = self.theta, len(self.theta) - len(self.family.auxiliary)
        panels = self.panels(sample).with_columns(
            lambda panel: {"curvature": panel.curvature(panel.density(theta))}
        )
        if sample.sampling.clusters:
            panels = with_cluster_excess(panels, inverse_hessian[:k, :k])
        else:
            panels = with_row_factors(panels, inverse_hessian[:k, :k], self.n_effects)
        return panels.without_columns("curvature").sample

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
        point = self.point(block).at(theta)
        predictor = np.broadcast_to(point.predictor, (size, len(block)))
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


def _rows_in_levels(panel: Panel) -> tuple[Tallies, ...]:
    return tuple(grouping.tallies([np.ones(len(panel.block))]) for grouping in panel.groupings)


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
