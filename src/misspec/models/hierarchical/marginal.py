"""The expected response of a row, averaged over its random effects.

They add a normal variable to the first predictor, whose variance is the sum of (z' f)^2 over the columns f of
F. Each z' f is a linear predictor. So the average is the mean of a regression with those further predictors.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import roots_hermitenorm

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.stream import STRETCH
from misspec.core.tolerances import AVERAGED_MEAN_ERROR
from misspec.errors import InferenceError
from misspec.models.hierarchical.model import Hierarchical
from misspec.models.regression.means import STEP_TRIAL_ROWS, Mean

MEAN_NODES = (1, 8, 16, 32, 64, 128, 256, 512, 1024)
"""The numbers of nodes that are tried in turn."""
FURTHEST_NODE = 16.0
"""In standard deviations. A log link needs as many as the effects have, and six more."""


def marginal_mean(model: Hierarchical, theta: Array, rows: Sample) -> Mean:
    regression, k = model.regression, model.n_fixed
    plain = replace(Mean.of(regression, theta[:k], rows), jacobian=np.eye(k, len(theta)))
    parts: list[tuple[str, int]] = []
    values, jacobians, end = [], [], k
    for term, factor in zip(model.structure.terms, model.structure.factors(theta[None, k:]), strict=True):
        start, end = end, end + len(term.free)
        for column in range(factor.value.shape[2]):
            parts.append((f"(effect {len(parts)}):", term.part))
            values.append(factor.value[0, :, column])
            jacobians.append(factor.first[0, ..., column].T @ np.eye(len(theta))[start:end])
    if not parts:
        return plain

    family, cut = regression.family, regression.slices[-1].stop
    places = slice(len(family.parts), len(family.parts) + len(parts))
    whole = np.concatenate([theta[:cut], *values, theta[cut:k]])
    jacobian = np.vstack([np.eye(len(theta))[:cut], *jacobians, np.eye(len(theta))[cut:k]])
    traits = family.traits
    if traits.require_mean:
        traits = replace(traits, require_mean=functools.partial(_without, traits.require_mean, places))

    def with_nodes(n_nodes: int) -> Mean:
        assert family.mean is not None
        mean = functools.partial(_averaged, family.mean, places, n_nodes)
        wider = replace(family, parts=(*family.parts, *parts), mean=mean, traits=traits)
        return Mean(replace(regression, family=wider), whole, {}, jacobian)

    def of_every_spread(block: Block) -> Block:
        spreads = np.square(with_nodes(1).on(block).predictors[places]).sum(axis=0)[0]
        return block.take(np.argsort(spreads)[np.linspace(0, len(block) - 1, STEP_TRIAL_ROWS, dtype=int)])

    trial = of_every_spread(join(rows.total(lambda block: [of_every_spread(block)], 16 * STRETCH)))

    @functools.cache
    def means(n_nodes: int) -> Array:
        tried = with_nodes(n_nodes).on(trial)
        return tried.value(tried.predictors)

    for fewer, more in itertools.pairwise(MEAN_NODES):
        if np.abs(means(fewer) - means(more)).max() <= AVERAGED_MEAN_ERROR * np.abs(means(more)).max():
            if fewer == 1:  # the mean is linear in the predictor
                return plain
            averaging = with_nodes(fewer).model
            assert isinstance(averaging, Model)
            return replace(Mean.of(averaging, whole, rows), jacobian=jacobian)
    raise InferenceError(
        "The random effects are too large for the expected response to be averaged over them. Predict for "
        "known groups, with conditional=True."
    )


def _without(function: Callable[..., Array | None], places: slice, *predictors: Array) -> None:
    function(*predictors[: places.start], *predictors[places.stop :])


def _averaged(
    mean: Callable[..., Array], places: slice, n_nodes: int, *predictors: Array, **columns: Array
) -> Array:
    first, *others = *predictors[: places.start], *predictors[places.stop :]
    spread = np.sqrt(sum(each**2 for each in predictors[places]))
    nodes, weights = normal_rule(n_nodes)
    values = (np.asarray(mean(first + node * spread, *others, **columns)) for node in nodes)
    return np.asarray(sum(map(np.multiply, weights, values, strict=True)))


@functools.cache
def normal_rule(n_nodes: int) -> tuple[Array, Array]:
    """Gauss and Hermite's, without the nodes that are too far out to count."""
    nodes, weights = roots_hermitenorm(n_nodes)
    is_kept = np.abs(nodes) < FURTHEST_NODE
    return nodes[is_kept], weights[is_kept] / weights.sum()
