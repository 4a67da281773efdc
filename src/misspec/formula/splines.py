"""Spline bases: bs() and ns() as in R's splines package, and cr() and cc() as in mgcv.

SciPy's splines are imported only when they are used, because they take longer to load than a fit takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline, CubicSpline

from misspec.core.arrays import Array
from misspec.errors import require_choice
from misspec.formula.quantiles import Total, distinct_values, quantiles

EXTRAPOLATIONS = ("extend", "clip", "zero", "na", "raise")
"""What a user may ask for past the bounds. With the last two, such a row is an error."""


@dataclass(frozen=True, eq=False)
class Spline:
    pieces: Any
    """SciPy's spline, with a column for each basis function."""
    low: float
    high: float
    extension: str
    """How it goes on past the bounds: "polynomial", "linear", "periodic", or as the user asked."""
    projection: Array | None = None
    """Onto the combinations of the basis that meet some constraints."""
    spans_intercept: bool = False
    has_jumps: bool = False

    @property
    def first_field(self) -> int:
        return 0 if self.spans_intercept else 1

    def __call__(self, x: Array, order: int = 0) -> Array:
        """The basis at x, or with order 1 its derivative."""
        inside = x if self.extension in ("polynomial", "periodic") else np.clip(x, self.low, self.high)
        basis, outside = self.pieces(inside, order), inside != x
        if self.extension == "linear" and order == 0:
            basis[outside] += self.pieces(inside[outside], 1) * (x - inside)[outside, None]
        elif self.extension == "zero" or (self.extension == "clip" and order == 1):
            basis[outside] = 0
        elif self.extension in ("na", "raise"):
            basis[outside] = np.nan
        return np.asarray(basis if self.projection is None else basis @ self.projection)

    def extended(self, extrapolation: str | None) -> Spline:
        if extrapolation in (None, "extend"):
            return self
        require_choice("extrapolation", extrapolation, EXTRAPOLATIONS)
        return replace(self, extension=str(extrapolation))

    def constrained(self, constraints: Array) -> Spline:
        """Each row of `constraints` has a weight for each basis function, and removes one column."""
        projection = np.linalg.qr(constraints.T, mode="complete")[0][:, len(constraints) :]
        return replace(self, projection=projection)


def bs(
    total: Total,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str | None = None,
) -> Spline:
    """B-splines. Past the bounds, the outermost polynomials go on."""
    count = _count_knots(df, knots, fewest_df=degree + include_intercept)
    placing = total if extrapolation == "extend" else _within(total, lower_bound, upper_bound)
    breaks = _breaks(quantiles(placing, count + 1), knots, lower_bound, upper_bound)
    return _b_splines(breaks, degree, include_intercept).extended(extrapolation)


def ns(
    total: Total,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Spline:
    """Natural cubic splines, which are straight past the bounds."""
    count = _count_knots(df, knots, fewest_df=1 + include_intercept)
    placed = quantiles(_within(total, lower_bound, upper_bound), count + 1)
    breaks = _breaks(placed, knots, lower_bound, upper_bound)
    # A knot on a bound would let the curve bend there, so it gives way to columns of zeros.
    inner = breaks[(breaks > breaks[0]) & (breaks < breaks[-1])]
    cubic = _b_splines(np.array([breaks[0], *inner, breaks[-1]]), 3, include_intercept)
    natural = cubic.constrained(cubic.pieces(breaks[[0, -1]], 2))
    assert natural.projection is not None
    projection = np.pad(natural.projection, [(0, 0), (0, len(breaks) - 2 - len(inner))])
    return replace(natural, extension="linear", projection=projection)


def cr(
    total: Total,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
    cyclic: bool = False,
    extrapolation: str = "extend",
) -> Spline:
    """Natural or cyclic cubic splines, each of which is 1 at one knot and 0 at the others."""
    if df is None and knots is None:
        raise ValueError("it needs df or knots")
    is_centred = isinstance(constraints, str)
    if is_centred:
        require_choice("constraint", constraints, ["center"])
    n_constraints = 0 if constraints is None else len(np.atleast_2d(constraints))
    count = _count_knots(df, knots, fewest_df=2 - cyclic - n_constraints)
    inside = _within(total, lower_bound, upper_bound)
    values = distinct_values(inside) if count else quantiles(inside, 1)
    placed = np.quantile(values, np.linspace(0, 1, count + 2))
    breaks = np.unique(_breaks(placed, knots, lower_bound, upper_bound))
    heights = np.eye(len(breaks) - cyclic)
    heights = heights[np.arange(len(breaks)) % len(heights)]
    pieces = CubicSpline(breaks, heights, bc_type="periodic" if cyclic else "natural")
    free = Spline(pieces, breaks[0], breaks[-1], "periodic" if cyclic else "linear").extended(extrapolation)
    if is_centred:
        constraints = total(lambda x, counts: counts @ free(x))
    return free if constraints is None else free.constrained(np.atleast_2d(constraints))


def _b_splines(breaks: Array, degree: int, include_intercept: bool) -> Spline:
    """Where more than degree + 1 knots are tied, some of the functions are zero everywhere."""
    knots = np.pad(breaks, degree, mode="edge")
    functions = np.eye(len(knots) - degree - 1)[:, 0 if include_intercept else 1 :]
    # SciPy extends the outermost intervals, so they must not be empty.
    first = np.count_nonzero(breaks == breaks[0]) - 1
    last = len(functions) - np.count_nonzero(breaks == breaks[-1]) + 1
    pieces = BSpline(knots[first : last + degree + 1], functions[first:last], degree)
    ties = np.unique(breaks, return_counts=True)[1][1:-1]
    has_jumps = bool((ties > degree).any())
    return Spline(pieces, breaks[0], breaks[-1], "polynomial", None, bool(include_intercept), has_jumps)


def _count_knots(df: int | None, knots: Sequence[float] | None, fewest_df: int) -> int:
    """How many inner knots to place."""
    if df is None:
        return 0
    if knots is not None:
        raise ValueError("give df or knots, not both")
    if df < max(fewest_df, 1) or df != int(df):
        raise ValueError(f"df must be a whole number from {max(fewest_df, 1)} up")
    return int(df) - fewest_df


def _within(total: Total, low: float | None, high: float | None) -> Total:
    def chosen(x: Array, counts: Array) -> tuple[Array, Array]:
        if x.ndim > 1:
            raise ValueError("a spline takes one column")
        rows = (x >= (-np.inf if low is None else low)) & (x <= (np.inf if high is None else high))
        return x[rows], counts[rows]

    return lambda function: total(lambda x, counts: function(*chosen(x, counts)))


def _breaks(placed: Array, knots: Sequence[float] | None, low: float | None, high: float | None) -> Array:
    """The bounds with the inner knots between them. Those that were not given are taken from `placed`."""
    low, high = placed[0] if low is None else low, placed[-1] if high is None else high
    inner: Array = placed[1:-1] if knots is None else np.sort(knots, axis=None)
    breaks = np.array([low, *inner, high], float)
    if not low < high:
        raise ValueError("a spline needs values that differ")
    if not (np.diff(breaks) >= 0).all():
        raise ValueError(f"the knots must lie between the bounds, {low:g} and {high:g}")
    return breaks
