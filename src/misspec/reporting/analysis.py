"""Run the procedures that follow a fit, so that one that refuses costs the user nothing else."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from misspec.errors import MisspecError
from misspec.inference.fit import Fit
from misspec.inference.stack import Stack
from misspec.reporting.summary import Summary
from misspec.reporting.tables import by_family
from misspec.result import Result
lazy from misspec.inference.bootstrap import bootstrap
lazy from misspec.inference.comparison import compare, rank
lazy from misspec.inference.misspecification.omnibus import check


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """The results behind a report. For a stack, `check` and `bootstrap` are dicts by group."""

    title: str
    fits: Mapping[str, Fit | Stack]
    check: Any
    comparison: Any
    bootstrap: Any
    seed: int
    wald: Sequence[Result] = ()
    subtitle: str | None = None

    @property
    def fit(self) -> Fit | Stack:
        """The model that the report is about. Any others are its rivals."""
        return next(iter(self.fits.values()))


@dataclass(frozen=True, eq=False, repr=False)
class Refusal(Result):
    """Stands in for the result of a procedure that does not apply."""

    procedure: str
    error: MisspecError

    exported = ("verdict", "refused")

    @property
    def refused(self) -> str:
        return str(self.error)

    @property
    def verdict(self) -> str:
        return f"The {self.procedure} was not done. {self.error}"

    def summary(self) -> Summary:
        return Summary(self.procedure.capitalize(), [self.verdict])


def attempt(procedure: str, run: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return run(*arguments)
    except MisspecError as error:
        return Refusal(procedure, error)


def checked(fit: Fit | Stack, rng: int) -> Result | dict[str, Result]:
    return each_group(fit, "misspecification check", lambda one: check(one, rng=rng))


def resampled(fit: Fit | Stack, n_resamples: int, rng: int) -> Result | dict[str, Result]:
    return each_group(fit, "bootstrap", lambda one: bootstrap(one, n_resamples=n_resamples, rng=rng))


def compared(fits: Any, **options: Any) -> Result:
    """A test between two fits, or a ranking of more."""
    if not isinstance(fits, Mapping):
        fits = by_family(fits) or fits
    if len(fits) > 2:
        return rank(fits, **options)
    if isinstance(fits, Mapping):
        return compare(*fits.values(), names=tuple(map(str, fits)), **options)
    return compare(*fits, **options)


def each_group(fit: Fit | Stack, procedure: str, run: Callable[[Fit], Result]) -> Result | dict[str, Result]:
    """The outcome for a fit, or for each group of a stack."""
    if isinstance(fit, Stack):
        return {group: attempt(procedure, run, part) for group, part in fit.fits.items()}
    return attempt(procedure, run, fit)


def labelled(results: Any) -> list[tuple[str, Any]]:
    """The results in None, a result, a list, or a mapping from groups, each with a prefix for its text."""
    if isinstance(results, Mapping):
        return [(f"{group}: ", result) for group, result in results.items()]
    return [
        ("", result) for result in (results if isinstance(results, list) else [results]) if result is not None
    ]


def summaries(results: Any, briefly: bool = False) -> Iterator[Summary]:
    """A brief summary is the title, the verdict and the result's own notes."""
    for prefix, result in labelled(results):
        summary = result.summary()
        summary = replace(summary, title=prefix + summary.title)
        yield (
            replace(summary, body=[result.verdict], notes=getattr(result, "notes", ()))
            if briefly
            else summary
        )
