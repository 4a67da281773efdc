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

type Program = tuple[Step, ...]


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
    program: Program


def _degree(program: Program) -> int:
    """0 for a constant, 1 if linear, and 2 for anything else."""
    stack: list[int] = []
    for step in program:
        if not isinstance(step, str):
            stack.append(int(isinstance(step, int)))
            continue
        degrees = [stack.pop() for _ in range(OPERATIONS[step].function.nin)][::-1]
        scales = (step == "*" and 0 in degrees) or (step == "/" and degrees[1] == 0)
        stack.append(max(degrees) if scales or step in ("+", "-", "negate") else 2)
    return stack.pop()


def _operands(program: Program) -> list[Program]:
    """Those of the last operation."""
    start, needed = len(program) - 1, 1
    while needed:
        start -= 1
        step = program[start]
        needed += OPERATIONS[step].function.nin - 1 if isinstance(step, str) else -1
    return [each for each in (program[:start], program[start:-1]) if each]


def _outer_function(program: Program) -> tuple[tuple[object, ...], Program] | None:
    """The last operation with its constants, and its argument, if it is a one-to-one function of that."""
    if len(program) == 1:
        return None
    operands = _operands(program)
    constants = [each[0] if isinstance(each[-1], np.float64) else None for each in operands]
    is_even_power = program[-1] == "^" and constants[1] is not None and constants[1] % 2 == 0
    if constants.count(None) > 1 or 0 in constants or is_even_power:
        return None
    return (program[-1], *constants), operands[constants.index(None)]


def _difference(left: Program, right: Program) -> Program:
    """A function on both sides cancels, so that exp(a) = exp(b) has the test of a = b."""
    for _ in range(MAX_NESTING):
        first, second = _outer_function(left), _outer_function(right)
        if not (first and second and first[0] == second[0]) or max(_degree(left), _degree(right)) < 2:
            break
        left, right = first[1], second[1]
    return *left, *right, "-"


def _expression(side: _Side, n_params: int) -> Expression:
    expression = Expression(side.text, _degree(side.program) < 2, side.program)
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
            _Side(f"{a.text} = {b.text}", _difference(a.program, b.program))
            for a, b in zip(sides, sides[1:] or [_Side("0", (np.float64(0),))], strict=False)
        ]
        return [_expression(difference, self.n_params) for difference in differences]

    def side(self) -> _Side:
        self.program, start = [], self.tokens[self.at].start
        self._arithmetic(weakest=1, depth=0)
        lines = self.text[start : self.tokens[self.at - 1].end].splitlines()
        return _Side(" ".join(map(str.strip, lines)), tuple(self.program))

    def _arithmetic(self, weakest: int, depth: int) -> None:
        """Compile operands joined by operators of at least this precedence."""
        if depth > MAX_NESTING:
            raise SpecificationError(f"The hypothesis is nested over {MAX_NESTING} deep. Simplify it.")
        self._operand(depth)
        while _PRECEDENCE.get(symbol := self.tokens[self.at].kind, 0) >= weakest:
            start = self.tokens[self.at].start
            if depth == 0 and "\n" in self.text[self.tokens[self.at - 1].end : start]:
                raise SpecificationError(
                    f"The line {quote(self.text[start:])} may continue a restriction or start one. "
                    "End the line before it with the operator, or with a comma."
                )
            self.at += 1
            self._arithmetic(_PRECEDENCE[symbol] + (symbol != "^"), depth + 1)
            self._emit(symbol)

    def _operand(self, depth: int) -> None:
        token = self.tokens[self.at]
        self.at += 1
        if token.kind == "name":
            self.program.append(token.position)
        elif token.kind == "number":
            if re.fullmatch(",[0-9]", self.text[token.end : token.end + 2]):
                raise SpecificationError(
                    f"The comma in {quote(self.text[token.start :])} is between digits. Write numbers "
                    "as in 1234.5, and put a space after a comma that separates restrictions."
                )
            self.program.append(np.float64(self.plain[token.start : token.end]))
        elif token.kind in ("+", "-"):
            self._arithmetic(_PRECEDENCE["^"], depth + 1)
            if token.kind == "-":
                self._emit("negate")
        elif token.kind in FUNCTIONS:
            self._operand(depth)
            self._emit(token.kind)
        else:
            self._arithmetic(1, depth + 1)
            self.expect(")")

    def _emit(self, symbol: str) -> None:
        """Append an operation, or its result if the operands are constants."""
        function = OPERATIONS[symbol].function
        operands = self.program[-function.nin :]
        if all(isinstance(each, np.float64) for each in operands):
            with np.errstate(all="ignore"):
                self.program[-function.nin :] = [function(*operands)]
        else:
            self.program.append(symbol)
