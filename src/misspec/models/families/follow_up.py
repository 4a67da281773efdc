"""Censor simulated times to failure as the observed ones were.

A censored row shows when its follow-up ended. A row that failed shows only that follow-up would have lasted
longer, so its end is drawn from a Cox model of the censoring, given that. This is the conditional bootstrap.
"""

import numpy as np

from misspec.core.arrays import Array

COX_STEPS = 5
"""Newton steps in the model of the censoring, which needs only a rough fit."""
RIDGE = 1.0
"""Keeps the coefficients finite when few rows are censored. The columns have unit variance."""


def followed_up(
    rng: np.random.Generator, failures: Array, time: Array, event: Array, design: Array
) -> dict[str, Array]:
    """The "y" and "event" seen of `failures`, shape (R, n), given the observed rows and design (k, n)."""
    order = np.lexsort((-event, time))  # at a tied time, failures come first
    ended = 1 - event[order]
    risk = np.empty(len(time))
    risk[order] = _relative_risks(design[:, order], ended) if ended.any() else 1.0
    hazard = np.cumsum(ended / _from_here_on(risk[order]))
    so_far = np.empty(len(time))
    so_far[order] = hazard

    place = np.searchsorted(hazard, so_far + rng.standard_exponential(failures.shape) / risk, side="right")
    last = time[order[-1]] if ended[-1] else np.inf
    ends = np.where(event > 0, np.append(time[order], last)[place], time)
    return {"y": np.minimum(failures, ends), "event": (failures <= ends).astype(float)}


def _relative_risks(design: Array, ended: Array) -> Array:
    """Each row's hazard of being censored, up to a constant. The rows are in order of time."""
    spread = design.std(axis=1)
    x = ((design - design.mean(axis=1, keepdims=True)) / np.where(spread > 0, spread, 1)[:, None])[spread > 0]
    coefficients, risk = np.zeros(len(x)), np.ones(len(ended))
    for _ in range(COX_STEPS):
        at_risk = _from_here_on(risk)
        expected = risk * np.cumsum(ended / at_risk)
        means = (_from_here_on(x * risk) / at_risk)[:, ended > 0]
        information = (x * expected) @ x.T - means @ means.T + RIDGE * np.eye(len(x))
        step = np.linalg.solve(information, x @ (ended - expected) - RIDGE * coefficients)
        coefficients += step / max(np.linalg.norm(step), 1)
        risk = np.exp(np.clip(coefficients @ x, -30, 30))
    return risk


def _from_here_on(values: Array) -> Array:
    return np.cumsum(values[..., ::-1], axis=-1)[..., ::-1]
