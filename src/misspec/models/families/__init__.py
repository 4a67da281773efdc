"""The registry of built-in families. It loads no numerical library, so the command's help can use it.

A module of this folder declares a family by listing it in `__all__`: the constant NEGBIN is "negbin".
"""

import ast
import importlib
from importlib import resources
from typing import Any


def _declared(source: str) -> list[str]:
    """The `__all__` of a module, read without running it."""
    for statement in ast.parse(source).body if "__all__" in source else ():
        match statement:
            case ast.Assign([ast.Name("__all__")], names):
                return ast.literal_eval(names)
    return []


FAMILIES = {
    constant.lower(): f"{__name__}.{file.name.removesuffix('.py')}"
    for file in sorted(resources.files(__name__).iterdir(), key=str)
    if file.name.endswith(".py")
    for constant in _declared(file.read_text(encoding="utf-8"))
}
"""The module of each family, by the family's name."""


def built_in(name: str) -> Any:
    """The `Family` of this name."""
    return getattr(importlib.import_module(FAMILIES[name]), name.upper())
