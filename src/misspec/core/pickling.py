"""Turn functions and their arguments into bytes for another process, and back."""

import io
import pickle
import sys
from annotationlib import ForwardRef
from collections.abc import Callable, Sequence
from types import FunctionType, LazyImportType
from typing import Any

import cloudpickle
import numpy as np

from misspec.core.optional_jax import float64, is_jax_array, load_jax
from misspec.core.snapshot import clone, imported, is_plain_object, is_users, with_attributes
from misspec.errors import SpecificationError

Lighten = Callable[[Any], Any]
"""Gives a smaller object to send in place of its argument, or the argument itself."""
UNPICKLABLE = (TypeError, ValueError, pickle.PicklingError)
"""What pickle raises for a lock, an open file and the like."""
READS_BY_TEXT = frozenset(("globals", "eval", "query"))
"""A function that calls one of these may read globals that its code does not name."""


def dumps(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def pack(value: Any, lighten: Lighten | None = None) -> tuple[bytes, list[Any]]:
    """The bytes, and the Dask futures they refer to, whose values `unpack` needs."""
    try:
        return _Packer(lighten, sends_globals=True).packed(value)
    except UNPICKLABLE:  # a worker can still import a function that reads such a thing
        return _Packer(lighten, sends_globals=False).packed(value)


def unpack(packed: bytes, values: Sequence[Any] = ()) -> Any:
    try:
        return _Unpacker(io.BytesIO(packed), values).load()
    except ImportError as error:
        raise SpecificationError(
            f"A worker cannot import what the work needs: {error}. Install it on every worker, or define "
            "your functions in the main script."
        ) from error


class _Pickler(cloudpickle.Pickler):
    """Plainly pickled, a JAX array would come back as float32, and the other cases here would fail."""

    def __init__(self, buffer: io.BytesIO, sends_globals: bool = False) -> None:
        super().__init__(buffer)
        self.sends_globals = sends_globals
        self.clones: dict[FunctionType, FunctionType] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LazyImportType):
            return _itself, (None if (found := imported(value)) is value else found,)
        if isinstance(value, ForwardRef):  # the type of a dataclass's field, which holds all the globals
            return str, (value.__forward_arg__,)
        if isinstance(value, FunctionType) and self._needs_clone(value):
            twin = self.clones.setdefault(value, clone(value, value.__globals__, value.__closure__))
            self.clones[twin] = twin
            if twin is not value:
                return _itself, (twin,)
        if is_jax_array(value) and value.dtype in (np.float64, np.int64, np.complex128):
            return _jax_array, (pickle.dumps(value),)
        trips_pickle = hasattr(type(value), "__getattr__") or hasattr(type(value), "defvjp")
        if trips_pickle and is_plain_object(value):
            return _blank, (type(value),), vars(value), None, None, with_attributes
        return super().reducer_override(value)

    def _needs_clone(self, function: FunctionType) -> bool:
        """Imported by name, it would miss a change to its globals. And a clone has no annotations to fail."""
        is_local = function.__module__ == "__main__" or "<" in function.__qualname__
        if is_local or function.__module__ not in sys.modules:
            return not _has_valid_annotations(function)
        return (
            self.sends_globals and is_users(function) and READS_BY_TEXT.isdisjoint(function.__code__.co_names)
        )


class _Packer(_Pickler):
    def __init__(self, lighten: Lighten | None, sends_globals: bool) -> None:
        self.buffer = io.BytesIO()
        super().__init__(self.buffer, sends_globals)
        self.lighten = lighten
        self.futures: list[Any] = []
        self.future_type = getattr(sys.modules.get("distributed"), "Future", ())

    def packed(self, value: Any) -> tuple[bytes, list[Any]]:
        self.dump(value)
        return self.buffer.getvalue(), self.futures

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, self.future_type):
            return None
        self.futures.append(value)
        return len(self.futures) - 1

    def reducer_override(self, value: Any) -> Any:
        if self.lighten is not None and (lighter := self.lighten(value)) is not value:
            return _itself, (lighter,)
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, values: Sequence[Any]) -> None:
        super().__init__(buffer)
        self.values = values

    def persistent_load(self, place: int) -> Any:
        return self.values[place]


def _has_valid_annotations(function: FunctionType) -> bool:
    try:
        return function.__annotations__ is not None
    except NameError:
        return False


def _jax_array(content: bytes) -> Any:
    load_jax()
    with float64():
        return pickle.loads(content)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _itself(value: Any) -> Any:
    return value
