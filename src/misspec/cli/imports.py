"""Import formulaic without the modules that it pulls in and a fit never uses, which are half its cost."""

import importlib
import sys
from types import ModuleType
from typing import Any

UNUSED = ("asyncio", "numpy.f2py", "numpy.testing", "scipy.sparse.linalg")


class _StandIn(ModuleType):
    """Imports the real module if anything in it is asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), name)


def import_formulaic() -> None:
    """The stand-ins are withdrawn at once, so every later import gets the real modules."""
    importlib.import_module("pandas")
    stand_ins = [_StandIn(name) for name in UNUSED if name not in sys.modules]
    for module in stand_ins:
        sys.modules[module.__name__] = module
        package, _, name = module.__name__.rpartition(".")
        if package in sys.modules:
            setattr(sys.modules[package], name, module)
    try:
        importlib.import_module("formulaic")
    finally:
        for module in stand_ins:
            _withdraw(module)


def _withdraw(module: ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]
        package, _, name = module.__name__.rpartition(".")
        if package in sys.modules:
            vars(sys.modules[package]).pop(name, None)
