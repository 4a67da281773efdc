"""An expression as a tree of calls, whose leaves are columns and constants.

A column is found by its name as text. It never passes through Python's parser, which would change some names.
"""

import ast
import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.errors import SpecificationError
from misspec.formula.formulaic_api import CONTRASTS, contrasts_in

QUOTED = r"`(?:[^`]|``)*`"
"""A name in backticks. Inside them, two backticks stand for one."""
STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
"""Text in quotes."""
LETTER = r"(?:\w|[^\x00-\x7f\s])"
"""A character of a name that needs no backticks. Many scripts have letters that are not word characters."""

NAMESPACE: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "exp2", "sqrt")},
    **{"np": np, "abs": np.absolute, "pow": np.power, "round": np.round},
    **{"int": int, "float": float, "str": str, "bool": bool},
}
"""What a name means if it is not a column."""
_KNOWN_NAMES = {*NAMESPACE, *CONTRASTS}
"""With those of the contrasts."""

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "power"},
    **{ast.FloorDiv: "floor_divide", ast.Mod: "remainder", ast.USub: "negative", ast.UAdd: "positive"},
    **{ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.Invert: "invert"},
    **{ast.And: "bitwise_and", ast.Or: "bitwise_or", ast.Not: "invert"},
    **{ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less", ast.LtE: "less_equal"},
    **{ast.Gt: "greater", ast.GtE: "greater_equal"},
}
"""NumPy's function for each operator."""
_INSTEAD = {
    "lag": "It would reach across dropped rows. Add the lagged column to the data first.",
    "offset": "Pass the expression as the offset option.",
    "factor": "Write C(column).",
}
"""The remedy for each function that other formula languages have."""


@dataclass(frozen=True)
class Lookup:
    """A column."""

    name: str


@dataclass(frozen=True)
class Constant:
    """Python code that reads no column."""

    code: str

    @property
    def value(self) -> Any:
        return eval(_compiled(self.code), NAMESPACE | contrasts_in(self.code))


@dataclass(frozen=True)
class Call:
    function: str
    """Code for the function. ".name" is a method of the first argument, and "[]" makes a list."""
    args: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...] = ()

    @property
    def arguments(self) -> tuple[Node, ...]:
        """Those given by position, and then those by keyword."""
        return (*self.args, *dict(self.keywords).values())

    @functools.cached_property
    def numpy_name(self) -> str:
        """One name for all spellings of a NumPy function, such as "np.absolute" for abs and np.abs."""
        module, _, name = self.function.rpartition(".")
        found = getattr(np, name, None) if module == "np" else NAMESPACE.get(self.function)
        return f"np.{found.__name__}" if callable(found) else self.function

    @property
    def is_ufunc(self) -> bool:
        """Whether it is one of NumPy's functions of single numbers, as all the operators are."""
        found = getattr(np, self.numpy_name.removeprefix("np."), None)
        return isinstance(found, np.ufunc) and found.signature is None and self.numpy_name.startswith("np.")


type Node = Lookup | Constant | Call


@dataclass(frozen=True)
class Factor:
    """A column or an expression: what the terms of a formula are products of."""

    expr: str
    """As it is shown."""
    node: Node

    @classmethod
    def of_column(cls, name: str) -> Factor:
        return cls(name, Lookup(name))

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        """The columns that it reads."""
        return columns_in(self.node)

    @functools.cached_property
    def calls(self) -> tuple[Call, ...]:
        """Inner ones first."""
        return tuple(node for node in walk(self.node) if isinstance(node, Call))


def walk(node: Node) -> Iterator[Node]:
    """Every node of the tree, each after its arguments."""
    if isinstance(node, Call):
        for argument in node.arguments:
            yield from walk(argument)
    yield node


def columns_in(node: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.name for each in walk(node) if isinstance(each, Lookup)))


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def unquoted(text: str) -> str:
    return text[1:-1].replace("``", "`")


def parse_code(text: str, names: Collection[str]) -> Factor:
    """Python code, in which names of columns may be in backticks. Raises SyntaxError."""
    prefix = "column_"
    while prefix in text:
        prefix += "_"
    identifiers: dict[str, str] = {}

    def hidden(match: re.Match[str]) -> str:
        word = match[0]
        if word[0] in "'\"" or (word[0] != "`" and word.isascii()):
            return word
        return f" {identifiers.setdefault(word, f'{prefix}{len(identifiers)}')} "

    code = re.sub(f"{STRING}|{QUOTED}|{LETTER}+", hidden, text)
    tree = ast.parse(code.strip(), mode="eval").body
    words = {identifier: word for word, identifier in identifiers.items()}
    columns = {identifier: unquoted(word) if word[0] == "`" else word for identifier, word in words.items()}
    expr = re.sub(rf"{prefix}\d+", lambda match: words[match[0]], ast.unparse(tree))
    return Factor(expr, _Reader(expr, names, columns).read(tree))


@functools.lru_cache(maxsize=1024)
def _compiled(code: str) -> Any:
    return compile(code, "<formula>", "eval")


@dataclass(frozen=True)
class _Reader:
    """Turns Python's syntax tree into ours."""

    expr: str
    names: Collection[str]
    columns: dict[str, str]
    """The column that each of our own identifiers stands for."""

    def read(self, tree: ast.expr) -> Node:
        node = self._read(tree)
        return node if columns_in(node) else Constant(ast.unparse(tree))

    def _read(self, tree: ast.expr) -> Node:
        match tree:
            case ast.Name(name) if name in self.names or name not in _KNOWN_NAMES:
                return Lookup(self.columns.get(name, name))
            case ast.Attribute() if (name := ast.unparse(tree)) in self.names and not self._is_library(tree):
                raise SpecificationError(f"Inside {self.expr}, put the column name in backticks: `{name}`.")
            case ast.Attribute(owner, "dt"):
                return Call(".dt", (self.read(owner),))
            case ast.BinOp(op=ast.BitXor()):
                powers = self.expr.replace("^", "**")
                raise SpecificationError(f"In {self.expr}, ^ is not a power. Write {powers}.")
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _operation(op, self.read(left), self.read(right))
            case ast.UnaryOp(op, operand):
                return _operation(op, self.read(operand))
            case ast.BoolOp(op, operands):
                return functools.reduce(functools.partial(_operation, op), map(self.read, operands))
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                sides = [self.read(side) for side in (left, *others)]
                comparisons = map(_operation, ops, sides, sides[1:], strict=False)
                return functools.reduce(functools.partial(_operation, ast.And()), comparisons)
            case ast.Call(keywords=keywords) if all(each.arg for each in keywords):
                return self._call(tree)
            case ast.Subscript(owner, index) if not any(isinstance(n, ast.Name) for n in ast.walk(index)):
                indexer = ast.unparse(ast.Subscript(ast.Name("np.s_"), index))
                return Call(".__getitem__", (self.read(owner), Constant(indexer)))
            case ast.List(items) | ast.Tuple(items):
                return Call("[]", tuple(map(self.read, items)))
            case ast.Name() | ast.Constant() | ast.Lambda() | ast.ListComp():
                return Constant(ast.unparse(tree))
        return Constant(ast.unparse(tree)) if self._is_library(tree) else self._as_function(tree)

    def _call(self, tree: ast.Call) -> Node:
        function, receiver = ast.unparse(tree.func), list[Node]()
        if function in _INSTEAD:
            raise SpecificationError(f"{self.expr} is not supported in a formula. {_INSTEAD[function]}")
        if isinstance(tree.func, ast.Attribute) and not self._is_library(tree.func):
            function, receiver = f".{tree.func.attr}", [self.read(tree.func.value)]
        given = [*tree.args, *(each.value for each in tree.keywords)]
        # A contrast or a type keeps its meaning even where a column has its name.
        options = {"C": given[1:], ".astype": given}.get(function, [])
        nodes = [
            Constant(each.id)
            if each in options and isinstance(each, ast.Name) and each.id in _KNOWN_NAMES
            else self.read(each)
            for each in given
        ]
        args = (*receiver, *nodes[: len(tree.args)])
        keywords = zip([str(each.arg) for each in tree.keywords], nodes[len(tree.args) :], strict=True)
        match function, tree.args:
            case "Q", [ast.Constant(str(name))]:
                return Lookup(name)
            case "exp10", [_]:
                return Call("np.power", (Constant("10.0"), *args))
        return Call(function, args, tuple(keywords))

    def _as_function(self, tree: ast.expr) -> Node:
        """Any other syntax, such as an attribute, as a function of the columns and calls in it."""
        args: list[Node] = []

        def lifted(part: Any) -> Any:
            if isinstance(part, list):
                return list(map(lifted, part))
            if isinstance(part, ast.Name | ast.Call | ast.Attribute) and part is not tree:
                args.append(self.read(part))
                return ast.Name(f"args[{len(args) - 1}]")
            if isinstance(part, ast.AST):
                return type(part)(**{field: lifted(value) for field, value in ast.iter_fields(part)})
            return part

        return Call(f"lambda *args: {ast.unparse(lifted(tree))}", tuple(args))

    def _is_library(self, tree: ast.expr) -> bool:
        """Whether it is like np.pi or contr.sum, which no column hides."""
        match tree:
            case ast.Attribute(ast.Name("np" | "contr")):
                return True
            case ast.Attribute(owner):
                return self._is_library(owner)
        return False


def _operation(op: ast.AST, *operands: Node) -> Node:
    return Call(f"np.{_OPERATORS[type(op)]}", operands)
