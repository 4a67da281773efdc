"""Information matrix tests: a correct model has A = B, so a difference shows that it is misspecified.

The choices are here, where the command can list them without loading the tests' machinery.
"""

from misspec.inference.misspecification.named_tests import TESTS

__all__ = ["METHODS", "TESTS", "VARIANCES"]

METHODS = ("auto", "simulation", "chi-square", "multipliers")
"""Where the p-value of `check` can come from."""
VARIANCES = ("analytic", "lancaster_chesher", "bootstrap", "model")
"""How `gimt` can estimate the variance of s(A, B)."""
