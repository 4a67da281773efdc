"""The registry of built-in families. It loads no numerical library, so the command's help can use it.

A module of this folder declares a family by listing it in `__all__`: the constant NEGBIN is "negbin".
"""

import ast
import importlib
import re
from pathlib import Path
from typing import Any


def _declared(source: str) -> list[str]:
    """The `__all__` of a module, read without running it."""
    found = re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)
    return ast.literal_eval(found[1]) if found else []


FAMILIES = {
    constant.lower(): f"{__name__}.{file.stem}"
    for file in sorted(Path(__file__).parent.glob("*.py"))
    for constant in _declared(file.read_text(encoding="utf-8"))
}
"""The module of each family, by the family's name."""


def built_in(name: str) -> Any:
    """The `Family` of this name."""
    return getattr(importlib.import_module(FAMILIES[name]), name.upper())
