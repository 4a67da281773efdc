"""What only some models can do. A procedure asks for a capability, and never for a kind of model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import Model
from misspec.core.quadratic_forms import Symmetric
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.errors import InferenceError


@runtime_checkable
class Simulator(Protocol):
    @property
    def cannot_simulate(self) -> str | None:
        """Why this one of its kind has nothing to draw from, or None."""

    @property
    def simulates_rows_alone(self) -> bool:
        """Whether each row is drawn without regard to the others, so that any block will do."""

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        """`size` new responses for each row at one `theta`, as a block's `draws`."""


@runtime_checkable
class HasSeries(Protocol):
    """Each row's term is given the rows before it in its series, in the table's order."""

    def series_of(self, block: Block) -> Array:
        """Which series each row is in."""


def cannot_simulate(model: Model) -> str | None:
    if isinstance(model, Simulator):
        return model.cannot_simulate
    return "The model has no simulator. Write it as an ms.Likelihood, which can have one."


def simulator_of(model: Model) -> Simulator:
    if reason := cannot_simulate(model):
        raise InferenceError(reason)
    assert isinstance(model, Simulator)
    return model


@dataclass(frozen=True, eq=False)
class Reduced:
    """What remains of a model whose maximum is on the boundary of its parameters."""

    model: Model
    boundary: Mapping[str, float]
    """The parameters that were removed, and the limits they reached."""
    note: str
    is_reached: Callable[[Sample], bool] = lambda sample: True
    """Whether every row is at the limit. If only some are, there is no estimate."""


@runtime_checkable
class Reducible(Protocol):
    def reduced(self, theta: Array, moving: Mapping[str, float]) -> Reduced | None:
        """The model left when the `moving` parameters, each going up (+1) or down (-1), reach a limit.

        None means that they run to infinity with no model there, so that no estimate exists.
        """


@runtime_checkable
class Batchable(Protocol):
    """A model that can take any of its columns as draws, so that different samples make one batch."""

    @property
    def column_names(self) -> Sequence[str]:
        """Those that it reads from a block."""

    def for_samples_of(self, n_rows: int) -> Model:
        """The same model, set to work on many samples of about this size."""


@dataclass(frozen=True, eq=False)
class Profile:
    """A model at its estimate, with the rows that it kept."""

    model: Model
    sample: Sample
    theta: Array
    notes: tuple[str, ...]


@runtime_checkable
class AbsorbsEffects(Protocol):
    """A model with many further parameters, which it holds at their best values for any theta."""

    @property
    def absorbed(self) -> Mapping[str, int]:
        """The number of levels of each factor."""

    @property
    def n_effects(self) -> int:
        """How many of the effects are free."""

    def profile(self, sample: Sample) -> Profile:
        """Search for theta and the effects together."""

    def moved(self, theta: Array, sample: Sample) -> Profile | None:
        """The fitted rows with the best effects for another theta, if they are found."""

    def refit(self, sample: Sample) -> tuple[Array, Array] | None:
        """Theta and its Hessian for the fitted rows with other weights, if the search ends."""

    def for_leaving_out(self, sample: Sample, inverse_hessian: Array) -> Sample:
        """The sample with the leverage that the effects give its units, for `leave_out_terms`."""

    def leave_out_terms(self, block: Block) -> Terms:
        """Those whose sums over a unit are what leaving it out takes from the score and the Hessian."""

    def in_groups(self, sample: Sample) -> Sample:
        """Where rows are too few to stand without the rest of their level, the levels are the clusters."""


@runtime_checkable
class HasSearchForm(Protocol):
    @property
    def search_form(self) -> Any:
        """The same model in parameters with no bounds, on which `second_start` to `settled` are called."""

    def to_search(self, theta: Array) -> Array:
        """The same point in those."""

    def from_search(self, points: Array, hessian: Array) -> tuple[Array, Array]:
        """The reverse for a batch of refits, with the Jacobians. A parameter on a bound has a row of zeros.

        `hessian` is the search's at the estimate, and tells what is too small to differ from zero.
        """

    def second_start(
        self, first: Array, theta: Array, hessian: Array, sample: Sample
    ) -> tuple[Array, Array] | None:
        """Where to search again, if there may be a higher maximum than `theta`.

        That was found from `first`, and `hessian` is the mean of the observations' there. With the start come
        the directions in which to move first, as columns.
        """

    @property
    def roughest(self) -> Model:
        """The same model in its first approximation, which is the same for all of its kind."""

    def is_exact(self, theta: Array, sample: Sample, loglik: float) -> bool:
        """Whether a better approximation gives the same log-likelihood."""

    def refined(self, theta: Array, sample: Sample, n_rows: int) -> Model:
        """Itself if its likelihood is exact enough for so many rows like these, or else one that is."""

    def settled(self, theta: Array, hessian: Array) -> tuple[Model, Reduced | None, Array]:
        """From its maximum: the model to report, what remains at any bound, and theta there."""

    def centred(self, theta: Array) -> Array:
        """A batch of theta, as it would be if the variables of random slopes were centred."""

    def centred_axes(self, theta: Array) -> Array:
        """The gradients of theta in those parameters, whose bounds are the same."""

    def centred_terms(self, theta: Array, block: Block) -> Terms:
        """The terms in theta, but with the curvature that each observation has in those parameters."""

    def remembered(self, theta: Array, sample: Sample) -> Sample:
        """The sample with its terms at the estimate, which are costly and which most procedures want."""


@runtime_checkable
class HasGroups(Protocol):
    """A model whose observations are groups of a regression's rows."""

    @property
    def regression(self) -> Model: ...

    def rows(self, block: Block) -> Block:
        """Those of a block's groups, one group after another."""

    def sum_by_group(self, values: Array, block: Block) -> Array:
        """From a value for each of those rows."""


@runtime_checkable
class HasCells(Protocol):
    def empty_cells(self, flat: Array) -> list[str]:
        """The combinations of levels that explain directions, shape (k, d), in which nothing changes."""


@runtime_checkable
class HasRemarks(Protocol):
    def remarks(self, hessian: Array, nobs: int) -> tuple[str, ...]:
        """What theory has to say about a regular maximum with this Hessian."""


@runtime_checkable
class HasUserFunctions(Protocol):
    def probe_functions(self, theta: Array, sample: Sample) -> None:
        """Note what a simulator and the like give at the estimate. Elsewhere they may fail or never end."""


@dataclass(frozen=True, eq=False)
class Response:
    """What the log-likelihoods of a block are log-probabilities, or log-densities, of."""

    name: str
    """As the user wrote it, such as "log(y)"."""
    values: Array
    discrete: bool
    """Whether the likelihood is a probability mass."""
    variables: tuple[str, ...]
    """The columns of the user's table that it is made from."""
    column: str = "y"
    """The block column that holds it."""
    censoring: Array | None = None
    """-1 or 1 where the row says only that the response is below or above its value, and else 0."""
    trials: Array | None = None
    """How many trials each value is the successes of."""
    given: str = ""
    """What the likelihood conditions on and a rival might not, such as "their lengths"."""
    is_quasi: bool = False
    """Whether some values cannot come from the model's distribution."""
    entry: Array | None = None
    """The value that each row's response had to pass for the row to be seen."""


@runtime_checkable
class HasResponse(Protocol):
    def response(self, block: Block) -> Response | None:
        """None leaves it among the block's columns, unnamed."""


@runtime_checkable
class HasVariables(Protocol):
    def variables(self, block: Block) -> dict[str, Any]:
        """The user's columns, other than the response, that have one number or label in each row."""


@dataclass(frozen=True, eq=False)
class LinearForm:
    """How a model depends on theta, whose first entries are the coefficients of each design in turn."""

    designs: Sequence[Array]
    """For each linear predictor, its transposed design matrix."""
    prefixes: Sequence[str]
    """For each, what its names begin with, which tells the same predictor in a law and in its limit."""
    offset: Array | None
    """What is added to the first predictor."""
    law: str
    limits: frozenset[str]
    """The laws that this one tends to as some parameters go to infinity."""
    random: frozenset[str] = frozenset()
    """The parameters of any random effects. The designs then have a column for each row of each group."""


@runtime_checkable
class HasDispersions(Protocol):
    @property
    def dispersions(self) -> tuple[str, ...]:
        """The parameters that only set the spread of the response."""


@runtime_checkable
class HasLinearPredictors(HasDispersions, Protocol):
    def is_effect(self, name: str) -> bool:
        """Whether a parameter is one to show first, as an intercept, a cutpoint or a spread is not."""

    def linear_form(self, block: Block) -> LinearForm:
        """The designs, which show which models lie inside this one."""


@dataclass(frozen=True)
class Coefficient:
    terms: tuple[str, ...]
    """The names of its term, the shortest first. An intercept's is its own."""
    ratio: str | None
    """What its exponential is, such as "odds ratio"."""
    is_effect: bool


@runtime_checkable
class HasFormula(Protocol):
    @property
    def coefficients(self) -> Mapping[str, Coefficient]:
        """By name, those of the linear predictors."""


def coefficients_of(model: Model) -> Mapping[str, Coefficient]:
    return model.coefficients if isinstance(model, HasFormula) else {}


@runtime_checkable
class HasSettings(Protocol):
    @property
    def fixed(self) -> Mapping[str, float]:
        """Settings that a larger model might estimate, with their values here."""


@runtime_checkable
class HasNullMoments(Protocol):
    @property
    def has_null_moments(self) -> bool:
        """Whether this one of its kind has them in closed form."""

    @property
    def n_mean_coefficients(self) -> int:
        """How many of the first entries of theta make up the linear predictor of the mean."""

    def null_moments(self, theta: Array, block: Block, matrices: Symmetric) -> tuple[Array, Array, Array]:
        """With m = tr(L (g g' - H)), the rows' sums of E[m m'], E[m g'] and E[g g'], for a batch of theta."""


def has_null_moments(model: Model) -> TypeGuard[HasNullMoments]:
    return isinstance(model, HasNullMoments) and model.has_null_moments


class AddedTerms(Protocol):
    """Some m terms that a fitted model may lack, each with a score that is a column times a residual."""

    @property
    def kinds(self) -> Sequence[str]:
        """Of each: "link", "curve", "wave", "product", "dispersion" or "zeros"."""

    def scores(self, theta: Array, block: Block, terms: Terms) -> list[tuple[Array, Array]]:
        """Some columns of about unit size, shape (., n), with the residuals that they share, shape (R, n)."""

    def gradients(self, block: Block, terms: Terms) -> list[Array]:
        """Those in theta of each of the residuals, shape (k, n), from the terms at the fit."""


@runtime_checkable
class ProposesTerms(Protocol):
    def added_terms(self, theta: Array, sample: Sample) -> AddedTerms:
        """Those that `check` tests."""
