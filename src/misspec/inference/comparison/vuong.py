"""`compare`: work out how two models relate, and apply the test that is valid for them."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array, Seed
from misspec.core.progress import progress
from misspec.core.tolerances import LOGLIK_ROUNDING
from misspec.errors import (
    InferenceError,
    LimitError,
    MisspecError,
    SpecificationError,
    listing,
    require_choice,
    spelt,
)
from misspec.inference import calibration, wchi2
from misspec.inference.choices import COMPARISON_METHODS
from misspec.inference.comparison.boundary import boundary_test
from misspec.inference.comparison.groups import (
    GroupComparison,
    by_unit,
    group_notes,
    group_numbers,
    group_test,
    larger_model,
    on_common_groups,
)
from misspec.inference.comparison.moments import Moments, moments_of
from misspec.inference.comparison.nested import lone_clusters_error, nested_tests, robust_covariance
from misspec.inference.comparison.nesting import find_nesting
from misspec.inference.comparison.pair import Pair, paired
from misspec.inference.comparison.results import Comparison, RatioTest
from misspec.inference.comparison.rivals import chance_lead
from misspec.inference.comparison.shi import shi_test
from misspec.inference.fit import Fit
from misspec.inference.laws import critical_value, probability, two_sided_pvalue
from misspec.inference.stack import Stack
from misspec.io.table import Notes

_SUITED = {
    "non-nested": ("auto", "shi", "two_step", "vuong"),
    "nested": ("auto", "robust_lr", "wilks"),
    "boundary": ("auto",),
}
"""Those that are valid for each relation between the models."""
MOST_SIMULATIONS = 1_000_000
"""The most that a user may ask for."""
LEAST_ALPHA = 10 / calibration.SHI_DRAWS
"""Ten draws must lie beyond the critical value of Shi's test."""


def compare(
    first: Fit | Stack,
    second: Fit | Stack,
    *,
    method: str = "auto",
    nested: bool | str | None = None,
    alpha: float = 0.05,
    common_rows: bool = False,
    names: Sequence[str] | None = None,
    n_simulations: int | None = None,
    rng: Seed = 0,
    executor: Any = None,
) -> Comparison:
    """Test which of two models of the same observations is closer to the truth. Neither need be right.

    Parameters
    ----------
    first, second
        Results of `fit`, with the same weights and clusters. For two stacks the units are the groups, or
        with several columns in `by`, the values of the first.
    method
        "auto" is Shi's test, or for nested models the robust likelihood ratio. The classical procedures
        are "two_step" and "vuong", or for nested models "robust_lr" (its large-sample form) and "wilks".
    nested
        By default nesting is detected. Declare it with True, with the restriction as text such as "b = 1",
        or with "boundary" if the smaller model lies on a bound of the larger. False rules it out.
    alpha
        The level of the verdict. Intervals have confidence 1 - `alpha`.
    common_rows
        If the fits dropped different rows, refit both on those they share.
    names
        What to call the two models.
    n_simulations, rng, executor
        For a model on the other's boundary: how many data sets to simulate, their seed, and where to work.

    Returns
    -------
    Comparison
        The `verdict`, the `preferred` model (0, 1 or None), the `pvalue`, and the information `criteria`.
        For stacks also `by_group`, and `n_favouring`: how many groups favour each model.

    Notes
    -----
    Shi's test takes the overfitting out of Vuong's numerator, and pads the variance. Its p-value is the worst
    over all distances between the best fits, from 16,384 fixed draws, so the least is 6.1e-05. That is
    `shi.asymptotic_pvalue`. The statistic must also pass a t test, which takes the overfitting from each
    fit's jackknife or long-run covariance where there are clusters, weights or HAC. Its degrees of freedom,
    `shi.variance_df`, are at most the clusters less one. They fall as far as 4 if the units' ratios have a
    long tail that favours the model that is behind, since samples often miss such a tail.

    For nested models, twice the gain in log-likelihood is referred to a weighted sum of chi-squares. The
    weights are the ratios of robust to classical variance in the restricted directions. The default takes
    them from the jackknife, "robust_lr" from the sandwich, and "wilks" sets them to 1.

    On a boundary, samples of over 25,000 rows are simulated at that size, and a draw with no fit is replaced.
    With clusters, weights or HAC the ratio is divided by its standard error, so the draws need not share the
    dependence. If the larger model was fitted with `starts`, each draw gets as many as reached a maximum.

    For stacks, the mean lead must exceed the gap between two estimates of the overfitting, which more
    subjects do not average away. Its variance is at least what chance gives a difference of two maxima, and a
    long tail lowers the degrees of freedom as above. The test is one-sided if the models are nested.

    References
    ----------
    Vuong (1989). Likelihood ratio tests for model selection and non-nested hypotheses. Econometrica, 57(2).

    Shi (2015). A nondegenerate Vuong test. Quantitative Economics, 6(1).

    Examples
    --------
    >>> import misspec as ms
    >>> first = ms.fit("mdvis ~ disea", "examples/randhie.csv", "poisson")
    >>> second = ms.fit("mdvis ~ idp", "examples/randhie.csv", "poisson")
    >>> result = ms.compare(first, second)
    >>> result.relation, result.preferred
    ('non-nested', 0)
    """
    require_fits([first, second])
    require_choice("method", method, COMPARISON_METHODS)
    if not isinstance(nested, bool | str | None):
        raise SpecificationError('nested must be True, False, "boundary" or a restriction such as "b = 0".')
    if names is not None and (isinstance(names, str) or len(names) != 2):
        raise SpecificationError('names must name both models, as in names=("old", "new").')
    n_simulations = simulations_for(n_simulations, checked_level(alpha))
    own, other = map(str, names or (first.model, second.model))
    if isinstance(first, Stack) and isinstance(second, Stack):
        if method != "auto":
            raise SpecificationError(
                f"Stacks are compared by a t test across groups. Remove {spelt('method')}."
            )
        return _across_groups((first, second), (own, other), nested, alpha, common_rows)

    assert isinstance(first, Fit) and isinstance(second, Fit)
    pair = paired(first, second, common_rows)
    result, moments = _untested(pair, (own, other), alpha)
    if _are_identical(pair, moments):
        return result

    nesting = find_nesting(pair, nested)
    relation = "non-nested" if nesting is None else "boundary" if nesting.on_boundary else "nested"
    _require_suited(method, relation)
    result = replace(result, relation=relation, larger=None if nesting is None else nesting.larger)
    if nesting is None:
        return _non_nested(result, moments, method)
    if nesting.on_boundary:
        test, notes = boundary_test(pair, moments, nesting, n_simulations, rng, executor)
        return _decided(replace(result, notes=(*result.notes, *notes)), test)
    default, robust_lr, wilks = nested_tests(pair, moments, nesting)
    result = replace(result, variance_test=_variance_test(moments), robust_lr=robust_lr, wilks=wilks)
    return _decided(result, {"robust_lr": robust_lr, "wilks": wilks}.get(method, default))


def require_fits(fits: Sequence[Any]) -> None:
    for fit in fits:
        if not isinstance(fit, Fit | Stack):
            raise SpecificationError(
                f"Only fits can be compared, not a {type(fit).__name__}. Call fit first."
            )
    if len({isinstance(fit, Stack) for fit in fits}) > 1:
        raise SpecificationError(
            f"A stack can be compared only with another stack. Fit every model with the same {spelt('by')}."
        )


def checked_level(alpha: float) -> float:
    if probability("alpha", alpha) < LEAST_ALPHA or alpha > 0.5:
        raise SpecificationError(f"alpha must be from {LEAST_ALPHA:.2g} to 0.5, but it is {alpha}.")
    return alpha


def simulations_for(given: int | None, level: float) -> int:
    """Enough simulations that a p-value can fall below `level`."""
    if given is None:
        return max(calibration.SIMULATIONS, math.ceil(2 / level) - 1)
    if not isinstance(given, numbers.Integral) or (given + 1) * level < 1:
        raise SpecificationError(
            f"{spelt('n_simulations')} must be a whole number of at least {math.ceil(1 / level) - 1} "
            f"for the test to be able to reject, but it is {given!r}."
        )
    if given > MOST_SIMULATIONS:
        raise LimitError(f"{spelt('n_simulations')} is {given:,}, and the limit is {MOST_SIMULATIONS:,}.")
    return int(given)


def winner(result: Comparison, test: RatioTest) -> int:
    """The model that is closer if the test rejects."""
    return int(test.statistic < 0) if result.larger is None else result.larger


def _untested(pair: Pair, names: tuple[str, str], alpha: float) -> tuple[Comparison, Moments]:
    """The comparison as it stands if the models turn out to be identical."""
    logliks = np.array([fit.estimate.loglik for fit in pair.fits]) + pair.log_jacobians()
    moments = moments_of(pair, float(logliks[0] - logliks[1]) - _chance_lead(pair))
    result = Comparison(
        pair=pair,
        names=names,
        relation="identical",
        test=RatioTest("No test", statistic=0.0, pvalue=1.0),
        preferred=None,
        alpha=alpha,
        lr=moments.lr,
        omega2=moments.variance / moments.n_units,
        weights=moments.weights,
        criteria=_criteria(pair, logliks, moments),
        notes=_notes(pair),
    )
    return result, moments


def _chance_lead(pair: Pair) -> float:
    """What the first fit's absorbed effects gain by chance, over the second's."""
    if not pair.fits[0].estimate.absorbing:
        return 0.0
    block = pair.sample.table
    return float(np.sum(chance_lead(pair.rivals, block) * block.row_weights))


def _across_groups(
    stacks: tuple[Stack, Stack],
    names: tuple[str, str],
    nested: bool | str | None,
    alpha: float,
    common_rows: bool,
) -> Comparison:
    (first, second), notes = on_common_groups(stacks, names)
    each, rows, distinct = list[Comparison](), list[dict[str, float]](), list[Pair]()
    for group in progress(first, len(first.fits), "Groups"):
        try:
            pair = paired(first[group], second[group], common_rows)
            own, moments = _untested(pair, names, alpha)
            _require_few_lone_parameters(pair)
            is_same = _are_identical(pair, moments)
        except MisspecError as error:
            raise type(error)(f"In the group {group}: {error}") from error
        each.append(own)
        rows.append(group_numbers(pair, moments, is_same))
        if not is_same:
            distinct.append(pair)

    table = by_unit(pd.DataFrame(rows, first.by_group.index))
    first, second = (
        replace(stack, fits={group: own.fits[side] for group, own in zip(stack, each, strict=True)})
        for side, stack in enumerate((first, second))
    )
    totals: dict[str, Any] = {
        "lr": float(table.lr.sum()),
        "omega2": float(table.lead.var()),
        "weights": np.concatenate([own.weights for own in each]),
        "criteria": sum((own.criteria for own in each[1:]), each[0].criteria),
        "notes": (*notes, *group_notes([own.pair for own in each])),
    }
    result = GroupComparison(**vars(each[0]) | totals, stacks=(first, second), by_group=table)
    if not distinct:
        return result
    larger = larger_model(distinct, nested)
    leads, doubts, chance = table[["lead", "doubt", "chance"]].to_numpy().T
    test = group_test(leads, doubts, chance, larger)
    if larger is not None:
        return _decided(replace(result, relation="nested", larger=larger), test)
    criteria = _with_intervals(result, test.error, test.variance_df)
    return _decided(replace(result, relation="non-nested", criteria=criteria), test)


def _with_intervals(result: Comparison, error: float, df: float) -> pd.DataFrame:
    """The criteria, given the standard error of the difference in log-likelihood."""
    table = result.criteria.to_numpy(copy=True)
    difference, margin = table[:, 2], 2 * error * critical_value(1 - result.alpha, df)
    table[:, 3:] = np.column_stack([difference - margin, difference + margin, -difference / (2 * error)])
    return pd.DataFrame(table, result.criteria.index, result.criteria.columns)


def _decided(result: Comparison, test: RatioTest) -> Comparison:
    return replace(result, test=test, preferred=winner(result, test) if test.pvalue <= result.alpha else None)


def _non_nested(result: Comparison, moments: Moments, method: str) -> Comparison:
    _require_few_lone_parameters(result.pair)
    variance_test = _variance_test(moments)
    doubt = calibration.CHANCE_LEAD_DOUBT * _chance_lead(result.pair)
    moments = replace(moments, variance=moments.variance + doubt**2)
    error = math.sqrt(moments.variance)
    z = moments.lr / error
    shi = shi_test(moments, _overfitting(result.pair, moments), result.alpha)
    vuong = RatioTest("Vuong's z", z, float(two_sided_pvalue(z)))
    two_step = RatioTest("Vuong's two-step test", z, max(variance_test.pvalue, vuong.pvalue))

    criteria = _with_intervals(result, error, moments.df)
    result = replace(
        result, criteria=criteria, variance_test=variance_test, vuong=vuong, two_step=two_step, shi=shi
    )
    return _decided(result, {"vuong": vuong, "two_step": two_step}.get(method, shi))


def _overfitting(pair: Pair, moments: Moments) -> float:
    """What `lr` owes to chance: half of tr(nA V) for each model, where V is the covariance of its estimate.

    Shi takes V from the sandwich, which is too small where some units are a large part of the sample.
    """
    if pair.sample.sampling.is_simple:
        return float(moments.weights.sum() / 2)
    first, second = (np.sum(fit.estimate.hessian * robust_covariance(fit).matrix) for fit in pair.fits)
    return float(first - second) / 2


def _variance_test(moments: Moments) -> RatioTest:
    weights = moments.weights**2
    pvalue = float(wchi2.sf(moments.variance, weights))
    return RatioTest("Vuong's variance test", moments.variance, pvalue, weights=weights)


def _criteria(pair: Pair, logliks: Array, moments: Moments) -> pd.DataFrame:
    sizes = np.array([len(fit.names) + fit.estimate.n_absorbed for fit in pair.fits])
    penalties = moments.penalties + np.array(
        [fit.is_held.sum() + fit.estimate.n_absorbed for fit in pair.fits]
    )
    if pair.originals is not None:
        penalties = np.array([fit.tic / 2 + fit.estimate.loglik for fit in pair.originals])
    values = np.array([2 * sizes, sizes * math.log(pair.sample.nobs), 2 * penalties]) - 2 * logliks
    table = np.column_stack([values, values[:, 0] - values[:, 1], np.full((3, 3), np.nan)])
    return pd.DataFrame(
        table, ["aic", "bic", "tic"], ["first", "second", "difference", "lower", "upper", "z"]
    )


def _are_identical(pair: Pair, moments: Moments) -> bool:
    nobs = pair.sample.nobs
    rounding = LOGLIK_ROUNDING * max(pair.fits[0].estimate.row_unit, abs(pair.fits[0].estimate.loglik) / nobs)
    if moments.variance > nobs * rounding**2:
        return False
    if abs(moments.lr) > nobs * rounding:
        raise InferenceError(
            "The log-likelihoods differ by the same amount in every unit, "
            f"{moments.lr / moments.n_units:.4g}, so there is no variance to test it by. Check that neither "
            "likelihood lacks a constant."
        )
    return True


def _require_suited(method: str, relation: str) -> None:
    if method not in _SUITED[relation]:
        how = "nested on a boundary" if relation == "boundary" else relation
        raise InferenceError(
            f"The models are {how}, and there the method {method!r} is not valid. Use "
            f"{listing(map(repr, _SUITED[relation])).replace(' and ', ' or ')}, or set nested if they relate "
            "otherwise."
        )


def _require_few_lone_parameters(pair: Pair) -> None:
    if not pair.sample.sampling.clusters:
        return
    alone = [robust_covariance(fit).alone for fit in pair.fits]
    counts = [
        0 if a is None else np.sum(a * f.estimate.hessian) for a, f in zip(alone, pair.fits, strict=True)
    ]
    if round(abs(counts[0] - counts[1])) > calibration.MOST_LONE_PARAMETERS:
        raise lone_clusters_error(pair.fits[int(np.argmax(counts))])


def _notes(pair: Pair) -> Notes:
    notes, sampling = list(pair.notes), pair.sample.sampling
    for fit in pair.fits:
        if fit.boundary:
            left = fit.estimate.model.description
            notes.append(
                f"{listing(fit.boundary)} was estimated on its boundary, which left {left} to compare."
            )
    if sampling.weights:
        notes.append(f"The sampling weights {sampling.weights} are scaled to mean 1.")
    return tuple(notes)
