"""Level and power of `check` on independent rows, and the level of the published information matrix tests.

`--only` picks one of the parts: levels, power, families, published, calibrated, large or switch.
"""

import functools

import designs
import pandas as pd
from harness import options, percent, show, simulate
from misspecification_designs import ALTERNATIVES, CORRECT, CUBIC, HELD_OUT, family_fit, rare_counts

import misspec as ms
from misspec.inference.laws import chi2_pvalue

LEVELS = (0.01, 0.025, 0.05, 0.1)
PUBLISHED = (
    "classical",
    "composite_gaic",
    "composite_log_gaic",
    "fisher_spectra",
    "log_gaic",
    "log_gaic_ratio",
)


def checked(make, rng):
    result = ms.check(make(rng), rng=rng)
    return {
        "pvalue": result.pvalue,
        "chi-square": result.method.startswith("chi"),
        "parameters": result.parameters.pvalue.min(),
        "directions": result.directions.pvalue.min(),
        **result.components.pvalue,
    }


def asymptotic(make, rng):
    """The composite tests have no asymptotic p-value, so theirs is the chi-square one of the literature."""
    fit = make(rng)
    pvalues = {}
    for variance in ("analytic", "lancaster_chesher"):
        for test in PUBLISHED:
            result = ms.gimt(fit, test, variance=variance, n_simulations=0)
            pvalues[f"{test}, {variance}"] = chi2_pvalue(result.statistic, result.df)
    return pvalues


def simulated(make, rng):
    fit = make(rng)
    return {test: ms.gimt(fit, test, rng=rng).pvalue for test in ("classical", "composite_gaic", "log_gaic")}


def rejections(pvalues, levels=LEVELS):
    return {f"at {100 * level:g}%": percent(pvalues.dropna() <= level) for level in levels}


def levels(run, runs):
    for name, design in CORRECT.items():
        table = run(checked, design.fit, name, runs)
        located = {
            f"any of the {kind}": percent(table[kind] <= 0.05) for kind in ("parameters", "directions")
        }
        yield {"n = 200": name, **rejections(table.pvalue), **located}


def power(run, runs):
    for group in (ALTERNATIVES, HELD_OUT):
        means = []
        for name, design in group.items():
            table = run(checked, design.fit, name, runs // 8)
            rates = table[["pvalue", "score", "gaic"]].rename(columns={"pvalue": "check"}) <= 0.05
            means.append(rates.mean())
            yield {"alternative": name, **rates.apply(percent)}
        yield {"alternative": f"mean of these {len(means)}", **(100 * sum(means) / len(means)).round(1)}


def families(run, runs):
    pvalues = []
    for family in designs.FAMILIES:
        table = run(checked, functools.partial(family_fit, family, 300), family, runs // 4)
        pvalues.append(table.pvalue)
        yield {"n = 300": family, **rejections(table.pvalue), "refused": table.attrs["refused"]}
    yield {"n = 300": "all", **rejections(pd.concat(pvalues))}


def published(run, runs):
    for n in (200, 1000, 4000, 16_000):
        table = run(asymptotic, CUBIC.at(n).fit, f"cubic {n}", runs // 4)
        for test in table:
            yield {"n": n, "test": test, **rejections(table[test])}


def calibrated(run, runs):
    table = run(simulated, CUBIC.fit, "calibrated", runs // 4)
    for test in table:
        yield {"cubic logit, n = 200": test, **rejections(table[test])}


def large(run, runs):
    """Where `check` does not always simulate."""
    makers = {f"{name}, n = 6000": CORRECT[name].at(6000).fit for name in ("logit", "poisson", "gaussian")}
    makers |= {
        f"{name}, n = 12,000": functools.partial(family_fit, name, 12_000) for name in ("gamma", "negbin")
    }
    for name, make in makers.items():
        table = run(checked, make, name, runs // 4)
        yield {"design": name, **rejections(table.pvalue), "by chi-square": percent(table["chi-square"])}


def by_each_method(make, rng):
    fit, seed = make(rng), rng.integers(2**32)
    return {method: ms.check(fit, method=method, rng=seed).rejected for method in ("auto", "multipliers")}


def switch(run, runs):
    """Rare overdispersed counts, on each side of the size up to which `check` always simulates."""
    for n in (9500, 10_500):
        table = run(by_each_method, rare_counts(n).fit, f"rare {n}", runs // 10)
        yield {"n": n, **table.apply(percent)}


def main():
    settings = options(__doc__, 2000)

    def run(trial, make, name, runs):
        return simulate(functools.partial(trial, make), name, runs, settings.jobs)

    for part in (power, levels, published, families, large, switch, calibrated):
        if settings.only in part.__name__:
            show(part.__name__, list(part(run, settings.runs)))


if __name__ == "__main__":
    main()
