"""All that is taken from formulaic: the grammar of a formula's operators, and named contrasts.

It is never shown a column's name or a user's expression, only identifiers that stand for them.
"""

from typing import Any, NamedTuple

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode
from formulaic.transforms import TRANSFORMS
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from misspec.core.arrays import Array

CONTRASTS = {name: TRANSFORMS[name] for name in ("contr", "Treatment", "Sum", "Helmert", "Diff", "Poly")}
"""The names by which a formula asks for contrasts."""


class Operation(NamedTuple):
    """An operator with its operands, or an identifier or number with none."""

    symbol: str
    operands: list[Operation]


def parse_operators(text: str) -> Operation:
    """The tree of a formula, with "1 +" put before each part and 0 turned into -1. Raises ValueError."""
    try:
        tree = DefaultFormulaParser().get_ast(text)
    except (FormulaicError, AttributeError) as error:  # the second is for brackets that do not match
        raise ValueError(error) from error
    top: list[Operation] = []
    waiting: list[tuple[Any, list[Operation]]] = [(tree, top)]
    for node, siblings in waiting:  # a long sum is too deep for recursion
        if isinstance(node, ASTNode):
            siblings.append(Operation(node.operator.symbol, []))
            waiting.extend((operand, siblings[-1].operands) for operand in node.args)
        else:
            siblings.append(Operation(node.token, []))
    return top[0]


def contrast_coding(contrasts: Any, levels: list[Any], reduced: bool) -> tuple[list[str], Array]:
    """The suffix that names each column, such as "[T.b]", and a matrix with a row for each column."""
    if contrasts is None:
        contrasts = TreatmentContrasts()
    elif isinstance(contrasts, type):
        contrasts = contrasts()
    if not isinstance(contrasts, Contrasts):
        contrasts = CustomContrasts(contrasts)
    pattern = contrasts.get_factor_format(levels, reduced_rank=reduced)
    fields = contrasts.get_coding_column_names(levels, reduced_rank=reduced)
    matrix = contrasts.get_coding_matrix(levels, reduced_rank=reduced)
    return [pattern.format(name="", field=field) for field in fields], np.asarray(matrix, dtype=float).T
