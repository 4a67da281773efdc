"""Golden's (1995) check of the large-sample covariances: do they match the bootstrap's?"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from misspec.core.arrays import Array
from misspec.core.tolerances import LEAST_DIVISOR, RANK_TOLERANCE
from misspec.errors import InferenceError, listing
from misspec.inference.calibration import AGREEING_ERROR_RATIO
from misspec.inference.covariance.estimators import covariance, variances
from misspec.inference.estimates import Fitted

LABELS = {"hessian": "A^-1", "opg": "B^-1"}
"""The classical covariances, as the paper writes them."""


@dataclass(frozen=True, eq=False)
class Validity:
    spectra: pd.DataFrame
    """The eigenvalues of each covariance on the user's scale, largest first."""
    agreement: pd.DataFrame
    """For each: `gap`, the `lowest` and `highest` ratio of its errors to the bootstrap's, and `agrees`."""
    noise: float
    """The gap that Monte Carlo error alone would give."""
    verdict: str


def validity(fits: Sequence[Fitted], thetas: Sequence[Array], long_tailed: Sequence[str]) -> Validity:
    """Independent fits have a block-diagonal covariance, so their eigenvalues are pooled."""
    each = [_candidates(fit) for fit in fits]
    names = [name for name in each[0] if all(name in found for found in each)]

    def spectrum(matrices: Sequence[Array]) -> Array:
        return -np.sort(-np.concatenate(list(map(_eigenvalues, fits, matrices, strict=True))))

    def of_draws(rows: slice) -> Array:
        return spectrum([np.atleast_2d(np.cov(theta[rows].T)) for theta in thetas])

    spectra = {name: spectrum([found[name] for found in each]) for name in names}
    spectra["bootstrap"] = of_draws(slice(None))
    rows = {
        name: {
            "gap": _gap(spectra[name], spectra["bootstrap"]),
            **_agreement(fits, [c[name] for c in each], thetas),
        }
        for name in names
    }
    agreement = pd.DataFrame.from_dict(rows, orient="index")
    noise = _gap(of_draws(slice(0, None, 2)), of_draws(slice(1, None, 2))) / 2
    table = pd.DataFrame(spectra, index=pd.RangeIndex(1, len(spectra["bootstrap"]) + 1, name="rank"))
    return Validity(table, agreement, noise, _verdict(agreement, names[0], long_tailed, _cause(fits)))


def _candidates(fit: Fitted) -> dict[str, Array]:
    """The fit's own covariance first, then the paper's three."""
    found = {LABELS.get(fit.cov, fit.cov): fit.covariance.matrix}
    for name in ("sandwich", "hessian", "opg"):
        with contextlib.suppress(InferenceError):  # B has no inverse with few clusters
            found[LABELS.get(name, name)] = covariance(fit.estimate, name).matrix
    return found


def _eigenvalues(fit: Fitted, matrix: Array) -> Array:
    """Taken from a square root, since the terms' units can differ by many powers of ten. Zeros become NaN."""
    root = fit.estimate.inverse_root
    whiten = fit.estimate.hessian @ root
    values, vectors = np.linalg.eigh(whiten.T @ matrix @ whiten)
    kept = values > RANK_TOLERANCE * values[-1]
    factor = fit.estimate.model.basis @ root @ (vectors[:, kept] * np.sqrt(values[kept]))
    # With the largest rows first, small singular values keep their digits.
    factor = factor[np.argsort(-np.abs(factor).max(axis=1))]
    return np.pad(np.linalg.svd(factor.T, compute_uv=False) ** 2, (0, np.sum(~kept)), constant_values=np.nan)


def _gap(first: Array, second: Array) -> float:
    """The root mean square difference of the sorted log eigenvalues."""
    both = (first > 0) & (second > 0)
    return float(np.sqrt(np.mean(np.log(first[both] / second[both]) ** 2)))


def _agreement(
    fits: Sequence[Fitted], matrices: Sequence[Array], thetas: Sequence[Array]
) -> dict[str, object]:
    """Compare errors along directions fixed before the draws, so that each has a known Monte Carlo error."""
    log_ratios, errors = np.hstack(list(map(_log_ratios, fits, matrices, thetas, strict=True)))
    size, limit = np.abs(log_ratios), np.log(AGREEING_ERROR_RATIO)
    differs = (size + ndtri(0.025 / len(size)) * errors > limit).any()
    agrees = (size + ndtri(0.95) * errors < limit).all()  # all must pass, so no allowance for their number
    lowest, highest = np.exp([log_ratios.min(), log_ratios.max()])
    return {"lowest": lowest, "highest": highest, "agrees": False if differs else True if agrees else None}


def _log_ratios(fit: Fitted, matrix: Array, theta: Array) -> Array:
    """For each parameter and each axis of B against A: log(error / bootstrap error), and its own error."""
    estimate = fit.estimate
    root = estimate.inverse_root
    values, vectors = np.linalg.eigh(root.T @ estimate.outer @ root)
    axes = (estimate.hessian @ root @ vectors[:, values > RANK_TOLERANCE * values[-1]]).T
    directions = np.vstack([estimate.basis[fit.se.notna().to_numpy()], axes])
    squares = ((theta - theta.mean(axis=0)) @ directions.T) ** 2
    variance = squares.sum(axis=0) / (len(theta) - 1)
    error = squares.std(axis=0) / (2 * variance * np.sqrt(len(theta)))
    ratios = np.maximum(variances(directions, matrix) / variance, LEAST_DIVISOR)
    return np.stack([0.5 * np.log(ratios), error])


def _cause(fits: Sequence[Fitted]) -> str:
    """The likely reason for errors that differ from the bootstrap's."""
    if fits[0].cov in LABELS:
        return "They assume that the model is right"
    if any(map(_draws_whole_levels, fits)):
        return "With no cluster, they take the rows of an absorbed level as independent"
    return "The sample may be too small for them"


def _draws_whole_levels(fit: Fitted) -> bool:
    """Only then can the bootstrap see dependence that the fit's covariance ignores."""
    if not fit.estimate.absorbing or fit.sampling.clusters or fit.sampling.is_serial:
        return False
    return bool(fit.estimate.absorbing.in_groups(fit.estimate.sample).sampling.clusters)


def _verdict(agreement: pd.DataFrame, own: str, long_tailed: Sequence[str], cause: str) -> str:
    lowest, highest, agrees = agreement.loc[own, ["lowest", "highest", "agrees"]]
    ratios = f"they are {lowest:.2f} to {highest:.2f} times the bootstrap's"
    if long_tailed:
        return (
            f"The sample is too small for {listing(long_tailed)}, whose influence is long-tailed. Resamples "
            "hold only the values that the sample has, so the bootstrap's intervals are no safer. "
            f"The fit's notes name the outliers, and what to try. As for the {own} errors, {ratios}."
        )
    if agrees is None:
        return (
            f"These resamples cannot tell whether the {own} errors are within "
            f"{AGREEING_ERROR_RATIO - 1:.0%} of the bootstrap's: {ratios}, give or take Monte Carlo error. "
            "More resamples may settle it."
        )
    if agrees:
        return (
            f"The {own} errors agree with the bootstrap: {ratios}. By this check the sample is large enough."
        )
    return (
        f"The {own} errors differ from the bootstrap by more than Monte Carlo error explains: {ratios}. "
        f"{cause}, so compare the bootstrap's intervals before relying on them."
    )
