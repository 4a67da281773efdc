"""Coverage of intervals, and the level and power of tests, for random intercepts that are right or wrong.

The simulated groups have 4 to 12 rows. x varies within them and w between them. A wrong model's target is its
best fit to the population, for which one sample of many groups stands.
"""

import functools

import numpy as np
from harness import options, percent, show, simulate
from scipy.signal import lfilter
from scipy.special import logit, ndtr

import misspec as ms

FORMULA = "y ~ x + w + (1 | g)"
FAULTS = ("none", "skewed effects", "omitted slope", "serial correlation")
FAMILIES = ("gaussian", "logit")
POPULATION_GROUPS = 40_000
LONGEST = 12
SERIAL_CORRELATION = 0.7
N_SIMULATIONS = 19
"""The fewest that give a test at 5%, whose level does not depend on their number."""
SD = "sd(g:Intercept)"


def drawn(family, fault, n_groups, rng):
    def series(correlation):
        shocks = rng.standard_normal((n_groups, LONGEST))
        shocks[:, 1:] *= np.sqrt(1 - correlation**2)
        return lfilter([1], [1, -correlation], shocks)

    x, noise = series(SERIAL_CORRELATION), series(SERIAL_CORRELATION * (fault == "serial correlation"))
    w, intercepts, slopes = rng.standard_normal((3, n_groups, 1))
    if fault == "skewed effects":
        intercepts = rng.exponential(size=(n_groups, 1)) - 1
    if fault == "no effects":
        intercepts = 0.0
    eta = 0.5 * x + 0.3 * w + intercepts + (fault == "omitted slope") * 0.7 * slopes * x
    y = eta + noise if family == "gaussian" else (eta + logit(ndtr(noise)) > 0) * 1.0
    is_seen = np.arange(LONGEST) < rng.integers(4, LONGEST + 1, (n_groups, 1))
    g = np.nonzero(is_seen)[0]
    return {"y": y[is_seen], "x": x[is_seen], "w": w[g, 0], "g": g}


def covers(family, fault, n_groups, targets, rng):
    fit = ms.fit(FORMULA, drawn(family, fault, n_groups, rng), family)
    found = {"on bound": bool(fit.boundary)}
    for kind, each in ("default", fit), ("classical", fit.with_cov("hessian")):
        ends = each.conf_int().drop(list(fit.boundary))
        found |= {f"{kind} {name}": low <= targets[name] <= high for name, low, high in ends.itertuples()}
    return found


def rejects(family, fault, n_groups, rng):
    fit = ms.fit(FORMULA, drawn(family, fault, n_groups, rng), family)
    return {"rejected": ms.check(fit, rng=rng).rejected}


def finds_effects(family, is_weighted, n_groups, rng):
    """There are none. A group's weight has nothing to do with its rows."""
    data = drawn(family, "no effects", n_groups, rng)
    weights = rng.lognormal(0, 0.5, n_groups)[data["g"]] if is_weighted else None
    plain, mixed = (ms.fit(formula, data, family, weights=weights) for formula in ("y ~ x + w", FORMULA))
    return {"rejected": ms.compare(plain, mixed, n_simulations=N_SIMULATIONS, rng=rng).pvalue <= 0.05}


def coverage(family, fault, given):
    population = drawn(family, fault, POPULATION_GROUPS, np.random.default_rng(0))
    targets = ms.fit(FORMULA, population, family).params
    for n_groups in 10, 30, 100:
        trial = functools.partial(covers, family, fault, n_groups, targets)
        runs = simulate(trial, f"{family} {fault} {n_groups}", given.runs, given.jobs)
        columns = [f"{kind} {name}" for name in ("x", "w", SD) for kind in ("default", "classical")]
        rates = {column: percent(runs[column]) for column in [*columns, "on bound"]}
        yield {
            "family": family,
            "fault": fault,
            "groups": n_groups,
            **rates,
            "refused": runs.attrs["refused"],
        }


def rejections(family, fault, given):
    """Power needs fewer runs than a level, and each takes longer."""
    row = {"family": family, "fault": fault, "runs": given.runs // (1 if fault == "none" else 5)}
    for n_groups in 20, 50:
        trial = functools.partial(rejects, family, fault, n_groups)
        runs = simulate(trial, f"check {family} {fault} {n_groups}", row["runs"], given.jobs)
        row[f"{n_groups} groups"] = percent(runs["rejected"])
    yield row


def boundary(family, is_weighted, given):
    row = {"family": family, "weighted": is_weighted}
    for n_groups in 20, 50:
        trial = functools.partial(finds_effects, family, is_weighted, n_groups)
        runs = simulate(trial, f"compare {family} {is_weighted} {n_groups}", given.runs, given.jobs)
        row[f"{n_groups} groups"] = percent(runs["rejected"])
    yield row


if __name__ == "__main__":
    given = options(__doc__, runs=500)
    for title, study, cases in (
        ("Coverage of 95% intervals", coverage, FAULTS),
        ("Rejections by check at 5%", rejections, FAULTS),
        ("False alarms of compare", boundary, (False, True)),
    ):
        cells = [(f, case) for f in FAMILIES for case in cases if given.only in f"{title} {f} {case}"]
        if cells:
            show(title, [row for cell in cells for row in study(*cell, given)])
