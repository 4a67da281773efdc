"""`check` against bare statsmodels refits, and the cost of the tests in fits, on large and wide data."""

import functools

import numpy as np
import statsmodels.api as sm
from harness import Case, Contenders, peak_megabytes, run
from inputs import regression

import misspec as ms

SIMULATIONS = 199
MOST_MEGABYTES = 2000


def against_refits(family, n, k):
    """All the simulations are run, with no early stop. The loop only draws and refits, from the full fit."""
    formula, data = regression(family, n, k)
    fit = ms.fit(formula, data, family)
    x, start = sm.add_constant(data.drop(columns="y").to_numpy()), fit.params.to_numpy()
    eta = x @ start

    def refits():
        rng = np.random.default_rng(0)
        for _ in range(SIMULATIONS):
            if family == "logit":
                sm.Logit(1.0 * (rng.logistic(size=n) < eta), x).fit(start, disp=False)
            else:
                sm.Poisson(rng.poisson(np.exp(eta)), x).fit(start, disp=False)

    return Contenders(
        lambda: ms.check(fit, n_simulations=SIMULATIONS), yardsticks={"199 statsmodels refits": refits}
    )


def in_fits(test, n, k, clusters=None):
    formula, data = regression("logit", n, k, clusters)
    fit = functools.partial(ms.fit, formula, data, "logit", cluster="site" if clusters else None)
    work = functools.partial(test, fit())
    if k >= 100 and (peak := peak_megabytes(work)) > MOST_MEGABYTES:
        raise AssertionError(f"It took {peak:,.0f} MB.")
    return Contenders(work, yardsticks={"one fit": fit})


def statistic(fit):
    return ms.gimt(fit, "log_gaic", variance="analytic", n_simulations=0)


def cases():
    for family in ("logit", "poisson"):
        setup = functools.partial(against_refits, family, 1000, 5)
        yield Case(f"check {family}, n=1,000, k=5", setup, "under 0.33 x the refits")
    for name, test, n, k, clusters, target in [
        ("gimt log_gaic statistic", statistic, 10**6, 20, None, "at most 3 fits"),
        ("gimt log_gaic statistic", statistic, 100_000, 100, None, "under 2 GB"),
        ("check", ms.check, 10**6, 20, None, ""),
        ("check", ms.check, 100_000, 20, 1000, ""),
        ("check", ms.check, 2000, 100, None, "under 2 GB"),
        ("check", ms.check, 100_000, 100, None, "under 2 GB"),
    ]:
        label = f"{name}, n={n:,}, k={k}" + (f", {clusters:,} clusters" if clusters else "")
        yield Case(label, functools.partial(in_fits, test, n, k, clusters), target)


if __name__ == "__main__":
    run(cases())
