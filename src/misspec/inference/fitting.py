"""`fit`: from a model and data to estimates with valid standard errors."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, overload

import pandas as pd

from misspec.core.arrays import Seed
from misspec.core.capabilities import HasUserFunctions
from misspec.core.executors import using
from misspec.core.threads import serial_blas
from misspec.errors import SpecificationError, listing, require_choice, spelt
from misspec.estimation.estimate import Estimate
from misspec.estimation.multistart import Starts, from_starts
from misspec.formula.random_terms import split_random_terms
from misspec.inference.covariance.estimators import covariance
from misspec.inference.covariance.hac import HAC, with_periods
from misspec.inference.fit import Fit
from misspec.inference.groups import fit_groups
from misspec.inference.stack import Stack
from misspec.io.read_options import with_options
from misspec.io.rows import SamplingColumns
from misspec.io.survey import missing_strata_notes, missing_weights_notes
from misspec.io.table import Notes
from misspec.models.call import Call
from misspec.models.families import FAMILIES, built_in
from misspec.models.families.family import Family
from misspec.models.regression import FormulaModel
from misspec.models.specification import Specification
lazy from misspec.models.absorbed.specification import AbsorbingModel
lazy from misspec.models.hierarchical.specification import HierarchicalFormula

WIDE_MODEL_PARAMETERS = 500
"""From this many parameters on, BLAS keeps its own threads."""


@overload
def fit(
    model: str | Specification, data: Any, family: Any = None, *, by: None = None, **options: Any
) -> Fit: ...
@overload
def fit(
    model: str | Specification, data: Any, family: Any = None, *, by: str | Sequence[str], **options: Any
) -> Stack: ...


def fit(
    model: str | Specification,
    data: Any,
    family: str | Family | None = None,
    *,
    cov: str | HAC = "jackknife",
    cluster: Any = None,
    weights: Any = None,
    freq_weights: Any = None,
    strata: Any = None,
    fpc: Any = None,
    subset: Any = None,
    by: str | Sequence[str] | None = None,
    skip_failed: bool = False,
    offset: str | None = None,
    dispersion: str | None = None,
    absorb: str | Sequence[str] | None = None,
    correct_bias: bool = True,
    sheet: str | int | None = None,
    encoding: str | None = None,
    starts: Starts | None = None,
    rng: Seed = 0,
    executor: Any = None,
    **options: Any,
) -> Fit | Stack:
    """Fit a model by maximum likelihood, with standard errors that stay valid if it is wrong.

    Parameters
    ----------
    model
        A formula such as "y ~ x + C(g)" or "y ~ x + (1 | subject)", a `Likelihood` or a `SequenceModel`.
    data
        A pandas, polars, Arrow or Dask table, a dict of arrays, or a path. A folder, a pattern, a list of
        files or a very large file is streamed.
    family
        For a formula, the distribution of the response, such as "poisson".
    cov
        "jackknife", "sandwich", "hc1", "hc2", "hc3", `HAC()` for a time series, or the classical "hessian"
        or "opg".
    cluster
        The column, or two columns, within whose values rows may be dependent.
    weights
        Sampling weights, whose scale does not matter.
    freq_weights
        How many times each row occurs.
    strata
        The strata of a survey. Its primary sampling units (PSUs) are the clusters, whose ids need differ only
        within a stratum, or else the rows.
    fpc
        For PSUs drawn without replacement, how many each stratum's population has, or the fraction drawn.
    subset
        The rows to fit: a condition such as "age >= 18", or a boolean column or array. The other rows still
        count in a survey's design.
    by
        Fit each value of this column, or each combination of several, and return the `Stack` of those fits.
    skip_failed
        With `by`, go on without the groups that have no fit. The stack lists them in `failed`.
    offset
        A column or expression, such as "log(t)", that is added to the linear predictor.
    dispersion
        Terms such as "x + C(g)" on which the family's dispersion parameter depends. For `log_sigma`, their
        coefficients are named `log_sigma:Intercept`, `log_sigma:x` and so on.
    absorb
        Factors whose fixed effects are fitted but not shown, such as ["firm", "country:year"]. A term such as
        "state[year]" gives each level a slope as well. There is no limit on levels.
    correct_bias
        Whether to remove the bias that absorbed effects leave in dispersions, and in the slopes of families
        other than the gaussian and poisson.
    sheet
        In a workbook, the name of the sheet to read, or its number counting from 1.
    encoding
        That of a text file, such as "cp1251", where it is neither Unicode nor Western European.
    starts, rng
        For a likelihood with several maxima, how many starts to try, or a list of dicts of start values.
        The fit is the highest maximum found, and its `maxima` lists them all. `rng` seeds the random starts.
    executor
        A Dask client or `concurrent.futures` executor. The fit keeps it for later tests and resampling.
    **options
        The family's own, such as `success`, `trials`, `event`, `entry`, `left`, `right` and `levels`, or
        the `columns` of a `Family`. The name of any auxiliary parameter gives it terms, as `dispersion` does.

    Returns
    -------
    Fit or Stack
        The estimates and their covariance; with `by`, those of every group.

    References
    ----------
    White, H. (1982). Maximum likelihood estimation of misspecified models. Econometrica, 50, 1-25.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp", "examples/randhie.csv", "negbin", dispersion="idp")
    >>> fit.names
    ('Intercept', 'idp', 'log_alpha:Intercept', 'log_alpha:idp')
    """
    family = family.frozen() if isinstance(family, Family) else family  # the call keeps it too
    call = _call(locals())
    specification = _specification(model, family, {"offset": offset, "dispersion": dispersion, **options})
    if absorb is not None:
        specification = AbsorbingModel(specification, absorb, correct_bias)
    if skip_failed and by is None:
        raise SpecificationError(f"{spelt('skip_failed')} is for groups. Add {spelt('by')}, or remove it.")
    data = with_options(data, sheet, encoding)
    with using(executor), serial_blas:
        columns = SamplingColumns(cluster, weights, freq_weights, by, strata=strata, fpc=fpc, subset=subset)
        bound = specification.bind(data, columns)
    notes = (*bound.notes, *missing_strata_notes(bound.sample), *missing_weights_notes(bound.sample.sampling))
    bound = replace(bound, sample=bound.sample.on(executor).with_sampling(by=by), notes=notes)
    choice = with_periods(cov, data, bound.model, bound.sample)

    def finish(found: Estimate, maxima: pd.DataFrame | None, call: Call | None, notes: Notes = ()) -> Fit:
        sample = found.sample
        if isinstance(found.model, HasUserFunctions):
            found.model.probe_functions(found.theta, sample)
        fitted = Fit(found, covariance(found, choice), notes, data, maxima, call)
        sample.while_readable(lambda: (fitted.tic, fitted.pvalues, fitted.notes))  # what printing needs
        return fitted

    # Once woken, BLAS's own threads spin against ours. They pay only in factorising a wide model's matrices.
    with serial_blas if len(bound.model.names) < WIDE_MODEL_PARAMETERS else nullcontext():
        if by is not None:
            return fit_groups(bound, call, finish, starts, rng, skip_failed)
        return finish(*from_starts(bound.model, bound.sample, starts, rng), call, bound.notes)


KEYWORDS = tuple(name for name in inspect.signature(fit).parameters if name != "options")
"""Those of `fit` that belong to no family."""


def _call(arguments: dict[str, Any]) -> Call | None:
    """It has every keyword that was given, but for those that the fit's data and sample keep."""
    if not isinstance(arguments["model"], str):
        return None
    given = {
        name: arguments[name]
        for name, default in (fit.__kwdefaults__ or {}).items()
        if name not in ("sheet", "encoding", "executor")
        and not (type(arguments[name]) is type(default) and arguments[name] == default)
    }
    return Call(arguments["model"], arguments["family"], given).with_keywords(**arguments["options"])


def _specification(model: Any, family: Any, options: dict[str, Any]) -> Specification:
    _check_keywords(family, options)
    if isinstance(model, str):
        kind = HierarchicalFormula if split_random_terms(model)[1] else FormulaModel
        return kind(model, family, **options)
    if not isinstance(model, Specification):
        raise SpecificationError(
            "The model must be a formula, a Likelihood or a SequenceModel, but it is a "
            f"{type(model).__name__}. The model comes first and the data second."
        )
    if given := [name for name, value in {"family": family, **options}.items() if value is not None]:
        raise SpecificationError(
            f"Only a formula takes {listing(given)}. Write it into the likelihood instead."
        )
    return model


def _check_keywords(family: Any, options: dict[str, Any]) -> None:
    """Refuse those that no family takes. Whether this one takes the rest is for the regression to say."""
    known = built_in(family) if isinstance(family, str) and family in FAMILIES else family
    own = known.options if isinstance(known, Family) else ()
    if own and (taken := set(known.columns) & set(KEYWORDS)):
        raise SpecificationError(f"fit has its own use for {listing(taken)}. Rename the family's column.")
    for name in options:
        if name not in (*KEYWORDS, *own):
            others = [option for each in FAMILIES for option in built_in(each).options]
            require_choice("option", name, [*own, *others, *KEYWORDS])
