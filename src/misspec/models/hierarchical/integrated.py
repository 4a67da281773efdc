"""What all models with random effects share: their covariance, its search, and the choice of nodes."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from misspec.core.arrays import Array
from misspec.core.blocks import DERIVED, Block
from misspec.core.capabilities import Reduced
from misspec.core.differences import central_difference
from misspec.core.matrices import unit_scale
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.terms import DenseTerms
from misspec.core.tolerances import (
    DIFFERENCE_STEP,
    NEGLIGIBLE_VARIANCE_GAIN,
    QUADRATURE_ERROR,
    QUADRATURE_ERROR_PER_GROUP,
    REFIT_ZERO,
    WORST_QUADRATURE_ERROR,
)
from misspec.errors import ConvergenceError, listing
from misspec.models.hierarchical.centring import centred_derivatives, centred_values, is_off_centre
from misspec.models.hierarchical.structure import Structure, Term

NODES = (5, 7, 9, 11, 14, 18, 23, 29, 37, 47, 59, 74, 93, 117, 147, 184, 230)
"""The numbers of nodes for each effect that are tried in turn. Each is checked against the next."""
MOST_NODES = 40_000
"""The limit on their product."""
MOST_INTEGRATED_EFFECTS = 3
"""The work of quadrature grows tenfold with each."""
KNOWN, KNOWN_AT = (f"{DERIVED}loglik", f"{DERIVED}score", f"{DERIVED}Hessian"), f"{DERIVED}theta"
"""The columns that hold each group's terms at the estimate, and that estimate."""
MOST_KNOWN_CELLS = 2**25
"""Larger Hessians are computed again whenever they are wanted."""


class Integral(Protocol):
    """The likelihood of a block's groups, for a batch of parameters or data sets."""

    def derivatives(self, order: int) -> tuple[Array, ...]:
        """As `DenseTerms` holds them."""

    def effects(self) -> list[tuple[Array, Array, Array]]:
        """For each level, its groups' codes, posterior means (G, q) and covariances (G, q, q)."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Integrated(Model):
    """The observations are groups. theta is that of the `given` model, and then that of the `structure`."""

    structure: Structure
    labels: Sequence[pd.Index]
    """For each level from the outermost, what the groups' codes stand for."""
    n_nodes: int = NODES[0]

    @property
    @abstractmethod
    def given(self) -> Model:
        """The model where the effects are zero."""

    @abstractmethod
    def integral(self, theta: Array, block: Block) -> Integral: ...

    @property
    def has_closed_form(self) -> bool:
        return False

    @property
    def observations(self) -> str:  # type: ignore[override]
        return f"groups of {self.labels[0].name}"

    @property
    def description(self) -> str:
        return self.given.description

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return (*self.given.names, *self.structure.names)

    @property
    def n_fixed(self) -> int:
        return len(self.given.names)

    @functools.cached_property
    def basis(self) -> Array:
        return block_diag(self.given.basis, np.eye(len(self.structure.names)))

    @functools.cached_property
    def bounds(self) -> tuple[Array, Array] | None:
        if self.structure.is_linear and self.given.bounds is None:
            return None
        endless, is_sd = np.full(self.n_fixed, np.inf), self.structure.is_sd
        lower, upper = self.given.bounds or (-endless, endless)
        least, most = np.where(is_sd, 0.0, -1.0), np.where(is_sd, np.inf, 1.0)
        if self.structure.is_linear:
            least[:], most[:] = -np.inf, np.inf
        return np.append(lower, least), np.append(upper, most)

    @np.errstate(all="ignore")
    def evaluate(self, theta: Array, block: Block, order: int = 2) -> DenseTerms:
        known = block.columns.get(KNOWN_AT)
        if (
            known is not None
            and not (block.draws or self.structure.is_linear)
            and np.array_equal(known[:1], theta)
        ):
            derivatives = tuple(np.moveaxis(block.columns[name], 0, -1)[None].copy() for name in KNOWN)
        else:
            derivatives = self.integral(theta, block).derivatives(min(order, 2))
        return DenseTerms(derivatives, functools.partial(self._third, theta, block, derivatives))

    @property
    def _off_centre(self) -> Iterator[tuple[Term, slice]]:
        """With the places of their parameters."""
        end = self.n_fixed
        for term in self.structure.terms:
            own = slice(end, end := end + len(term.free))
            if is_off_centre(term) and not self.structure.is_linear:
                yield term, own

    def centred(self, theta: Array) -> Array:
        found = theta.copy()
        for term, own in self._off_centre:
            found[:, own] = centred_values(term, theta[:, own])
        return found

    def centred_axes(self, theta: Array) -> Array:
        axes = np.eye(len(theta))
        for term, own in self._off_centre:
            axes[own, own] = centred_derivatives(term, theta[own])[0]
        return axes

    def centred_terms(self, theta: Array, block: Block) -> DenseTerms:
        terms = self.evaluate(theta[None], block)
        (scores,), (hessians,) = terms.derivatives[1:]
        for term, own in self._off_centre:
            hessians[own, own] += centred_derivatives(term, theta[own])[1] @ scores[own]
        return terms

    def remembered(self, theta: Array, sample: Sample) -> Sample:
        if sample.is_streamed or sample.n_rows * len(theta) ** 2 > MOST_KNOWN_CELLS:
            return sample

        def of_block(block: Block) -> tuple[list[Array], ...]:
            return tuple(
                [np.moveaxis(each[0], -1, 0)] for each in self.integral(theta[None], block).derivatives(2)
            )

        with np.errstate(all="ignore"):
            known = dict(
                zip(KNOWN, map(np.concatenate, sample.total(of_block, self.hints.block_rows)), strict=True)
            )
        known[KNOWN_AT] = np.tile(theta, (sample.n_rows, 1))
        return sample.map(lambda block: replace(block, columns={**block.columns, **known}))

    def _third(self, theta: Array, block: Block, known: Sequence[Array], weights: Array | None) -> Array:
        """By differences, in steps that one group would hardly notice and that stay within the bounds."""
        scores, hessians = known[1:]
        axes = np.stack([self.centred_axes(each) for each in theta])
        bends: Array = np.abs(np.einsum("...aj,...bj,...abn->...jn", axes, axes, hessians, optimize=True))
        sizes = np.mean(bends + (axes.mT @ scores) ** 2, axis=2)
        lower, upper = self.bounds or (-np.inf, np.inf)
        below, above = theta - lower, upper - theta
        room: Array = np.minimum(below, above)[..., None]
        limits = np.divide(room, np.abs(axes), out=np.full(axes.shape, np.inf), where=axes != 0)
        errors: Array = np.where(sizes > 0, sizes, 1.0) ** -0.5
        steps = DIFFERENCE_STEP * np.minimum(errors, limits.min(axis=1))

        def along(j: int) -> Array:
            move = steps[:, j, None] * axes[..., j]
            return central_difference(
                lambda n: self.evaluate(theta + n * move, block).hessian(weights), steps[:, j, None, None], 2
            )

        return np.stack([along(j) for j in range(theta.shape[1])], axis=-1) @ np.linalg.inv(axes)[:, None]

    # The search

    def start_of(self, term: Term, sds: Array) -> Array:
        """The term's parameters where its effects are independent."""
        if self.structure.is_linear:
            return term.coordinates(np.diag(sds))
        described = term.described(np.diag(sds))[1]
        return np.array([described[term.name(*entry)] for entry in term.free])

    @property
    def search_form(self) -> Self:
        return replace(self, structure=self.structure.linear)

    def to_search(self, theta: Array) -> Array:
        factors = self.structure.factors(theta[None, self.n_fixed :])
        pairs = zip(self.structure.terms, factors, strict=True)
        return np.concatenate([theta[: self.n_fixed], *(term.coordinates(f.value[0]) for term, f in pairs)])

    def from_search(self, points: Array, hessian: Array) -> tuple[Array, Array]:
        is_zero = np.abs(points) < REFIT_ZERO * unit_scale(hessian)
        is_zero[:, : self.n_fixed] = False
        return self._reported(np.where(is_zero, 0.0, points))

    def _reported(self, points: Array) -> tuple[Array, Array]:
        k, identity = self.n_fixed, np.eye(points.shape[1])
        factors = self.structure.linear.factors(points[:, k:])
        values, jacobians, end = [points[:, :k]], [np.tile(identity[:k], (len(points), 1, 1))], k
        for term, factor in zip(self.structure.terms, factors, strict=True):
            start, end = end, end + len(term.entries)
            for value, gradient in term.reported(factor):
                values.append(value[:, None])
                jacobians.append(gradient[:, None] @ identity[start:end])
        return np.hstack(values), np.hstack(jacobians)

    def reported_at(self, theta: Array) -> tuple[Array, Array]:
        """In the search, a parameter on its bound has no gradient, and its own coordinate stands for it."""
        if not self.structure.is_linear:
            return super().reported_at(theta)
        identity = np.eye(len(theta))
        (values,), (jacobian,) = self._reported(theta[None])
        return self.basis @ values, self.basis @ np.where(jacobian.any(axis=1)[:, None], jacobian, identity)

    @property
    def _is_approximate(self) -> bool:
        return not self.has_closed_form and len(self.structure.levels) > 0

    @property
    def roughest(self) -> Self:
        return replace(self, n_nodes=NODES[0])

    def _logliks(self, theta: Array, sample: Sample, n_nodes: int) -> Array:
        model = replace(self, n_nodes=n_nodes)
        pieces = sample.total(lambda b: [model.evaluate(theta[None], b, 0).loglik[0]], self.hints.block_rows)
        return np.concatenate(pieces)

    def is_exact(self, theta: Array, sample: Sample, loglik: float) -> bool:
        if not self._is_approximate:
            return True
        model = replace(self, n_nodes=_finer(self.n_nodes))
        finer = sample.total(
            lambda block: model.evaluate(theta[None], block, 0).loglik[0] @ block.row_weights,
            self.hints.block_rows,
        )
        return bool(abs(finer - loglik) <= _allowed_error(sample.n_rows))

    def refined(self, theta: Array, sample: Sample, n_groups: int) -> Self:
        """The model with enough nodes for `n_groups` like the sample's. It is this one if that has enough."""
        if not self._is_approximate:
            return self
        n_effects, allowed = len(self.structure.levels), _allowed_error(n_groups)
        ladder = [n for n in NODES[:-1] if n >= self.n_nodes and n**n_effects <= MOST_NODES]
        logliks = functools.cache(functools.partial(self._logliks, theta, sample))
        for n_nodes in ladder:
            error = np.abs(logliks(n_nodes) - logliks(_finer(n_nodes))).mean() * n_groups
            if not error > allowed:
                break
        if error > max(WORST_QUADRATURE_ERROR, allowed) and self.n_nodes == n_nodes:
            raise ConvergenceError(
                f"The likelihood cannot be integrated over the effects of {self.labels[0].name}: with "
                f"{n_nodes} nodes each it is still uncertain by {error:.2g}. They are enormous, as when the "
                "response hardly varies within groups. Use fewer random effects, or cluster in their place."
            )
        return self if n_nodes == self.n_nodes else replace(self, n_nodes=n_nodes)

    def settled(self, theta: Array, hessian: Array) -> tuple[Self, Reduced | None, Array]:
        """From the search's maximum: the model to report, what remains at any bound, and theta there."""
        gains = (theta / unit_scale(hessian)) ** 2
        values = np.where(gains < NEGLIGIBLE_VARIANCE_GAIN, 0.0, theta)[None, self.n_fixed :]
        terms, found = [], dict[str, float]()
        for term, factor in zip(self.structure.terms, self.structure.factors(values), strict=True):
            ranked, own = term.described(factor.value[0])
            terms.append(ranked)
            found |= own
        whole, rest = (
            replace(self, structure=Structure(tuple(each))) for each in (self.structure.terms, terms)
        )
        theta = np.append(theta[: self.n_fixed], [found[name] for name in rest.structure.names])
        held = {
            name: value for name, value in found.items() if name not in rest.names and not np.isnan(value)
        }
        if not held:
            return whole, None, theta
        note = (
            "The covariance of the random effects is on its boundary, at "
            f"{listing(f'{name} = {value:.4g}' for name, value in held.items())}. There is no standard error "
            f"for {listing(held)}, and the other errors take the boundary as given."
        )
        return whole, Reduced(rest, held, note), theta


def starting_sds(scores: Array, information: Array) -> Array:
    """From the excess variance of the groups' scores in each effect. Both have the shape (q, G)."""
    noise = information.sum(axis=1)
    excess = np.maximum(np.vecdot(scores, scores) - noise, 0.3 * noise)
    variances = excess / np.vecdot(information, information)
    return np.nan_to_num(np.sqrt(variances), nan=1.0, posinf=1.0)


def _finer(n_nodes: int) -> int:
    return NODES[NODES.index(n_nodes) + 1]


def _allowed_error(n_groups: int) -> float:
    return max(QUADRATURE_ERROR, QUADRATURE_ERROR_PER_GROUP * n_groups)
