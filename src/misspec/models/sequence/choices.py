"""The log-likelihood of the order of the states, and its derivatives, summed within each sequence.

Each step is a conditional logit, so the derivatives are cumulants of V under the choice probabilities.
They come as a list, as far as the order asked for: the log-likelihood, the score, and minus the second and
third derivatives. Each has shape (R, distinct entries, n). An estimated mu is the last of the k parameters.
"""

from collections.abc import Iterable

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.models.sequence.memory import Design, Walk, held_for_walking
from misspec.models.sequence.states import lengths_of
from misspec.models.sequence.steps import StepBatch, kept_step_batches, step_batches
from misspec.models.sequence.symmetric import entries, n_entries


def combine(coefficients: Array, values: Array) -> Array:
    """V alpha, shape (r, d, S), for values (k, d, S) and coefficients (r, k, 1), or (1, k, S) by step."""
    k, d, size = values.shape
    if coefficients.shape[2] == 1:
        return (coefficients[..., 0] @ values.reshape(k, d * size)).reshape(-1, d, size)
    return np.einsum("ks,kds->ds", coefficients[0], values)[None]


def softmax_in_place(logits: Array) -> Array:
    """Turn logits (r, d, S) into probabilities, and return the log of what they were divided by."""
    top = logits.max(axis=1, keepdims=True)
    logits -= top
    total = np.exp(logits, out=logits).sum(axis=1, keepdims=True)
    logits *= 1 / total
    return top + np.log(total)


def cumulants(values: Array, spans: list[slice], chances: Array, order: int) -> list[Array]:
    """The first `order` cumulants of the values (k, d, S), each of shape (r, distinct entries, S)."""
    if order < 2:
        return [_means(values, chances)] if order else []
    (r, _, size), k = chances.shape, len(values)
    mean, second = np.empty((r, k, size)), np.empty((r, n_entries(k, 2), size))
    weighted = np.empty_like(chances)
    for a, span in enumerate(spans):
        chance, value, product = chances[:, span], values[a, span], weighted[:, span]
        np.multiply(chance, value, out=product)
        product.sum(axis=1, out=mean[:, a])
        row = second[:, n_entries(a, 2) : n_entries(a + 1, 2)]
        np.einsum("kds,rds->rks", values[: a + 1, span], weighted[:, span], out=row)
        row -= mean[:, : a + 1] * mean[:, a, None]
    if order == 2:
        return [mean, second]
    centred = values - mean[:, :, None]
    third = []
    for a, b in entries(k, 2):
        left, right, earlier = centred[:, a], centred[:, b], centred[:, : b + 1]
        pair: Array = chances * left * right
        third.append(np.einsum("rkds,rds->rks", earlier, pair))
    return [mean, second, np.concatenate([second[:, :0], *third], axis=1)]


def _means(values: Array, chances: Array) -> Array:
    return np.einsum("kds,rds->rks", values, chances)


def markov_values(design: Design) -> Array:
    """V after each state, and last of all at the first step: shape (k, d, d + 1)."""
    walk = Walk(design, {}, design.n_states, 0.0)
    first = walk.values[:1].copy()
    walk.reach(design.n_states, np.arange(design.n_states))
    return np.concatenate([walk.values, first]).transpose(1, 2, 0).copy()


def markov_derivatives(
    design: Design, table: Array, coefficients: Array, y: Array, order: int
) -> list[Array]:
    """Where only the last state matters there are d + 1 situations, so each is worked out once."""
    (n_sets, n, length), size = y.shape, table.shape[2]
    steps = np.flatnonzero(y >= 0)
    sequence, flat = steps // max(length, 1), y.ravel()
    last = np.where(steps == sequence * length, size - 1, flat[steps - 1])
    visits = np.bincount(sequence * size + last, minlength=n_sets * n * size).astype(float)
    chosen = np.stack([np.bincount(sequence, row, n_sets * n) for row in table[:, flat[steps], last]])
    chosen = chosen.reshape(-1, n_sets, n).swapaxes(0, 1)

    chances = combine(coefficients[..., None], table)
    by_situation = [softmax_in_place(chances), *cumulants(table, design.spans, chances, order)]
    sums = [each @ visits.reshape(n_sets, n, size).swapaxes(1, 2) for each in by_situation]
    sums[0] = coefficients[:, None] @ chosen - sums[0]
    if order:
        sums[1] = chosen - sums[1]
    return sums


def walked_derivatives(design: Design, theta: Array, block: Block, order: int) -> list[Array]:
    """Members of a batch share one walk, unless their sequences or their mu differ."""
    y, k, n = block.column("y"), theta.shape[1], len(block)
    walks = max(len(y), len(theta) if design.mu is None else 1)
    y = np.broadcast_to(y, (walks, *y.shape[1:])).reshape(walks * n, -1)
    held, running, columns = held_for_walking(design, block, lengths_of(y))
    coefficients, mus = split_mu(design, theta)
    is_shared = walks == 1 or len(theta) == 1
    together = len(theta) if is_shared else 1
    parts: Iterable[StepBatch]
    if design.mu is None:
        parts = step_batches(
            Walk(design, columns, len(y), mus[held // n % len(mus)], order), y[held], running
        )
    else:
        parts = kept_step_batches(design, columns, y[held], running, together)

    sums = [np.zeros((together, n_entries(k, degree), len(y))) for degree in range(order + 1)]
    for part in parts:
        own = coefficients[..., None]
        if not is_shared:
            own = coefficients.T.take(held[part.owners] // n, axis=1)[None]
        for total, each in zip(sums, _by_step(part, design.spans, own, order), strict=True):
            summed = part.by_sequence(each)
            total[..., : summed.shape[-1]] += summed
    restored = [total.take(np.argsort(held), axis=-1) for total in sums]
    if walks == 1:
        return restored
    return [total.reshape(-1, walks, n).swapaxes(0, 1) for total in restored]


def split_mu(design: Design, theta: Array) -> tuple[Array, Array]:
    """For each row of theta, the coefficients of the rows of V, and mu."""
    if design.mu is not None:
        return theta, np.full(len(theta), design.mu)
    return theta * (np.arange(theta.shape[1]) < design.n_terms), theta[:, -1]


def _by_step(part: StepBatch, spans: list[slice], coefficients: Array, order: int) -> list[Array]:
    along_mu = [combine(coefficients[:, : len(slope)], slope)[0] for slope in part.slopes]
    if along_mu:
        part.values[-1] = along_mu[0]
    chances = combine(coefficients, part.values)
    if part.barred is not None:
        chances += part.barred
    logit = part.picked(chances)[:, None]
    found = [logit - softmax_in_place(chances), *cumulants(part.values, spans, chances, order)]
    if len(along_mu) >= 2:
        _add_curvature(found, part, along_mu, chances)
    if order:
        found[1] = part.chosen - found[1]
    return found


def _add_curvature(found: list[Array], part: StepBatch, along_mu: list[Array], chances: Array) -> None:
    """The logits are not linear in mu. Their second derivatives all involve it, and their third twice."""

    def bend(degree: int) -> Array:
        """The derivative of the logits in each parameter and degree - 1 times in mu, shared among places."""
        values = np.zeros(part.values.shape)
        values[: part.slopes.shape[1]], values[-1] = part.slopes[degree - 2], along_mu[degree - 1] / degree
        return values

    residual = -chances
    residual.ravel()[part.places] += 1
    k, pull = len(part.values), _means(second := bend(2), residual)
    found[2][:, -k:] -= pull
    found[2][:, -1] -= pull[:, -1]
    if len(found) > 3:
        cross = _means(part.values - found[1][0, :, None], second * chances)
        pull = _means(bend(3), residual)[0]
        for a, b, c in (np.roll(entries(k, 3).T, turn, axis=0) for turn in range(3)):
            is_mu, are_mu = a == k - 1, (b == k - 1) & (c == k - 1)
            found[3][0, is_mu] += cross[b[is_mu], c[is_mu]] + cross[c[is_mu], b[is_mu]]
            found[3][0, are_mu] -= pull[a[are_mu]]
