"""The commands by name, and how errors become one message and an exit status."""

import errno
import sys
from collections.abc import Sequence
from typing import Any, Literal

from cyclopts import App, CoercionError, CycloptsError, Parameter

from misspec import __version__, errors
from misspec.cli import commands
from misspec.cli.repair import repair
from misspec.cli.sequence import sequence
from misspec.reporting.text import printable
lazy from misspec.models.families.family import find_family

# Exit statuses, as the manual lists them.
BAD_COMMAND, TOO_LARGE, PIPE_CLOSED = 2, 6, 141
# That of each kind of error.
STATUS = {
    errors.SpecificationError: BAD_COMMAND,
    errors.DataError: 3,
    errors.EstimationError: 4,
    errors.InferenceError: 5,
    errors.LimitError: TOO_LARGE,
}
# What to say when the system refuses a write.
CANNOT_WRITE = {
    errno.ENOSPC: "Cannot write: the disk is full. Free some space, or write to another disk.",
    errno.EDQUOT: "Cannot write: the disk quota is used up. Free some space, or write to another disk.",
    errno.EFBIG: "Cannot write: the file is past the system's limit on size. Raise the limit.",
    errno.EIO: "Cannot read or write: the disk or terminal has failed or gone. Check it, and try again.",
    errno.EBADF: "Standard input or output is closed. Name the data's file, and one for the results with -o.",
}

# The library's names for which the command's are not the same with dashes.
COMMAND_WORDS = {
    "n_simulations": "--simulations",
    "n_resamples": "--bootstrap",
    "ms.check": "misspec check without --test",
}

# What `misspec --help` says.
HELP = """Correct inference from a wrong probability model.

For example:

    misspec fit data.csv "visits ~ age + C(plan)" --family poisson
    misspec compare data.csv "poisson: visits ~ age" "negbin: visits ~ age"
    misspec report data.xlsx "cured ~ dose" --family logit -o report.html

`misspec COMMAND --help` lists a command's options.
"""
# And `misspec check --help`, which is known here before that command is loaded.
CHECK_HELP = """Test whether a model is misspecified, and say where.

For example:

    misspec check data.csv "visits ~ age + C(plan)" --family poisson
    misspec check data.csv "cured ~ dose" -f logit --test log_gaic
"""


def _shown_default(value: object) -> str | None:
    """A flag that is off or empty by default has none in its help."""
    return None if value is False or value in (None, ()) else str(value)


app = App(
    name="misspec",
    help=HELP,
    version=__version__,
    help_format="markdown",
    default_parameter=Parameter(negative=(), json_list=False, json_dict=False, show_default=_shown_default),
    result_action="return_value",
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
)


def completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    """Print the script that lets a shell complete commands and options.

    Example, for ~/.bashrc:

        source <(misspec completion bash)
    """
    print(app.generate_completion(shell=shell))


app.command(commands.fit, sort_key=0)
app.command("misspec.cli.check:check", sort_key=1, help=CHECK_HELP)
others: list[Any] = [repair, commands.compare, commands.report, commands.table, sequence, completion]
for place, command in enumerate(others, 2):
    app.command(command, sort_key=place)


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    try:
        with errors.options_spelt(_as_flag):
            _parse_and_run(arguments)
        sys.stdout.flush()
    except CycloptsError as error:
        command = " ".join(["misspec", *(word for word in arguments[:1] if word in app)])
        return _fail(f"{error} See: {command} --help", BAD_COMMAND)
    except errors.MisspecError as error:
        return _fail(str(error), next((n for kind, n in STATUS.items() if isinstance(error, kind)), 1))
    except MemoryError:
        return _fail(
            "Out of memory. Use fewer terms, or save the data as files and pass their folder.", TOO_LARGE
        )
    except BrokenPipeError:
        return PIPE_CLOSED
    except SystemExit as error:
        if not isinstance(error.__context__, BrokenPipeError):  # which rich, printing help, turns into this
            raise
        return PIPE_CLOSED
    except OSError as error:
        if error.errno not in CANNOT_WRITE:
            raise
        return _fail(CANNOT_WRITE[error.errno], BAD_COMMAND)
    return 0


def _as_flag(name: str, value: object) -> str:
    """How the command spells an option of the library."""
    if value is False:
        return f"--not-{name}"
    flag = COMMAND_WORDS.get(name, "--" + name.rstrip("=").replace("_", "-"))
    return flag if value is True or value is ... else f"{flag} {str(value).lower()}"


def _parse_and_run(arguments: Sequence[str]) -> None:
    try:
        app(arguments)
    except CoercionError as error:
        if error.argument and error.token and "--family" in error.argument.names:
            find_family(error.token.value)  # whose error knows what other programs call each family
        raise


def _fail(message: str, status: int) -> int:
    print(*map(printable, f"misspec: {message}".splitlines()), sep="\n", file=sys.stderr)
    return status
