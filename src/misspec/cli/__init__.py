"""The `misspec` command. No numerical library is imported until a command needs one."""

import gc
import sys
from typing import NoReturn

YOUNG_OBJECTS = 200_000


def main() -> NoReturn:
    """Run the command that the process was started with, and exit with its status."""
    # A short run is mostly imports, whose objects the collector would search often, and again at exit.
    gc.set_threshold(YOUNG_OBJECTS)
    from misspec.cli.app import run

    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
