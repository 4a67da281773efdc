"""`subset` as an expression in the formula language."""

import functools
from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import SpecificationError
from misspec.formula.dates import read_as_days, require_local_times
from misspec.formula.evaluation import wanted_as_labels
from misspec.formula.expression import Factor
from misspec.formula.factors import evaluate_column, require_known_labels
from misspec.formula.parser import parse_expression
from misspec.formula.transforms import depends_on_other_rows, is_stateful
from misspec.io.complete_rows import not_a_condition
from misspec.io.rows import SamplingColumns
from misspec.io.subset import Condition
from misspec.io.table import Columns, Notes


def with_condition(sampling: SamplingColumns, names: Collection[str]) -> SamplingColumns:
    """The same, with a `subset` that is an expression in the columns `names` made ready to evaluate."""
    if not isinstance(text := sampling.subset, str) or text in names:
        return sampling
    factor = parse_expression("subset", text, names)
    if not factor.variables or is_stateful(factor):
        raise SpecificationError(
            f"The subset {text} must be a condition on the columns as they are, such as age >= 18."
        )
    evaluate = functools.partial(_evaluate, factor)
    return replace(sampling, subset=Condition(text, factor.variables, {*wanted_as_labels(factor)}, evaluate))


def _evaluate(factor: Factor, columns: Columns, positions: Array, notes: Notes, is_streamed: bool) -> Array:
    require_local_times([factor], columns, notes)
    require_known_labels(factor, columns, read_as_days(factor.variables, notes))
    if is_streamed and depends_on_other_rows(factor, columns, {}):
        raise SpecificationError(
            f"The subset {factor.expr} cannot be used on streamed data, because its value in one row depends "
            "on other rows. Write the constant as a number."
        )
    values = evaluate_column(factor, columns, positions, {})
    if isinstance(values, pd.Categorical):
        raise not_a_condition(factor.expr)
    return values
