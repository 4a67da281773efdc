"""The `misspec` command. No numerical library is imported until a command needs one."""

import os
import signal
import sys
from typing import NoReturn

from misspec.cli.streams import Messages, finish_output, prepare_streams
lazy from misspec.cli.app import run

INTERRUPTED = 130
"""The exit status after Ctrl-C."""


def main() -> NoReturn:
    """Run the command that the process was started with, and exit with its status."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # or idle BLAS threads spin beside the reader's
    prepare_streams()
    status = _run_until_interrupted()
    finish_output()
    sys.exit(status)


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
        status = run(sys.argv[1:])
    except BaseException:
        if messages.stream is stderr:
            raise
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that another, while workers are shut down, ends it
    if messages.stream is stderr:
        return status
    print("misspec: Interrupted.", file=Messages(stderr), flush=True)
    return INTERRUPTED
