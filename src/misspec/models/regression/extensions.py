"""Why a regression is wrong: a term that its mean lacks, or what a departure of B from A usually means."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Cause
from misspec.core.terms import weighted
from misspec.formula.design import Design
from misspec.models.families.family import Family
from misspec.models.index_terms import IndexTerms

LINK_HANDICAP = 0.95
"""With one covariate, a wrong link and a missing square look the same. The square is the simpler."""


@dataclass(frozen=True, eq=False)
class RegressionExtensions:
    """Terms that the first linear predictor may lack: products of two columns, then its square and cube."""

    family: Family
    design: Design
    """That of the first linear predictor."""
    names: tuple[str, ...]
    evaluate: Callable[[Array, Block, int], IndexTerms]
    theta: Array
    left: Array
    right: Array

    def __len__(self) -> int:
        return len(self.left) + 2

    @property
    def axis_names(self) -> tuple[str, ...]:
        """An ordered model holds its first cutpoint as an intercept."""
        return (*self.design.names, *self.family.auxiliary) if self.family.cutpoint else self.names

    def scores(self, block: Block) -> tuple[Array, Array]:
        terms = self.evaluate(self.theta[None], block, 1)
        return self._columns(terms.designs[0]) * terms.slopes[0], terms.scores[0]

    def curvatures(self, block: Block) -> tuple[Array, Array]:
        terms = self.evaluate(self.theta[None], block, 2)
        columns, second = self._columns(terms.designs[0]), terms.derivative(2)
        turned = [
            columns * weighted(second.get((0, j), np.zeros(1)), block.multiplier)
            for j in range(len(terms.designs))
        ]
        across = [each @ x.T for each, x in zip(turned, terms.designs, strict=True)]
        return np.hstack(across), np.vecdot(turned[0], columns)

    def _columns(self, x: Array) -> Array:
        predictor = self.theta[: len(x)] @ x
        return np.vstack([x[self.left] * x[self.right], predictor**2, predictor**2 * predictor])

    def missing_term(self, strengths: Array) -> Cause:
        handicaps: Array = np.where(np.arange(len(self)) < len(self.left), 1, LINK_HANDICAP)
        best = np.argmax(strengths * handicaps)
        if best >= len(self.left):
            return self.family.traits.faults.link
        design, pair = self.design, (self.left[best], self.right[best])
        variables = {name for j in pair for c in design.recipes[j].codings for name in c.factor.variables}
        terms = list(variables if len(variables) == 1 else dict.fromkeys(design.names[j] for j in pair))
        if len(terms) == 2:
            return _interaction(*terms)
        return Cause(f"a missing curve in {terms[0]}", f"a power or spline in {terms[0]}")

    def usual_cause(self, first: int, second: int, is_excess: bool) -> Cause | None:
        family, faults, names = self.family, self.family.traits.faults, self.axis_names
        end = len(self.design.names)
        if second >= end:
            tails = faults.heavy_tails if is_excess else faults.light_tails
            cause = tails if first >= end else faults.skew
            return (cause or faults.shape) if names[second] in family.auxiliary else None
        terms = list(dict.fromkeys(names[j] for j in (first, second) if j >= self.design.has_intercept))
        if not terms:
            cause = faults.more_spread if is_excess else faults.less_spread
            # An auxiliary parameter has already matched the spread, which leaves the shape.
            return (cause or faults.shape) if family.auxiliary else cause
        if family.parts[0][0]:  # a prefix, so the terms are those of one level among several
            return None
        if len(terms) == 2:
            return _interaction(*terms)
        (term,) = terms
        curve = f"a square or spline in {term}"
        if faults.changing_spread is None:
            name = f"a missing curve in {term}, or an interaction with it"
            return Cause(name, f"{curve}, or its product with another term")
        name = f"variance that changes with {term}, or a missing curve in it"
        return Cause(name, f"{faults.changing_spread}, or {curve}")


def _interaction(first: str, second: str) -> Cause:
    return Cause(f"a missing interaction of {first} and {second}", "adding their product")
