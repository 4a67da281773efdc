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
