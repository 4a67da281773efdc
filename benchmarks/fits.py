"""Fits with sandwich errors, from a formula and a DataFrame, beside each peer that has the model."""

import functools
import importlib.util

import numpy as np
import pyfixest
import statsmodels.formula.api as smf
from harness import Case, Contenders, peak_megabytes, run
from inputs import regression
lazy from glum import GeneralizedLinearRegressor

import misspec as ms

STATSMODELS = {"gaussian": smf.ols, "logit": smf.logit, "poisson": smf.poisson}
GLUM = {"gaussian": "normal", "logit": "binomial", "poisson": "poisson"}
PYFIXEST = {
    "gaussian": pyfixest.feols,
    "logit": functools.partial(pyfixest.feglm, family="logit"),
    "poisson": pyfixest.fepois,
}


def fits(family, n, k, clusters=None, levels=None):
    """Each contender returns the estimate and error of x0. Small-sample factors differ slightly."""
    formula, data = regression(family, n, k, clusters, levels)
    groups = data["site"].to_numpy() if clusters else None

    def ours(cov="sandwich"):
        fit = ms.fit(formula, data, family, cov=cov, cluster="site" if clusters else None)
        return fit.params["x0"], fit.se["x0"]

    def statsmodels():
        options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}} if clusters else {"cov_type": "HC0"}
        fit = STATSMODELS[family](formula, data).fit(
            **options, **({} if family == "gaussian" else {"disp": 0})
        )
        return fit.params["x0"], fit.bse["x0"]

    def glum():
        model = GeneralizedLinearRegressor(family=GLUM[family], formula=formula, alpha=0, drop_first=True)
        model.fit(data, store_covariance_matrix=True, clusters=groups)
        place = model.feature_names_.index("x0")
        return model.coef_[place], np.sqrt(model.covariance_matrix_[place + 1, place + 1])

    def fixest():
        absorbed = formula.replace("+ C(level)", "| level")
        fit = PYFIXEST[family](absorbed, data, vcov={"CRV1": "site"} if clusters else "hetero")
        return fit.coef()["x0"], fit.se()["x0"]

    x = data.filter(regex="^x").assign(one=1.0).to_numpy()
    peers = {"statsmodels": statsmodels, "glum": glum, "pyfixest": fixest}
    if not importlib.util.find_spec("glum"):  # it has no wheels for Python 3.15
        del peers["glum"]
    yardsticks = {"the default covariance": lambda: ours("jackknife")} | (
        {} if levels else {"X'X": lambda: x.T @ x}
    )
    return Contenders(ours, peers, yardsticks, rtol=1e-3 + (k + (levels or 0)) / n)


def cases():
    shapes = {
        "n=1,000, k=5": ((1000, 5), "2x"),
        "n=1,000,000, k=20": ((10**6, 20), "6x statsmodels, 4x glum"),
        "n=50,000, k=200": ((50_000, 200), "2x"),
        "n=500,000, k=10, 50,000 clusters": ((500_000, 10, 50_000), "2x"),
        "n=50,000, k=5, 200 dummies": ((50_000, 5, None, 200), "2x"),
    }
    for name, (shape, target) in shapes.items():
        for family in STATSMODELS:
            yield Case(f"fit {family}, {name}", functools.partial(fits, family, *shape), target)


def memory():
    formula, data = regression("logit", 10**6, 20)
    ratio = peak_megabytes(lambda: ms.fit(formula, data, "logit")) / (10**6 * 20 * 8e-6)
    print(f"\nA logit with n=1,000,000 and k=20 takes {ratio:.2f} times its design matrix in extra memory.")


if __name__ == "__main__":
    run(cases())
    memory()
