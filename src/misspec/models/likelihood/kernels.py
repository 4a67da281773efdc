"""What is compiled for a user's likelihood: its derivatives, for each row or summed over rows.

Each kernel takes `loglik(flat, row)`, and whether it must do without forward-mode derivatives. Hessians and
third derivatives are of minus the log-likelihood.
"""

from collections.abc import Callable
from typing import Any

lazy import jax
lazy from jax.experimental import checkify

from misspec.models.autodiff.compiling import Kernel

Function = Callable[..., Any]


def logliks(loglik: Function, is_reverse: bool) -> Function:
    return lambda flat, rows: (jax.vmap(loglik, (None, 0))(flat, rows),)


def scores(loglik: Function, is_reverse: bool) -> Function:
    return jax.vmap(jax.value_and_grad(loglik), (None, 0), -1)


def hessians(loglik: Function, is_reverse: bool) -> Function:
    """Each row's log-likelihood, score and Hessian."""
    first = scores(loglik, is_reverse)

    def forward(flat: Any, rows: Any) -> Any:
        def along(direction: Any) -> Any:
            both, (_, change) = jax.jvp(lambda at: first(at, rows), (flat,), (direction,))
            return *both, change

        return jax.vmap(along, out_axes=(None, None, 0))(-jax.numpy.eye(len(flat)))

    def of_row(flat: Any, row: Any) -> Any:
        score, pullback, value = jax.vjp(
            lambda at: jax.value_and_grad(loglik)(at, row)[::-1], flat, has_aux=True
        )
        return value, score, *jax.vmap(pullback)(-jax.numpy.eye(len(flat)))

    return jax.vmap(of_row, (None, 0), -1) if is_reverse else forward


def summed_hessian(loglik: Function, is_reverse: bool) -> Function:
    jacobian = jax.jacrev if is_reverse else jax.jacfwd
    hessian = jacobian(jax.grad(_loss(loglik)))
    return lambda flat, rows, weights: (hessian(flat, rows, weights),)


def summed_third(loglik: Function, is_reverse: bool) -> Function:
    """One direction at a time, to save memory."""

    def third(flat: Any, rows: Any, weights: Any) -> Any:
        gradient = jax.grad(lambda at: _loss(loglik)(at, rows, weights))

        def forward(direction: Any) -> Any:
            return jax.jvp(jax.jacfwd(gradient), (flat,), (direction,))[1]

        def reverse(direction: Any) -> Any:
            return jax.jacrev(jax.grad(lambda at: gradient(at) @ direction))(flat)

        return (jax.lax.map(reverse if is_reverse else forward, jax.numpy.eye(len(flat))),)

    return third


def _loss(loglik: Function) -> Function:
    of_rows = jax.vmap(loglik, (None, 0))
    return lambda flat, rows, weights: -jax.numpy.vdot(of_rows(flat, rows), weights)


def series(loglik: Function, is_reverse: bool, order: int) -> Function:
    """The terms of some series and their derivatives up to `order`, with the parameters on the first axes."""

    def differentiated(function: Function) -> Function:
        def with_next(flat: Any, lines: Any) -> Any:
            def along(direction: Any) -> Any:
                values, changes = jax.jvp(lambda at: function(at, lines), (flat,), (direction,))
                return values, changes[-1]

            values, change = jax.vmap(along, out_axes=(None, 0))(jax.numpy.eye(len(flat)))
            return *values, change if len(values) == 1 else -change

        return with_next

    def row_by_row(flat: Any, lines: Any) -> Any:
        """Reverse mode takes a pass over the series for each of its rows."""

        def at(place: Any) -> Any:
            kernel = scores if order == 1 else hessians
            return kernel(lambda flat, line: loglik(flat, line)[place], is_reverse)(flat, lines)

        places = jax.numpy.arange(next(iter(lines.values())).shape[1])
        return [jax.numpy.moveaxis(values, 0, -1) for values in jax.lax.map(at, places)]

    if order == 0:
        return logliks(loglik, is_reverse)
    if is_reverse:
        return row_by_row
    first = differentiated(logliks(loglik, is_reverse))
    return first if order == 1 else differentiated(first)


def over_members(loglik: Function, is_reverse: bool, kernel: Kernel) -> Function:
    """A kernel as a function of the shared rows, and of a batch of parameters, draws and any weights."""
    function = kernel(loglik, is_reverse)

    def of_batch(shared: Any, *varying: Any) -> Any:
        def of_member(flat: Any, draws: Any, *weights: Any) -> Any:
            return function(flat, shared | draws, *weights)

        if len(varying[0]) > 1:
            return jax.vmap(of_member)(*varying)
        return [output[None] for output in of_member(*jax.tree.map(lambda values: values[0], varying))]

    return of_batch


def index_errors(loglik: Function, is_reverse: bool) -> Function:
    """For each row, any index past the end of an array."""
    checked = checkify.checkify(loglik, checkify.index_checks)
    return jax.vmap(lambda flat, row: checked(flat, row)[0], (None, 0))
