"""Search from several starts, keep the highest maximum, and report the distinct ones."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array, Seed
from misspec.core.model import Model
from misspec.core.progress import progress
from misspec.core.resampling import seed_sequence
from misspec.core.sample import Sample
from misspec.core.threads import in_parallel
from misspec.core.tolerances import RECOMPUTED_ROUNDING, SAME_LOGLIK, SAME_MAXIMUM
from misspec.errors import EstimationError, LimitError, SpecificationError, listing, suggestion
from misspec.estimation.bounds import coordinates_of, inside_bounds, is_bounded
from misspec.estimation.estimate import Estimate, estimate
from misspec.estimation.loglik_scale import LoglikUnits
from misspec.estimation.newton import Status, maximise
from misspec.estimation.sums import loglik_sums, total_loglik, total_terms

type Starts = int | Sequence[Mapping[str, Any]]

MOST_STARTS = 10_000
"""The most starts that a user may ask for."""
SCATTERING_ROWS = 5000
"""How many rows are used to choose the random starts."""
SPREAD_FACTORS = (1.0, 2.0, 0.5, 3.0)
"""What each parameter's spread is multiplied by, from one random start to the next."""


@dataclass(frozen=True, eq=False)
class _Failure:
    error: EstimationError
    loglik: float
    """How high the search had climbed."""


def from_starts(
    model: Model, sample: Sample, starts: Starts | None, rng: Seed = 0
) -> tuple[Estimate, pd.DataFrame | None]:
    """The estimate at the highest maximum found, and a table of all the distinct ones.

    `starts` is how many to try, or a list of values to try. The model's own start always comes first.
    """
    if starts is None:
        return estimate(model, sample), None
    with np.errstate(all="ignore"):
        points = start_points(model, sample, starts, rng)
        points += model.hints.other_starts(points[0], sample)
    searches = in_parallel(lambda start: _climb(model, sample, start), points)
    ends = list(progress(searches, len(points), "starts"))
    failures = [end for end in ends if isinstance(end, _Failure)]
    if len(failures) == len(ends):
        first = failures[0].error
        raise type(first)(f"None of the {len(ends):,} starts reached a maximum. From the first: {first}")
    maxima = _distinct([end for end in ends if isinstance(end, Estimate)])
    best = maxima[0][0]
    return replace(best, notes=(*best.notes, *_notes(maxima, failures))), _table(model, maxima)


def start_points(model: Model, sample: Sample, starts: Starts, rng: Seed) -> list[Array]:
    """The model's own start, and then the given or random ones."""
    first = model.start(sample)
    if isinstance(starts, list | tuple) and all(isinstance(each, Mapping | pd.Series) for each in starts):
        return [first, *(_given(model, first, values) for values in starts)]
    if not isinstance(starts, int | np.integer) or isinstance(starts, bool) or starts < 1:
        raise SpecificationError(
            f'starts must be a number of starts, or a list of dicts such as [{{"mu": 2.0}}], not {starts!r}.'
        )
    if starts > MOST_STARTS:
        raise LimitError(f"starts is {starts:,}, and the limit is {MOST_STARTS:,}.")
    if starts == 1:
        return [first]
    scattered = _scattered(
        model, sample.thinned(SCATTERING_ROWS), first, np.random.default_rng(seed_sequence(rng))
    )
    return [first, *itertools.islice(scattered, starts - 1)]


def _given(model: Model, first: Array, values: Mapping[str, Any]) -> Array:
    params = model.basis @ first
    for key, value in values.items():
        entries = [j for j, name in enumerate(model.names) if key in (name, name.partition("[")[0])]
        if not entries:
            raise SpecificationError(f"There is no parameter {key!r}. {suggestion(str(key), model.names)}")
        try:
            params[entries] = np.ravel(value)
        except (TypeError, ValueError) as error:
            raise SpecificationError(f"A start for {key} must be {len(entries)} number(s).") from error
    theta = np.linalg.solve(model.basis, params)
    if not inside_bounds(model, theta):
        raise SpecificationError(f"The start {dict(values)} must be finite and strictly inside the bounds.")
    return theta


def _scattered(model: Model, subsample: Sample, first: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Random starts around the first, each drawn back towards it until the likelihood is finite.

    Neither guess at an unbounded parameter's range suits every model, so they take turns: the size of its
    start, and the change that a single observation would notice.
    """
    coordinates = coordinates_of(model)
    centre = coordinates.from_theta(first)
    information = total_terms(model, subsample, first[None], lambda terms, _: terms.outer()[0], order=1)
    magnitude = loglik_sums(model, subsample, first[None]).magnitude
    noticed = LoglikUnits(model, subsample).typical(magnitude, magnitude) * np.sqrt(
        subsample.n_rows / np.diag(information)
    )
    own = np.where(first == 0, 1.0, np.abs(first))
    spreads = [
        np.where(is_bounded(model), 1.0, each) for each in (np.where(np.isfinite(noticed), noticed, own), own)
    ]
    for factor, spread in itertools.cycle(itertools.product(SPREAD_FACTORS, spreads)):
        move = factor * spread * rng.standard_normal(len(first))
        for _ in range(10):
            theta = coordinates.to_theta(centre + move)
            if np.isfinite(total_loglik(model, subsample, theta[None])).all():
                break
            move /= 2
        yield theta


def _climb(model: Model, sample: Sample, start: Array) -> Estimate | _Failure:
    ascent = maximise(model, sample, start[None])
    try:  # the diagnosis of a search that did not converge needs to see where it came from
        return estimate(model, sample, ascent.theta[0] if ascent.status[0] == Status.CONVERGED else start)
    except EstimationError as error:
        return _Failure(error, float(ascent.sums.loglik[0]))


def _distinct(found: list[Estimate]) -> list[tuple[Estimate, int]]:
    """Each maximum with its number of starts, the highest first. A tie goes to the earlier start."""
    counts: dict[Estimate, int] = {}
    for each in found:
        known = next((other for other in counts if _is_same(each, other)), each)
        counts[known] = counts.get(known, 0) + 1
    top = max(counts, key=lambda each: each.loglik)
    return sorted(
        counts.items(), key=lambda pair: 0 if _is_level(pair[0].loglik, top) else top.loglik - pair[0].loglik
    )


def _is_same(one: Estimate, other: Estimate) -> bool:
    if one.boundary != other.boundary:
        return False
    gap = one.theta - other.theta
    return bool(gap @ other.hessian @ gap < SAME_MAXIMUM**2 * other.row_unit)


def _is_level(loglik: float, top: Estimate) -> bool:
    return abs(loglik - top.loglik) < SAME_LOGLIK * top.row_unit + RECOMPUTED_ROUNDING * abs(top.loglik)


def _table(model: Model, maxima: list[tuple[Estimate, int]]) -> pd.DataFrame:
    def line(found: Estimate, count: int) -> list[float]:
        return [found.loglik * found.sample.sampling.weight_scale, count, *found.params_at(found.theta)]

    return pd.DataFrame(itertools.starmap(line, maxima), columns=["loglik", "starts", *model.names])


def _notes(maxima: list[tuple[Estimate, int]], failures: list[_Failure]) -> Iterator[str]:
    (best, hits), others = maxima[0], [each for each, _ in maxima[1:]]
    total, scale = sum(count for _, count in maxima) + len(failures), best.sample.sampling.weight_scale
    yield f"{hits:,} of {total:,} starts reached this maximum{'' if others else ', and none found another'}."
    if twins := sum(_is_level(each.loglik, best) for each in others):
        yield (
            f"The same height is reached at {twins:,} other point{'s' * (twins > 1)}, as when components can "
            "swap labels. The errors describe this one; see maxima."
        )
    if lower := [f"{(best.loglik - each.loglik) * scale:.3g}" for each in others[twins:]]:
        yield f"Other maxima are lower in log-likelihood by {listing(dict.fromkeys(lower))}; see maxima."
    if failures:
        higher = [each for each in failures if each.loglik > best.loglik + SAME_LOGLIK * best.row_unit]
        note = f"{len(failures):,} start{'s' * (len(failures) > 1)} reached no maximum."
        if higher:
            note += f" {len(higher):,} climbed higher than this fit, so it is only local: {higher[0].error}"
        yield note.removesuffix(best.model.hints.advice.get("convergence", "")).strip()
