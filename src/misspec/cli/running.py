"""Where a command's work is done: on threads here, or on a Dask cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import misspec as ms
from misspec.cli.options import Running
from misspec.errors import SpecificationError

CONNECT_SECONDS = 10


@contextmanager
def workers(running: Running) -> Iterator[dict[str, Any]]:
    """Apply --jobs and --scheduler inside the block, and give the keywords that `fit` needs for them."""
    with ExitStack() as stack:
        if running.jobs is not None:
            stack.enter_context(ms.threads(running.jobs))
        yield (
            {} if running.scheduler is None else {"executor": stack.enter_context(_client(running.scheduler))}
        )


def _client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise SpecificationError(
            '--scheduler needs Dask. Install it with: pip install "misspec[dask]"'
        ) from error
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SpecificationError(
            f"No Dask scheduler answers at {address!r} ({error}). Give the address that `dask scheduler` "
            "printed."
        ) from error
