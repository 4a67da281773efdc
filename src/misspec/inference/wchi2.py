"""The law of Q = sum of w_j Z_j^2, for independent standard normal Z_j and weights of either sign.

The tail beyond x is an integral of the moment generating function along a contour. The contour starts
at the integrand's saddle point and runs downhill, so nothing cancels and tiny tails keep their digits.

Repeat a weight to give it more degrees of freedom. For a quadratic form Z'MZ, the weights are the eigenvalues
of M. Weights of 0 are ignored, NaN gives NaN, and a chance of 0 or 1 gives the end of the support. An x or
weight under about 1e-550 times the largest weight counts as 0. One call on an array is faster than a loop.

The worst relative error of `sf` and `cdf` is 1.1e-13 in 79 cases, which were computed in 130-bit arithmetic
and reach p = 1e-300. `pytest tests/test_wchi2.py` holds them to 1e-10.
"""

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.optimize.elementwise import find_root

from misspec.core.arrays import Array
from misspec.errors import InferenceError, SpecificationError

__all__ = ["cdf", "isf", "logcdf", "logsf", "ppf", "sf"]

_TEMPORARY_CELLS = 2**15  # numbers in one temporary array
_MOST_PATH_STEPS = 500  # along one path, where about 11 are usual
_NEGLIGIBLE_LOG = -36.0  # a path ends where the log of the integrand is below this
_LOG_OVERFLOW = np.log(np.finfo(float).max) - 1e-9  # a quantile with a larger log is infinite
_FAR_TAIL = 1e30  # past this many times the largest weight, log sf is linear in x to all digits
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(16)  # the rule for each segment of a path


def sf(x: ArrayLike, weights: ArrayLike) -> float | Array:
    """P(Q > x).

    Parameters
    ----------
    x, weights
        Any real numbers, and the flat list of the w_j in Q = sum of w_j Z_j^2.

    Returns
    -------
    A float for a number, and an array of the same shape for an array.

    Examples
    --------
    >>> import misspec as ms
    >>> round(ms.wchi2.sf(6, [1, 1]), 4)
    0.0498
    """
    return _unwrap(np.exp(logsf(x, weights)))


def cdf(x: ArrayLike, weights: ArrayLike) -> float | Array:
    """P(Q <= x).

    Parameters
    ----------
    x, weights
        Any real numbers, and the flat list of the w_j in Q = sum of w_j Z_j^2.

    Returns
    -------
    A float for a number, and an array of the same shape for an array.

    Examples
    --------
    >>> import misspec as ms
    >>> round(ms.wchi2.cdf(0, [1, -1]), 4)
    0.5
    """
    return _unwrap(np.exp(logcdf(x, weights)))


def logsf(x: ArrayLike, weights: ArrayLike) -> float | Array:
    """log P(Q > x), accurate also where the probability underflows.

    Parameters
    ----------
    x, weights
        Any real numbers, and the flat list of the w_j in Q = sum of w_j Z_j^2.

    Returns
    -------
    A float for a number, and an array of the same shape for an array.

    Examples
    --------
    >>> import misspec as ms
    >>> round(ms.wchi2.logsf(5000, [1, 1]), 4)
    -2500.0
    """
    return _unwrap(_log_tails(_real(x, "x"), *_merge(weights))[1])


def logcdf(x: ArrayLike, weights: ArrayLike) -> float | Array:
    """log P(Q <= x), accurate also where the probability underflows.

    Parameters
    ----------
    x, weights
        Any real numbers, and the flat list of the w_j in Q = sum of w_j Z_j^2.

    Returns
    -------
    A float for a number, and an array of the same shape for an array.

    Examples
    --------
    >>> import misspec as ms
    >>> round(ms.wchi2.logcdf(0, [1, -1]), 4)
    -0.6931
    """
    return _unwrap(_log_tails(_real(x, "x"), *_merge(weights))[0])


def ppf(p: ArrayLike, weights: ArrayLike) -> float | Array:
    """The x with P(Q <= x) = p.

    Parameters
    ----------
    p, weights
        Probabilities, and the flat list of the w_j in Q = sum of w_j Z_j^2.

    Returns
    -------
    A float for a number, and an array of the same shape for an array.

    Examples
    --------
    >>> import misspec as ms
    >>> round(ms.wchi2.ppf(0.5, [1, 1]), 4)
    1.3863
    """
    w, a = _merge(weights)
    return _unwrap(0.0 - _upper_quantile(_probability(p), -w, a))


def isf(p: ArrayLike, weights: ArrayLike) -> float | Array:
    """The x with P(Q > x) = p: the critical value of a test at level p.

    Parameters
    ----------
    p, weights
        Probabilities, and the flat list of the w_j in Q = sum of w_j Z_j^2.

    Returns
    -------
    A float for a number, and an array of the same shape for an array.

    Examples
    --------
    >>> import misspec as ms
    >>> round(ms.wchi2.isf(0.05, [1]), 4)
    3.8415
    """
    return _unwrap(0.0 + _upper_quantile(_probability(p), *_merge(weights)))


def _unwrap(values: Array | np.float64) -> float | Array:
    return values if values.ndim else float(values)


def _real(values: ArrayLike, name: str) -> Array:
    try:
        return np.asarray(values).astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise SpecificationError(f"{name} must be a real number or an array of real numbers.") from error


def _probability(p: ArrayLike) -> Array:
    p = _real(p, "p")
    outside = p[(p < 0) | (p > 1)]
    if outside.size:
        raise SpecificationError(f"p must be a probability, from 0 to 1, but {outside[0]} was given.")
    return p


def _merge(weights: ArrayLike) -> tuple[Array, Array]:
    """The distinct non-zero weights w, and a: half the number of times that each occurs."""
    weights = _real(weights, "weights")
    if weights.ndim > 1:
        raise SpecificationError(
            f"weights must be a flat list, but has shape {weights.shape}. For a matrix, pass its eigenvalues."
        )
    if not np.isfinite(weights).all():
        raise SpecificationError("weights must be finite, but there is a NaN or an infinity among them.")
    w, counts = np.unique(weights[weights != 0], return_counts=True)
    return w, counts / 2


@np.errstate(all="ignore")
def _log_tails(x: Array, w: Array, a: Array) -> tuple[Array, Array]:
    """log cdf and log sf. The tail away from the mean is integrated; the other is its complement."""
    # An exact rescaling puts the largest weight near 2^900. What is under 1e-550 times that counts as 0.
    shift = 900 - np.frexp(np.abs(w).max(initial=0))[1]
    x, w = (np.where(np.abs(np.ldexp(values, shift)) < 1e-280, 0, values) for values in (x, w))
    scaled_x, scaled_w = np.ldexp(x, shift), np.ldexp(w, shift)
    above = scaled_x >= 2 * a @ scaled_w
    outer = np.full(x.shape, np.nan)
    for sign, side in (1, above), (-1, ~above & ~np.isnan(x)):
        if side.any():
            top = (sign * w).max(initial=0)
            ratio = sign * x[side] / top if top else np.where(sign * x[side] < 0, -np.inf, np.inf)
            tail, near = -ratio / 2, ratio < _FAR_TAIL
            tail[near] = _log_upper_tail(sign * scaled_x[side][near], sign * scaled_w, a)
            outer[side] = tail
    inner = np.log1p(-np.exp(outer)) + 0.0
    return np.where(above, inner, outer), np.where(above, outer, inner)


def _blocks(rows: int, width: int) -> list[slice]:
    size = max(1, _TEMPORARY_CELLS // width)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _log_upper_tail(x: Array, w: Array, a: Array) -> Array:
    """log P(Q > x), for x inside the support and not below the mean.

    P is Im(integral of M(s) exp(-s x) / s ds) / pi, from the saddle c up into the complex plane, where
    M(s) = prod (1 - 2 w s)^-a. Putting s = c (1 + z/h) leaves the integrand's value at c times exp(psi(z)),
    with psi(z) = -sum a log(1 - r z) - xi z. The factor 1/s is one more term of that sum.
    """
    top = w.max(initial=0)
    a_with_pole = np.append(a, 1.0)
    result = np.empty(len(x))
    for block in _blocks(len(x), len(w) + _NODES.size):
        gap = _saddle_gap(x[block], w, a)[:, None]
        v, distance = top + gap, (top - w) + gap  # v = 1/(2c), and v - w without cancellation
        q, cx = w / distance, x[block] / (2 * v[:, 0])
        h = np.sqrt(1 + q**2 @ a)
        r = np.column_stack([q / h[:, None], -1 / h])
        # Both are log(v / distance); the square roots keep that ratio from underflowing.
        log_mgf = np.where(q > -0.5, np.log1p(q), 2 * np.log(np.sqrt(v) / np.sqrt(distance))) @ a
        integral = _integrate(_downhill_paths(r, a_with_pole, cx / h), r, a_with_pole, cx / h)
        result[block] = log_mgf - cx + np.log(integral / (np.pi * h))
    return result


def _saddle_gap(x: Array, w: Array, a: Array) -> Array:
    """How far v = 1/(2c) lies above 0 and every weight, where c solves sum a w/(v - w) = c x + 1."""
    top, total = w.max(initial=0), 1 + a.sum()
    low = np.maximum(-x, 0) / (2 * total) - top
    if top:
        low = np.maximum(low, top / (2 * total + np.maximum(x, 0) / top))
    high = a @ np.maximum(w, 0) + np.maximum(-x, 0) / 2
    # Bisect log(gap) until c is within 2% of the width of the integrand's peak.
    reach = np.log(high / low) / 2
    gap, below_top = low * np.exp(reach), top - w
    for _ in range(int(np.log2(1 + reach.max() * np.sqrt(total) / 0.02)) + 1):
        excess = (w / (below_top + gap[:, None])) @ a - x / (2 * (top + gap)) - 1
        reach /= 2
        gap *= np.exp(np.copysign(reach, excess))
    return gap


def _downhill_paths(r: Array, a: Array, xi: Array) -> Array:
    """The corners of a path of steepest descent of psi from 0, one path a column.

    Steps are short beside the distance to a branch point and the scales of psi'' and psi', so that one
    Gauss rule covers each. Im psi' > 0 above the real axis, so a path always rises and meets no branch cut.
    """
    z = np.zeros(len(r), complex)
    corners = [z]
    for step in range(_MOST_PATH_STEPS):
        factor = 1 - r * z[:, None]
        height = -np.log(np.abs(factor)) @ a - xi * z.real
        unfinished = ~(height + np.log1p(np.abs(z)) < _NEGLIGIBLE_LOG)
        if not unfinished.any():
            return np.array(corners)
        g = r / factor
        nearness = np.abs(g)
        slope = g @ a - xi
        steepness = np.abs(slope)
        direction = -slope.conj() / steepness if step else 1j
        rate = np.maximum(nearness.max(axis=1) / 0.7, np.sqrt(nearness**2 @ a) / 2)
        z = z + direction * unfinished / np.maximum(rate, steepness / 10)
        corners.append(z)
    raise InferenceError(
        "The weighted chi-square integral did not converge. Check that x and the weights are in like units."
    )


def _integrate(corners: Array, r: Array, a: Array, xi: Array) -> Array:
    """Im of the integral of exp(psi) along each path, by Gauss-Legendre on each segment."""
    steps = np.diff(corners, axis=0)
    segment, path = np.nonzero(steps)
    start, half = corners[segment, path], steps[segment, path] / 2
    pieces = np.empty(len(path))
    for block in _blocks(len(path), _NODES.size * len(a)):
        z = start[block, None] + half[block, None] * (1 + _NODES)
        rates = r[path[block], None, :]
        real, imag = rates * z.real[..., None], rates * z.imag[..., None]
        log_modulus = np.log1p(real * (real - 2) + imag**2) @ a / 2
        psi = 1j * (np.arctan2(imag, 1 - real) @ a) - log_modulus - xi[path[block], None] * z
        pieces[block] = (np.exp(psi) @ _NODE_WEIGHTS * half[block]).imag
    return np.bincount(path, pieces, minlength=len(r))


def _upper_quantile(p: Array, w: Array, a: Array) -> Array:
    """The x with P(Q > x) = p, always sought in the smaller tail."""
    x = np.full(p.shape, np.nan)
    for sign, tail, side in (1, p, p <= 0.5), (-1, 1 - p, p > 0.5):
        x[tail == 0] = sign * np.inf if (sign * w > 0).any() else 0
        inside = side & (tail > 0)
        if inside.any():
            x[inside] = sign * _solve_tail(np.log(tail[inside]), sign * w, a) if w.size else 0
    return x


@np.errstate(all="ignore")
def _solve_tail(log_p: Array, w: Array, a: Array) -> Array:
    """Solve log sf(x) = log p. The search is in log |x|, as x can be of any order of magnitude."""

    def excess(log_size: Array, sign: Array, log_p: Array) -> Array:
        log_sf = _log_tails(sign * np.exp(log_size), w, a)[1]
        return np.arcsinh(np.maximum(log_sf, -1e300)) - np.arcsinh(log_p)

    sign = np.where(_log_tails(np.zeros(1), w, a)[1] > log_p, 1.0, -1.0)
    # exp(-746) is 0, and P(chi-square(n) > 2n + 3t) < exp(-t).
    bracket = -746.0, np.log(np.abs(w).max()) + np.log(4 * a.sum() - 3 * log_p)
    found = find_root(excess, bracket, args=(sign, log_p), tolerances={"xatol": 1e-15})
    size = np.where(found.x > _LOG_OVERFLOW, np.inf, np.exp(found.x))
    return np.where(found.status == -1, 0, sign * size)  # no change of sign: p is sf(0) to rounding
