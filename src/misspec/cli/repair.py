"""`misspec repair`."""

from functools import partial

import misspec as ms
from misspec.cli.commands import MODELLING, OUTPUT, READING, RUNNING, SAMPLING, given
from misspec.cli.models import Job
from misspec.cli.options import By, Count, File, Modelling, Output, Reading, Running, Sampling
from misspec.cli.output import printing
lazy from misspec.reporting.analysis import each_group


def repair(
    file: File,
    /,
    *formula: str,
    holdout: float | None = None,
    max_steps: Count = None,
    by: By = (),
    reading: Reading = READING,
    modelling: Modelling = MODELLING,
    sampling: Sampling = SAMPLING,
    output: Output = OUTPUT,
    running: Running = RUNNING,
) -> None:
    """Change a rejected model, one step at a time, until it passes or nothing helps.

    For example:

        misspec repair data.csv "visits ~ age + C(plan)" --family poisson
        misspec repair data.csv "wage ~ age + school" -f gaussian --holdout 0.5

    Parameters
    ----------
    formula
        Such as "y ~ x + C(g)".
    holdout
        The share of the rows or clusters to keep out of the search, for valid errors in the final fit.
    max_steps
        The most changes to make. By default, 10.
    by
        Fit and repair each value of this column separately.
    """
    run = partial(ms.repair, **given(holdout=holdout, max_steps=max_steps, rng=running.seed))
    job = Job.of(file, formula, reading, modelling, sampling).single()
    with printing(output, job.inputs) as printer, running.workers() as executor:
        (fitted,) = job.fit(by=by, executor=executor, rng=running.seed)
        printer.show_required(each_group(fitted, "repair", run))
