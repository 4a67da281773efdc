"""What a family may declare for `check`: its moments under the null hypothesis, and its usual faults."""

from dataclasses import dataclass
from typing import NamedTuple

from misspec.core.arrays import Array
from misspec.core.capabilities import Cause

BENT_MEAN = Cause("a mean that bends with the linear predictor", "a family with another link, or splines")
"""What is said of a wrong link where a family says nothing else."""
WRONG_SHAPE = Cause("the shape of the distribution", "another family for this kind of response")
"""And of a wrong shape."""

Pair = tuple[int, int]


class NullMoments(NamedTuple):
    """Expected products in each row, of slopes s_j and of d_jm = s_j s_m + their second derivative."""

    dd: dict[tuple[Pair, Pair], Array]
    """Each unordered pair once. Those left out are zero."""
    ds: dict[tuple[Pair, int], Array]
    ss: list[Array]
    """The slopes must be uncorrelated."""

    @classmethod
    def of_one_predictor(cls, dd: Array, ds: Array, ss: Array) -> NullMoments:
        return cls({((0, 0), (0, 0)): dd}, {((0, 0), 0): ds}, [ss])


@dataclass(frozen=True, kw_only=True)
class Faults:
    """What each departure of B from A usually means in a family, and what to try next."""

    link: Cause = BENT_MEAN
    """The square or cube of the linear predictor is missing."""
    more_spread: Cause | None = None
    """B is above A for the intercept."""
    less_spread: Cause | None = None
    """B is below A for the intercept."""
    skew: Cause | None = None
    """They differ between a coefficient and an auxiliary parameter."""
    heavy_tails: Cause | None = None
    """B is above A for auxiliary parameters."""
    light_tails: Cause | None = None
    """B is below A for auxiliary parameters."""
    shape: Cause = WRONG_SHAPE
    """In a family with auxiliary parameters, it stands in for any of those five that is None."""
    changing_spread: str | None = "a Likelihood with such a spread"
    """What to try if the variance changes with a term. None if the mean fixes the variance."""
