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
DISPERSIONS = {
    "n = 50, k = 11": (50, 10, None),
    "n = 200, k = 21": (200, 20, None),
    "40 clusters of 4, with dummies": (160, 1, 40),
}
TWO_WAY = {
    "10 by 10, independent rows": (10, 10, 0),
    "10 by 10, weak effects": (10, 10, 0.4),
    "10 by 10, strong effects": (10, 10, 1),
    "30 by 10, strong effects": (30, 10, 1),
}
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


def dispersion(n, n_slopes, clusters, rng):
    """A right normal model, with a dummy for each cluster if there are any."""
    data = {f"x{j}": rng.standard_normal(n) for j in range(n_slopes)}
    formula = f"y ~ {' + '.join(data)}" + (" + C(id)" if clusters else "")
    data |= {"y": data["x0"] + rng.standard_normal(n), "id": np.arange(n) % (clusters or n)}
    fit = ms.fit(formula, data, "gaussian", cluster="id" if clusters else None)
    fits = {"default": fit, "sandwich": fit.with_cov("sandwich")}
    return {name: np.prod(each.conf_int().loc["log_sigma"]) < 0 for name, each in fits.items()}


def two_way(first, second, effects, rng):
    """One row in each cell. Covariates and errors share effects of this size along both ways."""
    a, b = np.divmod(np.arange(first * second), second)
    shared = rng.standard_normal((3, first))[:, a] + rng.standard_normal((3, second))[:, b]
    y, x1, x2 = rng.standard_normal((3, len(a))) + effects * shared
    fit = ms.fit("y ~ x1 + x2", {"y": y, "x1": x1, "x2": x2, "a": a, "b": b}, "gaussian", cluster=["a", "b"])
    pvalue = ms.wald(fit, "x1 = x2 = 0").pvalue
    return {"one slope": fit.pvalues.x1 < 0.05, "both": np.nan if pvalue is None else pvalue < 0.05}


def small_table(title, function, designs, given):
    rows = []
    for name, design in designs.items() if given.only in title else ():
        found = simulate(functools.partial(function, *design), f"{title} {name}", given.runs, given.jobs)
        rows.append({"design": name} | {column: percent(found[column]) for column in found})
    if rows:
        show(f"{title} ({given.runs:,} runs)", rows)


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
    small_table("Dispersions", dispersion, DISPERSIONS, given)
    small_table("Two-way clusters", two_way, TWO_WAY, given)
