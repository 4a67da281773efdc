"""The regression that `check` tests: one whose residuals have the spread that the effects took from them.

A fitted effect leaves a row of leverage h with 1 - h of its variance. That is exact in a normal regression,
and in a Poisson regression given each level's total. So each residual is divided by sqrt(1 - h), and the
effects are then taken as known, which errs on the side of caution.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import Model, SolverHints
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.core.tolerances import FULL_LEVERAGE
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.estimation.sums import loglik_sums
from misspec.inference.absorbed.requirements import absorbed_model, in_independent_units, require_unbiased
from misspec.models.absorbed.model import Absorbed

_REMEDY = "The robust errors do not depend on the test."
_NOTE = (
    "The residuals are rescaled for the absorbed effects as if the rows of a level were independent, so "
    "serial correlation can also cause a rejection."
)


@dataclass(frozen=True, eq=False, repr=False)
class Restored(Model):
    absorbed: Absorbed

    @property
    def description(self) -> str:
        return self.absorbed.description

    @property
    def names(self) -> tuple[str, ...]:
        return self.absorbed.names

    @property
    def basis(self) -> Array:
        return self.absorbed.basis

    @functools.cached_property
    def hints(self) -> SolverHints:
        return replace(self.absorbed.regression.hints, step_limits=self.absorbed.hints.step_limits)

    def start(self, sample: Sample) -> Array:
        return self.absorbed.theta

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> Terms:
        point = self.absorbed.point(block)
        k = len(point.within)
        linear = point.predictor + (theta - point.theta)[:, :k] @ point.within
        designs = [point.within, *[np.ones((1, len(block)))] * len(point.auxiliary)]
        return self.absorbed.family.terms(
            designs, block.column("y"), [linear, *theta.T[k:, :, None]], {}, order
        )


def restored(estimate: Estimate) -> Estimate:
    require_unbiased(estimate, "a misspecification test", _REMEDY)
    if estimate.sample.sampling.weights or estimate.sample.sampling.is_serial:
        raise InferenceError(f"With absorbed effects, the test takes neither weights nor HAC. {_REMEDY}")
    model, sample = absorbed_model(estimate), in_independent_units(estimate, "The test", _REMEDY).sample
    block, theta = sample.table, estimate.theta.copy()
    point, family = model.point(block), model.family
    projection = model.panel(block).projection(point.density(family, block, 2))
    if not projection.has_exact_leverages:
        raise InferenceError(
            f"The test needs each row's leverage, and two factors have too many levels for that. {_REMEDY}"
        )
    assert family.mean is not None
    mean, left = family.mean(point.predictor, *point.auxiliary), 1 - projection.exact_leverages(block.counts)
    kept = np.flatnonzero(left > FULL_LEVERAGE)
    residuals = (block.columns["y"] - mean)[kept] / np.sqrt(left[kept])
    block = block.take(kept)
    if family.traits.least_squares:
        theta[-1] = np.log(np.average(residuals**2, weights=block.counts)) / 2
    sample = sample.map(lambda _: replace(block, columns={**block.columns, "y": mean[kept] + residuals}))
    hessian = loglik_sums(tested := Restored(model), sample, theta[None]).hessian[0]
    return replace(estimate, model=tested, sample=sample, theta=theta, hessian=hessian, notes=(_NOTE,))
