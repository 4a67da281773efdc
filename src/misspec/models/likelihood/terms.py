"""The terms of a user's log-likelihood, each compiled and computed only when a procedure asks for it."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.arrays import Array
from misspec.models.autodiff import jit, padded, run_jax
from misspec.models.likelihood.tracing import Program
from misspec.models.terms import DenseTerms, Terms

ROWS_PER_CALL = 2**13
MOST_MEMBERS_PER_CALL = 16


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
        loglik, scores = self._run("scores", self._members_per_call)
        return loglik[:, : self.n_rows], scores[:, self.free, : self.n_rows]

    @functools.cached_property
    def _dense(self) -> DenseTerms:
        loglik, scores, hessians = (values[..., : self.n_rows] for values in self._run("hessians", 1))
        return DenseTerms(
            (loglik, scores[:, self.free], hessians[:, self.free][:, :, self.free]), self._third
        )

    @property
    def loglik(self) -> Array:
        return self._first[0]

    @property
    def scores(self) -> Array:
        return self._first[1]

    def hessian(self, weights: Array | None = None) -> Array:
        if self.is_whole or "_dense" in vars(self):
            return self._dense.hessian(weights)
        (total,) = self._run("summed hessian", self._members_per_call, self._padded_weights(weights))
        return total[:, self.free][:, :, self.free].copy()  # what JAX returns is read-only

    def traces(self, matrices: Array) -> Array:
        return self._dense.traces(matrices)

    def hessian_times(self, vectors: Array) -> Array:
        return self._dense.hessian_times(vectors)

    def trace_gradient(self, matrices: Array, weights: Array | None = None) -> Array:
        return DenseTerms((), self._third).trace_gradient(matrices, weights)

    def hessians(self, weights: Array | None, starts: Array, ends: Array) -> Array:
        return self._dense.hessians(weights, starts, ends)

    def _third(self, weights: Array | None) -> Array:
        (total,) = self._run("summed third", 1, self._padded_weights(weights))
        return total[:, self.free][:, :, self.free][..., self.free]

    def out_of_range(self) -> tuple[int, str] | None:
        """The first row that indexes past the end of an array, and JAX's account of it."""
        checker = _index_checker(self.program)
        message = run_jax(lambda: checker(self.parameters[0], self._shared).get() or "").item()
        found = re.search(r"at mapped index (\d+): (.*)", message)
        return None if found is None else (int(found[1]), found[2].strip())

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

    def _run(self, kernel: str, per_call: int, *weights: Array) -> list[Array]:
        """The kernel's outputs, each with the batch on its first axis."""
        import jax

        last_row = np.minimum(np.arange(self.length), self.n_rows - 1)
        draws = {name: values.take(last_row, axis=1) for name, values in self.draws.items()}
        shared = {name: values for name, values in self._shared.items() if name not in draws}
        varying = (self.parameters, draws, *weights)
        size = max(map(len, jax.tree.leaves(varying)))

        def calls() -> Iterator[Any]:
            rows = jax.device_put(shared) if size > per_call else shared
            for start in range(0, size, per_call):
                members = np.arange(start, start + per_call)
                own = jax.tree.map(functools.partial(np.take, indices=members, axis=0, mode="clip"), varying)
                yield _compiled(self.program, kernel)(rows, *own)

        outputs = run_jax(list, calls())
        return [
            parts[0][:size] if len(parts) == 1 else np.concatenate(parts)[:size]
            for parts in zip(*outputs, strict=True)
        ]


@functools.lru_cache(maxsize=64)
def _compiled(program: Program, kernel: str) -> Any:
    """A function of the shared rows, and of a batch of parameters, draws and (for sums) weights."""
    import jax
    import jax.numpy as jnp

    def scores(flat: Any, rows: Any) -> Any:
        return jax.vmap(jax.value_and_grad(program), (None, 0), -1)(flat, rows)

    def hessians(flat: Any, rows: Any) -> Any:
        def along(direction: Any) -> Any:
            both, (_, change) = jax.jvp(lambda at: scores(at, rows), (flat,), (direction,))
            return *both, change

        return jax.vmap(along, out_axes=(None, None, 0))(-jnp.eye(len(flat)))

    def summed_hessian(flat: Any, rows: Any, weights: Any) -> Any:
        return (jax.hessian(lambda at: -jax.vmap(program, (None, 0))(at, rows) @ weights)(flat),)

    def summed_third(flat: Any, rows: Any, weights: Any) -> Any:
        def along(direction: Any) -> Any:
            return jax.jvp(lambda at: summed_hessian(at, rows, weights), (flat,), (direction,))[1]

        return jax.lax.map(along, jnp.eye(len(flat)))

    kernels: dict[str, Any] = {
        "scores": scores,
        "hessians": hessians,
        "summed hessian": summed_hessian,
        "summed third": summed_third,
    }

    def over_members(shared: Any, *varying: Any) -> Any:
        def of_member(flat: Any, draws: Any, *weights: Any) -> Any:
            return kernels[kernel](flat, shared | draws, *weights)

        if len(varying[0]) > 1:
            return jax.vmap(of_member)(*varying)
        return [output[None] for output in of_member(*jax.tree.map(lambda values: values[0], varying))]

    return jit(over_members)


@functools.lru_cache(maxsize=32)
def _index_checker(program: Program) -> Any:
    import jax
    from jax.experimental import checkify

    checked = checkify.checkify(program, checkify.index_checks)
    errors = jax.vmap(lambda flat, row: checked(flat, row)[0], (None, 0))
    return jit(errors)
