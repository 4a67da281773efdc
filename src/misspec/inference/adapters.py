"""`from_statsmodels`: give an existing fit every procedure that it can support."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.data.rows import Sampling, select_rows
from misspec.data.table import as_table
from misspec.errors import EstimationError, MisspecError, SpecificationError, suggestion
from misspec.estimation.estimate import Estimate, estimate
from misspec.estimation.sums import total_loglik, total_terms
from misspec.inference.covariance import covariance
from misspec.inference.fit import Fit
from misspec.inference.hac import HAC
from misspec.models.base import Bound
from misspec.models.converted.black_box import BlackBox
from misspec.models.converted.translation import Translation, plain_names, translate
from misspec.models.regression import FormulaModel
from misspec.models.terms import Terms

AGREEMENT = 1e-6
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
    table, sampling = _sampling(result.model, cluster)
    with np.errstate(all="ignore"):
        translation = translate(result)
        if translation is None:
            bound, start, data = _as_black_box(result, table, sampling)
        else:
            bound, start, data = _as_regression(result.model, translation, table, sampling)
    try:
        found = estimate(bound.model, bound.sample, start)
    except EstimationError:
        if translation is None:
            raise
        found = estimate(bound.model, bound.sample)  # a search that begins at infinity cannot see the drift
    notes = (*_notes(result, bound, start, found), *bound.notes)
    return Fit(found, covariance(found, cov), notes, data)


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


def _fitted_frame(model: Any) -> pd.DataFrame | None:
    """The rows of a formula's data that were fitted, if they can be told."""
    frame = getattr(model.data, "frame", None)
    if frame is None:
        return None
    with contextlib.suppress(ValueError, KeyError):
        frame = pd.DataFrame(frame)
        if len(frame) > len(model.endog):
            frame = frame.loc[model.data.row_labels]
        if len(frame) == len(model.endog):
            return frame
    return None


def _sampling(model: Any, cluster: Any) -> tuple[dict[str, Any], Sampling]:
    """The columns that hold the weights and clusters, and their roles."""
    weights = getattr(model, "var_weights", getattr(model, "weights", 1))
    given = {"weights": weights, "freq_weights": getattr(model, "freq_weights", 1)}
    table = {role: np.broadcast_to(v, len(model.endog)) for role, v in given.items() if np.any(v != 1)}
    sampling = Sampling(**{role: role for role in table})
    if cluster is None:
        return table, sampling
    names = [cluster] if isinstance(cluster, str) else cluster
    if isinstance(names, list | tuple) and len(names) <= 2 and all(isinstance(name, str) for name in names):
        frame = _fitted_frame(model)
        for name in names:
            if frame is None or name not in frame:
                hint = "Pass its values." if frame is None else suggestion(name, map(str, frame))
                raise SpecificationError(f"The fit's data have no column {name!r}. {hint}")
            table[name] = frame[name].to_numpy()
        return table, replace(sampling, cluster=list(names))
    ways = np.column_stack(cluster) if isinstance(cluster, tuple) else np.asarray(cluster)
    if ways.ndim not in (1, 2) or len(ways) != len(model.endog):
        raise SpecificationError(
            f"cluster must have a value for each of the {len(model.endog):,} rows that were fitted, but it "
            f"has shape {ways.shape}."
        )
    ids = {f"groups {way + 1}".removesuffix(" 1"): v for way, v in enumerate(ways.reshape(len(ways), -1).T)}
    return table | ids, replace(sampling, cluster=list(ids))


def _as_regression(
    model: Any, translation: Translation, table: dict[str, Any], sampling: Sampling
) -> tuple[Bound, Array, pd.DataFrame]:
    """With the user's own formula if it means the same here, so that effects are by original variable."""
    (response,) = plain_names([model.endog_names if isinstance(model.endog_names, str) else "y"])
    offsets: dict[str, Any] = {name: getattr(model, name, None) for name in ("offset", "exposure")}
    offsets = {name: np.broadcast_to(v, len(model.endog)) for name, v in offsets.items() if np.any(v)}
    sources = {name: np.exp(v) if name == "exposure" else v for name, v in offsets.items()}
    sources |= {} if translation.trials is None else {"trials": translation.trials}
    options: dict[str, Any] = {
        "offset": " + ".join(offsets).replace("exposure", "log(exposure)") or None,
        "trials": "trials" if "trials" in sources else None,
        "levels": translation.levels,
    }
    zero_part = f" | {_sum_of(translation.zero_part)}" if translation.zero_part else ""

    def attempt(left: str, terms: str, frame: pd.DataFrame) -> tuple[Bound, Array, pd.DataFrame]:
        data = frame.assign(**{**translation.zero_part, **table, **sources, response: translation.response})
        formula = f"{left} ~ {terms}{zero_part}"
        bound = FormulaModel(formula, translation.family, **options).bind(data, sampling)
        if set(bound.model.names) != set(translation.params):
            raise _disagreement()
        start = np.linalg.solve(bound.model.basis, [translation.params[name] for name in bound.model.names])
        _require_agreement(bound, start, translation.logliks)
        return bound, start, data

    formula, frame = getattr(model, "formula", None), _fitted_frame(model)
    if isinstance(formula, str) and frame is not None:
        own, _, terms = map(str.strip, formula.partition("~"))
        is_plain = translation.trials is None and translation.levels is None
        for left in dict.fromkeys([own] * is_plain + [_quoted(response)]):  # so that compare can see a log(y)
            with contextlib.suppress(MisspecError):
                return attempt(left, terms, frame)
    columns = dict(zip(translation.terms, model.exog.T, strict=True))
    terms = _sum_of(columns, has_cutpoints=translation.family == "ordered_logit")
    return attempt(_quoted(response), terms, pd.DataFrame(columns, model.data.row_labels))


def _sum_of(columns: Any, has_cutpoints: bool = False) -> str:
    has_intercept = "Intercept" in columns and (columns["Intercept"] == 1).all()
    terms = [_quoted(name) for name in columns if name != "Intercept" or not has_intercept]
    return " + ".join(terms if has_intercept or has_cutpoints else ["0", *terms]) or "1"


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def _require_agreement(bound: Bound, theta: Array, expected: Array) -> None:
    def gap(terms: Terms, block: Block) -> tuple[float, float]:
        return np.abs(terms.loglik[0] - expected[block.rows]).sum(), np.abs(expected[block.rows]).sum()

    difference, size = total_terms(bound.model, bound.sample, theta[None], gap, order=0)
    if not difference <= AGREEMENT * (size + bound.sample.n_rows):
        raise _disagreement()


def _disagreement() -> SpecificationError:
    return SpecificationError(
        "The log-likelihood of the converted model does not agree with the one that statsmodels reports, so "
        "the model has something that cannot be converted, such as a penalty. Write it as an ms.Likelihood."
    )


def _as_black_box(result: Any, table: dict[str, Any], sampling: Sampling) -> tuple[Bound, Array, None]:
    model, params, name = result.model, np.asarray(result.params, dtype=float), type(result.model).__name__
    try:
        each = np.asarray(model.loglikeobs(params))
    except (AttributeError, NotImplementedError, RecursionError):
        each = np.empty(0)
    is_series = any(kind.__module__.startswith("statsmodels.tsa") for kind in type(model).__mro__)
    if each.shape != (len(model.endog),) or is_series:
        raise SpecificationError(
            f"{name} does not give a log-likelihood for each independent row, which robust errors need. "
            "Define its loglikeobs method, or write the model as an ms.Likelihood."
        )
    with warnings.catch_warnings(action="ignore"):
        reported = result.llf
    if not abs(each.sum() - reported) <= AGREEMENT * np.abs(each).sum():
        raise _disagreement()
    names = tuple(map(str, getattr(result.params, "index", model.exog_names or ())))
    names = names if len(set(names)) == len(params) else tuple(f"par{j}" for j in range(len(params)))
    response = model.endog_names if isinstance(model.endog_names, str) else "y"
    rows = select_rows(as_table({**table, response: model.endog}), [response], Sampling(sampling.cluster))
    sample = replace(rows.with_columns(rows.columns), index=model.data.row_labels)
    lineage = {kind.__name__ for kind in type(model).__mro__}
    is_discrete = True if lineage & {"DiscreteModel", "OrderedModel"} else None
    black_box = BlackBox.around(model, is_discrete, names, params, sample.table)
    return Bound(black_box, sample, rows.notes), black_box.start(sample), None


def _notes(result: Any, bound: Bound, start: Array, found: Estimate) -> Iterator[str]:
    how = "numerical derivatives of its" if isinstance(bound.model, BlackBox) else "the same"
    yield f"Converted from statsmodels' {type(result.model).__name__}, with {how} log-likelihood."
    if bound.sample.weight_name:
        yield (
            "The weights are taken as sampling weights. That leaves the coefficients and their robust errors "
            "as they were, but not the log-likelihood."
        )
    if not found.boundary and not isinstance(bound.model, BlackBox):
        is_scale = np.isin(bound.model.names, ("log_sigma", "log_shape"))  # theirs is a moment estimate
        start = np.where(is_scale, found.theta, start)
    if (gain := found.loglik - total_loglik(bound.model, bound.sample, start[None])[0]) > NOTICEABLE_GAIN:
        yield f"statsmodels had stopped short of the maximum, by {gain:.3g} in log-likelihood."
