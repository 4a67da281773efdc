"""Tests on the parameters, and the smaller results that go with them."""

import functools
from collections.abc import Collection
from typing import Any

import pandas as pd

from misspec.errors import listing
from misspec.inference.covariance.conditioning import Conditioning
from misspec.inference.hypotheses.delta import Delta
from misspec.inference.hypotheses.multiple import WaldFamily
from misspec.inference.hypotheses.sample_size import ReplicationSize
from misspec.inference.hypotheses.wald import HypothesisTest
from misspec.reporting.summary import Summary, Table, number, p_equals, pvalue


@functools.singledispatch
def summarise(result: Any) -> Summary:
    raise TypeError(type(result))


@summarise.register
def _test(test: HypothesisTest) -> Summary:
    title = f"{test.method}. Null hypothesis: {test.hypothesis}"
    if test.pvalue is None:
        return Summary(title, [f"There is no p-value. {test.reason}"])
    return Summary(
        title,
        [f"{_law(test)} = {number(test.statistic)}, {p_equals(test.pvalue)}. Covariance: {test.covariance}."],
        _long_tails(test.long_tailed),
    )


def _long_tails(names: Collection[str]) -> list[str]:
    note = f"The influence on {listing(names)} is long-tailed, so tests and intervals here may not hold."
    return [note] if names else []


def _law(test: HypothesisTest) -> str:
    return (
        f"chi-square({test.df})"
        if test.df_denominator is None
        else f"F({test.df}, {round(test.df_denominator, 1):.10g})"
    )


@summarise.register
def _family(family: WaldFamily) -> Summary:
    rows = [
        [
            label,
            _law(test),
            number(test.statistic),
            pvalue(test.pvalue),
            pvalue(adjusted),
            "yes" if rejected else "no",
        ]
        for (label, test), adjusted, rejected in zip(
            family.tests.items(), family.table["adjusted"], family.table["rejected"], strict=True
        )
    ]
    table = Table(
        ["null hypothesis", "law", "statistic", "p", "adjusted p", "rejected"], rows, text_columns=2
    )
    covariances = listing(dict.fromkeys(test.covariance for test in family.tests.values()))
    control = f"The chance of any false rejection is at most {family.alpha:g}. Covariance: {covariances}."
    notes = [f"{label}: {test.reason}" for label, test in family.tests.items() if test.reason]
    notes += _long_tails(dict.fromkeys(name for test in family.tests.values() for name in test.long_tailed))
    return Summary(
        f"{len(rows)} tests, adjusted by {family.method.title()}'s method", [table, control], notes
    )


@summarise.register
def _delta(found: Delta) -> Summary:
    frame = pd.concat([found.params, found.se, found.null, found.pvalues, found.conf_int()], axis=1)
    rows = [
        [str(label), number(value), number(se), f"{null:.4g}", pvalue(p), number(low), number(high)]
        for label, value, se, null, p, low, high in frame.itertuples()
    ]
    table = Table(["", "estimate", "se", "null value", "p", "95% low", "95% high"], rows)
    notes = _long_tails(found.long_tailed)
    if found.curves:
        curved = listing(found.params.index[list(found.curves)])
        notes.append(f"For {curved}, the interval is carried over from the linear contrast within.")
    if found.held:
        notes.append(f"The errors take {listing(found.held)} as given, on a bound.")
    if found.se.isna().any():
        notes.append("An estimate that rests on a single unit or on a bound has no standard error.")
    return Summary("Delta method", [table, f"Covariance: {found.covariance}."], notes)


@summarise.register
def _replication(size: ReplicationSize) -> Summary:
    body = (
        f"A replication needs {size.n:,} independent units for {size.power:.0%} power at level "
        f"{size.alpha:g}. With {size.n_significant:,} the observed effect would just be significant, which "
        f"gives only about even odds. This sample has {size.n_observed:,}."
    )
    note = "This takes the estimates as true. Those chosen for being significant tend to be too large."
    return Summary(f"Sample size to reject: {size.hypothesis}", [body], [note])


@summarise.register
def _conditioning(found: Conditioning) -> Summary:
    rows = [
        [
            name,
            listing(weights.index[weights.abs() > 0.3 * weights.max()], most=4),
            number(found.condition[name]),
            number(found.scaled_condition[name]),
        ]
        for name, weights in found.weakest.items()
    ]
    table = Table(["", "weakest direction", "condition number", "with unit diagonal"], rows, text_columns=2)
    note = (
        "The last column does not depend on units. Above about 1000, the terms in the weakest direction are "
        "hard to tell apart. B is singular if there are no more units than parameters."
    )
    return Summary("Conditioning of A (curvature) and B (variance of the scores)", [table], [note])
