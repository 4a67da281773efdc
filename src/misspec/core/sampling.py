"""How the observations were sampled: the one value that says which of them are independent."""

from dataclasses import dataclass
from typing import Any

from misspec.core.strata import Strata
from misspec.core.timeline import Timeline


@dataclass(frozen=True, eq=False)
class Sampling:
    """Blocks carry each row's weight and cluster codes. This says what they stand for."""

    clusters: tuple[str, ...] = ()
    """The names of the one or two ways in which rows are clustered."""
    cluster_labels: Any = None
    """The id that each code of the first kind of cluster stands for."""
    weights: str | None = None
    """The name of the sampling weights."""
    weight_scale: float = 1.0
    """The mean of the user's sampling weights, by which they were divided."""
    by: Any = None
    """If the rows are one group of a table, the column or columns that tell the groups apart."""
    timeline: Timeline | None = None
    """If the rows are a time series, their periods."""
    strata: Strata | None = None
    """The design of a survey, whose primary sampling units are the clusters."""
    subset: str | None = None
    """The condition that chose the rows."""
    group_labels: Any = None
    """If each observation is a group of rows that share random effects, a named index of the groups' ids."""

    @property
    def group(self) -> str | None:
        """What tells those groups apart."""
        return None if self.group_labels is None else str(self.group_labels.name)

    @property
    def is_two_way(self) -> bool:
        return len(self.clusters) == 2

    @property
    def is_serial(self) -> bool:
        return self.timeline is not None

    @property
    def is_simple(self) -> bool:
        """Whether the rows are independent and equally likely, as a model's own draws are."""
        return not (self.clusters or self.weights or self.is_serial)

    @property
    def unit(self) -> str:
        """What to call one of the things that are left out or resampled."""
        if self.timeline is not None and self.timeline.lags is None:
            return "block"
        if self.timeline is not None and self.timeline.time is not None:
            return "period"
        if self.strata is not None:
            return "PSU"
        return "cluster" if self.clusters else "group" if self.group else "observation"
