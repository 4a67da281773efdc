"""The estimate of a panel: drop the rows that say nothing, climb, and correct the bias."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import is_invertible, scaled_inverse, unit_scale
from misspec.core.products import gram
from misspec.core.sample import PROBE_ROWS
from misspec.core.terms import weighted
from misspec.core.tolerances import (
    ABSORBED_COLUMN,
    EXACT_FIT,
    FEWEST_ROWS_PER_EFFECT,
    LEAST_INVOLVEMENT,
    MOST_BIAS_LEFT,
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
from misspec.models.absorbed.ascent import Ascent, Step
from misspec.models.absorbed.bias import with_normal_bias, with_score_bias
from misspec.models.absorbed.groupings import less_fitted, leverages, spread
from misspec.models.absorbed.profile import Panel, Panels, Point
from misspec.models.absorbed.separation import (
    Rule,
    can_escape,
    level_counts,
    plain_cases,
    repeats_in,
    separated_rows,
)
from misspec.models.families.family import Family
from misspec.models.regression.incidental import has_unbiased_slopes, is_normal
from misspec.models.regression.model import START_ROWS

REASONS = {
    "lone": "that an effect of their own fits exactly (singletons)",
    "one-sided": "of levels whose responses are all at one end, such as all zero",
    "separated": "that the effects together predict perfectly (separation)",
}
"""Why rows are dropped."""


@dataclass(frozen=True, eq=False)
class Maximum:
    panels: Panels
    """The rows that were kept, with the columns of the `Point` and of any correction for bias."""
    theta: Array
    n_effects: int
    loglik: float = 0.0
    """At the plain maximum, if it was climbed to."""
    lift: float = 0.0
    """How far below its maximum a correction leaves the log-likelihood, for each unit of weight."""
    notes: tuple[str, ...] = ()


@dataclass(eq=False)
class Search:
    """`names` are those of the user's parameters, and `basis` takes theta to them."""

    family: Family
    panels: Panels
    design_of: Callable[[Block], Array]
    names: Sequence[str]
    basis: Array
    dropped: Counter[str] = field(default_factory=Counter)

    def run(self, corrects_bias: bool, is_quasi: bool) -> Maximum:
        found = None
        while found is None:
            self._drop_plain_cases()
            start, roots = self._start()
            found = start if is_normal(self.family) else self._climb(start)
        found = replace(found, notes=tuple(self._notes()))
        if not corrects_bias or (has_unbiased_slopes(self.family) and not self.family.auxiliary):
            return found
        if is_normal(self.family):
            return _with_unbiased_variance(found, roots)
        return self._corrected(found, is_quasi)

    @property
    def _n_slopes(self) -> int:
        return len(self.names) - len(self.family.auxiliary)

    def _drop(self, panels: Panels, reason: str, rule: Rule) -> bool:
        if not (count := panels.total(lambda panel: np.count_nonzero(rule(panel)))):
            return False
        self.dropped[reason] += int(count)
        if count == panels.sample.n_rows:
            raise SeparationError(
                f"No rows are left to fit. {' '.join(self._notes())} Absorb fewer or coarser factors, or "
                "look for a term that predicts the response perfectly."
            )
        self.panels = panels.without(rule)
        return True

    def _drop_plain_cases(self) -> None:
        """Dropping one level's rows can leave another level with nothing to say."""
        while True:
            counts = [each.dense() for each in self.panels.total(level_counts)]
            cases = plain_cases(self.panels, counts)
            if not any(self._drop(self.panels, reason, rule) for reason, rule in cases):
                return

    def _notes(self) -> Iterator[str]:
        for reason, count in self.dropped.items():
            yield f"Dropped {count:,} row{'s' * (count > 1)} {REASONS[reason]}."

    def _require_enough_rows(self, n_effects: int) -> None:
        if (nobs := self.panels.sample.nobs) <= n_effects + self._n_slopes:
            raise IdentificationError(
                f"The model has {n_effects:,} absorbed effects and {self._n_slopes:,} slopes, but only "
                f"{nobs:,} informative rows. Absorb fewer or coarser factors."
            )

    def _start(self) -> tuple[Maximum, list[Array]]:
        """The least-squares fit of the family's guess of the linear predictor, and its equations' roots."""
        panels, design_of = self.panels, self.design_of
        first = panels.panel_of(panels.sample.thinned(PROBE_ROWS).table)
        centre = (_guess(first) - _offset(first))[0]

        def weights_and_pulls(panel: Panel) -> tuple[Array, list[Array]]:
            columns = [*design_of(panel.block), _guess(panel) - _offset(panel) - centre]
            return panel.weights, [weighted(x, panel.block.multiplier) for x in columns]

        equations, sums = panels.regression(weights_and_pulls)
        self._require_enough_rows(n_effects := equations.rank)
        coefficients = equations.solved(sums)[0]

        def with_no_slopes(panel: Panel) -> dict[str, Array]:
            within = less_fitted(panel.groupings, design_of(panel.block), coefficients[:-1])
            predictor = spread(panel.groupings, coefficients[-1]) + (_offset(panel) + centre)
            return {"within": within, "predictor": predictor}

        def products_of(panel: Panel) -> tuple[Array, Array, Array]:
            design, within = design_of(panel.block), panel.block.columns["within"].T
            weights = panel.block.multiplier
            return gram(within, weights), within @ weighted(_left(panel), weights), np.vecdot(design, design)

        panels = panels.with_columns(with_no_slopes)
        products, with_guess, squares = panels.total(products_of)
        self._require_identified(products, squares)
        slopes = scaled_inverse(products) @ with_guess

        def with_slopes(panel: Panel) -> dict[str, Array]:
            return {"predictor": panel.block.columns["predictor"] + panel.block.columns["within"] @ slopes}

        panels = panels.with_columns(with_slopes)
        auxiliary = _log_sigma(panels) if is_normal(self.family) else _guessed_auxiliary(self.family, panels)
        return Maximum(panels, np.append(slopes, auxiliary), n_effects), equations.roots

    def _require_identified(self, products: Array, squares: Array) -> None:
        """`products` are those of the design's residuals, and `squares` those of its own columns."""
        # A column is judged beside its own size, and a combination also beside the rounding of the products.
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

    def _climb(self, start: Maximum, tilt: Array | None = None) -> Maximum | None:
        """None if it finds separated rows, which it drops. They are the same under any tilt."""
        panels = start.panels
        may_separate = tilt is None and can_escape(self.family)
        ascent = Ascent(panels, start.theta, np.zeros_like(start.theta) if tilt is None else tilt)
        for step in ascent.steps():
            theta = start.theta + step.reached.move
            if step.is_last:
                self._require_interior(step)
                return replace(
                    start, panels=panels.with_columns(step.columns), theta=theta, loglik=step.loglik
                )
            if may_separate and step.is_slow and (rule := separated_rows(panels, step.step)) is not None:
                self._drop(panels, "separated", rule)
                return None
        self._require_interior(step)
        values = self.basis @ theta
        where = listing(f"{name} = {value:.4g}" for name, value in zip(self.names, values, strict=True))
        raise ConvergenceError(
            f"The search with absorbed effects did not converge. It stopped at {where}. The likelihood may "
            "have no maximum: look for extreme values, or absorb fewer factors."
        )

    def _require_interior(self, step: Step) -> None:
        """On the way to a limit, an auxiliary parameter loses its curvature."""
        family, least = self.family, NEGLIGIBLE_DECREMENT * self.panels.sample.nobs
        for j, name in enumerate(family.auxiliary, self._n_slopes):
            if name in family.traits.limits and abs(step.hessian[j, j]) < least:
                raise EstimationError(
                    f"With these effects absorbed, {name} runs to the end of its range, where the "
                    f"{family.name} model is the {family.limit(name).name} model. Fit that family."
                )

    def _corrected(self, plain: Maximum, is_quasi: bool) -> Maximum:
        """Solve for the theta at which the scores equal their bias."""
        rows_each = self.panels.sample.nobs / plain.n_effects
        if rows_each < FEWEST_ROWS_PER_EFFECT:
            raise self._too_short(rows_each)
        # A second round finds the bias at better values. It would add an error of its own to a bias that is
        # found from the rows' slopes, and so is only for binary rows and for dispersions.
        found, is_binary = plain, self.family.response == "binary" and not is_quasi
        for _ in range(2 if self.family.auxiliary or is_binary else 1):
            found = replace(found, panels=with_score_bias(found.panels, found.theta, is_binary))
            tilt = found.panels.total(summed_bias)
            found = self._climb(found, tilt) or found
        # A bias found from the rows' slopes stretches the scores by T / (T - 1), and not the Hessian.
        panels = _shared_out(found.panels, found.theta, tilt, 0.0 if is_binary else 1 / rows_each)
        notes = self._bias_notes(found, plain.theta, rows_each)
        lift = (plain.loglik - found.loglik) / panels.total(_weight)
        return replace(found, panels=panels, lift=float(lift), notes=(*found.notes, *notes))

    def _bias_notes(self, found: Maximum, plain: Array, rows_each: float) -> list[str]:
        """It raises if too much bias may be left in a slope."""
        theta, k = found.theta, self._n_slopes

        def hessian_and_outer(panel: Panel) -> tuple[Array, Array]:
            terms, weights = Point.of(theta, panel.block).following(panel.density(theta)), panel.block.weights
            return terms.hessian(panel.block.multiplier)[0], terms.outer(weighted(panel.weights, weights))[0]

        hessian, outer = found.panels.total(hessian_and_outer)
        if not is_invertible(hessian):
            raise self._too_short(rows_each)
        pulls = self.basis @ scaled_inverse(hessian)
        per_error = unit_scale(pulls @ outer @ pulls.T)
        moves = np.abs(self.basis @ (theta - plain)) * per_error
        telling = min(rows_each, _rows_behind_bias(found))
        left = moves / telling
        if self.family.censoring:  # the first term of its bias can be near zero, and the second is not
            left[:k] = np.maximum(left, np.abs(self.basis @ theta) * per_error / rows_each**2)[:k]
        is_rough = left > MOST_BIAS_LEFT
        if is_rough[:k].any():
            raise self._too_short(telling)
        notes = [
            f"The estimates are corrected for the bias that fitting an effect to every {rows_each:,.1f} rows "
            f"causes, which moved them by up to {moves.max():.1f} standard errors. The correction "
            "takes the rows of a level as independent."
        ]
        if rough := [self.names[j] for j in np.flatnonzero(is_rough).tolist()]:
            notes.append(f"Do not rely on the interval for {listing(rough)}: much bias may be left in it.")
        return notes

    def _too_short(self, rows_each: float) -> EstimationError:
        return EstimationError(
            f"There are only {rows_each:.1f} informative rows for each absorbed effect. In the "
            f"{self.family.name} family that biases the slopes, by more than a correction can remove "
            "at this sample size. Use a random effect, as in y ~ x + (1 | g), or the gaussian or poisson "
            f"family, whose slopes have no such bias. {spelt('correct_bias', False)} keeps the bias."
        )


def summed_bias(panel: Panel) -> Array:
    """That of theta's score."""
    bias = panel.block.columns["bias"].T
    return np.append(panel.block.columns["within"].T @ (bias[0] * panel.weights), bias[1:] @ panel.weights)


def _rows_behind_bias(found: Maximum) -> float:
    """The mean of 1/T over that of 1/T^2, by the rows' information on the slopes. It is T if that is even.

    The first is corrected and the second is left, so long levels cannot hide short ones.
    """
    roots = found.panels.roots(repeats_in)

    def measure(panel: Panel) -> tuple[Array, float]:
        hat = leverages(panel.groupings, roots, np.ones(1))
        within, curvature = panel.block.columns["within"].T, panel.curvature(panel.density(found.theta))
        return np.array([gram(within, curvature * hat**power) for power in range(3)]), hat @ repeats_in(panel)

    (information, *moments), total = found.panels.total(measure)
    first, second = (np.trace(scaled_inverse(information) @ each) for each in moments)
    return float(first / second * total / found.n_effects)  # the leverages should add up to the effects


def _guess(panel: Panel) -> Array:
    y = panel.block.columns["y"]
    return panel.family.guess(y, **panel.extras)[0] if panel.family.guess else np.zeros(len(y))


def _offset(panel: Panel) -> Array | float:
    return panel.block.columns.get("offset", 0.0)


def _left(panel: Panel) -> Array:
    return _guess(panel) - panel.block.columns["predictor"]


def _weight(panel: Panel) -> float:
    return len(panel.block) if panel.block.multiplier is None else panel.weights.sum()


def _log_sigma(panels: Panels) -> Array:
    def measure(panel: Panel) -> tuple[float, float, list[float]]:
        left = _left(panel)
        return left @ weighted(left, panel.block.multiplier), _weight(panel), [np.abs(_guess(panel)).max()]

    squares, weight, sizes = panels.total(measure)
    if not np.sqrt(squares / weight) > 10 * EXACT_FIT * max(sizes):
        raise EstimationError(
            "The terms and the absorbed effects fit the data exactly, so there is no error to estimate. "
            "Check that the response varies within the levels, and is not computed from the terms."
        )
    return np.log([squares / weight]) / 2


def _guessed_auxiliary(family: Family, panels: Panels) -> Array:
    if not family.guess_auxiliary:
        return np.zeros(len(family.auxiliary))
    some = panels.panel_of(panels.sample.thinned(START_ROWS).table)
    return np.array(
        family.guess_auxiliary(some.block.columns["y"], some.block.columns["predictor"], **some.extras)
    )


def _shared_out(panels: Panels, theta: Array, tilt: Array, shrinkage: float) -> Panels:
    """The residual design has moved with theta. Some of it keeps the rows' shares of the `tilt` adding up."""

    def measure(panel: Panel) -> tuple[Array, Array]:
        return summed_bias(panel), gram(
            panel.block.columns["within"].T, panel.curvature(panel.density(theta))
        )

    so_far, products = panels.total(measure)
    along = scaled_inverse(products) @ (tilt - so_far)[: len(products)]

    def bias(panel: Panel) -> dict[str, Array]:
        density, lines = panel.density(theta), panel.block.columns["bias"].T.copy()
        lines[0] -= (panel.block.columns["within"] @ along) * density.derivative(2)[0, 0][0]
        lines[0] += (density.slopes[0][0] - lines[0]) * shrinkage
        return {"bias": lines}

    return panels.with_columns(bias)


def _with_unbiased_variance(found: Maximum, roots: Sequence[Array]) -> Maximum:
    """The squares are divided by the rows less the effects. The slopes stay as they are."""
    panels, bias = with_normal_bias(found.panels, roots, found.n_effects)
    share, theta = 1 + bias / panels.total(_weight), found.theta.copy()
    theta[-1] -= np.log(share) / 2
    return replace(found, panels=panels, theta=theta, lift=float(share - 1 - np.log(share)) / 2)
