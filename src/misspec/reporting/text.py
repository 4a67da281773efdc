"""Summaries as plain text."""

import textwrap

from tabulate import tabulate

from misspec.reporting.summary import Summary, Table

WIDTH = 100


def as_text(summary: Summary) -> str:
    body = [_table(part) if isinstance(part, Table) else _wrapped(part) for part in summary.body]
    notes = "\n".join(_wrapped(f"- {note}", "  ") for note in summary.notes)
    return "\n\n".join(filter(None, [_wrapped(summary.title), *body, notes]))


def printable(text: str) -> str:
    """Control characters in a name or level are shown, not sent to the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        printable(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _table(table: Table) -> str:
    alignment = ["left" if i < table.text_columns else "right" for i in range(len(table.header))]
    rows = [[printable(cell) for cell in row] for row in table.rows]
    return tabulate(
        rows, [printable(name) for name in table.header], colalign=alignment, disable_numparse=True
    )
