"""Hypotheses about named parameters, read from text such as "a = b = 0, exp(g[T.b]) = 2".

A name can be any text, so the scanner follows every way to cut the text into tokens and accepts it only if
exactly one fits. The parser turns the tokens into postfix programs, which run without recursion.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from misspec.arrays import Array
from misspec.errors import SpecificationError, listing, suggestion

MAX_CHARACTERS = 200_000
MAX_NESTING = 50


class _Operation(NamedTuple):
    function: np.ufunc
    partials: Callable[..., tuple[Any, ...]]  # of the result, then the arguments


_FUNCTIONS = {
    "exp": _Operation(np.exp, lambda y, x: (y,)),
    "log": _Operation(np.log, lambda y, x: (1 / x,)),
    "sqrt": _Operation(np.sqrt, lambda y, x: (0.5 / y,)),
    "expit": _Operation(special.expit, lambda y, x: (y * special.expit(-x),)),
    "logit": _Operation(special.logit, lambda y, x: (1 / (x * (1 - x)),)),
}
_OPERATIONS = _FUNCTIONS | {
    "negate": _Operation(np.negative, lambda y, x: (-1,)),
    "+": _Operation(np.add, lambda y, a, b: (1, 1)),
    "-": _Operation(np.subtract, lambda y, a, b: (1, -1)),
    "*": _Operation(np.multiply, lambda y, a, b: (b, a)),
    "/": _Operation(np.divide, lambda y, a, b: (1 / b, -y / b)),
    "^": _Operation(np.power, lambda y, a, b: (b * a ** (b - 1), special.xlogy(y, a))),
}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "^": 3}

# A step of a program: a parameter's position, a constant, or a key of _OPERATIONS.
_Step = int | np.float64 | str


@dataclass(frozen=True)
class Expression:
    """A smooth function of the parameters. As a restriction, it says that the function is 0.

    Outside the function's domain, as for the log of a negative estimate, results are NaN or infinite.
    """

    text: str
    is_linear: bool
    _program: tuple[_Step, ...] = field(repr=False)

    def value(self, params: ArrayLike) -> Array:
        """The value at parameters of shape (..., k), with shape (...)."""
        return self._run(np.asarray(params, float))

    @np.errstate(all="ignore")
    def gradient(self, params: ArrayLike) -> Array:
        """The exact gradient, by the chain rule from the result back, in the shape of `params`."""
        params = np.asarray(params, float)
        partials: list[tuple[Any, ...]] = []
        self._run(params, partials)
        gradient, pending = np.zeros(params.shape), [1.0]
        for step in reversed(self._program):
            derivative = pending.pop()
            if isinstance(step, str):
                pending += [derivative * partial for partial in partials.pop()]
            elif isinstance(step, int):
                gradient[..., step] += derivative
        return gradient

    @np.errstate(all="ignore")
    def _run(self, params: Array, partials: list[tuple[Any, ...]] | None = None) -> Array:
        stack: list[Any] = []
        for step in self._program:
            if isinstance(step, str):
                operation = _OPERATIONS[step]
                arguments = [stack.pop() for _ in range(operation.function.nin)][::-1]
                stack.append(operation.function(*arguments))
                if partials is not None:
                    partials.append(operation.partials(stack[-1], *arguments))
            else:
                stack.append(params[..., step].copy()[()] if isinstance(step, int) else step)
        return stack.pop()


def parse_hypothesis(text: str, names: Sequence[str]) -> tuple[Expression, ...]:
    """One expression for each restriction: "a = b = 0, c" gives a - b, b - 0 and c - 0."""
    parser = _Parser(text, names)
    restrictions = parser.chain()
    while parser.accept(","):
        restrictions += parser.chain()
    parser.expect("end")
    return tuple(restrictions)


def parse_expression(text: str, names: Sequence[str]) -> Expression:
    """One quantity, such as "a / b"."""
    parser = _Parser(text, names)
    side = parser.side()
    if parser.accept("=") or parser.accept(","):
        raise SpecificationError(f"Give one quantity, with no equals sign or comma, not {_quote(text)}.")
    parser.expect("end")
    return _expression(side, len(names))


def _quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


# Scanning. Names are compared atom by atom, which ignores spacing but never splits a word.

_ATOM = re.compile(r"\w+|\S")
_NUMBER = re.compile(r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!\w)")
_PREFIX = re.compile(rf"[-+(]|(?:{'|'.join(_FUNCTIONS)})(?=\s*\()")
_INFIX = re.compile(r"\*\*|==|[-+*/^=,;)]")
_CALL = re.compile(r"\w+\s*\((?:[^()]|\([^()]*\))*\)")
_SYNONYMS = {"**": "^", "==": "=", ";": ","}
_LOOKALIKES = str.maketrans({'"': "'", "\N{MINUS SIGN}": "-"})


class _Token(NamedTuple):
    kind: str  # "name", "number", "end", or the symbol or function itself
    start: int
    end: int
    position: int = -1  # of a name among the parameters


class _Place(NamedTuple):
    atom: int
    wants_operand: bool


class _Scanner:
    def __init__(self, text: str, names: Sequence[str]) -> None:
        self.text = unicodedata.normalize("NFC", text)
        self.names = list(names)
        self.plain = self.text.translate(_LOOKALIKES)
        self.atoms = list(_ATOM.finditer(self.plain))
        self.atom_after = {atom.end(): i + 1 for i, atom in enumerate(self.atoms)}
        self.trie: dict[str, Any] = {}  # atom -> subtree; "" -> positions of the names that end here
        for position, name in enumerate(self.names):
            node = self.trie
            for atom in _ATOM.findall(unicodedata.normalize("NFC", name).translate(_LOOKALIKES)):
                node = node.setdefault(atom, {})
            node.setdefault("", []).append(position)
        self.arrivals: dict[_Place, list[tuple[_Place, _Token]]] = defaultdict(list)

    def tokens(self) -> list[_Token]:
        """The only reading in which operands and operators alternate."""
        first, last = _Place(0, True), _Place(len(self.atoms), False)
        self.arrivals[first] = []
        for atom in range(len(self.atoms)):
            for place in filter(self.arrivals.__contains__, [_Place(atom, True), _Place(atom, False)]):
                for token in self._candidates(place):
                    wants_operand = token.kind not in ("name", "number", ")")
                    self.arrivals[_Place(self.atom_after[token.end], wants_operand)].append((place, token))
        if last not in self.arrivals:
            raise SpecificationError(self._why_stuck(max(self.arrivals)))
        reading = self._reading(last)
        for place in [*(before for before, _ in reading), last]:
            if len(self.arrivals[place]) > 1:
                raise SpecificationError(self._why_ambiguous(place))
        return [token for _, token in reading] + [_Token("end", len(self.text), len(self.text))]

    def _reading(self, place: _Place, choice: int = 0) -> list[tuple[_Place, _Token]]:
        """The tokens that lead to a place, each with the place before it."""
        backwards = [self.arrivals[place][choice]]
        while earlier := self.arrivals[backwards[-1][0]]:
            backwards.append(earlier[0])
        return backwards[::-1]

    def _candidates(self, place: _Place) -> list[_Token]:
        start = self.atoms[place.atom].start()
        found = list(self._names(place.atom, quoted=False)) if place.wants_operand else []
        # A parameter called log(x) is never mistaken for the log of a parameter called x.
        is_named_call = any(_CALL.fullmatch(self.plain, start, name.end) for name in found)
        symbol = (_PREFIX if place.wants_operand else _INFIX).match(self.plain, start)
        if symbol and not is_named_call:
            found.append(_Token(_SYNONYMS.get(symbol[0], symbol[0]), start, symbol.end()))
        if place.wants_operand and (number := _NUMBER.match(self.plain, start)):
            found.append(_Token("number", start, number.end()))
        if place.wants_operand and self.plain[start] == "`":
            found += self._names(place.atom, quoted=True)
        return found

    def _names(self, first: int, quoted: bool) -> Iterator[_Token]:
        """The names that start at an atom. Of those that differ only in spacing, the exact one wins."""
        start, node = self.atoms[first].start(), self.trie
        for i in range(first + quoted, len(self.atoms)):
            atom = self.atoms[i]
            before, node = node, node.get(atom[0], {})
            positions = (before if quoted else node).get("")
            if positions and (atom[0] == "`" or not quoted):
                typed = self.text[start + quoted : atom.end() - quoted]
                exact = [position for position in positions if self.names[position] == typed]
                yield from (_Token("name", start, atom.end(), position) for position in exact or positions)
            if not node:
                return

    def _why_ambiguous(self, place: _Place) -> str:
        one, other = ({token for _, token in self._reading(place, choice)} for choice in (0, 1))
        disputed = sorted(one ^ other, key=lambda token: (token.start, -token.end))
        typed = self.text[disputed[0].start : max(token.end for token in disputed)]
        names = sorted({repr(self.names[token.position]) for token in disputed if token.kind == "name"})
        remedy = f"Put backticks round each parameter you mean, as in `name`. These fit: {listing(names)}."
        if _NUMBER.fullmatch(typed):
            remedy += f" For the number, write {typed + '.0' if typed.isdigit() else '0' + typed}."
        return f"{_quote(typed)} can be read in two ways. {remedy}"

    def _why_stuck(self, place: _Place) -> str:
        if place.atom == len(self.atoms):
            return f"{_quote(self.text)} ends too early. Finish it with a parameter or a number."
        start = self.atoms[place.atom].start()
        rest = self.plain[start:]
        if re.match(r"[<>≤≥≠]|!=", rest):
            return f"Inequalities, as in {_quote(self.text)}, cannot be tested. State the null with '='."
        if not place.wants_operand:
            previous = self.arrivals[place][0][1]
            if previous.kind == ")" or (previous.kind == "number" and rest[0] not in ":|"):
                return f"An operator is missing before {_quote(rest)}. Use one of + - * / ^ = or a comma."
            start = previous.start
        if not (unknown := _leading_name(self.text[start:])):
            return f"A parameter or a number is missing before {_quote(rest)}."
        if unknown in self.names:
            return f"A backtick is unmatched in {_quote(self.text[start:])}. Put one at each end of the name."
        hint = f" The functions are {listing(_FUNCTIONS)}." if "(" in unknown else ""
        if unknown.lstrip("0123456789.") in self.names:
            hint = " A product needs its sign, as in 2*a."
        return f"There is no parameter {_quote(unknown)}. {suggestion(unknown[:200], self.names)}{hint}"


def _leading_name(text: str) -> str:
    """What the user seems to have meant as a name: the text up to an operator outside brackets."""
    if quoted := re.match(r"`([^`]+)`", text):
        return quoted[1]
    depth = 0
    for end, character in enumerate(text):
        if depth == 0 and character in "+-*/^=,;)<>":
            text = text[:end]
            break
        depth += (character in "([") - (character in ")]")
    return text.strip().strip("`")


# Parsing


class _Side(NamedTuple):
    text: str
    degree: int  # 0 constant, 1 linear, 2 anything else
    program: tuple[_Step, ...]


def _expression(side: _Side, n_params: int) -> Expression:
    expression = Expression(side.text, side.degree < 2, side.program)
    slopes = expression.gradient(np.zeros(n_params)) if expression.is_linear else np.ones(1)
    constants = [step for step in side.program if isinstance(step, np.float64)]
    if not slopes.any():
        raise SpecificationError(f"{_quote(side.text)} does not depend on any parameter. Name one in it.")
    if not (np.isfinite(slopes).all() and np.isfinite(constants).all()):
        raise SpecificationError(
            f"{_quote(side.text)} is infinite or undefined. Check its numbers, divisions and logarithms."
        )
    return expression


class _Parser:
    def __init__(self, text: str, names: Sequence[str]) -> None:
        if not isinstance(text, str) or not text.strip():
            raise SpecificationError("The hypothesis is empty or is not text. Write one such as 'a = b'.")
        if len(text) > MAX_CHARACTERS:
            raise SpecificationError(
                f"The hypothesis has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
                "Give the restrictions as a matrix."
            )
        scanner = _Scanner(text, names)
        self.text, self.plain, self.tokens = scanner.text, scanner.plain, scanner.tokens()
        self.n_params = len(names)
        self.at = 0
        self.program: list[_Step] = []

    def accept(self, kind: str) -> bool:
        found = self.tokens[self.at].kind == kind
        self.at += found
        return found

    def expect(self, kind: str) -> None:
        if not self.accept(kind):
            raise SpecificationError(
                f"The parentheses in {_quote(self.text)} do not match. Close each before any '=' or comma."
            )

    def chain(self) -> list[Expression]:
        sides = [self.side()]
        while self.accept("="):
            sides.append(self.side())
        differences = [
            _Side(f"{a.text} = {b.text}", max(a.degree, b.degree), (*a.program, *b.program, "-"))
            for a, b in zip(sides, sides[1:] or [_Side("0", 0, (np.float64(0),))], strict=False)
        ]
        return [_expression(difference, self.n_params) for difference in differences]

    def side(self) -> _Side:
        self.program, start = [], self.tokens[self.at].start
        degree = self._arithmetic(weakest=1, depth=0)
        lines = self.text[start : self.tokens[self.at - 1].end].splitlines()
        return _Side(" ".join(map(str.strip, lines)), degree, tuple(self.program))

    def _arithmetic(self, weakest: int, depth: int) -> int:
        """Compile operands joined by operators of at least this precedence, and return the degree."""
        if depth > MAX_NESTING:
            raise SpecificationError(f"The hypothesis is nested over {MAX_NESTING} deep. Simplify it.")
        degree = self._operand(depth)
        while _PRECEDENCE.get(symbol := self.tokens[self.at].kind, 0) >= weakest:
            start = self.tokens[self.at].start
            if depth == 0 and "\n" in self.text[self.tokens[self.at - 1].end : start]:
                raise SpecificationError(
                    f"The line {_quote(self.text[start:])} may continue a restriction or start one. "
                    "End the line before it with the operator, or with a comma."
                )
            self.at += 1
            right = self._arithmetic(_PRECEDENCE[symbol] + (symbol != "^"), depth + 1)
            degree = self._emit(symbol, degree, right)
        return degree

    def _operand(self, depth: int) -> int:
        token = self.tokens[self.at]
        self.at += 1
        if token.kind == "name":
            self.program.append(token.position)
            return 1
        if token.kind == "number":
            if re.fullmatch(",[0-9]", self.text[token.end : token.end + 2]):
                raise SpecificationError(
                    f"The comma in {_quote(self.text[token.start :])} is between digits. Write numbers "
                    "as in 1234.5, and put a space after a comma that separates restrictions."
                )
            self.program.append(np.float64(self.plain[token.start : token.end]))
            return 0
        if token.kind in ("+", "-"):
            degree = self._arithmetic(_PRECEDENCE["^"], depth + 1)
            return self._emit("negate", degree) if token.kind == "-" else degree
        if token.kind in _FUNCTIONS:
            return self._emit(token.kind, self._operand(depth))
        degree = self._arithmetic(1, depth + 1)
        self.expect(")")
        return degree

    def _emit(self, symbol: str, *degrees: int) -> int:
        """Append an operation, or its result if the operands are constants, and return the degree."""
        if not any(degrees):
            with np.errstate(all="ignore"):
                result = _OPERATIONS[symbol].function(*self.program[-len(degrees) :])
            self.program[-len(degrees) :] = [result]
            return 0
        self.program.append(symbol)
        if symbol in ("+", "-", "negate") or (symbol in ("*", "/") and degrees[1] == 0):
            return max(degrees)
        return degrees[1] if symbol == "*" and degrees[0] == 0 else 2
