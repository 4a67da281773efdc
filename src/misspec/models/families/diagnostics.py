"""What a family may declare for `check`: its moments under the null hypothesis."""

from typing import NamedTuple

from misspec.core.arrays import Array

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
