"""`Likelihood`: from a user's function and a table to a model and its sample."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.errors import SpecificationError, listing
from misspec.formula.factors import require_finite, with_levels
from misspec.formula.first_pass import preview, scan_rows
from misspec.formula.subset import with_condition
from misspec.io.data import as_table
from misspec.io.rows import SamplingColumns, select_rows
from misspec.io.table import Column, Columns, Table
from misspec.models.likelihood.grouping import Grouping
from misspec.models.likelihood.model import UserModel
from misspec.models.likelihood.parameters import Parameters
from misspec.models.likelihood.row import PRESENT
from misspec.models.likelihood.tracing import ColumnType, Program, trace
from misspec.models.specification import Bound


class Likelihood:
    """Any smooth log-likelihood.

    Parameters
    ----------
    loglik
        `loglik(p, row)` is one observation's log-likelihood, written in jax.numpy. `p` maps names to
        parameters, and `row` maps column names to that observation's values, which may be arrays.
        `row[["a", "b"]]` gives several columns as one array.
    params
        Each name's start: a number or array if it is unbounded, else `positive(...)` or `between(...)`.
        The index of a pandas Series names an array's entries.
    simulate
        `simulate(p, data, rng)` draws new responses for many rows in NumPy, and returns them as a dict
        of columns. With it, misspecification tests and the bootstrap can simulate from the model.
    group
        A column whose rows with the same value are one observation, such as a subject's trials. Each entry
        of `row` is then an array in the table's order. Short groups are padded, and `row.present` marks
        their real rows.
    response, discrete
        The column that the likelihood is a full probability of, and whether that is a mass or a density.
        `compare` takes this on trust. Without it, `compare` checks what it can.
    name
        What to call the model in output. By default it is the function's name.

    Examples
    --------
    >>> import misspec as ms
    >>> import jax.numpy as jnp
    >>> from jax.scipy.stats import poisson
    >>> def visits(p, row):
    ...     return poisson.logpmf(row["mdvis"], jnp.exp(p["a"] + p["b"] * row["disea"]))
    >>> model = ms.Likelihood(visits, {"a": 0.0, "b": 0.0})
    >>> list(ms.fit(model, "examples/randhie.csv").params.index)
    ['a', 'b']

    References
    ----------
    White, H. (1982). Maximum likelihood estimation of misspecified models. Econometrica, 50, 1-25.
    """

    def __init__(
        self,
        loglik: Callable[..., Any],
        params: Mapping[str, Any],
        simulate: Callable[..., Mapping[Any, Any]] | None = None,
        *,
        group: str | None = None,
        response: str | None = None,
        discrete: bool | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(loglik) or not (simulate is None or callable(simulate)):
            raise SpecificationError("Likelihood takes a function loglik(p, row), params, and then simulate.")
        if (response is None) != (discrete is None):
            raise SpecificationError(
                "Give response and discrete together, as in response='y', discrete=True."
            )
        self.loglik = loglik
        self.parameters = Parameters.from_user(params)
        self.simulate = simulate
        self.group = group
        self.response, self.discrete = response, discrete
        self.name = name or getattr(loglik, "__name__", "<lambda>").replace("<lambda>", "likelihood")

    def __repr__(self) -> str:
        return f"Likelihood {self.name}, with parameters {listing(self.parameters.names)}"

    def bind(self, data: Any, sampling: SamplingColumns) -> Bound:
        table = as_table(data)
        sampling = with_condition(sampling, table.names)
        if sampling.cluster is None and not (sampling.strata is None and sampling.fpc is None):
            sampling = replace(sampling, cluster=self.group)  # a group is one observation, and so one PSU
        grouping = None if self.group is None else Grouping.of(table, self.group)
        program = self._traced(table, grouping)
        names = [name for name in program.columns if name != PRESENT]
        if not names:
            raise SpecificationError('The log-likelihood reads no data. Read a column as in row["y"].')
        if self.response is not None and self.response not in names:
            raise SpecificationError(
                f"response is {self.response!r}, but the likelihood reads {listing(map(repr, names))}."
            )
        ids = [] if self.group is None or self.group in names else [self.group]
        choose = scan_rows if grouping is None else select_rows  # groups are gathered in memory
        rows = choose(table, [*names, *ids], sampling, as_labels=ids)
        sample = rows.encoded(functools.partial(_encoded, program))
        if grouping is not None:
            sample = grouping.gathered(sample, PRESENT in program.columns)
        notes = [
            f"The codes of {name} count from 0 in the order {listing(kind.levels)}."
            for name, kind in program.columns.items()
            if kind.levels is not None
        ]
        declared = None if self.response is None else (self.response, bool(self.discrete))
        observations = "rows" if self.group is None else f"groups of {self.group}"
        start = self.parameters.start
        simulator = None if self.simulate is None else Frozen(self.simulate)
        model = UserModel(program, self.name, sample.n_rows, start, simulator, declared, observations)
        model.check_indices(sample)
        return Bound(model, sample, (*rows.notes, *notes), rows.groups)

    def _traced(self, table: Table, grouping: Grouping | None) -> Program:
        """The log-likelihood as it runs on this table's columns."""
        leading = () if grouping is None else (grouping.length,)

        def type_of(name: str) -> ColumnType:
            if name != PRESENT:
                return ColumnType.narrowest(preview(table, name), leading)
            if grouping is None:
                raise SpecificationError("row.present is for groups of rows. Pass group= to Likelihood.")
            return ColumnType(leading, bool, is_fixed=True)

        return trace(self.loglik, self.parameters, table.names, type_of)


def _encoded(program: Program, columns: Columns, positions: Array) -> dict[str, Array]:
    """Complete rows as the arrays that the program reads. They are copies, out of reach of later edits."""

    def as_array(name: str, values: Column, kind: ColumnType) -> Array:
        if kind.levels is not None:
            return with_levels(name, values, pd.Index(kind.levels), positions).codes.astype(np.int64)
        require_finite(name, values, positions)
        return values.astype(kind.dtype, order="C")

    return {
        name: as_array(name, columns[name], kind) for name, kind in program.columns.items() if name != PRESENT
    }
