"""Coverage of 95% intervals for average effects and average predictions over the fitted rows.

Samples are drawn with replacement from real tables, and the target is the same average in the table's full
fit. The method was chosen on the "tuning" populations, and the "held out" ones played no part. With weights,
rows are drawn with chances that depend on the response. The "simulated" designs have dependent rows.
"""

import functools

import numpy as np
import pandas as pd
from harness import options, percent, show, simulate
from long_tails import Case, draw, population
from scipy.signal import lfilter

import misspec as ms

SIZES = (50, 200, 1000)
CASES = {
    "tuning": [
        Case("AER CPS1988", "gaussian", "log(wage) ~ experience + I(experience**2) + education"),
        Case("ggplot2 diamonds", "poisson", "price ~ log(carat) + depth"),
    ],
    "held out": [
        Case("AER Fertility", "logit", "morekids ~ age + work + gender1"),
        Case("COUNT rwm5yr", "negbin", "docvis ~ age + female"),
        Case("modeldata ames", "gamma", "Sale_Price ~ log(Gr_Liv_Area) + Year_Built"),
        Case("carData GSSvocab", "gaussian", "vocab ~ educ * age + I(age**2)"),
        Case("COUNT rwm5yr", "logit", "outwork ~ age + I(age**2) + female", cluster="id"),
        Case("mlmRev Chem97", "gaussian", "score ~ gcsescore + I(gcsescore**2)", cluster="school"),
    ],
    "held out, weights": [Case("carData GSSvocab", "gaussian", "vocab ~ educ * age + I(age**2)")],
}
WRONG_MEAN = "y ~ x + I(x**2)"
"""For the simulated designs, where the true mean is x + |x|."""


def averages(fit, **how):
    """The prediction and then the effects, each with its interval."""
    effects = ms.marginal_effects(fit, **how)
    return pd.concat([fit.predict(average=True, **how), effects.conf_int().assign(estimate=effects.params)])


def trial(fitted, truth, rng):
    fit, outcome = fitted(rng), {}
    for suffix, fixed_rows in (("", False), (", fixed rows", True)):
        found = averages(fit, fixed_rows=fixed_rows).assign(truth=truth)
        covered = (found.lower <= found.truth) & (found.truth <= found.upper)
        outcome |= covered.add_suffix(suffix).to_dict()
    return outcome


def of_real(case, n, is_weighted, rng):
    if not is_weighted:
        return ms.fit(case.formula, draw(case, n, rng), case.family, cluster=case.cluster)
    rows = population(case.source)
    response = rows[case.formula.partition(" ~")[0]]
    chance = np.where(response > response.median(), 3.0, 1.0)
    drawn = rng.choice(len(rows), n, p=chance / chance.sum())
    return ms.fit(case.formula, rows.iloc[drawn], case.family, weights=1 / chance[drawn])


def of_simulated(design, n, rng):
    """x and the noise are standard normal in every design."""
    white = rng.normal(size=(2, n + 50))
    if design == "series":
        x, noise = lfilter([np.sqrt(1 - 0.5**2)], [1, -0.5], white)[:, 50:]
        how = {"cov": ms.HAC()}
    else:
        side = round(np.sqrt(n))
        first, second = np.divmod(np.arange(n), side)
        shared = rng.normal(size=(2, side + 1))[:, first] + rng.normal(size=(2, side))[:, second]
        x, noise = (shared + 2 * white[:, :n]) / np.sqrt(6)
        how = {"cluster": ["first", "second"]}
    data = pd.DataFrame({"x": x, "y": x + np.abs(x) + noise})
    return ms.fit(
        WRONG_MEAN, data if design == "series" else data.assign(first=first, second=second), "gaussian", **how
    )


@functools.cache
def truth_of(case):
    fit = ms.fit(case.formula, population(case.source), case.family, cov="hessian")
    return averages(fit, fixed_rows=True).estimate


def cells():
    """Each one's name and size, what draws and fits a sample, and what gives the truth."""
    for kind, cases in CASES.items():
        for case in cases:
            name = f"{kind}: {case.source}, {case.family}" + f", clusters of {case.cluster}" * bool(
                case.cluster
            )
            for n in SIZES:
                fitted = functools.partial(of_real, case, n, "weights" in kind)
                yield name, n, fitted, functools.partial(truth_of, case)
    truth = functools.partial(pd.Series, {"average": np.sqrt(2 / np.pi), "x": 1.0})
    for design in ("series", "two-way clusters"):
        for n in SIZES[1:]:
            yield f"simulated: {design}", n, functools.partial(of_simulated, design, n), truth


def main():
    chosen, lines = options(__doc__, runs=500), []
    for name, n, fitted, truth in cells():
        if chosen.only in (cell := f"{name}, n = {n}"):
            target = truth()
            runs = simulate(functools.partial(trial, fitted, target), cell, chosen.runs, chosen.jobs)
            effects = target.index[1:]
            lines.append(
                {
                    "population": name,
                    "n": n,
                    "runs": len(runs),
                    "prediction": percent(runs["average"]),
                    "prediction, fixed rows": percent(runs["average, fixed rows"]),
                    "effects": ", ".join(f"{100 * runs[term].mean():.1f}" for term in effects),
                    "effects, fixed rows": ", ".join(
                        f"{100 * runs[f'{term}, fixed rows'].mean():.1f}" for term in effects
                    ),
                }
            )
    show("Coverage of the population's averages, in percent", lines)


if __name__ == "__main__":
    main()
