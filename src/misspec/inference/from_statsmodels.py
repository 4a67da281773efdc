"""`from_statsmodels`: give an existing fit every procedure that it can support."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.tolerances import NOTICEABLE_GAIN
from misspec.errors import EstimationError, SpecificationError
from misspec.estimation.estimate import Estimate, estimate
from misspec.estimation.sums import total_loglik
from misspec.inference.covariance.estimators import covariance
from misspec.inference.covariance.hac import HAC, with_periods
from misspec.inference.fit import Fit
from misspec.models.statsmodels.binding import Conversion, convert
from misspec.models.statsmodels.clusters import given_clusters, kept_clusters
from misspec.models.statsmodels.rows import FittedRows

INDEPENDENT = ("nonrobust", "hc0", "hc1", "hc2", "hc3", "fixed scale", "fixed_scale")
"""statsmodels' covariance types for independent rows, in lower case."""
CLUSTERED = ("cluster", "cluster-crv3", "cluster-jk")
"""Its types for one-way or two-way clusters."""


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
        A column of the formula's data, a Series, which is matched to the rows by label, or an array in
        the order of the fitted rows. A list of two gives two-way clusters.

    Returns
    -------
    Fit
        Its `notes` say how it was converted.

    Notes
    -----
    The log-likelihoods must agree to a relative 1e-6. These models become families:

    - `OLS`, `WLS`, `Logit`, `Probit`, `Poisson`, `MNLogit`, and `OrderedModel` with the logit link;
    - `NegativeBinomial` and `NegativeBinomialP` in the NB2 form;
    - `ZeroInflatedPoisson` and `ZeroInflatedNegativeBinomialP` with logit inflation;
    - `HurdleCountModel` with its Poisson hurdle, whose `zero:` terms then have the cloglog link;
    - a Gaussian, Gamma, InverseGaussian, Binomial, Poisson or NegativeBinomial `GLM`, with a log, power,
      logit, probit, Cauchy, log-log, complementary log-log or complementary log link.

    `GenericLikelihoodModel` and other models with `loglikeobs` may have 200 million rows, divided by the
    squared number of parameters. `fit_regularized`, `fit_constrained`, `GLMGam`, a Tweedie `GLM` and a link
    of your own are refused. So are fractions in `Logit` or `Probit`, for which use a Binomial `GLM`.

    `WLS` weights and `var_weights` become sampling weights, so the log-likelihood differs. A `cov_type` of
    "cluster", "cluster-crv3" or "cluster-jk" keeps its clusters. A Bartlett "HAC", "hac-groupsum" or
    "hac-panel" keeps its lags, and dropped rows leave no gaps unless `cov` gives a `time`. "nonrobust",
    "fixed scale" and "HC0" to "HC3" become the jackknife, and any other is refused unless `cov` or `cluster`
    replaces it.

    Effects are by original variable if the result has a formula that means the same here, and else by column
    of the design. An offset, exposure, trials or weights go by the column that has their values, which new
    rows must have. If there is none, the name is `statsmodels_offset`, `statsmodels_exposure`,
    `statsmodels_trials` or `statsmodels_weights`.

    The data may have been sorted, extended or edited since the fit, as rows are found by label or by value.
    If they cannot be, pass `cluster` as an array in the fitted order. Once rows have moved, a Series or array
    is refused unless it makes the same clusters as a column of the data. So is a Series whose index may have
    been reset, and a result whose `groups` were in another order than its rows.

    Examples
    --------
    >>> import misspec as ms
    >>> import pandas as pd
    >>> import statsmodels.formula.api as smf
    >>> result = smf.poisson("mdvis ~ idp", pd.read_csv("examples/randhie.csv")).fit(disp=False)
    >>> ms.from_statsmodels(result).se.round(3).to_dict()
    {'Intercept': 0.013, 'idp': 0.026}
    """
    _require_plain_likelihood(result)
    kind = str(getattr(result, "cov_type", "nonrobust")).lower()
    rows = FittedRows.of(result.model)
    if cluster is not None:
        clusters = given_clusters(cluster, rows)
    else:
        clusters = kept_clusters(result.cov_kwds["groups"], rows) if kind in CLUSTERED else []
    conversion = convert(result, rows, clusters)
    bound = conversion.bound
    notes = bound.notes
    if isinstance(cov, HAC) and cov.time is not None:
        cov = replace(cov, time=given_clusters([cov.time], rows)[0].array)
    if kind not in (*INDEPENDENT, *CLUSTERED):
        if cov is None and cluster is None:
            cov = _serial_covariance(result, kind, len(rows))
        else:
            notes = (f"The result's {result.cov_type} covariance is replaced, as asked.", *notes)
    try:
        found = estimate(bound.model, bound.sample, conversion.start)
    except EstimationError:
        if conversion.is_numerical:
            raise
        found = estimate(bound.model, bound.sample)  # a search that begins at infinity cannot see the drift
    notes = (*_notes(result, conversion, found), *notes)
    choice = with_periods(cov or "jackknife", conversion.data, found.model, found.sample)
    call = conversion.call and conversion.call.with_keywords(cov=cov)
    return Fit(found, covariance(found, choice), notes, conversion.data, call=call)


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


def _serial_covariance(result: Any, kind: str, n_rows: int) -> HAC:
    """Dependence between rows that the result allowed for is kept or refused, and never dropped unasked."""
    if kind not in ("hac", "hac-panel", "hac-groupsum"):
        raise SpecificationError(
            f"There is no covariance like {result.cov_type!r} here. Pass cluster or cov, to say how the rows "
            "depend on each other."
        )
    lags = result.cov_kwds["maxlags"]
    if lags is None:
        lags = int(4 * (n_rows / 100) ** (2 / 9))  # statsmodels' rule
    bartlett = 1 - np.arange(lags + 1) / (lags + 1)
    if not np.allclose(result.cov_kwds["weights_func"](lags)[: lags + 1], bartlett):
        raise SpecificationError(
            f"The result's HAC kernel is not Bartlett's, which is the only one here. Pass cov=ms.HAC({lags}) "
            "to use that."
        )
    if kind == "hac":
        return HAC(lags)
    time, groups = result.cov_kwds["time"], result.cov_kwds.get("groups")
    if kind == "hac-groupsum":
        return HAC(lags, time=np.asarray(time))
    # Each unit of a panel is a series of its own. Laid end to end, more than the lags apart, they are one.
    ids = np.asarray(time if groups is None else groups)
    begins = ids[1:] < ids[:-1] if groups is None else ids[1:] != ids[:-1]
    return HAC(lags, time=np.cumsum([0, *(1 + lags * begins)]))


def _notes(result: Any, conversion: Conversion, found: Estimate) -> Iterator[str]:
    bound = conversion.bound
    how = "numerical derivatives of its" if conversion.is_numerical else "the same"
    yield f"Converted from statsmodels' {type(result.model).__name__}, with {how} log-likelihood."
    if bound.sample.sampling.weights:
        yield (
            "The weights are taken as sampling weights. That leaves the coefficients and their robust errors "
            "as they were, but not the log-likelihood."
        )
    start = conversion.start if found.boundary else conversion.start_with_scale_of(found.theta)
    if (gain := found.loglik - total_loglik(bound.model, bound.sample, start[None])[0]) > NOTICEABLE_GAIN:
        yield f"statsmodels had stopped short of the maximum, by {gain:.3g} in log-likelihood."
