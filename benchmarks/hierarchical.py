"""Random effects, with robust errors, on simulated groups of 20 rows and five coefficients.

The peer is the `glmm` package, if it is installed. It gives classical errors only.
"""

import importlib.util

import numpy as np
from harness import Case, Contenders, peak_megabytes, run, timed
lazy import glmm

import misspec as ms

ROWS_PER_GROUP = 20
PEER_FAMILIES = {"logit": "binomial", "gaussian": "gaussian"}


def simulated(n_groups, family, has_slope):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(n_groups), ROWS_PER_GROUP)
    x, (intercepts, slopes) = rng.standard_normal((4, len(g))), rng.standard_normal((2, n_groups))[:, g]
    eta = -0.3 + [0.5, -0.4, 0.3, 0.2] @ x + 0.8 * intercepts + 0.5 * has_slope * slopes * x[0]
    y = (rng.logistic(eta) > 0) * 1.0 if family == "logit" else rng.normal(eta)
    formula = f"y ~ x0 + x1 + x2 + x3 + ({'1 + x0' if has_slope else '1'} | g)"
    return formula, {"y": y, "g": g, **{f"x{j}": values for j, values in enumerate(x)}}


def fitting(n_groups, family, has_slope, **peer_options):
    def setup():
        formula, data = simulated(n_groups, family, has_slope)

        def ours():
            fit = ms.fit(formula, data, family)
            assert fit.se.notna().all()
            return fit.params.to_numpy()[:5]

        def peer():
            labelled = data | {"g": ids}
            return np.asarray(glmm.fit(labelled, formula, PEER_FAMILIES[family], **peer_options).beta)

        ids = data["g"].astype(str).tolist()
        return Contenders(ours, {"glmm": peer} if importlib.util.find_spec("glmm") else {}, rtol=5e-3)

    return setup


def cases():
    for n, times in (100, 2), (5000, 5):
        name = f"random intercepts, logit, {n:,} groups"
        yield Case(name, fitting(n, "logit", False, nagq=9), f"{times}x glmm with 9 nodes")
    for n in 100, 5000:
        name = f"random slopes, logit, {n:,} groups"
        yield Case(name, fitting(n, "logit", True, nagq=5), "3x glmm with 5 nodes")
    for n, target in (100, ""), (5000, "1x glmm"):
        name = f"random slopes, gaussian, {n:,} groups"
        yield Case(name, fitting(n, "gaussian", True, reml=False, satterthwaite=False), target)


def growth():
    print("\nTen times the groups (5,000 to 50,000), against a target of at most 12 times:")
    for family, has_slope in ("logit", False), ("gaussian", True):
        costs = []
        for n_groups in 5000, 50_000:
            ours = fitting(n_groups, family, has_slope)().ours
            costs.append([timed(ours)[2], peak_megabytes(ours)])
        time, memory = np.divide(*costs[::-1])
        print(f"- {family}: {time:.1f} times the time and {memory:.1f} times the memory")


if __name__ == "__main__":
    run(cases())
    growth()
