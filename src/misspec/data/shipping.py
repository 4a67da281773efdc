"""Turn functions and their arguments into bytes for another process, and back."""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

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


class _Precise(cloudpickle.Pickler):
    """A plainly pickled JAX array would come back as float32."""

    def reducer_override(self, value: Any) -> Any:
        is_jax = isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))
        if is_jax and value.dtype == np.float64:
            return _jax_array, (np.asarray(value),)
        return super().reducer_override(value)


def _jax_array(values: Any) -> Any:
    import jax

    with jax.enable_x64(True):
        return jax.numpy.asarray(values)


class _Packer(_Precise):
    def __init__(self, buffer: io.BytesIO, lighten: Lighten | None) -> None:
        super().__init__(buffer)
        self.lighten = lighten
        self.futures: list[Any] = []
        self.future_type = getattr(sys.modules.get("distributed"), "Future", ())

    def persistent_id(self, value: Any) -> int | bytes | None:
        if isinstance(value, self.future_type):
            self.futures.append(value)
            return len(self.futures) - 1
        if not _is_users_function(value):
            return None
        _Precise(buffer := io.BytesIO()).dump(value)
        return buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if self.lighten is not None and (lighter := self.lighten(value)) is not value:
            return _itself, (lighter,)
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, values: Sequence[Any]) -> None:
        super().__init__(buffer)
        self.values = values

    def persistent_load(self, key: int | bytes) -> Any:
        return self.values[key] if isinstance(key, int) else _users_function(key)


@functools.lru_cache(maxsize=32)
def _users_function(packed: bytes) -> Any:
    """JAX compiles anew for each new function object, so a worker unpacks each one only once."""
    return pickle.loads(packed)


def _is_users_function(value: Any) -> bool:
    """Whether this is a function from outside misspec that cannot be imported by its name."""
    if not callable(value) or isinstance(value, type):
        return False
    function = value.func if isinstance(value, functools.partial) else value
    module = getattr(function, "__module__", None) or "builtins"
    if module.partition(".")[0] in ("misspec", "builtins", "functools", "operator"):
        return False
    name = getattr(value, "__qualname__", "")
    return module == "__main__" or getattr(sys.modules.get(module), name, None) is not value


def _itself(value: Any) -> Any:
    return value
