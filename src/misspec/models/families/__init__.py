"""The registry of built-in families. It loads no numerical library, so the command's help can use it.

A module of this folder declares a family by listing it in `__all__`: the constant NEGBIN is "negbin".
Its `OPTIONS` describe the keywords of `fit` that it brings, each of which is then a flag of the command.

To add a family:

1. Write its module. Build the density from +, -, * and the functions of special.py, which carry their own
   derivatives. A parameter cannot go through /, ** or a NumPy function, though the response can. `Traits`
   holds what only built-in families need. For times censored by `event`, add a `Lifetime` to survival.py.
2. Give its textbook density in `TEXTBOOK` of tests/test_families.py, and its law in `LAWS` of
   tests/test_residuals.py.
3. Run `python docs/write_tables.py`, and then `pytest -k NAME`.

student.py is a whole example.
"""

import ast
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _declared(name: str) -> Iterator[tuple[str, Any]]:
    """Each module that sets this name to a list or dict, and the value, read without running the module."""
    for file in sorted(Path(__file__).parent.glob("[!_]*.py")):
        source = file.read_text(encoding="utf-8")
        if found := re.search(rf"^{name} = ([\[{{].*?[\]}}])$", source, re.MULTILINE | re.DOTALL):
            yield f"{__name__}.{file.stem}", ast.literal_eval(found[1])


FAMILIES = {constant.lower(): module for module, constants in _declared("__all__") for constant in constants}
"""The module of each family, by the family's name."""
OPTIONS = {name: meaning for _, options in _declared("OPTIONS") for name, meaning in options.items()}
"""The meaning of each option that names a column or gives one value."""


def built_in(name: str) -> Any:
    """The `Family` of this name."""
    return getattr(importlib.import_module(FAMILIES[name]), name.upper())
