"""What every kind of user's log-likelihood shares: parameters, a start, bounds and a simulator."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Reduced, Response
from misspec.core.frozen import PROBE_ROWS, Frozen
from misspec.core.model import Model, SolverHints, dense_batch_size
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.errors import SpecificationError, listing, spelt
from misspec.models.autodiff.user_errors import explaining
from misspec.models.differences import Rows, differenced
from misspec.models.likelihood.columns import as_row
from misspec.models.likelihood.numpy_program import NumpyProgram, suited_axes
from misspec.models.likelihood.row import PRESENT, Label, NamedParameters, by_column
from misspec.models.likelihood.tracing import Program

RESCALING_GAIN = 1.0
"""Per observation, in nats: a start that gains this much from rescaling was in the wrong units."""
HUGE_LOSS = 1e4
"""Per observation, in nats: a start this bad may have a log scale in the wrong units."""


@dataclass(frozen=True, eq=False, repr=False)
class UserModel[P: Program | NumpyProgram](Model):
    """A `Likelihood` that knows its columns. theta holds the free parameters on the user's own scale."""

    program: P
    name: str
    n_rows: int
    """The size of the sample, which decides what is worth compiling."""
    values: Array
    """All the parameters: the start of the free ones, and the others where they are held."""
    simulator: Frozen | None = None
    declared: tuple[str, bool] | None = None
    """The column that the user calls the response, and whether it is discrete."""
    observations: str = "rows"
    free: slice | Array = field(default_factory=lambda: slice(None))

    @property
    def description(self) -> str:
        return self.name

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(np.array(self.program.parameters.names, dtype=object)[self.free])

    @property
    def basis(self) -> Array:
        return np.eye(len(self.names))

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.program.parameters.lower[self.free], self.program.parameters.upper[self.free]

    @property
    def hints(self) -> SolverHints:
        advice = {"non-finite": _NON_FINITE_ADVICE, "convergence": _convergence_advice()}
        return SolverHints(rows_for=self._rows_for, batch_size=self._batch_size, advice=advice)

    def _rows_for(self, batch: int) -> int:
        return self.block_rows

    def _batch_size(self, n_rows: int) -> int:
        return dense_batch_size(len(self.names), min(n_rows, self.block_rows))

    @property
    @abstractmethod
    def block_rows(self) -> int: ...

    @abstractmethod
    def check(self, sample: Sample) -> None:
        """Refuse a function that would be silently wrong on these rows."""

    def read(self, columns: Mapping[str, Array]) -> dict[str, Array]:
        """Those that the function reads."""
        return {name: columns[name] for name in self.program.columns}

    simulates_rows_alone = True

    @property
    def cannot_simulate(self) -> str | None:
        return None if self.simulator else "The likelihood has no simulator: pass simulate= to it."

    def start(self, sample: Sample) -> Array:
        """The user's start, moved by powers of ten if it is plainly in other units than the data."""
        start, (lower, upper) = self.values[self.free], self.bounds
        block = sample.thinned(math.ceil(self.n_rows / math.ceil(self.n_rows / self.block_rows))).table
        scalable = np.isin(lower, (0, -np.inf)) & np.isin(upper, (0, np.inf)) & (start != 0)

        def mean_loglik(theta: Array) -> float:
            return float(np.nan_to_num(self.evaluate(theta[None], block, 0).loglik.mean(), nan=-np.inf))

        @functools.cache
        def loglik(power: int) -> float:
            return mean_loglik(np.where(scalable, start * 10.0**power, start))

        power = 0
        for direction in (1, -1) if scalable.any() else ():
            while abs(power) < 30 and loglik(power + direction) > loglik(power) + RESCALING_GAIN:
                power += direction
        theta = np.where(scalable, start * 10.0**power, start)

        # The gain may have come from the others alone. But a scale that is left far behind stalls the search.
        height, may_return = loglik(power), (np.isinf(lower) & np.isinf(upper)) | (abs(power) == 1)
        for j in np.flatnonzero(may_return & (theta != start)):
            kept = np.where(np.arange(len(start)) == j, start, theta)
            if (higher := mean_loglik(kept)) > height:
                theta, height = kept, higher
        if not -np.inf < height < -HUGE_LOSS:
            return theta

        # An unbounded parameter that acts as the log of a scale halves the loss at each of these steps.
        unbounded = np.eye(len(theta))[np.isinf(np.stack(self.bounds)).all(axis=0)]
        for step in np.log(10) * np.vstack([unbounded, -unbounded]):
            while height < -1 and (moved := mean_loglik(theta + step)) > height / 2:
                theta, height = theta + step, moved
        return theta

    def differenced(self, of_member: Callable[[int], Rows], theta: Array, block: Block, order: int) -> Terms:
        """Numerical terms, given each data set's log-likelihoods as a function of all the parameters."""

        def member(place: int) -> tuple[Rows, Array, Array]:
            terms, own = of_member(place % n_drawn), theta[place % len(theta)]

            def at(free: Array) -> Array:
                return terms(self.with_free(free))

            return at, own, suited_axes(at, own, self.bounds, order)

        n_drawn = max(map(len, block.draws.values()), default=1)
        with np.errstate(all="ignore"):
            return differenced(
                [member(place) for place in range(max(len(theta), n_drawn))], order, self.bounds
            )

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        """theta may have a row for each draw."""
        assert self.simulator is not None
        simulator, draws = self.simulator.current(), []
        for values in map(self.with_free, np.broadcast_to(theta, (size, len(self.names)))):
            with explaining(self.simulator.original, "The simulator", "(p, data, rng)"):
                drawn = _draw(simulator, self.program, values, block.columns, rng)
            if not isinstance(drawn, Mapping) or not drawn:
                raise SpecificationError(
                    'simulate must return a dict of the new columns, as in {"y": values}.'
                )
            draws.append({name: self._as_column(name, values, block) for name, values in by_column(drawn)})
        return {
            name: _with_same_holes(np.stack([draw[name] for draw in draws]), block.columns[name])
            for name in draws[0]
        }

    def probe_functions(self, theta: Array, sample: Sample) -> None:
        if self.simulator is not None:
            read = {
                name: values.copy() for name, values in self.read(self.trial_rows(sample).columns).items()
            }
            self.simulator.hold_to(functools.partial(_probe, self.program, self.with_free(theta), read))

    def trial_rows(self, sample: Sample) -> Block:
        return sample.thinned(PROBE_ROWS).table

    def _as_column(self, name: str, drawn: Any, block: Block) -> Array:
        values, kinds = np.asarray(drawn.code if isinstance(drawn, Label) else drawn), self.program.columns
        if name not in kinds or values.shape != block.columns[name].shape:
            expected = listing(f"{known!r} of shape {block.columns[known].shape}" for known in kinds)
            raise SpecificationError(
                f"simulate returned {name!r} with shape {values.shape}, but the likelihood reads {expected}."
            )
        if (levels := kinds[name].levels) is not None:
            choices = (
                np.arange(len(levels)) if values.dtype.kind in "biuf" else np.array(levels, dtype=object)
            )
            matches = values[..., None] == choices
            if not matches.any(axis=-1).all():
                raise SpecificationError(
                    f"simulate must give {name!r} as its levels, {listing(map(repr, levels))}, or their "
                    "codes."
                )
            return matches.argmax(axis=-1)
        converted: Array = values.astype(kinds[name].dtype)
        if kinds[name].dtype is not np.float64 and (converted != values).any():
            raise SpecificationError(f"simulate must give whole numbers for {name!r}, as the data have.")
        return converted

    def with_free(self, theta: Array) -> Array:
        """All the parameters, with the free ones at theta."""
        values = self.values.copy()
        values[self.free] = theta
        return values

    def reduced(self, theta: Array, moving: Mapping[str, float]) -> Reduced | None:
        boundary = {
            name: float(upper if moving[name] > 0 else lower)
            for name, lower, upper in zip(self.names, *self.bounds, strict=True)
            if name in moving
        }
        if not all(map(math.isfinite, boundary.values())):  # as where only a product has a limit
            return None
        free = np.isin(self.program.parameters.names, list(set(self.names) - set(boundary)))
        note = (
            "The maximum is on the boundary, at "
            f"{listing(f'{name} = {limit:g}' for name, limit in boundary.items())}. There is no "
            f"standard error for {listing(boundary)}, and the other errors take the boundary as given."
        )
        return Reduced(replace(self, values=self.with_free(theta), free=np.flatnonzero(free)), boundary, note)

    def response(self, block: Block) -> Response | None:
        if self.declared is None:
            return None
        name, is_discrete = self.declared
        values = block.columns[name]
        if PRESENT in block.columns:  # padding must not pass for a row that another fit has
            values = np.where(block.columns[PRESENT].T, values.T, np.nan).T
        return Response(name, values, is_discrete, (name,), column=name)

    def variables(self, block: Block) -> dict[str, Any]:
        found = {}
        for name, kind in self.program.columns.items():
            if name in (PRESENT, *(self.declared or ())[:1]):
                continue
            if (values := block.columns[name]).ndim == 1 and not np.isnan(values).any():
                found[name] = (
                    values if kind.levels is None else pd.Categorical.from_codes(values, kind.levels)
                )
        return found


def _draw(
    simulator: Callable[..., Any],
    program: Program | NumpyProgram,
    values: Array,
    columns: Mapping[str, Array],
    rng: Any,
) -> Any:
    """Each draw gets its own copies, which the simulator is free to overwrite."""
    p = NamedParameters(program.parameters.unpack(values.copy()))
    read = functools.cache(lambda name: columns[name].copy())
    return simulator(p, as_row(program.table_names, program.columns, read), rng)


def _with_same_holes(draws: Array, observed: Array) -> Array:
    """Simulated data lack what the data lack, unless the simulator draws which values are missing."""
    is_missing = np.isnan(observed)
    if not is_missing.any() or np.isnan(draws[:, ~is_missing]).any():
        return draws
    return np.where(is_missing, np.nan, draws)


def _probe(
    program: Program | NumpyProgram, values: Array, columns: Mapping[str, Array], simulator: Any
) -> list[Any]:
    drawn = _draw(simulator, program, values, columns, np.random.default_rng(0))
    return [each.code if isinstance(each, Label) else each for each in drawn.values()]


_NON_FINITE_ADVICE = (
    "Choose start values and bounds at which every row is possible. If x can be 0, write "
    "jax.scipy.special.xlogy(x, y) for x * log(y). If only the derivatives fail, look for jnp.where "
    "around a step that fails in the other branch: both are differentiated, so guard the argument too."
)
"""What to try when the log-likelihood or its derivatives are not finite."""


def _convergence_advice() -> str:
    return (
        "Check that the function returns the log-likelihood and not its negative. Try other start values or "
        f"{spelt('starts', 20)}, and bound the parameters with ms.positive or ms.between."
    )
