"""Where the search for a regression's estimate begins."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.products import Stored, column_sums, cross_product
from misspec.core.sample import Sample
from misspec.core.terms import weighted
from misspec.core.tolerances import FLAT_EIGENVALUE, LEAST_DIVISOR, RECOMPUTED_ROUNDING
from misspec.models.families.family import Family

PLAIN_SIZE = 10.0
"""For a response within this factor of 1, a start of zero serves, and saves a search and its compile."""
SPREAD_POWERS = (1, -1, 2, -2)
"""A parameter may be the log of a scale, a rate, a variance or a precision."""
REWEIGHTINGS = 3
"""How often a resistant fit is weighted by its residuals."""
FAR_RESIDUAL = 3.0
"""In median absolute residuals. Fits that are nearer than this in every row lead to the same maximum."""


def guessed_start(
    family: Family, designs: Sequence[Stored], block: Block, loglik: Callable[[Array], float]
) -> Array:
    """Regress the family's guess of each predictor on its design.

    What a user's family leaves unsaid is tried in the usual forms, and the highest `loglik` decides.
    """
    y, extras = block.columns["y"], {name: block.columns[name] for name in family.columns}
    offsets = [block.columns.get("offset", 0.0)] + [0.0] * (len(designs) - 1)
    n_linear = len(designs) - len(family.traits.varying)
    n_auxiliary = len(family.traits.varying) + len(family.auxiliary)
    is_searched = family.traits.uses_jax and (y.std() < 1 / PLAIN_SIZE or np.abs(y).mean() > PLAIN_SIZE)

    def coefficients(j: int, target: Any) -> Array:
        if j >= len(designs):
            return np.atleast_1d(target)
        x, target = designs[j], np.broadcast_to(target - offsets[j], (1, len(y)))
        return _solve(cross_product(x, x, np.ones((1, 1)))[0], column_sums(x, target)[0])

    def starts_near(guesses: Sequence[Any]) -> Iterator[Array]:
        """The guesses' own, and then with each predictor that has none in turn as the residuals' spread."""
        pieces = [coefficients(j, guesses[j]) for j in range(n_linear)]
        linear = [(piece[None] @ designs[j])[0] + offsets[j] for j, piece in enumerate(pieces)]
        auxiliary = family.guess_auxiliary(y, *linear, **extras) if family.guess_auxiliary else 0.0
        for j, value in enumerate(auxiliary * np.ones(n_auxiliary), n_linear):
            pieces.append(coefficients(j, value))
        yield np.concatenate(pieces)

        log_spread = np.log(np.std(guesses[0] - linear[0]) or 1.0)
        for j in range(n_linear if family.guess else 1, n_linear if family.guess_auxiliary else len(pieces)):
            for power in SPREAD_POWERS:
                yield np.concatenate([*pieces[:j], coefficients(j, power * log_spread), *pieces[j + 1 :]])

    choices = [family.guess(y, **extras)] if family.guess else ([x] + [0.0] * n_linear for x in _links(y))
    starts = (start for guesses in choices for start in starts_near(guesses))
    if not is_searched:
        return next(starts)
    with np.errstate(all="ignore"):
        return max(starts, key=lambda start: np.nan_to_num(loglik(start), nan=-np.inf, posinf=-np.inf))


def resistant_starts(family: Family, designs: Sequence[Stored], block: Block, usual: Array) -> list[Array]:
    """A start that rows of high leverage cannot pull, unless the `usual` coefficients are near it anyway."""
    assert family.guess is not None
    x, y, offset = designs[0], block.columns["y"], block.columns.get("offset", 0.0)
    target, weights = family.guess(y - offset)[0], _central_weights(np.asarray(x))
    for _ in range(1 + REWEIGHTINGS):
        weights = weighted(weights, block.multiplier)[None]
        coefficients = _solve(cross_product(x, x, weights)[0], column_sums(x, weights * target)[0])
        target, centre = y - offset, (coefficients[None] @ x)[0]
        distance = np.abs(target - centre)
        if not (far := FAR_RESIDUAL * np.median(distance)):
            return []
        weights = (1 + (distance / far) ** 2) ** -2
    if np.abs(centre - (usual[None] @ x)[0]).max() < far:
        return []
    return [guessed_start(replace(family, guess=lambda _: [centre + offset]), designs, block, lambda _: 0.0)]


def _central_weights(design: Array) -> Array:
    """1 for the half of the rows nearest the columns' medians. None is 0, so a rare level keeps its rows."""
    deviations = np.abs(design - np.median(design, axis=1, keepdims=True))
    spreads = np.median(deviations, axis=1)
    varies = spreads > RECOMPUTED_ROUNDING * deviations.max(axis=1)
    squares = np.sum((deviations[varies] / spreads[varies, None]) ** 2, axis=0)
    return np.maximum(squares / (np.median(squares) or 1.0), 1) ** -4


def _links(y: Array) -> list[Any]:
    """What the first predictor may be near: zero, the response, or its log."""
    links = [0.0, y]
    if y.min() >= 0 and y.any():
        links.append(np.log((y + y.mean()) / 2))
    return links


def least_squares(
    stored: Callable[[Block], list[Stored]], sample: Sample, rough: Array, block_rows: int
) -> Array:
    """Coefficients and log sigma in one pass. Starting from a rough fit keeps the squares from cancelling."""

    def sums(block: Block) -> tuple[Array, Array, Array]:
        (x,), weights = stored(block), block.multiplier
        residual = block.columns["y"] - (rough[None, :-1] @ x)[0]
        if "offset" in block.columns:
            residual -= block.columns["offset"]
        pull = residual if weights is None else residual * weights
        products = cross_product(x, x, np.atleast_2d(1.0 if weights is None else weights))[0]
        return products, column_sums(x, pull[None])[0], residual @ pull

    products, pull, squares = sample.total(sums, block_rows)
    step = _solve(products, pull)
    variance = max(squares - step @ pull, RECOMPUTED_ROUNDING * squares) / sample.nobs
    return np.append(rough[:-1] + step, 0.5 * np.log(variance or 1.0))


def _solve(products: Array, right: Array) -> Array:
    """A rare level can be absent from the rows used, so `products` may be singular."""
    return np.linalg.solve(products + np.diag(FLAT_EIGENVALUE * np.diag(products) + LEAST_DIVISOR), right)
