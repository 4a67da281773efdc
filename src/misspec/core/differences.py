"""Derivatives of functions that can only be called."""

from collections.abc import Callable
from typing import Literal

from misspec.core.arrays import Array


def central_difference(moved: Callable[[int], Array], step: Array | float, order: Literal[2, 4] = 4) -> Array:
    """The derivative, with an error of step**order. `moved(n)` is the function at n steps from the point."""
    near = moved(1) - moved(-1)
    if order == 2:
        return near / (2 * step)
    far = moved(2) - moved(-2)
    return (8 * near - far) / (12 * step)
