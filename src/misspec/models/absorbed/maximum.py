"""The estimate of a panel: drop the rows that say nothing, climb, and correct the bias."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import is_invertible, scaled_inverse, unit_scale
from misspec.core.products import gram
from misspec.core.tolerances import (
    ABSORBED_COLUMN,
    EXACT_FIT,
    LEAST_INVOLVEMENT,
    NEGLIGIBLE_DECREMENT,
    SINGULAR_COVARIANCE,
)
from misspec.errors import (
    ConvergenceError,
    EstimationError,
    IdentificationError,
    SeparationError,
    listing,
    spelt,
)
from misspec.models.absorbed.bias import least_squares_bias, score_bias
from misspec.models.absorbed.profile import Panel, Point
from misspec.models.absorbed.projection import Grouping, Projection
from misspec.models.absorbed.separation import escapes, lone_rows, one_sided_rows, separated_rows
from misspec.models.regression.incidental import has_unbiased_slopes

# The correction of slopes: studies/panels.py. They would be in inference/calibration.py, a layer above.
FEWEST_ROWS_PER_EFFECT = 3.5
"""With fewer, an expansion in one over their number means nothing."""
MOST_BIAS_LEFT = 1.0
"""The correction in standard errors, over the rows per effect. Up to about half this much bias is left."""

REASONS = {
    "lone": "that an effect of their own fits exactly (singletons)",
    "one-sided": "of levels whose responses are all at one end, such as all zero",
    "separated": "that the effects together predict perfectly (separation)",
}
"""Why rows are dropped."""


@dataclass(frozen=True, eq=False)
class Maximum:
    panel: Panel
    """The rows that were kept."""
    point: Point
    n_effects: int
    bias: Array | None = None
    """What is taken from each row's derivatives, so that the scores sum to zero at the `point`."""
    loss: float = 0.0
    """How far below its maximum that leaves the log-likelihood."""
    notes: tuple[str, ...] = ()


@dataclass(eq=False)
class Search:
    """`names` are those of the user's parameters, and `basis` takes theta to them."""

    panel: Panel
    design: Array
    names: Sequence[str]
    basis: Array
    dropped: Counter[str] = field(default_factory=Counter)

    def run(self, corrects_bias: bool, is_quasi: bool) -> Maximum:
        while True:
            self._drop_plain_cases()
            projection = Projection(self.panel.groupings, self.panel.weights)
            n_effects = projection.rank
            self._require_enough_rows(n_effects)
            if (point := self._climb(self._start(projection))) is not None:
                break
        found = Maximum(self.panel, point, n_effects, notes=tuple(self._notes()))
        if not corrects_bias or (has_unbiased_slopes(self.panel.family) and not len(point.auxiliary)):
            return found
        if self.panel.family.traits.least_squares:
            return _with_unbiased_variance(found, projection)
        return self._corrected(found, is_quasi)

    def _drop(self, is_dropped: Array, reason: str) -> bool:
        if not (count := int(np.count_nonzero(is_dropped))):
            return False
        self.dropped[reason] += count
        if not len(kept := np.flatnonzero(~is_dropped)):
            raise SeparationError(
                f"No rows are left to fit. {' '.join(self._notes())} Absorb fewer or coarser factors, or "
                "look for a term that predicts the response perfectly."
            )
        groupings = [
            Grouping(each.codes[kept], each.n_levels, [values[kept] for values in each.slopes])
            for each in self.panel.groupings
        ]
        self.panel = Panel(self.panel.family, self.panel.block.take(kept), groupings)
        self.design = self.design.take(kept, axis=1)
        return True

    def _drop_plain_cases(self) -> None:
        """Dropping one level's rows can leave another level with nothing to say."""
        while self._drop(lone_rows(self.panel), "lone") or self._drop(
            one_sided_rows(self.panel), "one-sided"
        ):
            pass

    def _notes(self) -> Iterator[str]:
        for reason, count in self.dropped.items():
            yield f"Dropped {count:,} row{'s' * (count > 1)} {REASONS[reason]}."

    @property
    def _nobs(self) -> float:
        block = self.panel.block
        return len(block) if block.counts is None else float(block.counts.sum())

    def _require_enough_rows(self, n_effects: int) -> None:
        if self._nobs <= n_effects + len(self.design):
            raise IdentificationError(
                f"The model has {n_effects:,} absorbed effects and {len(self.design):,} slopes, but only "
                f"{self._nobs:,.0f} informative rows. Absorb fewer or coarser factors."
            )

    def _start(self, projection: Projection) -> Point:
        """The least-squares fit of the family's guess of the linear predictor."""
        family, columns, weights = self.panel.family, self.panel.block.columns, self.panel.block.multiplier
        y, extras = columns["y"], {name: columns[name] for name in family.columns}
        guess = family.guess(y, **extras)[0] if family.guess else np.zeros(len(y))
        target = guess - columns["offset"] if "offset" in columns else guess
        residuals = projection.residuals([*self.design, target - target[0]])
        within, left, products = residuals[:-1], residuals[-1], gram(residuals, weights)
        self._require_identified(products[:-1, :-1])
        slopes = scaled_inverse(products[:-1, :-1]) @ products[:-1, -1]
        left -= slopes @ within
        predictor = guess - left
        if not family.traits.least_squares:
            guessed = family.guess_auxiliary(y, predictor, **extras) if family.guess_auxiliary else 0.0
            return Point(np.append(slopes, guessed * np.ones(len(family.auxiliary))), predictor, within)
        variance = gram(left[None], weights)[0, 0] / self.panel.weights.sum()
        if not np.sqrt(variance) > 10 * EXACT_FIT * max(y.max(), -y.min()):
            raise EstimationError(
                "The terms and the absorbed effects fit the data exactly, so there is no error to estimate. "
                "Check that the response varies within the levels, and is not computed from the terms."
            )
        return Point(np.append(slopes, np.log(variance) / 2), predictor, within)

    def _require_identified(self, products: Array) -> None:
        """`products` are those of the design's residuals."""
        # A column is judged beside its own size, and a combination also beside the rounding of the products.
        squares = np.einsum("jn,jn->j", self.design, self.design)
        scale = unit_scale(products + np.diag(squares * ABSORBED_COLUMN / SINGULAR_COVARIANCE))
        values, vectors = np.linalg.eigh(products * np.outer(scale, scale))
        if not (is_null := values < SINGULAR_COVARIANCE).any():
            return
        names = self._moved_by(scale[:, None] * vectors[:, is_null], scale)
        if self.dropped["separated"]:
            raise SeparationError(
                f"Separation: with the absorbed effects, {listing(names)} can predict some rows perfectly, "
                "so there is no finite estimate. Remove the term, or leave those rows out."
            )
        among = " Rows that say nothing of the slopes were dropped first." * bool(self.dropped.total())
        if len(names) == is_null.sum():
            raise IdentificationError(
                f"The absorbed effects leave no variation in {listing(names)}, so there is nothing to "
                f"estimate a slope from. Remove it from the formula, or absorb less.{among}"
            )
        raise IdentificationError(
            f"The absorbed effects span a combination of {listing(names, most=12)}, so their slopes cannot "
            f"all be estimated. Remove {is_null.sum()} of them, or merge levels into the reference.{among}"
        )

    def _moved_by(self, directions: Array, scale: Array) -> list[str]:
        basis = self.basis[: len(scale), : len(scale)]
        change = np.abs(basis @ directions) / np.linalg.norm(basis * scale, axis=1)[:, None]
        is_moved = (change > LEAST_INVOLVEMENT * change.max(axis=0)).any(axis=1)
        return [self.names[j] for j in np.flatnonzero(is_moved).tolist()]

    def _climb(self, point: Point, tilt: Array | None = None) -> Point | None:
        """None if it finds separated rows, which it drops. They are the same under any tilt."""
        if self.panel.family.traits.least_squares:
            return point
        sides = escapes(self.panel) if tilt is None else None
        for step in self.panel.steps(point, np.zeros_like(point.theta) if tilt is None else tilt):
            point = step.point
            if step.is_last:
                self._require_interior(point)
                return point
            if sides is not None and (rows := separated_rows(sides, step.change)) is not None:
                self._drop(rows, "separated")
                return None
        self._require_interior(point)
        values = self.basis @ point.theta
        where = listing(f"{name} = {value:.4g}" for name, value in zip(self.names, values, strict=True))
        raise ConvergenceError(
            f"The search with absorbed effects did not converge. It stopped at {where}. The likelihood may "
            "have no maximum: look for extreme values, or absorb fewer factors."
        )

    def _require_interior(self, point: Point) -> None:
        """On the way to a limit, an auxiliary parameter loses its curvature."""
        family = self.panel.family
        for j, name in enumerate(family.auxiliary, len(point.within)):
            if name not in family.traits.limits:
                continue
            terms = point.following(point.density(family, self.panel.block, 2))
            if abs(terms.hessian(self.panel.block.multiplier)[0, j, j]) < NEGLIGIBLE_DECREMENT * self._nobs:
                raise EstimationError(
                    f"With these effects absorbed, {name} runs to the end of its range, where the "
                    f"{family.name} model is the {family.limit(name).name} model. Fit that family."
                )

    def _corrected(self, found: Maximum, is_quasi: bool) -> Maximum:
        """Solve for the theta at which the scores equal their bias."""
        panel, point, rows_each = self.panel, found.point, self._nobs / found.n_effects
        if rows_each < FEWEST_ROWS_PER_EFFECT:
            raise self._too_short(rows_each)
        # A second round finds the bias at better values. It would add an error of its own to a bias that is
        # found from the rows' slopes, and so is only for binary rows and for dispersions.
        is_binary = panel.family.response == "binary" and not is_quasi
        for _ in range(2 if len(point.auxiliary) or is_binary else 1):
            bias = score_bias(panel, point, is_binary)
            tilt = np.append(point.within @ (bias[0] * panel.weights), bias[1:] @ panel.weights)
            point = self._climb(point, tilt) or point
        # The residual design has moved with theta. This much of it keeps the rows' shares adding up.
        projection = panel.projection(point.density(panel.family, panel.block, 2))
        k = len(point.within)
        missing = tilt[:k] - point.within @ (bias[0] * panel.weights)
        along = scaled_inverse(gram(point.within, projection.weights)) @ missing
        bias[0] += (along @ point.within) * projection.weights / panel.weights

        before, after = (each.density(panel.family, panel.block, 2) for each in (found.point, point))
        if not is_binary:
            # A bias found from the rows' slopes stretches the scores by T / (T - 1), and not the Hessian.
            bias[0] += (after.slopes[0][0] - bias[0]) / rows_each
        hessian = point.following(after).hessian(panel.block.multiplier)[0]
        if not is_invertible(hessian):
            raise self._too_short(rows_each)
        outer = gram(point.following(after).scores[0], panel.weights * _own_weights(panel))
        pulls = self.basis @ scaled_inverse(hessian)
        per_error = unit_scale(pulls @ outer @ pulls.T)
        moves = np.abs(self.basis @ (point.theta - found.point.theta)) * per_error
        left = moves / rows_each
        if panel.family.censoring:  # the first term of its bias can be near zero, and the second is not
            left[:k] = np.maximum(left, np.abs(self.basis @ point.theta) * per_error / rows_each**2)[:k]
        is_rough = left > MOST_BIAS_LEFT
        if is_rough[:k].any():
            raise self._too_short(rows_each)
        notes = [
            f"The estimates are corrected for the bias that fitting an effect to every {rows_each:,.1f} rows "
            f"causes, which moved them by up to {moves.max():.1f} standard errors. The correction "
            "takes the rows of a level as independent."
        ]
        if rough := [self.names[j] for j in np.flatnonzero(is_rough).tolist()]:
            notes.append(f"Do not rely on the interval for {listing(rough)}: much bias may be left in it.")
        loss = panel.weighted(before.loglik - after.loglik).sum()
        return replace(found, point=point, bias=bias, loss=float(loss), notes=(*found.notes, *notes))

    def _too_short(self, rows_each: float) -> EstimationError:
        return EstimationError(
            f"There are only {rows_each:.1f} informative rows for each absorbed effect. In the "
            f"{self.panel.family.name} family that biases the slopes, by more than a correction can remove "
            "at this sample size. Use a random effect, as in y ~ x + (1 | g), or the gaussian or poisson "
            f"family, whose slopes have no such bias. {spelt('correct_bias', False)} keeps the bias."
        )


def _own_weights(panel: Panel) -> Array | float:
    return 1.0 if panel.block.weights is None else panel.block.weights


def _with_unbiased_variance(found: Maximum, projection: Projection) -> Maximum:
    """The squares are divided by the rows less the effects. The slopes stay as they are."""
    panel, theta = found.panel, found.point.theta.copy()
    bias, total = least_squares_bias(panel, projection, found.n_effects), panel.weights.sum()
    share = 1 + bias[1] @ panel.weights / total
    theta[-1] -= np.log(share) / 2
    loss = total * (share - 1 - np.log(share)) / 2
    return replace(found, point=replace(found.point, theta=theta), bias=bias, loss=float(loss))
