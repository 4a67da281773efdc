"""Families for the pairs of a distribution and a link that statsmodels' GLM has and misspec does not name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from misspec.arrays import Array
from misspec.errors import SpecificationError
from misspec.models.families import Family


class _Law(NamedTuple):
    """Its functions take the mean, then the auxiliary parameter if there is one, then `trials`."""

    logpdf: Callable[..., Any]
    simulate: Callable[..., Array]
    auxiliary: tuple[str, ...] = ()
    discrete: bool = False


def glm_family(theirs: Any) -> Family:
    """From a statsmodels family, with its link."""
    law_name, link_name = type(theirs).__name__, type(theirs.link).__name__
    law, inverse = _laws(theirs).get(law_name), _inverse_link(theirs.link)
    if law is None or inverse is None:
        raise SpecificationError(
            f"A GLM of the {law_name} family with the {link_name} link cannot be converted. "
            "Write its log-likelihood as an ms.Likelihood."
        )
    mean = theirs.link.inverse
    return Family(
        f"{law_name} GLM with the {link_name} link",
        lambda y, eta, *others, **trials: law.logpdf(y, inverse(eta), *others, **trials),
        auxiliary=law.auxiliary,
        columns=("trials",) * (law_name == "Binomial"),
        simulate=lambda rng, eta, *others, **trials: law.simulate(rng, mean(eta), *others, **trials),
        mean=lambda eta, *others, trials=1: trials * mean(eta),
        discrete=law.discrete,
        orthogonal=True,
    )


def _inverse_link(link: Any) -> Callable[[Any], Any] | None:
    import jax.numpy as jnp
    from jax.scipy.special import expit, ndtr

    if not type(link).__module__.startswith("statsmodels"):
        return None
    if (power := getattr(link, "power", None)) is not None:
        return (lambda eta: eta) if power == 1 else lambda eta: eta ** (1 / power)
    inverses: dict[str, Callable[[Any], Any]] = {
        "log": jnp.exp,
        "logc": lambda eta: -jnp.expm1(eta),
        "logit": expit,
        "probit": ndtr,
        "cauchy": lambda eta: 0.5 + jnp.arctan(eta) / np.pi,
        "cloglog": lambda eta: -jnp.expm1(-jnp.exp(eta)),
        "loglog": lambda eta: jnp.exp(-jnp.exp(-eta)),
    }
    return inverses.get(type(link).__name__.lower())


def _laws(theirs: Any) -> dict[str, _Law]:
    import jax.numpy as jnp
    from jax.scipy.special import gammaln, xlog1py, xlogy
    from jax.scipy.stats import gamma, norm

    size = 1 / getattr(theirs, "alpha", 1.0)

    def binomial(y: Any, p: Any, trials: Any) -> Any:
        ways = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
        return (
            ways
            + y * jnp.log(jnp.where(y > 0, p, 1))
            + (trials - y) * jnp.log1p(-jnp.where(y < trials, p, 0))
        )

    def negative_binomial(y: Any, mu: Any) -> Any:
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return ways + xlogy(y, mu / (mu + size)) - xlog1py(size, mu / size)

    def inverse_gaussian(y: Any, mu: Any, log_shape: Any) -> Any:
        return (log_shape - jnp.log(2 * np.pi * y**3) - jnp.exp(log_shape) * (y / mu - 1) ** 2 / y) / 2

    return {
        "Gaussian": _Law(
            lambda y, mu, log_sigma: norm.logpdf(y, mu, jnp.exp(log_sigma)),
            lambda rng, mu, log_sigma: rng.normal(mu, np.exp(log_sigma)),
            ("log_sigma",),
        ),
        "Gamma": _Law(
            lambda y, mu, log_shape: gamma.logpdf(y, jnp.exp(log_shape), scale=mu * jnp.exp(-log_shape)),
            lambda rng, mu, log_shape: rng.gamma(np.exp(log_shape), mu * np.exp(-log_shape)),
            ("log_shape",),
        ),
        "InverseGaussian": _Law(
            inverse_gaussian, lambda rng, mu, log_shape: rng.wald(mu, np.exp(log_shape)), ("log_shape",)
        ),
        "Binomial": _Law(binomial, lambda rng, p, trials: rng.binomial(trials.astype(int), p), discrete=True),
        "Poisson": _Law(
            lambda y, mu: y * jnp.log(mu) - mu - gammaln(y + 1),
            lambda rng, mu: rng.poisson(mu),
            discrete=True,
        ),
        "NegativeBinomial": _Law(
            negative_binomial, lambda rng, mu: rng.negative_binomial(size, size / (size + mu)), discrete=True
        ),
    }
