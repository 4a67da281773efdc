"""The terms of a user's log-likelihood, each compiled and computed only when a procedure asks for it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.optional_jax import float64, load_jax
from misspec.core.terms import DenseTerms, Terms
from misspec.models.autodiff.compiling import Kernel, padded
from misspec.models.likelihood import kernels
from misspec.models.likelihood.tracing import Program

ROWS_PER_CALL = 2**13
"""About how many rows, over all members of a batch, one call of the compiled code should take."""
MOST_MEMBERS_PER_CALL = 16
"""A smaller batch is padded to this many, so more would waste arithmetic."""


@dataclass(frozen=True, eq=False)
class UserTerms(Terms):
    program: Program
    parameters: Array
    """All of them, free or not: shape (R, K)."""
    free: slice | Array
    columns: Mapping[str, Array]
    draws: Mapping[str, Array]
    """Shape (R, n, ...). They replace the columns of the same names."""
    n_rows: int
    length: int
    """The rows are padded to this many, since each new shape costs a compile."""
    is_whole: bool
    """Whether to get everything from each row's Hessian, which takes one compile but more arithmetic."""
    is_batch: bool
    """Whether to put several members of a batch in one call, so that small samples are not all overhead."""

    @functools.cached_property
    def _first(self) -> tuple[Array, ...]:
        if self.is_whole:
            return self._dense.derivatives[:2]
        loglik, scores = self._run(kernels.scores, 1, self._members_per_call)
        return loglik[:, : self.n_rows], scores[:, self.free, : self.n_rows]

    @functools.cached_property
    def _dense(self) -> DenseTerms:
        loglik, scores, hessians = (
            values[..., : self.n_rows] for values in self._run(kernels.hessians, 2, 1)
        )
        return DenseTerms(
            (loglik, scores[:, self.free], hessians[:, self.free][:, :, self.free]), self._third
        )

    @property
    def loglik(self) -> Array:
        return self._first[0]

    @property
    def scores(self) -> Array:
        return self._first[1]

    def without_derivatives(self) -> DenseTerms:
        compiled = self.program.compiled(kernels.over_members, kernels.logliks, order=0)
        (loglik,) = self._in_calls(compiled, self._members_per_call, ())
        return DenseTerms((loglik[:, : self.n_rows],), self._third)

    def hessian(self, weights: Array | None = None) -> Array:
        if self.is_whole or "_dense" in vars(self):
            return self._dense.hessian(weights)
        (total,) = self._run(kernels.summed_hessian, 2, self._members_per_call, self._padded_weights(weights))
        return total[:, self.free][:, :, self.free].copy()  # what JAX returns is read-only

    def traces(self, matrices: Array) -> Array:
        return self._dense.traces(matrices)

    def hessian_times(self, vectors: Array) -> Array:
        return self._dense.hessian_times(vectors)

    def trace_gradient(self, matrices: Array, weights: Array | None = None) -> Array:
        return DenseTerms((), self._third).trace_gradient(matrices, weights)

    def uncoupled(self, scales: Sequence[int]) -> DenseTerms:
        return self._dense.uncoupled(scales)

    def hessians(self, weights: Array | None, starts: Array, ends: Array) -> Array:
        return self._dense.hessians(weights, starts, ends)

    def _third(self, weights: Array | None) -> Array:
        (total,) = self._run(kernels.summed_third, 3, 1, self._padded_weights(weights))
        return total[:, self.free][:, :, self.free][..., self.free]

    @property
    def _members_per_call(self) -> int:
        return int(np.clip(ROWS_PER_CALL // self.length, 1, MOST_MEMBERS_PER_CALL)) if self.is_batch else 1

    @functools.cached_property
    def _shared(self) -> dict[str, Array]:
        return {name: padded(values, self.length) for name, values in self.columns.items()}

    def _padded_weights(self, weights: Array | None) -> Array:
        given = np.atleast_2d(np.ones(self.n_rows) if weights is None else weights)
        out = np.zeros((len(given), self.length))
        out[:, : self.n_rows] = given
        return out

    def _run(self, kernel: Kernel, order: int, per_call: int, *weights: Array) -> list[Array]:
        """The kernel's outputs, each with the batch on its first axis.

        Guarded steps cost time, so they are used only where a finite log-likelihood lacks derivatives.
        """
        compiled = functools.partial(self.program.compiled, kernels.over_members, kernel, order=order)
        outputs = self._in_calls(compiled(), per_call, weights)
        is_finite = np.all(list(map(_is_finite, outputs)), axis=0)
        if is_finite.all():
            return outputs
        loglik = outputs[0] if len(outputs) > 1 else self.loglik
        if (_is_finite(loglik) & ~is_finite).any():
            return self._in_calls(compiled(is_guarded=True), per_call, weights)
        return outputs

    def _in_calls(
        self, compiled: Callable[..., Any], per_call: int, weights: tuple[Array, ...]
    ) -> list[Array]:
        jax = load_jax()
        last_row = np.minimum(np.arange(self.length), self.n_rows - 1)
        draws = {name: values.take(last_row, axis=1) for name, values in self.draws.items()}
        shared = {name: values for name, values in self._shared.items() if name not in draws}
        varying = (self.parameters, draws, *weights)
        size = max(map(len, jax.tree.leaves(varying)))
        with float64():
            rows = jax.device_put(shared) if size > per_call else shared
        outputs = []
        for start in range(0, size, per_call):
            members = np.arange(start, start + per_call)
            own = jax.tree.map(functools.partial(np.take, indices=members, axis=0, mode="clip"), varying)
            outputs.append(compiled(rows, *own))
        return [
            parts[0][:size] if len(parts) == 1 else np.concatenate(parts)[:size]
            for parts in zip(*outputs, strict=True)
        ]


def _is_finite(values: Array) -> Array:
    """For each member of a batch, whether all its values are finite."""
    return np.asarray(np.isfinite(values).all(axis=tuple(range(1, values.ndim))))
