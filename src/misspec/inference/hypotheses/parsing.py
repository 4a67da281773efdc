"""Turn tokens into expressions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from misspec.errors import SpecificationError
from misspec.inference.hypotheses.program import FUNCTIONS, OPERATIONS, Expression, Step
from misspec.inference.hypotheses.scanning import Scanner, quote

MAX_CHARACTERS = 200_000
"""The limit on the length of a hypothesis."""
MAX_NESTING = 50
"""The limit on its depth, which keeps the parser's recursion safe."""
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "^": 3}
"""How tightly each operator binds."""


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
        raise SpecificationError(f"Give one quantity, with no equals sign or comma, not {quote(text)}.")
    parser.expect("end")
    return _expression(side, len(names))


class _Side(NamedTuple):
    text: str
    degree: int  # 0 constant, 1 linear, 2 anything else
    program: tuple[Step, ...]


def _expression(side: _Side, n_params: int) -> Expression:
    expression = Expression(side.text, side.degree < 2, side.program)
    slopes = expression.gradient(np.zeros(n_params)) if expression.is_linear else np.ones(1)
    constants = [step for step in side.program if isinstance(step, np.float64)]
    if not slopes.any():
        raise SpecificationError(f"{quote(side.text)} does not depend on any parameter. Name one in it.")
    if not (np.isfinite(slopes).all() and np.isfinite(constants).all()):
        raise SpecificationError(
            f"{quote(side.text)} is infinite or undefined. Check its numbers, divisions and logarithms."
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
        scanner = Scanner(text, names)
        self.text, self.plain, self.tokens = scanner.text, scanner.plain, scanner.tokens()
        self.n_params = len(names)
        self.at = 0
        self.program: list[Step] = []

    def accept(self, kind: str) -> bool:
        found = self.tokens[self.at].kind == kind
        self.at += found
        return found

    def expect(self, kind: str) -> None:
        if not self.accept(kind):
            raise SpecificationError(
                f"The parentheses in {quote(self.text)} do not match. Close each before any '=' or comma."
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
                    f"The line {quote(self.text[start:])} may continue a restriction or start one. "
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
                    f"The comma in {quote(self.text[token.start :])} is between digits. Write numbers "
                    "as in 1234.5, and put a space after a comma that separates restrictions."
                )
            self.program.append(np.float64(self.plain[token.start : token.end]))
            return 0
        if token.kind in ("+", "-"):
            degree = self._arithmetic(_PRECEDENCE["^"], depth + 1)
            return self._emit("negate", degree) if token.kind == "-" else degree
        if token.kind in FUNCTIONS:
            return self._emit(token.kind, self._operand(depth))
        degree = self._arithmetic(1, depth + 1)
        self.expect(")")
        return degree

    def _emit(self, symbol: str, *degrees: int) -> int:
        """Append an operation, or its result if the operands are constants, and return the degree."""
        if not any(degrees):
            with np.errstate(all="ignore"):
                result = OPERATIONS[symbol].function(*self.program[-len(degrees) :])
            self.program[-len(degrees) :] = [result]
            return 0
        self.program.append(symbol)
        if symbol in ("+", "-", "negate") or (symbol in ("*", "/") and degrees[1] == 0):
            return max(degrees)
        return degrees[1] if symbol == "*" and degrees[0] == 0 else 2
