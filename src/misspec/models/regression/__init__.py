"""The model behind every formula: a family, its designs, and its expected response."""

from misspec.models.regression.model import Regression
from misspec.models.regression.specification import FormulaModel

__all__ = ["FormulaModel", "Regression"]
