"""A regression's expected response, and how it moves with the parameters and the design.

L is the number of levels of the response, or 1. A family gives only its mean, which is differenced in the few
predictors. All the rest is exact, and is matrix products with the designs.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, runtime_checkable

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.differences import central_difference
from misspec.core.frozen import Frozen
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import EXACT_SLOPE, USABLE_SLOPE, VALUE_ROUNDING
from misspec.errors import InferenceError
from misspec.models.families.family import Family
from misspec.models.regression.encoder import Encoder

GRADIENT_BLOCK_CELLS = 2**20
"""How many entries of the rows' gradients to hold at once."""
STEP_TRIAL_ROWS = 64
"""On how many rows to choose the steps for differences."""
STEP_DECADES = np.arange(-15, 16)
"""The powers of ten that are tried as steps."""


@runtime_checkable
class HasMean(Protocol):
    """A model whose expected response is its family's function of linear predictors."""

    @property
    def family(self) -> Family: ...

    @property
    def encoder(self) -> Encoder: ...

    @property
    def slices(self) -> list[slice]: ...

    def designs(self, block: Block) -> list[Array]: ...

    def predictors(self, theta: Array, block: Block) -> list[Array]: ...


@dataclass(frozen=True, eq=False)
class Change:
    """A change, or a rate of change, in some columns of each design and in the offset."""

    columns: Mapping[int, Array] = field(default_factory=dict)
    """For each design that changes, the change in those raw columns: shape (n, c)."""
    bases: Mapping[int, Array] = field(default_factory=dict)
    """What takes those columns to the working basis: shape (c, k_j)."""
    offset: Array | float = 0.0


@dataclass(frozen=True, eq=False)
class Mean:
    model: HasMean
    theta: Array
    steps: Mapping[int, float]
    """For each predictor that the mean depends on, the step in which to difference it."""
    jacobian: Array | None = None
    """Where `theta` is a function of the fit's own, its derivatives. Gradients are in the fit's."""

    is_conditional = False
    """Whether each row is given its own group's random effects."""

    def chained(self, gradients: Array) -> Array:
        return gradients if self.jacobian is None else gradients @ self.jacobian

    @classmethod
    def of(cls, model: Model, theta: Array, sample: Sample) -> Self:
        if not isinstance(model, HasMean):
            raise InferenceError(
                "Only a regression has an expected response. For any function of this model's parameters, "
                "with its interval, use ms.delta."
            )
        if model.family.mean is None:
            raise InferenceError(f"The family {model.family.name!r} has no mean. Pass mean= to it.")
        rows = cls(model, theta, {}).on(sample.thinned(STEP_TRIAL_ROWS).table)
        with np.errstate(all="ignore"):
            steps = {j: _best_step(rows.value, rows.predictors, j) for j in range(len(rows.predictors))}
        if not any(steps.values()):
            raise InferenceError("The expected response overflows or is constant. Look for extreme values.")
        return cls(model, theta, {j: step for j, step in steps.items() if step})

    @property
    def levels(self) -> tuple[str, ...]:
        return self.model.family.levels

    @property
    def block_rows(self) -> int:
        cells = max(len(self.levels), 1) * max(len(self.theta), len(self.steps) * len(self.model.slices))
        return int(np.clip(GRADIENT_BLOCK_CELLS // cells, 256, 2**14))

    def on(self, block: Block) -> MeanOfRows:
        return MeanOfRows(self, block)


@dataclass(frozen=True, eq=False)
class MeanOfRows:
    """Sums come as one array of shape (L, 1 + k): the value, and then its gradient in theta."""

    mean: Mean
    block: Block

    @functools.cached_property
    def predictors(self) -> list[Array]:
        return self._with_a_mean(self.mean.model.predictors(self.mean.theta[None], self.block))

    def _with_a_mean(self, predictors: list[Array]) -> list[Array]:
        if require_mean := self.mean.model.family.traits.require_mean:
            require_mean(*predictors)
        return predictors

    @functools.cached_property
    def designs(self) -> list[Array]:
        model = self.mean.model
        return model.designs(self.block) + [np.ones((1, len(self.block)))] * len(model.family.auxiliary)

    @functools.cached_property
    def _function(self) -> Callable[..., Array]:
        """A user's mean is checked for changes once, and not at each difference."""
        function = self.mean.model.family.mean
        assert function is not None
        return function.current() if isinstance(function, Frozen) else function

    def value(self, predictors: Sequence[Array]) -> Array:
        """Shape (L, n), or (L, R, n) for predictors with a batch."""
        family = self.mean.model.family
        extras = {name: self.block.columns.get(name, np.ones(1)) for name in family.columns}
        value = np.asarray(self._function(*predictors, **extras), dtype=float)
        value = np.moveaxis(value, -1, 0) if family.levels else value[None]
        return value[:, 0] if value.shape[1] == 1 else value

    def slopes(self, predictors: Sequence[Array]) -> dict[int, Array]:
        """The derivative in each predictor, shape (L, n)."""
        return {j: _partial(self.value, predictors, j, step) for j, step in self._steps.items()}

    @property
    def _steps(self) -> Mapping[int, float]:
        return self.mean.steps

    def gradients(self, slopes: Mapping[int, Array]) -> Array:
        """Each row's gradient in theta, shape (L, n, k), from its derivatives in the predictors."""
        none = np.zeros((max(len(self.mean.levels), 1), 1))
        pieces = [slopes.get(j, none)[..., None] * x.T for j, x in enumerate(self.designs)]
        return self.mean.chained(np.concatenate(pieces, axis=-1))

    def at_centre(self) -> MeanOfRows | None:
        """If the mean is averaged over posteriors, the same at their means."""
        return None

    def other_variance(self, slopes: Mapping[int, Array]) -> Array | float:
        """What would still be uncertain if theta were known."""
        return 0.0

    def changed(self, change: Change) -> list[Array]:
        """The predictors once the designs have changed."""
        moves = self._moves(change)
        return self._with_a_mean([value + moves.get(j, 0.0) for j, value in enumerate(self.predictors)])

    def rate(self, change: Change) -> Array:
        """The mean's rate of change, given that of the designs: shape (L, n)."""
        moves = self._moves(change)
        return np.sum([slope * moves.get(j, 0.0) for j, slope in self._slopes.items()], axis=0)

    def total(self, change: Change, weights: Array) -> Array:
        """The weighted sum of the mean once the designs have changed."""
        predictors = self.changed(change)
        slopes = self.slopes(predictors)
        return self._summed(self.value(predictors), slopes, slopes, change, weights)

    def total_rate(self, change: Change, weights: Array) -> Array:
        """The weighted sum of `rate`."""
        moves = {j: move for j, move in self._moves(change).items() if j in self._slopes}
        none = 0 * self._slopes[next(iter(self._slopes))]
        slopes = {
            m: sum((self._curvatures[j, m] * move for j, move in moves.items()), none) for m in self._slopes
        }
        return self._summed(self.rate(change), slopes, self._slopes, change, weights)

    @functools.cached_property
    def _slopes(self) -> dict[int, Array]:
        return self.slopes(self.predictors)

    @functools.cached_property
    def _curvatures(self) -> dict[tuple[int, int], Array]:
        """Second derivatives, in a predictor that depends on the variables and then in any."""
        curvatures: dict[tuple[int, int], Array] = {}
        steps, auxiliary = self._steps, range(len(self.mean.model.slices), len(self.designs))
        for j in (j for j in steps if j not in auxiliary):
            slope = functools.partial(_partial, self.value, j=j, step=steps[j])
            for m in steps:
                curvatures[j, m] = (
                    curvatures[m, j]
                    if (m, j) in curvatures
                    else _partial(slope, self.predictors, m, steps[m])
                )
        return curvatures

    def _moves(self, change: Change) -> dict[int, Array | float]:
        """The change in each linear predictor."""
        model, moves = self.mean.model, {0: change.offset}
        for j, (place, (_, part)) in enumerate(zip(model.slices, model.family.parts, strict=True)):
            if part in change.columns:
                coefficients = change.bases[part] @ self.mean.theta[place]
                moves[j] = moves.get(j, 0.0) + change.columns[part] @ coefficients
        return moves

    def _summed(
        self,
        values: Array,
        on_designs: Mapping[int, Array],
        on_change: Mapping[int, Array],
        change: Change,
        weights: Array,
    ) -> Array:
        pieces, parts = [], self.mean.model.family.parts
        for j, x in enumerate(self.designs):
            piece = (on_designs[j] * weights) @ x.T if j in on_designs else np.zeros((len(values), len(x)))
            if j in on_change and j < len(parts) and (part := parts[j][1]) in change.columns:
                piece += (on_change[j] * weights) @ change.columns[part] @ change.bases[part]
            pieces.append(piece)
        return np.column_stack([values @ weights, self.mean.chained(np.concatenate(pieces, axis=1))])


Function = Callable[[Sequence[Array]], Array]
"""Of the predictors."""


def _partial(function: Function, at: Sequence[Array], j: int, step: Array | float) -> Array:
    """The derivative in argument j."""
    return central_difference(lambda n: function([*at[:j], at[j] + n * step, *at[j + 1 :]]), step)


def _trial_slopes(function: Function, at: Sequence[Array], j: int, steps: Array) -> Array:
    """The derivatives by each step. They are NaN where a user's mean raises, outside its domain."""
    wide = [np.broadcast_to(value, (len(steps), at[0].shape[1])) for value in at]
    try:
        return _partial(function, wide, j, steps)
    except Exception:
        if len(steps) == 1:
            return np.nan * function(at)
    return np.stack([_trial_slopes(function, at, j, step[None]) for step in steps], axis=1)


def _best_step(function: Function, at: Sequence[Array], j: int) -> float | None:
    """The step at which rounding gives way to truncation, whatever the units. None if nothing changes."""
    own_size = np.round(np.log10(np.abs(at[j]).max() or 1.0))
    steps = 10.0 ** np.union1d(STEP_DECADES, STEP_DECADES + own_size)[:, None]
    near, far = (_trial_slopes(function, at, j, steps * times) for times in (1.0, 1.7))
    size = np.abs(near).max(axis=(0, 2))
    if not (size > 0).any():
        return None
    rounding = VALUE_ROUNDING * np.abs(function(at)).max() / steps[:, 0]
    errors = np.nan_to_num((np.abs(near - far).max(axis=(0, 2)) + rounding) / size, nan=np.inf, posinf=np.inf)
    is_best = (errors < EXACT_SLOPE) | ((errors < USABLE_SLOPE) & (errors < np.append(errors[1:], np.inf)))
    return float(steps[np.argmax(is_best) if is_best.any() else np.argmin(errors), 0])
