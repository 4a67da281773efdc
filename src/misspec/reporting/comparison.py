"""A comparison of two models, and the plot of which units drive it."""

import math
from typing import Any

import numpy as np

from misspec.inference.comparison.groups import GroupComparison, GroupTest
from misspec.inference.comparison.responses import ORDINALS
from misspec.inference.comparison.results import Comparison, RatioTest, SimulatedTest
from misspec.reporting.figures import BLUE, GREY, ORANGE, axes, literal
from misspec.reporting.summary import Summary, Table, number, p_equals, pvalue
from misspec.reporting.tables import described

MOST_BARS = 400
"""The most units that the plot draws."""
LONGEST_NAME = 48
"""In characters, on a plot."""


def summarise(result: Comparison | RatioTest) -> Summary:
    if isinstance(result, RatioTest):
        return Summary(result.method, [_tests([result])])
    title = f"{result.names[0]} against {result.names[1]}"
    key = described(dict(zip(result.names, result.fits, strict=True)))
    if result.relation == "identical":
        return Summary(title, [result.verdict], (*key, *result.notes))
    beside = (result.shi, result.two_step, result.vuong, result.robust_lr, result.wilks, result.variance_test)
    tests = [result.test, *(test for test in beside if test is not None and test is not result.test)]
    body: list[str | Table] = [result.verdict, _method(result), _tests(tests), _criteria(result)]
    if isinstance(result, GroupComparison):
        body.insert(1, _favouring(result))
    return Summary(title, body, (*key, *_cautions(result), *result.notes))


def size_of(result: Comparison) -> str:
    sample = result.pair.sample
    size = f"{result.nobs:,} {result.pair.fits[0].estimate.model.observations}"
    if isinstance(result, GroupComparison):
        return f"{size} from {result.n_clusters:,} values of {result.unit}, which are the units"
    if sample.sampling.is_two_way:
        return f"{size}, clustered by {' and '.join(sample.sampling.clusters)}"
    if (strata := sample.sampling.strata) is not None:
        return f"{size} from {strata.describe(sample.sampling.clusters[0])}"
    if sample.sampling.clusters:
        return f"{size} in {result.n_clusters:,} clusters of {sample.sampling.clusters[0]}"
    if (timeline := sample.sampling.timeline) is not None and timeline.lags is None:
        return f"{size} in {timeline.describe_blocks(timeline.n_blocks)}"
    return size if result.lags is None else f"{size}, with long-run variances of {result.lags} Bartlett lags"


def shortened(name: str) -> str:
    """A model's name for a plot. Formulas tend to differ at their ends, so the middle goes."""
    half = LONGEST_NAME // 2
    return literal(name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}")


def _favouring(result: GroupComparison) -> str:
    first, second = result.n_favouring
    return (
        f"With each one's overfitting allowed for, {first:,} of the {result.n_clusters:,} values of "
        f"{result.unit} favour the first model and {second:,} the second."
    )


def _method(result: Comparison) -> str:
    relation = "The models are taken as non-nested or overlapping"
    if result.larger is not None:
        where = "on the boundary of" if result.relation == "boundary" else "inside"
        relation = f"The {ORDINALS[1 - result.larger]} model lies {where} the {ORDINALS[result.larger]}"
    test = result.test
    p = f"p <= {pvalue(test.pvalue)}" if test.is_bound else p_equals(test.pvalue)
    if isinstance(test, SimulatedTest):
        size = f" of {test.n_rows:,} rows" if test.n_rows != result.nobs else ""
        p += f", from {test.n_simulations:,} data sets{size} simulated under it"
    elif isinstance(test, GroupTest):
        p += f" ({test.variance_df:,.0f} degrees of freedom)"
    elif test is result.shi and result.shi is not None:
        df = result.shi.variance_df
        p += f" (c = {result.shi.c:.2f}{f', {df:,.0f} degrees of freedom' if math.isfinite(df) else ''})"
    return f"{size_of(result)}. {relation}. {test.method}, of the null that {result.null}: {p}."


def _tests(tests: list[RatioTest]) -> Table:
    rows = [
        [t.method, number(t.statistic), str(t.df or "-"), "<=" * t.is_bound + pvalue(t.pvalue)] for t in tests
    ]
    if any(test.df for test in tests):
        return Table(["", "statistic", "df", "p"], rows)
    return Table(["", "statistic", "p"], [[name, statistic, p] for name, statistic, _, p in rows])


def _criteria(result: Comparison) -> Table:
    level = f"{100 * (1 - result.alpha):g}%"
    header = ["", "first", "second", "difference"]
    if result.larger is None:
        header += [f"{level} low", f"{level} high"]
    rows = [
        [str(name).upper(), *(f"{value:,.2f}" for value in row.iloc[: len(header) - 1])]
        for name, row in result.criteria.iterrows()
    ]
    return Table(header, rows)


def _cautions(result: Comparison) -> list[str]:
    cautions = []
    variance_test = result.variance_test if result.relation == "non-nested" else None
    if variance_test and variance_test.pvalue > result.alpha:
        cautions.append(
            "The variance test does not show that the two best fits differ. If they do not, Vuong's z and "
            "the intervals are not valid. Shi's test still is."
        )
    if result.wilks is not None:
        cautions.append(
            "Wilks' test is valid only if the smaller model is right and the rows are independent."
        )
    if result.preferred is not None:
        cautions.append("The closer model may still be wrong.")
    return cautions


def plot(result: Comparison, ax: Any = None, n_labelled: int = 3) -> Any:
    """Each unit's log-likelihood ratio, in order, with the most influential named."""
    ax = axes(ax)
    ordered = result.contributions.sort_values(ascending=False)
    values, n = ordered.to_numpy(), len(ordered)
    unit = "clusters" if result.n_clusters else result.pair.fits[0].estimate.model.observations
    total_lr, less = result.lr, ""
    if isinstance(result, GroupComparison):
        unit, total_lr, less = "groups", values.sum(), ",\nless overfitting"
    shown = np.unique(np.linspace(0, n - 1, MOST_BARS).round().astype(int))
    for sign, colour, name in zip((1, -1), (BLUE, ORANGE), result.names, strict=True):
        own = shown[sign * values[shown] > 0]
        favouring = values[sign * values > 0]
        total = number(abs(favouring.sum()))
        label = f"{shortened(name)}\n{len(favouring):,} {unit} favour it, by {total} in all"
        ax.bar(own + 1, values[own], width=max(0.8, 1.2 * n / MOST_BARS), color=colour, label=label)
    largest = np.argsort(-np.abs(values), kind="stable")[:n_labelled]
    for place in largest[values[largest] != 0]:
        _label(ax, result, ordered.index[place], place, values[place], largest)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.set(xlabel=f"{unit.capitalize()}, in order", ylabel=f"Log-likelihood, first minus second{less}")
    ax.set_title(f"Which {unit} drive the difference of {number(total_lr)}")
    ax.legend(frameon=False, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.17))
    return ax


def _label(ax: Any, result: Comparison, label: Any, place: int, value: float, labelled: Any) -> None:
    """Labels at one end are stacked, as the extreme units can be too close to label in place."""
    sample = result.pair.sample
    is_left = value > 0
    before = np.count_nonzero(labelled < place if is_left else labelled > place)
    if isinstance(result, GroupComparison):
        text = f"{result.unit} {label}"
    elif sample.sampling.clusters:
        text = f"{sample.sampling.clusters[0]} {label}"
    else:
        text = f"data row {label + 1:,}" if sample.index is None else f"index {label}"
    ax.annotate(
        literal(text),
        (place + 1, value),
        (0.2, 0.96 - 0.07 * before) if is_left else (0.8, 0.04 + 0.07 * before),
        textcoords="axes fraction",
        ha="left" if is_left else "right",
        va="center",
        fontsize="small",
        arrowprops={"arrowstyle": "-", "color": GREY, "linewidth": 0.6, "relpos": (1 - is_left, 0.5)},
    )
