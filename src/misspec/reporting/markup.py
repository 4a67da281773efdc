"""Summaries as Markdown and LaTeX, in which every name and level stays text."""

import re

from misspec.reporting.summary import Summary, Table
from misspec.reporting.text import padded_rows, printable

# An underscore inside a word, and a # or sign that does not start the text, mean nothing to Markdown.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])|^[#+=]|^-(?!\d)|:(?=//)")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*`"}  # these can join what comes before them
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
"""The characters that LaTeX would take for commands, and how to print each."""


def as_markdown(summary: Summary) -> str:
    title = f"**{_markdown(summary.title)}**" if summary.title else ""
    body = [_pipe_table(part) if isinstance(part, Table) else _markdown(part) for part in summary.body]
    notes = "\n".join(f"- {_markdown(note)}" for note in summary.notes)
    return "\n\n".join(filter(None, [title, *body, notes]))


def as_latex(summary: Summary) -> str:
    """A fragment for \\input, with no float around it. It needs the booktabs package."""
    title = rf"\noindent\textbf{{{_latex(summary.title)}}}" if summary.title else ""
    body = [
        _tabular(part) if isinstance(part, Table) else rf"\noindent {_latex(part)}" for part in summary.body
    ]
    notes = [rf"\noindent{{\footnotesize {_latex(note)}\par}}" for note in summary.notes]
    return "\n\n".join(filter(None, [title, *body, "\n".join(notes)]))


def _markdown(text: str) -> str:
    escaped = _MARKDOWN.sub(r"\\\g<0>", printable(text).strip())
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)  # or it would start a list


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(_LATEX))


def _pipe_table(table: Table) -> str:
    header, *rows = padded_rows(table, _markdown)
    dashes = ["-" * max(len(name) - 1, 1) for name in header]
    rule = [f":{line}" if i < table.text_columns else f"{line}:" for i, line in enumerate(dashes)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def _tabular(table: Table) -> str:
    number = r"-?\d[\d.,]*(e[+-]\d+)?"

    def cell(text: str) -> str:
        is_numbers = re.fullmatch(rf"{number}\**|\[{number}, {number}\]\W?", text)
        return re.sub(r"(?<!e)-(?=\d)", "$-$", _latex(text)) if is_numbers else _latex(text)

    header, *rows = (" & ".join(row) + r" \\" for row in padded_rows(table, cell))
    if table.footer_rows:
        rows.insert(-table.footer_rows, r"\midrule")
    columns = ("l" * table.text_columns).ljust(len(table.header), "r")
    lines = [rf"\noindent\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])
