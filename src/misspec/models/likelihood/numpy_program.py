"""A user's log-likelihood in plain NumPy, which takes whole columns and is differentiated numerically."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.core.products import gram
from misspec.core.tolerances import MOST_DIFFERENCE_STRETCH
from misspec.errors import SpecificationError
from misspec.models.autodiff.user_errors import explaining
from misspec.models.differences import Rows, along_axes, axis_scales, inside
from misspec.models.likelihood.columns import ColumnType, ColumnTypes, as_row, columns_read
from misspec.models.likelihood.parameters import Parameters
from misspec.models.likelihood.row import NamedParameters, Row

MOST_RESCALINGS = 6
"""Each can change a step a thousandfold or more."""

_one_call = threading.RLock()
"""Threads take turns, since the function may write to a work array or an object, and return that array."""


@dataclass(frozen=True, eq=False)
class NumpyProgram:
    frozen: Frozen
    parameters: Parameters
    table_names: tuple[str, ...]
    columns: ColumnTypes

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        parameters: Parameters,
        table_names: tuple[str, ...],
        type_of: Callable[[str], ColumnType],
        example: Callable[[str, ColumnType], Array],
    ) -> NumpyProgram:
        """Its columns are learnt from a run on an `example` of each."""

        def run(choose: Callable[[str], ColumnType]) -> None:
            row = Row(table_names, lambda name: choose(name).shown(example(name, choose(name))))
            function(NamedParameters(parameters.unpack(parameters.start.copy())), row)

        with explaining(function, "The log-likelihood", "(p, data)"), np.errstate(all="ignore"):
            return cls(Frozen(function), parameters, table_names, columns_read(run, type_of))

    def terms(self, function: Callable[..., Any], columns: Mapping[str, Array], flat: Array) -> Array:
        """What a version of the function returns. It gets copies, which it is free to overwrite."""
        row = as_row(self.table_names, self.columns, lambda name: columns[name].copy())
        p = NamedParameters(self.parameters.unpack(flat.copy()))
        with (
            explaining(self.frozen.original, "The log-likelihood", "(p, data)"),
            np.errstate(all="ignore"),
            _one_call,
        ):
            terms = np.array(function(p, row))
        n_rows = len(next(iter(columns.values())))
        if terms.shape != (n_rows,):
            raise SpecificationError(
                f"With numpy=True, the log-likelihood must return a number for each of the {n_rows:,} "
                f"observations that it is given, but it returned shape {terms.shape}. Do not add them up."
            )
        if terms.dtype != np.float64:
            raise SpecificationError(
                f"The log-likelihood returned {terms.dtype}, and numerical derivatives need float64. Remove "
                "the conversion."
            )
        return terms


def suited_axes(at: Rows, theta: Array, bounds: tuple[Array, Array], order: int) -> Array:
    """Axes for differences at theta. For a Hessian, they stretch where correlated parameters trade off."""
    if order == 0:
        return np.eye(len(theta))
    lower, upper = bounds

    def rescaled(axes: Array, most: float) -> Array:
        axes = axes * np.minimum(axis_scales(at, inside(theta, axes, bounds), axes), most)
        return axes / np.maximum((np.abs(axes) / (upper - lower)[:, None]).max(axis=0), 1)

    room = np.minimum(theta - lower, upper - theta)
    lengths = np.minimum(np.where(theta == 0, np.inf, np.abs(theta)), np.where(room > 0, room, np.inf))
    axes = np.diag(np.where(np.isfinite(lengths), lengths, 1.0))
    for _ in range(MOST_RESCALINGS):
        last, axes = axes, rescaled(axes, np.inf)
        if (np.abs(np.log10(axes.diagonal() / last.diagonal())) < 1.5).all():
            break
    if order == 1:
        return axes
    outer = gram(along_axes(at, inside(theta, axes, bounds), axes, 1)[1])
    if not np.isfinite(outer).all():
        return axes
    return rescaled(axes @ np.linalg.eigh(outer).eigenvectors, MOST_DIFFERENCE_STRETCH)
