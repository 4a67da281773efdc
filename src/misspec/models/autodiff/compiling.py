"""A user's JAX function: frozen, recorded once, and compiled for a few padded shapes in one shared cache."""

import abc
import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import numpy as np

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.core.optional_jax import load_jax
from misspec.errors import SpecificationError
from misspec.models.autodiff.jaxprs import Recording, jit
from misspec.models.autodiff.user_errors import explaining

Kernel = Callable[..., Callable[..., Any]]
"""`kernel(function, is_reverse, *settings)` builds what is to be compiled. If `is_reverse`, it must do
without forward-mode derivatives."""


class Traced(abc.ABC):
    """A frozen function, with the arithmetic that it does on arguments like its `examples`."""

    subject: ClassVar[str]
    """What a message calls it."""
    signature: ClassVar[str]
    """The arguments that it should take, in words."""
    frozen: Frozen
    _outline: tuple[str, str] | None = None
    """Once it has been pickled, that of the first recording."""

    @property
    @abc.abstractmethod
    def examples(self) -> tuple[Any, ...]:
        """Arguments for `apply`: arrays, or dicts of them."""

    @abc.abstractmethod
    def apply(self, *arguments: Any) -> Any:
        """Call the user's function."""

    @functools.cached_property
    def recording(self) -> Recording:
        with self.explained():
            recording = Recording(self.apply, self.examples, self.frozen.key)
        if self._outline and self._outline != recording.outline and self._outline[0] == recording.outline[0]:
            raise SpecificationError(
                f"{self.subject} is not what it was when fitted: it reads something that a fit cannot keep, "
                "such as a file or a setting of an installed package, and that differs here. Read it into a "
                "variable outside the function, and fit again."
            )
        return recording

    def explained(self) -> contextlib.AbstractContextManager[None]:
        return explaining(self.frozen.function, self.subject, self.signature)

    def compiled(self, kernel: Kernel, *settings: Hashable, order: int, is_guarded: bool = False) -> Any:
        """A kernel that takes derivatives up to `order`. It runs in float64, and returns NumPy arrays."""
        compiled = _compiled(self.recording, kernel, settings, is_guarded)

        def run(*arguments: Any) -> Any:
            with explaining(self.frozen.function, self.subject, self.signature, order):
                return run_jax(compiled, *arguments)

        return run

    def __getstate__(self) -> dict[str, Any]:
        """A recording cannot be pickled, so it is made again and held against this one."""
        state = {name: value for name, value in vars(self).items() if name != "recording"}
        return state | {"_outline": self._outline or self.recording.outline}


@functools.lru_cache(maxsize=128)
def _compiled(recording: Recording, kernel: Kernel, settings: tuple[Any, ...], is_guarded: bool) -> Any:
    """Forward mode is faster, but most rules given by `custom_vjp`, as odeint's is, need reverse mode."""
    function = recording.function(is_guarded)
    forward, reverse = (
        jit(kernel(function, mode, *settings), recording.leaves_xla) for mode in (False, True)
    )
    chosen = forward

    def run(*arguments: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments)
        except (TypeError, NotImplementedError):
            if not recording.has_reverse_rule:
                raise
        chosen = reverse
        return reverse(*arguments)

    return run


def run_jax(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a JAX function in float64, which is a setting of each thread, and return NumPy arrays."""
    jax = load_jax()
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, function(*arguments))


def padded_length(length: int) -> int:
    """Each new shape costs a compile, so lengths are rounded up to one of two sizes per doubling."""
    step = max(1 << max(length.bit_length() - 2, 0), 64)
    return -(-length // step) * step


def padded(values: Array, length: int) -> Array:
    """`values` lengthened by repeating its last row, which is sure to be valid input."""
    if len(values) == length:
        return values
    out = np.empty((length, *values.shape[1:]), values.dtype)
    out[: len(values)], out[len(values) :] = values, values[-1]
    return out
