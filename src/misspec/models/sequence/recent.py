"""Keep the last few results for small blocks. Blocks are cut anew for each pass, so they go by content."""

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from misspec.arrays import Array

KEPT = 8


@dataclass(frozen=True)
class _Call:
    key: Hashable
    compute: Callable[[], Any] = field(compare=False)


class Recent:
    def __init__(self) -> None:
        self._lookup = functools.lru_cache(maxsize=KEPT)(lambda call: call.compute())

    def get(self, owner: Hashable, inputs: Iterable[Array], compute: Callable[[], Any]) -> Any:
        """`compute()`, which must depend only on the owner and the inputs. Do not change what it returns."""
        return self._lookup(_Call((owner, *((each.shape, each.tobytes()) for each in inputs)), compute))
