"""The absorbed effects themselves. The factor with most levels holds the constant."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.tolerances import IDENTIFIED_EFFECT
from misspec.errors import InferenceError
from misspec.inference.absorbed.means import following
from misspec.inference.absorbed.noise import Noise, added_up, random_effects
from misspec.inference.absorbed.requirements import absorbed_model, in_memory
from misspec.inference.effects.averages import errors_and_dfs
from misspec.inference.estimates import Fitted
from misspec.inference.laws import critical_value
from misspec.models.absorbed.groupings import Grouping


def absorbed_effects(fit: Fitted) -> pd.DataFrame:
    if not fit.estimate.absorbing:
        raise InferenceError("This fit has no absorbed effects. Fit it with absorb.")
    fit = in_memory(fit)
    model, ways = absorbed_model(fit.estimate), Noise.each(fit)
    block, groupings = ways[0].block, ways[0].fitted_groupings
    k = len(model.point(block).within)

    # The user's design is the working one plus a constant, which the intercept's row of the basis gives.
    constant = np.zeros(len(model.theta))
    constant[:k] = model.regression.basis[0, 1 : k + 1] if model.has_intercept else 0.0
    lines = [
        model.total_effects(block) + constant @ model.theta,
        *(following(model, block) + constant[:, None]),
    ]
    values, *gradients = (_of_rows(ways[0], line) for line in lines)

    spreads = [way.spread(functools.partial(_read, way), _dfs(way)) for way in ways]
    on_theta = np.column_stack(gradients)
    errors, dfs = added_up(spreads).errors_and_dfs(on_theta, *errors_and_dfs(fit, on_theta))
    errors[~_is_identified(ways[0])] = np.nan
    margins = errors * critical_value(0.95, dfs)
    columns = {"estimate": values, "se": errors, "lower": values - margins, "upper": values + margins}

    terms, levels = list[str](), list[object]()
    for j in model.solved:
        name, labels = ":".join(model.factors[j].ids), model.labels[j]
        if isinstance(labels, pd.MultiIndex):
            labels = pd.Index([":".join(map(str, each)) for each in labels])
        for term in (name, *(f"{name}[{slope}]" for slope in model.factors[j].slopes)):
            terms += [term] * len(labels)
            levels += list(labels)
    table = pd.DataFrame(columns, pd.MultiIndex.from_arrays([terms, levels], names=["term", "level"]))
    return table[np.concatenate([np.tile(each.tally() > 0, 1 + len(each.slopes)) for each in groupings])]


def _dfs(noise: Noise) -> Array:
    each = enumerate(noise.fitted_groupings)
    return np.concatenate([np.tile(noise.level_dfs(j), 1 + len(own.slopes)) for j, own in each])


def _of_rows(noise: Noise, totals: Array) -> Array:
    """The effects that add up to these values of the rows."""
    return _read(noise, noise.projection.coefficients([totals * noise.projection.weights])[0])


def _read(noise: Noise, coefficients: Array) -> Array:
    own = dict(noise.projection.split(coefficients))
    shares = [
        np.sum([each.spread(own[each]) for each in factor], axis=0) for factor in noise.projection.factors
    ]
    return _normalised(noise.fitted_groupings, shares)


def _normalised(groupings: Sequence[Grouping], shares: Sequence[Array]) -> Array:
    """From what each factor adds to each row. All but the first get a mean of zero over the rows."""
    means = [share.mean() for share in shares[1:]]
    moves = zip(groupings, shares, [-sum(means), *means], strict=True)
    return np.concatenate([_by_level(grouping, share - move).T.ravel() for grouping, share, move in moves])


def _is_identified(noise: Noise) -> Array:
    """An effect is not if it can trade with another, as where no rows link two sets of levels."""
    groupings, rng = noise.fitted_groupings, np.random.default_rng(0)
    shares = [random_effects(grouping, rng) for grouping in groupings]
    given, found = _normalised(groupings, shares), _of_rows(noise, np.sum(shares, axis=0))
    # An intercept is huge if its slope's variable is far from zero, as a year is, but trades only by about 1.
    most = [np.repeat([1.0] + [np.inf] * len(each.slopes), each.n_levels) for each in groupings]
    return np.abs(given - found) <= IDENTIFIED_EFFECT * np.minimum(np.abs(found), np.concatenate(most))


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
