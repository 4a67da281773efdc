"""Excel and OpenDocument workbooks."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from misspec.errors import DataError, listing
from misspec.io.columns.conversion import EXACT_INTEGERS
from misspec.io.columns.spelling import is_number
from misspec.io.files.cells import Row, is_blank
from misspec.io.files.layout import Grid
from misspec.io.files.source import Origin, missing_extra

# A merged range in a sheet's XML: its first column, first row and last row.
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)""")
# A cell in a sheet's XML: its column, and the number of its style.
_STYLED = re.compile(rb"""<(?:\w+:)?c r=["']([A-Z]+)\d+["'][^>]*? s=["'](\d+)""")
_PERCENT_FORMATS = {"9", "10"}  # the built-in number formats that show a fraction as a percentage


class Workbook(Grid):
    """The sheet that was asked for, or else the only visible one that holds a table."""

    unit = "row"

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        try:
            import fastexcel
        except ImportError:
            raise missing_extra(origin.name, "excel") from None
        content = origin.read()
        book = fastexcel.read_excel(content)
        if origin.options.sheet is None:
            name, self.cells = self._only_table(book)
        else:
            name = self._sheet_name(book.sheet_names)
            self.cells = _rows(book, name)
        if len(book.sheet_names) > 1:
            self.note(f"Of the {len(book.sheet_names)} sheets, {name!r} was read.")
        sheet, styles = _xml(content, name)
        # The reader leaves out empty columns at the left, but the XML counts them.
        used = book.load_sheet(name, header_row=None, dtypes="string").selected_columns
        margin = used[0].absolute_index if used else 0
        self._fill_down(sheet, margin)
        self.percent_columns = {column - margin for column in _percent_columns(sheet, styles)}
        self.survey()
        # Stored numbers say nothing of what a comma means in a number typed as text.
        self.habits = replace(self.habits, decimal=None)

    def rows(self) -> Iterator[Row]:
        return iter(self.cells)

    def last_rows(self, count: int) -> list[Row]:
        return [row for row in self.cells[-count:] if row[0] >= self.first_line]

    def column_notes(self, column: int) -> list[str]:
        if column not in self.percent_columns:
            return []
        return [
            f"{self.header[column]!r} is formatted as percentages and was read as stored, so 12% is 0.12."
        ]

    def _sheet_name(self, names: list[str]) -> str:
        sheet = self.origin.options.sheet
        by_name = {name: name for name in names}
        by_number = {str(number): name for number, name in enumerate(names, start=1)}
        choices = by_number | by_name if isinstance(sheet, str) else by_name | by_number
        if str(sheet) not in choices:
            raise DataError(
                f"{self.origin.name} has no sheet {sheet!r}. Give a number from 1 to {len(names)}, or one of "
                f"the names {listing(map(repr, names), most=30)}."
            )
        return choices[str(sheet)]

    def _only_table(self, book: Any) -> tuple[str, list[Row]]:
        """A sheet of text is taken for notes, if a sheet of numbers is at least as long."""
        visible = (name for name in book.sheet_names if book.load_sheet(name, n_rows=0).visible == "visible")
        sheets = {name: _rows(book, name) for name in visible}
        numeric = [name for name, rows in sheets.items() if _has_numbers(rows)]
        longest = max((len(sheets[name]) for name in numeric), default=1)
        tables = [name for name, rows in sheets.items() if name in numeric or len(rows) > longest]
        if len(tables) > 1:
            raise DataError(
                f"{self.origin.name} has tables in the sheets {listing(map(repr, tables), most=30)}. "
                f"Choose one, as with sheet={tables[0]!r} or --sheet."
            )
        name = tables[0] if tables else book.sheet_names[0]
        return name, sheets.get(name, [])

    def _fill_down(self, sheet: bytes, margin: int) -> None:
        """Give the value of a merged cell to each row that it spans."""
        rows = dict(self.cells)
        for letters, first, last in _MERGED.findall(sheet):
            column, top, bottom = _column_number(letters) - margin, int(first), int(last)
            if top in rows and 0 <= column < len(rows[top]):
                for line in filter(rows.__contains__, range(top + 1, bottom + 1)):
                    rows[line][column] = rows[top][column]
                    self.note("A cell that is merged over several rows was read as the value of each.")


def _has_numbers(rows: list[Row]) -> bool:
    """Whether most rows hold a number."""
    return 2 * sum(any(map(is_number, cells)) for _, cells in rows) > len(rows)


def _xml(content: bytes, name: str) -> tuple[bytes, bytes]:
    """The XML of a sheet and of the styles. Only .xlsx files have them."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return b"", b""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return b"", b""
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        sheet = next(sheet for sheet in sheets if sheet.get("name") == name)
        key = next(value for attribute, value in sheet.items() if attribute.endswith("}id"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        target = next(link.attrib["Target"] for link in links if link.get("Id") == key)
        styles = archive.read("xl/styles.xml") if "xl/styles.xml" in archive.namelist() else b""
        return archive.read("xl/" + target.removeprefix("/").removeprefix("xl/")), styles


def _percent_columns(sheet: bytes, styles: bytes) -> set[int]:
    if not styles:
        return set()
    root = ElementTree.fromstring(styles)
    custom = {
        each.get("numFmtId") for each in root.iterfind(".//{*}numFmt") if _scales(each.get("formatCode", ""))
    }
    formats = [style.get("numFmtId") for style in root.iterfind("{*}cellXfs/{*}xf")]
    chosen = {i for i, number in enumerate(formats) if number in custom or number in _PERCENT_FORMATS}
    cells = set(_STYLED.findall(sheet)) if chosen else set()
    return {_column_number(letters) for letters, style in cells if int(style) in chosen}


def _scales(number_format: str) -> bool:
    """A percent sign multiplies by 100, unless it is quoted or escaped."""
    return "%" in re.sub(r'"[^"]*"|\\.', "", number_format)


def _column_number(letters: bytes) -> int:
    """A is 0, and AA is 26."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1


def _rows(book: Any, name: str) -> list[Row]:
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    if not sheet.height:
        return []
    # As text, numbers come rounded to nine decimals, so their values are fetched apart.
    # Text has no truth value, which tells a stored number from a long id that is stored as text.
    numbers, truths = (
        book.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind).to_arrow()
        for kind in ("float", "boolean")
    )
    columns = [
        map(_cell, *(cells.to_pylist() for cells in readings), strict=True)
        for readings in zip(sheet.to_arrow().columns, numbers.columns, truths.columns, strict=True)
    ]
    rows = enumerate(zip(*columns, strict=True), start=1)
    return [(line, list(cells)) for line, cells in rows if not is_blank(cells)]


def _cell(text: str | None, value: float | None, truth: bool | None) -> str:
    if text is None:
        return ""
    if value is None:
        return text.removesuffix(" 00:00:00")
    if truth and abs(value) >= EXACT_INTEGERS:
        return f"{value:.16e}"
    return repr(value) if is_number(text) and float(text) != value else text
