"""Information matrix tests: a correct model has A = B, so a difference shows that it is misspecified."""

from misspec.inference.misspecification.default import METHODS, check

__all__ = ["METHODS", "check"]
