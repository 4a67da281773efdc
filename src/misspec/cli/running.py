"""Where a command's work is done: on threads here, or on a Dask cluster."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import misspec as ms
from misspec.cli.imports import import_formulaic
from misspec.cli.options import Running


@contextmanager
def workers(running: Running) -> Iterator[Any]:
    """Apply --jobs and --scheduler inside the block, and give the executor for `fit`, which may be None."""
    import_formulaic()
    from misspec.core.executors import connected

    with (
        ms.threads(running.jobs) if running.jobs else nullcontext(),
        connected(running.scheduler) as executor,
    ):
        yield executor
