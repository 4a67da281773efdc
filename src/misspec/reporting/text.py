"""Summaries as plain text."""

import textwrap
import unicodedata
from collections.abc import Callable

from misspec.reporting.summary import Summary, Table

WIDTH = 100
"""The columns of a terminal at which paragraphs are wrapped."""


def as_text(summary: Summary) -> str:
    body = [_table(part) if isinstance(part, Table) else _wrapped(part) for part in summary.body]
    notes = "\n".join(_wrapped(f"- {note}", "  ") for note in summary.notes)
    return "\n\n".join(filter(None, [_wrapped(summary.title), *body, notes]))


def printable(text: str) -> str:
    """Control characters in a name or level are shown, not sent to the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def padded_rows(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    """The header and rows, escaped, with words lined up on the left and numbers on the right."""
    rows = [[escape(cell) for cell in row] for row in [table.header, *table.rows]]
    for place in range(len(table.header)):
        widths = [_width(row[place]) for row in rows]
        widest = max(widths)
        for row, width in zip(rows, widths, strict=True):
            gap = " " * (widest - width)
            row[place] = row[place] + gap if place < table.text_columns else gap + row[place]
    return rows


def _width(text: str) -> int:
    """The columns that the text takes on a terminal."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        printable(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _table(table: Table) -> str:
    header, *rows = padded_rows(table, printable)
    rule = ["-" * _width(name) for name in header]
    if table.footer_rows:
        rows.insert(-table.footer_rows, rule)
    return "\n".join("  ".join(row).rstrip() for row in [header, rule, *rows])
