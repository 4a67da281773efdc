"""Each group's own effects: their posterior means, and how uncertain those are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasGroups
from misspec.core.differences import central_difference
from misspec.core.sample import GROUP_CODE
from misspec.core.tolerances import DIFFERENCE_STEP
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.inference.estimates import Fitted
from misspec.inference.laws import critical_value
from misspec.models.hierarchical.groups import LEVELS
from misspec.models.hierarchical.integrated import Integrated
from misspec.models.hierarchical.model import Hierarchical
from misspec.models.likelihood.random import RandomLikelihood
from misspec.result import Plottable


class Posteriors(NamedTuple):
    """Of one level's U groups: their q effects, with those of outer levels, in the working basis."""

    codes: Array
    means: Array
    """Shape (U, q)."""
    covariances: Array
    """Shape (U, q, q), given theta."""


@dataclass(frozen=True, eq=False, repr=False)
class GroupEffects(Plottable):
    """How far each group lies from the average: the mean of its effects, given its rows.

    These rest on the model, since no covariance is robust for a single group. The errors include those of the
    estimated parameters.
    """

    model: str
    table: pd.DataFrame
    """The "estimate", "se", and a 95% interval from "lower" to "upper", by "effect" and "group".

    For a `Likelihood` these are on the scale where the effects are normal, and "value" is the group's own
    parameter at that estimate.
    """

    view = "hierarchical"
    exported = ("model", "table")


def group_effects(fit: Fitted) -> GroupEffects:
    model = integrated_model(fit)
    basis, tables = model.structure.basis, {}
    for level, (found, gradients) in enumerate(with_gradients(fit.estimate, lambda level: level.means)):
        given_theta = np.vecdot(basis @ found.covariances, basis)
        of_theta = fit.covariance.variances((basis @ gradients).reshape(-1, gradients.shape[2]))
        errors = np.sqrt(given_theta + np.maximum(of_theta, 0).reshape(given_theta.shape))
        values, margins = found.means @ basis.T, errors * critical_value(0.95, fit.covariance.df.nominal)
        columns = {"estimate": values, "se": errors, "lower": values - margins, "upper": values + margins}
        if isinstance(model, RandomLikelihood):
            columns["value"] = model.with_effects(fit.estimate.theta, values)[:, model.random]
        labels = model.labels[level][found.codes]
        for j in np.flatnonzero(model.structure.levels == level):
            tables[model.structure.effects[j]] = pd.DataFrame(
                {name: each[:, j] for name, each in columns.items()}, labels
            )
    return GroupEffects(fit.model, pd.concat(tables, names=["effect", "group"]))


def integrated_model(fit: Fitted) -> Integrated:
    if not isinstance(model := fit.estimate.model, Integrated):
        raise InferenceError(
            f"{fit.model} has no random effects. Add them to a formula, as in (1 | g), or give a Likelihood "
            "random=."
        )
    return model


def hierarchical_model(fit: Fitted) -> Hierarchical:
    if not isinstance(model := integrated_model(fit), Hierarchical):
        raise InferenceError(
            f"{fit.model} gives only the likelihood of whole groups, so its rows have no residuals or "
            "expected response. Use check to test it, group_effects for each group's parameters, and delta "
            "for any function of the estimates."
        )
    return model


def posteriors(estimate: Estimate) -> list[Posteriors]:
    """For each level from the outermost, in the order of the groups' codes."""
    model, theta = estimate.model, estimate.theta
    assert isinstance(model, Integrated)

    def of_block(block: Block) -> list[list[tuple[Array, Array, Array]]]:
        return [model.integral(theta[None], block).effects()]

    found = []
    for pieces in zip(*estimate.sample.total(of_block, model.hints.block_rows), strict=True):
        codes, means, covariances = map(np.concatenate, zip(*pieces, strict=True))
        order = np.argsort(codes)
        found.append(Posteriors(codes[order], means[order], covariances[order]))
    return found


def parents_of(estimate: Estimate) -> Iterator[Array]:
    """For each level's groups, in that order, their places in the level above. The outermost have 0."""
    model = estimate.model

    def of_innermost(groups: Block) -> list[Array]:
        if not isinstance(model, HasGroups):
            return [groups.columns[GROUP_CODE][:, None]]
        codes = model.rows(groups).columns[LEVELS]
        return [codes[np.unique(codes[:, -1], return_index=True)[1]]]

    codes = np.concatenate(estimate.sample.total(of_innermost, model.hints.block_rows))
    above = np.zeros(len(codes), dtype=int)
    for level in codes.T:
        _, first, own = np.unique(level, return_index=True, return_inverse=True)
        yield above[first]
        above = own


def on_outer_effects(covariances: Array, is_outer: Array) -> Array:
    """The slopes (U, q, q) of the regression of each group's effects on those of its outer levels."""
    slopes, cross = np.zeros_like(covariances), covariances[:, :, is_outer]
    slopes[:, :, is_outer] = cross @ np.linalg.pinv(cross[:, is_outer])
    return slopes


def with_gradients(
    estimate: Estimate, summary: Callable[[Posteriors], Array]
) -> Iterator[tuple[Posteriors, Array]]:
    """Each level's `posteriors`, with the gradients of a summary of them in theta: shape (U, ..., k)."""
    theta = estimate.theta
    lower, upper = estimate.model.bounds or (-np.inf, np.inf)
    below, above, errors = theta - lower, upper - theta, estimate.hessian.diagonal() ** -0.5
    room: Array = np.minimum(below, above)
    reach = np.minimum(errors, room)

    def along(j: int) -> Array:
        move = DIFFERENCE_STEP * reach * (np.arange(len(theta)) == j)

        def summaries(n: int) -> Array:
            return np.concatenate(
                [summary(each) for each in posteriors(replace(estimate, theta=theta + n * move))]
            )

        return central_difference(summaries, move[j], 2)

    levels, gradients = posteriors(estimate), np.stack([along(j) for j in range(len(theta))], axis=-1)
    ends = np.cumsum([len(level.codes) for level in levels])
    return zip(levels, np.split(gradients, ends[:-1]), strict=True)
