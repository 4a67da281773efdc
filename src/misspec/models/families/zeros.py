"""Counts whose zeros have a regression of their own, the second part of `y ~ x | z`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit, logit

from misspec.core.arrays import Array
from misspec.models.families import counts
from misspec.models.families.binary import LOGIT
from misspec.models.families.columns import is_count
from misspec.models.families.counts import NEGBIN, POISSON
from misspec.models.families.family import Boundary, Family, Traits
from misspec.models.families.jets import where
from misspec.models.families.special import log1m_exp, log1p_exp, log_add_exp

__all__ = ["HURDLE_NEGBIN", "HURDLE_POISSON", "ZINB", "ZIP"]

PREFIX = "zero:"
"""Of the names of the second part's terms."""


def inflated(name: str, count: Family, limits: Mapping[str, Boundary]) -> Family:
    """With probability expit(zero) the response is 0, and otherwise it comes from `count`."""

    def logpdf(y: Array, eta: Any, zero: Any, *auxiliary: Any) -> Any:
        extra = zero + np.where(y > 0, -np.inf, 0.0)
        return log_add_exp(extra, count.logpdf(y, eta, *auxiliary)) - log1p_exp(zero)

    def simulate(rng: np.random.Generator, eta: Array, zero: Array, *auxiliary: Array) -> Array:
        assert count.simulate
        return count.simulate(rng, eta, *auxiliary) * (rng.random(eta.shape) >= expit(zero))

    def cdf(y: Array, eta: Array, zero: Array, *auxiliary: Array) -> Array:
        assert count.cdf
        return expit(zero) * (y >= 0) + expit(-zero) * count.cdf(y, eta, *auxiliary)

    def sf(y: Array, eta: Array, zero: Array, *auxiliary: Array) -> Array:
        assert count.sf
        return expit(zero) * (y < 0) + expit(-zero) * count.sf(y, eta, *auxiliary)

    return replace(
        _two_part(name, count, lambda y: np.full(len(y), logit(np.clip(0.6 * np.mean(y == 0), 0.05, 0.9)))),
        logpdf=logpdf,
        simulate=simulate,
        mean=lambda eta, zero, *auxiliary: np.exp(eta) * expit(-zero),
        cdf=cdf,
        sf=sf,
        traits=Traits(
            summary=f"A {count.name} count, or else an excess zero",
            ratios=("rate ratio", "odds ratio"),
            note=f"The {PREFIX} terms are the log-odds of an excess zero.",
            advice=f"If a {PREFIX} term is named, some rows have no excess zeros. Simplify that part, as in "
            "y ~ x | 1, or use a hurdle family, which also allows too few zeros.",
            limits={**limits, PREFIX: Boundary(count)},
            neighbours={f"hurdle_{count.name}": "zeros that follow a law of their own"}
            | ({} if count.auxiliary else dict.fromkeys(("zinb", "hurdle_negbin"), "overdispersion")),
        ),
    )


def hurdle(
    name: str,
    gate: Family,
    count: Family,
    log_zero: Callable[..., Any],
    simulate_positive: Callable[..., Array],
    limits: Mapping[str, Boundary],
) -> Family:
    """On the event of the binary `gate` the response comes from `count` without its zeros. Else it is 0."""
    chance, guess = gate.mean, gate.guess
    assert chance and guess
    scale = "log-odds" if gate is LOGIT else f"{gate.name} of the chance"

    def log_positive(*predictors: Any) -> Any:
        return log1m_exp(log_zero(*predictors))

    def logpdf(y: Array, eta: Any, zero: Any, *auxiliary: Any) -> Any:
        truncated = count.logpdf(y, eta, *auxiliary) - log_positive(eta, *auxiliary)
        return gate.logpdf(np.sign(y), zero) + where(y > 0, truncated, 0.0)

    def simulate(rng: np.random.Generator, eta: Array, zero: Array, *auxiliary: Array) -> Array:
        return simulate_positive(rng, eta, *auxiliary) * (rng.random(eta.shape) < chance(zero))

    def cdf(y: Array, eta: Array, zero: Array, *auxiliary: Array) -> Array:
        assert gate.cdf and count.cdf
        at_zero = gate.cdf(np.minimum(y, 0), zero)
        within = count.cdf(np.maximum(y, 0), eta, *auxiliary) - count.cdf(0 * y, eta, *auxiliary)
        direct = at_zero + chance(zero) * within / np.exp(log_positive(eta, *auxiliary))
        above = sf(y, eta, zero, *auxiliary)
        return np.where(above < 0.5, 1 - above, direct)

    def sf(y: Array, eta: Array, zero: Array, *auxiliary: Array) -> Array:
        assert count.sf
        beyond = count.sf(y, eta, *auxiliary) / np.exp(log_positive(eta, *auxiliary))
        return np.select([y < 0, y < 1], [1.0, chance(zero)], chance(zero) * beyond)

    return replace(
        _two_part(name, count, lambda y: guess(np.sign(y))[0]),
        logpdf=logpdf,
        simulate=simulate,
        mean=lambda eta, zero, *auxiliary: chance(zero) * np.exp(eta - log_positive(eta, *auxiliary)),
        cdf=cdf,
        sf=sf,
        traits=Traits(
            summary=f"Zero, or else a {count.name} count without its zeros",
            ratios=("rate ratio", *gate.traits.ratios),
            note=f"The {PREFIX} terms are the {scale} of a count above zero.",
            advice=f"If a {PREFIX} term is named, look for rows with no zeros among them. Otherwise the "
            "positive counts are all 1 in some group, or have too long a tail. Remove the term, or choose "
            "another family.",
            limits=limits,
            neighbours={"zinb": "zeros of two kinds"}
            if count.auxiliary
            else {"zip": "zeros of two kinds", "hurdle_negbin": "overdispersion", "zinb": "overdispersion"},
        ),
    )


def hurdles(gate: Family) -> tuple[Family, Family]:
    """The poisson and the negbin hurdle."""
    suffix = "" if gate is LOGIT else f" with the {gate.name} link"
    plain = hurdle(
        f"hurdle_poisson{suffix}", gate, POISSON, counts.poisson_log_zero, counts.positive_poisson, {}
    )
    return plain, hurdle(
        f"hurdle_negbin{suffix}",
        gate,
        NEGBIN,
        counts.negbin_log_zero,
        counts.positive_negbin,
        {"log_alpha": Boundary(plain)},
    )


def _two_part(name: str, count: Family, guess_zero: Callable[[Array], Array]) -> Family:
    """What inflation and hurdles share. The count part is started from the positive counts."""

    def guess(y: Array) -> list[Array]:
        typical = y.sum() / np.count_nonzero(y) if y.any() else 1.0
        return [np.log(np.where(y > 0, (y + typical) / 2, typical)), guess_zero(y)]

    def guess_auxiliary(y: Array, eta: Array, zero: Array) -> Any:
        return count.guess_auxiliary(y[y > 0], eta[y > 0]) if count.guess_auxiliary and y.any() else 0.0

    return replace(
        count,
        name=name,
        parts=(("", 0), (PREFIX, 1)),
        guess=guess,
        guess_auxiliary=guess_auxiliary,
        valid=is_count,
        support="a whole number, zero or more",
    )


ZIP = inflated("zip", POISSON, {})
ZINB = inflated("zinb", NEGBIN, {"log_alpha": Boundary(ZIP)})
HURDLE_POISSON, HURDLE_NEGBIN = hurdles(LOGIT)
