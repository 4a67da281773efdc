"""Each family against statsmodels, from a formula and a DataFrame to estimates with robust errors.

The data are simulated, with 8 coefficients per regression. Ours is the default fit, with jackknife errors.
statsmodels gives HC0 errors, by whichever of its classes and methods is fastest while agreeing to `RTOL`.
"""

import functools
import runpy
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import Case, Contenders, run
from statsmodels.discrete.truncated_model import HurdleCountModel
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

import misspec as ms

designs = runpy.run_path(str(Path(__file__).parents[1] / "studies" / "designs.py"))

SIZES = (1000, 200_000)
TERMS = "x1 + x2 + x3 + x4 + x5 + x6 + x7"
FORMULA = f"y ~ {TERMS}"
RTOL = 1e-3
ROBUST = {"cov_type": "HC0", "disp": 0}


def glm(family, formula=FORMULA):
    return lambda data: smf.glm(formula, data, family=family).fit(cov_type="HC0")


def by_class(model, formula=FORMULA, **options):
    return lambda data: model.from_formula(formula, data).fit(**ROBUST, **options)


def inflated(model, **options):
    def fit(data):
        zero_design = sm.add_constant(data[TERMS.split(" + ")])
        return model.from_formula(FORMULA, data, exog_infl=zero_design).fit(**ROBUST, maxiter=200, **options)

    return fit


def hurdle(count):
    """Its hurdle has another link and no robust errors, but the count part is the same."""
    return lambda data: HurdleCountModel.from_formula(FORMULA, data, dist=count).fit(disp=0, maxiter=200)


links = sm.families.links
PEERS = {
    "gaussian": lambda data: smf.ols(FORMULA, data).fit(cov_type="HC0"),
    "gamma": glm(sm.families.Gamma(links.Log())),
    "beta": by_class(BetaModel),
    "logit": by_class(sm.Logit),
    "probit": by_class(sm.Probit),
    "cloglog": glm(sm.families.Binomial(links.CLogLog())),
    "binomial": glm(sm.families.Binomial(), f"y + I(trials - y) ~ {TERMS}"),
    "poisson": by_class(sm.Poisson),
    "negbin": by_class(sm.NegativeBinomial, maxiter=200),
    "zip": inflated(sm.ZeroInflatedPoisson),
    "zinb": inflated(sm.ZeroInflatedNegativeBinomialP),
    "hurdle_poisson": hurdle("poisson"),
    "hurdle_negbin": hurdle("negbin"),
    "multinomial": by_class(sm.MNLogit),
    "ordered_logit": lambda data: OrderedModel.from_formula(f"y ~ 0 + {TERMS}", data, distr="logit").fit(
        method="bfgs", **ROBUST
    ),
}


def slope(params):
    """The count part's, or the first level's, coefficient of x1."""
    name = "1:x1" if "1:x1" in params.index else "x1"
    return np.ravel(params.loc[name])[0]


def contenders(family, n):
    rng = np.random.default_rng(1)
    _, columns, options = designs["simulate"](family, rng, n)
    data = pd.DataFrame(columns | {f"x{j}": rng.standard_normal(n) for j in range(4, 8)})

    def theirs():
        with warnings.catch_warnings(action="ignore"):
            result = PEERS[family](data)
            return slope(result.params + 0 * result.bse)

    def ours():
        fit = ms.fit(FORMULA, data, **options)
        return slope(fit.params + 0 * fit.se)

    return Contenders(ours, {"statsmodels": theirs} if family in PEERS else {}, rtol=RTOL)


def cases():
    for n in SIZES:
        for family in designs["FAMILIES"]:
            ratio = 15 if family == "negbin" and n == SIZES[-1] else 2
            target = f"{ratio}x statsmodels" if family in PEERS else ""
            yield Case(f"{family}, n = {n:,}", functools.partial(contenders, family, n), target)


if __name__ == "__main__":
    run(cases())
