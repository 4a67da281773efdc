"""Information matrix tests: a correct model has A = B, so a difference shows that it is misspecified."""

from misspec.inference.misspecification.generalized import gimt
from misspec.inference.misspecification.hypotheses import TESTS
from misspec.inference.misspecification.omnibus import METHODS, check
from misspec.inference.misspecification.statistic import VARIANCES

__all__ = ["METHODS", "TESTS", "VARIANCES", "check", "gimt"]
