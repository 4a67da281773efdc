"""A user's likelihood with random effects behind the model interface."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Reduced, Response
from misspec.core.link import Link
from misspec.core.model import SolverHints
from misspec.core.sample import GROUP_CODE, Sample
from misspec.core.tolerances import WORST_QUADRATURE_ERROR
from misspec.errors import ConvergenceError, listing
from misspec.io.table import Table
from misspec.models.hierarchical.groups import labelled
from misspec.models.hierarchical.integrated import Integrated, starting_sds
from misspec.models.hierarchical.structure import Rank, Structure, Term
from misspec.models.likelihood.given_effects import GivenEffects
from misspec.models.likelihood.integral import UserIntegral
from misspec.models.likelihood.model import UserModel
from misspec.models.likelihood.series import SeriesModel, whole_series

GROUPS_PER_BLOCK = 2**10
"""Groups times data sets."""
PILOT_GROUPS = 200
"""A large sample takes its early steps, and chooses its nodes, on about this many."""
WIDEST_START = 1.0
"""Of a standard deviation on the log or logit scale."""


@dataclass(frozen=True, eq=False, repr=False)
class RandomLikelihood(Integrated):
    """A parameter that varies is normal on the scale of its link, and theta holds its median."""

    conditional: GivenEffects

    @classmethod
    def of(cls, given: GivenEffects, random: tuple[str, ...], labels: pd.Index) -> RandomLikelihood:
        term = Term(str(labels.name), 0, 0, random, np.eye(len(random)), True, (Rank.FREE,) * len(random))
        return cls(given, structure=Structure((term,) if random else ()), labels=[labels])

    @property
    def given(self) -> GivenEffects:
        return self.conditional

    @functools.cached_property
    def varying(self) -> tuple[str, ...]:
        return tuple(name for term in self.structure.terms for name in term.effects)

    @property
    def description(self) -> str:
        return self.given.description + (f" with random {listing(self.varying)}" if self.varying else "")

    @functools.cached_property
    def random(self) -> Array:
        """Their places in theta."""
        return np.array([self.given.names.index(name) for name in self.varying], dtype=int)

    @functools.cached_property
    def _link(self) -> Link:
        is_random, (lower, upper) = np.isin(self.given.names, self.varying), self.given.bounds
        return Link(np.where(is_random, lower, -np.inf), np.where(is_random, upper, np.inf))

    @property
    def note(self) -> str:
        lower, upper = self.given.bounds
        scales = [_scale(self.given.names[j], lower[j], upper[j]) for j in self.random]
        note = f"Between {self.observations}, the law of {listing(scales)} is taken to be normal."
        if scales == list(self.varying):
            return note
        return f"{note} Each sd is on that scale, and each parameter is the median group's."

    @np.errstate(all="ignore")
    def with_effects(self, theta: Array, effects: Array) -> Array:
        """The user's parameters in groups with these effects, from the shape (..., q) to (..., k)."""
        moves = effects @ np.eye(self.n_fixed)[self.random]
        return self._link.inverse(self._link(theta[: self.n_fixed]) + moves)

    def integral(self, theta: Array, block: Block) -> UserIntegral:
        own, factor = theta[:, : self.n_fixed], self.structure.factor(theta[:, self.n_fixed :])
        return UserIntegral(self.given, block, own, self._link, self.random, factor, self.n_nodes)

    @property
    def dispersions(self) -> tuple[str, ...]:
        return self.structure.names

    def response(self, block: Block) -> Response | None:
        return self.given.response(block)

    def variables(self, block: Block) -> dict[str, Any]:
        return self.given.variables(block)

    # The search

    @functools.cached_property
    def hints(self) -> SolverHints:
        advice = dict(self.given.hints.advice)
        advice["non-finite"] += " A random parameter takes every value within its bounds."
        advice["no maximum"] = "Remove or fix that part of the model, or take the parameter out of random."
        return SolverHints(
            rows_for=_rows_for,
            batch_size=_batch_size,
            has_exact_start=not self.structure.is_linear,
            pilot_rows=max(PILOT_GROUPS, 30 * len(self.names)),
            advice=advice,
        )

    @np.errstate(all="ignore")
    def start(self, sample: Sample) -> Array:
        own, groups = self.given.start(sample), sample.thinned(PILOT_GROUPS).table
        shared = np.tile(own, (len(groups), 1))
        _, scores, hessians = self.given.at(shared, groups.columns, np.arange(len(groups)), 2)
        scores, hessians = self._link.derivatives(self._link(own), scores, hessians)
        deviations = (scores - scores.mean(axis=0)).T
        sds = starting_sds(deviations, np.abs(hessians.diagonal(axis1=1, axis2=2)).T)
        is_bounded = np.isfinite(np.stack(self.given.bounds)).any(axis=0)
        sds = np.where(is_bounded, np.minimum(sds, WIDEST_START), sds)[self.random]
        return np.concatenate([own, *(self.start_of(term, sds) for term in self.structure.terms)])

    def second_start(self, first: Array, theta: Array, hessian: Array, sample: Sample) -> None:
        """Nothing is known of where a user's model has other maxima."""

    def refined(self, theta: Array, sample: Sample, n_groups: int) -> Self:
        """More nodes would not find a second hill that lies far from the first."""
        model, groups = super().refined(theta, sample, n_groups), sample.thinned(PILOT_GROUPS).table
        error = model.integral(theta[None], groups).missed().mean() * n_groups if self.varying else 0.0
        if error > WORST_QUADRATURE_ERROR:
            raise ConvergenceError(
                f"In some {self.observations}, values of {listing(self.varying)} that lie far apart fit "
                f"about equally well, so the log-likelihood would be too low by {error:.2g}. Bound each so "
                "that only one value remains, as with one sign or one turn of an angle."
            )
        return model

    def reduced(self, theta: Array, moving: Mapping[str, float]) -> Reduced | None:
        """Where a parameter that all groups share reaches its bound."""
        if not set(moving) <= set(self.given.names) - set(self.varying):
            return None
        if (limit := self.given.reduced(theta[: self.n_fixed], moving)) is None:
            return None
        assert isinstance(limit.model, GivenEffects)
        return replace(limit, model=replace(self, conditional=limit.model))

    # Simulation

    simulates_rows_alone = True

    @property
    def cannot_simulate(self) -> str | None:
        return self.given.cannot_simulate

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        """New effects for every group. The simulator then sees one group at a time, with its own values."""
        (factor,) = self.structure.factor(theta[None, self.n_fixed :]).value
        values = self.with_effects(theta, rng.standard_normal((len(block), size, factor.shape[1])) @ factor.T)
        each = [
            self.given.simulate(own, self.given.alone(block, j), rng, size) for j, own in enumerate(values)
        ]
        stacked = {name: np.stack([draws[name] for draws in each], axis=1) for name in each[0]}
        return {name: draws.reshape(size, *block.columns[name].shape) for name, draws in stacked.items()}

    def probe_functions(self, theta: Array, sample: Sample) -> None:
        self.given.probe_functions(theta[: self.n_fixed], sample)


def summed(model: SeriesModel, sample: Sample, labels: pd.Index) -> tuple[RandomLikelihood, Sample]:
    """The same model with no effects, whose observations are its whole series."""
    groups = whole_series(sample, model.series, str(labels.name))
    shared = {each.name: getattr(model, each.name) for each in fields(UserModel)}
    given = replace(GivenEffects(**shared), n_rows=groups.n_rows)
    return RandomLikelihood.of(given, (), labels), groups


def with_labels(sample: Sample, table: Table, names: Sequence[str]) -> Sample:
    """A sample of groups that knows their ids."""
    columns, groups = table.read(names, names)[0], sample.table
    codes, labels = labelled([np.asarray(columns[name][groups.rows]) for name in names]).factorize(sort=True)
    coded = sample.map(lambda _: replace(groups, columns={**groups.columns, GROUP_CODE: codes}))
    return coded.with_sampling(group_labels=labels.to_flat_index().rename(":".join(names)))


def _scale(name: str, lower: float, upper: float) -> str:
    """The `Link` as a formula."""
    above = f"{name} {'+' if lower < 0 else '-'} {abs(lower):g}" if lower else name
    if np.isinf(upper):
        return name if np.isinf(lower) else f"log({above})"
    if np.isinf(lower):
        return f"-log({upper:g} - {name})"
    return (
        f"logit({name})" if (lower, upper) == (0, 1) else f"the logit of {name} from {lower:g} to {upper:g}"
    )


def _rows_for(batch: int) -> int:
    return max(GROUPS_PER_BLOCK // batch, 4)


def _batch_size(n_groups: int) -> int:
    return int(np.clip(GROUPS_PER_BLOCK // n_groups, 1, 50))
