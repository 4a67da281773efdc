"""Which files a folder, a pattern or a list of paths stands for."""

import contextlib
import filecmp
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from misspec.errors import DataError, listing
from misspec.io.files import NoRows, open_file

# What operating systems, editors and writers of data leave beside it: hidden, system, lock and backup files.
_SYSTEM = re.compile(
    r"\..*|_[^=]*|~.*|.*~|#.*#|(eh)?thumbs(_vista)?\.db|desktop\.ini|icon\r|\$recycle\.bin|lost\+found|@eadir"
    r"|system volume information|.*_\$folder\$|.*zone\.identifier"
    r"|.*\.(lock|lck|laccdb|te?mp|bak|swp|crc|lnk|url|crdownload)",
    re.IGNORECASE,
)
# What people keep beside it: documents, pictures and programs.
_DOCUMENT = re.compile(
    r"readme(?!.*\.(csv|parquet)$).*|licen[cs]e(-[a-z]+)?(\.txt|\.rst)?"
    r"|.*\.(md|json|ya?ml|toml|ini|pdf|log|docx?|pptx?|html?|png|jpe?g|svg|py|ipynb|r|rmd|rproj|do|sps|sas|sh)",
    re.IGNORECASE,
)
# The end of a name that tells only its format.
_FORMAT = re.compile(
    r"(\.(csv|tsv|txt|parquet|pq|xls[xmb]?|ods|dta|z?sav|por|xpt|sas7bdat|gz|bz2|zst|zip))+$"
)
_COMPARED_BYTES = 65_536  # files are compared in full only if they start alike


class Found(NamedTuple):
    name: str
    path: Path
    keys: dict[str, str]
    """The `column=value` folders that the file is in."""


def names_several_files(path: str | os.PathLike[str]) -> bool:
    location = Path(path).expanduser()
    return os.fspath(path) != "" and (
        location.is_dir() or (glob.has_magic(str(location)) and not location.exists())
    )


def data_files(sources: Sequence[str | os.PathLike[str]]) -> tuple[list[Found], list[str]]:
    """The files in order, and the names of what was left out. A file named outright is always data."""
    files, skipped = [], []
    for source in [os.fspath(source) for source in sources]:
        if names_several_files(source):
            found, others = _search(Path(source).expanduser())
            _refuse_copies(found)
            files += found
            skipped += others
        else:
            files.append(Found(source, Path(source).expanduser().resolve(), {}))
    if not files:
        left_out = f" {left_out_note(skipped)}" if skipped else ""
        raise DataError(
            f"There are no data files in {listing(map(os.fspath, sources))}. Check the path.{left_out}"
        )
    if len({file.path for file in files}) < len(files):
        raise DataError("The list of files names one more than once, so its rows would count twice.")
    return files, skipped


def left_out_note(skipped: Sequence[str]) -> str:
    return f"Left out {listing(skipped)}, as not data."


def _search(location: Path) -> tuple[list[Found], list[str]]:
    if location.is_dir():
        root, matches = location, [location]
    else:
        depth = next(i for i, part in enumerate(location.parts) if glob.has_magic(part))
        root = Path(*location.parts[:depth])
        matches = list(map(Path, glob.glob(str(location), recursive=True)))  # noqa: PTH207
    files, system, documents = [], [], []
    for path in sorted({file for match in matches for file in _walk(match, root)}, key=_natural_order):
        inner = path.relative_to(root)
        if any(map(_SYSTEM.fullmatch, (part for part in inner.parts if part != ".."))):
            system.append(str(inner))
        elif _DOCUMENT.fullmatch(path.name):
            documents.append(str(inner))
        else:
            pairs = (folder.split("=", 1) for folder in inner.parts[:-1] if "=" in folder)
            keys = {unquote(column): unquote(value) for column, value in pairs}
            files.append(Found(str(path), path.resolve(), keys))
    # A skipped name that looks like data comes first, since a long list is cut short.
    return files, sorted([*system, *documents], key=lambda name: not _FORMAT.search(name.lower()))


def _walk(path: Path, root: Path) -> Iterator[Path]:
    """The files under a path. A system folder is not entered."""
    if not path.is_dir() or (path != root and _SYSTEM.fullmatch(path.name)):
        yield path
        return
    try:
        entries = list(path.iterdir())
    except OSError as error:
        raise DataError(f"The folder {path} cannot be read: {error.strerror}.") from error
    for entry in entries:
        if not path.resolve().is_relative_to(entry.resolve()):
            yield from _walk(entry, root)


def _natural_order(path: Path) -> list[list[Any]]:
    """part-2 comes before part-10."""
    pieces = (re.split(r"([0-9]+)", part) for part in path.parts)
    return [
        [int(piece) if i % 2 else piece for i, piece in enumerate(each)] + [-1, part]
        for each, part in zip(pieces, path.parts, strict=True)
    ]


def _refuse_copies(files: Sequence[Found]) -> None:
    """A copy has another file's name in another format, or its bytes under any name."""
    namesakes: dict[Path, Path] = {}
    alike: dict[Any, Path] = {}
    for _, path, keys in files:
        earlier = namesakes.setdefault(path.parent / _FORMAT.sub("", path.name.lower()), path)
        is_copy = earlier.name.lower() != path.name.lower()
        if not is_copy and (start := _first_bytes(path)):
            earlier = alike.setdefault((hash(start), path.stat().st_size, *keys.items()), path)
            is_link = earlier.samefile(path)  # which nobody makes by accident
            is_copy = not is_link and filecmp.cmp(earlier, path, shallow=False) and _has_rows(path)
        if is_copy:
            raise DataError(
                f"{earlier} and {path.name} look like copies of one table, whose rows would count twice. "
                "Move one away, give a pattern such as *.parquet, or pass a list of the files to use."
            )


def _first_bytes(path: Path) -> bytes:
    """Nothing for a file that cannot be read, which is reported when it is opened."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_COMPARED_BYTES)
    return b""


def _has_rows(path: Path) -> bool:
    try:
        open_file(path)
    except DataError as error:
        return not isinstance(error, NoRows)
    return True
