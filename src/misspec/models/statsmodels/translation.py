"""What a statsmodels result is, in misspec's terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.tolerances import RECOVERED_ROUNDING
from misspec.errors import SpecificationError
from misspec.models.families.binary import CLOGLOG
from misspec.models.families.family import Family
from misspec.models.families.zeros import hurdles
from misspec.models.regression.outcomes import as_typed
from misspec.models.statsmodels.glm import glm_family


@dataclass(frozen=True, eq=False)
class Translation:
    """A regression, with the parameters at which each row's log-likelihood should be `logliks`."""

    family: str | Family
    response: Any
    params: Mapping[str, float]
    logliks: Array
    terms: tuple[str, ...]
    """The names of the columns of the model's `exog`."""
    zero_part: Mapping[str, Array] = field(default_factory=dict)
    trials: Array | None = None
    levels: list[str] | None = None


def translate(result: Any) -> Translation | None:
    """None if no regression family is this model, as for any subclass of the user's own."""
    kind = type(result.model)
    translator = _TRANSLATORS.get(kind.__name__) if kind.__module__.startswith("statsmodels") else None
    return None if translator is None else translator(result.model, np.asarray(result.params), result)


def plain_names(names: Any) -> tuple[str, ...]:
    """Names that stay text between a formula's backticks."""
    return tuple(str(name).replace("`", "'").replace("\\", "/") for name in names)


def _single(family: str | Family, model: Any, params: Array, logliks: Array, **others: float) -> Translation:
    terms = plain_names(model.exog_names[: model.exog.shape[1]])
    return Translation(family, model.endog, dict(zip(terms, params, strict=False)) | others, logliks, terms)


def _least_squares(model: Any, params: Array, result: Any) -> Translation:
    logliks = -0.5 * (np.asarray(result.resid) ** 2 / result.scale + np.log(2 * np.pi * result.scale))
    return _single("gaussian", model, params, logliks, log_sigma=np.log(result.scale) / 2)


def _glm(model: Any, params: Array, result: Any) -> Translation:
    law, link = type(model.family).__name__, type(model.family.link).__name__.lower()
    scale = result.scale if law in ("Gaussian", "Gamma", "InverseGaussian") else 1.0
    family: str | Family | None = _NAMED.get((law, link))
    response, trials = model.endog, None
    if law == "Binomial":
        trials = np.broadcast_to(model.n_trials, response.shape) * 1.0
        successes = response * trials
        is_whole = np.allclose(successes, np.round(successes), rtol=0, atol=RECOVERED_ROUNDING)
        response = np.round(successes) if is_whole else successes
        if is_whole and (trials == 1).all() and family:
            trials = None
        else:
            family = "binomial" if is_whole and link == "logit" else None
    family = family or glm_family(model.family)
    spread = {"Gaussian": {"log_sigma": np.log(scale) / 2}}
    spread |= {name: {"log_shape": -np.log(scale)} for name in ("Gamma", "InverseGaussian")}
    logliks = model.family.loglike_obs(model.endog, np.asarray(result.mu), scale=scale)
    return replace(
        _single(family, model, params, logliks, **spread.get(law, {})), response=response, trials=trials
    )


_NAMED = {
    ("Gaussian", "identity"): "gaussian",
    ("Gamma", "log"): "gamma",
    ("Poisson", "log"): "poisson",
    **{("Binomial", link): link for link in ("logit", "probit", "cloglog")},
}
"""The built-in family for a GLM's law and link."""


def _discrete(model: Any, params: Array, result: Any) -> Translation:
    family = type(model).__name__.lower()
    if family != "poisson" and not np.isin(model.endog, (0, 1)).all():
        raise SpecificationError(
            f"The response of this {type(model).__name__} has fractions. Fit it as a Binomial GLM."
        )
    return _single(family, model, params, model.loglikeobs(params))


def _negative_binomial(model: Any, params: Array, result: Any) -> Translation | None:
    if getattr(model, "loglike_method", "nb2") != "nb2" or getattr(model, "parameterization", 2) != 2:
        return None
    return _single("negbin", model, params, model.loglikeobs(params), log_alpha=np.log(params[-1]))


def _multinomial(model: Any, params: Array, result: Any) -> Translation:
    terms, levels = plain_names(model.exog_names), [as_typed(name) for name in model._ynames_map.values()]
    named = {
        f"{level}:{term}": params[j, m] for m, level in enumerate(levels[1:]) for j, term in enumerate(terms)
    }
    response = pd.Categorical.from_codes(model.wendog.argmax(axis=1), levels)
    return Translation(
        "multinomial", response, named, model.loglikeobs(params).sum(axis=1), terms, levels=levels
    )


def _ordered(model: Any, params: Array, result: Any) -> Translation | None:
    if getattr(model.distr, "name", "") != "logistic" or model.exog is None or model.k_constant:
        return None
    levels = [as_typed(label) for label in model.labels]
    cuts = model.transform_threshold_params(params)[1:-1]
    named = {f"{below}|{above}": cut for below, above, cut in zip(levels, levels[1:], cuts, strict=False)}
    plain = _single("ordered_logit", model, params, model.loglikeobs(params), **named)
    return replace(plain, response=pd.Categorical.from_codes(model.endog.astype(int), levels), levels=levels)


def _inflated(model: Any, params: Array, result: Any) -> Translation | None:
    if model.inflation != "logit" or getattr(model.model_main, "parameterization", 2) != 2:
        return None
    count, names = model.k_inflate, plain_names(model.exog_names)
    terms = names[count : count + model.exog.shape[1]]
    own = dict(zip(terms, model.exog.T, strict=True))

    def short(name: str, values: Array) -> str:
        """A column that is in both parts must be one variable, or its effect would be split."""
        same = (term for term in terms if np.array_equal(own[term], values))
        bare = name.removeprefix("inflate_")
        return "Intercept" if (values == 1).all() else next(same, name if bare in own else bare)

    zero_part = {short(name, values): values for name, values in zip(names, model.exog_infl.T, strict=False)}
    named = dict(zip([*(f"zero:{name}" for name in zero_part), *terms], params, strict=False))
    has_alpha = len(params) > count + len(terms)
    named |= {"log_alpha": np.log(params[-1])} if has_alpha else {}
    return Translation(
        "zinb" if has_alpha else "zip", model.endog, named, model.loglikeobs(params), terms, zero_part
    )


def _hurdle(model: Any, params: Array, result: Any) -> Translation | None:
    """Its hurdle is that a Poisson count is above zero, which is the cloglog link."""
    zeros, counts = model.model1, model.model2
    if type(zeros.model_main).__name__ != "Poisson" or getattr(counts.model_main, "parameterization", 2) != 2:
        return None
    count = model.exog.shape[1]
    terms = plain_names(getattr(model.data.orig_exog, "columns", counts.exog_names[:count]))
    named = dict(zip([*(f"zero:{term}" for term in terms), *terms], params, strict=False))
    has_alpha = len(params) > 2 * count
    named |= {"log_alpha": np.log(params[-1])} if has_alpha else {}
    logliks = np.empty(len(model.endog))
    zeros_first = np.argsort(model.endog > 0, kind="stable")
    logliks[zeros_first] = zeros.loglikeobs(params[:count])
    logliks[model.endog > 0] += counts.loglikeobs(params[count:])
    return Translation(hurdles(CLOGLOG)[has_alpha], model.endog, named, logliks, terms)


_TRANSLATORS: dict[str, Callable[[Any, Array, Any], Translation | None]] = {
    **dict.fromkeys(("OLS", "WLS"), _least_squares),
    "GLM": _glm,
    **dict.fromkeys(("Logit", "Probit", "Poisson"), _discrete),
    **dict.fromkeys(("NegativeBinomial", "NegativeBinomialP"), _negative_binomial),
    "HurdleCountModel": _hurdle,
    "MNLogit": _multinomial,
    "OrderedModel": _ordered,
    **dict.fromkeys(("ZeroInflatedPoisson", "ZeroInflatedNegativeBinomialP"), _inflated),
}
"""By the name of statsmodels' class."""
