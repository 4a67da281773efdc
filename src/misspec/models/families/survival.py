"""Times to failure, whose log is eta plus a scaled error. They may be censored, and may enter late.

A row that enters late is seen only because it lasted until then, so its law is conditional on that.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gamma, ndtri_exp

from misspec.core.arrays import Array
from misspec.errors import InferenceError
from misspec.models.families.censored import ALL_CENSORED
from misspec.models.families.columns import USUAL_RULES
from misspec.models.families.continuous import TINY
from misspec.models.families.family import Family, Traits
from misspec.models.families.jets import where
from misspec.models.families.special import LOG_ROOT_2PI, exp, log1m_exp, log1p_exp, log_normal_cdf

__all__ = ["LOGLOGISTIC", "LOGNORMAL", "WEIBULL"]
OPTIONS = {
    "event": "The column that is 1 for a failure and 0 for a censored time.",
    "entry": "The column with the time at which each row came under observation, for delayed entry.",
}

LONGEST = np.finfo(float).max
"""Stands in for a draw that overflows."""
LATE_ENTRY = "If there is none, the rows may enter too late to show the early times. Try another family."
"""With delayed entry, the likelihood can rise as the whole law moves to before the first entry."""
RULES = {"event": None, "entry": USUAL_RULES["entry"]._replace(moves_mean=False)}
"""The mean is that of a time from 0, whenever the row entered."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Lifetime:
    """The law of z = (log time - eta) * shape. The further parameter, `spread`, is a log shape or scale."""

    name: str
    summary: str
    auxiliary: str = "log_shape"
    sign: int = 1
    """The log of the shape is this times `spread`."""
    loglik: Callable[[Any, Any], Any]
    """`loglik(z, event)` is the log-density of z for a failure, and else the log of its survival function."""
    inverse: Callable[[Array], Array]
    """z, from the log of its survival function."""
    relative_mean: Callable[[Array], Array]
    """The mean time over exp(eta), from 1 / shape."""
    require_mean: Callable[..., None] | None = None
    centre: float = 0.0
    """The mean of z, in standard deviations."""
    sd: float = 1.0
    furthest_start: float = np.inf
    """No row starts at a larger z, where the density falls off too steeply."""

    def logpdf(self, y: Array, eta: Any, spread: Any, event: Any = 1.0, entry: Any = None) -> Any:
        log_y, log_shape = np.log(y), spread if self.sign > 0 else -spread
        loglik = self.loglik((log_y - eta) * exp(log_shape), event) + event * (log_shape - log_y)
        return loglik if entry is None else loglik - self._log_survival(entry, eta, spread)

    def _log_survival(self, time: Array, eta: Any, spread: Any) -> Any:
        z = (np.log(np.where(time > 0, time, 1.0)) - eta) * exp(self.sign * spread)
        return where(time > 0, self.loglik(z, 0.0), 0.0)

    def logsf(self, y: Array, eta: Array, spread: Array, event: Any = None, entry: Any = None) -> Array:
        """Of the time to failure, before any censoring."""
        so_far = 0.0 if entry is None else self._log_survival(entry, eta, spread)
        return np.minimum(self._log_survival(y, eta, spread) - so_far, 0)

    def cdf(self, y: Array, eta: Array, spread: Array, **columns: Array) -> Array:
        return -np.expm1(self.logsf(y, eta, spread, **columns))

    def sf(self, y: Array, eta: Array, spread: Array, **columns: Array) -> Array:
        return np.exp(self.logsf(y, eta, spread, **columns))

    def simulate(
        self, rng: np.random.Generator, eta: Array, spread: Array, event: Any = None, entry: Any = None
    ) -> Array:
        """Times to failure, before any censoring."""
        so_far = 0.0 if entry is None else self._log_survival(entry, eta, spread)
        z = self.inverse(so_far - rng.standard_exponential(eta.shape))
        earliest = TINY if entry is None else np.maximum(np.nextafter(entry, np.inf), TINY)
        with np.errstate(over="ignore"):
            return np.clip(np.exp(eta + z * np.exp(-self.sign * spread)), earliest, LONGEST)

    def mean(self, eta: Array, spread: Array, **columns: Array) -> Array:
        return np.exp(eta) * self.relative_mean(np.exp(-self.sign * spread))

    def guess(self, y: Array, **columns: Array) -> list[Array]:
        return [np.log(y) - self.centre * np.log(y).std()]

    def guess_spread(self, y: Array, eta: Array, **columns: Array) -> list[float]:
        residual = np.log(y) - eta
        scale = max(residual.std() / self.sd, residual.max() / self.furthest_start)
        return [-self.sign * np.log(scale or 1.0)]


def survival(law: Lifetime, event: str | None = None, entry: str | None = None) -> Family:
    note = "The coefficients are log time ratios, so a positive one means later failure. "
    if event is None:
        note += "No time is censored; set event if some are."
    else:
        note += f"Times are censored where {event} is 0 or false."
    return Family(
        law.name,
        law.logpdf,
        auxiliary=(law.auxiliary,),
        columns={
            name: RULES[name] for name, given in (("event", event), ("entry", entry)) if given is not None
        },
        simulate=law.simulate,
        mean=law.mean,
        cdf=law.cdf,
        sf=law.sf,
        guess=law.guess,
        guess_auxiliary=law.guess_spread,
        valid=lambda y, event=None, entry=0.0: y > entry,
        support="a time above zero" if entry is None else f"a time later than its entry, {entry}",
        traits=Traits(
            summary=law.summary,
            ratios=("time ratio",),
            note=note,
            advice=ALL_CENSORED if entry is None else f"{ALL_CENSORED} {LATE_ENTRY}",
            build=functools.partial(survival, law),
            require_mean=law.require_mean,
            neighbours={
                name: "the shape of the distribution"
                for name in ("weibull", "lognormal", "loglogistic", "gamma")
                if name != law.name
            },
        ),
    )


def _normal_loglik(z: Any, event: Any) -> Any:
    if np.ndim(event) == 0:
        return -0.5 * (z * z) - LOG_ROOT_2PI if event else log_normal_cdf(-z)
    return where(event > 0, _normal_loglik(z, 1.0), _normal_loglik(z, 0.0))


def _require_loglogistic_mean(eta: Array, log_shape: Array) -> None:
    if (log_shape <= 0).any():
        raise InferenceError(
            f"A loglogistic time has no finite mean where its shape is 1 or less, and here it falls to "
            f"{np.exp(log_shape.min()):.3g}. Read the coefficients as effects on the log of the median, or "
            "use the lognormal or weibull family."
        )


WEIBULL = survival(
    Lifetime(
        name="weibull",
        summary="Survival exp(-(t / exp(eta))^shape)",
        loglik=lambda z, event: event * z - exp(z),
        inverse=lambda log_survival: np.log(-log_survival),
        relative_mean=lambda scale: gamma(1 + scale),
        centre=-0.4,
        sd=1.25,
        furthest_start=3.0,
    )
)
LOGNORMAL = survival(
    Lifetime(
        name="lognormal",
        summary="The log is normal, with mean eta",
        auxiliary="log_sigma",
        sign=-1,
        loglik=_normal_loglik,
        inverse=lambda log_survival: -ndtri_exp(log_survival),
        relative_mean=lambda sigma: np.exp(sigma**2 / 2),
    )
)
LOGLOGISTIC = survival(
    Lifetime(
        name="loglogistic",
        summary="Survival 1 / (1 + (t / exp(eta))^shape)",
        loglik=lambda z, event: event * z - (1 + event) * log1p_exp(z),
        inverse=lambda log_survival: log1m_exp(log_survival) - log_survival,
        relative_mean=lambda scale: np.where(scale < 1, 1 / np.sinc(scale), np.inf),
        require_mean=_require_loglogistic_mean,
        sd=1.8,
    )
)
