"""A user's log-likelihood of a group, where each group has values of its own for the parameters."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import jax

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.terms import DenseTerms
from misspec.models.autodiff.compiling import padded
from misspec.models.likelihood import kernels
from misspec.models.likelihood.compiled import require_indices
from misspec.models.likelihood.model import UserModel
from misspec.models.likelihood.row import PRESENT
from misspec.models.likelihood.tracing import Program

VALUES_PER_CALL = 2**15
"""About how many of the data's values one call of the compiled code should take."""


@dataclass(frozen=True, eq=False, repr=False)
class GivenEffects(UserModel[Program]):
    """A series' terms are added up. All calls have one shape, so that each derivative is compiled once."""

    @functools.cached_property
    def block_rows(self) -> int:
        width = sum(math.prod(kind.shape) for kind in self.program.columns.values())
        return 1 << int(np.clip(np.log2(VALUES_PER_CALL / max(width, len(self.values))), 4, 10))

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> DenseTerms:
        """For the start, where all groups share theta."""
        groups = np.tile(np.arange(len(block)), len(theta))
        found = self.at(np.repeat(theta, len(block), axis=0), block.columns, groups, order)
        by_member = (each.reshape(len(theta), len(block), *each.shape[1:]) for each in found)
        return DenseTerms(tuple(np.moveaxis(each, 1, -1) for each in by_member), np.asarray)

    def at(self, theta: Array, columns: Mapping[str, Array], groups: Array, order: int) -> list[Array]:
        """Each of N groups at its own theta: log-likelihoods, scores (N, k) and minus Hessians (N, k, k)."""
        values = np.tile(self.values, (len(theta), 1))
        values[:, self.free] = theta

        def run(is_guarded: bool) -> list[Array]:
            compiled = self.program.compiled(_at_own_values, order, order=order, is_guarded=is_guarded)
            calls, length = [], self.block_rows
            for start in range(0, len(groups), length):
                own, chosen = (padded(each[start : start + length], length) for each in (values, groups))
                rows = {name: columns[name][chosen] for name in self.program.columns}
                calls.append(compiled(own, rows, columns[PRESENT][chosen]))
            return [np.concatenate(parts, axis=-1).T[: len(groups)] for parts in zip(*calls, strict=True)]

        found = run(is_guarded=False)
        totals = found[-1].reshape(len(groups), -1).sum(axis=1)
        if (np.isfinite(found[0]) & ~np.isfinite(totals)).any():
            found = run(is_guarded=True)
        if isinstance(self.free, slice):
            return found
        lines = np.arange(len(found[0]))
        return [each[np.ix_(lines, *[self.free] * rank)] for rank, each in enumerate(found)]

    def alone(self, block: Block, place: int) -> Block:
        """One group, as the simulator sees it."""
        if not self.program.is_series:
            return block.take(slice(place, place + 1))
        line = {name: values[place] for name, values in self.read(block.columns).items()}
        return Block(line, np.arange(block.columns[PRESENT].shape[1]))

    def trial_rows(self, sample: Sample) -> Block:
        return self.alone(sample.table, 0)

    def check(self, sample: Sample) -> None:
        block = sample.table
        require_indices(self.program, self.read(block.columns), block.rows, "the group that begins in ")


def _at_own_values(loglik: Callable[..., Any], is_reverse: bool, order: int) -> Callable[..., Any]:
    """The usual kernels, differentiated in a move that is added to each group's values."""

    def moved(move: Any, group: Any) -> Any:
        values, rows, present = group
        terms = loglik(values + move, rows)
        return terms.sum(where=present) if terms.ndim else terms

    kernel = (kernels.logliks, kernels.scores, kernels.hessians)[order](moved, is_reverse)
    return lambda values, rows, present: kernel(jax.numpy.zeros(values.shape[1]), (values, rows, present))
