"""A call as the user would type it: in Python, or as a command where that is the interface in use."""

import json
import os
import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np

from misspec.errors import spelt
from misspec.inference.covariance.hac import HAC
from misspec.io.parts.tables import DividedTable
from misspec.io.read_options import Files, names_files
from misspec.models.call import Call

MOST_LISTED = 100
"""A longer list is a column of data."""


def spelt_call(call: Call, data: Any) -> str:
    """What cannot be written out, such as a table or an array, stands under the name of its argument."""
    files = data.files if isinstance(data, DividedTable) else data
    paths, reading = (files.paths, vars(files.options)) if isinstance(files, Files) else (files, {})
    keywords = call.with_keywords(**reading).keywords
    if spelt("family") != "family":
        words = ["FILE"] if not names_files(paths) else paths if isinstance(paths, list | tuple) else [paths]
        flags = [word for item in keywords.items() for word in _flags(*item)]
        return shlex.join(
            ["misspec", "fit", *map(str, words), call.formula, f"--family={call.family}", *flags]
        )
    arguments = [
        _literal(call.formula),
        _literal(paths) if names_files(paths) else "data",
        _literal(call.family) or "family",
        *(f"{name}={_literal(value) or name}" for name, value in keywords.items()),
    ]
    return f"ms.fit({', '.join(map(str, arguments))})"


def _literal(value: Any) -> str | None:
    match value:
        case np.generic():
            return _literal(value.item())
        case str() | os.PathLike():
            text = os.fspath(value)
            return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)
        case float() if not np.isfinite(value):
            return f'float("{value}")'
        case int() | float():
            return repr(value)
        case list() | tuple() if len(value) <= MOST_LISTED:
            items = [_literal(item) for item in value]
            return None if None in items else f"[{', '.join(map(str, items))}]"
        case HAC():
            given = {name: each for name, each in vars(value).items() if each is not None}
            return f"ms.HAC({', '.join(f'{name}={_literal(each) or name}' for name, each in given.items())})"
    return None


def _flags(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, HAC):
        yield "--cov=hac"
        yield from (f"--{key}={each}" for key, each in vars(value).items() if each is not None)
    else:
        flag = spelt(name)
        yield from (f"{flag}={each}" for each in (value if isinstance(value, list | tuple) else [value]))
