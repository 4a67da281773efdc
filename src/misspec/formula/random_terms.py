"""Take random effects, such as (1 + x | g), out of a formula."""

import re
from typing import NamedTuple

from misspec.errors import SpecificationError
from misspec.formula.expression import LETTER, QUOTED, quoted, unquoted
from misspec.formula.parser import TOKEN


class RandomTerm(NamedTuple):
    terms: str
    """Those whose coefficients vary between groups."""
    columns: tuple[str, ...]
    """Rows with the same values in all of these are one group."""
    is_correlated: bool

    @property
    def written(self) -> str:
        names = (name if name.isidentifier() else quoted(name) for name in self.columns)
        return f"({self.terms} {'|' if self.is_correlated else '||'} {':'.join(names)})"


def split_random_terms(formula: str) -> tuple[str, list[RandomTerm]]:
    """The formula without its random effects, and those. (1 | a/b) is (1 | a) + (1 | a:b)."""
    kept, found, pieces = "", list[RandomTerm](), _outer_pieces(formula)
    for place, piece in enumerate(pieces):
        before = kept.rstrip()
        if not _is_random(before, piece):
            kept += piece
            continue
        after = "".join(pieces[place + 1 :]).strip() or "+"
        is_in_first_part = "~" in pieces[:place] and "|" not in pieces[:place]
        if not is_in_first_part or before[-1] not in "~+" or after[0] not in "+-|":
            raise SpecificationError(
                f"Random effects are added to the first part of a formula, as in y ~ x + {piece}. "
                f"In {formula!r} they are somewhere else."
            )
        found += _random_terms(piece)
        kept = f"{before} 1" if before[-1] == "~" else before[:-1].rstrip()
    return kept, found


def with_random_slope(formula: str, term: str, group: str) -> str:
    """The formula with one more effect in the first bracket for the groups with this name."""
    pieces = _outer_pieces(formula)
    for place, piece in enumerate(pieces):
        found = _random_terms(piece) if _is_random("".join(pieces[:place]), piece) else []
        if group in (names := [":".join(each.columns) for each in found]):
            at = names.index(group)
            found[at] = found[at]._replace(terms=f"{found[at].terms} + {term}")
            pieces[place] = " + ".join(each.written for each in found)
            break
    return "".join(pieces)


def _is_random(before: str, piece: str) -> bool:
    """Whether it is a bracket with a bar, which holds no call's arguments."""
    is_call = re.fullmatch(rf"[`.)\]]|{LETTER}", before[-1:])
    return piece[0] + piece[-1] == "()" and not is_call and "|" in _outer_pieces(piece[1:-1])


def _outer_pieces(text: str) -> list[str]:
    """The tokens, with each outermost bracket and all that it holds as one."""
    pieces, depth = list[str](), 0
    for token in TOKEN.findall(text):
        if depth > 0:
            pieces[-1] += token
        else:
            pieces.append(token)
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
    return pieces


def _random_terms(bracket: str) -> list[RandomTerm]:
    pieces = _outer_pieces(bracket[1:-1])
    bar = pieces.index("|")
    is_correlated = pieces[bar + 1 : bar + 2] != ["|"]
    terms = "".join(pieces[:bar]).strip()
    groups = [piece for piece in pieces[bar + (1 if is_correlated else 2) :] if not piece.isspace()]
    names, operators = groups[::2], groups[1::2]
    are_names = all(re.fullmatch(rf"{QUOTED}|(?:{LETTER}|\.)+", name) for name in names)
    if not (terms and are_names and len(groups) % 2 and set(operators) <= {":", "/"}):
        raise SpecificationError(
            f"Cannot read {bracket}. Write terms, a bar, and the column of groups, as in (1 + x | g). For "
            "groups within groups write (1 | school/class), and for combinations (1 | school:class)."
        )
    columns = tuple(unquoted(name) if name[0] == "`" else name for name in names)
    ends = [count for count, operator in enumerate([*operators, "/"], 1) if operator == "/"]
    return [RandomTerm(terms, columns[:end], is_correlated) for end in ends]
