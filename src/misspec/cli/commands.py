"""The commands. A docstring here is the command's help."""

from typing import Annotated

from cyclopts import Parameter

import misspec as ms
from misspec.cli.models import Job
from misspec.cli.options import File, Modelling, Output, Running, Sampling, at_least_one
from misspec.cli.output import printing
from misspec.cli.running import workers

MODELLING, SAMPLING, OUTPUT, RUNNING = Modelling(), Sampling(), Output(), Running()

Hypotheses = Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, show_default=False)]
Count = Annotated[int | None, Parameter(validator=at_least_one)]


def fit(
    file: File,
    /,
    *formula: str,
    by: str | None = None,
    wald: Hypotheses = (),
    check: Annotated[bool, Parameter(negative="--no-check", show_default=False)] = True,
    bootstrap: Count = None,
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
    by
        Fit each value of this column separately. Parameters are then named GROUP.NAME.
    wald
        A hypothesis to test, such as "a = b = 0". Repeat the flag for separate tests.
    check
        Test whether the model is misspecified, as is done by default.
    bootstrap
        Refit this many resamples, to see whether the sample is large enough for these errors.
    """
    job = Job.of(file, formula, modelling, sampling).single()
    with printing(output, job.inputs, has_csv=True) as printer, workers(running) as where:
        from misspec.reporting.analysis import each_group, refusals

        (fitted,) = job.fit(by=by, **where)
        printer.show(fitted)
        printer.add_data("conf_int", fitted.conf_int())
        tests = [ms.wald(fitted, hypothesis) for hypothesis in wald]
        if tests:
            printer.show(tests, "wald")
        if check:
            checked = each_group(
                fitted, "misspecification check", lambda one: ms.check(one, rng=running.seed)
            )
            printer.show(checked, "check", briefly=True)
        resampled = None
        if bootstrap:
            resampled = each_group(
                fitted, "bootstrap", lambda one: ms.bootstrap(one, n_resamples=bootstrap, rng=running.seed)
            )
            printer.show(resampled, "bootstrap")
    for refusal in refusals(resampled):
        raise refusal.error


def check() -> None:
    """Test whether a model is misspecified, and say where."""


def compare() -> None:
    """Find which of several wrong models is closest to the truth."""


def table(
    file: File,
    /,
    *formulas: str,
    by: str | None = None,
    digits: Annotated[int, Parameter(validator=at_least_one)] = 4,
    stars: Annotated[bool, Parameter(show_default=False)] = False,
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
    by
        Fit each value of this column separately.
    digits
        Significant figures. CSV and JSON keep them all.
    stars
        Mark estimates whose p is under 0.05, 0.01 and 0.001.
    """
    job = Job.of(file, formulas, modelling, sampling)
    with printing(output, job.inputs, has_csv=True) as printer, workers(running) as where:
        printer.show(ms.table(job.fit(by=by, **where), digits=digits, stars=stars))
