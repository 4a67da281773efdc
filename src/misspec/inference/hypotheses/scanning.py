"""Cut text into tokens, where a parameter's name can be any text.

The scanner follows every way to cut the text, and accepts it only if exactly one fits. Names are compared
atom by atom, which ignores spacing but never splits a word.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from misspec.errors import SpecificationError, listing, suggestion
from misspec.inference.hypotheses.program import FUNCTIONS

_ATOM = re.compile(r"\w+|\S")
"""A word, or any other character but a space."""
_NUMBER = re.compile(r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!\w)")
"""A number without its sign."""
_PREFIX = re.compile(rf"[-+(]|(?:{'|'.join(FUNCTIONS)})(?=\s*\()")
"""What can come before an operand."""
_INFIX = re.compile(r"\*\*|==|[-+*/^=,;)]")
"""What can come after one."""
_CALL = re.compile(r"\w+\s*\((?:[^()]|\([^()]*\))*\)")
"""A name that looks like a call of a function."""
_SYNONYMS = {"**": "^", "==": "=", ";": ","}
"""Other spellings of operators."""
_LOOKALIKES = str.maketrans({'"': "'", "\N{MINUS SIGN}": "-"})
"""Characters that are taken for others."""


class Token(NamedTuple):
    kind: str  # "name", "number", "end", or the symbol or function itself
    start: int
    end: int
    position: int = -1  # of a name among the parameters


class _Place(NamedTuple):
    atom: int
    wants_operand: bool


class Scanner:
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
        self.arrivals: dict[_Place, list[tuple[_Place, Token]]] = defaultdict(list)

    def tokens(self) -> list[Token]:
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
        return [token for _, token in reading] + [Token("end", len(self.text), len(self.text))]

    def _reading(self, place: _Place, choice: int = 0) -> list[tuple[_Place, Token]]:
        """The tokens that lead to a place, each with the place before it."""
        backwards = [self.arrivals[place][choice]]
        while earlier := self.arrivals[backwards[-1][0]]:
            backwards.append(earlier[0])
        return backwards[::-1]

    def _candidates(self, place: _Place) -> list[Token]:
        start = self.atoms[place.atom].start()
        found = list(self._names(place.atom, quoted=False)) if place.wants_operand else []
        # A parameter called log(x) is never mistaken for the log of a parameter called x.
        is_named_call = any(_CALL.fullmatch(self.plain, start, name.end) for name in found)
        symbol = (_PREFIX if place.wants_operand else _INFIX).match(self.plain, start)
        if symbol and not is_named_call:
            found.append(Token(_SYNONYMS.get(symbol[0], symbol[0]), start, symbol.end()))
        if place.wants_operand and (number := _NUMBER.match(self.plain, start)):
            found.append(Token("number", start, number.end()))
        if place.wants_operand and self.plain[start] == "`":
            # A parameter that is shown in backticks is never mistaken for the one without them.
            ends = {name.end for name in found}
            found += [name for name in self._names(place.atom, quoted=True) if name.end not in ends]
        return found

    def _names(self, first: int, quoted: bool) -> Iterator[Token]:
        """The names that start at an atom. Of those that differ only in spacing, the exact one wins."""
        start, node = self.atoms[first].start(), self.trie
        for i in range(first + quoted, len(self.atoms)):
            atom = self.atoms[i]
            before, node = node, node.get(atom[0], {})
            positions = (before if quoted else node).get("")
            if positions and (atom[0] == "`" or not quoted):
                typed = self.text[start + quoted : atom.end() - quoted]
                exact = [position for position in positions if self.names[position] == typed]
                yield from (Token("name", start, atom.end(), position) for position in exact or positions)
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
        return f"{quote(typed)} can be read in two ways. {remedy}"

    def _why_stuck(self, place: _Place) -> str:
        if place.atom == len(self.atoms):
            return f"{quote(self.text)} ends too early. Finish it with a parameter or a number."
        start = self.atoms[place.atom].start()
        rest = self.plain[start:]
        if re.match(r"[<>≤≥≠]|!=", rest):
            return f"Inequalities, as in {quote(self.text)}, cannot be tested. State the null with '='."
        if not place.wants_operand:
            previous = self.arrivals[place][0][1]
            if previous.kind == ")" or (previous.kind == "number" and rest[0] not in ":|"):
                return f"An operator is missing before {quote(rest)}. Use one of + - * / ^ = or a comma."
            start = previous.start
        if not (unknown := _leading_name(self.text[start:])):
            return f"A parameter or a number is missing before {quote(rest)}."
        if unknown in self.names:
            return f"A backtick is unmatched in {quote(self.text[start:])}. Put one at each end of the name."
        hint = f" The functions are {listing(FUNCTIONS)}." if "(" in unknown else ""
        if unknown.lstrip("0123456789.") in self.names:
            hint = " A product needs its sign, as in 2*a."
        return f"There is no parameter {quote(unknown)}. {suggestion(unknown[:200], self.names)}{hint}"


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


def quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")
