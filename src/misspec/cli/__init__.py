"""The `misspec` command. No numerical library is imported until a command needs one."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from misspec.cli.streams import Messages, prepare_streams

YOUNG_OBJECTS = 200_000
"""How many new objects set off the garbage collector."""
INTERRUPTED = 130
"""The exit status after Ctrl-C."""


def main() -> NoReturn:
    """Run the command that the process was started with, and exit with its status."""
    # A short run is mostly imports, whose objects the collector would search often, and Python would free
    # one by one at exit. Exit handlers run in reverse, so all the others come before this one.
    gc.set_threshold(YOUNG_OBJECTS)
    statuses: list[int] = []
    atexit.register(_leave, statuses)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # or idle BLAS threads spin beside the reader's
    prepare_streams()
    statuses.append(_run_until_interrupted())
    sys.exit(statuses[0])


def _run_until_interrupted() -> int:
    """A library that is being imported may turn Ctrl-C into any error, and print it, so go by the signal."""
    stderr = sys.stderr
    sys.stderr = messages = Messages(stderr)

    def interrupt(*_: object) -> NoReturn:
        messages.mute()
        raise KeyboardInterrupt

    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)
        from misspec.cli.app import run

        status = run(sys.argv[1:])
    except BaseException:
        if messages.stream is stderr:
            raise
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that another, while workers are shut down, ends it
    if messages.stream is stderr:
        return status
    print("misspec: Interrupted.", file=Messages(stderr), flush=True)
    return INTERRUPTED


def _leave(statuses: list[int]) -> None:
    for status in statuses:
        sys.stderr.flush()
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
