"""Power of `check` against a wrong mean, beside Ramsey's RESET, with real covariates and simulated responses.

`--only` picks the tables whose name contains it. The weights of the components were chosen on "tuning".
"""

import functools

import numpy as np
import pandas as pd
from harness import options, percent, show, simulate
from populations import table
from scipy import stats

import misspec as ms

N = 500
FORMULA = "y ~ skewed + curved + other + dummy"
FAMILIES = ("gaussian", "poisson", "negbin")
FAULTS = ("a square left out", "a wrong link", "a log fitted as a line", "an interaction left out")
ALPHA = 0.5
"""Of the negbin responses."""
NONCENTRALITY = 10
"""Each fault is so large that the test of just the right term would have about 88% power."""

# A public table, a skewed positive column, two more numbers, and a column of two values.
POPULATIONS = {
    "tuning": {
        "CPS1988": ("AER", "wage", "experience", "education", "smsa"),
        "HousePrices": ("AER", "lotsize", "price", "bedrooms", "aircon"),
    },
    "held out": {
        "diamonds": ("ggplot2", "carat", "table", "depth", "cut"),
        "rwm5yr": ("COUNT", "hhninc", "age", "educ", "female"),
        "CASchools": ("AER", "income", "lunch", "expenditure", "grades"),
        "wage2": ("wooldridge", "wage", "tenure", "IQ", "urban"),
    },
}


@functools.cache
def covariates(group, name):
    """The rows inside the middle 99.8% of each number, so that no mean is absurd."""
    package, *columns = POPULATIONS[group][name]
    x = table(package, name)[columns].dropna().set_axis(["skewed", "curved", "other", "dummy"], axis=1)
    numbers = x.iloc[:, :3]
    is_usual = (numbers >= numbers.quantile(0.001)) & (numbers <= numbers.quantile(0.999))
    x = x[is_usual.all(axis=1) & (x.skewed > 0)]
    return x.assign(dummy=x.dummy == x.dummy.mode()[0]).astype(float).reset_index(drop=True)


@functools.cache
def predictor(group, name, family, fault):
    """The true linear predictor in each row of the population."""
    x = covariates(group, name)
    z = (x - x.mean()) / x.std()
    eta = (0.5 + 0.25 * z.skewed + 0.25 * z.curved - 0.2 * z.other + 0.15 * z.dummy).to_numpy()
    if fault is None:
        return eta
    # The true link is the log for a gaussian response, and nearly the identity for a count.
    linked = np.exp(eta) if family == "gaussian" else np.log(np.logaddexp(0, 2 * eta))
    terms = (z.curved**2, linked, np.log(x.skewed), z.skewed * z.curved)
    term = np.asarray(terms[FAULTS.index(fault)])
    mean = np.exp(eta)
    root = np.sqrt({"gaussian": 0 * eta + 1, "poisson": mean, "negbin": mean / (1 + ALPHA * mean)}[family])
    design = np.column_stack([np.ones(len(z)), z])
    new = term - design @ np.linalg.lstsq(design * root[:, None], term * root)[0]
    return eta + new * np.sqrt(NONCENTRALITY / N / np.mean((new * root) ** 2))


def draw(group, family, fault, rng):
    """N rows of one of the group's populations."""
    name = rng.choice(list(POPULATIONS[group]))
    x = covariates(group, name)
    rows = rng.integers(len(x), size=N)
    eta = predictor(group, name, family, fault)[rows]
    if family == "gaussian":
        return x.iloc[rows].assign(y=rng.normal(eta))
    mean = np.exp(eta) * (rng.gamma(1 / ALPHA, ALPHA, N) if family == "negbin" else 1)
    return x.iloc[rows].assign(y=rng.poisson(mean))


def reset(fit, data, family):
    """The test of the square and cube of the linear predictor: F if gaussian, and else by the likelihoods."""
    eta = stats.zscore(sum(fit.params[name] * data[name] for name in data if name != "y"))
    larger = ms.fit(f"{FORMULA} + I(eta**2) + I(eta**3)", data.assign(eta=eta), family, cov="hessian")
    ratio = 2 * (larger.loglik - fit.loglik)
    if family != "gaussian":
        return stats.chi2.sf(ratio, 2)
    df = N - len(larger.names) + 1
    return stats.f.sf(np.expm1(ratio / N) * df / 2, 2, df)


def trial(group, family, fault, rng):
    data = draw(group, family, fault, rng)
    fit = ms.fit(FORMULA, data, family, cov="hessian")
    return {"check": ms.check(fit, rng=rng).rejected, "RESET": reset(fit, data, family) <= 0.05}


def rates(runs):
    return {**runs.apply(percent), "difference": percent(runs.check - runs.RESET), "runs": len(runs)}


def main():
    settings = options(__doc__, 200)

    def rows(group, fault):
        count, tables = settings.runs * (1 if fault else 3), {}
        for family in FAMILIES:
            one = functools.partial(trial, group, family, fault)
            tables[family] = simulate(one, f"{group} {family} {fault}", count, settings.jobs)
        tables["all"] = pd.concat(tables.values())
        return [{"fault": fault or "none", "family": name, **rates(runs)} for name, runs in tables.items()]

    for group in POPULATIONS:
        if settings.only in group:
            found = [row for fault in (None, *FAULTS) for row in rows(group, fault)]
            show(f"Rejections at 5%: {group}", found)


if __name__ == "__main__":
    main()
