"""A log-likelihood that can only be called, such as one written in NumPy, differentiated numerically."""

import copy
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Response
from misspec.core.differences import central_difference
from misspec.core.model import Model, SolverHints, dense_batch_size
from misspec.core.sample import Sample
from misspec.core.terms import DenseTerms
from misspec.core.tolerances import DIFFERENCE_STEP, FLAT_NUMERICAL_EIGENVALUE, THIRD_DIFFERENCE_STEP
from misspec.errors import IdentificationError, LimitError, listing

MOST_HESSIAN_CELLS = 200_000_000
"""The limit on rows times parameters squared, since every row's Hessian is held."""


@dataclass(frozen=True, eq=False, repr=False)
class NumericalModel(Model):
    """Reads the block's row positions, and its column of responses."""

    source: Any
    """Has `loglikeobs(params)`, which gives every row's log-likelihood at once, and the responses `endog`."""
    column: str
    is_discrete: bool | None
    """Whether the likelihood is a probability mass, if that is known."""
    param_names: tuple[str, ...]
    params: Array
    """Near the maximum."""
    axes: Array

    @property
    def description(self) -> str:
        return f"{type(self.source).__name__}: {self.column}"

    @property
    def names(self) -> tuple[str, ...]:
        return self.param_names

    @property
    def basis(self) -> Array:
        return self.axes

    @property
    def hints(self) -> SolverHints:
        n_rows, k = len(self.source.endog), len(self.names)
        return SolverHints(
            rows_for=lambda batch: n_rows,
            batch_size=lambda rows: min(dense_batch_size(k, min(rows, n_rows)), 8),
        )

    @classmethod
    def around(
        cls, source: Any, is_discrete: bool | None, names: tuple[str, ...], params: Array, rows: Block
    ) -> Self:
        """The model in a basis where one step suits every direction, whatever the parameters' units."""
        if len(rows) * len(names) ** 2 > MOST_HESSIAN_CELLS:
            raise LimitError(
                f"Numerical derivatives of {len(names):,} parameters are limited to "
                f"{MOST_HESSIAN_CELLS // len(names) ** 2:,} rows. Write the model as an ms.Likelihood."
            )
        sizes = np.where(params == 0, 1.0, np.abs(params))
        (column,) = rows.columns
        model = cls(source, column, is_discrete, names, params, np.diag(sizes))
        with np.errstate(all="ignore"):
            for _ in range(2):
                model = replace(model, axes=model.axes * model._axis_scales(rows))
            return replace(model, axes=model.axes @ model._rotation(rows))

    def _axis_scales(self, rows: Block) -> Array:
        """Such that a unit step changes a typical row by about 1, and no row by very much more."""
        at, theta = self._on(rows), self.start(None)
        moved, scales = _moved(at, theta), []
        slopes = central_difference(moved, DIFFERENCE_STEP, order=2)
        bends = (moved(1) + moved(-1) - 2 * at(theta)) / DIFFERENCE_STEP**2
        for effect in slopes**2 + np.abs(bends):
            size = max(effect.mean(), effect.max() / 100)
            scales.append(1e-3 if not np.isfinite(size) else 1e6 if size < 1e-12 else size**-0.5)
        return np.array(scales)

    def _rotation(self, rows: Block) -> Array:
        """Stretches the directions in which correlated parameters trade off."""
        terms = self.evaluate(self.start(None)[None], rows)
        if not np.isfinite(hessian := terms.hessian()[0] / len(rows)).all():
            return np.eye(len(self.names))
        values, vectors = np.linalg.eigh(terms.outer()[0] / len(rows))
        curvatures = np.abs(np.sum(vectors * (hessian @ vectors), axis=0))
        if (
            flat := (values < FLAT_NUMERICAL_EIGENVALUE * values[-1]) & (curvatures < 1e-4 / len(rows) ** 0.5)
        ).any():
            involved = np.abs(vectors[:, flat]).max(axis=1) > 0.01
            raise IdentificationError(
                f"The model is not identified: the likelihood is flat in "
                f"{listing(itertools.compress(self.names, involved))}. Remove or fix a parameter."
            )
        stretched = vectors / np.sqrt(values + curvatures)
        steepest = np.abs(terms.traces(np.einsum("jm,lm->mjl", stretched, stretched)[None])[0]).max(axis=1)
        return stretched / np.sqrt(np.maximum(steepest / 100, 1))

    def start(self, sample: Sample | None) -> Array:
        return np.linalg.solve(self.basis, self.params)

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> DenseTerms:
        each = [self._derivatives(member, block, order) for member in theta]
        return DenseTerms(
            tuple(map(np.stack, zip(*each, strict=True))), functools.partial(self._third, theta, block)
        )

    def response(self, block: Block) -> Response | None:
        if self.is_discrete is None:
            return None
        return Response(
            self.column, block.columns[self.column], self.is_discrete, (self.column,), self.column
        )

    def _on(self, block: Block) -> Callable[[Array], Array]:
        """From theta to the block's log-likelihoods. Other responses than the fitted ones need a copy."""
        source, rows, responses = self.source, block.rows, block.columns[self.column]
        if not np.array_equal(responses, source.endog[rows]):
            source = copy.copy(source)
            for name, values in vars(self.source).items():
                if isinstance(values, np.ndarray) and values.shape[:1] == (len(self.source.endog),):
                    setattr(source, name, values[rows])
            source.endog, rows = responses, np.arange(len(rows))
        return lambda theta: np.asarray(source.loglikeobs(self.basis @ theta), dtype=float)[rows]

    def _derivatives(self, theta: Array, block: Block, order: int) -> list[Array]:
        """Central differences: of fourth order for the scores, and of second order for H_i."""
        at = self._on(block)
        centre, steps = at(theta), DIFFERENCE_STEP * np.eye(len(theta))
        if order == 0:
            return [centre]
        moved = _moved(at, theta)
        scores = central_difference(moved, DIFFERENCE_STEP)
        if order == 1:
            return [centre, scores]
        bends = moved(1) + moved(-1) - 2 * centre
        hessians = np.empty((len(theta), *scores.shape))
        np.einsum("jjn->jn", hessians)[:] = -bends / DIFFERENCE_STEP**2
        for j, m in itertools.combinations(range(len(theta)), 2):
            both = sum(at(theta + sign * (steps[j] + steps[m])) - centre for sign in (1, -1))
            hessians[j, m] = hessians[m, j] = (bends[j] + bends[m] - both) / (2 * DIFFERENCE_STEP**2)
        return [centre, scores, hessians]

    def _third(self, theta: Array, block: Block, weights: Array | None) -> Array:
        def along(step: Array) -> Array:
            return central_difference(
                lambda n: self.evaluate(theta + n * step, block).hessian(weights),
                THIRD_DIFFERENCE_STEP,
                order=2,
            )

        return np.stack([along(step) for step in THIRD_DIFFERENCE_STEP * np.eye(theta.shape[1])], axis=-1)


def _moved(at: Callable[[Array], Array], theta: Array) -> Callable[[int], Array]:
    """The rows' log-likelihoods at so many steps along each axis, shape (k, n)."""
    steps = DIFFERENCE_STEP * np.eye(len(theta))
    return functools.cache(lambda count: np.stack([at(theta + count * step) for step in steps]))
