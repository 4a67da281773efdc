"""Coverage of 95% intervals and level of the 5% joint test, for three slopes of a wrong model.

The slopes' limits come from one fit to four million simulated rows. Where there are clusters, they share half
the variance of each covariate and a random effect.
"""

import functools

import numpy as np
from harness import options, percent, show, simulate
from scipy.special import ndtr

import misspec as ms

FORMULA, SLOPES = "y ~ x1 + x2 + x3", ["x1", "x2", "x3"]
DESIGNS = [
    (family, n, count)
    for family in ("gaussian", "poisson", "logit")
    for n, count in [(50, None), (300, 15), (600, 30)]
]
WRONG = {"gaussian": "heteroskedastic", "poisson": "overdispersed", "logit": "wrong link, square omitted"}


def draw(family, n, clusters, rng):
    ids = np.arange(n) % (clusters or n)
    values = rng.standard_normal((4, n))
    if clusters:
        values = (values + rng.standard_normal((4, clusters))[:, ids]) / np.sqrt(2)
    x1, x2, x3, noise = values
    eta = 0.4 * x1 - 0.3 * x2
    if family == "gaussian":
        y = eta + noise * np.exp(0.4 * x1)
    elif family == "poisson":
        y = rng.poisson(np.exp(0.5 + eta + 0.6 * noise))
    else:
        y = rng.random(n) < ndtr(eta + 0.2 * x1**2 + 0.5 * noise - 0.2)
    return {"y": y, "x1": x1, "x2": x2, "x3": x3, "id": ids}


@functools.cache
def limits(family):
    return ms.fit(FORMULA, draw(family, 4_000_000, None, np.random.default_rng(0)), family).params[SLOPES]


def covers(interval, truth):
    return np.mean((interval["lower"][truth.index] < truth) & (truth < interval["upper"][truth.index]))


def fit_design(family, n, clusters, rng):
    return ms.fit(FORMULA, draw(family, n, clusters, rng), family, cluster="id" if clusters else None)


def trial(family, n, clusters, rng):
    default, truth = fit_design(family, n, clusters, rng), limits(family)
    hypothesis = np.eye(len(default.names))[1:4], truth.to_numpy()
    outcome = {}
    for name, fit in {
        "classical": default.with_cov("hessian"),
        "sandwich": default.with_cov("sandwich"),
        "default": default,
    }.items():
        pvalue = ms.wald(fit, *hypothesis).pvalue
        outcome[f"coverage, {name}"] = covers(fit.conf_int(), truth)
        outcome[f"level, {name}"] = np.nan if pvalue is None else pvalue < 0.05
    return dict(sorted(outcome.items())) | {
        "level, score test": ms.score_test(default, *hypothesis).pvalue < 0.05
    }


def between_groups(family, sizes, clusters, rng):
    stack = ms.stack([fit_design(family, n, clusters, rng) for n in sizes])
    tests = {"one slope": "x1", "all coefficients": None, "with the dispersion": stack.parts[0].names}
    pvalues = {name: ms.between_groups(stack, tested).pvalue for name, tested in tests.items()}
    return {name: np.nan if pvalue is None else pvalue < 0.05 for name, pvalue in pvalues.items()}


def bootstrap(family, n, clusters, rng):
    boot, truth = ms.bootstrap(fit_design(family, n, clusters, rng), 399, rng=rng), limits(family)
    methods = () if boot.reason else ("percentile", "bca", "studentized")
    return {method: covers(boot.conf_int(method=method), truth) for method in methods} | {
        "refused": bool(boot.reason)
    }


def table(title, function, designs, runs, given):
    rows = []
    for design in designs if given.only in title else ():
        found = simulate(functools.partial(function, *design), f"{title} {design}", runs, given.jobs)
        size = {"n, clusters": ", ".join(str(count) for count in design[1:] if count)}
        rows.append(
            {
                "model": f"{design[0]}, {WRONG[design[0]]}",
                **size,
                **{name: percent(found[name]) for name in found},
            }
        )
    if rows:
        show(f"{title} ({runs:,} runs)", rows)


if __name__ == "__main__":
    given = options(__doc__, runs=2000)
    table("Intervals and joint tests", trial, DESIGNS, given.runs, given)
    table("Between two groups", between_groups, [(f, (100, 400), None) for f in WRONG], 2 * given.runs, given)
    table("Between six groups", between_groups, [(f, (150,) * 6, 15) for f in WRONG], given.runs // 4, given)
    table("Bootstrap intervals", bootstrap, [d for d in DESIGNS if d[1] < 600], given.runs // 4, given)
