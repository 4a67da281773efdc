"""A user's JAX function: frozen, recorded once, and compiled for a few padded shapes in one shared cache."""

import abc
import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import numpy as np

from misspec.core.arrays import Array
from misspec.core.frozen import (
    CHANGED,
    Frozen,
    Function,
    Outputs,
    is_same_output,
    steady_outputs,
    still_gives,
)
from misspec.core.optional_jax import load_jax, traces_under
from misspec.core.snapshot import Snapshot
from misspec.errors import SpecificationError
from misspec.models.autodiff.jaxprs import Recording, jit
from misspec.models.autodiff.user_errors import explaining

Kernel = Callable[..., Callable[..., Any]]
"""`kernel(function, is_reverse, *settings)` builds what is to be compiled. If `is_reverse`, it must do
without forward-mode derivatives."""
MOST_CACHED = 128
"""How many compiled kernels are kept, and how many traces."""


class Traced(abc.ABC):
    """A frozen function, with the arithmetic that it does on arguments like its `examples`."""

    subject: ClassVar[str]
    """What a message calls it."""
    signature: ClassVar[str]
    """The arguments that it should take, in words."""
    frozen: Frozen
    _first: tuple[tuple[str, str], list[Outputs]] | None = None
    """The outline of the first trace and its callbacks' outputs, once it may have to be made again."""

    @property
    @abc.abstractmethod
    def examples(self) -> tuple[Any, ...]:
        """Arguments for `apply`: arrays, or dicts of them."""

    @abc.abstractmethod
    def apply(self, function: Function, *arguments: Any) -> Any:
        """Call a version of the user's function."""

    @property
    def recording(self) -> Recording:
        return self._trace.recording

    @functools.cached_property
    def _trace(self) -> _Trace:
        if self._first is None:
            with explaining(self.frozen.original, self.subject, self.signature):
                trace = self._trace_of(self.frozen.original)
            self.frozen.ignore_own_writes()
            return trace
        failure = None
        for function in self.frozen.versions():
            try:
                if (trace := self._trace_of(function)).matches(*self._first):
                    return trace
            except Exception as error:
                failure = error
        load_jax()  # its absence is no change
        raise SpecificationError(f"{self.subject} {CHANGED}") from failure

    def _trace_of(self, function: Function) -> _Trace:
        def record() -> Recording:
            return Recording(functools.partial(self.apply, function), self.examples)

        recording = record()
        if not (recording.calls_python or recording.has_inner_functions):
            return _Trace(recording, None)
        # JAX remembers a loop's body or a jitted function, with the globals that it read back then.
        with traces_under(object()):
            is_stale = record().digests != recording.digests
        if is_stale or any(each.snapshot and each.snapshot.has_changed() for each in list(_recent)):
            load_jax().clear_caches()
            _recent.clear()
            recording = record()
        trace = _Trace(recording, Snapshot(function))
        if same := next(
            (each for each in list(_recent) if trace.is_same(each) and not each.has_changed()), None
        ):
            return same
        _recent.append(trace)
        return trace

    def compiled(self, kernel: Kernel, *settings: Hashable, order: int, is_guarded: bool = False) -> Any:
        """A kernel that takes derivatives up to `order`. It runs in float64, and returns NumPy arrays."""
        trace = self._trace
        if trace.recording.calls_python and trace.has_changed():
            vars(self).update(self.__getstate__())
            vars(self).pop("_trace", None)
            trace = self._trace
        compiled = _compiled(trace.recording, kernel, settings, is_guarded)

        def run(*arguments: Any) -> Any:
            with explaining(self.frozen.original, self.subject, self.signature, order):
                outputs = run_jax(compiled, *arguments)
            if trace.snapshot and trace.recording.callbacks:
                trace.snapshot.ignore_own_writes()
            return outputs

        return run

    def __getstate__(self) -> dict[str, Any]:
        """A trace cannot be pickled, so it is made again and held against this one."""
        state = {name: value for name, value in vars(self).items() if name != "_trace"}
        return state | {"_first": self._first or (self.recording.outline, self._trace.outputs)}


class _Trace:
    """A recording, with the means to notice a change in the callbacks and rules that it still calls."""

    def __init__(self, recording: Recording, snapshot: Snapshot | None) -> None:
        self.recording, self.snapshot = recording, snapshot
        self._probes = [functools.partial(call, *map(_made_up, kinds)) for call, kinds in recording.callbacks]
        self.outputs = list(map(steady_outputs, self._probes))
        if snapshot:
            snapshot.ignore_own_writes()

    def _gave(self, outputs: list[Outputs]) -> bool:
        return len(outputs) == len(self.outputs) and all(
            map(is_same_output, outputs, self.outputs, strict=True)
        )

    def has_changed(self) -> bool:
        if self.snapshot and self.snapshot.has_changed():
            return True
        return not all(map(still_gives, self._probes, self.outputs, strict=True))

    def matches(self, outline: tuple[str, str], outputs: list[Outputs]) -> bool:
        """Another version of JAX may record other steps, so its outline cannot be compared."""
        own = self.recording.outline
        return own[0] != outline[0] or (own == outline and self._gave(outputs))

    def is_same(self, other: _Trace) -> bool:
        assert self.snapshot and other.snapshot
        is_alike = self.recording.digests == other.recording.digests and self._gave(other.outputs)
        return is_alike and self.snapshot.state == other.snapshot.state


_recent: collections.deque[_Trace] = collections.deque(maxlen=MOST_CACHED)
"""The latest traces of functions with inner functions, callbacks or rules."""


def _made_up(kind: Any) -> Array:
    return np.linspace(0.6, 0.9, kind.size).reshape(kind.shape).astype(kind.dtype)


@functools.lru_cache(maxsize=MOST_CACHED)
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
        except TypeError, NotImplementedError:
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
