"""Turn functions and their arguments into bytes for another process, and back."""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from misspec.core.frozen import Frozen, PrecisePickler, is_users_function
from misspec.errors import SpecificationError

Lighten = Callable[[Any], Any]
"""Gives a smaller object to send in place of its argument, or the argument itself."""


def pack(value: Any, lighten: Lighten | None = None) -> tuple[bytes, list[Any]]:
    """The bytes, and the Dask futures they refer to, whose values `unpack` needs."""
    buffer = io.BytesIO()
    packer = _Packer(buffer, lighten)
    packer.dump(value)
    return buffer.getvalue(), packer.futures


def unpack(packed: bytes, values: Sequence[Any] = ()) -> Any:
    try:
        return _Unpacker(io.BytesIO(packed), values).load()
    except ImportError as error:
        raise SpecificationError(
            f"A worker cannot import what the work needs: {error}. Install it on every worker, or define "
            "your functions in the main script."
        ) from error


class _Packer(PrecisePickler):
    def __init__(self, buffer: io.BytesIO, lighten: Lighten | None) -> None:
        super().__init__(buffer)
        self.lighten = lighten
        self.futures: list[Any] = []
        self.future_type = getattr(sys.modules.get("distributed"), "Future", ())

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, self.future_type):
            return None
        self.futures.append(value)
        return len(self.futures) - 1

    def reducer_override(self, value: Any) -> Any:
        if self.lighten is not None and (lighter := self.lighten(value)) is not value:
            return _itself, (lighter,)
        if is_users_function(value):  # a worker that imported it would miss any change to its globals
            return getattr, (Frozen(value), "function")
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, values: Sequence[Any]) -> None:
        super().__init__(buffer)
        self.values = values

    def persistent_load(self, place: int) -> Any:
        return self.values[place]


def _itself(value: Any) -> Any:
    return value
