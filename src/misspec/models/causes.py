"""Why a regression is wrong: a term that its mean lacks, or what a departure of B from A usually means."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import Model
from misspec.core.terms import weighted
from misspec.models.families.binary import BINARY
from misspec.models.regression import Regression

LINK_HANDICAP = 0.95
"""With one covariate, a wrong link and a missing square look the same. The square is the simpler."""


class Cause(NamedTuple):
    name: str
    remedy: str


_OVERDISPERSED = {
    "poisson": "the negbin family, or zip if there are many zeros",
    "zip": "the zinb family",
    "hurdle_poisson": "the hurdle_negbin family",
    "binomial": "more covariates, or a beta-binomial likelihood",
}
_UNDERDISPERSED = "a hurdle family, or the binomial if the count has a ceiling"
_SHAPE = Cause("the shape of the distribution", "another family for this kind of response")
_SHAPES = {
    "negbin": Cause("the shape of the counts, such as extra zeros or a long tail", "zinb or hurdle_negbin")
}
_LINK = Cause("a wrong link or mislabelled outcomes", "another link")
_BENT = Cause("a mean that bends with the linear predictor", "a family with another link, or splines")


@dataclass(frozen=True, eq=False)
class Additions:
    """Terms that the first linear predictor may lack: products of two columns, then its square and cube."""

    model: Regression
    theta: Array
    left: Array
    right: Array

    @classmethod
    def of(cls, model: Model, theta: Array, left: Array, right: Array) -> "Additions | None":
        """From pairs of entries of theta, with `left` <= `right`."""
        if not isinstance(model, Regression):
            return None
        kept = (left >= model.encoder.designs[0].has_intercept) & (right < model.slices[0].stop)
        return cls(model, theta, left[kept], right[kept])

    def __len__(self) -> int:
        return len(self.left) + 2

    def scores(self, block: Block) -> tuple[Array, Array]:
        """Each row's scores for the additions, shape (m, n), and for theta, shape (k, n)."""
        terms = self.model.evaluate(self.theta[None], block, 1)
        return self._columns(block) * terms.slopes[0], terms.scores[0]

    def curvatures(self, block: Block) -> tuple[Array, Array]:
        """The gradients of the additions' summed scores in theta, shape (m, k), and in their own terms."""
        terms, columns = self.model.evaluate(self.theta[None], block), self._columns(block)
        second = terms.derivative(2)
        turned = [
            columns * weighted(second.get((0, j), np.zeros(1)), block.multiplier)
            for j in range(len(terms.designs))
        ]
        across = [each @ x.T for each, x in zip(turned, terms.designs, strict=True)]
        return np.hstack(across), np.vecdot(turned[0], columns)

    def cause(self, strengths: Array) -> Cause:
        """That of the strongest addition."""
        best = np.argmax(strengths * np.where(np.arange(len(self)) < len(self.left), 1, LINK_HANDICAP))
        if best >= len(self.left):
            return _LINK if self.model.family in BINARY else _BENT
        design = self.model.encoder.designs[0]
        pair = self.left[best], self.right[best]
        variables = {name for j in pair for c in design.recipes[j].codings for name in c.factor.variables}
        terms = list(variables if len(variables) == 1 else dict.fromkeys(design.names[j] for j in pair))
        if len(terms) == 2:
            return _mean(terms)
        return Cause(f"a missing curve in {terms[0]}", f"a power or spline in {terms[0]}")

    def _columns(self, block: Block) -> Array:
        x = self.model.designs(block)[0]
        predictor = self.theta[: len(x)] @ x
        return np.vstack([x[self.left] * x[self.right], predictor**2, predictor**2 * predictor])


def axis_names(model: Model) -> tuple[str, ...]:
    """The name of each entry of theta. An ordered model holds its first cutpoint as an intercept."""
    if not isinstance(model, Regression) or not model.family.cutpoint:
        return model.names
    return (*model.encoder.designs[0].names, *model.family.auxiliary)


def likely_cause(model: Model, first: int, second: int, is_excess: bool) -> Cause | None:
    """The usual reason why B is above A (or below it) for two parameters, with `first` <= `second`."""
    if not isinstance(model, Regression):
        return None
    family, names, end = model.family, axis_names(model), model.slices[0].stop
    start = int(model.encoder.designs[0].has_intercept)
    terms = list(dict.fromkeys(names[j] for j in (first, second) if start <= j < end))
    if second >= end and family.cutpoint:
        return Cause("effects that differ from one cutpoint to the next", "the multinomial family")
    if second >= end:
        return _shape(family.name, first >= end, is_excess) if names[second] in family.auxiliary else None
    if family in BINARY:
        return _mean(terms) if terms else _LINK
    if family.name in _OVERDISPERSED and not terms:
        if is_excess:
            return Cause("overdispersion", _OVERDISPERSED[family.name])
        return Cause("underdispersion", _UNDERDISPERSED)
    if not terms:  # an auxiliary parameter has already matched the spread
        return _SHAPES.get(family.name, _SHAPE) if family.auxiliary else None
    if family.parts[0][0]:
        return None
    if len(terms) == 2 or family.cutpoint:
        return _mean(terms)
    remedy = (
        "a logged response or the gamma family"
        if family.name == "gaussian"
        else "a Likelihood with such a spread"
    )
    return Cause(
        f"variance that changes with {terms[0]}, or a missing curve in it",
        f"{remedy}, or a square or spline in {terms[0]}",
    )


def _mean(terms: list[str]) -> Cause:
    if len(terms) == 2:
        return Cause(f"a missing interaction of {terms[0]} and {terms[1]}", "adding their product")
    return Cause(
        f"a missing curve in {terms[0]}, or an interaction with it",
        f"a square or spline in {terms[0]}, or its product with another term",
    )


def _shape(family: str, is_auxiliary_alone: bool, is_excess: bool) -> Cause:
    if family in ("gaussian", "tobit"):
        if not is_auxiliary_alone:
            return Cause("skewness of the errors", "a transformed response, or the gamma family")
        if is_excess:
            return Cause(
                "heavy tails or outliers", "a Student t likelihood, after a look at the largest residuals"
            )
        return Cause("light tails", "the beta family if the response is bounded, or a missing grouping")
    return _SHAPES.get(family, _SHAPE)
