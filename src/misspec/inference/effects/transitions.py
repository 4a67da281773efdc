"""What a fitted sequence model says about each pair of states."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.sample import Sample
from misspec.errors import LimitError, SpecificationError
from misspec.inference.fit import Fit
from misspec.models.sequence.states import Labels
from misspec.result import Plottable

MOST_TABULATED_STATES = 2000
"""The limit on the side of a table of all pairs of states."""


@runtime_checkable
class HasTransitions(Protocol):
    """A model of sequences of states."""

    @property
    def states(self) -> Labels: ...

    def transition_counts(self, theta: Array, sample: Sample) -> Array:
        """Observed, predicted and possible steps: shape (3, d + 1, d). The last source is the start."""

    def mean_digraphs(self, sample: Sample) -> Iterator[tuple[str, Array, bool]]:
        """For each of the first entries of theta: its name, its digraph, and whether that is an average."""


@dataclass(frozen=True, eq=False, repr=False)
class Transitions(Plottable):
    """Counts of steps, with the source on the rows. Each step is predicted from its own observed past."""

    observed: pd.DataFrame
    predicted: pd.DataFrame
    possible: pd.DataFrame
    """How often the target was open on leaving the source."""
    first: pd.DataFrame
    """The observed and predicted counts of each state at the first step."""

    view = "transitions"
    exported = ("observed", "predicted", "first", "by_lag")

    @property
    def by_lag(self) -> pd.DataFrame:
        """Of the times that each lag in the order of the states was open, the share it was taken."""
        size = len(self.observed)
        lag = (np.arange(size) - np.arange(size)[:, None] + size - 1).ravel()
        sums = pd.DataFrame(
            {
                name: np.bincount(lag, np.ravel(getattr(self, name)))
                for name in ("observed", "predicted", "possible")
            },
            pd.RangeIndex(1 - size, size, name="lag"),
        ).query("possible > 0")
        return sums[["observed", "predicted"]].div(sums["possible"], axis=0)

    def misfits(self, count: int = 10) -> pd.DataFrame:
        """The pairs of states that are furthest from their prediction, by Freeman and Tukey's residual."""
        pairs = pd.DataFrame({"observed": self.observed.stack(), "predicted": self.predicted.stack()})
        pairs["residual"] = (
            np.sqrt(pairs["observed"]) + np.sqrt(pairs["observed"] + 1) - np.sqrt(4 * pairs["predicted"] + 1)
        )
        return pairs.iloc[np.argsort(-pairs["residual"].abs().to_numpy(), kind="stable")[:count]]


@dataclass(frozen=True, eq=False, repr=False)
class FittedDigraphs(Plottable):
    """What having just visited one state adds to the logit of another."""

    weights: pd.Series
    effects: dict[str, pd.DataFrame]
    """Each digraph times its weight, with the source on the rows. One that varies is averaged."""
    averaged: tuple[str, ...]
    """The digraphs that differ by sequence."""

    view = "digraphs"
    exported = ("weights", "effects", "total", "averaged")

    @property
    def total(self) -> pd.DataFrame:
        return sum(self.effects.values())


def transitions(fit: Fit) -> Transitions:
    """Observed against predicted steps between the states of a sequence fit.

    Parameters
    ----------
    fit
        A fit of a `SequenceModel`.

    Returns
    -------
    Transitions
        The `observed` and `predicted` counts, with `by_lag`, `misfits()` and `plot()`.

    Examples
    --------
    >>> import misspec as ms
    >>> model = ms.SequenceModel("abc", {"next": ms.lag_digraph(1)})
    >>> fit = ms.fit(model, ["abc", "acb", "ab", "bca", "cab", "abca"])
    >>> float(ms.transitions(fit).observed.loc["a", "b"])
    4.0
    """
    model = _sequence_model(fit, "transitions")
    sums = model.transition_counts(fit.estimate.theta, fit.estimate.sample)
    first = pd.DataFrame({"observed": sums[0, -1], "predicted": sums[1, -1]}, model.states.index("state"))
    observed, predicted, possible = (_by_pair(model, each[:-1]) for each in sums)
    return Transitions(observed, predicted, possible, first)


def fitted_digraphs(fit: Fit) -> FittedDigraphs:
    """The digraphs of a sequence fit, each times its estimated weight.

    Parameters
    ----------
    fit
        A fit of a `SequenceModel`.

    Returns
    -------
    FittedDigraphs
        The `effects` of each digraph on the logits, their `total`, and `plot()`.

    Examples
    --------
    >>> import misspec as ms
    >>> model = ms.SequenceModel("abc", {"next": ms.lag_digraph(1)})
    >>> fit = ms.fit(model, ["abc", "acb", "ab", "bca", "cab", "abca"])
    >>> bool(ms.fitted_digraphs(fit).total.loc["a", "b"] == fit.params["next"])
    True

    References
    ----------
    Golden, R. M. (1995). Making correct statistical inferences using a wrong probability model.
    Journal of Mathematical Psychology, 39, 3-20.
    """
    model = _sequence_model(fit, "fitted_digraphs")
    digraphs = list(model.mean_digraphs(fit.estimate.sample))
    if not digraphs:
        raise SpecificationError("The model has no digraphs to show.")
    effects = {
        name: _by_pair(model, weight * matrix + 0.0)  # adding zero turns -0 into 0
        for (name, matrix, _), weight in zip(digraphs, fit.estimate.theta, strict=False)
    }
    averaged = tuple(name for name, _, is_averaged in digraphs if is_averaged)
    return FittedDigraphs(fit.params[list(effects)], effects, averaged)


def _sequence_model(fit: Fit, caller: str) -> HasTransitions:
    if not isinstance(fit, Fit) or not isinstance(model := fit.estimate.model, HasTransitions):
        raise SpecificationError(f"{caller} takes one fit of a SequenceModel. From a stack, pick a group.")
    if len(model.states) > MOST_TABULATED_STATES:
        raise LimitError(
            f"{caller} tabulates all pairs of states. There are {len(model.states):,} states, and the limit "
            f"is {MOST_TABULATED_STATES:,}."
        )
    return model


def _by_pair(model: HasTransitions, values: Array) -> pd.DataFrame:
    return pd.DataFrame(values, model.states.index("from"), model.states.index("to"))
