"""Families for a response that is one of several levels."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri, softmax

from misspec.core.arrays import Array
from misspec.errors import LimitError
from misspec.models.families.family import Family, Traits
from misspec.models.families.jets import total, value_of, where
from misspec.models.families.special import exp, log, log1m_exp, log1p_exp, log_normal_cdf

__all__ = ["MULTINOMIAL", "ORDERED_LOGIT", "ORDERED_PROBIT"]

MOST_NOMINAL_LEVELS, MOST_ORDINAL_LEVELS = 30, 100
"""Each level adds a predictor, and every pair and triple of those has a derivative."""
SOME_LEVELS = ("0", "1", "2")
"""Stand in until the response has been read."""


def multinomial_logpdf(y: Array, *etas: Any) -> Any:
    """The first level is the base, with a predictor of 0."""
    largest = functools.reduce(np.maximum, map(value_of, etas), np.zeros(1))
    chosen = total([eta * (y == level).astype(float) for level, eta in enumerate(etas, 1)])
    return chosen - largest - log(total([exp(eta - largest) for eta in etas]) + np.exp(-largest))


def multinomial_probabilities(*etas: Array) -> Array:
    return softmax(np.stack(np.broadcast_arrays(0.0, *etas), axis=-1), axis=-1)


class Link(NamedTuple):
    """The law of an ordered model's latent error, which is symmetric about 0."""

    name: str
    cdf: Callable[[Array], Array]
    quantile: Callable[[Array], Array]
    log_cdf: Callable[[Any], Any]
    log_odds: Callable[[Any, Any], Any]
    """`log_odds(cut, eta)` of being below a cutpoint, up to a term that all the cutpoints share."""


LOGISTIC = Link("logit", expit, logit, lambda z: -log1p_exp(-z), lambda cut, eta: cut)
NORMAL = Link(
    "probit",
    ndtr,
    ndtri,
    log_normal_cdf,
    lambda cut, eta: log_normal_cdf(cut - eta) - log_normal_cdf(eta - cut),
)


def ordered_logpdf(link: Link, y: Array, eta: Any, *later: Any) -> Any:
    """The first cutpoint is 0, since eta has an intercept.

    F(b) - F(a) is written as F(b) F(-a) (1 - odds(a) / odds(b)), so that it does not cancel in the tails.
    """
    cuts = (0.0, *later)

    def terms() -> Iterator[Any]:
        for level, cut in enumerate(cuts):
            side = (y == level) * 1.0 - (y == level + 1)
            yield np.abs(side) * link.log_cdf(side * (cut - eta))
        log_odds = (link.log_odds(cut, eta) for cut in cuts)
        for level, (below, above) in enumerate(itertools.pairwise(log_odds), 1):
            yield where(y == level, log1m_exp(below - above), 0.0)

    return total(list(terms()))


def ordered_probabilities(link: Link, eta: Array, *later: Array) -> Array:
    """Each is a difference within its own tail."""
    ends = [cut - eta for cut in (-np.inf, 0.0, *later, np.inf)]
    tails = [(end > 0, link.cdf(end), link.cdf(-end)) for end in ends]
    each = [
        np.where(is_upper, beyond - next_beyond, next_below - below)
        for (is_upper, below, beyond), (_, next_below, next_beyond) in itertools.pairwise(tails)
    ]
    return np.stack(each, axis=-1)


def multinomial(levels: tuple[str, ...] = SOME_LEVELS) -> Family:
    _check_count("multinomial", levels, MOST_NOMINAL_LEVELS)

    def guess(y: Array) -> list[Array]:
        """One Newton step from the model with constants alone."""
        shares = _shares(y, len(levels))
        pulls = [(y == level) / max(share, 0.1) + np.log(share) for level, share in enumerate(shares)]
        centred = [pull - pull.mean() + np.log(share) for pull, share in zip(pulls, shares, strict=True)]
        return [pull - centred[0] for pull in centred[1:]]

    return Family(
        "multinomial",
        multinomial_logpdf,
        parts=tuple((f"{level}:", 0) for level in levels[1:]),
        response="nominal",
        simulate=functools.partial(_draw_level, multinomial_probabilities),
        mean=multinomial_probabilities,
        cdf=functools.partial(_level_tail, np.less_equal, multinomial_probabilities),
        sf=functools.partial(_level_tail, np.greater, multinomial_probabilities),
        guess=guess,
        discrete=True,
        support=f"one of up to {MOST_NOMINAL_LEVELS} levels",
        traits=Traits(
            summary="The log-odds of each level against the first",
            ratios=("odds ratio",) * (len(levels) - 1),
            note=f"Each level's terms are its log-odds against {levels[0]!r}. Set levels to change the base.",
            build=multinomial,
            levels=levels,
        ),
    )


def ordered(link: Link, levels: tuple[str, ...] = SOME_LEVELS) -> Family:
    name, probabilities = f"ordered_{link.name}", functools.partial(ordered_probabilities, link)
    _check_count(name, levels, MOST_ORDINAL_LEVELS)
    later = [f"{a}|{b}" for a, b in itertools.pairwise(levels[1:])]

    def cuts(y: Array) -> Array:
        return link.quantile(np.cumsum(_shares(y, len(levels)))[:-1])

    return Family(
        name,
        functools.partial(ordered_logpdf, link),
        auxiliary=tuple(later),
        response="ordinal",
        simulate=functools.partial(_draw_level, probabilities),
        mean=probabilities,
        cdf=functools.partial(_level_tail, np.less_equal, probabilities),
        sf=functools.partial(_level_tail, np.greater, probabilities),
        guess=lambda y: [np.full(len(y), -cuts(y)[0])],
        guess_auxiliary=lambda y, eta: list(cuts(y)[1:] - cuts(y)[0]),
        discrete=True,
        support=f"one of up to {MOST_ORDINAL_LEVELS} ordered levels",
        traits=Traits(
            summary=f"The {link.name} of the chance of a level or a lower one is its cutpoint - eta",
            ratios=("odds ratio",) if link.name == "logit" else (),
            note=f"The order is {' < '.join(levels)}. A positive coefficient favours higher levels.",
            build=functools.partial(ordered, link),
            levels=levels,
            neighbours={
                "ordered_probit" if link.name == "logit" else "ordered_logit": "a wrong link",
                "multinomial": "effects that differ from one cutpoint to the next",
            },
        ),
    )


def _shares(y: Array, count: int) -> Array:
    """Never zero, as a rare level can be absent from the rows that give the start."""
    return (np.bincount(y.astype(np.intp), minlength=count) + 0.5) / (len(y) + 0.5 * count)


def _level_tail(
    is_within: np.ufunc, probabilities: Callable[..., Array], y: Array, *predictors: Array
) -> Array:
    """The levels count from 0, in their order."""
    each = probabilities(*predictors)
    return np.vecdot(each, is_within(np.arange(each.shape[-1]), np.expand_dims(y, -1)))


def _draw_level(probabilities: Callable[..., Array], rng: np.random.Generator, *predictors: Array) -> Array:
    below = probabilities(*predictors)[..., :-1].cumsum(axis=-1)
    return (rng.random((*below.shape[:-1], 1)) > below).sum(axis=-1)


def _check_count(name: str, levels: tuple[str, ...], most: int) -> None:
    if len(levels) > most:
        raise LimitError(
            f"The response has {len(levels):,} levels, and the limit for the {name} family is {most}. "
            "Merge levels, or choose a family for numbers."
        )


MULTINOMIAL, ORDERED_LOGIT, ORDERED_PROBIT = multinomial(), ordered(LOGISTIC), ordered(NORMAL)
