"""How near A and B are to singular, which Golden's (1995) Theorem 2 rules out."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from misspec.core.tolerances import LEAST_DIVISOR, SINGULAR_COVARIANCE
from misspec.errors import SpecificationError
from misspec.inference.fit import Fit
from misspec.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Conditioning(Result):
    """Each has an entry for A and one for B. A singular matrix has an infinite condition number."""

    condition: pd.Series
    """The largest eigenvalue over the smallest, on the user's scale."""
    scaled_condition: pd.Series
    """The same with a unit diagonal, which does not depend on the terms' units."""
    weakest: pd.DataFrame
    """Each parameter's weight in the direction that the data say least about."""

    view = "hypotheses"
    exported = ("condition", "scaled_condition", "weakest")


def conditioning(fit: Fit) -> Conditioning:
    """The condition numbers of A and B, and the direction in which each is weakest.

    Parameters
    ----------
    fit
        One fit.

    Returns
    -------
    Conditioning
        Its `scaled_condition` does not depend on the parameters' units.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + physlm + disea", "examples/randhie.csv", "poisson")
    >>> ms.conditioning(fit).scaled_condition.round().to_dict()
    {'A': 19.0, 'B': 22.0}
    """
    if not isinstance(fit, Fit):
        raise SpecificationError(f"conditioning takes one fit, not a {type(fit).__name__}.")
    fit.require_free_parameter()
    estimate = fit.estimate
    root = estimate.inverse_root
    values, vectors = np.linalg.eigh(root.T @ estimate.outer @ root)
    is_singular = {"A": False, "B": values[0] <= SINGULAR_COVARIANCE * values[-1]}
    # Square roots keep twice the digits.
    of_a = np.linalg.solve(estimate.model.basis.T, estimate.hessian @ root)
    factors = {"A": of_a, "B": of_a @ vectors * np.sqrt(np.maximum(values, 0))}

    plain, scaled, weakest = {}, {}, {}
    for name, factor in factors.items():
        directions, singular, _ = np.linalg.svd(
            factor / np.maximum(np.linalg.norm(factor, axis=1), LEAST_DIVISOR)[:, None]
        )
        plain[name] = math.inf if is_singular[name] else np.linalg.cond(factor) ** 2
        scaled[name] = math.inf if is_singular[name] else (singular[0] / singular[-1]) ** 2
        last = directions[:, -1]
        weakest[name] = last * np.sign(last[np.abs(last).argmax()])
    return Conditioning(pd.Series(plain), pd.Series(scaled), pd.DataFrame(weakest, estimate.model.names))
