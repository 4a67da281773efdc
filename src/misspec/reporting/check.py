"""The misspecification check: the verdict, then where the model is wrong."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from misspec.errors import listing
from misspec.inference.calibration import SLIGHT_ERROR_CHANGE
from misspec.inference.misspecification.results import LEVEL, NOT_TESTABLE, Check, MisspecificationTest
from misspec.reporting.figures import BLUE, GREY, RED, axes, tick_label
from misspec.reporting.summary import Summary, Table, number, p_equals, pvalue
lazy from misspec.inference.repair.advice import Advice

PARAMETERS_SHOWN = 25
"""The most rows in the table of parameters, and in the plot."""
DIRECTIONS_SHOWN = 6
"""The most rows in the table of directions."""
SIGNS = {
    "link": "a bend along the linear predictor",
    "curve": "a curve in a variable",
    "wave": "an effect that levels off or turns, as with a ceiling or mislabelled outcomes",
    "product": "an effect that depends on another variable",
    "dispersion": "a spread that changes with the variables",
    "zeros": "more zeros than the model expects",
}
"""What each score test has seen, if it rejects."""


def summarise(result: Check) -> Summary:
    body: list[str | Table] = [" ".join([outcome(result), *diagnosis(result)])]
    notes = [*result.notes]
    if result.advice:
        body += _advice(result, result.advice)
    if result.pvalue is not None:
        shown = _shown(result)
        has_design = "dependence" in result.null or "weights" in result.null
        body += [basis(result), _ratios(shown, has_design)]
        if len(found := result.directions[result.directions.pvalue <= LEVEL].head(DIRECTIONS_SHOWN)):
            rows = [
                [name, number(row.departure, 3), number(row.z, 3), pvalue(row.pvalue)]
                for name, row in found.iterrows()
            ]
            body.append(Table(["Strongest directions", "B - A", "z", "adjusted p"], rows))
        if len(shown) < len(result.parameters):
            notes.append(f"Only the {len(shown)} parameters that depart most are shown; .parameters has all.")
        if has_design:
            notes.append(
                "Both ratios are of robust to classical errors. The first is what the misfit alone does, and "
                "is tested. The second is the fit's own, which adds the dependence or the weights."
            )
    return Summary(f"Misspecification check of {result.model}", body, notes)


def _ratios(shown: Any, has_design: bool) -> Table:
    rows = [[name, number(row.ratio, 3), pvalue(row.pvalue)] for name, row in shown.iterrows()]
    if not has_design:
        return Table(["", "robust / classical se", "adjusted p"], rows)
    rows = [[*row, number(ratio, 3)] for row, ratio in zip(rows, shown.fit_ratio, strict=True)]
    return Table(["", "ratio from misfit", "adjusted p", "ratio in the fit"], rows)


def diagnosis(result: Check) -> Iterator[str]:
    """After a rejection: any rows to blame, then the cause, or what was seen if no change helps."""
    if result.advice is None:
        return
    if blame := result.advice.blame:
        are_several, kind = len(blame.rows) > 1, blame.kind
        yield (
            f"{f'A few {kind}s carry' if are_several else f'One {kind} carries'} the rejection: without "
            f"{blame.rows.name}{'s' * are_several} {listing(blame.rows)}, the model is not rejected "
            f"({p_equals(blame.pvalue)}). Look there first for a mistake in the data."
        )
    if result.cause:
        yield f"The likely cause is {result.cause}. Try {result.remedy}."
    else:
        yield f"The test sees {'; and '.join(_signs(result))}."


def _signs(result: Check) -> Iterator[str]:
    """Of the strongest component, and of any other that would reject by Bonferroni's rule."""
    pvalues = result.components.pvalue
    strong = pvalues.index[pvalues <= max(pvalues.min(), LEVEL / len(pvalues))]
    if "gaic" in strong and result.spectrum.mean() < 1:
        yield "fewer extreme values than the model expects, as with light tails or underdispersion"
    elif "gaic" in strong:
        yield (
            "more extreme values than the model expects, as with heavy tails, overdispersion or mislabelled "
            "outcomes"
        )
    elif not strong.isin(SIGNS).any():
        yield "a spread or shape that is not the model's"
    yield from (SIGNS[name] for name in strong if name in SIGNS)


def _advice(result: Check, advice: Advice) -> Iterator[str | Table]:
    if result.hardly_moves_errors:
        yield (
            "The misfit hardly moves the errors: for every effect, its ratio of errors is within "
            f"{SLIGHT_ERROR_CHANGE:.0%} of 1. It can still bias effects and predictions."
        )
    if len(found := result.suggestions):
        rows = [[f"{place}. {row.change}", row.cause, f"{row.gain:,.1f}"] for place, row in found.iterrows()]
        yield Table(["Suggestion", "points to", "gain in BIC"], rows, text_columns=2)
        yield Table(
            ["", "The call that fits it"], [[f"{place}.", call] for place, call in found.call.items()], 2
        )
    if advice.remark:
        yield advice.remark


def outcome(result: MisspecificationTest) -> str:
    if result.method == NOT_TESTABLE:
        return (
            "The model is not testable in this way: it is saturated, so its two information matrices agree "
            "whatever the data."
        )
    if result.pvalue is None:
        return "No calibrated p-value was asked for, so there is no verdict."
    is_least = result.pvalue * (result.n_simulations + 1) < 1.5 and result.n_simulations
    least = f", the least that {result.n_simulations:,} simulations can give" if is_least else ""
    if result.rejected:
        return (
            f"The model is rejected as misspecified ({p_equals(result.pvalue)}{least}). Trust its robust "
            "errors, not the classical ones."
        )
    return (
        f"The model is not rejected ({p_equals(result.pvalue)}). It may still be wrong in a way, or by an "
        "amount, that this test cannot see."
    )


def basis(result: MisspecificationTest) -> str:
    return f"Null hypothesis: {result.null}. P-value: {result.method}."


def _shown(result: Check) -> Any:
    """The parameters in their own order, cut down to those with the strongest evidence."""
    table = result.parameters
    order = np.lexsort((-np.abs(table.ratio - 1), table.pvalue))
    return table.iloc[np.sort(order[:PARAMETERS_SHOWN])]


def plot(result: Check, ax: Any = None) -> Any:
    """Each parameter's ratio of robust to classical error, against what a correct model would give."""
    table = _shown(result)
    ax = axes(ax, height=1.6 + 0.28 * len(table))
    places, departs = np.arange(len(table)), (table.pvalue <= LEVEL).to_numpy()
    ax.axvline(1, color=GREY, linewidth=0.8)
    if table.upper.notna().any():
        label = "range for a correct model"
        ax.barh(places, table.upper - table.lower, 0.6, table.lower, color=GREY, alpha=0.25, label=label)
    else:
        ax.hlines(places, 1, table.ratio, color=GREY, linewidth=0.8)
    for chosen, colour, marker, label in (
        (~departs, BLUE, "o", "no clear departure"),
        (departs, RED, "D", "departs (adjusted p ≤ 0.05)"),
    ):
        if chosen.any():
            ax.plot(table.ratio[chosen], places[chosen], marker, color=colour, label=label)
    ax.use_sticky_edges = False
    ax.set_yticks(places, [tick_label(name) for name in table.index])
    ax.set(ylim=(len(table) - 0.4, -0.6), xlabel="robust standard error / classical standard error")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, fontsize="small")
    return ax
