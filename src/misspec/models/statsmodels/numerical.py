"""A statsmodels likelihood that is no regression of ours, differentiated numerically."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Response
from misspec.core.model import Model, SolverHints, dense_batch_size
from misspec.core.sample import Sample
from misspec.core.terms import DenseTerms
from misspec.core.tolerances import FLAT_NUMERICAL_EIGENVALUE
from misspec.errors import IdentificationError, listing
from misspec.models.differences import axis_scales, differenced, require_room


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
        require_room(len(rows), len(names), "Numerical derivatives", "Write the model as an ms.Likelihood.")
        sizes = np.where(params == 0, 1.0, np.abs(params))
        (column,) = rows.columns
        model = cls(source, column, is_discrete, names, params, np.diag(sizes))
        with np.errstate(all="ignore"):
            for _ in range(2):
                scales = axis_scales(model._on(rows), model.start(None), np.eye(len(names)))
                model = replace(model, axes=model.axes * scales)
            return replace(model, axes=model.axes @ model._rotation(rows))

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
        at, axes = self._on(block), np.eye(theta.shape[1])
        return differenced([(at, member, axes) for member in theta], order)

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
