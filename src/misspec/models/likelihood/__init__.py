"""A user's own log-likelihood, differentiated by JAX."""

from misspec.models.likelihood.parameters import between, positive
from misspec.models.likelihood.specification import Likelihood

__all__ = ["Likelihood", "between", "positive"]
