"""Users' likelihoods against a plain script: jitted JAX, SciPy's BFGS, and a sandwich at the end."""

import contextlib
import functools
import importlib.util
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import Case, Contenders, run
from process_models import MODELS
from scipy import optimize
lazy from arch import arch_model

import misspec as ms


class Script:
    """It takes the data as an argument, so that it compiles once for each size."""

    def __init__(self, loglik, params):
        self.start = np.concatenate([np.ravel(each) for each in params.values()])
        ends = np.cumsum([np.size(each) for each in params.values()])

        def of_row(flat, row):
            pieces = zip(params.items(), jnp.split(flat, ends[:-1]), strict=True)
            return loglik({name: piece.reshape(np.shape(start)) for (name, start), piece in pieces}, row)

        def loss(flat, data):
            return -jax.vmap(of_row, (None, 0))(flat, data).mean()

        self.loss = jax.jit(jax.value_and_grad(loss))
        self.hessian = jax.jit(jax.hessian(loss))
        self.scores = jax.jit(jax.vmap(jax.grad(of_row), (None, 0)))

    def estimate(self, data, start):
        with jax.enable_x64(True):
            return optimize.minimize(self.loss, start, (jax.device_put(data),), "BFGS", jac=True).x

    def fit(self, data):
        found = self.estimate(data, self.start)
        with jax.enable_x64(True):
            hessian, scores = np.asarray(self.hessian(found, data)), np.asarray(self.scores(found, data))
        pulls = np.linalg.solve(hessian, scores.T) / len(scores)
        return found, np.linalg.norm(pulls, axis=1)


def fitting(name, n, is_first=False):
    loglik, params, simulate = MODELS[name]
    data, script = simulate(np.random.default_rng(0), n), Script(loglik, params)
    model = ms.Likelihood(loglik, params)

    def ours():
        fit = ms.fit(model, data, cov="sandwich")
        return fit.params, fit.se

    def timed(fit):
        if is_first:
            jax.clear_caches()
        estimates, errors = fit()
        return np.append(np.exp(estimates), errors)

    return Contenders(lambda: timed(ours), {"script": lambda: timed(lambda: script.fit(data))}, rtol=5e-3)


def resampling(name, n, n_resamples=200):
    """The two draw different resamples, so their errors agree only to Monte Carlo error."""
    loglik, params, simulate = MODELS[name]
    data, script = simulate(np.random.default_rng(0), n), Script(loglik, params)
    fit = ms.fit(ms.Likelihood(loglik, params), data)
    ms.bootstrap(fit, n_resamples=n_resamples)  # both compile before they are timed
    script.estimate(data, script.start)

    def theirs():
        picks = np.random.default_rng(0).integers(fit.nobs, size=(n_resamples, fit.nobs))
        resamples = ({column: values[rows] for column, values in data.items()} for rows in picks)
        return np.std([script.estimate(each, fit.values) for each in resamples], axis=0, ddof=1)

    return Contenders(
        lambda: ms.bootstrap(fit, n_resamples=n_resamples).se,
        {"loop of the script": theirs},
        rtol=4 / np.sqrt(n_resamples),
    )


def volatility():
    """The gallery's GARCH, with the same first variance."""
    with contextlib.redirect_stdout(None):
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gallery" / "garch.py"))
    model, returns = example["model"], example["returns"]

    def theirs():
        return arch_model(returns.dat).fit(disp="off", backcast=returns.dat.var(ddof=0)).std_err

    return Contenders(lambda: ms.fit(model, returns, cov="sandwich").se, {"arch": theirs}, rtol=5e-3)


def cases():
    if importlib.util.find_spec("arch"):
        yield Case("GARCH of SP500, n = 2780", volatility, "0.33x")
    for name in MODELS:
        yield Case(f"{name} fit, n = 1e5", functools.partial(fitting, name, 100_000), "1x")
        yield Case(f"{name} fit, n = 4000", functools.partial(fitting, name, 4000), "0.33x")
        yield Case(
            f"{name} fit with its compile, n = 4000", functools.partial(fitting, name, 4000, True), "1x"
        )
        yield Case(
            f"{name} bootstrap, 200 resamples, n = 4000", functools.partial(resampling, name, 4000), "3x"
        )


if __name__ == "__main__":
    run(cases())
