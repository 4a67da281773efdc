"""`misspec check`. It is loaded only when wanted, as listing the named tests takes NumPy."""

from functools import partial
from typing import Annotated, Any

from cyclopts import Parameter

import misspec as ms
from misspec.cli.commands import MODELLING, OUTPUT, READING, RUNNING, SAMPLING, given
from misspec.cli.models import Job
from misspec.cli.options import By, File, Modelling, Output, Reading, Running, Sampling, Simulations
from misspec.cli.output import printing
from misspec.errors import SpecificationError
from misspec.inference.misspecification import METHODS, TESTS, VARIANCES
lazy from misspec.reporting.analysis import each_group


def check(
    file: File,
    /,
    *formula: str,
    test: Annotated[tuple[str, ...], Parameter(choices=tuple(TESTS))] = (),
    variance: Annotated[str | None, Parameter(choices=VARIANCES)] = None,
    method: Annotated[str | None, Parameter(choices=METHODS)] = None,
    simulations: Simulations = None,
    by: By = (),
    reading: Reading = READING,
    modelling: Modelling = MODELLING,
    sampling: Sampling = SAMPLING,
    output: Output = OUTPUT,
    running: Running = RUNNING,
) -> None:
    """
    Parameters
    ----------
    formula
        Such as "y ~ x + C(g)".
    test
        A named information matrix test, in place of the recommended one. Repeat the flag for several.
    variance
        For a named test, how its variance is estimated. By default, analytic.
    method
        For the recommended test, how its p-value is found. By default, auto.
    by
        Fit and test each value of this column separately.
    """
    if variance and not test:
        raise SpecificationError("--variance is for a named test. Add --test, or remove it.")
    if method and test:
        raise SpecificationError("--method is for the recommended test. Remove it, or remove --test.")
    options = given(variance=variance, method=method, n_simulations=simulations, rng=running.seed)
    job = Job.of(file, formula, reading, modelling, sampling).single()
    with printing(output, job.inputs) as printer, running.workers() as executor:
        (fitted,) = job.fit(by=by, executor=executor, rng=running.seed)
        for name in dict.fromkeys(test or ["check"]):
            run: Any = partial(ms.gimt, test=name, **options) if test else partial(ms.check, **options)
            outcome = each_group(fitted, f"{name} test" if test else "misspecification check", run)
            printer.show_required(outcome, name if len(set(test)) > 1 else None)
        printer.show_notes(fitted.notes)
