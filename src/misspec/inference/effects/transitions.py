"""What a fitted sequence model says about each pair of states."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.errors import LimitError, SpecificationError
from misspec.inference.fit import Fit
from misspec.models.sequence.links import Links, Shared
from misspec.models.sequence.model import DigraphModel
from misspec.models.sequence.states import lengths_of
from misspec.result import Plottable

MOST_STATES = 2000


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
    """Observed against predicted steps between the states of a sequence fit."""
    model, theta = _sequence_model(fit, "transitions"), fit.estimate.theta
    size = len(model.states)

    def counts(block: Block) -> Array:
        """Observed, predicted and possible. The last source stands for the start."""
        y, sums = block.columns["y"], np.zeros((3, size + 1, size))
        weights = block.row_weights
        for t, lines, chances in model.next_states(theta, block, lengths_of(y), y):
            sources = y[lines, t - 1] if t else np.full(len(lines), size)
            np.add.at(sums[0], (sources, y[lines, t]), weights[lines])
            np.add.at(sums[1], sources, chances * weights[lines, None])
            np.add.at(sums[2], sources, (chances > 0) * weights[lines, None])
        return sums

    sums = fit.estimate.sample.total(counts, max(model.walk_rows(1), 512))
    first = pd.DataFrame({"observed": sums[0, -1], "predicted": sums[1, -1]}, model.states.index("state"))
    observed, predicted, possible = (_by_pair(model, each[:-1]) for each in sums)
    return Transitions(observed, predicted, possible, first)


def fitted_digraphs(fit: Fit) -> FittedDigraphs:
    """The digraphs of a sequence fit, each times its estimated weight."""
    model, sample = _sequence_model(fit, "fitted_digraphs"), fit.estimate.sample
    digraphs = dict(zip(model.names, model.design.digraphs, strict=False))
    states = np.arange(len(model.states))
    if not digraphs:
        raise SpecificationError("The model has no digraphs to show.")
    effects = {}
    for (name, links), weight in zip(digraphs.items(), fit.estimate.theta, strict=False):

        def summed(block: Block, links: Links = links) -> Array:
            weights = block.row_weights
            return np.array([weights @ links.leaving(np.full(len(block), s), block.columns) for s in states])

        is_shared = isinstance(links, Shared)
        mean = links.leaving(states, {}) if is_shared else sample.total(summed, 1024) / sample.nobs
        effects[name] = _by_pair(model, weight * mean + 0.0)
    averaged = tuple(name for name, links in digraphs.items() if not isinstance(links, Shared))
    return FittedDigraphs(fit.params[list(digraphs)], effects, averaged)


def _sequence_model(fit: Fit, caller: str) -> DigraphModel:
    if not isinstance(fit, Fit) or not isinstance(model := fit.estimate.model, DigraphModel):
        raise SpecificationError(f"{caller} takes one fit of a SequenceModel. From a stack, pick a group.")
    if len(model.states) > MOST_STATES:
        raise LimitError(
            f"{caller} tabulates all pairs of states. There are {len(model.states):,} states, and the limit "
            f"is {MOST_STATES:,}."
        )
    return model


def _by_pair(model: DigraphModel, values: Array) -> pd.DataFrame:
    return pd.DataFrame(values, model.states.index("from"), model.states.index("to"))
