"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator
from dataclasses import replace

from misspec.data.files.layout import Grid, Row, is_blank
from misspec.data.files.source import Origin, missing_extra
from misspec.data.files.spelling import is_number


class Workbook(Grid):
    """The first visible sheet that holds a table."""

    unit = "row"

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        try:
            import fastexcel
        except ImportError:
            raise missing_extra(origin.name, "excel") from None
        book = fastexcel.read_excel(origin.content)
        self.cells: list[Row] = []
        for name in book.sheet_names:
            sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            if sheet.visible == "visible" and sheet.height > 1:
                # Numbers come rounded to nine decimals as text, so their values are fetched apart.
                numbers = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float")
                columns = [
                    list(map(_cell, texts.to_pylist(), values.to_pylist()))
                    for texts, values in zip(
                        sheet.to_arrow().columns, numbers.to_arrow().columns, strict=True
                    )
                ]
                rows = enumerate(map(list, zip(*columns, strict=True)), start=1)
                self.cells = [(line, cells) for line, cells in rows if not is_blank(cells)]
                if len(book.sheet_names) > 1:
                    self.note(f"Of the {len(book.sheet_names)} sheets, {name!r} was read.")
                break
        self.survey()
        # Stored numbers say nothing of what a comma means in a number typed as text.
        self.habits = replace(self.habits, decimal=None)

    def rows(self) -> Iterator[Row]:
        return iter(self.cells)


def _cell(text: str | None, value: float | None) -> str:
    if text is None:
        return ""
    if value is None:
        return text.removesuffix(" 00:00:00")
    return repr(value) if is_number(text) and float(text) != value else text
