"""Errors a user can cause. Each says what is wrong, where, and what to do next."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager


class MisspecError(Exception):
    """Base of every error that misspec raises on purpose."""


class DataError(MisspecError):
    """The data cannot be read, or do not suit the model."""


class SpecificationError(MisspecError):
    """A formula, likelihood, hypothesis or option is not valid."""


class LimitError(MisspecError):
    """The job is past a stated limit on size."""


class EstimationError(MisspecError):
    """There is no estimate that supports standard errors."""


class SeparationError(EstimationError):
    """The likelihood keeps rising as some parameters run to infinity."""


class IdentificationError(EstimationError):
    """Different parameter values fit the data equally well."""


class ConvergenceError(EstimationError):
    """The search did not reach a maximum."""


class InferenceError(MisspecError):
    """The procedure is not valid for this fit."""


def _as_keyword(name: str, value: object) -> str:
    return name if value is ... else f"{name}={value!r}"


_spellings: list[Callable[[str, object], str]] = [_as_keyword]
"""The last is that of the interface in use. All threads share it."""


def spelt(name: str, value: object = ...) -> str:
    """An option or procedure as the user types it: `nested=False`, or `--not-nested` in the command."""
    return _spellings[-1](name, value)


@contextmanager
def options_spelt(spelling: Callable[[str, object], str]) -> Iterator[None]:
    _spellings.append(spelling)
    try:
        yield
    finally:
        _spellings.pop()


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items as prose: "a, b and c", or "a, b and 12 more"."""
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def row_listing(positions: Iterable[int]) -> str:
    """Name rows, given their positions from 0, as users count them."""
    numbers = sorted(int(position) + 1 for position in positions)
    return f"data row{'s' * (len(numbers) != 1)} {listing(numbers)} (counting from 1)"


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists the choices."""
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(wrong.casefold(), folded, n=1)
    if nearest:
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"The choices are {listing(map(repr, folded.values()), most=20)}."


def require_choice(kind: str, given: object, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise SpecificationError(f"There is no {kind} {given!r}. {suggestion(str(given), choices)}")


def first_line(error: BaseException) -> str:
    """Another library's message, to put inside a sentence."""
    return str(error).partition("\n")[0].rstrip(".")
