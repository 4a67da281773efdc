"""`Likelihood`: from a user's function and a table to a model and its sample."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.errors import LimitError, SpecificationError, listing, require_choice
from misspec.formula.factors import require_finite, with_levels
from misspec.formula.first_pass import preview, scan_rows
from misspec.formula.subset import with_condition
from misspec.io.data import as_table
from misspec.io.rows import Rows, SamplingColumns, by_columns, select_rows
from misspec.io.table import Column, Columns, Table
from misspec.models.hierarchical.groups import with_psus
from misspec.models.likelihood.columns import ColumnType, ColumnTypes
from misspec.models.likelihood.compiled import CompiledModel
from misspec.models.likelihood.grouping import Grouping
from misspec.models.likelihood.model import UserModel
from misspec.models.likelihood.numpy_model import NumpyModel
from misspec.models.likelihood.numpy_program import NumpyProgram
from misspec.models.likelihood.parameters import Parameters
from misspec.models.likelihood.row import PRESENT
from misspec.models.likelihood.series import SERIES_NOTE, SeriesModel, as_series, whole_series
from misspec.models.likelihood.tracing import Program, Tracer
from misspec.models.specification import Bound
lazy from misspec.models.hierarchical.integrated import MOST_INTEGRATED_EFFECTS
lazy from misspec.models.likelihood.given_effects import GivenEffects
lazy from misspec.models.likelihood.random import RandomLikelihood, with_labels

EXAMPLE_ROWS = 101
"""How many observations a NumPy function is first run on, to learn its columns."""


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
        A column, or several, whose rows with the same values are one observation, such as a subject's trials.
        Each entry of `row` is then an array in the table's order. Short groups are padded, and `row.present`
        marks their real rows.
    random
        Up to three parameters that vary between the groups, such as ["rate"]. They are jointly normal, on the
        log scale if they have one bound and the logit scale if two, and are integrated out. Each keeps its
        name for the median group's value, and adds `sd(subject:rate)` and any correlations. A series' terms
        are added up, so that its group is the observation.
    series
        Whether `loglik` sees the whole table, or each group, as a series, and returns a term for each row.
        Those terms are then the observations.
    numpy
        Whether `loglik` is plain NumPy or SciPy. It then takes whole columns, returns a number for each
        observation, and is differentiated numerically.
    missing
        "drop" leaves out the rows that lack a value. With "keep", a missing number reaches `loglik` as NaN.
    response, discrete
        The column that the likelihood is a full probability of, and whether that is a mass or a density.
        `compare` takes this on trust. Without it, `compare` checks what it can.
    name
        What to call the model in output. By default it is the function's name.

    Notes
    -----
    A fit needs second derivatives, and some misspecification tests need third ones. Without those, use a
    simulator and `check(fit, method="simulation")`. The following holds for a `Family` too.

    - A zero in the data under a power, root, norm or logarithm is taken as flat, where the chain rule would
      give 0 times infinity.
    - If the maximum is on a kink, the errors use the curvature beside it, and a note gives its size. One that
      could hold the estimate back by over 2 standard errors is refused.
    - `odeint` and `jax.custom_vjp` take longer to compile, and in a series the time grows with the square of
      its length. `odeint` fails for a fast decay over a long gap, so use `numpy=True` there.
    - `jax.pure_callback` needs a `vmap_method` and a rule from `jax.custom_jvp`, as does a callback inside
      that rule. It gets NumPy arrays in float64.
    - `gammainc`, `gammaincc` and `betainc` are refused if their shape is estimated.

    A start that is plainly in other units than the data is first moved by powers of ten. With
    `missing="keep"`, rows that lack a label, weight or id are still dropped, and simulated data lack the same
    values unless the simulator draws NaN.

    A series begins at its first usable row. Later gaps and short series are padded, so the function must then
    read `row.present`. The jackknife and bootstrap reweight its terms and never break their order. A
    simulator gets one series at a time, and `compare` needs `response` and `discrete`.

    With `numpy=True`, derivatives are central differences of fourth order, and a Hessian of k parameters
    takes about 2k^2 + 12k calls. With `group`, each column has a line for each group. Threads call the
    function in turn, so to use several cores, give `fit` a pool of processes as its `executor`.

    A log-likelihood is kept as the arithmetic that JAX recorded. Other functions, such as a simulator or a
    NumPy likelihood, get a trial call on up to 200 rows at the fit and before each use. If one has changed, a
    shallow copy from the fit runs in its place, provided that it repeats the trial. Otherwise the work is
    refused, as for a change in a large array or a file. Such a change goes unseen if it alters nothing in the
    trial.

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
        group: str | Sequence[str] | None = None,
        random: str | Sequence[str] = (),
        series: bool = False,
        numpy: bool = False,
        missing: Literal["drop", "keep"] = "drop",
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
        require_choice("missing", missing, ("drop", "keep"))
        self.loglik = loglik
        self.parameters = Parameters.from_user(params)
        self.simulate = simulate
        self.group = () if group is None else (group,) if isinstance(group, str) else tuple(group)
        self.series, self.numpy, self.keeps_missing = series, numpy, missing == "keep"
        self.random = self._checked_random([random] if isinstance(random, str) else random or ())
        self._trace = Tracer()
        self.response, self.discrete = response, discrete
        self.name = name or getattr(loglik, "__name__", "<lambda>").replace("<lambda>", "likelihood")

    def _checked_random(self, keys: Sequence[str]) -> tuple[str, ...]:
        if not isinstance(keys, Collection):
            raise SpecificationError('random must list names in params, as in random=["rate"].')
        names = self.parameters.entries(keys)
        if not names:
            return ()
        if not self.group:
            raise SpecificationError(
                'random needs the groups that differ. Add group=, as in group="subject".'
            )
        if len(names) > MOST_INTEGRATED_EFFECTS:
            raise LimitError(
                f"random has {len(names):,} parameters, and at most {MOST_INTEGRATED_EFFECTS} can be "
                "integrated out. Keep those that vary most. The robust errors allow for the rest."
            )
        if self.numpy:
            raise SpecificationError(
                "With numpy=True, all groups get the same parameters in one call, and random needs other "
                "values for each. Write the function in jax.numpy, or fit each group alone with by=."
            )
        return names

    def __repr__(self) -> str:
        return f"Likelihood {self.name}, with parameters {listing(self.parameters.names)}"

    def bind(self, data: Any, sampling: SamplingColumns) -> Bound:
        table = as_table(data)
        sampling = with_psus(with_condition(sampling, table.names), [self.group] if self.group else [])
        grouping = self._grouping(table, sampling)
        program = self._program(table, grouping)
        rows = self._rows(table, program, sampling)
        sample = rows.encoded(functools.partial(_encoded, program.columns, self.keeps_missing))
        notes = [*rows.notes, *_level_notes(program.columns)]
        described: dict[str, Any] = {
            "name": self.name,
            "values": self.parameters.start,
            "simulator": None if self.simulate is None else Frozen(self.simulate),
            "declared": None if self.response is None else (self.response, bool(self.discrete)),
        }
        model: UserModel[Any]
        if self.series:
            grouping = (grouping or Grouping.of_all(rows.positions.max() + 1)).as_series(sample.table)
            if next(iter(program.columns.values())).shape[0] != grouping.length:
                program = self._program(table, grouping)
            sample, lines = as_series(sample, grouping, PRESENT in program.columns)
            sample = whole_series(sample, lines, grouping.name) if self.random else sample
        elif grouping is not None:
            sample = grouping.gathered(sample, PRESENT in program.columns)
            described["observations"] = f"groups of {grouping.name}"
        if self.random:
            assert isinstance(program, Program)
            given = GivenEffects(program, n_rows=sample.n_rows, **described)
            given.check(sample)
            sample = with_labels(sample, table, self.group)
            mixed = RandomLikelihood.of(given, self.random, sample.sampling.group_labels)
            return Bound(mixed, sample, (mixed.note, *notes), rows.groups)
        if self.series:
            model = SeriesModel(program, n_rows=sample.n_rows, series=lines, **described)
            notes.append(SERIES_NOTE)
        elif isinstance(program, NumpyProgram):
            model = NumpyModel(program, n_rows=sample.n_rows, **described)
        else:
            model = CompiledModel(program, n_rows=sample.n_rows, **described)
        model.check(sample)
        return Bound(model, sample, tuple(notes), rows.groups)

    def _grouping(self, table: Table, sampling: SamplingColumns) -> Grouping | None:
        """A series ends where a group of `by` does."""
        by = by_columns(sampling.by) if self.series and sampling.by is not None else []
        if not all(isinstance(name, str) for name in by):
            raise SpecificationError("For a series, by must name columns of the data. Add one.")
        names = list(dict.fromkeys([*self.group, *by]))
        return Grouping.of(table, names) if names else None

    def _rows(self, table: Table, program: Program | NumpyProgram, sampling: SamplingColumns) -> Rows:
        names = [name for name in program.columns if name != PRESENT]
        if not names:
            raise SpecificationError('The log-likelihood reads no data. Read a column as in row["y"].')
        if self.response is not None and self.response not in names:
            raise SpecificationError(
                f"response is {self.response!r}, but the likelihood reads {listing(map(repr, names))}."
            )
        if self.keeps_missing:
            numbers = [name for name in names if program.columns[name].levels is None]
            sampling = replace(sampling, may_lack=[name for name in numbers if name not in self.group])
        ids = [name for name in self.group if name not in names]
        choose = select_rows if self._needs_memory else scan_rows
        return choose(table, [*names, *ids], sampling, as_labels=ids)

    @property
    def _needs_memory(self) -> bool:
        return bool(self.group) or self.series or self.keeps_missing

    def _program(self, table: Table, grouping: Grouping | None) -> Program | NumpyProgram:
        """The log-likelihood as it runs on this table's columns."""

        @functools.cache
        def values_of(name: str) -> Column:
            return table.read([name])[0][name] if self._needs_memory else preview(table, name)

        def leading(name: str) -> tuple[int, ...]:
            if grouping is not None:
                return (grouping.length,)
            return (len(values_of(table.names[0] if name == PRESENT else name)),) if self.series else ()

        def type_of(name: str) -> ColumnType:
            if name != PRESENT:
                return ColumnType.narrowest(values_of(name), leading(name), self.keeps_missing)
            if not leading(name):
                raise SpecificationError("row.present is for groups of rows. Pass group= to Likelihood.")
            return ColumnType(leading(name), bool, is_fixed=True)

        def example(name: str, kind: ColumnType) -> Array:
            shape = kind.shape if self.series else (EXAMPLE_ROWS, *kind.shape)
            return np.ones(shape, bool) if name == PRESENT else _example(values_of(name), shape, kind.dtype)

        if self.numpy:
            return NumpyProgram.of(self.loglik, self.parameters, table.names, type_of, example)
        return self._trace(self.loglik, self.parameters, table.names, type_of, self.series)


def _example(values: Column, shape: tuple[int, ...], dtype: type) -> Array:
    """Real values, since a NumPy function may fail on others."""
    if isinstance(values, pd.Categorical):
        return np.resize(values.codes[values.codes >= 0], shape).astype(dtype)
    is_complete = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    return np.resize(values[is_complete] if is_complete.any() else np.nan_to_num(values), shape).astype(dtype)


def _level_notes(kinds: ColumnTypes) -> list[str]:
    return [
        f"The codes of {name} count from 0 in the order {listing(kind.levels)}."
        for name, kind in kinds.items()
        if kind.levels is not None
    ]


def _encoded(kinds: ColumnTypes, keeps_missing: bool, columns: Columns, positions: Array) -> dict[str, Array]:
    """The rows as the arrays that the program reads. They are copies, out of reach of later edits."""

    def as_array(name: str, values: Column, kind: ColumnType) -> Array:
        if kind.levels is not None:
            return with_levels(name, values, pd.Index(kind.levels), positions).codes.astype(np.int64)
        require_finite(name, np.where(np.isnan(values), 0, values) if keeps_missing else values, positions)
        return values.astype(kind.dtype, order="C")

    return {name: as_array(name, columns[name], kind) for name, kind in kinds.items() if name != PRESENT}
