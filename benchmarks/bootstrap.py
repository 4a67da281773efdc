"""1000 resamples against a loop of statsmodels fits, each started at the full fit."""

import functools

import numpy as np
import statsmodels.api as sm
from harness import Case, Contenders, run
from inputs import regression

import misspec as ms

RESAMPLES = 1000
MODELS = {"logit": sm.Logit, "poisson": sm.Poisson}


def against_a_loop(family, n, k):
    formula, data = regression(family, n, k)
    fit = ms.fit(formula, data, family)
    y, x, start = (
        data["y"].to_numpy(),
        sm.add_constant(data.drop(columns="y").to_numpy()),
        fit.params.to_numpy(),
    )

    def loop():
        rng = np.random.default_rng(0)
        resamples = (rng.integers(n, size=n) for _ in range(RESAMPLES))
        draws = [MODELS[family](y[rows], x[rows]).fit(start, disp=False).params for rows in resamples]
        return np.std(draws, axis=0)

    # The two draw different resamples, so their errors agree only to Monte Carlo error.
    return Contenders(lambda: ms.bootstrap(fit, RESAMPLES).se, {"statsmodels loop": loop}, rtol=0.12)


def in_fits(n, k, clusters):
    formula, data = regression("logit", n, k, clusters)
    fit = functools.partial(ms.fit, formula, data, "logit", cluster="site" if clusters else None)
    fitted = fit()
    return Contenders(lambda: ms.bootstrap(fitted, RESAMPLES).conf_int(), yardsticks={"one fit": fit})


def cases():
    for family, n, k in [("logit", 500, 5), ("logit", 5000, 10), ("poisson", 5000, 10)]:
        target = "25x" if family == "logit" else ""
        yield Case(
            f"bootstrap {family}, n={n:,}, k={k}", functools.partial(against_a_loop, family, n, k), target
        )
    for n, k, clusters in [(5000, 10, None), (50_000, 20, 500), (5000, 200, None)]:
        name = f"bootstrap with studentized intervals, n={n:,}, k={k}" + f", {clusters} clusters" * bool(
            clusters
        )
        yield Case(name, functools.partial(in_fits, n, k, clusters))


if __name__ == "__main__":
    run(cases())
