"""What every result can do: print itself, show in a notebook, plot, and turn into plain data.

This is the one place that reaches from the numbers to `reporting`, and only when asked to.
"""

import importlib
from typing import Any, ClassVar


class Result:
    view: ClassVar[str]
    """The module of `reporting` whose `summarise(result)` and `plot(result, ...)` present this result."""
    exported: ClassVar[tuple[str, ...]]
    """The attributes that `to_dict` gives."""

    def summary(self) -> Any:
        """The title, tables and sentences that describe the result."""
        return _reporting(self.view).summarise(self)

    def __repr__(self) -> str:
        return str(_reporting("text").as_text(self.summary()))

    def _repr_html_(self) -> str:
        return str(_reporting("html").as_fragment(self.summary()))

    def to_dict(self) -> dict[str, Any]:
        """The result as plain data, ready for JSON."""
        return {name: _reporting("plain").as_plain(getattr(self, name)) for name in self.exported}


class Plottable(Result):
    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw the result on matplotlib axes, or on new ones, and return them."""
        return _reporting(self.view).plot(self, ax, **options)


def _reporting(module: str) -> Any:
    return importlib.import_module(f"misspec.reporting.{module}")
