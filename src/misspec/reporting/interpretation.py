"""What a fit's estimates say, in plain words."""

from collections.abc import Iterator

import pandas as pd

from misspec.errors import listing
from misspec.inference.fit import Fit
from misspec.inference.laws import critical_value
from misspec.inference.stack import Stack
from misspec.reporting.fit import coefficients, effects, is_robust
from misspec.reporting.summary import number


def about_estimates(fit: Fit | Stack) -> Iterator[str]:
    rows = coefficients(fit).loc[effects(fit)]
    essential = [note for note in fit.notes if note.startswith(("Dropped", "The event", "The offset"))]
    yield " ".join(
        [f"The estimates rest on {fit.nobs:,} {fit.parts[0].estimate.model.observations}.", *essential]
    )
    if len(unmarked := rows[~rows.is_long_tailed]):
        yield " ".join(_signs(unmarked))
        yield " ".join(_trust(fit, rows.dropna()))
    if marked := list(fit.params.index[fit.is_long_tailed]):
        yield (
            f"No interval can be relied on for {listing(marked)}, whose influence is long-tailed. The notes "
            "under the estimates name the outliers, and what to try."
        )


def _signs(rows: pd.DataFrame) -> Iterator[str]:
    for side, chosen in (("above", rows[rows.lower > 0]), ("below", rows[rows.upper < 0])):
        if len(chosen):
            named = listing(f"{name} ({number(value, 3)})" for name, value in chosen.estimate.items())
            yield f"The 95% interval is {side} zero for {named}."
    if len(unsettled := rows[(rows.lower <= 0) & (rows.upper >= 0)]):
        yield f"The interval includes zero for {listing(unsettled.index)}, so the data leave the sign open."
    if len(missing := rows[rows.se.isna()]):
        yield f"There is no interval for {listing(missing.index)}."


def _independence(fit: Fit) -> str:
    rows = fit.estimate.model.observations
    if fit.sampling.is_serial:
        return f"{rows} far apart in time are independent"
    if (strata := fit.sampling.strata) is not None:
        return f"the sample was drawn at random as {strata.describe(fit.sampling.clusters[0])}"
    if clusters := fit.sampling.clusters:
        return f"{rows} that differ in {listing(clusters)} are independent"
    return f"the {rows} are independent"


def _trust(fit: Fit | Stack, rows: pd.DataFrame) -> Iterator[str]:
    if not is_robust(fit):
        yield "These intervals are classical: they hold only if the model is right."
        return
    yield (
        "Even if the model is wrong, these intervals hold for the version of it that is closest to the "
        f"truth, provided that {_independence(fit.parts[0])}."
    )
    if len(ratios := rows.se / rows.classical_se):
        span = " to ".join(dict.fromkeys(number(ratio, 2) for ratio in (ratios.min(), ratios.max())))
        size = "about the same as" if span == "1.0" else f"{span} times"
        yield f"The standard errors are {size} the classical ones that most software prints."
    seems_clear = rows.estimate.abs() > critical_value(0.95, fit.nobs - len(fit.names)) * rows.classical_se
    if len(overstated := rows[seems_clear & (rows.pvalue >= 0.05)]):
        yield f"Classical errors would have made {listing(overstated.index)} look different from zero."
