"""A float of single or half precision equals the shortest decimal that gives it, as in a text file."""

import numpy as np

from misspec.core.arrays import Array
from misspec.errors import DataError

_BLOCK = 2**14  # values at a time, so that the steps stay in the processor's cache
_DIGITS = range(6, 10)  # float32 keeps any decimal of 6 digits, and 9 tell all its values apart
_POWERS = np.array([float(10**k) for k in range(23)])  # the powers of ten that float64 holds exactly


def widened(values: Array) -> Array:
    """Floats as float64, with the single-precision 1.1 as 1.1 and not 1.100000024."""
    if values.dtype.itemsize >= 8:
        return values.astype(float, copy=False)
    flat = values.ravel()
    if values.dtype.itemsize == 2:
        return _through_text(flat).reshape(values.shape)
    wide = np.empty(len(flat))
    with np.errstate(all="ignore"):
        for start in range(0, len(flat), _BLOCK):
            wide[start : start + _BLOCK] = _by_rounding(flat[start : start + _BLOCK])
    return wide.reshape(values.shape)


def check_narrow_ids(values: Array, name: str) -> None:
    """Single precision holds every integer only up to 2^24."""
    if values.dtype.itemsize < 8 and (abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
        raise DataError(
            f"The ids in {name!r} are {values.dtype} with too many digits, so different ids may have become "
            "one. Store them again as integers or text, from their source."
        )


def _through_text(values: Array) -> Array:
    distinct, places = np.unique(values, return_inverse=True)
    return distinct.astype(str).astype(float)[places]


def _by_rounding(single: Array) -> Array:
    """Round to more and more digits, until the result gives the same float32."""
    wide = single.astype(float)
    exponent = np.floor(np.log10(abs(wide)))
    in_reach = (exponent >= _DIGITS[-1] - len(_POWERS)) & (exponent < len(_POWERS))
    extreme = np.isfinite(exponent) & ~in_reach
    wide[extreme] = _through_text(single[extreme])
    left = np.flatnonzero(in_reach)
    for digits in _DIGITS:
        decimals = digits - 1 - exponent[left].astype(np.intp)
        up, down = _POWERS.take(decimals, mode="clip"), _POWERS.take(-decimals, mode="clip")
        rounded = np.rint(wide[left] * up / down) / up * down
        wide[left] = rounded
        left = left[rounded.astype(np.float32) != single[left]]
        wide[left] = single[left]
    return wide
