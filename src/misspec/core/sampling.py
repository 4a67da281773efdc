"""How the observations were sampled: the one value that says which of them are independent."""

from dataclasses import dataclass
from typing import Any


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
    lags: int | None = None
    """If the rows are in time order, how many periods apart they may still depend on each other."""

    @property
    def is_two_way(self) -> bool:
        return len(self.clusters) == 2

    @property
    def is_serial(self) -> bool:
        return self.lags is not None

    @property
    def is_simple(self) -> bool:
        """Whether the rows are independent and equally likely, as a model's own draws are."""
        return not (self.clusters or self.weights or self.is_serial)

    @property
    def unit(self) -> str:
        """What to call one of the things that are left out or resampled."""
        return "cluster" if self.clusters else "observation"
