"""A user's own log-likelihood, differentiated by JAX."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.data.factors import require_finite
from misspec.data.rows import Sampling, select_rows
from misspec.data.sample import Sample
from misspec.data.table import Column, Columns, Table, as_table
from misspec.errors import DataError, LimitError, SpecificationError, listing
from misspec.models.autodiff import padded, padded_length, run_jax
from misspec.models.base import Bound, Model, Reduced
from misspec.models.parameters import Layout, Parameters, unpack
from misspec.models.terms import DenseTerms
from misspec.models.tracing import Label, Levels, explained, trace, with_labels

MOST_PARAMETERS = 1000
BLOCK_CELLS = 2**19
RESCALING_GAIN = 1.0
"""Per observation, in nats: a start that gains this much from rescaling was in the wrong units."""


class Likelihood:
    """Any smooth log-likelihood.

    Parameters
    ----------
    loglik
        `loglik(p, row)` is one observation's log-likelihood, written in jax.numpy. `p` maps names to
        parameters, and `row` maps column names to that observation's values, which may be arrays.
    params
        Each name's start: a number or array if it is unbounded, else `positive(...)` or `between(...)`.
    simulate
        `simulate(p, data, rng)` draws new responses for all the rows in NumPy, and returns them as a dict
        of columns. With it, misspecification tests and the bootstrap can simulate from the model.
    name
        What to call the model in output. By default it is the function's name.
    """

    def __init__(
        self,
        loglik: Callable[..., Any],
        params: Mapping[str, Any],
        simulate: Callable[..., Mapping[str, Any]] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        self.loglik = loglik
        self.parameters = Parameters.from_user(params)
        self.simulate = simulate
        self.name: str = name or str(getattr(loglik, "__name__", "likelihood"))
        if (count := len(self.parameters.names)) > MOST_PARAMETERS:
            raise LimitError(
                f"The likelihood has {count:,} parameters, and the limit is {MOST_PARAMETERS:,}."
            )

    def bind(self, data: Any, sampling: Sampling) -> Bound:
        table = as_table(data)
        names, integers, jaxpr = self._columns_used(table)
        rows = select_rows(table, names, sampling)
        arrays = {name: _as_array(values, integers) for name, values in rows.columns.items()}
        for name, values in arrays.items():
            require_finite(name, values, rows.positions)
        levels = tuple(
            (n, tuple(v.categories)) for n, v in rows.columns.items() if isinstance(v, pd.Categorical)
        )
        notes = [f"The codes of {name} count from 0 in the order {listing(known)}." for name, known in levels]
        sample = rows.with_columns(arrays)
        model = UserModel(self, levels, {name: values.shape[1:] for name, values in arrays.items()})
        if any(lookup in str(jaxpr) for lookup in ("gather", "dynamic_slice")):
            sample.total(model.check_indices, model.block_rows)
        return Bound(model, sample, (*rows.notes, *notes), rows.groups)

    def _columns_used(self, table: Table) -> tuple[list[str], bool, Any]:
        """Numbers reach the function as floats, unless it needs whole ones as integers, for an index."""
        columns: Columns = {}

        def first_row(name: str, integers: bool) -> Any:
            if name not in columns:
                columns.update(table.read([name])[0])
            if isinstance(values := columns[name], pd.Categorical):
                return Label(0, tuple(values.categories))
            return np.zeros(values.shape[1:], _dtype(values, integers))

        failures = []
        for integers in (False, True):
            try:
                read = functools.partial(first_row, integers=integers)
                jaxpr = trace(self.loglik, self.parameters.layout, self.parameters.start, read)
            except Exception as error:
                failures.append(error)
            else:
                return list(columns), integers, jaxpr
        raise explained(failures[-1], self.loglik) from failures[-1]


def _dtype(values: Array, integers: bool) -> type:
    if values.dtype == bool:
        return bool
    return np.int64 if integers and ((values == np.round(values)) | np.isnan(values)).all() else np.float64


def _as_array(values: Column, integers: bool) -> Array:
    if isinstance(values, pd.Categorical):
        return values.codes.astype(np.int64)
    return values.astype(_dtype(values, integers and not np.isinf(values).any()))


@dataclass(frozen=True, eq=False, repr=False)
class UserModel(Model):
    """A `Likelihood` that knows its columns. theta holds the free parameters on the user's own scale."""

    likelihood: Likelihood
    levels: Levels
    shapes: Mapping[str, tuple[int, ...]]
    """The shape of one observation in each column."""
    held: Array | None = None
    """All the parameters, where some have reached a bound and are held there."""
    free: slice | Array = field(default_factory=lambda: slice(None))

    @property
    def description(self) -> str:  # type: ignore[override]
        return self.likelihood.name

    @functools.cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(np.array(self.likelihood.parameters.names, dtype=object)[self.free])

    @property
    def basis(self) -> Array:  # type: ignore[override]
        return np.eye(len(self.names))

    @property
    def bounds(self) -> tuple[Array, Array]:  # type: ignore[override]
        parameters = self.likelihood.parameters
        return parameters.lower[self.free], parameters.upper[self.free]

    @property
    def block_rows(self) -> int:  # type: ignore[override]
        k, width = len(self.likelihood.parameters.names), sum(map(math.prod, self.shapes.values()))
        return 1 << int(np.clip(np.log2(BLOCK_CELLS / (k * max(k, width))), 3, 13))

    @property
    def cannot_simulate(self) -> str | None:  # type: ignore[override]
        return None if self.likelihood.simulate else "The likelihood has no simulator: pass simulate= to it."

    def start(self, sample: Sample) -> Array:
        """The user's start, moved by powers of ten if it is plainly in other units than the data."""
        start = (self.likelihood.parameters.start if self.held is None else self.held)[self.free]
        block = sample.table.split(self.block_rows)[0]
        lower, upper = self.bounds
        scalable = np.isin(lower, (0, -np.inf)) & np.isin(upper, (0, np.inf)) & (start != 0)

        @functools.cache
        def loglik(power: int) -> float:
            theta = np.where(scalable, start * 10.0**power, start)
            return float(np.nan_to_num(self.evaluate(theta[None], block).loglik.mean(), nan=-np.inf))

        power = 0
        for direction in (1, -1) if scalable.any() else ():
            while abs(power) < 30 and loglik(power + direction) > loglik(power) + RESCALING_GAIN:
                power += direction
        return np.where(scalable, start * 10.0**power, start)

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> DenseTerms:
        order = max(order, 1) if len(theta) > 1 or block.draws else 2  # one compile serves a whole fit
        derivatives = _compiled(self._signature, order)
        outputs = [run_jax(derivatives, full, rows) for full, rows in self._calls(theta, block)]
        arrays = [_stacked([output[j][..., : len(block)] for output in outputs]) for j in range(order + 1)]
        free = (slice(None), self.free)
        arrays[1:] = [arrays[1][free], *(each[free][:, :, self.free] for each in arrays[2:])]
        return DenseTerms(tuple(arrays), functools.partial(self._third, theta, block))

    def _third(self, theta: Array, block: Block, weights: Array | None) -> Array:
        calls = self._calls(theta, block)
        given = np.atleast_2d(np.ones(len(block)) if weights is None else weights)
        weights = np.pad(given, ((0, 0), (0, self._padded_length(block) - len(block))))
        third = _compiled(self._signature, 3)
        sums = [
            run_jax(third, *calls[r % len(calls)], weights[r % len(weights)])
            for r in range(max(len(calls), len(weights)))
        ]
        return np.stack(sums)[:, self.free][:, :, self.free][..., self.free]

    def _calls(self, theta: Array, block: Block) -> list[tuple[Array, dict[str, Array]]]:
        """The full parameter vector and the padded rows of each member of the batch."""
        length = self._padded_length(block)
        shared = {name: padded(block.columns[name], length) for name in self.shapes}
        drawn = [
            shared | {name: padded(values[r], length) for name, values in block.draws.items()}
            for r in range(max(map(len, block.draws.values()), default=1))
        ]
        return [
            (self._full(theta[r % len(theta)]), drawn[r % len(drawn)])
            for r in range(max(len(theta), len(drawn)))
        ]

    def _padded_length(self, block: Block) -> int:
        length = padded_length(len(block))
        return min(length, self.block_rows) if len(block) <= self.block_rows else length

    def _full(self, theta: Array) -> Array:
        full = (self.likelihood.parameters.start if self.held is None else self.held).copy()
        full[self.free] = theta
        return full

    @property
    def _signature(self) -> "Signature":
        return self.likelihood.loglik, self.likelihood.parameters.layout, self.levels

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        if self.likelihood.simulate is None:
            return super().simulate(theta, block, rng, size)
        p = unpack(self.likelihood.parameters.layout, self._full(theta))
        data = with_labels({name: block.columns[name].copy() for name in self.shapes}, self.levels)
        draws = [run_jax(self.likelihood.simulate, p, dict(data), rng) for _ in range(size)]
        if not isinstance(draws[0], Mapping) or not draws[0]:
            raise SpecificationError('simulate must return a dict of the new columns, as in {"y": values}.')
        for name, values in draws[0].items():
            if name not in self.shapes or np.shape(values) != block.columns[name].shape:
                expected = listing(f"{n!r} of shape {block.columns[n].shape}" for n in self.shapes)
                raise SpecificationError(
                    f"simulate returned {name!r} with shape {np.shape(values)}, but the likelihood reads "
                    f"{expected}."
                )
        return {
            name: np.array([draw[name] for draw in draws], block.columns[name].dtype) for name in draws[0]
        }

    def reduced(self, theta: Array, moving: Mapping[str, float]) -> Reduced | None:
        limits = {
            name: float(upper if moving[name] > 0 else lower)
            for name, lower, upper in zip(self.names, *self.bounds, strict=True)
            if name in moving
        }
        boundary = {name: limit for name, limit in limits.items() if math.isfinite(limit)}
        if not boundary or len(boundary) == len(self.names):
            return None
        free = np.isin(self.likelihood.parameters.names, list(set(self.names) - set(boundary)))
        note = (
            "The maximum is on the boundary, at "
            f"{listing(f'{name} = {limit:g}' for name, limit in boundary.items())}. This is the fit of the "
            f"reduced model, so there is no standard error or test for {listing(boundary)}."
        )
        return Reduced(replace(self, held=self._full(theta), free=np.flatnonzero(free)), boundary, note)

    def check_indices(self, block: Block) -> int:
        """JAX would silently read the last entry of an array for any index past its end."""
        full, rows = self._calls(self.likelihood.parameters.start[None], block)[0]
        if message := run_jax(lambda: _index_checker(self._signature)(full, rows)[0].get() or "").item():
            raise DataError(
                f"The log-likelihood indexes past the end of an array: {message.strip()} "
                "Indices count from 0, so subtract 1 from codes that count from 1."
            )
        return 0

    def hint(self, problem: str) -> str:
        return _HINTS[problem]


_HINTS = {
    "non-finite": (
        "Choose start values and bounds at which every row is possible. If only the derivatives fail, look "
        "for jnp.where around a log or sqrt: both branches are differentiated, so guard the argument too."
    ),
    "convergence": "Try other start values, and bound the parameters with ms.positive or ms.between.",
}

Signature = tuple[Callable[..., Any], Layout, Levels]


def _stacked(arrays: list[Array]) -> Array:
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


def _flat_loglik(signature: Signature) -> Callable[[Any, Any], Any]:
    loglik, layout, levels = signature
    return lambda flat, row: loglik(unpack(layout, flat), with_labels(row, levels)) * 1.0


@functools.lru_cache(maxsize=32)
def _compiled(signature: Signature, order: int) -> Any:
    """For orders 1 and 2, each row's derivatives. For order 3, the gradient of the summed H_i."""
    import jax
    import jax.numpy as jnp

    first = jax.value_and_grad(_flat_loglik(signature))

    def second(flat: Any, row: Any) -> Any:
        hessian, (loglik, score) = jax.jacfwd(lambda at: ((both := first(at, row))[1], both), has_aux=True)(
            flat
        )
        return loglik, score, -hessian

    each_row = jax.vmap(first if order == 1 else second, in_axes=(None, 0), out_axes=-1)

    def third(flat: Any, rows: Any, weights: Any) -> Any:
        def along(direction: Any) -> Any:
            return jax.jvp(lambda at: each_row(at, rows)[2] @ weights, (flat,), (direction,))[1]

        return jax.lax.map(along, jnp.eye(len(flat)))

    return jax.jit(third if order == 3 else each_row)


@functools.lru_cache(maxsize=32)
def _index_checker(signature: Signature) -> Any:
    import jax
    from jax.experimental import checkify

    return jax.jit(
        jax.vmap(checkify.checkify(_flat_loglik(signature), checkify.index_checks), in_axes=(None, 0))
    )
