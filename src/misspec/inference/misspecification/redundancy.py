"""Which combinations of a test's components carry information, and so how many degrees of freedom it has."""

from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import Triangle
from misspec.core.quadratic_forms import Matrices
from misspec.core.sample import Sample
from misspec.core.terms import weighted
from misspec.core.tolerances import LINEARITY_STEP, NEGLIGIBLE_COMPONENT, RANK_TOLERANCE, ZERO_AT_NULL
from misspec.errors import InferenceError, SpecificationError, spelt
from misspec.inference.misspecification.information import Information, rows_per_block
from misspec.inference.misspecification.statistic import Hypothesis

RANK_TRIAL_ROWS = 20_000
"""How many rows are tried first, as they nearly always show that no component is redundant."""


def adjusted(hypothesis: Hypothesis, sums: Information) -> tuple[Hypothesis, bool] | None:
    """The hypothesis without its redundant components, and whether W tends to a chi-square law.

    That law needs s to be smooth at B = A, with each component moving in a way of its own there. None means
    that every component is zero whatever the data.
    """
    root = hypothesis.estimate.inverse_root
    frame = np.linalg.inv(root)
    at_fit, at_null = hypothesis.expand(sums.a, sums.b), hypothesis.expand(sums.a, sums.a)
    steepness, usual = (np.abs(frame @ each.in_b @ frame.T).max() for each in (at_fit, at_null))
    inverts_rounding = (
        steepness * NEGLIGIBLE_COMPONENT > usual > 0 and np.linalg.cond(root.T @ sums.b[0] @ root) > 1e12
    )
    if inverts_rounding or not all(np.isfinite(part).all() for part in at_fit):
        raise InferenceError(
            "The test's function or its derivative is not finite at the fit's A and B. B has no inverse if a "
            "parameter rests on one observation, and A can be too ill-conditioned in the units of the "
            f"data. Use 'log_gaic' or {spelt('ms.check')}."
        )
    both = frame @ np.stack(np.broadcast_arrays(at_fit.in_a[0], at_fit.in_b[0]), axis=1) @ frame.T
    sizes = np.sqrt(np.sum(both**2, axis=(1, 2, 3)))
    if not (np.abs(at_null.value[0]) <= ZERO_AT_NULL * sizes).all() or not sizes.any():
        raise SpecificationError(
            "The test's function must depend on A and B, and be zero when they are equal, but s(A, A) is "
            f"{np.array2string(at_null.value[0], precision=3, threshold=6)}. Subtract that value."
        )
    sizes = np.where(sizes > 0, sizes, np.inf)
    distinct = _spanning(both / sizes[:, None, None, None]) / sizes
    slopes = frame @ at_null.in_b[0] @ frame.T
    is_smooth = np.isfinite(slopes).all() and _is_linear(hypothesis, sums, at_null.in_b, sizes)
    spanning = _spanning(slopes / sizes[:, None, None]) / sizes if is_smooth else distinct[:0]
    if len(spanning) < len(distinct):
        is_saturated = np.abs(root.T @ (sums.b - sums.a)[0] @ root).max() < 10 * NEGLIGIBLE_COMPONENT
        if not (is_saturated and len(spanning)):
            return None if is_saturated else (replace(hypothesis, combinations=distinct), False)

    matrices = Matrices(np.tensordot(spanning, at_null.in_b[0], 1)[None])
    sample = hypothesis.estimate.sample
    kept = _informative(hypothesis, matrices, sample.thinned(RANK_TRIAL_ROWS))
    if len(kept) < len(spanning) and sample.n_rows > RANK_TRIAL_ROWS:
        kept = _informative(hypothesis, matrices, sample)
    return (replace(hypothesis, combinations=kept @ spanning), True) if len(kept) else None


def _spanning(matrices: Array) -> Array:
    """Combinations of the matrices that are orthonormal and span them."""
    axes, sizes, _ = np.linalg.svd(matrices.reshape(len(matrices), -1), full_matrices=False)
    kept = sizes > RANK_TOLERANCE
    return (axes[:, kept] / sizes[kept]).T


def _is_linear(hypothesis: Hypothesis, sums: Information, slopes: Array, sizes: Array) -> bool:
    """Whether s follows its derivative on a small step from A towards B. Eigenvalues of A^-1 B do not."""
    step = LINEARITY_STEP * (sums.b - sums.a)
    root = hypothesis.estimate.inverse_root
    change = (
        hypothesis.expand(sums.a, sums.a + step).value - hypothesis.expand(sums.a, sums.a - step).value
    ) / 2
    allowed = 1e-3 * np.linalg.norm(root.T @ step @ root) + NEGLIGIBLE_COMPONENT
    return bool((np.abs(change - Matrices(slopes).of(step)) <= allowed * sizes).all())


def _informative(hypothesis: Hypothesis, matrices: Matrices, sample: Sample) -> Array:
    """Combinations whose terms, once freed of the scores, are uncorrelated and not all zero."""
    estimate = hypothesis.estimate
    k, m = len(estimate.theta), len(matrices)

    def factor(block: Block) -> Triangle:
        terms = estimate.model.evaluate(estimate.theta[None], block)
        columns = np.vstack([estimate.inverse_root.T @ terms.scores[0], terms.contraction(matrices)[0]])
        columns = weighted(columns, None if block.counts is None else np.sqrt(block.counts))
        return Triangle(np.zeros((k + m, k + m))) + Triangle(columns.T)

    r = sample.total(factor, max(rows_per_block(estimate.model, 1, m), 4 * (k + m))).r
    axes, strengths, _ = np.linalg.svd(r[:, :k])
    free = axes[:, np.count_nonzero(strengths > NEGLIGIBLE_COMPONENT * strengths[0]) :].T @ r[:, k:]
    _, sizes, combinations = np.linalg.svd(free, full_matrices=False)
    kept = sizes > NEGLIGIBLE_COMPONENT * max(np.linalg.norm(r[:, k:], 2), estimate.sample.nobs**-0.5)
    return combinations[kept] / sizes[kept, None]
