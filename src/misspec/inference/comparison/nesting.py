"""Find whether one model lies inside the other.

A way to write the smaller model's parameters as the larger's is proposed, from the designs or from the
names. It is accepted only if the two likelihoods then agree in every row.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasLinearPredictors, HasSearchForm, HasSettings, LinearForm
from misspec.core.matrices import unit_scale
from misspec.core.products import gram
from misspec.core.tolerances import FLAT_EIGENVALUE, IN_SPAN, LOGLIK_ROUNDING
from misspec.errors import SpecificationError, listing
from misspec.inference.comparison.mixtures import imitation, is_unidentified
from misspec.inference.comparison.pair import Pair
from misspec.inference.comparison.rivals import Rival, Rivals, differences_and_scores, rows_for
from misspec.inference.hypotheses.quantities import restrictions
from misspec.inference.hypotheses.wald import independent_rows

Total = Callable[[Callable[[Block], Any]], Any]


@dataclass(frozen=True, eq=False)
class Nesting:
    larger: int
    """0 or 1."""
    restriction: Array | None = None
    """H, such that H theta is constant in the smaller model, if it is known."""
    on_boundary: bool = False
    is_unidentified: bool = False
    """Whether many values of the larger's parameters give the smaller, as with a mixture's spare class."""


@dataclass(frozen=True, eq=False)
class _Embedding:
    """The larger model at `matrix @ theta + shift` should be the smaller one at theta."""

    matrix: Array
    shift: Array


def find_nesting(pair: Pair, declared: bool | str | None) -> Nesting | None:
    sizes = [len(rival.theta) for rival in pair.rivals]
    if declared is False or (declared is None and sizes[0] == sizes[1]):
        return None
    if sizes[0] == sizes[1]:
        raise SpecificationError(
            f"Both models have {sizes[0]} parameters, so neither is a restriction of the other. Remove "
            "nested."
        )
    larger = int(sizes[1] > sizes[0])
    if declared == "boundary":
        return Nesting(larger, on_boundary=True)
    if isinstance(declared, str):
        return Nesting(larger, _stated_restriction(pair, larger, declared))
    with np.errstate(all="ignore"):
        found = _detected(pair, larger)
    return found or (Nesting(larger) if declared else None)


def estimated_restriction(pair: Pair, larger: int) -> Array:
    """Under the null, the smaller model's scores are combinations of the larger's. Those leave H out."""
    rivals = _larger_first(pair, larger)
    k = len(rivals[0].theta)
    products = pair.sample.total(
        lambda block: gram(differences_and_scores(rivals, block)[1:], block.multiplier), rows_for(rivals)
    )
    return _complement(pair, larger, _solved(products[:k, :k], products[:k, k:]))


def _stated_restriction(pair: Pair, larger: int, hypothesis: str) -> Array:
    fit = pair.fits[larger]
    tested = restrictions(fit, hypothesis)
    if np.any(tested.on_bound):
        raise SpecificationError(
            f"nested restricts {listing(tested.held)}, which the larger model has on a bound. "
            'Pass nested="boundary".'
        )
    contrasts, _ = independent_rows(fit, tested)
    if len(contrasts) != (extra := len(fit.estimate.theta) - len(pair.fits[1 - larger].estimate.theta)):
        raise SpecificationError(
            f"nested must hold one restriction for each of the larger model's {extra} further parameters, "
            f"but {hypothesis!r} holds {len(contrasts)}."
        )
    return contrasts @ fit.estimate.basis


def _detected(pair: Pair, larger: int) -> Nesting | None:
    rivals = large, small = _larger_first(pair, larger)

    def in_subsample(function: Callable[[Block], Any]) -> Any:
        return function(pair.subsample)

    def in_full(function: Callable[[Block], Any]) -> Any:
        return pair.sample.total(function, rows_for(rivals))

    totals = [in_subsample] if len(pair.subsample) == pair.sample.n_rows else [in_subsample, in_full]
    outer, inner = (
        _form(rival, pair.subsample) if isinstance(rival.model, HasLinearPredictors) else None
        for rival in rivals
    )

    def proposals() -> Iterator[_Embedding]:
        if spanned is not None and inner is not None:
            yield _with_same(spanned, inner.random, large, small)
        if set(small.model.names) <= set(large.model.names):
            yield _by_names(large, small)

    spanned = None
    if outer is not None and inner is not None and len(inner.designs) <= len(outer.designs):
        if inner.law in outer.limits and inner.random <= outer.random and not pair.has_jacobian:
            shared = {*outer.prefixes, *inner.prefixes}
            outer_names, inner_names = (_form(rival, pair.subsample, shared).prefixes for rival in rivals)
            places = [outer_names.index(prefix) for prefix in inner_names if prefix in outer_names]
            has_all = len(places) == len(inner_names)
            if has_all and all(_by_designs(rivals, total, places, shared) for total in totals):
                return Nesting(larger, on_boundary=True)
        count = min(len(_form(small, pair.subsample, outer.prefixes).designs), len(outer.designs))
        for total in totals:
            if (spanned := _by_designs(rivals, total, range(count), outer.prefixes)) is None:
                break

    if pair.fits[larger].estimate.absorbing:  # then the laws are the same, and the designs decide
        return None if spanned is None else Nesting(larger, _complement(pair, larger, spanned.matrix))
    theta = _beside_the_estimate(pair, 1 - larger)
    for embedding in proposals():
        point = embedding.matrix @ theta + embedding.shift
        if all(_agree(rivals, point, theta, total) for total in totals):
            if _is_irregular(large, point, pair.subsample, in_full):
                return Nesting(larger, None, True, is_unidentified(large, point, pair.subsample))
            return Nesting(larger, _complement(pair, larger, embedding.matrix))
    match = imitation(large, small, theta, pair.subsample) if outer is None else None
    if match is not None and is_unidentified(large, match, pair.subsample):
        return Nesting(larger, on_boundary=True, is_unidentified=True)
    return None


def _by_designs(
    rivals: Rivals, total: Total, places: Sequence[int], prefixes: Collection[str] = ()
) -> _Embedding | None:
    """Regress the smaller model's designs, and the gap between offsets, on the larger's at these places."""

    def cross_products(block: Block) -> tuple[tuple[Array, Array, Array], ...]:
        outer, inner = (_form(rival, block, prefixes) for rival in rivals)
        gap = np.zeros(inner.designs[0].shape[1])
        gap += (0 if inner.offset is None else inner.offset) - (0 if outer.offset is None else outer.offset)
        targets = [np.vstack([design, gap * (j == 0)]) for j, design in enumerate(inner.designs)]
        designs = [outer.designs[place] for place in places]
        return tuple((gram(x), x @ z.T, np.vecdot(z, z)) for x, z in zip(designs, targets, strict=False))

    large, small = (len(rival.theta) for rival in rivals)
    matrix, shift, row, column = np.zeros((large, small)), np.zeros(large), 0, 0
    for own, cross, squares in total(cross_products):
        solution = _solved(own, cross)
        if (squares - np.vecdot(solution.T, cross.T) > IN_SPAN * squares + 1e-18).any():
            return None
        rows, columns = slice(row, row := row + len(own)), slice(column, column := column + len(squares) - 1)
        matrix[rows, columns], shift[rows] = solution[:, :-1], solution[:, -1]
    if 0 < small - column <= large - row:  # what is left, such as a dispersion, should carry over
        matrix[row : row + small - column, column:] = np.eye(small - column)
    return _Embedding(matrix, shift)


def _with_same(embedding: _Embedding, names: Collection[str], large: Rival, small: Rival) -> _Embedding:
    """These parameters, which the basis leaves alone, carry over by name."""
    matrix = embedding.matrix.copy()
    for name in names:
        matrix[:, small.model.names.index(name)] = [name == other for other in large.model.names]
    return replace(embedding, matrix=matrix)


def _by_names(large: Rival, small: Rival) -> _Embedding:
    """Parameters of one name are the same, and the others are 0 unless the smaller model fixes them."""
    names = large.model.names
    fixed = small.model.fixed if isinstance(small.model, HasSettings) else {}
    same = np.array([[name == other for other in small.model.names] for name in names], dtype=float)
    held = np.array([0.0 if name in small.model.names else fixed.get(name, 0.0) for name in names])
    solution = np.linalg.solve(large.model.basis, np.column_stack([same @ small.model.basis, held]))
    return _Embedding(solution[:, :-1], solution[:, -1])


def _beside_the_estimate(pair: Pair, which: int) -> Array:
    """A point of no special kind, as an estimate can be exactly zero in a balanced design."""
    estimate = pair.fits[which].estimate
    reach = 0.1 * np.sqrt(estimate.row_unit)
    step = reach * estimate.inverse_root @ np.random.default_rng(0).standard_normal(len(estimate.theta))
    lower, upper = estimate.model.bounds or (-np.inf, np.inf)
    return estimate.theta + np.clip(step, (lower - estimate.theta) / 2, (upper - estimate.theta) / 2)


def _agree(rivals: Rivals, point: Array, theta: Array, total: Total) -> bool:
    """Two approximations of one likelihood agree only if they are equally fine."""
    models = [each.model.roughest if isinstance(each.model, HasSearchForm) else each.model for each in rivals]

    def n_unequal(block: Block) -> int:
        own, other = (
            model.evaluate(at[None], rival.own(block), 0).loglik + rival.log_jacobian(block)
            for model, rival, at in zip(models, rivals, (point, theta), strict=True)
        )
        rounding = LOGLIK_ROUNDING * min(np.abs(own).mean(), 1)
        return int(np.count_nonzero(~np.isclose(own, other, LOGLIK_ROUNDING, rounding)))

    return bool(total(n_unequal) == 0)


def _is_irregular(large: Rival, point: Array, subsample: Block, in_full: Total) -> bool:
    """Whether the point is on a bound, or some parameter has no effect there."""
    lower, upper = large.model.bounds or (-np.inf, np.inf)
    if ((point <= lower) | (point >= upper)).any():
        return True

    def effects(block: Block) -> Array:
        return np.abs(large.model.evaluate(point[None], large.own(block), 1).scores[0]).sum(axis=1)

    return not (effects(subsample) > 0).all() and not (in_full(effects) > 0).all()


def _complement(pair: Pair, larger: int, matrix: Array) -> Array:
    """The rows H with H `matrix` = 0."""
    estimate = pair.fits[larger].estimate
    whitening = estimate.inverse_root.T @ estimate.hessian
    return np.linalg.qr(whitening @ matrix, mode="complete").Q[:, matrix.shape[1] :].T @ whitening


def _solved(products: Array, cross: Array) -> Array:
    scale = unit_scale(products)[:, None]
    return scale * np.linalg.lstsq(products * scale * scale.T, cross * scale, rcond=FLAT_EIGENVALUE)[0]


def _form(rival: Rival, block: Block, prefixes: Collection[str] = ()) -> LinearForm:
    """A constant dispersion that has one of these prefixes counts as a design with only an intercept."""
    assert isinstance(rival.model, HasLinearPredictors)
    form = rival.model.linear_form(rival.own(block))
    constants = [f"{name}:" for name in rival.model.dispersions if f"{name}:" in prefixes]
    intercepts = [np.ones((1, form.designs[0].shape[1])) for _ in constants]
    return replace(form, designs=[*form.designs, *intercepts], prefixes=[*form.prefixes, *constants])


def _larger_first(pair: Pair, larger: int) -> Rivals:
    return pair.rivals[larger], pair.rivals[1 - larger]
