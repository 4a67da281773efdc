"""What a user's functions receive: the values of one observation, or of many, by column name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from misspec.errors import SpecificationError, listing, suggestion
from misspec.models.autodiff.user_errors import LABEL_ADVICE

PRESENT = "(present)"
"""The column that marks a group's real rows among its padding."""


@dataclass(frozen=True, eq=False)
class Label:
    """A label as a likelihood sees it: compare it with a level, or index an array with its `code`."""

    code: Any
    levels: tuple[Any, ...]

    def __eq__(self, level: object) -> Any:
        if isinstance(level, Label):
            recoded = [self.levels.index(each) if each in self.levels else -1 for each in level.levels]
            return self.code == sum((level.code == old) * new for old, new in enumerate(recoded))
        if level not in self.levels:
            raise SpecificationError(f"{level!r} is not one of the levels {listing(map(repr, self.levels))}.")
        return self.code == self.levels.index(level)

    def __ne__(self, level: object) -> Any:
        return ~(self == level)

    def __bool__(self) -> bool:
        raise SpecificationError(f"A label is neither true nor false. {LABEL_ADVICE}")


class Row(Mapping[str, Any]):
    """Reads a column only when asked. A list of names gives those columns side by side."""

    def __init__(self, names: Sequence[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, key: Any) -> Any:
        if not _is_several(key):
            return self._read(str(key))
        values = [self._read(str(name)) for name in key]
        if not values or any(isinstance(value, Label) for value in values):
            raise SpecificationError(f"Only columns of numbers can be read together, unlike {list(key)}.")
        return values[0].__array_namespace__().stack(values, axis=-1)

    @property
    def present(self) -> Any:
        """In a group, which entries are real rows. The rest are padding."""
        return self._read(PRESENT)

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(key) if key in self else default

    def __contains__(self, key: object) -> bool:
        return str(key) in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._names:
            raise SpecificationError(f"Write row[{name!r}] for the column {name}.")
        raise AttributeError(name)


class NamedParameters(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise SpecificationError(f"There is no parameter {name!r} in params. {suggestion(str(name), self)}")


def by_column(columns: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The entries of a dict, with one keyed by a tuple of names split along its last axis."""
    for key, values in columns.items():
        if not _is_several(key):
            yield str(key), values
        elif getattr(values, "shape", ())[-1:] == (len(key),):
            yield from ((str(name), values[..., place]) for place, name in enumerate(key))
        else:
            raise SpecificationError(f"The values for {key} must be an array with {len(key)} columns.")


def _is_several(key: Any) -> bool:
    return not isinstance(key, str) and hasattr(key, "__len__")
