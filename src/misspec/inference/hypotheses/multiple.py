"""Wald tests across groups, and families of tests (Golden 1995, eqs. 21 and 22)."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from misspec.core.capabilities import HasDispersions, coefficients_of
from misspec.errors import SpecificationError, listing, suggestion
from misspec.inference.estimates import Estimates, require_estimates
from misspec.inference.hypotheses.wald import Hypothesis, HypothesisTest, wald
from misspec.inference.laws import adjust_pvalues, probability
from misspec.inference.stack import Stack
from misspec.result import Result


def between_groups(stack: Stack, parameters: str | Sequence[str] | None = None) -> HypothesisTest:
    """Test that parameters are the same in every group.

    Parameters
    ----------
    stack
        The result of `stack`, or of `fit` with `by`.
    parameters
        One name or several. By default they are all that the groups share, apart from a dispersion such as
        `log_sigma` and any that is on a bound in some group.

    Returns
    -------
    HypothesisTest

    References
    ----------
    Golden, R. M. (1995). Making correct statistical inferences using a wrong probability model. Journal of
    Mathematical Psychology, 39, 3-20, eq. 21.

    Examples
    --------
    >>> import misspec as ms
    >>> groups = ms.fit("mdvis ~ physlm + disea", "examples/randhie.csv", "poisson", by="idp")
    >>> round(ms.between_groups(groups, "disea").pvalue, 3)
    0.49
    """
    if not isinstance(stack, Stack):
        raise SpecificationError('between_groups takes the result of ms.stack or of ms.fit(..., by="group").')
    shared = [name for name in stack.parts[0].names if all(name in fit.names for fit in stack.parts)]
    if parameters is None:
        models = [fit.estimate.model for fit in stack.parts]
        left_out = {name for m in models if isinstance(m, HasDispersions) for name in m.dispersions}
        left_out |= {name for fit in stack.parts for name in itertools.compress(fit.names, fit.is_held)}
        parameters = [name for name in shared if name not in left_out]
    tested = [parameters] if isinstance(parameters, str) else list(parameters)
    if not tested:
        raise SpecificationError(
            "There is no parameter to compare: each must have the same name in all groups."
        )
    for name in tested:
        if name not in shared:
            raise SpecificationError(f"Not every group has a parameter {name!r}. {suggestion(name, shared)}")
    picks = np.split(np.eye(len(stack.names)), np.cumsum([len(fit.names) for fit in stack.parts])[:-1])
    first, *others = (
        rows[[fit.names.index(name) for name in tested]] for fit, rows in zip(stack.parts, picks, strict=True)
    )
    test = wald(stack, np.vstack([other - first for other in others]))
    hypothesis = f"the groups {listing(stack.fits)} have the same {listing(tested)}"
    return replace(test, method="Between-groups Wald test", hypothesis=hypothesis)


@dataclass(frozen=True, eq=False, repr=False)
class WaldFamily(Result):
    """Several tests, with the chance of any false rejection among them held to `alpha`."""

    tests: Mapping[str, HypothesisTest]
    method: str
    alpha: float
    table: pd.DataFrame
    """For each test: `statistic`, `df`, `pvalue`, `adjusted` and `rejected`."""

    view = "hypotheses"
    exported = ("method", "alpha", "table")


def wald_family(
    fit: Estimates,
    hypotheses: Sequence[Hypothesis] | Mapping[str, Hypothesis],
    *,
    method: str = "holm",
    alpha: float = 0.05,
) -> WaldFamily:
    """Test several hypotheses, each on its own, and control the chance of any false rejection.

    Parameters
    ----------
    fit
        A fit or a stack.
    hypotheses
        A list, or a dict that names them. Each is as for `wald`, or is a finished test.
    method
        "holm" or "bonferroni".
    alpha
        The chance of any false rejection.

    Returns
    -------
    WaldFamily
        Its `table` has each p-value, raw and adjusted.

    References
    ----------
    Holm, S. (1979). A simple sequentially rejective multiple test procedure. Scandinavian Journal of
    Statistics, 6, 65-70.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + physlm + disea", "examples/randhie.csv", "poisson")
    >>> ms.wald_family(fit, ["idp = 0", "physlm = 0.3"]).table.rejected.tolist()
    [True, False]
    """
    if isinstance(hypotheses, str) or not len(hypotheses):
        raise SpecificationError('wald_family takes a list of hypotheses, as in ["a = 0", "b = c"].')
    given = hypotheses.values() if isinstance(hypotheses, Mapping) else hypotheses
    tests = [item if isinstance(item, HypothesisTest) else wald(fit, item) for item in given]
    labels = list(map(str, hypotheses)) if isinstance(hypotheses, Mapping) else [t.hypothesis for t in tests]
    if len(set(labels)) < len(labels):
        raise SpecificationError("A hypothesis is in the family twice. Remove one, or name each in a dict.")
    table = pd.DataFrame(
        [(t.statistic, t.df, t.pvalue) for t in tests], labels, ["statistic", "df", "pvalue"], float
    )
    adjusted = adjust_pvalues(table["pvalue"].fillna(1.0).to_numpy(), method)
    table["adjusted"] = np.where(table["pvalue"].isna(), np.nan, adjusted)
    table["rejected"] = adjusted < probability("alpha", alpha)
    return WaldFamily(dict(zip(labels, tests, strict=True)), method, alpha, table.astype({"df": int}))


def term_tests(fit: Estimates, *, method: str = "holm", alpha: float = 0.05) -> WaldFamily:
    """Test each whole term of a formula, given all the others.

    A term that is also part of a product is tested where the product's other variables are zero, or at their
    reference levels. In a model of several equations, a term is tested in all of them at once.

    Parameters
    ----------
    fit
        A fit of a formula, or a stack of them.
    method, alpha
        As in `wald_family`.

    Returns
    -------
    WaldFamily
        Its `table` has a row for each term, with its p-value, raw and adjusted.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + poly(disea, 3)", "examples/randhie.csv", "poisson")
    >>> ms.term_tests(fit).table.df.to_dict()
    {'idp': 1, 'poly(disea, 3)': 3}
    """
    described = [coefficients_of(part.estimate.specified) for part in require_estimates(fit).parts]
    terms = dict.fromkeys(each.terms[0] for own in described for each in own.values() if each.is_effect)
    if not terms:
        raise SpecificationError(
            "The model has no terms of a formula to test. Use ms.wald for its parameters."
        )
    return wald_family(fit, {term: wald(fit, terms=term) for term in terms}, method=method, alpha=alpha)
