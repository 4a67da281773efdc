"""The log-likelihood of the order of the states, and its derivatives, summed within each sequence.

Each step is a conditional logit, so the derivatives are cumulants of V under the choice probabilities.
They come as a list, as far as the order asked for: the log-likelihood (R, n), the score (R, n, k), and minus
the second and third derivatives. An estimated mu is the last of the k parameters.
"""

import numpy as np

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.models.sequence.memory import Design, Walk, longest_first


def softmax_step(values: Array, coefficients: Array, barred: Array | None) -> tuple[Array, Array]:
    """The probabilities (n, r, d) and log normaliser (n, r) of n situations under r sets of coefficients."""
    logits = coefficients @ values
    if barred is not None:
        logits += barred[:, None]
    top = logits.max(axis=-1, keepdims=True)
    logits -= top
    chances = np.exp(logits, out=logits)
    total = chances @ np.ones((chances.shape[-1], 1))
    chances /= total
    return chances, (top + np.log(total))[..., 0]


def cumulants(values: Array, chances: Array, order: int) -> list[Array]:
    """The first `order` cumulants of the values (n, k, d): shapes (n, r, k), (n, r, k, k) and so on."""
    (n, r, d), k, across = chances.shape, values.shape[1], values.swapaxes(1, 2)
    found = [chances @ across] if order else []
    if order >= 2:
        weighted = values[:, None] * chances[:, :, None]
        second = (weighted.reshape(n, r * k, d) @ across).reshape(n, r, k, k)
        second -= found[0][..., None] * found[0][..., None, :]
        found.append(second)
    if order >= 3:
        centred = values[:, None] - found[0][..., None]
        pairs = (centred * chances[:, :, None])[:, :, :, None] * centred[:, :, None]
        found.append((pairs.reshape(n, r, k * k, d) @ centred.swapaxes(2, 3)).reshape(n, r, k, k, k))
    return found


def markov_values(design: Design) -> Array:
    """V after each state, and last of all at the first step: shape (d + 1, k, d)."""
    walk = Walk(design, {}, design.n_states, 0.0)
    first = walk.values[:1].copy()
    walk.reach(design.n_states, np.arange(design.n_states))
    return np.concatenate([walk.values, first])


def markov_derivatives(table: Array, coefficients: Array, y: Array, order: int) -> list[Array]:
    """Where only the last state matters there are d + 1 situations, so each is worked out once."""
    (n_sets, n, length), k = y.shape, table.shape[1]
    steps = np.flatnonzero(y >= 0)
    sequence, flat = steps // max(length, 1), y.ravel()
    last = np.where(steps == sequence * length, len(table) - 1, flat[steps - 1])
    visits = np.bincount(sequence * len(table) + last, minlength=n_sets * n * len(table)).astype(float)
    picked = table[last, :, flat[steps]].T
    chosen = np.column_stack([np.bincount(sequence, row, n_sets * n) for row in picked]).reshape(n_sets, n, k)

    def summed(each: Array) -> Array:
        by_member = each.reshape(len(table), len(coefficients), -1).swapaxes(0, 1)
        return (visits.reshape(n_sets, n, -1) @ by_member).reshape(-1, n, *each.shape[2:])

    chances, normaliser = softmax_step(table, coefficients[None], None)
    sums = list(map(summed, [normaliser, *cumulants(table, chances, order)]))
    sums[0] = (chosen @ coefficients[..., None])[..., 0] - sums[0]
    if order:
        sums[1] = chosen - sums[1]
    return sums


def walked_derivatives(design: Design, theta: Array, block: Block, order: int) -> list[Array]:
    """Members of a batch share one walk, unless their sequences or their mu differ."""
    y, k = block.column("y"), theta.shape[1]
    batch = max(len(theta), len(y))
    walks = batch if design.mu is None else len(y)
    y = np.broadcast_to(y, (walks, *y.shape[1:])).reshape(walks * len(block), -1)
    held, running = longest_first(np.count_nonzero(y >= 0, axis=1))
    theta = np.broadcast_to(theta, (batch, k)).reshape(walks, -1, k)[held // len(block)]
    coefficients, mu = split_mu(design, theta)
    columns = {name: block.columns[name][held % len(block)] for name in design.columns}
    walk = Walk(design, columns, len(held), mu, order * (design.mu is None))

    sums = [np.zeros(theta.shape[:2] + (k,) * degree) for degree in range(order + 1)]
    steps = y[held].T
    for t, n in enumerate(running):
        walk.reach(n, steps[t - 1, :n] if t else None)
        for total, step in zip(sums, _step(walk, coefficients[:n], steps[t, :n], order), strict=True):
            total[:n] += step
    restored = np.argsort(held)
    return [total[restored].swapaxes(0, 1).reshape(batch, len(block), *total.shape[2:]) for total in sums]


def split_mu(design: Design, theta: Array) -> tuple[Array, Array | float]:
    """For theta of shape (n, r, k), the coefficients of the rows of V, and mu."""
    if design.mu is not None:
        return theta, design.mu
    return theta * (np.arange(theta.shape[2]) < design.n_terms), theta[:, 0, -1]


def _step(walk: Walk, coefficients: Array, states: Array, order: int) -> list[Array]:
    rows, values = np.arange(len(states)), walk.values
    along_mu = coefficients[..., : walk.slopes.shape[2]] @ walk.slopes if len(walk.slopes) else None
    if along_mu is not None:
        values[:, -1:] = along_mu[0]
    chances, normaliser = softmax_step(values, coefficients, walk.barred)
    chosen = values[rows, :, states][:, None]
    found = [np.vecdot(coefficients, chosen) - normaliser, *cumulants(values, chances, order)]
    if order:
        found[1] = chosen - found[1]
    if along_mu is not None and order >= 2:
        _add_curvature(found, walk, along_mu, chances, states)
    return found


def _add_curvature(found: list[Array], walk: Walk, along_mu: Array, chances: Array, states: Array) -> None:
    """The logits are not linear in mu. Their second derivatives all involve it, and their third twice."""

    def bend(degree: int) -> Array:
        """The derivative of the logits in each parameter and degree - 1 times in mu, shared among places."""
        values = np.zeros_like(walk.values)
        values[:, : walk.slopes.shape[2]] = walk.slopes[degree - 2]
        values[:, -1:] = along_mu[degree - 1] / degree
        return values

    residual = -chances
    residual[np.arange(len(states)), 0, states] += 1
    second = bend(2)
    pull = residual @ second.swapaxes(1, 2)
    found[2][..., -1, :] -= pull
    found[2][..., -1] -= pull
    if len(found) > 3:
        centred = walk.values - walk.values @ chances.swapaxes(1, 2)
        cross = ((second * chances) @ centred.swapaxes(1, 2))[:, None]
        pull = residual @ bend(3).swapaxes(1, 2)
        for axis in (2, 3, 4):
            third = np.moveaxis(found[3], axis, 2)
            third[:, :, -1] += cross + cross.swapaxes(2, 3)
            third[..., -1, -1] -= pull
