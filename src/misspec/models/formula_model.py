from misspec.models.regression import FormulaModel as FormulaModel
