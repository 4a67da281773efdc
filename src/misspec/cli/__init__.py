"""The `misspec` command. No numerical library is imported until a command needs one."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn

YOUNG_OBJECTS = 200_000


def main() -> NoReturn:
    """Run the command that the process was started with, and exit with its status."""
    # A short run is mostly imports, whose objects the collector would search often, and Python would free
    # one by one at exit. Exit handlers run in reverse, so all the others come before this one.
    gc.set_threshold(YOUNG_OBJECTS)
    statuses: list[int] = []
    atexit.register(_leave, statuses)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # or idle BLAS threads spin beside the reader's
    from misspec.cli.app import run

    statuses.append(run(sys.argv[1:]))
    sys.exit(statuses[0])


def _leave(statuses: list[int]) -> None:
    for status in statuses:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
