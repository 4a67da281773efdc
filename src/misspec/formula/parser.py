"""Parse a formula into its terms, and refuse the spellings that would be silently misread.

The user's formula is code and is run as such. Column names and levels never are.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from misspec.errors import DataError, LimitError, SpecificationError, first_line, suggestion
from misspec.formula.evaluation import wanted_as_labels
from misspec.formula.expression import LETTER, QUOTED, STRING, Factor, parse_code, unquoted
from misspec.formula.formulaic_api import Operation, parse_operators

MOST_COLUMNS = 5000
"""The limit on the columns of a design, and so on the terms of a formula."""

type Term = tuple[Factor, ...]
"""Factors to multiply. The intercept has none."""

_TOKEN = re.compile(rf"%in%|{STRING}|{QUOTED}|(?:{LETTER}|\.)+|.", re.DOTALL)
"""The one operator that is a word, text in quotes, a name or number, or any other character."""
_NO_RANDOM_EFFECTS = " There are no random effects such as (1 | g). For dependent rows, set cluster."
"""For a bar inside brackets."""


@dataclass(frozen=True, eq=False)
class Formula:
    """`response ~ part | part`."""

    text: str
    response: Factor
    parts: tuple[tuple[Term, ...], ...]

    @functools.cached_property
    def factors(self) -> list[Factor]:
        return [self.response, *factors_of(itertools.chain(*self.parts))]

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        """The columns it reads."""
        return tuple(dict.fromkeys(name for factor in self.factors for name in factor.variables))

    @functools.cached_property
    def categories(self) -> frozenset[str]:
        """The columns that it asks to treat as labels, or compares with text."""
        return frozenset(name for factor in self.factors for name in wanted_as_labels(factor))


def factors_of(terms: Iterable[Term]) -> list[Factor]:
    return list(dict.fromkeys(itertools.chain(*terms)))


@functools.lru_cache(maxsize=128)
def parse_formula(text: str, names: tuple[str, ...], reserved: tuple[str, ...] = ()) -> Formula:
    """Parse `text` for a table with these column names. A dot leaves out the `reserved` ones."""
    if "~" not in text:
        raise SpecificationError(f"The formula {text!r} has no response. Write it as 'y ~ x1 + x2'.")
    known, factors, skeleton = set(names), dict[str, Factor](), ""
    try:
        skeleton, factors = _with_identifiers(text, known)
        tree = parse_operators(skeleton)
        if tree.symbol != "~" or len(tree.operands) != 2 or tree.operands[0].symbol not in factors:
            raise SpecificationError(
                f"The left side of {text!r} must be one column or expression. Put arithmetic inside I(), "
                "as in I(a / b), and a name with spaces inside backticks."
            )
        left, right = tree.operands
        response = factors[left.symbol]
        used = {*reserved, *response.variables}
        algebra = _Algebra(factors, [name for name in names if name not in used])
        parts = tuple(tuple(sorted(algebra.terms(part), key=len)) for part in _parts(right))
    except (SyntaxError, ValueError, RecursionError) as error:
        reason = re.sub(r"factor_\d+", lambda m: factors[m[0]].expr if factors else m[0], first_line(error))
        has_inner_bar = re.search(r"\([^()]*\|", skeleton)
        hint = _quoting_hint(text, names) or (_NO_RANDOM_EFFECTS if has_inner_bar else "")
        raise SpecificationError(f"Cannot read the formula {text!r}: {reason}.{hint}") from error
    for name in (name for factor in factors.values() for name in factor.variables):
        if name not in known:
            hint = _quoting_hint(text, names) or f" {suggestion(name, names)}"
            raise DataError(f"The data have no column {name!r}.{hint}")
    require_few_columns(max(map(len, parts)))
    return Formula(text, response, parts)


def parse_expression(option: str, text: str, names: Collection[str]) -> Factor:
    """An option that is a column's name, or an expression in columns such as "log(t)"."""
    if not isinstance(text, str):
        raise SpecificationError(
            f"{option} must be the name of a column or an expression. Add it to the data."
        )
    if text in names:
        return Factor.of_column(text)
    try:
        return Factor(text, parse_code(text, names).node)
    except (SyntaxError, ValueError, RecursionError) as error:
        hint = _quoting_hint(text, names) or f" If it is a column: {suggestion(text, names)}"
        raise SpecificationError(f"Cannot read the expression {text!r}.{hint}") from error


def require_few_columns(count: int) -> None:
    if count > MOST_COLUMNS:
        raise LimitError(
            f"The formula makes at least {count:,} columns, and the limit is {MOST_COLUMNS:,}. "
            "Use fewer terms or interactions, or merge levels."
        )


def _with_identifiers(text: str, names: Collection[str]) -> tuple[str, dict[str, Factor]]:
    """The formula with an identifier in place of each factor, and the factor that each stands for."""
    identifiers: dict[Factor, str] = {}
    pieces = [
        piece
        if isinstance(piece, str)
        else f" {identifiers.setdefault(piece, f'factor_{len(identifiers)}')} "
        for piece in _pieces(_TOKEN.findall(text), names)
    ]
    return "".join(pieces), {identifier: factor for factor, identifier in identifiers.items()}


def _pieces(tokens: list[str], names: Collection[str]) -> Iterator[Factor | str]:
    """Factors, and the operators, numbers and brackets between them."""
    start = 0
    while start < len(tokens):
        token, stop = tokens[start], start + 1
        if token == "{":
            stop = _past_brackets(tokens, start)
            yield parse_code("".join(tokens[start + 1 : stop - 1]), names)
        elif token == "`" or token[0] in "'\"":
            raise SyntaxError("quotes go round labels inside an expression, and backticks round a name")
        elif re.match(f"[`.]|{LETTER}", token) and not re.fullmatch("[0-9.]+", token):
            while stop < len(tokens) and re.match(r"[(\[]|\.\w", tokens[stop]):
                stop = _past_brackets(tokens, stop)
            if stop > start + 1:
                yield parse_code("".join(tokens[start:stop]), names)
            else:
                yield Factor.of_column(unquoted(token) if token[0] == "`" else token)
        else:
            yield token
        start = stop


def _past_brackets(tokens: list[str], start: int) -> int:
    """The place after the token at `start`, or after the bracket that closes it."""
    depth = 0
    for place in range(start, len(tokens)):
        depth += (tokens[place] in ("(", "[", "{")) - (tokens[place] in (")", "]", "}"))
        if not depth:
            return place + 1
    raise SyntaxError("a bracket is not closed")


def _parts(tree: Operation) -> list[Operation]:
    return [part for side in tree.operands for part in _parts(side)] if tree.symbol == "|" else [tree]


@dataclass(frozen=True)
class _Algebra:
    """Wilkinson and Rogers' operators on ordered sets of terms, in time proportional to their size."""

    factors: dict[str, Factor]
    unused: Sequence[str]
    """The columns that a dot stands for."""

    def terms(self, tree: Operation) -> list[Term]:
        steps = []
        while tree.symbol in ("+", "-") and len(tree.operands) == 2:
            steps.append((tree.symbol, tree.operands[1]))
            tree = tree.operands[0]
        terms: dict[frozenset[Factor], Term] = {}
        for sign, operand in [("+", tree), *reversed(steps)]:
            for term in self._operand(operand):
                if sign == "+":
                    terms.setdefault(frozenset(term), term)
                else:
                    terms.pop(frozenset(term), None)
        return list(terms.values())

    def _operand(self, tree: Operation) -> list[Term]:
        match tree:
            case "1", []:
                return [()]
            case ".", []:
                return [(Factor.of_column(name),) for name in self.unused]
            case identifier, [] if identifier in self.factors:
                return [(self.factors[identifier],)]
            case "+", [operand]:
                return self.terms(operand)
            case "-", [_]:
                return []
            case "+" | "-", _:
                return self.terms(tree)
            case ":", [left, right]:
                return _products(self.terms(left), self.terms(right))
            case "*", [left, right]:
                first, second = self.terms(left), self.terms(right)
                return [*first, *second, *_products(first, second)]
            case ("/", [outer, inner]) | ("in", [inner, outer]):
                parents = self.terms(outer)
                return [*parents, *_products([tuple(factors_of(parents))], self.terms(inner))]
            case "**" | "^", [base, (power, [])] if power.isdecimal() and int(power) > 0:
                return self._power(base, tree.symbol, int(power))
            case "**" | "^", _:
                raise SyntaxError("a power of terms must be a whole number. Put arithmetic inside I()")
            case number, []:
                raise SyntaxError(f"{number} is a bare number. Put arithmetic inside I()")
        raise SyntaxError(f"{tree.symbol} is out of place")

    def _power(self, base: Operation, symbol: str, power: int) -> list[Term]:
        if base.symbol in self.factors:
            shown = self.factors[base.symbol].expr
            raise SpecificationError(
                f"In a formula, {shown}{symbol}{power} would mean just {shown}. "
                f"Write I({shown}**{power}) for the power."
            )
        terms = self.terms(base)
        return functools.reduce(_products, [terms] * min(power, max(len(terms), 1)))


def _products(left: list[Term], right: list[Term]) -> list[Term]:
    products: dict[frozenset[Factor], Term] = {}
    for first, second in itertools.product(left, right):
        term = tuple(dict.fromkeys(first + second))
        products.setdefault(frozenset(term), term)
        require_few_columns(len(products))
    return list(products.values())


def _quoting_hint(text: str, names: Collection[str]) -> str:
    bare = [name for name in names if name in text and f"`{name}`" not in text and re.search(r"[^\w.]", name)]
    return f" Put the column name in backticks: `{max(bare, key=len)}`." if bare else ""
