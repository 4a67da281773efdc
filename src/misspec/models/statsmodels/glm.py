"""Families for the pairs of a distribution and a link that statsmodels' GLM has and misspec does not name.

Each law is written for the log of its mean, and each link gives that log.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.errors import SpecificationError
from misspec.models.families.binary import log_choose
from misspec.models.families.continuous import GAMMA, GAUSSIAN
from misspec.models.families.counts import NEGBIN, POISSON, simulate_negbin
from misspec.models.families.family import Family, Traits
from misspec.models.families.jets import smooth, where
from misspec.models.families.special import exp, log, log1m_exp, log1p_exp, log_gumbel_cdf, log_normal_cdf


def glm_family(theirs: Any) -> Family:
    """From a statsmodels family, with its link."""
    law_name, link_name = type(theirs).__name__, type(theirs.link).__name__
    law, log_mean = _law(theirs), _log_mean(theirs.link)
    if law is None or log_mean is None:
        raise SpecificationError(
            f"A GLM of the {law_name} family with the {link_name} link cannot be converted. "
            "Write its log-likelihood as an ms.Likelihood."
        )
    fixed = f" and alpha = {theirs.alpha:g}" if hasattr(theirs, "alpha") else ""
    draw: Any = law.simulate
    return Family(
        f"{law_name} GLM with the {link_name} link{fixed}",
        lambda y, eta, *others, **trials: law.logpdf(y, log_mean(eta), *others, **trials),
        auxiliary=law.auxiliary,
        columns=law.columns,
        simulate=lambda rng, eta, *others, **trials: draw(rng, log_mean(eta), *others, **trials),
        mean=lambda eta, *others, trials=1: trials * theirs.link.inverse(eta),
        guess=lambda y, trials=1: [np.full(len(y), theirs.link(np.mean(y / trials)))],
        discrete=law.discrete,
        traits=Traits(),
    )


@smooth
def _cauchy_cdf(x: Array) -> Iterator[Array]:
    yield np.arctan2(1, -x) / np.pi
    inverse = 1 / (1 + x * x)
    yield from (inverse / np.pi, -2 * x * inverse**2 / np.pi, (6 * x * x - 2) * inverse**3 / np.pi)


def _log_mean(link: Any) -> Callable[[Any], Any] | None:
    if not type(link).__module__.startswith("statsmodels"):
        return None
    if (power := getattr(link, "power", None)) is not None:
        return lambda eta: log(eta * eta) if power == 0.5 else log(eta) * (1 / power)
    return {
        "log": lambda eta: eta,
        "logc": log1m_exp,
        "logit": lambda eta: -log1p_exp(-eta),
        "probit": log_normal_cdf,
        "cauchy": lambda eta: log(_cauchy_cdf(eta)),
        "cloglog": log_gumbel_cdf,
        "loglog": lambda eta: -exp(-eta),
    }.get(type(link).__name__.lower())


def _binomial(y: Array, log_p: Any, trials: Array) -> Any:
    return log_choose(trials, y) + y * log_p + where(y < trials, (trials - y) * log1m_exp(log_p), 0.0)


def _inverse_gaussian(y: Array, log_mean: Any, log_shape: Any) -> Any:
    gap = y * exp(-log_mean) - 1
    return 0.5 * (log_shape - np.log(2 * np.pi * y**3) - exp(log_shape) * (gap * gap) * (1 / y))


def _law(theirs: Any) -> Family | None:
    log_alpha = np.log([[getattr(theirs, "alpha", 1.0)]])
    return {
        "Gamma": GAMMA,
        "Poisson": POISSON,
        "Gaussian": replace(
            GAUSSIAN,
            logpdf=lambda y, log_mean, log_sigma: GAUSSIAN.logpdf(y, exp(log_mean), log_sigma),
            simulate=lambda rng, log_mean, log_sigma: rng.normal(np.exp(log_mean), np.exp(log_sigma)),
        ),
        "InverseGaussian": Family(
            "inverse gaussian",
            _inverse_gaussian,
            auxiliary=("log_shape",),
            simulate=lambda rng, log_mean, log_shape: rng.wald(np.exp(log_mean), np.exp(log_shape)),
        ),
        "Binomial": Family(
            "binomial",
            _binomial,
            discrete=True,
            columns=("trials",),
            simulate=lambda rng, log_p, trials: rng.binomial(trials.astype(int), np.exp(log_p)),
        ),
        "NegativeBinomial": replace(
            POISSON,
            logpdf=lambda y, log_mean: NEGBIN.logpdf(y, log_mean, log_alpha),
            simulate=lambda rng, log_mean: simulate_negbin(rng, log_mean, log_alpha),
        ),
    }.get(type(theirs).__name__)
