"""What a user can say about how files are to be read."""

import os
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from misspec.errors import SpecificationError


@dataclass(frozen=True)
class ReadOptions:
    sheet: str | int | None = None  # a name, or a number from 1
    encoding: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.sheet, bool) or not isinstance(self.sheet, str | Integral | None):
            raise SpecificationError(f"The sheet must be one name, or a number from 1, not {self.sheet!r}.")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except LookupError, TypeError, ValueError:
            raise SpecificationError(
                f"There is no encoding {self.encoding!r}. Give one such as utf-8, cp1251 or shift_jis."
            ) from None


@dataclass(frozen=True, eq=False)
class Files:
    """A path, pattern or list of paths, with the options by which to read them."""

    paths: Any
    options: ReadOptions


def names_files(data: Any) -> bool:
    paths = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def with_options(data: Any, sheet: str | int | None, encoding: str | None) -> Any:
    """The data, carrying any options that were given."""
    if sheet is None and encoding is None:
        return data
    if not names_files(data):
        raise SpecificationError(
            f"sheet and encoding are for files, but the data are a {type(data).__name__}. Remove them."
        )
    return Files(data, ReadOptions(sheet, encoding))
