"""Join a statsmodels result to its data as a model, once the two log-likelihoods are seen to agree."""

import contextlib
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.data.rows import Sampling, select_rows
from misspec.data.table import as_table
from misspec.errors import MisspecError, SpecificationError, suggestion
from misspec.models.base import Bound
from misspec.models.converted.black_box import BlackBox
from misspec.models.converted.translation import Translation, plain_names, translate
from misspec.models.regression import FormulaModel

AGREEMENT = 1e-6


class Conversion(NamedTuple):
    bound: Bound
    start: Array
    """The result's estimate, as theta."""
    data: pd.DataFrame | None
    """The table that a regression was bound to. A black box has none."""

    @property
    def is_black_box(self) -> bool:
        return isinstance(self.bound.model, BlackBox)

    def start_with_scale_of(self, theta: Array) -> Array:
        """statsmodels estimates a regression's scale by moments, and so does not maximise over it."""
        if self.is_black_box:
            return self.start
        return np.where(np.isin(self.bound.model.names, ("log_sigma", "log_shape")), theta, self.start)


def convert(result: Any, cluster: Any) -> Conversion:
    """As a regression if some family is this model, and else as a black box."""
    table, sampling = _sampling(result.model, cluster)
    with np.errstate(all="ignore"):
        if (translation := translate(result)) is None:
            return _as_black_box(result, table, sampling)
        return _as_regression(result.model, translation, table, sampling)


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
) -> Conversion:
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

    def attempt(left: str, terms: str, frame: pd.DataFrame) -> Conversion:
        data = frame.assign(**{**translation.zero_part, **table, **sources, response: translation.response})
        formula = f"{left} ~ {terms}{zero_part}"
        bound = FormulaModel(formula, translation.family, **options).bind(data, sampling)
        if set(bound.model.names) != set(translation.params):
            raise _disagreement()
        start = np.linalg.solve(bound.model.basis, [translation.params[name] for name in bound.model.names])
        _require_agreement(bound, start, translation.logliks)
        return Conversion(bound, start, data)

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
    def gap(block: Block) -> tuple[float, float]:
        loglik = bound.model.evaluate(theta[None], block, 0).loglik[0]
        return np.abs(loglik - expected[block.rows]).sum(), np.abs(expected[block.rows]).sum()

    difference, size = bound.sample.total(gap, bound.model.rows_for(1))
    if not difference <= AGREEMENT * (size + bound.sample.n_rows):
        raise _disagreement()


def _disagreement() -> SpecificationError:
    return SpecificationError(
        "The log-likelihood of the converted model does not agree with the one that statsmodels reports, so "
        "the model has something that cannot be converted, such as a penalty. Write it as an ms.Likelihood."
    )


def _as_black_box(result: Any, table: dict[str, Any], sampling: Sampling) -> Conversion:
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
    return Conversion(Bound(black_box, sample, rows.notes), black_box.start(sample), None)
