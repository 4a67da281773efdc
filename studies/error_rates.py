"""Each default's coverage or level in every family, beside the classical method, on simulated data.

Intervals and joint tests are for the coefficients of x1, x2 and x3 in a wrong model, whose limits come from
one fit to 500,000 rows. `compare` gets two wrong models that are equally far from the truth, by symmetry.
`check` gets a right model. A test that gives no p-value is left out of its rate, and counted as refused.
"""

import contextlib
import functools

import designs
import numpy as np
import pandas as pd
from harness import options, percent, show, simulate

import misspec as ms

ROWS_PER_CLUSTER = 20
LARGEST_TO_SMALLEST = 50


def cluster_ids(count, is_unequal):
    sizes = np.geomspace(1, LARGEST_TO_SMALLEST if is_unequal else 1, count)
    return np.repeat(np.arange(count), np.round(sizes * ROWS_PER_CLUSTER / sizes.mean()).astype(int))


SAMPLES = {f"n = {n}": (n, None) for n in (50, 200, 1000)} | {
    f"{count} {shape} clusters": (len(ids := cluster_ids(count, shape == "unequal")), ids)
    for shape in ("equal", "unequal")
    for count in (10, 30, 100)
}


@functools.cache
def limits(family, is_clustered):
    n = 500_000
    formula, data, keywords = designs.simulate(
        family, np.random.default_rng(0), n, "spread", n if is_clustered else None
    )
    params = ms.fit(formula, data, **keywords | {"cluster": None, "cov": "hessian"}).params
    return params.filter(regex=r"x\d$")


def rejects(test):
    return np.nan if test.pvalue is None else test.pvalue < 0.05


def estimates(family, sample, rng):
    n, ids = SAMPLES[sample]
    formula, data, keywords = designs.simulate(family, rng, n, "spread", ids)
    default, outcome = ms.fit(formula, data, **keywords), {}
    truth = limits(family, ids is not None).filter(default.names)  # a fit on a boundary has fewer
    picks = np.eye(len(default.names))[default.params.index.get_indexer(truth.index)]
    for name, fit in {"default": default, "classical": default.with_cov("hessian")}.items():
        interval = fit.conf_int().loc[truth.index]
        outcome[f"coverage, {name}"] = np.mean((interval["lower"] < truth) & (truth < interval["upper"]))
        outcome[f"joint level, {name}"] = rejects(ms.wald(fit, picks, truth))
    return outcome


def comparison(family, sample, rng):
    n, ids = SAMPLES[sample]
    formula, data, keywords = designs.simulate(family, rng, n, "spread", ids)
    data |= {name: data["x1"] + rng.standard_normal(n) for name in "ab"}
    fits = [ms.fit(formula.replace("x1", name), data, **keywords) for name in "ab"]
    rowwise = [ms.fit(formula.replace("x1", name), data, **keywords | {"cluster": None}) for name in "ab"]
    return {
        "level, default": ms.compare(*fits).preferred is not None,
        "level, Vuong's z by row": rejects(ms.compare(*rowwise, method="vuong").vuong),
    }


def misspecification(family, sample, rng):
    n, ids = SAMPLES[sample]
    formula, data, keywords = designs.simulate(family, rng, n)
    fit = ms.fit(formula, data | {"id": ids}, **keywords, cluster=None if ids is None else "id")
    outcome = {"level, default": rejects(ms.check(fit, rng=rng))}
    with contextlib.suppress(ms.InferenceError):
        classical = ms.gimt(fit, "classical", n_simulations=0).asymptotic_pvalue
        outcome["level, White's test"] = np.nan if classical is None else classical < 0.05
    return outcome


def worst(tables, column):
    """The family furthest on the wrong side: the lowest coverage, or the highest level."""
    rates = pd.Series({family: table[column].mean() for family, table in tables.items() if column in table})
    family = rates.idxmin() if "coverage" in column else rates.idxmax()
    return f"{percent(tables[family][column])} ({family})"


def study(title, trial, runs, given):
    cells, summary = [], []
    for sample in SAMPLES:
        tables = {
            family: simulate(functools.partial(trial, family, sample), name, runs, given.jobs)
            for family in designs.FAMILIES
            if given.only in (name := f"{title}: {sample}, {family}")
        }
        for family, table in tables.items():
            refused = f"{100 * (1 - len(table.filter(like='default').dropna()) / runs):.0f}"
            rates = {column: percent(table[column]) for column in sorted(table)}
            cells.append({"sample": sample, "family": family, **rates, "refused": refused})
        if tables and len(pooled := pd.concat(tables).sort_index(axis=1)):
            means = {column: f"{100 * pooled[column].mean():.1f}" for column in pooled}
            extremes = {f"worst {c.split(',')[0]}": worst(tables, c) for c in pooled.filter(like="default")}
            summary.append({"sample": sample, **means, **extremes})
    if cells:
        show(f"{title}, by family ({runs:,} runs)", cells)
        show(f"{title}, over all families", summary)


if __name__ == "__main__":
    given = options(__doc__, runs=1000)
    study("Estimates", estimates, given.runs, given)
    study("compare", comparison, given.runs // 4, given)
    study("check", misspecification, given.runs // 4, given)
