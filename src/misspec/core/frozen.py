"""A user's function as it was at a fit, here and in any process that it is sent to.

The user's own function runs for as long as it is unchanged. After that a shallow copy runs, if it gives
what the function gave on a small probe. Otherwise the work is refused.
"""

import annotationlib
import copy
import functools
import inspect
import pickle
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.optional_jax import float64, is_jax_array, traces_under
from misspec.core.pickling import UNPICKLABLE, dumps
from misspec.core.snapshot import Snapshot
from misspec.core.tolerances import SAME_OUTPUT
from misspec.errors import SpecificationError

Function = Callable[..., Any]
Probe = Callable[[Function], Any]
"""Calls a function on small, fixed arguments, such as it gets in real use. It must be picklable."""
Outputs = list[Array] | None
"""What a probe gave, or None if it failed or is random."""

PROBE_ROWS = 200
"""How many rows a probe has. A simulator of 0s and 1s needs many to show a change."""
REPEATS_BEFORE_REFUSAL = 20
"""How often a probe must give the same new outputs. Random 0s and 1s can agree a few times by chance."""
CHANGED = (
    "has changed since it was fitted: something that it reads has another value, or differs in this process. "
    "Put that value back, or fit again."
)
"""The end of the refusal."""

_is_pickling: ContextVar[bool] = ContextVar("is_pickling", default=False)


class Frozen:
    """A function that behaves as it did when this was made, or else refuses to run."""

    def __init__(self, function: Function, probe: Probe | None = None) -> None:
        self.original = function
        self._probe: Probe | None = None
        self._outputs: Outputs = None
        self._snapshot: Snapshot | None = Snapshot(function)
        self._versions: tuple[Function, ...] = (function, self._snapshot.copy)
        # JAX remembers a jitted function with the globals that it read, so each state has its own traces.
        self._state = self._snapshot.state
        if probe:
            self.hold_to(probe)

    def hold_to(self, probe: Probe) -> None:
        """From here on it must give what it gives this probe, unless it is already held to another."""
        if self._probe is None:
            with traces_under(self._state):
                self._outputs = steady_outputs(functools.partial(probe, self.original))
            self._probe = probe
            self.ignore_own_writes()

    def versions(self) -> tuple[Function, ...]:
        """The functions that may behave as it did, the likeliest first."""
        if self._snapshot is None or not self._snapshot.has_changed():
            return self._versions
        return () if self._probe and self._outputs is None else self._versions[::-1]

    def current(self) -> Function:
        """The version that passes the probe. In a loop, ask for it once."""
        for function in self.versions():
            if self._passes_probe(function):
                return functools.partial(self._call, function)
        name = getattr(self.original, "__name__", "<lambda>")
        raise SpecificationError(f"Your function {name} {CHANGED}")

    def _passes_probe(self, function: Function) -> bool:
        with traces_under(self._state):
            return self._probe is None or still_gives(functools.partial(self._probe, function), self._outputs)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.current()(*arguments, **named)

    def ignore_own_writes(self) -> None:
        if self._snapshot is not None:
            self._snapshot.ignore_own_writes()

    def _call(self, function: Function, /, *arguments: Any, **named: Any) -> Any:
        """Any use of JAX is in float64, and an array of JAX's comes back as one of NumPy's."""
        with float64(), traces_under(self._state):
            value = function(*arguments, **named)
        if function is self.original:
            self.ignore_own_writes()
        return np.asarray(value) if is_jax_array(value) else value

    def __getstate__(self) -> tuple[Any, ...]:
        """A fit that the function reaches goes without its own functions, which may reach this fit again."""
        return dumps(()) if _is_pickling.get() else self._pickled, self._probe, self._outputs, self._state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        content, self._probe, self._outputs, self._state = state
        self._snapshot, self._versions = None, _unpickled(content)
        self.original = self._versions[-1] if self._versions else _left_out

    @functools.cached_property
    def _pickled(self) -> bytes:
        """The copy goes first, since the original may go by its name, and so without its globals."""
        versions = self.versions()
        token = _is_pickling.set(True)
        try:
            return dumps(tuple(sorted(versions, key=lambda each: each is self.original)))
        except UNPICKLABLE:  # such as a lock among those globals
            return dumps(versions[:1])
        finally:
            _is_pickling.reset(token)


def signature(function: Function) -> inspect.Signature:
    """Its annotations are not evaluated, since they may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def probe_at(*arguments: Any, **named: Any) -> Probe:
    """The probe that passes fresh copies of these arguments."""
    return functools.partial(_call_on_copies, arguments, named)


def steady_outputs(call: Callable[[], Any]) -> Outputs:
    outputs = _outputs_of(call)
    return outputs if outputs is not None and is_same_output(_outputs_of(call), outputs) else None


def still_gives(call: Callable[[], Any], outputs: Outputs) -> bool:
    """False only if it fails, or steadily gives something else: random numbers of its own are no change."""
    if outputs is None or is_same_output(now := _outputs_of(call), outputs):
        return True
    return not all(is_same_output(_outputs_of(call), now) for _ in range(REPEATS_BEFORE_REFUSAL))


def _outputs_of(call: Callable[[], Any]) -> Outputs:
    try:
        with float64(), np.errstate(all="ignore"):
            return _arrays(call())
    except Exception:  # a real call reports its own errors
        return None


def is_same_output(now: Outputs, then: Outputs) -> bool:
    if now is None or then is None or len(now) != len(then):
        return now is then
    return all(map(_is_close, now, then, strict=True))


def _is_close(now: Array, then: Array) -> bool:
    if now.shape != then.shape or now.dtype.kind != "f" or then.dtype.kind != "f":
        return np.array_equal(now, then)
    return now.tobytes() == then.tobytes() or np.allclose(now, then, SAME_OUTPUT, atol=0, equal_nan=True)


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [array for each in value for array in _arrays(each)]
    return [np.array(value)]


def _call_on_copies(arguments: tuple[Any, ...], named: dict[str, Any], function: Function) -> Any:
    return function(*copy.deepcopy(arguments), **copy.deepcopy(named))


def _left_out(*arguments: Any) -> None:
    """Stands for a function that could not be sent."""


@functools.lru_cache(maxsize=32)
def _unpickled(content: bytes) -> tuple[Function, ...]:
    """A worker is sent the same function with each task, and unpacks it once."""
    return tuple(pickle.loads(content))
