"""Level and power of `check` where it cannot simulate: clusters, weights, time series and no simulator."""

import functools

import numpy as np
from harness import options, percent, show, simulate
from misspecification_designs import (
    CUBIC,
    odds,
    rate,
    usual,
)
from scipy import signal, special, stats

import misspec as ms

FORMULA = "y ~ x1 + x2 + x3"


def respond(family, x, normal, wrong):
    """Each row has the model's distribution, however the `normal` deviates depend on each other."""
    if family == "gaussian":
        return odds(x) + normal * np.exp(0.25 * wrong * x["x1"])
    if family == "logit":
        return 1.0 * (special.ndtr(normal) < special.expit(odds(x) + wrong * x["x1"] * x["x2"]))
    mean = rate(x) * np.exp(0.5 * wrong * x["x4"])
    return stats.poisson.ppf(special.ndtr(normal), mean)


def clustered(family, count, size, wrong, rng, uneven=False, formula=FORMULA):
    """x2 is constant within clusters, and the latent correlation within them is 0.5."""
    sizes = np.ceil(size * rng.exponential(size=count)).astype(int) if uneven else size
    group = np.repeat(np.arange(count), sizes)
    x = usual(len(group), rng) | {"x2": rng.standard_normal(count)[group], "g": group}
    normal = (rng.standard_normal(count)[group] + rng.standard_normal(len(group))) / np.sqrt(2)
    return ms.fit(formula, x | {"y": respond(family, x, normal, wrong)}, family, cluster="g", cov="sandwich")


def fixed_effects(family, count, size, wrong, rng):
    """Independent rows, with a parameter for each cluster."""
    x = usual(count * size, rng) | {"g": np.arange(count * size) // size}
    data = x | {"y": respond(family, x, rng.standard_normal(count * size), wrong)}
    return ms.fit(f"{FORMULA} + C(g)", data, family, cluster="g", cov="hessian")


def crossed(family, side, wrong, rng):
    g, h = np.divmod(np.arange(side**2), side)
    x = usual(side**2, rng) | {"g": g, "h": h}
    normal = (
        rng.standard_normal(side)[g] + rng.standard_normal(side)[h] + 2**0.5 * rng.standard_normal(side**2)
    )
    data = x | {"y": respond(family, x, normal / 2, wrong)}
    return ms.fit(FORMULA, data, family, cluster=["g", "h"], cov="sandwich")


def weighted(family, n, wrong, rng):
    """The chance of being sampled depends on the response, so the model is wrong in the unweighted sample."""
    x = usual(2 * n, rng)
    x["y"] = respond(family, x, rng.standard_normal(2 * n), wrong)
    x["w"] = np.where(x["y"] > 0.5, 1.25, 4.0)
    kept = rng.random(2 * n) < 1 / x["w"]
    return ms.fit(FORMULA, {name: v[kept] for name, v in x.items()}, family, weights="w", cov="sandwich")


def serial(family, n, wrong, rng):
    """The latent errors and x1 have autocorrelation 0.6."""
    normal, x1 = signal.lfilter([0.8], [1, -0.6], rng.standard_normal((2, n + 30)))[:, 30:]
    x = usual(n, rng) | {"x1": x1}
    return ms.fit(FORMULA, x | {"y": respond(family, x, normal, wrong)}, family, cov="hac")


def wide(family, n, k, wrong, rng):
    x = usual(n, rng) | {f"z{j}": rng.standard_normal(n) for j in range(k - 4)}
    formula = FORMULA + "".join(f" + z{j}" for j in range(k - 4))
    return ms.fit(
        formula, x | {"y": respond(family, x, rng.standard_normal(n), wrong)}, family, cov="sandwich"
    )


SAMPLINGS = {
    "15 clusters of 20": functools.partial(clustered, count=15, size=20),
    "50 clusters of 10": functools.partial(clustered, count=50, size=10),
    "50 uneven clusters": functools.partial(clustered, count=50, size=10, uneven=True),
    "300 clusters of 5": functools.partial(clustered, count=300, size=5),
    "50 clusters, k = 12": functools.partial(
        clustered, count=50, size=10, formula=FORMULA + " + x1:x3 + x2:x3 + (x5 + x6 + x7) * x3"
    ),
    "30 clusters of 15, a dummy for each": functools.partial(fixed_effects, count=30, size=15),
    "two-way, 30 by 30": functools.partial(crossed, side=30),
    "weights, n = 200": functools.partial(weighted, n=200),
    "weights, n = 2000": functools.partial(weighted, n=2000),
    "HAC, n = 500": functools.partial(serial, n=500),
    "independent, n = 50": functools.partial(wide, n=50, k=4),
    "independent, n = 200": functools.partial(wide, n=200, k=4),
    "independent, n = 2000": functools.partial(wide, n=2000, k=4),
    "independent, n = 600, k = 30": functools.partial(wide, n=600, k=30),
}


def trial(make, rng):
    fit = make(rng=rng)
    try:
        return {"rejected": ms.check(fit, method="multipliers", rng=rng).rejected}
    except ms.InferenceError:
        return {"rejected": np.nan}


def rate_of(make, name, runs, jobs):
    return percent(simulate(functools.partial(trial, make), name, runs, jobs).rejected)


def main():
    settings = options(__doc__, 1000)
    rows = []
    for name, sampling in SAMPLINGS.items():
        if settings.only in name:
            rows.append({"sampling": name})
            for wrong, label, runs in ((0, "level", settings.runs), (1, "power", settings.runs // 5)):
                for family in ("gaussian", "logit", "poisson"):
                    make = functools.partial(sampling, family, wrong=wrong)
                    rows[-1][f"{label}, {family}"] = rate_of(
                        make, f"{name} {family} {wrong}", runs, settings.jobs
                    )
    show("Rejections at 5% with multipliers", rows)
    hard = [
        {"n": n, "level": rate_of(CUBIC.at(n).fit, f"slides {n}", settings.runs, settings.jobs)}
        for n in (200, 1000, 4000)
        if settings.only in "cubic"
    ]
    show("The cubic logit, whose events are rare at one end", hard)


if __name__ == "__main__":
    main()
