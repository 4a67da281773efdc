"""Coverage of 95% intervals for marginal effects and predictions, in a wrong model of every family.

The targets come from a fit to a very large sample. An effect is averaged over the rows of each small sample,
which is what its interval is for, and also over the population.
"""

import functools
from dataclasses import replace

import numpy as np
import pandas as pd
from designs import FAMILIES, simulate
from harness import options, percent, show
from harness import simulate as repeat

import misspec as ms

N, LARGE = 300, 150_000
SETTINGS = {"300 rows": None, "20 clusters": 20}
POINT = {"x1": 1.0, "x2": 0.0, "x3": 1.0, "trials": 5}


def fitted(family, rng, n, clusters):
    formula, data, settings = simulate(family, rng, n, "spread", clusters and clusters * n // N)
    return ms.fit(formula, data, **settings), data


def covered(lower, upper, target):
    return np.mean((lower <= target) & (target <= upper))


def trial(family, clusters, best, population, point, rng):
    fit, data = fitted(family, rng, N, clusters)
    effects, predicted = ms.marginal_effects(fit).conf_int(), fit.predict(POINT)
    classical = ms.marginal_effects(fit.with_cov("hessian")).conf_int()
    target = ms.marginal_effects(best, data=data).params
    return {
        "effects": covered(effects.lower, effects.upper, target),
        "population effects": covered(effects.lower, effects.upper, population),
        "prediction": covered(predicted["lower"], predicted["upper"], point),
        "classical effects": covered(classical.lower, classical.upper, target),
    }


def main():
    chosen = options(__doc__, runs=200)
    for setting, clusters in SETTINGS.items():
        tables = {}
        for family in (name for name in FAMILIES if chosen.only in f"{name}, {setting}"):
            best = fitted(family, np.random.default_rng(0), LARGE, clusters)[0].with_cov("hessian")
            targets = ms.marginal_effects(best).params, best.predict(POINT)["estimate"]
            one = functools.partial(trial, family, clusters, replace(best, data=None), *targets)
            tables[family] = repeat(one, f"{family}, {setting}", chosen.runs, chosen.jobs)
        if tables:
            tables["all"] = pd.concat(tables.values())
            rows = [
                {"family": name, "runs": len(table), **{key: percent(table[key]) for key in table}}
                for name, table in tables.items()
            ]
            show(f"Coverage in percent, {setting}", rows)


if __name__ == "__main__":
    main()
