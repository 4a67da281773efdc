"""Coverage and levels on stratified cluster samples from real populations.

The PSUs are real schools, villages or districts, in strata by size, and a PSU's rows are all taken. The truth
is the fit to the whole population. California's schools are included if apipop.csv is in the working folder:
in R, `data(api, package = "survey"); write.csv(apipop, "apipop.csv")`.
"""

import functools
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from harness import options, percent, show, simulate
from populations import table
from scipy import optimize, special

import misspec as ms

DESIGNS = {
    "15 x 2": (15, 2, False, None),
    "15 x 2, subset": (15, 2, False, "inside"),
    "4 x 5": (4, 5, False, None),
    "10 x 4, fpc": (10, 4, True, None),
}
"""The strata, the PSUs drawn from each, whether without replacement, and the subset."""
FORMULA = "y ~ a + b + c"
FAMILIES = {"Chem97": "gaussian", "Hsb82": "gaussian", "guImmun": "logit", "apipop": "gaussian"}


def columns(name):
    if name == "Chem97":
        d = table("mlmRev", name)
        return d.school, d.score, d.gcsescore, d.gender == "F", d.age, d.gcsescore > 7
    if name == "Hsb82":
        d = table("mlmRev", name)
        return d.school, d.mAch, d.ses, d.sector == "Catholic", d.minrty == "Yes", d.sx == "Female"
    if name == "guImmun":
        d = table("mlmRev", name)
        return d.comm, d.immun == "Y", d.kid2p == "Y", d.momWork == "Y", d.pcInd81, d.momEd != "S"
    d = pd.read_csv("apipop.csv").dropna(subset="mobility")
    return d.dnum, d.api00, d.ell, d.meals, d.mobility, d.stype == "H"


@functools.cache
def population(name, subset):
    """With simulated covariates: u and v fit equally well, and the coefficient of `idle` is zero."""
    psu, *values = columns(name)
    data = pd.DataFrame(dict(zip(["y", "a", "b", "c", "inside"], values, strict=True))).astype(float)
    data["psu"] = pd.factorize(psu)[0]
    fit = functools.partial(ms.fit, family=FAMILIES[name], subset=subset, cov="hessian")
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(3, len(data))) + rng.normal(size=(3, data.psu.max() + 1))[:, data.psu] / 2

    full = fit(FORMULA, data)
    mean = full.predict(data).estimate.to_numpy()
    residuals = (data.y - mean) * (1 if subset is None else data.inside)
    data["idle"] = noise[0] - residuals * (residuals @ noise[0]) / (residuals @ residuals)

    signal = (mean - mean.mean()) / mean.std()
    data["u"] = signal + noise[1] / 2
    target = fit("y ~ u", data).loglik
    scale = optimize.brentq(
        lambda s: fit("y ~ v", data.assign(v=signal + s * noise[2])).loglik - target, 0, 5
    )
    data["v"] = signal + scale * noise[2]
    return data.assign(mean=mean), full.params


@functools.cache
def frame(name, n_strata):
    """The PSUs of each stratum, which have about equal numbers of rows in all, and the rows of each PSU."""
    data = population(name, None)[0]
    sizes = data.psu.value_counts(ascending=True)
    stratum = (sizes.cumsum() - 0.5) * n_strata // len(data)
    return [own.index.to_numpy() for _, own in sizes.groupby(stratum)], data.groupby("psu").indices


def draw(name, design, rng):
    n_strata, each, has_fpc, subset = DESIGNS[design]
    strata, rows_of = frame(name, n_strata)
    rows, ids = [], []
    for stratum, psus in enumerate(strata):
        drawn = rng.choice(psus, min(each, len(psus)) if has_fpc else each, replace=not has_fpc)
        rows += [rows_of[psu] for psu in drawn]
        ids += [(stratum, number, len(psus), len(psus) / len(drawn)) for number in range(len(drawn))]
    stratum, psu, n_psu, w = np.repeat(ids, [len(own) for own in rows], axis=0).T
    data = population(name, subset)[0].iloc[np.concatenate(rows)].reset_index(drop=True)
    keywords = {"weights": "w", "cluster": "psu", "strata": "stratum", "fpc": "n_psu" if has_fpc else None}
    fit = functools.partial(ms.fit, family=FAMILIES[name], subset=subset, **keywords)
    return data.assign(stratum=stratum, psu=psu, n_psu=n_psu, w=w), fit


def covers(intervals, truth):
    return ((intervals.lower <= truth) & (truth <= intervals.upper)).iloc[:4]


@functools.cache
def effect(name, design):
    subset = DESIGNS[design][3]
    census = ms.fit(FORMULA, population(name, subset)[0], FAMILIES[name], subset=subset)
    return ms.marginal_effects(census, "a").params


def rejects(test):
    return np.nan if test.pvalue is None else test.pvalue < 0.05


def intervals(name, design, rng):
    data, fit = draw(name, design, rng)
    truth, found = population(name, DESIGNS[design][3])[1], fit(FORMULA, data)
    slopes = ", ".join(f"{slope} = {truth[slope]:.12f}" for slope in "abc")
    return {
        **covers(found.conf_int(), truth),
        "sandwich": covers(found.with_cov("sandwich").conf_int(), truth).mean(),
        "effect": covers(ms.marginal_effects(found, "a").conf_int(), effect(name, design)).mean(),
        "Wald": rejects(ms.wald(found, slopes)),
        "score": rejects(ms.score_test(found, slopes)),
    }


def procedures(name, design, rng):
    data, fit = draw(name, design, rng)
    truth, found = population(name, DESIGNS[design][3])[1], fit(FORMULA, data)
    # For check, a simulated response that is right for each row and dependent within PSUs.
    unit = data.groupby(["stratum", "psu"]).ngroup()
    noise = np.sqrt(0.9) * rng.normal(size=len(data)) + np.sqrt(0.1) * rng.normal(size=unit.max() + 1)[unit]
    if FAMILIES[name] == "logit":
        right = 1.0 * (special.ndtr(noise) < data["mean"])
    else:
        right = data["mean"] + np.exp(truth["log_sigma"]) * noise
    resampled = ms.bootstrap(found, 300, rng=rng)
    try:
        checked = rejects(ms.check(fit(FORMULA, data.assign(y=right))))
    except ms.InferenceError:
        checked = np.nan
    return {
        "check": checked,
        "check refused": np.isnan(checked),
        "nested": rejects(ms.compare(fit(f"{FORMULA} + idle", data), found)),
        "tied": rejects(ms.compare(fit("y ~ u", data), fit("y ~ v", data))),
        "bootstrap": covers(resampled.conf_int(), truth).mean() if resampled.reason is None else np.nan,
    }


def main():
    given = options(__doc__, runs=1000)
    names = [name for name in FAMILIES if name != "apipop" or Path("apipop.csv").exists()]
    for title, trial in {"Intervals": intervals, "Procedures": procedures}.items():
        rows = []
        for name, design in itertools.product(names, DESIGNS):
            if given.only in (cell := f"{title}: {name}, {design}"):
                found = simulate(functools.partial(trial, name, design), cell, given.runs, given.jobs)
                rates = {column: percent(found[column]) for column in found}
                rows.append(
                    {"Population": name, "Design": design, **rates, "Refused": found.attrs["refused"]}
                )
        if rows:
            show(f"{title}: percent of 95% intervals that cover, and of 5% tests that reject", rows)


if __name__ == "__main__":
    main()
