"""Parse a formula into its terms, and refuse the spellings that would be silently misread.

The user's formula is code and is run as such. Column names and levels never are.
"""

import functools
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from misspec.errors import DataError, LimitError, SpecificationError, first_line, suggestion
from misspec.formula.evaluation import wanted_as_labels
from misspec.formula.expression import LETTER, QUOTED, STRING, Factor, parse_code, unquoted

MOST_COLUMNS = 5000
"""The limit on the columns of a design, and so on the terms of a formula."""

type Term = tuple[Factor, ...]
"""Factors to multiply. The intercept has none."""

TOKEN = re.compile(rf"%in%|\*\*|{STRING}|{QUOTED}|(?:{LETTER}|\.)+|.", re.DOTALL)
"""An operator of several characters, text in quotes, a name or number, or any other character."""
_RANDOM_EFFECTS = " Random effects are added to the first part of the formula, as in y ~ x + (1 | g)."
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
    known, pieces = set(names), list[Factor | str]()
    try:
        pieces = _without_idle_brackets(_pieces(TOKEN.findall(text), known))
        match pieces:
            case [Factor() as response, "~", *right]:
                used = {*reserved, *response.variables}
                parts = _Parser(deque(right), [name for name in names if name not in used]).parts()
            case _:
                raise SpecificationError(
                    f"The left side of {text!r} must be one column or expression. Put arithmetic inside I(), "
                    "as in I(a / b), and a name with spaces inside backticks."
                )
    except (SyntaxError, ValueError, RecursionError) as error:
        has_inner_bar = re.search(r"\([^()]*\|", "".join(p for p in pieces if isinstance(p, str)))
        hint = _quoting_hint(text, names) or (_RANDOM_EFFECTS if has_inner_bar else "")
        raise SpecificationError(f"Cannot read the formula {text!r}: {first_line(error)}.{hint}") from error
    for name in (name for piece in pieces if isinstance(piece, Factor) for name in piece.variables):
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
        elif not token.isspace():
            yield token
        start = stop


def _without_idle_brackets(pieces: Iterable[Factor | str]) -> list[Factor | str]:
    """(x) is x."""
    kept: list[Factor | str] = []
    for piece in pieces:
        kept.append(piece)
        match kept[-3:]:
            case ["(", Factor() as factor, ")"]:
                kept[-3:] = [factor]
    return kept


def _past_brackets(tokens: list[str], start: int) -> int:
    """The place after the token at `start`, or after the bracket that closes it."""
    depth = 0
    for place in range(start, len(tokens)):
        depth += (tokens[place] in ("(", "[", "{")) - (tokens[place] in (")", "]", "}"))
        if not depth:
            return place + 1
    raise SyntaxError("a bracket is not closed")


@dataclass(frozen=True)
class _Parser:
    """Wilkinson and Rogers' operators on ordered sets of terms, from the loosest to the tightest."""

    pieces: deque[Factor | str]
    """What is still to be read of the right side."""
    unused: Sequence[str]
    """The columns that a dot stands for."""

    def parts(self) -> tuple[tuple[Term, ...], ...]:
        parts = [self._part()]
        while self._take("|"):
            parts.append(self._part())
        if self.pieces:
            raise self._out_of_place()
        return tuple(parts)

    def _part(self) -> tuple[Term, ...]:
        """It has an intercept unless that is removed. Main effects come before interactions."""
        return tuple(sorted(self._sum([()]), key=len)) if self.pieces else ((),)

    def _sum(self, start: list[Term]) -> list[Term]:
        terms = {frozenset(term): term for term in start}
        while True:
            is_added = self._is_added()
            for term in self._crossing():
                if is_added:
                    terms.setdefault(frozenset(term), term)
                else:
                    terms.pop(frozenset(term), None)
            if not self._is_at("+", "-"):
                return list(terms.values())

    def _is_added(self) -> bool:
        """Read any signs before a term. To add 0 is to remove 1."""
        is_added = True
        while sign := self._take("+", "-"):
            is_added ^= sign == "-"
        if self._take("0"):
            self.pieces.appendleft("1")
            return not is_added
        return is_added

    def _crossing(self) -> list[Term]:
        terms = self._interaction()
        while operator := self._take("*", "/", "%in%"):
            others = self._interaction()
            if operator == "*":
                terms = _distinct([*terms, *others, *_products(terms, others)])
            else:
                outer, inner = (terms, others) if operator == "/" else (others, terms)
                terms = _distinct([*outer, *_products([tuple(factors_of(outer))], inner)])
        return terms

    def _interaction(self) -> list[Term]:
        terms = self._power()
        while self._take(":"):
            terms = _products(terms, self._power())
        return terms

    def _power(self) -> list[Term]:
        terms = self._operand()
        if not (operator := self._take("**", "^")):
            return terms
        power = self.pieces.popleft() if self.pieces else ""
        if not (isinstance(power, str) and power.isdecimal() and int(power) > 0):
            raise SyntaxError("a power of terms must be a whole number. Put arithmetic inside I()")
        if len(factors := factors_of(terms)) == 1:
            name = factors[0].expr
            raise SpecificationError(
                f"In a formula, this {operator}{power} would mean just {name}. "
                f"Write I({name}**{power}) for the power, with any other arithmetic inside I() too."
            )
        return functools.reduce(_products, [terms] * min(int(power), max(len(terms), 1)))

    def _operand(self) -> list[Term]:
        if not self.pieces:
            raise self._out_of_place()
        match self.pieces.popleft():
            case Factor() as factor:
                return [(factor,)]
            case "1":
                return [()]
            case ".":
                return [(Factor.of_column(name),) for name in self.unused]
            case "(":
                terms = self._sum([])
                if not self._take(")"):
                    raise self._out_of_place()
                return terms
            case number if number[0] in "0123456789.":
                raise SyntaxError(f"{number} is a bare number. Put arithmetic inside I()")
            case symbol:
                raise SyntaxError(f"{symbol} is out of place")

    def _is_at(self, *symbols: str) -> bool:
        return bool(self.pieces) and self.pieces[0] in symbols

    def _take(self, *symbols: str) -> str:
        """The next piece if it is one of these, and else nothing."""
        return str(self.pieces.popleft()) if self._is_at(*symbols) else ""

    def _out_of_place(self) -> SyntaxError:
        if not self.pieces:
            return SyntaxError("a term or a closing bracket is missing at its end")
        if isinstance(piece := self.pieces[0], Factor):
            return SyntaxError(f"an operator such as + is missing before {piece.expr}")
        return SyntaxError(f"{piece} is out of place")


def _distinct(terms: Iterable[Term]) -> list[Term]:
    """The first of those that have the same factors."""
    distinct: dict[frozenset[Factor], Term] = {}
    for term in terms:
        distinct.setdefault(frozenset(term), term)
        require_few_columns(len(distinct))
    return list(distinct.values())


def _products(left: list[Term], right: list[Term]) -> list[Term]:
    return _distinct(tuple(dict.fromkeys(first + second)) for first, second in itertools.product(left, right))


def _quoting_hint(text: str, names: Collection[str]) -> str:
    bare = [name for name in names if name in text and f"`{name}`" not in text and re.search(r"[^\w.]", name)]
    return f" Put the column name in backticks: `{max(bare, key=len)}`." if bare else ""
