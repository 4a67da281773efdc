"""How often `compare` picks a model when none is closer, and its power when one is."""

import functools
import math
import re
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import options, percent, show, simulate
from populations import table
from scipy.optimize import brentq
from scipy.signal import lfilter
from scipy.special import expit, softmax

import misspec as ms

N = 250


def sampled(rng, count, clusters=None, unequal=0.0, shared=0.5, rho=None, weighted=False, n=N):
    """`count` standard normal series, and the options of `fit` that allow for how they were sampled.

    `unequal` is the spread of the log cluster sizes, and `shared` the variance common to a cluster.
    """
    if clusters:
        sizes = np.ceil(rng.lognormal(2, unequal, clusters)).astype(int) if unequal else np.full(clusters, 40)
        ids = np.repeat(np.arange(clusters), sizes)
        common, own = rng.standard_normal((count, clusters))[:, ids], rng.standard_normal((count, len(ids)))
        return math.sqrt(shared) * common + math.sqrt(1 - shared) * own, {"cluster": ids}
    if rho:
        shocks = rng.standard_normal((count, n + 100)) * math.sqrt(1 - rho**2)
        return lfilter([1], [1, -rho], shocks)[:, 100:], {"cov": "hac"}
    return rng.standard_normal((count, n)), {"weights": rng.lognormal(0, 0.7, n)} if weighted else {}


def columns(x):
    return {f"x{j}": values for j, values in enumerate(x, 1)}


def picks(prefix, comparison, test):
    is_first = test.statistic > 0 if comparison.larger is None else comparison.larger == 0
    rejects = test.pvalue <= comparison.alpha
    return {prefix: rejects, f"{prefix} f": rejects and is_first, f"{prefix} g": rejects and not is_first}


def outcome(f, g, naive=None, **settings):
    """The default beside the classical tests, and beside Vuong's z on fits that ignore the sampling."""
    return tests_of(ms.compare(f, g, **settings), naive)


def tests_of(c, naive=None):
    shi = c.shi and replace(c.shi, pvalue=c.shi.asymptotic_pvalue)
    tests = {"default": c.test, "Shi": shi, "two-step": c.two_step, "z": c.vuong, "large-sample": c.robust_lr}
    tests |= {"Wilks": c.wilks, "rows as units": ms.compare(*naive).vuong if naive else None}
    return {k: v for name, test in tests.items() if test for k, v in picks(name, c, test).items()}


def rivals(rng, family, k, a, b, naive=False, skewed=False, **sampling):
    """f has k regressors and g has one, w. With a = b they are equally close."""
    (x0, w, noise, *x), given = sampled(rng, k + 3, **sampling)
    if skewed:
        w = (w**2 - 1) / math.sqrt(2)
    mean = a * sum(x) / math.sqrt(k) + b * w
    y = 1 + mean + noise if family == "gaussian" else rng.random(len(w)) < expit(0.3 + 0.5 * x0 + mean)
    data, both = {"y": y * 1.0, "x0": x0, "w": w, **columns(x)}, "x0 + " * (family == "logit")
    formulas = f"y ~ {both}{' + '.join(columns(x))}", f"y ~ {both}w"
    fits = [ms.fit(formula, data, family, **({"cov": "sandwich"} | given)) for formula in formulas]
    return outcome(*fits, [ms.fit(formula, data, family) for formula in formulas] if naive else None)


def first_mean(p, row):
    return -((row["y1"] - p["mean"]) ** 2 + row["y2"] ** 2) / 2


def second_mean(p, row):
    return -(row["y1"] ** 2 + (row["y2"] - p["mean"]) ** 2) / 2


def location(rng):
    data = {"y1": 5 * rng.standard_normal(N), "y2": rng.standard_normal(N)}
    models = (
        ms.Likelihood(f, {"mean": 0.1}, response="y1", discrete=False) for f in (first_mean, second_mean)
    )
    return outcome(*(ms.fit(model, data, cov="sandwich") for model in models))


def heteroskedastic(rng, effect=0.0, **sampling):
    """Three restrictions, with errors whose spread grows with a tested regressor."""
    (noise, *x), given = sampled(rng, 5, **sampling)
    data = {"y": 1 + x[0] + effect * x[2] + noise * np.sqrt(0.5 + x[1] ** 2), **columns(x)}
    return outcome(*(ms.fit(f, data, "gaussian", **given) for f in ("y ~ x1 + x2 + x3 + x4", "y ~ x1")))


def few_treated(rng, treated, clusters=30):
    """One restriction, on a treatment that only a few clusters get."""
    (noise, x), given = sampled(rng, 2, clusters=clusters)
    data = {"y": x + noise, "x": x, "treated": 1.0 * (given["cluster"] < treated)}
    return outcome(*(ms.fit(f, data, "gaussian", **given) for f in ("y ~ x + treated", "y ~ x")))


def boundary(rng, dispersion=0.0, **sampling):
    """Each row is Poisson if `dispersion` is 0. Dependence enters through a normal copula."""
    from scipy.stats import norm, poisson

    (noise, x), given = sampled(rng, 2, **sampling)
    mean = np.exp(0.5 + 0.4 * x) * (rng.gamma(1 / dispersion, dispersion, len(x)) if dispersion else 1)
    data = {"y": poisson.ppf(norm.cdf(noise), mean), "x": x}
    fits = (ms.fit("y ~ x", data, family, **given) for family in ("negbin", "poisson"))
    return outcome(*fits, n_simulations=39, rng=rng)


def ties(rng, n_models=5):
    """Equally close models, so that any verdict is false."""
    (noise, *x), _ = sampled(rng, n_models + 1, n=1000)
    data = {"y": 0.5 * sum(x) + noise, **columns(x)}
    ranking = ms.rank([ms.fit(f"y ~ {name}", data, "gaussian", cov="sandwich") for name in columns(x)])
    return {"default": ranking.pairs.closer.notna().any(), "unadjusted": (ranking.pairs.pvalue <= 0.05).any()}


class Contest(NamedTuple):
    """Two models of a public table."""

    package: str
    name: str
    first: tuple[str, str]
    second: tuple[str, str]
    cluster: str | None = None

    def compare(self, data, **given):
        models = (self.first, self.second)
        fits = (ms.fit(f, data, family, cov="sandwich", **given) for f, family in models)
        return ms.compare(*fits, nested=False)


def one_formula(package, name, formula, first, second, cluster=None):
    return Contest(package, name, (formula, first), (formula, second), cluster)


def one_family(package, name, family, first, second, cluster=None):
    return Contest(package, name, (first, family), (second, family), cluster)


# The allowance for skew was chosen on the first five.
CONTESTS = {
    "outpatient visits": one_formula("AER", "NMES1988", "ovisits ~ chronic", "zip", "negbin"),
    "wages": one_family("AER", "CPS1988", "gaussian", "wage ~ education", "wage ~ experience"),
    "affairs": one_family("AER", "Affairs", "poisson", "affairs ~ rating", "affairs ~ yearsmarried"),
    "earnings": one_formula("AER", "CPSSW8", "earnings ~ education + age", "gamma", "weibull"),
    "exams": one_family("mlmRev", "Exam", "gaussian", "normexam ~ schavg", "normexam ~ standLRT", "school"),
    "articles": one_formula("pscl", "bioChemists", "art ~ ment + kid5", "zip", "negbin"),
    "house prices": one_family("AER", "HousePrices", "gaussian", "price ~ lotsize", "price ~ bathrooms"),
    "doctor visits": one_family("COUNT", "rwm1984", "poisson", "docvis ~ age", "docvis ~ hhninc + educ"),
    "labour force": one_family(
        "AER",
        "SwissLabor",
        "logit",
        "I(participation == 'yes') ~ income",
        "I(participation == 'yes') ~ foreign",
    ),
    "hospital stays": one_formula("COUNT", "medpar", "los ~ died + hmo", "gamma", "weibull", "provnum"),
    "panel wages": one_family("wooldridge", "wagepan", "gaussian", "lwage ~ educ", "lwage ~ exper", "nr"),
}


@functools.cache
def tilted(name):
    """The population, each unit's rows, and a function from a tilt to the units' chances of being drawn.

    A tilt of 0 is the population as it is, and a tilt of 1 reweights it so that the models tie exactly.
    """
    contest = CONTESTS[name]
    population = table(contest.package, contest.name)
    words = set(re.findall(r"\w+", contest.first[0] + " " + contest.second[0]))
    units = pd.factorize(population[contest.cluster])[0] if contest.cluster else np.arange(len(population))
    population = population[[column for column in population if column in words]]
    gains = np.bincount(units, contest.compare(population).contributions)
    pull = np.tanh(gains / gains.std())

    def chances(slope):
        return softmax(slope * pull)

    def lead(slope):
        return contest.compare(population, weights=chances(slope)[units]).lr

    far = -np.sign(gains.sum()) / 4
    while lead(far) * gains.sum() > 0:
        far *= 2
    tie = brentq(lead, 0, far, xtol=1e-6)
    return (
        population,
        list(pd.Series(units).groupby(units).indices.values()),
        lambda tilt: chances(tilt * tie),
    )


def real(rng, name, n, tilt):
    """n rows or clusters of a real population."""
    contest, (population, units, chances) = CONTESTS[name], tilted(name)
    drawn = [units[j] for j in rng.choice(len(units), n, p=chances(tilt))]
    given = {"cluster": np.repeat(np.arange(n), [len(rows) for rows in drawn])} if contest.cluster else {}
    return tests_of(contest.compare(population.iloc[np.concatenate(drawn)].reset_index(drop=True), **given))


def rival_cell(kind, family, k, a, b, label="", **sampling):
    name = f"{kind}: {family} {k}, {a}, {b}{', ' * bool(label)}{label}"
    return name, functools.partial(rivals, family=family, k=k, a=a, b=b, **sampling)


def real_cells(kind, tilt):
    return [
        (f"{kind}: {name}, {n}", functools.partial(real, name=name, n=n, tilt=tilt))
        for name, contest in CONTESTS.items()
        for n in ((10, 30) if contest.cluster else (200,))
    ]


def variants(kind, trial, settings):
    return [(f"{kind}, {label}", functools.partial(trial, **given)) for label, given in settings.items()]


DEPENDENT = {
    "30 clusters": {"clusters": 30},
    "60 clusters": {"clusters": 60},
    "10 clusters": {"clusters": 10},
    "100 clusters": {"clusters": 100},
    **{f"{count} unequal clusters": {"clusters": count, "unequal": 1.5} for count in (10, 30, 100)},
    "30 clusters, 90% shared": {"clusters": 30, "shared": 0.9},
    "sampling weights": {"weighted": True},
    "AR(0.5), n = 250": {"rho": 0.5},
    "AR(0.8), n = 1000": {"rho": 0.8, "n": 1000},
}
TIED = [(9, 0, 0), (9, 0.125, 0.125), (9, 0.25, 0.25), (19, 0.25, 0.25), (9, 0.5, 0.5), (1, 0.25, 0.25)]
TABLES = {
    "Non-nested ties: percent of runs that pick a model": [
        *(rival_cell("tie", "gaussian", *design) for design in TIED),
        *(rival_cell("tie", "logit", 5, a, a) for a in (0, 0.5)),
        ("tie: location", location),
        *(rival_cell("tie", "gaussian", 1, 1, 1, f"skewed, n = {n}", skewed=True, n=n) for n in (50, 250)),
    ],
    "Non-nested ties with dependence or weights": [
        rival_cell("dependent", "gaussian", k, a, a, label, naive=(k, label) == (1, "30 clusters"), **given)
        for label, given in DEPENDENT.items()
        for k, a in [(1, 1), (9, 1), (9, 0)][: 3 if label in ("30 clusters", "60 clusters") else 2]
    ],
    "Power: percent of runs that pick the closer model": [
        rival_cell("g closer", "gaussian", 9, 0, 0.25),
        rival_cell("f closer", "gaussian", 9, 0.25, 0),
        rival_cell("f closer", "gaussian", 1, 0.25, 0),
        rival_cell("g closer", "logit", 5, 0, 0.6),
        rival_cell("f closer", "logit", 5, 0.6, 0),
        *(
            rival_cell("f closer", "gaussian", 1, 1, 0.6, label, **DEPENDENT[label])
            for label in ("10 clusters", "30 clusters", "30 unequal clusters")
        ),
    ],
    "Real populations, reweighted to tie: percent of runs that pick a model": real_cells("real tie", 1),
    "Real populations as they are, and reweighted twice as far: percent of runs that pick a model": [
        *real_cells("real lead", 0),
        *real_cells("real reversed", 2),
    ],
    "Nested, heteroskedastic: percent of runs that pick the larger model": variants(
        "nested",
        heteroskedastic,
        {"n = 250": {}, "n = 50": {"n": 50}, **DEPENDENT, "power": {"effect": 0.25}},
    )
    + variants("nested", few_treated, {"3 of 30 clusters treated": {"treated": 3}}),
    "Poisson on the boundary of negbin: percent of runs that pick negbin": variants(
        "boundary",
        boundary,
        {
            "n = 250": {},
            "30 unequal clusters": DEPENDENT["30 unequal clusters"],
            "AR(0.5), n = 250": DEPENDENT["AR(0.5), n = 250"],
            "power": {"dispersion": 0.1},
        },
    ),
    "Five tied models: percent of runs with any verdict": [("rank: n = 1000", ties)],
}


def main():
    given = options(__doc__, runs=2000)
    for title, cells in TABLES.items():
        rows = []
        for name, trial in cells:
            if given.only in name:
                runs = simulate(trial, name, given.runs, given.jobs)
                side = f" {name[0]}" if "closer" in name else ""
                tests = [column for column in runs if not column.endswith((" f", " g"))]
                rates = {test: percent(runs[test + side].fillna(0)) for test in tests}
                rows.append({"design": name, **rates, "refused": runs.attrs["refused"]})
                print(*rows[-1].values(), sep=" | ", file=sys.stderr, flush=True)
        if rows:
            show(f"{title} ({given.runs:,} runs)", rows)


if __name__ == "__main__":
    main()
