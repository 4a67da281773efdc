"""`from_statsmodels`: give an existing fit every procedure that it can support."""

from collections.abc import Iterator
from typing import Any

from misspec.errors import EstimationError, SpecificationError
from misspec.estimation.estimate import Estimate, estimate
from misspec.estimation.sums import total_loglik
from misspec.inference.covariance import covariance
from misspec.inference.fit import Fit
from misspec.inference.hac import HAC
from misspec.models.converted.binding import Conversion, convert

NOTICEABLE_GAIN = 1e-3
"""In log-likelihood: the estimates move by about 0.05 standard errors."""


def from_statsmodels(result: Any, *, cov: str | HAC | None = None, cluster: Any = None) -> Fit:
    """A statsmodels fit as a `Fit`, once the two log-likelihoods are seen to agree.

    It keeps the result's rows, offset, weights, clusters and HAC lags, and finishes the maximisation.

    Parameters
    ----------
    result
        What `fit()` returned for OLS, WLS, GLM, a discrete model, or any model with `loglikeobs`.
    cov
        As in `fit`. By default it is the jackknife, or HAC if the result used that.
    cluster
        A column of the formula's data, or an array with a value for each row that was fitted.
    """
    _require_plain_likelihood(result)
    cov, cluster = _dependence(result, cov, cluster)
    conversion = convert(result, cluster)
    bound = conversion.bound
    try:
        found = estimate(bound.model, bound.sample, conversion.start)
    except EstimationError:
        if conversion.is_black_box:
            raise
        found = estimate(bound.model, bound.sample)  # a search that begins at infinity cannot see the drift
    notes = (*_notes(result, conversion, found), *bound.notes)
    return Fit(found, covariance(found, cov), notes, conversion.data)


def _require_plain_likelihood(result: Any) -> None:
    lineage = {kind.__name__ for kind in type(getattr(result, "_results", result)).__mro__}
    if not hasattr(result, "model") or not hasattr(result, "params") or isinstance(result, Fit):
        raise SpecificationError(
            "from_statsmodels needs the result of a statsmodels model's fit(), not a "
            f"{type(result).__name__}."
        )
    is_penalised = any(name.startswith(("L1", "Regularized")) for name in lineage)
    if is_penalised or hasattr(result.model, "penal") or getattr(result, "regularized", False):
        raise SpecificationError(
            "This fit is penalised, so it is not a maximum of the likelihood and these errors and tests "
            "would not be valid. Fit the model without a penalty."
        )
    if hasattr(result, "constraints") or hasattr(result, "keep_index"):
        raise SpecificationError(
            "This fit is constrained. Convert the fit without constraints, and test them with ms.wald."
        )
    if result.model.endog is None:
        raise SpecificationError("The result's data were removed. Fit it again, without remove_data().")


def _dependence(result: Any, cov: str | HAC | None, cluster: Any) -> tuple[str | HAC, Any]:
    """Dependence between rows that the result allowed for is never dropped unasked."""
    kind, options = str(getattr(result, "cov_type", "")).lower(), getattr(result, "cov_kwds", None) or {}
    if kind == "cluster" and cluster is None:
        return cov or "jackknife", options["groups"]
    if kind == "hac" and cov is None and cluster is None:
        return HAC(options["maxlags"]), None
    if kind.startswith(("hac-", "nw-")) and cov is None and cluster is None:
        raise SpecificationError(f"There is no covariance like {kind!r} here. Pass cluster or cov instead.")
    return cov or "jackknife", cluster


def _notes(result: Any, conversion: Conversion, found: Estimate) -> Iterator[str]:
    bound = conversion.bound
    how = "numerical derivatives of its" if conversion.is_black_box else "the same"
    yield f"Converted from statsmodels' {type(result.model).__name__}, with {how} log-likelihood."
    if bound.sample.weight_name:
        yield (
            "The weights are taken as sampling weights. That leaves the coefficients and their robust errors "
            "as they were, but not the log-likelihood."
        )
    start = conversion.start if found.boundary else conversion.start_with_scale_of(found.theta)
    if (gain := found.loglik - total_loglik(bound.model, bound.sample, start[None])[0]) > NOTICEABLE_GAIN:
        yield f"statsmodels had stopped short of the maximum, by {gain:.3g} in log-likelihood."
