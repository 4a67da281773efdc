"""A user's ex-Gaussian regression against statsmodels' GenericLikelihoodModel, on simulated data."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import Case, Contenders, run
from scipy import special
from statsmodels.base.model import GenericLikelihoodModel

import misspec as ms

SLOPES = np.array([0.5, 0.05, -0.03, 0.02, 0.0, 0.04])
START = np.array([0.4, 0, 0, 0, 0, 0, np.log(0.1), np.log(0.1)])


def ex_gaussian(xp, log_ndtr, y, mu, log_sigma, log_tau):
    ratio, z = xp.exp(log_sigma - log_tau), (y - mu) * xp.exp(-log_sigma)
    return ratio**2 / 2 - z * ratio - log_tau + log_ndtr(z - ratio)


def loglik(p, row):
    mu = row["x"] @ p["b"]
    return ex_gaussian(jnp, jax.scipy.special.log_ndtr, row["y"], mu, p["log_sigma"], p["log_tau"])


class ExGaussian(GenericLikelihoodModel):
    def loglikeobs(self, params):
        return ex_gaussian(np, special.log_ndtr, self.endog, self.exog @ params[:-2], *params[-2:])


PARAMS = {"b": START[:-2], "log_sigma": START[-2], "log_tau": START[-1]}
MODEL = ms.Likelihood(loglik, PARAMS)


def simulated(n):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(n), rng.normal(size=(n, len(SLOPES) - 1))])
    return {"x": x, "y": x @ SLOPES + rng.normal(0, 0.05, n) + rng.exponential(0.15, n)}


def their_fit(y, x, start, **options):
    """BFGS, since the default Nelder-Mead takes longer and stops short of the maximum."""
    model = ExGaussian(y, x, extra_params_names=["log_sigma", "log_tau"])
    return model.fit(start.copy(), method="bfgs", disp=False, **options)


def fitting(n, cold=False):
    data = simulated(n)

    def ours():
        if cold:
            jax.clear_caches()
        fit = ms.fit(MODEL, data, cov="sandwich")
        return np.append(fit.params + 1, fit.se)

    def theirs():
        result = their_fit(data["y"], data["x"], START)
        return np.append(result.params + 1, result.bsejhj)

    return Contenders(ours, {"statsmodels": theirs}, rtol=1e-3)


def resampling(n, n_resamples):
    """The two draw different resamples, so their errors agree only to Monte Carlo error."""
    data = simulated(n)
    fit = ms.fit(MODEL, data)

    def theirs():
        picks = np.random.default_rng(0).integers(n, size=(n_resamples, n))
        start = fit.params.to_numpy()
        draws = [their_fit(data["y"][i], data["x"][i], start, skip_hessian=True).params for i in picks]
        return np.std(draws, axis=0, ddof=1)

    return Contenders(
        lambda: ms.bootstrap(fit, n_resamples=n_resamples).se,
        {"statsmodels loop": theirs},
        rtol=4 / np.sqrt(n_resamples),
    )


def cases():
    yield Case("ex-Gaussian fit, n = 1e5, k = 8", lambda: fitting(100_000), "10x")
    yield Case("ex-Gaussian fit with its compile, n = 1e5", lambda: fitting(100_000, cold=True), "1.5x")
    yield Case("ex-Gaussian fit, n = 1000", lambda: fitting(1000))
    yield Case("ex-Gaussian bootstrap, 300 resamples, n = 1000", lambda: resampling(1000, 300), "10x")
    yield Case("ex-Gaussian bootstrap, 100 resamples, n = 5000", lambda: resampling(5000, 100), "10x")


if __name__ == "__main__":
    run(cases())
