"""Tell a file's format, and open it."""

import functools
import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from misspec.errors import DataError, listing
from misspec.io.files.file import DataFile
from misspec.io.files.source import NoRows, Origin, Source, reading
from misspec.io.read_options import ReadOptions
lazy from misspec.io.files.delimited import Delimited
lazy from misspec.io.files.excel import Workbook
lazy from misspec.io.files.typed import Parquet, StatisticsFile

# How a zip archive starts, whether it has files or is empty. Most workbooks are zip archives too.
_ZIP = b"PK\x03\x04", b"PK\x05\x06"
# How each format starts.
_SIGNATURES = {
    b"PAR1": "parquet",
    _ZIP[0]: "excel",
    b"\xd0\xcf\x11\xe0": "excel",
    b"<stata_dta>": "dta",
    b"$FL2": "sav",
    b"$FL3": "sav",
    b"HEADER RECORD*******": "xport",
    bytes(12) + b"\xc2\xea\x81\x60": "sas7bdat",
}
# For formats with no signature, and so that a damaged file is not taken for text.
_SUFFIXES = {
    ".parquet": "parquet",
    ".xlsx": "excel",
    ".dta": "dta",
    ".sav": "sav",
    ".por": "por",
    ".xpt": "xport",
    ".sas7bdat": "sas7bdat",
}
# What an archive may hold besides its table: folders, hidden and system files, and documents.
_NOT_A_TABLE = re.compile(
    r"/$|(^|/)(\.[^./]|__MACOSX/|~\$|thumbs\.db$|desktop\.ini$|readme[^/]*$|licen[cs]e(\.txt)?$)"
    r"|\.(md|pdf|docx?|html?|json|ya?ml)$",
    re.IGNORECASE,
)


def open_file(
    path: str | os.PathLike[str], options: ReadOptions | None = None, after: Sequence[Path] = ()
) -> DataFile:
    """Open delimited text, or an Excel, Parquet, Stata, SPSS or SAS file. "-" is standard input.

    The file may end in summaries that also cover the files that it comes `after`.
    """
    source = _opened(path, options or ReadOptions())
    source.earlier = [functools.partial(_opened_unless_empty, each, source.origin.options) for each in after]
    return DataFile(source)


def _opened(path: str | os.PathLike[str], options: ReadOptions) -> Source:
    origin = Origin.of(path, options)
    with reading(origin.name):
        return _source(_unzipped(origin))


def _opened_unless_empty(path: Path, options: ReadOptions) -> Source | None:
    try:
        return _opened(path, options)
    except NoRows:
        return None


def _unzipped(origin: Origin) -> Origin:
    """The one table in a zip archive. Any other file is left as it is."""
    if not origin.read(4).startswith(_ZIP):
        return origin
    with zipfile.ZipFile(origin.handle()) as archive:
        names = archive.namelist()
    if {"[Content_Types].xml", "mimetype"}.intersection(names):  # an Excel or OpenDocument workbook
        return origin
    tables = [name for name in names if not _NOT_A_TABLE.search(name)]
    if not tables:
        raise DataError(f"{origin.name} holds no table. Name another file.")
    if len(tables) > 1:
        raise DataError(
            f"{origin.name} holds several files: {listing(tables)}. Unzip it, and name one, or the folder."
        )
    return replace(origin, name=f"{origin.name} ({tables[0]})", member=tables[0])


def _source(origin: Origin) -> Source:
    start = origin.read(32)
    by_name = _SUFFIXES.get(PurePath(origin.member or origin.name).suffix.lower())
    kind = next((kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), by_name)
    if origin.options.sheet is not None and kind != "excel":
        raise DataError(f"{origin.name} is not a workbook, so it has no sheets. Leave out the sheet.")
    if origin.options.encoding is not None and kind is not None:
        raise DataError(f"{origin.name} is not a text file, so it takes no encoding. Leave out the encoding.")
    if kind is None:
        return Delimited(origin)
    if kind == "excel":
        return Workbook(origin)
    return Parquet(origin) if kind == "parquet" else StatisticsFile(origin, kind)
