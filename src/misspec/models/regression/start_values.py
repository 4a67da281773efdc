"""Where the search for a regression's estimate begins."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.products import column_sums, cross_product
from misspec.core.sample import Sample
from misspec.errors import DataError, listing

GUESS_ROWS = 5000
"""The start comes from about this many rows, and 50 more for each parameter."""


def start_values(model: Any, sample: Sample) -> Array:
    """Regress the family's guess of each predictor on its design. The model is a `Regression`."""
    family, block = model.family, sample.thinned(GUESS_ROWS + 50 * len(model.names)).table
    y, extras = block.columns["y"], {name: block.columns[name] for name in family.columns}
    if family.levels and not _level_counts(model, block).all():
        _require_every_level(model, sample)
    n_linear = len(family.parts) - len(family.traits.varying)
    guesses = list(family.guess(y, **extras))[:n_linear] if family.guess else [0.0] * n_linear
    theta = _regressed(model, block, guesses)
    if family.guess_auxiliary:
        linear = [value[0] for value in model.predictors(theta[None], block)[:n_linear]]
        auxiliary = np.ravel(family.guess_auxiliary(y, *linear, **extras))
        theta = _regressed(model, block, [*guesses, *auxiliary])
    if family.traits.least_squares and (len(block) < sample.n_rows or block.multiplier is not None):
        return _least_squares(model, sample, theta)
    return theta


def _regressed(model: Any, block: Block, targets: Sequence[Any]) -> Array:
    """The theta whose predictors, and then auxiliary parameters, are nearest these. The rest are 0."""
    theta, n_linear = np.zeros(len(model.names)), len(model.slices)
    offsets = [block.columns.get("offset", 0.0)] + [0.0] * n_linear
    for place, x, target, offset in zip(model.slices, model.stored(block), targets, offsets, strict=False):
        wanted = np.broadcast_to(target - offset, (1, len(block)))
        theta[place] = _solve(cross_product(x, x, np.ones((1, 1)))[0], column_sums(x, wanted)[0])
    if len(targets) > n_linear:
        theta[model.slices[-1].stop :] = targets[n_linear:]
    return theta


def _least_squares(model: Any, sample: Sample, rough: Array) -> Array:
    """Coefficients and log sigma in one pass. Starting from a rough fit keeps the squares from cancelling."""

    def sums(block: Block) -> tuple[Array, Array, Array]:
        (x,), weights = model.stored(block), block.multiplier
        residual = block.columns["y"] - model.predictors(rough[None], block)[0][0]
        pull = residual if weights is None else residual * weights
        products = cross_product(x, x, np.atleast_2d(1.0 if weights is None else weights))[0]
        return products, column_sums(x, pull[None])[0], residual @ pull

    products, pull, squares = sample.total(sums, model.hints.block_rows)
    step = _solve(products, pull)
    variance = max(squares - step @ pull, 1e-12 * squares) / sample.nobs
    return np.append(rough[:-1] + step, 0.5 * np.log(variance or 1.0))


def _solve(products: Array, right: Array) -> Array:
    """A rare level can be absent from the rows used, so `products` may be singular."""
    return np.linalg.solve(products + np.diag(1e-13 * np.diag(products) + 1e-300), right)


def _level_counts(model: Any, block: Block) -> Array:
    return np.bincount(block.columns["y"].astype(np.intp), minlength=len(model.family.levels))


def _require_every_level(model: Any, sample: Sample) -> None:
    counts = sample.total(lambda block: _level_counts(model, block), model.hints.block_rows)
    if empty := [repr(level) for level, count in zip(model.family.levels, counts, strict=True) if not count]:
        raise DataError(
            f"{model.encoder.formula.response.expr} is never {listing(empty)} in these rows, and an empty "
            "level has no estimate. Merge it with another level."
        )
