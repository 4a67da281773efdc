"""Join a statsmodels result to its data as a model, once the two log-likelihoods are seen to agree."""

import contextlib
import itertools
import keyword
import re
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.tolerances import CONVERSION_AGREEMENT, RECOMPUTED_ROUNDING
from misspec.errors import MisspecError, SpecificationError
from misspec.io.data import as_table
from misspec.io.rows import SamplingColumns, select_rows
from misspec.models.call import Call
from misspec.models.regression import FormulaModel
from misspec.models.specification import Bound
from misspec.models.statsmodels.clusters import Ids
from misspec.models.statsmodels.numerical import NumericalModel
from misspec.models.statsmodels.rows import FittedRows, column_holding, is_same
from misspec.models.statsmodels.translation import Translation, plain_names, translate

BY_COLUMN = (
    "The formula does not give the same design here, or its data have changed since the fit. So in "
    "predictions and effects, each column of statsmodels' design is a variable of its own."
)
"""The note for a formula that could not be kept."""


class Conversion(NamedTuple):
    bound: Bound
    start: Array
    """The result's estimate, as theta."""
    data: pd.DataFrame | None
    """The table that a regression was bound to. A numerical model has none."""
    call: Call | None = None
    """What fits the regression to that table, if it is in the user's own variables."""

    @property
    def is_numerical(self) -> bool:
        return isinstance(self.bound.model, NumericalModel)

    def start_with_scale_of(self, theta: Array) -> Array:
        """statsmodels estimates a regression's scale by moments, and so does not maximise over it."""
        if self.is_numerical:
            return self.start
        return np.where(np.isin(self.bound.model.names, ("log_sigma", "log_shape")), theta, self.start)


def convert(result: Any, rows: FittedRows, clusters: Ids) -> Conversion:
    """As a regression if some family is this model, and else with numerical derivatives."""
    with np.errstate(all="ignore"):
        if (translation := translate(result)) is None:
            return _as_numerical_model(result, rows, clusters)
        return _as_regression(result.model, translation, rows, clusters)


def _as_regression(model: Any, translation: Translation, rows: FittedRows, clusters: Ids) -> Conversion:
    """With the user's own formula if it means the same here, so that effects are by original variable."""
    (response,) = plain_names([_response_name(model)])

    def attempt(left: str, terms: str, data: pd.DataFrame) -> Conversion:
        zero_part = {_add(data, name, values): values for name, values in translation.zero_part.items()}
        params = dict(translation.params)
        for old, new in zip(translation.zero_part, zero_part, strict=True):
            params[f"zero:{new}"] = params.pop(f"zero:{old}")
        text = f"{left} ~ {terms}" + (f" | {_sum_of(zero_part)}" if zero_part else "")
        options = {
            "offset": _offset(model, data),
            "trials": None if translation.trials is None else _column_for(data, "trials", translation.trials),
            "levels": translation.levels,
        }
        sampling: dict[str, Any] = {
            "cluster": _cluster_names(data, clusters) or None,
            **_weight_names(model, data),
        }
        bound = FormulaModel(text, translation.family, **options).bind(data, SamplingColumns(**sampling))
        params = _without_dropped_columns(params, bound.model)
        if set(bound.model.names) != set(params):
            raise _disagreement()
        start = np.linalg.solve(bound.model.basis, [params[name] for name in bound.model.names])
        _require_agreement(bound, start, translation.logliks)
        return Conversion(
            bound, start, data, Call(text, translation.family, {}).with_keywords(**options, **sampling)
        )

    formula = getattr(model, "formula", None)
    if isinstance(formula, str) and rows.source is not None:
        own, _, terms = map(str.strip, formula.partition("~"))
        variables = _with_own_levels(rows.variables(), terms)
        if translation.trials is None and translation.levels is None:
            with contextlib.suppress(MisspecError):  # so that compare can see a log(y)
                return attempt(own, terms, variables.copy())
        data = variables.drop(columns=own, errors="ignore")
        with contextlib.suppress(MisspecError):
            return attempt(_quoted(_add(data, response, translation.response)), terms, data)

    columns = dict(zip(translation.terms, model.exog.T, strict=True))
    terms = _sum_of(columns, has_cutpoints=translation.family == "ordered_logit")
    data = pd.DataFrame(columns, rows.labels)
    conversion = attempt(_quoted(_add(data, response, translation.response)), terms, data)
    if formula is None:
        return conversion
    bound = replace(conversion.bound, notes=(BY_COLUMN, *conversion.bound.notes))
    return conversion._replace(bound=bound, call=None)


def _without_dropped_columns(params: dict[str, float], model: Any) -> dict[str, float]:
    """statsmodels spreads an effect over redundant columns. This moves it to those that are kept."""
    for prefix, part in model.family.parts:
        for redundancy in (each for each in model.encoder.redundancies if each.part == part):
            names = [prefix + name for name in redundancy.design.names]
            if not set(names) <= set(params):
                raise _disagreement()
            values, relations = np.array([params.pop(name) for name in names]), redundancy.relations
            is_dropped = np.isin(redundancy.design.names, redundancy.dropped)
            values -= relations @ np.linalg.solve(relations[is_dropped], values[is_dropped])
            params.update(itertools.compress(zip(names, values, strict=True), ~is_dropped))
    return params


def _with_own_levels(data: pd.DataFrame, terms: str) -> pd.DataFrame:
    """statsmodels takes any text for labels, and names the level 2.0 of a float as it prints."""
    for name in data.columns.intersection(pd.Index(re.findall(r"\w+", terms))):
        is_coded = pd.api.types.is_float_dtype(data[name]) and re.search(rf"\bC\({name}[,)]", terms)
        if is_coded or pd.api.types.infer_dtype(data[name]) == "string":
            data[name] = data[name].astype("category")
    return data


def _response_name(model: Any) -> str:
    return model.endog_names if isinstance(model.endog_names, str) else "y"


def _add(data: pd.DataFrame, name: str, values: Any) -> str:
    """Put values in the data, under another name if a different column has this one."""
    while name in data and not is_same(data[name], values):
        name += "_"
    if name not in data:
        data[name] = values
    return name


def _column_for(data: pd.DataFrame, role: str, values: Any, tolerance: float = 0.0) -> str:
    """The user's column that holds these values, or a new one that no column of theirs can be taken for."""
    if role in data and is_same(data[role], values, tolerance):
        return role
    name = column_holding(data, values, tolerance)
    is_usable = isinstance(name, str) and plain_names([name]) == (name,)
    return name if is_usable else _add(data, f"statsmodels_{role}", values)


def _offset(model: Any, data: pd.DataFrame) -> str | None:
    terms = []
    for role in ("offset", "exposure"):  # statsmodels keeps the log of an exposure
        if np.any(values := getattr(model, role, 0.0)):
            values = np.broadcast_to(values, len(data))
            if role == "exposure" or column_holding(data, np.exp(values), RECOMPUTED_ROUNDING) is not None:
                terms.append(f"log({_quoted(_column_for(data, role, np.exp(values), RECOMPUTED_ROUNDING))})")
            else:
                terms.append(_quoted(_column_for(data, role, values)))
    return " + ".join(terms) or None


def _weight_names(model: Any, data: pd.DataFrame) -> dict[str, str]:
    given = {
        "weights": getattr(model, "var_weights", getattr(model, "weights", 1)),
        "freq_weights": getattr(model, "freq_weights", 1),
    }
    return {
        role: _column_for(data, role, np.broadcast_to(values, len(data)))
        for role, values in given.items()
        if np.any(values != 1)
    }


def _cluster_names(data: pd.DataFrame, clusters: Ids) -> list[str] | None:
    names = []
    for ids in clusters:
        name = ids.name if isinstance(ids.name, str) else "groups"
        is_there = name in data and ids.set_axis(data.index).equals(data[name])
        names.append(name if is_there else _add(data, name, ids.array))
    return names or None


def _sum_of(columns: Any, has_cutpoints: bool = False) -> str:
    has_intercept = "Intercept" in columns and (columns["Intercept"] == 1).all()
    terms = [_quoted(name) for name in columns if name != "Intercept" or not has_intercept]
    return " + ".join(terms if has_intercept or has_cutpoints else ["0", *terms]) or "1"


def _quoted(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def _require_agreement(bound: Bound, theta: Array, expected: Array) -> None:
    def gap(block: Block) -> tuple[float, float]:
        loglik = bound.model.evaluate(theta[None], block, 0).loglik[0]
        return np.abs(loglik - expected[block.rows]).sum(), np.abs(expected[block.rows]).sum()

    difference, size = bound.sample.total(gap, bound.model.hints.rows_for(1))
    if not difference <= CONVERSION_AGREEMENT * (size + bound.sample.n_rows):
        raise _disagreement()


def _disagreement() -> SpecificationError:
    return SpecificationError(
        "The log-likelihood of the converted model does not agree with the one that statsmodels reports, so "
        "the model has something that cannot be converted, such as a penalty. Write it as an ms.Likelihood."
    )


def _as_numerical_model(result: Any, fitted: FittedRows, clusters: Ids) -> Conversion:
    model, params, name = result.model, np.asarray(result.params, dtype=float), type(result.model).__name__
    try:
        each = np.asarray(model.loglikeobs(params))
    except AttributeError, NotImplementedError, RecursionError:
        each = np.empty(0)
    is_series = any(kind.__module__.startswith("statsmodels.tsa") for kind in type(model).__mro__)
    if each.shape != (len(model.endog),) or is_series:
        remedy = "Define its loglikeobs method, or write the model as an ms.Likelihood."
        if hasattr(model, "cov_struct"):
            remedy = "Fit it as a GLM, and pass its groups as cluster."
        raise SpecificationError(
            f"{name} does not give a log-likelihood for each independent row, which robust errors need. "
            f"{remedy}"
        )
    with warnings.catch_warnings(action="ignore"):
        reported = result.llf
    if not abs(each.sum() - reported) <= CONVERSION_AGREEMENT * np.abs(each).sum():
        raise _disagreement()
    names = tuple(map(str, getattr(result.params, "index", model.exog_names or ())))
    names = names if len(set(names)) == len(params) else tuple(f"par{j}" for j in range(len(params)))
    response = _response_name(model)
    ids = pd.DataFrame({response: np.nan}, range(len(each)))  # which keeps that name for the response
    sampling = SamplingColumns(_cluster_names(ids, clusters))
    rows = select_rows(as_table({**ids, response: model.endog}), [response], sampling)
    sample = replace(rows.with_columns(rows.columns), index=fitted.labels)
    lineage = {kind.__name__ for kind in type(model).__mro__}
    is_discrete = True if lineage & {"DiscreteModel", "OrderedModel"} else None
    numerical = NumericalModel.around(model, is_discrete, names, params, sample.table)
    return Conversion(Bound(numerical, sample, rows.notes), numerical.start(sample), None)
