"""What a test declares: a function s(A, B) with its derivatives. Here too are the parts to build one from."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import scaled_inverse


class Expansion(NamedTuple):
    """s of shape (R, m), and its symmetric derivatives in A and B, of shape (R, m, k, k) or (1, m, k, k)."""

    value: Array
    in_a: Array
    in_b: Array

    def __sub__(self, other: Expansion | float) -> Expansion:
        if isinstance(other, Expansion):
            return Expansion(*map(np.subtract, self, other, strict=True))
        return self._replace(value=self.value - other)

    def log(self) -> Expansion:
        slope = 1 / self.value[..., None, None]
        return Expansion(np.log(self.value), self.in_a * slope, self.in_b * slope)

    def swapped(self) -> Expansion:
        """For a function that was given B in place of A, and A in place of B."""
        return Expansion(self.value, self.in_b, self.in_a)


@dataclass(frozen=True)
class Test:
    name: str
    function: Callable[[Array, Array], Expansion]
    """Takes A and B of shape (R, k, k), for a batch of R data sets."""
    description: str = ""
    """s in one line, for the help and the manual."""
    _: KW_ONLY
    components: Callable[[int], int] = lambda k: 2
    """At most how many components it has, for k parameters."""
    is_invariant: bool = False
    """Whether the statistic is the same for any parameters, so that well-conditioned ones can be used."""
    has_units: bool = False
    """Whether s itself depends on the parameters although the statistic does not."""
    cautions: Callable[[Array, int], tuple[str, ...]] = lambda a, nobs: ()
    """Notes for the result, from A and the number of observations."""


def scalar(value: Array, in_a: Array, in_b: Array) -> Expansion:
    """One component, from its value (R,) and its derivatives (R, k, k)."""
    return Expansion(value[:, None], in_a[:, None], in_b[:, None])


def linear(matrices: Array, a: Array, b: Array) -> Expansion:
    """tr(L (B - A)) for each of some symmetric matrices L."""
    return Expansion(np.tensordot(b - a, matrices, ([1, 2], [1, 2])), -matrices[None], matrices[None])


def joined(*parts: Expansion) -> Expansion:
    return Expansion(*(np.concatenate(each, axis=1) for each in zip(*parts, strict=True)))


def outer(left: Array, right: Array) -> Array:
    """The symmetric products of matching rows: from shape (..., m, k) to (..., m, k, k)."""
    product = left[..., :, None] * right[..., None, :]
    return (product + product.mT) / 2


def inverse(matrices: Array) -> Array:
    """NaN for any that is singular, as B is when all the rows behind a parameter are fitted exactly."""
    try:
        return scaled_inverse(matrices)
    except np.linalg.LinAlgError:
        return matrices * np.nan if len(matrices) == 1 else np.vstack([*map(inverse, matrices[:, None])])
