"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from misspec.data.files.layout import Grid, Row, filled, is_blank
from misspec.data.files.source import Origin, missing_extra
from misspec.data.files.spelling import is_number


class Workbook(Grid):
    """The first visible sheet that holds a table with numbers, or failing that, the longest."""

    unit = "row"

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        try:
            import fastexcel
        except ImportError:
            raise missing_extra(origin.name, "excel") from None
        book = fastexcel.read_excel(origin.content)
        self.cells: list[Row] = []
        chosen = None
        for name in book.sheet_names:
            rows = _rows(book, name)
            with_numbers = sum(filled(cells) > 1 and any(map(is_number, cells)) for _, cells in rows)
            is_table = 2 * with_numbers > len(rows)
            if is_table or len(rows) > len(self.cells):
                chosen, self.cells = name, rows
            if is_table:
                break
        if len(book.sheet_names) > 1:
            self.note(f"Of the {len(book.sheet_names)} sheets, {chosen!r} was read.")
        self.survey()
        # Stored numbers say nothing of what a comma means in a number typed as text.
        self.habits = replace(self.habits, decimal=None)

    def rows(self) -> Iterator[Row]:
        return iter(self.cells)


def _rows(book: Any, name: str) -> list[Row]:
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    if sheet.visible != "visible" or not sheet.height:
        return []
    # As text, numbers come rounded to nine decimals, so their values are fetched apart.
    numbers = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float")
    columns = [
        map(_cell, texts.to_pylist(), values.to_pylist())
        for texts, values in zip(sheet.to_arrow().columns, numbers.to_arrow().columns, strict=True)
    ]
    rows = enumerate(map(list, zip(*columns, strict=True)), start=1)
    return [(line, cells) for line, cells in rows if not is_blank(cells)]


def _cell(text: str | None, value: float | None) -> str:
    if text is None:
        return ""
    if value is None:
        return text.removesuffix(" 00:00:00")
    return repr(value) if is_number(text) and float(text) != value else text
