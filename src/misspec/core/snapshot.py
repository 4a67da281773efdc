"""What a user's function reads at one moment: a cheap check for changes to it, and a shallow copy.

Classes, libraries and large values are shared with the original. So the copy need not be the same
program, and whoever runs it has to check that first.
"""

import abc
import contextlib
import dis
import functools
import hashlib
import sys
import sysconfig
import uuid
from collections.abc import Callable, Hashable
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, LazyImportType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.optional_jax import loaded_jax

MOST_COPIED_CELLS = 20_000
"""A larger array or table is shared."""
MOST_COPIED_VALUES = 150
"""The most functions, objects, containers and arrays that are copied, and the longest container."""
SCALARS = (int, float, complex, str, bytes, np.generic, type(None))
"""The types that are compared by value."""
METHODS = (FunctionType, staticmethod, classmethod, property)
"""What a class holds if it is more than a list of settings."""
CUSTOM_STATE = frozenset(("__new__", "__slots__", "__reduce__", "__reduce_ex__", "__getstate__", "__del__"))
"""A class with one of these has objects that are more than their attributes."""

Names = frozenset[str]


class Snapshot:
    """Follows a function's globals, closure and defaults, and the attributes that its code names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._key: list[Any] = []
        self._checks: list[Callable[[], bool]] = []
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._stand_ins: dict[Any, SimpleNamespace] = {}
        self.copy: Callable[..., Any] = self._copied(function, frozenset())
        self.state = _name_of(tuple(self._key))
        """Equal for the same code in the same state, as far as it was followed."""

    def has_changed(self) -> bool:
        return not all(holds() for holds in self._checks)

    def ignore_own_writes(self) -> None:
        """Call this after the function has run. What it wrote, such as a count or a cache, is no setting."""
        self._checks = [holds for holds in self._checks if holds()]

    def _read(self, get: Callable[..., Any], *where: Any, names: Names) -> Any:
        """A copy of the value `get(*where)`, which is watched from here on."""
        value = imported(get(*where))
        self._checks.append(lambda: _is_same(imported(get(*where)), value))
        return self._copied(value, names)

    def _kept(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = value, copy  # the value is held so that its id stays its own
        return copy

    def _copied(self, value: Any, names: Names) -> Any:
        """`names` are all the words of the code that reads the value."""
        kind = type(value)
        if (kind is ModuleType or kind is type) and is_users(value):
            return self._settings(value, names)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if issubclass(kind, SCALARS):
            self._key.append((kind, repr(value)))
            return value
        copy = self._new_copy(value, names) if len(self._copies) < MOST_COPIED_VALUES else value
        self._key.append(_shared(value) if copy is value else kind)
        return self._kept(value, copy)

    def _new_copy(self, value: Any, names: Names) -> Any:
        kind, jax = type(value), loaded_jax()
        if kind is FunctionType:
            return self._function(value) if is_users(value) else value
        if kind is MethodType:
            return kind(
                self._copied(value.__func__, names), self._copied(value.__self__, _words(value.__func__))
            )
        if kind is functools.partial:
            parts = (value.func, value.args, value.keywords)
            function, arguments, named = self._copied(parts, _words(value.func))
            return kind(function, *arguments, **named)
        if kind in (tuple, list, dict, frozendict, set):
            return self._container(value, names) if len(value) <= MOST_COPIED_VALUES else value
        if kind in (np.ndarray, pd.Series, pd.DataFrame):
            return self._array(value) if value.size <= MOST_COPIED_CELLS else value
        if jax and kind is _jitted_type(jax) and is_users(inner := getattr(value, "__wrapped__", abs)):
            return jax.jit(self._copied(inner, names))
        return self._object(value, names) if is_plain_object(value) else value

    def _function(self, function: FunctionType) -> FunctionType:
        source, names = function.__globals__, _words(function)
        if id(source) not in self._namespaces:
            self._namespaces[id(source)] = dict(source)
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy: FunctionType = self._kept(function, clone(function, self._namespaces[id(source)], cells))
        self._key.append(function.__code__)
        for name in sorted(_globals_in(function.__code__) & source.keys()):
            copy.__globals__[name] = self._read(source.get, name, names=names)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._read(_contents, original, names=names)
        for name in ("__defaults__", "__kwdefaults__"):
            setattr(copy, name, self._read(getattr, function, name, names=names))
        return copy

    def _container(self, value: Any, names: Names) -> Any:
        self._key.append(len(value))
        self._kept(value, value)  # one that holds itself is followed once
        held = _items(value)
        self._checks.append(
            lambda: len(now := _items(value)) == len(held) and all(map(_is_same, now, held, strict=True))
        )
        if isinstance(value, dict | frozendict):
            self._key += value
            return type(value)({key: self._copied(each, names) for key, each in value.items()})
        return type(value)(self._copied(each, names) for each in value)

    def _array(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            content = value.tobytes()
            self._checks.append(lambda: value.tobytes() == content)
        else:
            self._checks.append(functools.partial(value.copy().equals, value))
        self._key.append(_shared(value))
        return value.copy()

    def _settings(self, holder: Any, names: Names) -> Any:
        """A module, or a class without methods, is replaced by those of its attributes that are named."""
        stand_in = self._stand_ins.setdefault(holder, SimpleNamespace())
        own, values = vars(holder), vars(stand_in)
        new = sorted((names & own.keys()) - values.keys())
        values.update(dict.fromkeys(new))  # two modules may import each other
        values.update({name: self._read(own.get, name, names=names) for name in new})
        self._key.append(holder)
        has_methods = isinstance(holder, type) and any(isinstance(each, METHODS) for each in own.values())
        return stand_in if values and not has_methods else holder

    def _object(self, value: Any, names: Names) -> Any:
        """An object of the same class, which holds its own copies of the methods that are named."""
        copy = self._kept(value, with_attributes(object.__new__(type(value)), vars(value)))
        inherited = {name: each for base in type(value).__mro__[-2::-1] for name, each in vars(base).items()}
        names |= {"__call__", "__getattr__"}
        while more := {word for name in names for word in _words(inherited.get(name))} - names:
            names |= more
        if not is_users(type(value)):  # one of JAX's, which holds a function and its rules
            names |= {name for name, each in vars(value).items() if callable(each)}
        for name in sorted(names):
            if name in vars(value):
                vars(copy)[name] = self._read(vars(value).get, name, names=names)
            elif isinstance(inherited.get(name), FunctionType) and is_users(type(value)):
                vars(copy)[name] = MethodType(self._copied(inherited[name], names), copy)
            elif name in inherited and not hasattr(inherited[name], "__get__"):
                vars(copy)[name] = self._read(getattr, value, name, None, names=names)
        if call := vars(copy).get("__call__"):  # Python would look for it in the class
            return with_attributes(functools.partial(call), vars(copy))
        return copy


def imported(value: Any) -> Any:
    """What a `lazy import` stands for, if it can be imported. Any other value is itself."""
    if isinstance(value, LazyImportType):
        with contextlib.suppress(ImportError):
            return value.resolve()
    return value


class _Identity:
    """Equal only for the same object. It holds the object, so that no other can take its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _shared(value: Any) -> Hashable:
    """An array or table may be edited in place, so an array is known by its content, and a table is new."""
    if type(value) is np.ndarray:
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    return object() if type(value) in (pd.Series, pd.DataFrame) else _Identity(value)


@functools.lru_cache(maxsize=32)
def _name_of(state: tuple[Hashable, ...]) -> uuid.UUID:
    return uuid.uuid4()


def clone(function: FunctionType, namespace: dict[str, Any], closure: Any) -> FunctionType:
    """Another function with the same code and defaults, which pickle cannot find by its name."""
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return with_attributes(copy, vars(function))


def with_attributes(target: Any, attributes: dict[str, Any]) -> Any:
    vars(target).update(attributes)
    return target


def is_plain_object(value: Any) -> bool:
    """Whether it is nothing but its attributes."""
    kind, jax = type(value), loaded_jax()
    if jax and kind in (jax.custom_jvp, jax.custom_vjp):
        return True
    bases = [base for base in kind.__mro__ if base not in (object, abc.ABC)]
    is_plain = all(is_users(base) and CUSTOM_STATE.isdisjoint(vars(base)) for base in bases)
    return bool(kind.__dictoffset__) and is_plain


def is_users(definition: Any) -> bool:
    """Whether a function, class or module is from the user's own files, and not from a library."""
    if isinstance(definition, FunctionType):
        name = definition.__globals__.get("__name__")
    else:
        name = getattr(definition, "__name__" if isinstance(definition, ModuleType) else "__module__", None)
    if name == "__main__" or name not in sys.modules:
        return True
    module = vars(sys.modules[name])
    place = module.get("__file__") or next(iter(module.get("__path__", ())), None)
    return place is not None and name.partition(".")[0] != "misspec" and not _is_installed(place)


@functools.cache
def _is_installed(place: str) -> bool:
    path = PurePath(place)
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_package or path.is_relative_to(sysconfig.get_path("stdlib"))


@functools.cache
def _jitted_type(jax: Any) -> type:
    return type(jax.jit(abs))


def _is_same(now: Any, then: Any) -> bool:
    if isinstance(then, np.random.Generator):  # a new one, as when a notebook's cell is rerun, is no setting
        return isinstance(now, np.random.Generator)
    return now is then or (type(now) is type(then) and isinstance(now, SCALARS) and bool(now == then))


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _codes(code: CodeType) -> list[CodeType]:
    """The code, and that of its inner functions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(nested for each in inner for nested in _codes(each))]


def _words(function: Any) -> Names:
    """The names of the globals and attributes that a function or property uses."""
    function = function.fget if isinstance(function, property) else function
    codes = _codes(function.__code__) if isinstance(function, FunctionType) else []
    return frozenset(name for code in codes for name in code.co_names if not name.startswith("__"))


@functools.lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> Names:
    steps = (step for each in _codes(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
