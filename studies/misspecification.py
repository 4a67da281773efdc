"""Level and power of `check`, and the level of the published information matrix tests."""

import functools

import designs
import numpy as np
from harness import options, percent, show, simulate
from misspecification_designs import ALTERNATIVES, CORRECT, FRESH, SLIDES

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
        "multipliers": result.method.startswith("multi"),
        "parameters": result.parameters.pvalue.min(),
        "directions": result.directions.pvalue.min(),
    }


def published(make, rng):
    """The composite tests have no asymptotic p-value, so theirs is the chi-square one of the literature."""
    fit = make(rng)
    pvalues = {"check": ms.check(fit, rng=rng).pvalue}
    for variance in ("analytic", "lancaster_chesher"):
        for test in PUBLISHED:
            result = ms.gimt(fit, test, variance=variance, n_simulations=0)
            pvalues[f"{test}, {variance}"] = chi2_pvalue(result.statistic, result.df)
    return pvalues


def calibrated(make, rng):
    fit = make(rng)
    return {test: ms.gimt(fit, test, rng=rng).pvalue for test in ("classical", "composite_gaic", "log_gaic")}


def family_fit(family, rng, n=300):
    formula, data, settings = designs.simulate(family, rng, n)
    return ms.fit(formula, data, cov="sandwich", **settings)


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
    for group in (ALTERNATIVES, FRESH):
        means = []
        for name, design in group.items():
            rejected = run(checked, design.fit, name, runs // 5).pvalue <= 0.05
            means.append(rejected.mean())
            yield {"alternative": name, "power at 5%": percent(rejected)}
        yield {"alternative": f"mean of these {len(means)}", "power at 5%": f"{100 * np.mean(means):.1f}"}


def families(run, runs):
    for family in designs.FAMILIES:
        table = run(checked, functools.partial(family_fit, family), family, runs // 2)
        yield {"n = 300": family, **rejections(table.pvalue, (0.01, 0.05)), "refused": table.attrs["refused"]}


def large(run, runs):
    for name, design in CORRECT.items():
        table = run(checked, design.at(12_000).fit, f"large {name}", runs // 2)
        by_law = table.pvalue[table["chi-square"] == 1]
        yield {
            "n = 12,000": name,
            **rejections(table.pvalue, (0.01, 0.05)),
            "by chi-square": f"{100 * table['chi-square'].mean():.0f}%",
            "level of those at 5%": percent(by_law <= 0.05),
        }


def slides(run, runs):
    for n in (200, 1000, 4000, 16_000):
        table = run(published, SLIDES.at(n).fit, f"slides {n}", runs // 4)
        for test in table:
            yield {"n": n, "test": test, **rejections(table[test])}


def named(run, runs):
    table = run(calibrated, SLIDES.fit, "calibrated", runs // 4)
    for test in table:
        yield {"calibrated, cubic logit, n = 200": test, **rejections(table[test])}


def main():
    settings = options(__doc__, 2000)

    def run(trial, make, name, runs):
        return simulate(functools.partial(trial, make), name, runs, settings.jobs)

    for part in (levels, power, families, large, slides, named):
        if settings.only in part.__name__:
            show(part.__name__, list(part(run, settings.runs)))


if __name__ == "__main__":
    main()
