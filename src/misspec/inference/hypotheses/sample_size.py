"""The sample size that a replication needs (Golden 1995, eq. 20)."""

import math
from dataclasses import dataclass

from scipy import special

from misspec.core.tolerances import ZERO_STATISTIC
from misspec.errors import InferenceError, SpecificationError
from misspec.inference.hypotheses.wald import HypothesisTest
from misspec.inference.laws import probability
from misspec.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class ReplicationSize(Result):
    """Sizes count independent units: clusters if there are any, and for a stack all groups tested."""

    hypothesis: str
    alpha: float
    power: float
    n_observed: int
    n_significant: int
    """Where the same W per unit would just be significant. That has only about even odds."""
    n: int
    """Where the test has the stated power."""

    view = "hypotheses"
    exported = ("hypothesis", "alpha", "power", "n_observed", "n_significant", "n")


def replication_size(test: HypothesisTest, *, power: float = 0.8, alpha: float = 0.05) -> ReplicationSize:
    """How many units a new study needs to reject a hypothesis, if the estimates are the truth.

    Parameters
    ----------
    test
        The result of `wald`.
    power, alpha
        Those of the new study's test.

    Returns
    -------
    ReplicationSize
        Its `n` is the number of independent units.

    References
    ----------
    Golden, R. M. (1995). Making correct statistical inferences using a wrong probability model. Journal of
    Mathematical Psychology, 39, 3-20, eq. 20.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + physlm + disea", "examples/randhie.csv", "poisson")
    >>> ms.replication_size(ms.wald(fit, "idp = 0")).n
    2903
    """
    if not isinstance(test, HypothesisTest):
        raise SpecificationError(
            'replication_size takes a test, as in ms.replication_size(ms.wald(fit, "a = 0")).'
        )
    if probability("power", power) <= probability("alpha", alpha):
        raise SpecificationError(f"power must be above alpha, but {power} is not above {alpha}.")
    if test.chi2 is None or test.chi2 < ZERO_STATISTIC:
        raise InferenceError(
            test.reason or "The estimates satisfy the hypothesis, so no sample would reject it."
        )
    per_unit = test.chi2 / test.n_units
    critical = special.chdtri(test.df, alpha)
    noncentrality = special.chndtrinc(critical, test.df, 1 - power)
    sizes = math.floor(critical / per_unit) + 1, math.ceil(noncentrality / per_unit)
    return ReplicationSize(test.hypothesis, alpha, power, test.n_units, *sizes)
