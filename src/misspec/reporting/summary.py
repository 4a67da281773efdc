"""What a result has to say, apart from how it is shown. Text and HTML are both drawn from this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """Cells are already formatted, and hold plain text. Each renderer escapes them."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """How many columns on the left hold words. The rest are numbers."""
    footer_rows: int = 0
    """How many rows at the end are set apart by a rule."""


@dataclass(frozen=True)
class Summary:
    title: str
    body: Sequence[str | Table]
    """Paragraphs and tables, the most important first."""
    notes: Sequence[str] = ()


def number(value: float | None, digits: int = 4) -> str:
    """A number to `digits` significant figures, or a dash if there is none."""
    if value is None or math.isnan(value):
        return "-"
    if 10**digits - 0.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}".removesuffix(".") if value else "0"


def pvalue(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return "<1e-300" if value < 1e-300 else f"{value:.1e}" if value < 0.001 else f"{value:.3f}"


def p_equals(value: float) -> str:
    """For use in a sentence: "p = 0.031"."""
    return f"p = {pvalue(value)}".replace("= <", "< ")
