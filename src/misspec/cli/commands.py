"""The commands. A docstring here is the command's help."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import misspec as ms
from misspec.cli.models import Job
from misspec.cli.options import (
    By,
    Check,
    CommonRows,
    File,
    Hypotheses,
    Modelling,
    Output,
    Reading,
    Resamples,
    Running,
    Sampling,
    Simulations,
    SkipFailed,
    Words,
    at_least_one,
    at_least_zero,
)
from misspec.cli.output import Printer, destination, print_document, printing
from misspec.errors import SpecificationError, listing
from misspec.inference.choices import COMPARISON_METHODS
from misspec.reporting.saving import write_atomically
lazy from misspec.reporting.analysis import checked, compared, resampled
lazy from misspec.reporting.report import html_path
lazy from misspec.reporting.tables import by_family, effects_as_csv, merged_notes

READING, MODELLING, SAMPLING, OUTPUT, RUNNING = Reading(), Modelling(), Sampling(), Output(), Running()
"""Each group of flags at its defaults."""


def fit(
    file: File,
    /,
    *formula: str,
    by: By = (),
    skip_failed: SkipFailed = False,
    wald: Hypotheses = (),
    check: Check = True,
    bootstrap: Resamples = None,
    absorbed_effects: Path | None = None,
    reading: Reading = READING,
    modelling: Modelling = MODELLING,
    sampling: Sampling = SAMPLING,
    output: Output = OUTPUT,
    running: Running = RUNNING,
) -> None:
    """Estimate a model, with errors that hold even if it is wrong.

    For example:

        misspec fit data.csv "visits ~ age + C(plan)" --family poisson
        misspec fit data.dta "cured ~ a + b" -f logit --cluster site --wald "a = b"
        misspec fit data.csv --model models.py:forgetting --bootstrap 1000

    Parameters
    ----------
    formula
        Such as "y ~ x + C(g)". A name with spaces goes in backticks, inside single quotes.
    absorbed_effects
        With --absorb, a CSV file to which to write each level's effect, with its error and interval.
    """
    job = Job.of(file, formula, reading, modelling, sampling).single()
    effects_path = destination(absorbed_effects, job.inputs)
    if absorbed_effects and (by or not modelling.absorb or effects_path is None):
        raise SpecificationError(
            "--absorbed-effects takes the name of a file. Use it with --absorb, and no --by."
        )
    if effects_path and output.output and effects_path.resolve() == output.output.expanduser().resolve():
        raise SpecificationError("--absorbed-effects and --output name the same file. Change one.")
    with printing(output, job.inputs, has_csv=True) as printer, running.workers() as executor:
        (fitted,) = job.fit(by, skip_failed=skip_failed, executor=executor, rng=running.seed)
        show_fit(printer, fitted, wald, check, bootstrap, running.seed)
        if effects_path is not None:
            assert isinstance(fitted, ms.Fit)
            write_atomically(effects_path, effects_as_csv(fitted.absorbed_effects))
            print(f"Wrote {effects_path}", file=sys.stderr)


def show_fit(
    printer: Printer, fitted: Any, wald: Sequence[str], check: bool, bootstrap: int | None, seed: int
) -> None:
    """The estimates, and then what was asked for besides. If the check does not apply, that is no failure."""
    printer.show(fitted)
    printer.add_data("conf_int", fitted.conf_int())
    if wald:
        printer.show([ms.wald(fitted, hypothesis) for hypothesis in wald], "wald")
    if check:
        printer.show(checked(fitted, seed), "check", briefly=True)
    if bootstrap:
        printer.show_required(resampled(fitted, bootstrap, seed), "bootstrap")


def compare(
    file: File,
    /,
    *formulas: str,
    method: Annotated[str | None, Parameter(choices=COMPARISON_METHODS)] = None,
    nested: Annotated[bool | None, Parameter(negative="--not-nested")] = None,
    by: By = (),
    skip_failed: SkipFailed = False,
    common_rows: CommonRows = False,
    alpha: float = 0.05,
    simulations: Simulations = None,
    reading: Reading = READING,
    modelling: Modelling = MODELLING,
    sampling: Sampling = SAMPLING,
    output: Output = OUTPUT,
    running: Running = RUNNING,
) -> None:
    """Find which of two or more wrong models is closest to the truth.

    For example:

        misspec compare data.csv "y ~ x" "y ~ log(x)" --family poisson
        misspec compare data.csv "poisson: y ~ x" "negbin: y ~ x" "zip: y ~ x | z"
        misspec compare data.csv --model models.py:power --model models.py:decay --by subject

    Parameters
    ----------
    formulas
        Such as "y ~ x", or with its own family, "poisson: y ~ x".
    method
        For two models, a named test in place of the one that suits how they are related.
    nested
        For two likelihoods of your own, whether one is a special case of the other.
    alpha
        The chance of naming a winner when the models are equally close.
    """
    job = Job.of(file, formulas, reading, modelling, sampling)
    if len(job.models) < 2:
        raise SpecificationError('A comparison needs two or more models, as in "y ~ x" "y ~ x + z".')
    if len(job.models) > 2 and (method or nested is not None):
        raise SpecificationError("--method and --nested are for two models. Remove them, or compare a pair.")
    with printing(output, job.inputs) as printer, running.workers() as executor:
        fits = job.fit(by, skip_failed=skip_failed, executor=executor, rng=running.seed)
        options = given(method=method, nested=nested, n_simulations=simulations, rng=running.seed)
        printer.show(compared(fits, alpha=alpha, common_rows=common_rows, **options))
        named = by_family(fits) or {fit.model: fit for fit in fits}
        printer.show_notes(merged_notes({name: fit.data_notes for name, fit in named.items()}))


def report(
    file: File,
    /,
    *formulas: str,
    output: Annotated[Path, Parameter(alias="-o")] = Path("report.html"),
    title: str | None = None,
    by: By = (),
    skip_failed: SkipFailed = False,
    wald: Hypotheses = (),
    check: Check = True,
    bootstrap: Annotated[int | None, Parameter(validator=at_least_zero)] = None,
    common_rows: CommonRows = False,
    json: bool = False,
    reading: Reading = READING,
    modelling: Modelling = MODELLING,
    sampling: Sampling = SAMPLING,
    running: Running = RUNNING,
) -> None:
    """Write the whole analysis as one HTML file to send or print.

    For example:

        misspec report data.xlsx "cured ~ dose + age" --family logit -o trial.html
        misspec report data.csv "negbin: y ~ x" "poisson: y ~ x" --cluster site

    Parameters
    ----------
    formulas
        The model to report, and then any rivals to compare it with.
    output
        The .html file to write, or - for standard output.
    title
        The report's heading. By default it is the model.
    bootstrap
        The number of resamples; 0 leaves them out. By default 1000, or 200 above 100,000 rows.
    json
        Print the results as JSON, as well as writing the file.
    """
    job = Job.of(file, formulas, reading, modelling, sampling)
    if path := destination(output, job.inputs):
        html_path(path)
    elif json:
        raise SpecificationError(
            "The report and its JSON cannot both go to standard output. Name a file with -o."
        )
    with printing(Output(json=json), ()) as printer, running.workers() as executor:
        fits = job.fit(by, skip_failed=skip_failed, executor=executor, rng=running.seed)
        result = ms.report(
            fits,
            path,
            title=title,
            subtitle=f"Data: {listing(job.names)}",
            wald=wald,
            check=check,
            common_rows=common_rows,
            n_resamples=bootstrap,
            rng=running.seed,
        )
        if path is None:
            print_document(result.to_html())
        else:
            printer.show(result)
            print(f"\nWrote {path}", file=sys.stderr)


def table(
    file: File,
    /,
    *formulas: str,
    by: By = (),
    skip_failed: SkipFailed = False,
    exponentiate: bool = False,
    keep: Words = (),
    drop: Words = (),
    labels: Words = (),
    effects: bool = False,
    digits: Annotated[int, Parameter(validator=at_least_one)] = 4,
    stars: bool = False,
    reading: Reading = READING,
    modelling: Modelling = MODELLING,
    sampling: Sampling = SAMPLING,
    output: Output = OUTPUT,
    running: Running = RUNNING,
) -> None:
    """Put the estimates of one or more models in a table.

    For example:

        misspec table data.csv "y ~ x" "y ~ x + z" --family logit -o table.tex
        misspec table data.csv "y ~ x" -f poisson -f negbin --format markdown

    Parameters
    ----------
    formulas
        Such as "y ~ x", or with its own family, "poisson: y ~ x".
    exponentiate
        Give odds, rate, hazard and time ratios, with their intervals. With --effects, give those as ratios.
    keep
        A parameter or a whole term to show, such as "C(region)". Repeat the flag for more.
    drop
        One to leave out.
    labels
        What to call a parameter or a category, as in "treated=Treated". Repeat the flag for more.
    effects
        Give average marginal effects in place of the coefficients.
    digits
        Significant figures. CSV and JSON keep them all.
    stars
        Mark estimates whose p is under 0.05, 0.01 and 0.001.
    """
    job = Job.of(file, formulas, reading, modelling, sampling)
    with printing(output, job.inputs, has_csv=True) as printer, running.workers() as executor:
        fits: Any = job.fit(by, skip_failed=skip_failed, executor=executor, rng=running.seed)
        if effects:
            each: dict[str, Any] = dict(ms.table(fits).fits)
            fits = {name: ms.marginal_effects(fit, ratio=exponentiate) for name, fit in each.items()}
        rows: dict[str, Any] = {"keep": keep or None, "drop": drop, "labels": dict(map(_label, labels))}
        printer.show(
            ms.table(fits, exponentiate=exponentiate and not effects, digits=digits, stars=stars, **rows)
        )


def _label(given: str) -> tuple[str, str]:
    """The name ends at the first = that is outside brackets."""
    depth = 0
    for place, character in enumerate(given):
        depth += (character in "([") - (character in ")]")
        if character == "=" and not depth:
            return given[:place].strip(), given[place + 1 :].strip()
    raise SpecificationError(f'--labels takes a name and its label, as in "treated=Treated", not {given!r}.')


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
