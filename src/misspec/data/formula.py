"""Parse a formula, and refuse the spellings that formulaic would silently misread.

The user's formula is code and is run as such. Column names and levels never are: `y ~ .` looks them up.
"""

import ast
import functools
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

from misspec.errors import DataError, SpecificationError, first_line, suggestion

_PARSER = DefaultFormulaParser()
PARSING = threading.RLock()
"""Held round all that reaches `ast.parse`, which in Python 3.11 can fail if two threads are inside it."""

# Added to formulaic's transforms. Its own exp10 is x ** 10.
FUNCTIONS = {"sqrt": np.sqrt, "log1p": np.log1p, "exp10": lambda x: 10.0**x}


@dataclass(frozen=True, eq=False)
class Formula:
    """`response ~ part | part`."""

    text: str
    response: Factor
    parts: tuple[tuple[Term, ...], ...]
    variables: tuple[str, ...]
    """The columns it reads."""
    categories: frozenset[str]
    """The columns that it asks to treat as labels, or compares with text."""


@functools.lru_cache(maxsize=128)
def parse_formula(text: str, names: tuple[str, ...], reserved: tuple[str, ...] = ()) -> Formula:
    """Parse `text` for a table with these column names. A dot leaves out the `reserved` ones."""
    if "~" not in text:
        raise SpecificationError(f"The formula {text!r} has no response. Write it as 'y ~ x1 + x2'.")
    try:
        with PARSING:
            _refuse_bare_powers(_PARSER.get_ast(text))
            response = _response(text)
            unused = [name for name in names if name not in {*reserved, *variables_of(response, names)}]
            right = _PARSER.get_terms(text, context={"__formulaic_variables_available__": unused}).rhs
    except (FormulaicError, SyntaxError, AttributeError, ValueError, IndexError, RecursionError) as error:
        hint = _quoting_hint(text, names) or _NO_RANDOM_EFFECTS * bool(re.search(r"\([^()]*\|", text))
        raise SpecificationError(f"Cannot read the formula {text!r}: {first_line(error)}.{hint}") from error
    parts = tuple(
        tuple(sorted(part, key=lambda term: term.degree))
        for part in (right if isinstance(right, tuple) else [right])
    )
    factors = [response, *(factor for part in parts for term in part for factor in term.factors)]
    variables = dict.fromkeys(name for factor in factors for name in variables_of(factor, names))
    for name in variables:
        if name not in names:
            hint = _quoting_hint(text, names) or f" {suggestion(name, names)}"
            raise DataError(f"The data have no column {name!r}.{hint}")
    labelled = [
        f
        for f in factors
        if f.eval_method is Factor.EvalMethod.PYTHON and re.search(r"\bC\(|=\s*['\"]", f.expr)
    ]
    categories = frozenset(name for factor in labelled for name in variables_of(factor, names))
    return Formula(text, response, parts, tuple(variables), categories)


def parse_expression(option: str, text: str, names: tuple[str, ...]) -> Factor:
    """An option that is a column's name, or an expression in columns such as "log(t)"."""
    if not isinstance(text, str):
        raise SpecificationError(
            f"{option} must be the name of a column or an expression. Add it to the data."
        )
    return Factor(text, eval_method="lookup" if text in names else "python")


def variables_of(factor: Factor, names: tuple[str, ...]) -> list[str]:
    """The columns that a factor reads, whether or not they are among `names`."""
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return [factor.expr] if factor.eval_method is Factor.EvalMethod.LOOKUP else []
    try:
        tree, quoted = _tree(factor.expr)
    except SyntaxError as error:
        hint = _quoting_hint(factor.expr, names) or f" If it is a column: {suggestion(factor.expr, names)}"
        raise SpecificationError(f"Cannot read the expression {factor.expr!r}.{hint}") from error
    used = [quoted.get(name, name) for name in _names_in(tree, factor.expr, names)]
    return [
        name for name in used if name in names or name not in {*TRANSFORMS, *FUNCTIONS, "int", "float", "str"}
    ]


def compared_values(factor: Factor) -> Iterator[tuple[str, Any]]:
    """Each column and constant that an expression tests for equality."""
    if factor.eval_method is Factor.EvalMethod.PYTHON:
        tree, quoted = _tree(factor.expr)
        for node in ast.walk(tree):
            match node:
                case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [ast.Constant(value)]):
                    yield quoted.get(name, name), value


def _tree(expression: str) -> tuple[ast.AST, dict[str, str]]:
    """The syntax tree, and the column that each stand-in for a name in backticks means."""
    quoted: dict[str, str] = {}
    with PARSING:
        return ast.parse(sanitize_variable_names(expression, {}, quoted), mode="eval"), quoted


def _names_in(node: ast.AST, text: str, names: tuple[str, ...]) -> Iterator[str]:
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(id=name):
            yield name
        case ast.Attribute() if ast.unparse(node) in names:
            name = ast.unparse(node)
            raise SpecificationError(f"Inside {text}, put the column name in backticks: `{name}`.")
        case ast.BinOp(op=ast.BitXor()):
            raise SpecificationError(f"In {text}, ^ is not a power. Write {text.replace('^', '**')}.")
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
            yield name
            children = []
        case ast.Call(func=ast.Name(id="lag" | "offset" | "factor" as function)):
            raise SpecificationError(f"{text} is not supported in a formula. {_INSTEAD[function]}")
        case ast.Call(func=ast.Name()):
            children = [*node.args, *node.keywords]
    for child in children:
        yield from _names_in(child, text, names)


_NO_RANDOM_EFFECTS = " There are no random effects such as (1 | g). For dependent rows, set cluster."
_INSTEAD = {
    "lag": "It would reach across dropped rows. Add the lagged column to the data first.",
    "offset": "Pass the expression as the offset option.",
    "factor": "Write C(column).",
}


def _response(text: str) -> Factor:
    tree = _PARSER.get_ast(text)
    left = tree.args[0] if isinstance(tree, ASTNode) and len(tree.args) == 2 else None
    if left is None or isinstance(left, ASTNode) or left.to_factor().eval_method is Factor.EvalMethod.LITERAL:
        raise SpecificationError(
            f"The left side of {text!r} must be one column or expression. Put arithmetic inside I(), "
            "as in I(a / b), and a name with spaces inside backticks."
        )
    return left.to_factor()


def _refuse_bare_powers(node: Any) -> None:
    if not isinstance(node, ASTNode):
        return
    if node.operator.symbol in ("^", "**") and not isinstance(node.args[0], ASTNode):
        base, power = node.args
        raise SpecificationError(
            f"In a formula, {base}{node.operator.symbol}{power} would mean just {base}. "
            f"Write I({base}**{power}) for the power."
        )
    for argument in node.args:
        _refuse_bare_powers(argument)


def _quoting_hint(text: str, names: tuple[str, ...]) -> str:
    bare = [name for name in names if name in text and f"`{name}`" not in text and re.search(r"[^\w.]", name)]
    return f" Put the column name in backticks: `{max(bare, key=len)}`." if bare else ""
