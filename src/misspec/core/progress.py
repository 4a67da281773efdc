"""A progress bar for long work, on a terminal or in a notebook and nowhere else."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

lazy from tqdm import tqdm

QUIET_SECONDS = 1.0
"""Work that ends sooner shows no bar."""


def progress[Item](items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """Yield the items. The bar appears only once the work has proved slow, and is erased at the end."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not is_watched or threading.current_thread() is not threading.main_thread():
        yield from items
        return
    started, bar = time.monotonic(), None
    with ExitStack() as stack:
        for done, item in enumerate(items):
            if bar is None and time.monotonic() - started > QUIET_SECONDS:
                bar = stack.enter_context(tqdm(total=total, initial=done, desc=label, leave=False))
            if bar is not None:
                bar.update()
            yield item
