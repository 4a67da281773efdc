"""The terms that a regression most often lacks, as scores: curves, products, a link, dispersion and zeros.

The columns are made once, at the fit's estimate, and stay the same for data that are simulated from it.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import solve_triangular

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import SolverHints
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.core.tolerances import NEGLIGIBLE_SPREAD
from misspec.formula.design import Design
from misspec.formula.expression import Call
from misspec.formula.factors import Coding
from misspec.models.families.family import Family
from misspec.models.index_terms import IndexTerms
from misspec.models.regression.encoder import Encoder

MOST_PREDICTORS = 3
"""How many linear predictors are tested, of a family that has several."""
MOST_CURVES = 16
"""How many variables get a curve, or a place in the dispersion. Those of the largest effects do."""
MOST_FACTORS = 8
"""And how many are multiplied in pairs."""
LEAST_ZERO_CHANCE = 0.05
"""The score of extra zeros divides by the chance of a zero. This is added to that, to bound it."""


class Predictors(Protocol):
    """What is needed of a regression."""

    @property
    def family(self) -> Family: ...
    @property
    def encoder(self) -> Encoder: ...
    @property
    def slices(self) -> list[slice]: ...
    @property
    def hints(self) -> SolverHints: ...
    def evaluate(self, theta: Array, block: Block, order: int = 2) -> IndexTerms: ...


@dataclass(frozen=True, eq=False)
class Covariates:
    """A linear predictor, then one column for each of the user's variables in it, by falling effect."""

    predictor: int
    combinations: Array
    """Of the columns of its design. Each result has variance 1."""
    centres: Array
    curved: list[int]
    """Which of the variables can have a curve."""

    def values(self, terms: IndexTerms) -> Array:
        return self.combinations @ terms.stored[self.predictor] - self.centres[:, None]

    @property
    def pairs(self) -> tuple[Array, Array]:
        left, right = np.triu_indices(min(len(self.centres) - 1, MOST_FACTORS), 1)
        return left + 1, right + 1

    @property
    def kinds(self) -> list[str]:
        curves, products = len(self.curved), len(self.pairs[0])
        return ["link"] + ["curve"] * curves + ["wave"] * (1 + curves) + ["product"] * products

    def columns(self, values: Array) -> Array:
        """A square finds a bend. A tanh finds a wave, a ceiling, or in a skewed variable a log."""
        bent, (left, right) = values[[0, *self.curved]], self.pairs
        return np.vstack([bent**2, np.tanh(bent), values[left] * values[right]])


@dataclass(frozen=True, eq=False)
class RegressionTerms:
    model: Predictors
    theta: Array
    means: list[Covariates]
    dispersion: int | None
    """Which predictor that is, if the family has one."""
    has_zeros: bool

    @classmethod
    def of(cls, model: Predictors, theta: Array, sample: Sample, is_quasi: bool) -> RegressionTerms:
        family = model.family
        n_means = len(family.parts) - len(family.traits.varying)
        found = (_covariates(model, theta, sample, j) for j in range(min(n_means, MOST_PREDICTORS)))
        means = [each for each in found if each is not None]
        has_dispersion = (family.auxiliary or family.traits.varying) and not family.cutpoint
        # A user's family may not allow a zero at all, and a second part has matched them already.
        is_count = family.discrete and family.response == "numbers" and not family.traits.uses_jax
        has_zeros = is_count and n_means == 1 and not is_quasi
        return cls(model, theta, means, n_means if has_dispersion and means else None, has_zeros)

    @property
    def kinds(self) -> list[str]:
        kinds = [kind for each in self.means for kind in each.kinds]
        if self.dispersion is not None:
            kinds += ["dispersion"] * min(len(self.means[0].centres), 1 + MOST_CURVES)
        return kinds + ["zeros"] * self.has_zeros

    def scores(self, theta: Array, block: Block, terms: Terms) -> list[tuple[Array, Array]]:
        assert isinstance(terms, IndexTerms)
        scores = [(columns, terms.slopes[j]) for j, columns in self._columns(terms)]
        if self.has_zeros:
            chance = np.exp(self._at_zero(theta, block).loglik)
            surplus = ((block.column("y") == 0) - chance) / (chance + LEAST_ZERO_CHANCE)
            scores.append((np.ones((1, len(block))), surplus))
        return scores

    def gradients(self, block: Block, terms: Terms) -> list[Array]:
        assert isinstance(terms, IndexTerms)
        second = terms.derivative(2)
        tested = [each.predictor for each in self.means]
        if self.dispersion is not None:
            tested.append(self.dispersion)
        gradients = [
            np.vstack([second[min(j, m), max(j, m)] * x for m, x in enumerate(terms.designs)]) for j in tested
        ]
        if self.has_zeros:
            at_zero = self._at_zero(self.theta[None], block)
            chance = np.exp(at_zero.loglik)
            gradients.append(-chance / (chance + LEAST_ZERO_CHANCE) * at_zero.scores[0])
        return gradients

    def _columns(self, terms: IndexTerms) -> Iterator[tuple[int, Array]]:
        """Those that are added to each predictor."""
        values = [each.values(terms) for each in self.means]
        for each, own in zip(self.means, values, strict=True):
            yield each.predictor, each.columns(own)
        if self.dispersion is not None:
            yield self.dispersion, values[0][: 1 + MOST_CURVES]

    def _at_zero(self, theta: Array, block: Block) -> IndexTerms:
        return self.model.evaluate(theta, replace(block, draws={"y": np.zeros((1, len(block)))}), 1)


def _covariates(model: Predictors, theta: Array, sample: Sample, j: int) -> Covariates | None:
    """None if the predictor is constant."""
    part, own = model.family.parts[j][1], theta[model.slices[j]]
    design, basis = model.encoder.designs[part], model.encoder.standardisers[part].basis
    variables = list(_variables(design, basis @ own))
    raw = np.reshape(
        [each.column for each in variables] + [each.effect for each in variables], (-1, len(own))
    )
    combinations = np.vstack([own, solve_triangular(basis, raw.T).T])
    combinations[:, : design.has_intercept] = 0
    sizes = np.abs(combinations).max(axis=1)
    combinations /= np.where(sizes > 0, sizes, 1.0)[:, None]

    mean, m2, m3, m4 = _moments(model, theta, sample, j, combinations)
    spread = np.sqrt(m2 - mean**2)
    varies = spread > NEGLIGIBLE_SPREAD * np.sqrt(m2)
    if not varies[0]:
        return None
    # A line leaves nothing of the variance of a dummy's square.
    can_bend = m4 - m2**2 - ((m3 - mean * m2) / spread) ** 2 > NEGLIGIBLE_SPREAD**2 * m4
    effects = (sizes * spread)[1 + len(variables) :]
    order = [1 + place for place in np.argsort(-effects, kind="stable") if varies[1 + place]]
    numbers = [place for place in order if variables[place - 1].is_number and can_bend[place]]
    curved = numbers[:MOST_CURVES]
    kept = list(dict.fromkeys([0, *order[:MOST_CURVES], *curved]))
    scaled = combinations[kept] / spread[kept, None]
    return Covariates(j, scaled, (mean / spread)[kept], [kept.index(place) for place in curved])


def _moments(model: Predictors, theta: Array, sample: Sample, j: int, combinations: Array) -> Array:
    """The first four of each combination. Rows count by their information, so a certain outcome does not."""

    def powers(block: Block) -> Array:
        terms = model.evaluate(theta[None], block)
        values = combinations @ terms.stored[j]
        weights = np.abs(terms.derivative(2)[j, j][0]) * block.row_weights
        each = itertools.accumulate([values] * 4, np.multiply, initial=np.ones_like(values))
        return np.array([power @ weights for power in each])

    sums = sample.total(powers, model.hints.block_rows)
    return sums[1:] / sums[0]


class _Variable(NamedTuple):
    """As combinations of the raw design's columns."""

    column: Array
    """A category or a spline has no one column, so its effect stands for it."""
    effect: Array
    is_number: bool


def _variables(design: Design, coefficients: Array) -> Iterator[_Variable]:
    """Those with a term of their own. Of x and its square, the simpler stands for both."""
    places = defaultdict(list)
    for place, recipe in enumerate(design.recipes):
        if len(recipe.codings) == 1:
            places[recipe.codings[0].factor.variables].append(place)
    for own in places.values():
        effect, column = np.zeros((2, len(coefficients)))
        effect[own] = coefficients[own]
        numbers = [place for place in own if _is_number(design.recipes[place].codings[0])]
        if numbers:
            column[min(numbers, key=lambda place: len(design.recipes[place].codings[0].factor.calls))] = 1
        yield _Variable(column if numbers else effect, effect, bool(numbers))


def _is_number(coding: Coding) -> bool:
    """Whether its first column is a variable, or a transform such as its log."""
    node = coding.factor.node
    is_polynomial = isinstance(node, Call) and node.function == "poly"
    return coding.levels is None and (coding.suffixes == ("",) or is_polynomial)
