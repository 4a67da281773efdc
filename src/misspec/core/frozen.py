"""A user's function as it was at one moment, here and in any process that it is sent to."""

import functools
import io
import pickle
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import cloudpickle
import numpy as np

from misspec.core.optional_jax import float64, load_jax, loaded_jax
from misspec.core.snapshot import Snapshot, is_users, plain_recipe
from misspec.errors import SpecificationError, first_line


class Frozen:
    """A private copy of a function, which later changes to what it reads cannot reach."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.original = function
        try:
            snapshot = Snapshot(function)
            self.function: Callable[..., Any] = snapshot.copy()
        except Exception as error:
            raise SpecificationError(
                "A fit keeps a copy of your function, but something that it reads cannot be copied "
                f"({type(error).__name__}: {first_line(error)}). Take the numbers that it needs out of that "
                "object beforehand."
            ) from error
        self.key = snapshot.key
        """Equal for copies of the same code in the same state."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Any use of JAX is in float64, and an array of JAX's comes back as one of NumPy's."""
        with float64():
            value = self.function(*arguments, **named)
        return np.asarray(value) if _is_jax_array(value) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._pickled,)

    @functools.cached_property
    def _pickled(self) -> bytes:
        """If the copy holds a lock or the like, an unchanged original may still go by its name."""
        try:
            return _dumps(self.function)
        except (TypeError, ValueError, pickle.PicklingError):
            if Snapshot(self.original).key != self.key:
                raise
            return _dumps(self.original)


def is_users_function(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return is_users_function(value.func)
    if isinstance(value, MethodType):
        return is_users_function(value.__func__)
    if isinstance(value, FunctionType):
        return is_users(value)
    return callable(value) and not isinstance(value, type) and is_users(type(value))


class PrecisePickler(cloudpickle.Pickler):
    """A plainly pickled JAX array would come back as float32, and a `custom_vjp` not at all."""

    def reducer_override(self, value: Any) -> Any:
        if _is_jax_array(value) and value.dtype in (np.float64, np.int64, np.complex128):
            return _jax_array, (pickle.dumps(value),)
        is_theirs = is_users(type(value)) or type(value) is getattr(loaded_jax(), "custom_vjp", None)
        return (is_theirs and plain_recipe(value)) or super().reducer_override(value)


def _is_jax_array(value: Any) -> bool:
    jax = loaded_jax()
    return jax is not None and isinstance(value, jax.Array)


def _jax_array(content: bytes) -> Any:
    load_jax()
    with float64():
        return pickle.loads(content)


def _dumps(value: Any) -> bytes:
    PrecisePickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


@functools.lru_cache(maxsize=32)
def _unpickled(content: bytes) -> Frozen:
    """A worker is sent the same function with each task, and unpacks it once."""
    return Frozen(pickle.loads(content))
