"""The flags that several commands share. Each is named for the keyword it sets."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, validators

import misspec as ms
from misspec.inference.choices import COVARIANCES
from misspec.models.families import FAMILIES, OPTIONS
lazy from misspec.core.executors import connected

type Format = Literal["text", "markdown", "latex", "csv", "html", "json"]
type File = Annotated[
    Path,
    Parameter(
        help="A CSV, TSV, Excel, Parquet, Stata, SPSS or SAS file, a folder or glob of files, "
        "or - for standard input.",
    ),
]
at_least_zero, at_least_one = validators.Number(gte=0), validators.Number(gte=1)

Words = Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)]
Count = Annotated[int | None, Parameter(validator=at_least_one)]
By = Annotated[
    tuple[str, ...],
    Parameter(
        help="Fit each value of this column separately, or each combination of several: subject,session. "
        "Parameters are then named GROUP.NAME."
    ),
]
SkipFailed = Annotated[bool, Parameter(help="With --by, go on without the groups that have no fit.")]
Hypotheses = Annotated[
    Words, Parameter(help='A hypothesis to test, such as "a = b = 0". Repeat the flag for separate tests.')
]
Check = Annotated[bool, Parameter(negative="--no-check", help="Test whether the model is misspecified.")]
Resamples = Annotated[
    Count,
    Parameter(help="Refit this many resamples, to see whether the sample is large enough for these errors."),
]
Simulations = Annotated[
    Count,
    Parameter(alias="--n-simulations", help="How many data sets to simulate, where the p-value needs them."),
]
CommonRows = Annotated[
    bool,
    Parameter(help="If missing values leave models with different rows, compare them on those they share."),
]


def _group(title: str, place: int) -> Parameter:
    return Parameter(name="*", group=Group(title, sort_key=place))


def _is_no_flag(_: type, value: str | None) -> None:
    """A value may begin with a minus sign, so the parser would take the next flag for a forgotten one."""
    if value and re.fullmatch(r"--[a-z-]+[a-z](=.*)?", value):
        raise ValueError("The flag needs a value, and this is another flag.")


Signed = Annotated[str | None, Parameter(allow_leading_hyphen=True, validator=_is_no_flag)]


def _with_family_flags[T](flags: type[T]) -> type[T]:
    """With a further flag for each option that a family declares."""
    fields = [(name, Annotated[Signed, Parameter(help=meaning)], None) for name, meaning in OPTIONS.items()]
    about = {"__doc__": flags.__doc__}
    return make_dataclass(flags.__name__, fields, bases=(flags,), namespace=about, frozen=True, kw_only=True)


@_group("Reading the file", 0)
@dataclass(frozen=True, kw_only=True)
class Reading:
    """
    Parameters
    ----------
    sheet
        In a workbook, the name of the sheet to read, or its number counting from 1.
    encoding
        That of a text file, such as cp1251, where it is neither Unicode nor Western European.
    """

    sheet: str | None = None
    encoding: str | None = None


@_group("Model", 1)
@_with_family_flags
@dataclass(frozen=True, kw_only=True)
class Modelling:
    """
    Parameters
    ----------
    family
        The distribution of the response. With several models, give it once, or once for each.
    model
        FILE.py:NAME, a Likelihood of your own, in place of a formula. The file is run.
    offset
        A column or expression, such as "log(t)", added to the linear predictor.
    dispersion
        Terms such as "x + C(g)" on which the family's dispersion parameter depends.
    absorb
        Factors whose fixed effects are fitted but not shown: firm,year or country:year or "state[year]".
    correct_bias
        Remove the bias that absorbed effects leave in dispersions and in the slopes of binary models.
    levels
        The order of a multinomial or ordered response: low,middle,high. If a level has a comma in it,
        repeat the flag for each level.
    option
        NAME=VALUE, for any other option of the family, such as log_sigma=x.
    starts
        Search from this many starting points and keep the highest maximum.
    """

    family: Annotated[tuple[str, ...], Parameter(alias="-f", choices=tuple(FAMILIES))] = ()
    model: tuple[str, ...] = ()
    offset: Signed = None
    dispersion: Signed = None
    absorb: tuple[str, ...] = ()
    correct_bias: Annotated[bool, Parameter(negative="--no-correct-bias")] = True
    levels: tuple[str, ...] = ()
    option: tuple[str, ...] = ()
    starts: Count = None


@_group("Sampling and standard errors", 2)
@dataclass(frozen=True, kw_only=True)
class Sampling:
    """
    Parameters
    ----------
    cov
        The covariance. hac is for time series; hessian and opg hold only if the model is right.
    lags
        For hac, the lags of a Newey-West covariance. By default, blocks of time are left out in turn.
    time
        For hac, the column of periods. Rows may then be in any order, and may share a period.
    cluster
        The column within whose values rows may be dependent. For two-way clusters: firm,year.
    weights
        The column of sampling weights.
    freq_weights
        The column that says how many times each row occurs.
    strata
        The column of a survey's strata. Its PSUs are the clusters, or else the rows.
    fpc
        The column with the number of PSUs in each stratum's population, or the fraction drawn.
    subset
        The rows to fit, such as "age >= 18". The others still count in a survey's design.
    """

    cov: Annotated[str, Parameter(choices=COVARIANCES)] = "jackknife"
    lags: Annotated[int | None, Parameter(validator=at_least_zero)] = None
    time: str | None = None
    cluster: tuple[str, ...] = ()
    weights: str | None = None
    freq_weights: Annotated[str | None, Parameter(alias="--freq_weights")] = None
    strata: str | None = None
    fpc: str | None = None
    subset: str | None = None


@_group("Output", 3)
@dataclass(frozen=True, kw_only=True)
class Output:
    """
    Parameters
    ----------
    output
        Write to this file, in the format that its name suggests.
    format
        How to write the results. csv holds the estimates alone, and the rest goes to standard error.
    json
        Short for --format json.
    """

    output: Annotated[Path | None, Parameter(alias="-o")] = None
    format: Format | None = None
    json: bool = False


@_group("Running", 4)
@dataclass(frozen=True, kw_only=True)
class Running:
    """
    Parameters
    ----------
    seed
        The seed of simulations and resamples.
    jobs
        How many threads to use. By default, one for each core.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    """

    seed: Annotated[int, Parameter(alias="--rng", validator=at_least_zero)] = 0
    jobs: Annotated[Count, Parameter(alias="-j")] = None
    scheduler: str | None = None

    @contextmanager
    def workers(self) -> Iterator[Any]:
        """Apply --jobs and --scheduler inside the block, and give the executor for `fit`, or None."""
        with ms.threads(self.jobs) if self.jobs else nullcontext(), connected(self.scheduler) as executor:
            yield executor
