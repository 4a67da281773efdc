"""Tell a file's format, and open it."""

import os
from pathlib import PurePath

from misspec.data.files.file import DataFile
from misspec.data.files.source import Origin, Source, reading
from misspec.data.read_options import ReadOptions

_SIGNATURES = {
    b"PAR1": "parquet",
    b"PK\x03\x04": "excel",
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


def open_file(path: str | os.PathLike[str], options: ReadOptions | None = None) -> DataFile:
    """Open delimited text, or an Excel, Parquet, Stata, SPSS or SAS file. "-" is standard input."""
    origin = Origin.of(path, options or ReadOptions())
    with reading(origin.name):
        return DataFile(_source(origin))


def _source(origin: Origin) -> Source:
    with origin.stream() as stream:
        start = stream.read(32)
    by_name = _SUFFIXES.get(PurePath(origin.name).suffix.lower())
    kind = next((kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), by_name)
    if kind is None:
        from misspec.data.files.delimited import Delimited

        return Delimited(origin)
    if kind == "excel":
        from misspec.data.files.excel import Workbook

        return Workbook(origin)
    from misspec.data.files.typed import Parquet, StatisticsFile

    return Parquet(origin) if kind == "parquet" else StatisticsFile(origin, kind)
