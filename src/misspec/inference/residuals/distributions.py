"""The fitted distribution of each row's response: from a declared distribution function, or from draws."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasResponse, Response, cannot_simulate, simulator_of
from misspec.core.model import Model
from misspec.errors import InferenceError
from misspec.models.regression.means import HasMean

SIMULATIONS = 400
"""How many draws a response is ranked among."""
LOST_TAIL = 2.0**-54
"""The largest upper tail that 1 - cdf rounds to zero."""


class Tails(NamedTuple):
    """The chances of less than what each row shows, of just that, and of more. Each keeps its own digits."""

    below: Array
    at: Array
    above: Array


class Distribution(Protocol):
    """All that residuals ask of a model, for the rows of one block."""

    def tails(self) -> Tails: ...

    def mass(self, value: int) -> Array:
        """For a discrete response, each row's chance of this value."""


@dataclass(frozen=True, eq=False)
class Declared:
    model: HasMean
    theta: Array
    block: Block
    response: Response

    @functools.cached_property
    def _predictors(self) -> list[Array]:
        return self.model.predictors(self.theta[None], self.block)

    @functools.cached_property
    def _columns(self) -> dict[str, Array]:
        return {name: self.block.column(name) for name in self.model.family.columns}

    def _at(self, role: str, y: Array) -> Array:
        values = getattr(self.model.family, role)(y[None], *self._predictors, **self._columns)
        return np.broadcast_to(np.asarray(values, dtype=float), (1, len(y)))[0]

    def mass(self, value: int) -> Array:
        y, valid = np.full(len(self.block), float(value)), self.model.family.valid
        is_possible = np.ravel(valid(y[None], **self._columns)) if valid else True
        return np.exp(self._at("logpdf", np.where(is_possible, y, self.response.values))) * is_possible

    def tails(self) -> Tails:
        """The likelihood of a discrete or censored row is the chance of what it shows."""
        response, y = self.response, self.response.values
        side = np.zeros(len(y)) if response.censoring is None else response.censoring
        at_most = self._at("cdf", y)
        if not np.allclose(at_most, np.clip(at_most, 0, 1)):
            raise InferenceError(
                f"The cdf of the family {self.model.family.name!r} is not from 0 to 1 in every row. "
                "Correct it, or leave it out so that the residuals are simulated."
            )
        above = self._at("sf", y) if self.model.family.sf else np.maximum(1 - at_most, LOST_TAIL)
        if not response.discrete and not side.any():
            return Tails(at_most, np.zeros(len(y)), above)
        log_at = np.where(response.discrete | (side != 0), self._at("logpdf", y), -np.inf)
        at, rest = np.exp(log_at), -np.expm1(log_at)
        below = np.select([side < 0, side > 0], [0.0, rest], np.maximum(at_most - at, 0))
        return Tails(below, at, np.select([side < 0, side > 0], [rest, 0.0], above))


@dataclass(frozen=True, eq=False)
class Simulated:
    draws: Array
    """Shape (R, n)."""
    observed: Array

    def mass(self, value: int) -> Array:
        return (self.draws == value).mean(axis=0)

    def tails(self) -> Tails:
        """The response counts as one more draw, so that its randomised rank is exactly uniform."""
        count = len(self.draws) + 1
        below, above = (self.draws < self.observed).sum(axis=0), (self.draws > self.observed).sum(axis=0)
        return Tails(below / count, (count - below - above) / count, above / count)


def is_declared(model: Model) -> bool:
    return isinstance(model, HasMean) and model.family.cdf is not None


def response_of(model: Model, block: Block) -> Response:
    """Raises unless the model gives it a distribution."""
    response = model.response(block) if isinstance(model, HasResponse) else None
    if response is not None and response.is_quasi:
        raise InferenceError(
            f"This fit is a quasi-likelihood, which gives {response.name} a mean but no distribution, so it "
            "has no quantile residuals. Plot the response against fit.predict(), or choose a family "
            "for amounts."
        )
    if not is_declared(model) and (reason := cannot_simulate(model)):
        remedy = " Give it cdf= or simulate=." if isinstance(model, HasMean) else ""
        raise InferenceError(f"Residuals need a distribution function or a simulator. {reason}{remedy}")
    if response is None:
        raise InferenceError("Residuals need to know the response. Name its column with response=.")
    if response.values.ndim != 1:
        raise InferenceError(
            f"Residuals need one number for each observation, and there are several in {response.name}. "
            "Use ms.check to test this model."
        )
    return response


def distribution_of(model: Model, theta: Array, block: Block, rng: np.random.Generator) -> Distribution:
    response = response_of(model, block)
    if is_declared(model):
        assert isinstance(model, HasMean)
        return Declared(model, theta, block, response)
    return Simulated(_draws(model, theta, block, rng), response.values)


def prediction_of(model: Model, theta: Array, block: Block, rng: np.random.Generator) -> tuple[str, Array]:
    """Its name and values. Draws are made afresh, or their noise would be shared with the residuals."""
    name = response_of(model, block).name
    if not isinstance(model, HasMean):
        return f"Predicted {name}", _draws(model, theta, block, rng).mean(axis=0)
    family, predictors = model.family, model.predictors(theta[None], block)
    if family.mean is not None:
        with np.errstate(all="ignore"):
            mean = np.asarray(family.mean(*predictors, **{c: block.column(c) for c in family.columns}))[0]
        if family.levels:
            return f"Predicted level of {name}", mean @ np.arange(1, len(family.levels) + 1)
        if np.isfinite(mean).all():
            return f"Predicted {name}", mean
    return "Linear predictor", predictors[0][0]


def _draws(model: Model, theta: Array, block: Block, rng: np.random.Generator) -> Array:
    response = response_of(model, block)
    drawn = simulator_of(model).simulate(theta, block, rng, SIMULATIONS)
    if response.column not in drawn or np.isnan(drawn[response.column]).any():
        raise InferenceError(
            f"The simulator must draw a number for {response.name} in every row. Correct it."
        )
    return drawn[response.column]
