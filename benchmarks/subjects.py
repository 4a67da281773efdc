"""Forty subjects against a loop of a plain script, with jitted JAX and SciPy's BFGS, on simulated data.

The script finds what `fit` does with cov="sandwich": the maximum, the Hessian, the scores and their errors.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from harness import Case, Contenders, run
from scipy import optimize

import misspec as ms

N_SUBJECTS = 40
START = {"mu": 0.4, "effect": 0.0, "log_sigma": np.log(0.1), "log_tau": np.log(0.1)}


def ex_gaussian(p, row):
    ratio = jnp.exp(p["log_sigma"] - p["log_tau"])
    z = (row["rt"] - p["mu"] - p["effect"] * row["hard"]) * jnp.exp(-p["log_sigma"])
    return ratio**2 / 2 - z * ratio - p["log_tau"] + jax.scipy.special.log_ndtr(z - ratio)


def simulated(fewest, most):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(N_SUBJECTS), rng.integers(fewest, most + 1, N_SUBJECTS))
    mu, effect, tau = rng.normal([0.5, 0.05, 0.15], [0.05, 0.02, 0.02], (N_SUBJECTS, 3))[subject].T
    hard = rng.integers(2, size=len(subject)).astype(float)
    rt = rng.normal(mu + effect * hard, 0.06) + rng.exponential(tau)
    return pd.DataFrame({"subject": subject, "hard": hard, "rt": rt})


def terms(theta, columns):
    return ex_gaussian(dict(zip(START, theta, strict=True)), columns)


def loss(theta, columns):
    return -terms(theta, columns).sum()


gradient, hessian, scores = map(jax.jit, (jax.value_and_grad(loss), jax.hessian(loss), jax.jacfwd(terms)))


def script(trials):
    found = []
    with jax.enable_x64(True):
        for _, own in trials.groupby("subject"):
            columns = {name: jnp.asarray(own[name].to_numpy()) for name in ("rt", "hard")}
            theta = optimize.minimize(gradient, list(START.values()), (columns,), "BFGS", jac=True).x
            pulls = np.linalg.solve(hessian(theta, columns), np.asarray(scores(theta, columns)).T)
            found.append([theta + 1, np.linalg.norm(pulls, axis=1)])
    return np.hstack(found)


def by_subject(fewest, most, cov="sandwich", cold=False):
    trials, model = simulated(fewest, most), ms.Likelihood(ex_gaussian, START)

    def ours():
        if cold:
            jax.clear_caches()
        each = ms.fit(model, trials, by="subject", cov=cov)
        return np.array([each.params + 1, each.se])

    def theirs():
        if cold:
            jax.clear_caches()
        return script(trials)

    return Contenders(ours, {"script": theirs}, rtol=1e-3 if cov == "sandwich" else 0.5)


def cases():
    yield Case("40 subjects of 200 trials", lambda: by_subject(200, 200), "3x")
    yield Case("40 subjects of 200 trials, with the jackknife", lambda: by_subject(200, 200, "jackknife"))
    yield Case("40 subjects of 1,000 trials", lambda: by_subject(1000, 1000), "3x")
    yield Case(
        "40 subjects of 190 to 200 trials, with compiles", lambda: by_subject(190, 200, cold=True), "3x"
    )


if __name__ == "__main__":
    run(cases())
