"""The absorbed effects themselves."""

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.inference.absorbed.requirements import absorbed_model
from misspec.models.absorbed.projection import Grouping, Projection


def absorbed_effects(estimate: Estimate) -> dict[str, pd.DataFrame]:
    """The factor with most levels holds the constant. The others have mean zero over the rows."""
    if not estimate.absorbing:
        raise InferenceError("This fit has no absorbed effects. Fit it with absorb.")
    model, block = absorbed_model(estimate), estimate.sample.table
    groupings, k = model.panel(block).groupings, len(model.point(block).within)
    intercept = model.regression.basis[0, 1 : k + 1] @ model.theta[:k] if model.has_intercept else 0.0
    projection = Projection(groupings, np.ones(len(block)))
    coefficients = dict(
        projection.split(projection.coefficients([model.total_effects(block) + intercept])[0])
    )
    shares = np.array([sum(each.spread(coefficients[each]) for each in f) for f in projection.factors])
    means = shares[1:].mean(axis=1, keepdims=True)
    shares[0] += means.sum()
    shares[1:] -= means
    tables = {}
    for j, factor in enumerate(model.factors):
        grouping = model.grouping(block, j)
        share = shares[model.solved.index(j)] if j in model.solved else np.zeros(len(block))
        table = pd.DataFrame(_by_level(grouping, share), model.labels[j], ["effect", *factor.slopes])
        tables[factor.name] = table[grouping.tally() > 0]
    return tables


def _by_level(grouping: Grouping, values: Array) -> Array:
    """Each level's intercept and slopes, for values that they fit exactly."""
    sizes = np.maximum(grouping.tally(), 1)
    mean = grouping.tally(values) / sizes
    if not grouping.slopes:
        return mean[:, None]
    centres = np.array([grouping.tally(x) / sizes for x in grouping.slopes])
    centred = np.array(grouping.slopes) - centres[:, grouping.codes]
    products = np.array([[grouping.tally(x * z) for x in centred] for z in centred]).T
    slopes = np.matvec(np.linalg.pinv(products), np.array([grouping.tally(x * values) for x in centred]).T)
    return np.column_stack([mean - np.vecdot(slopes, centres.T), slopes])
