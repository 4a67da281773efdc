"""The call that fits a formula, and the changes to it that a model can propose."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, runtime_checkable

from misspec.core.blocks import Block
from misspec.formula.design import Design
from misspec.models.families.family import Family
lazy from misspec.models.regression.means import HasMean


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of `fit`, but for the data and the executor."""

    formula: str
    family: str | Family
    keywords: Mapping[str, Any]
    """Those that differ from their defaults."""

    def with_keywords(self, **changes: Any) -> Self:
        """None removes a keyword."""
        keywords = {**self.keywords, **changes}
        return replace(self, keywords={name: value for name, value in keywords.items() if value is not None})


@dataclass(frozen=True, eq=False)
class Addition:
    """The columns that a change adds to some linear predictors: the products of those of the `factors`."""

    predictors: tuple[int, ...]
    factors: tuple[Design, ...]
    n_replaced: int = 0
    """How many columns of each predictor they take the place of."""
    is_flexible: bool = False
    """Whether it is one of a variable's splines with many knots, which are screened apart from the rest."""


@dataclass(frozen=True, eq=False)
class Change:
    cause: str
    """What is wrong with the model, if this helps."""
    remedy: str
    """The change in words, to follow "Try"."""
    call: Call
    addition: Addition | None = None
    """What to screen by its score. A change without one is always refitted."""


@runtime_checkable
class ProposesChanges(Protocol):
    @property
    def screened(self) -> HasMean | None:
        """The regression whose rows are in the blocks, if there is one. Each `Addition` is to that."""

    def changes(self, call: Call, rows: Block) -> Iterable[Change]:
        """Those worth a try, given a typical block. It also holds the variables of `screened` as sources."""
