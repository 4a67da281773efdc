"""A fit or a stack of fits: robust errors beside the classical ones."""

import math

import pandas as pd

from misspec.inference.estimates import Estimates
from misspec.inference.fit import Fit
from misspec.inference.stack import Stack
from misspec.reporting.summary import Summary, Table, number, pvalue


def summarise(result: Fit | Stack) -> Summary:
    if isinstance(result, Stack):
        models = " and ".join(dict.fromkeys(fit.model for fit in result.parts))
        title = f"{len(result.fits)} independent fits of {models}"
        groups = " ".join(f"{group}: {_size(fit)}, {_errors(fit)}." for group, fit in result.fits.items())
        return Summary(title, [_coefficients(result), groups], result.notes)
    criteria = {"Log-likelihood": result.loglik, "AIC": result.aic, "BIC": result.bic, "TIC": result.tic}
    body = [
        f"{_size(result)}. Standard errors: {_errors(result)}.",
        _coefficients(result),
        ", ".join(f"{name} {value:,.2f}" for name, value in criteria.items()) + ".",
    ]
    return Summary(result.model, body, result.notes)  # type: ignore[arg-type]


def _size(fit: Fit) -> str:
    return f"{fit.nobs:,} {fit.estimate.model.observations}"


def _errors(fit: Fit) -> str:
    law = f"t({fit.df:,.0f})" if math.isfinite(fit.df) else "the normal law"
    return f"{fit.covariance.description}; tests and intervals use {law}"


def _coefficients(result: Estimates) -> Table:
    classical = pd.concat([fit.classical_se for fit in result.parts])
    is_robust = all(fit.cov not in ("hessian", "opg") for fit in result.parts)
    interval = result.conf_int()
    columns = zip(
        result.names,
        result.params,
        result.se,
        classical,
        result.pvalues,
        interval.lower,
        interval.upper,
        strict=True,
    )
    rows = [
        [
            name,
            number(value),
            number(se),
            number(naive),
            number(se / naive, 3),
            pvalue(p),
            number(low),
            number(high),
        ]
        for name, value, se, naive, p, low, high in columns
    ]
    header = [
        "",
        "estimate",
        "robust se" if is_robust else "se",
        "classical se",
        "ratio",
        "p",
        "95% low",
        "95% high",
    ]
    return Table(header, rows)
