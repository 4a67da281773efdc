"""Change a formula as text, so that the rest of it stays as the user wrote it."""

import keyword
import re
from collections.abc import Iterator, Sequence

from misspec.formula.expression import LETTER, QUOTED, STRING, Factor, Lookup, quoted, unquoted

_TOKEN = re.compile(rf"{STRING}|{QUOTED}|(?:{LETTER}|\.)+|.", re.DOTALL)


def written(factor: Factor) -> str:
    """As a formula takes it."""
    if factor.node != Lookup(factor.expr):
        is_call = re.match(r"[\w.]+\(", factor.expr) and len(_split(factor.expr, *"+-*/%<>=!&|")) == 1
        return factor.expr if is_call else f"{{{factor.expr}}}"
    name = factor.expr
    return name if name.isidentifier() and not keyword.iskeyword(name) else quoted(name)


def as_code(term: str) -> str:
    """What was `written`, as it stands inside a call."""
    return f"({term[1:-1]})" if term.startswith("{") else term


def first_argument(call: str) -> str:
    return _split(call[call.index("(") + 1 : -1], ",")[0]


def sides(formula: str) -> tuple[str, list[str]]:
    """The response, and each part of the right side."""
    response, right = _split(formula, "~")
    return response, [part or "1" for part in _split(right, "|")]


def joined(response: str, parts: Sequence[str]) -> str:
    return f"{response} ~ {' | '.join(parts)}"


def with_term(part: str, term: str) -> str:
    return term if part == "1" else f"{part} + {term}"


def with_replaced(part: str, old: Sequence[str], new: str) -> str:
    """With the term `new` in place of the terms `old`. Any products with those stay."""
    terms = _split(part, "+")
    if not all(terms.count(each) == 1 for each in old) or any("*" in _outer(term) for term in terms):
        return f"{part} - {' - '.join(old)} + {new}"
    return " + ".join(new if term == old[0] else term for term in terms if term not in old[1:])


def with_transformed(part: str, name: str, new: str) -> str:
    """With `new` for a column, in every term that has it as a factor. No other factor may read it."""
    tokens = _TOKEN.findall(part)
    following = [*tokens[1:], ""]
    changed = [
        new if (unquoted(token) if token[0] == "`" else token) == name and after != "(" else token
        for token, after in zip(tokens, following, strict=True)
    ]
    if "." in tokens:  # which stands for the column too
        return f"{''.join(changed)} - {written(Factor.of_column(name))} + {new}"
    return "".join(changed)


def _depths(text: str) -> Iterator[tuple[str, int]]:
    """Each token, and how many brackets are open after it."""
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        yield token, depth


def _outer(text: str) -> list[str]:
    return [token for token, depth in _depths(text) if not depth]


def _split(text: str, *symbols: str) -> list[str]:
    """At symbols that are outside all brackets and quotes."""
    pieces = [""]
    for token, depth in _depths(text):
        if token in symbols and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces]
