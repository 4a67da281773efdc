"""A deep copy of a function: of the globals, closures, objects, classes and modules that it reaches.

The user's own code is copied. Installed libraries are shared, and so is whatever only makes sense as
itself, such as a lock or a random generator. `copy.deepcopy` would share all functions and classes.
"""

import abc
import copyreg
import dis
import functools
import hashlib
import importlib
import io
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from misspec.core.optional_jax import loaded_jax

SHARED_OBJECTS = (
    *("random.", "numpy.random.", "logging.", "tqdm.", "threading.", "queue.", "multiprocessing."),
    *("concurrent.", "distributed.", "dask.", "jax.", "jaxlib.", "misspec.inference."),
)
"""The modules whose objects, other than functions, are never copied: they are live, or cannot change."""
MODULE_IDENTITY = ("__name__", "__package__", "__file__", "__builtins__")
"""The globals that a function needs without naming them."""
FUNCTION_SETTINGS = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
"""What a function holds besides its code, globals and closure."""
PICKLING_HOOKS = frozenset(("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"))
"""The methods by which a class says how it is to be copied."""


class Snapshot:
    """A value as it is at this moment. The same code in the same state gives the same `key`."""

    def __init__(self, value: Any) -> None:
        writer = _Writer(buffer := io.BytesIO())
        writer.dump(value)
        self._n_additions = 0
        while attributes := writer.unwritten_attributes():
            writer.dump(attributes)
            self._n_additions += 1
        self._content, self._shared = buffer.getvalue(), writer.shared

    @functools.cached_property
    def key(self) -> tuple[bytes, tuple[Any, ...]]:
        shared = (each if isinstance(each, CodeType) else _Shared(each) for each in self._shared)
        return hashlib.sha256(self._content).digest(), tuple(shared)

    def copy(self) -> Any:
        reader = _Reader(io.BytesIO(self._content), self._shared)
        value = reader.load()
        for _ in range(self._n_additions):
            for module, name, attribute in reader.load():
                setattr(module, name, attribute)
        return value


def is_users(definition: Any) -> bool:
    """Whether a function or class is from the user's own files or session, and not from a library."""
    if isinstance(definition, FunctionType):
        name = definition.__globals__.get("__name__")
    else:
        name = definition.__module__
    return name not in sys.modules or _is_users_module(sys.modules[name])


def _is_users_module(module: ModuleType) -> bool:
    name = module.__name__
    if name == "__main__" or sys.modules.get(name) is not module:
        return True
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return place is not None and name.partition(".")[0] != "misspec" and not _is_installed(place)


@functools.cache
def _is_installed(place: str) -> bool:
    path = PurePath(place)
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_package or path.is_relative_to(sysconfig.get_path("stdlib"))


class _Shared:
    """Marks a value that is not to be copied. It is equal only to a mark of the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shared) and other.value is self.value


class _ModuleCopy:
    """Holds the attributes that the copied code names. Any other comes from the module itself."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


class _Writer(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Any] = []
        self._names: set[str] = set()
        self._modules: dict[ModuleType, set[str]] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}

    def persistent_id(self, value: Any) -> int | None:
        """Shared values are referred to by their place in a list."""
        if type(value) is _Shared:
            self.shared.append(value.value)
            return len(self.shared) - 1
        return None

    def reducer_override(self, value: Any) -> Any:
        """Pickle calls this for all but numbers, text and the plain containers."""
        if value is _itself:
            return NotImplemented
        return self._recipe(value) or (_itself, (_Shared(value),))

    def unwritten_attributes(self) -> list[tuple[ModuleType, str, Any]]:
        """Those attributes of the user's modules whose names appear in any code that has been copied."""
        found = []
        for module, written in self._modules.items():
            names = sorted(self._names.intersection(vars(module)) - written)
            found += [(module, name, vars(module)[name]) for name in names]
            written.update(names)
        return found

    def _recipe(self, value: Any) -> tuple[Any, ...] | None:
        """How to copy the value, in the form of `__reduce__`, or None if it is to be shared."""
        kind = type(value)
        if kind is FunctionType:
            return self._function_recipe(value)
        if kind is CellType and value != CellType():
            return CellType, (), {"cell_contents": value.cell_contents}, None, None, _set_attributes
        if kind is MethodType:
            return kind, (value.__func__, value.__self__)
        if kind in (staticmethod, classmethod):
            return kind, (value.__func__,)
        if kind is property:
            return kind, (value.fget, value.fset, value.fdel)
        if kind is functools.cached_property:
            return property, (value.func,)
        if issubclass(kind, type):
            return _class_recipe(value) if _is_plain_class(value) else None
        if issubclass(kind, ModuleType):
            if not _is_users_module(value):
                return None
            self._modules[value] = set()
            return _ModuleCopy, (value.__name__,)
        return None if _is_shared(value) else plain_recipe(value) or _object_recipe(value)

    def _function_recipe(self, function: FunctionType) -> tuple[Any, ...] | None:
        """A library's function is copied only if it may wrap one of the user's, as those from `vmap` do."""
        code, source = function.__code__, function.__globals__
        if is_users(function):
            used, names = _names_in(code)
            self._names |= names
            blank = {name: _Shared(source[name]) for name in MODULE_IDENTITY if name in source}
            namespace: Any = self._namespaces.setdefault(id(source), blank)
            if "globals" in used or "eval" in used:
                used = used | names
            values = {name: source[name] for name in sorted(used) if name in source}
        elif function.__closure__ and not _is_in_library(function):
            namespace, values = _Shared(source), {}
        else:
            return None
        settings = {name: getattr(function, name) for name in FUNCTION_SETTINGS}
        arguments = _Shared(code), namespace, function.__closure__
        return _function, arguments, (values, settings), None, None, _fill_function


class _Reader(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(buffer)
        self._shared = shared

    def persistent_load(self, place: Any) -> Any:
        return self._shared[place]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code and its inner functions use, and every word that could name an attribute."""
    codes = list(_with_inner(code))
    steps = (step for each in codes for step in dis.get_instructions(each))
    used = frozenset(step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME")))
    words = (word for each in codes for word in (*each.co_names, *each.co_consts))
    return used, frozenset(word for word in words if isinstance(word, str) and not word.startswith("__"))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _is_in_library(function: Any) -> bool:
    """Whether a library offers this very object under its name, as it does `jnp.exp`."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    if module is None or _is_users_module(module):
        return False
    return vars(module).get(getattr(function, "__name__", "")) is function


def _is_shared(value: Any) -> bool:
    if is_users(type(value)):
        return False
    return (
        _is_in_library(value) if callable(value) else f"{type(value).__module__}.".startswith(SHARED_OBJECTS)
    )


def _is_plain_class(kind: type) -> bool:
    """Whether it is the user's, and a copy would serve: no library's base class or registry knows it."""
    if type(kind) not in (type, abc.ABCMeta) or "__slots__" in vars(kind):
        return False
    if not is_users(kind) or not all(is_users(base) or base in (abc.ABC, object) for base in kind.__mro__):
        return False
    jax = loaded_jax()
    return not (jax and jax.tree_util.is_tree_node(kind))


def _class_recipe(kind: type) -> tuple[Any, ...]:
    """Python's own entries, such as a dataclass's fields, are shared unless they are methods."""
    attributes = {
        name: _Shared(value) if name.startswith("__") and not isinstance(value, FunctionType) else value
        for name, value in vars(kind).items()
        if name not in ("__dict__", "__weakref__", "__slotnames__", "_abc_impl")
    }
    return type(kind), (kind.__name__, kind.__bases__, {}), attributes, None, None, _set_attributes


def _object_recipe(value: Any) -> tuple[Any, ...] | None:
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        recipe = reduce(value) if reduce else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except Exception:  # each library refuses in its own way
        return None
    return None if isinstance(recipe, str) else recipe


def plain_recipe(value: Any) -> tuple[Any, ...] | None:
    """For an object that is only its attributes, but whose `__getattr__` or `__new__` would trip pickle."""
    kind: Any = type(value)
    new = kind.__new__
    n_required = (
        new.__code__.co_argcount - len(new.__defaults__ or ()) if isinstance(new, FunctionType) else 1
    )
    if n_required <= 1 and not isinstance(getattr(kind, "__getattr__", None), FunctionType):
        return None
    for base in map(vars, kind.__mro__[:-1]):
        is_native = isinstance(base.get("__new__"), BuiltinFunctionType)
        if is_native or base.get("__slots__") or not PICKLING_HOOKS.isdisjoint(base):
            return None
    return (_blank, (kind,), vars(value), None, None, _fill_object) if kind.__dictoffset__ else None


def _itself(value: Any) -> Any:
    return value


def _function(code: CodeType, namespace: dict[str, Any], closure: Any) -> FunctionType:
    return FunctionType(code, namespace, closure=closure)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    values, settings = state
    function.__globals__.update(values)
    _set_attributes(function, settings)


def _set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill_object(target: Any, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)
