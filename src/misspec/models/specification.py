"""What `fit` takes as a model, and what that becomes once it has read its data."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.io.rows import SamplingColumns
from misspec.io.table import Notes


@dataclass(frozen=True, eq=False)
class Bound:
    """A model joined to its data, ready to be estimated."""

    model: Model
    sample: Sample
    notes: Notes = ()
    groups: tuple[Any, ...] = ()
    """The levels of `by`, whose codes are the sample's column `GROUP`."""


@runtime_checkable
class Specification(Protocol):
    """What `fit` accepts as a model: anything that can read its own data."""

    def bind(self, data: Any, sampling: SamplingColumns) -> Bound: ...
