"""`study`: the level and power of any test, for any model and generating process, by simulation."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array, Seed
from misspec.core.executors import run_tasks
from misspec.core.frozen import signature
from misspec.core.progress import progress
from misspec.core.resampling import seed_sequence
from misspec.core.threads import threads
from misspec.errors import DataError, EstimationError, InferenceError, MisspecError, SpecificationError
from misspec.inference.laws import probability
from misspec.inference.misspecification.generalized import gimt
from misspec.inference.misspecification.omnibus import check
from misspec.result import Plottable

LEVELS = (0.01, 0.025, 0.05, 0.1)
"""The nominal levels that are reported by default."""
TASKS_PER_PROCESS = 100
"""Enough to balance the work and move the progress bar."""

Process = Callable[[np.random.Generator], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Study(Plottable):
    """The p-values of some tests on data sets from a null process, an alternative, or both."""

    null: pd.DataFrame | None
    """A row for each run and a column for each test. A run that was refused has no p-value."""
    alternative: pd.DataFrame | None
    levels: tuple[float, ...]
    notes: tuple[str, ...]

    view = "study"
    exported = ("rates", "auroc", "notes")

    @property
    def tests(self) -> list[str]:
        return next(list(each.columns) for each in (self.null, self.alternative) if each is not None)

    @functools.cached_property
    def rates(self) -> pd.DataFrame:
        """For each test and nominal level, the `level` and `power` found, with their Monte Carlo errors."""
        index = pd.MultiIndex.from_product([self.tests, self.levels], names=["test", "nominal"])
        table = pd.DataFrame(index=index)
        for name, pvalues in (("level", self.null), ("power", self.alternative)):
            if pvalues is not None:
                rate = pd.Series([(pvalues[test].dropna() <= at).mean() for test, at in index], index)
                runs = pvalues.count()[index.get_level_values("test")].to_numpy()
                table[name], table[f"{name}_se"] = rate, np.sqrt(rate * (1 - rate) / runs)
        return table

    @functools.cached_property
    def auroc(self) -> pd.DataFrame | None:
        """The area under each test's level-power curve, with DeLong's standard error."""
        if self.null is None or self.alternative is None:
            return None
        rows = []
        for test in self.tests:
            null, alternative = self._pvalues(test)
            beaten, beating = 1 - _share_below(null, alternative), _share_below(alternative, null)
            variance = sum(pd.Series(shares).var() / len(shares) for shares in (beaten, beating))
            rows.append((beating.mean(), np.sqrt(variance)))
        return pd.DataFrame(rows, self.tests, ["auroc", "se"])

    def curve(self, test: str | None = None) -> pd.DataFrame:
        """The `level` and `power` of rejecting at each p-value seen, for the named test or else the first."""
        if self.null is None or self.alternative is None:
            raise InferenceError("A level-power curve needs both a null process and an alternative.")
        if test is not None and test not in self.tests:
            raise SpecificationError(f"The study has no test {test!r}. Its tests are {self.tests}.")
        null, alternative = self._pvalues(self.tests[0] if test is None else test)
        cuts = np.union1d(null, alternative)
        level, power = (np.searchsorted(each, cuts, "right") / len(each) for each in (null, alternative))
        return pd.DataFrame({"level": level, "power": power}, pd.Index(cuts, name="nominal"))

    def _pvalues(self, test: str) -> list[Array]:
        return [np.sort(each[test].dropna()) for each in (self.null, self.alternative) if each is not None]


def _share_below(ordered: Array, values: Array) -> Array:
    """The share of `ordered` below each value, with ties counting half."""
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / (2 * len(ordered))


def study(
    null: Process | None,
    alternative: Process | None = None,
    *,
    tests: Any = "check",
    n_runs: int = 1000,
    levels: Sequence[float] = LEVELS,
    rng: Seed = 0,
    executor: Any = None,
) -> Study:
    """Find by simulation how often tests reject a true null hypothesis (level) and a false one (power).

    Parameters
    ----------
    null, alternative
        Functions of a NumPy generator that simulate a data set and return what the tests take, usually its
        fit. The null hypothesis holds in the first and not in the second. Either may be None.
    tests
        One test, a list, or a dict that names them. Each is "check", the name of a `gimt` test, or a
        function of the fit that returns a p-value or a result with one. If it takes `rng`, it is given one.
    n_runs
        How many data sets to draw from each process.
    levels
        The nominal levels to report.
    rng
        A seed or generator. The results do not depend on the number of workers.
    executor
        A Dask client or `concurrent.futures` executor to run on.

    Returns
    -------
    Study
        Each run's p-values, the rejection `rates` and, with both processes, each test's `auroc`.

    Examples
    --------
    >>> import misspec as ms
    >>> def null(rng):
    ...     x = rng.normal(size=100)
    ...     return ms.fit("y ~ x", {"x": x, "y": x + rng.normal(size=100)}, "gaussian")
    >>> ms.study(null, n_runs=10).rates.columns.tolist()
    ['level', 'level_se']
    """
    processes = {"null": null, "alternative": alternative}
    if not any(processes.values()) or not all(each is None or callable(each) for each in processes.values()):
        raise SpecificationError(
            "null and alternative must be functions that take a generator and return a fit, as in "
            "lambda rng: ms.fit(formula, simulate(rng), family). One of them may be None."
        )
    if not isinstance(n_runs, numbers.Integral) or n_runs < 2:
        raise SpecificationError(f"n_runs must be a whole number of at least 2, but it is {n_runs!r}.")
    nominal = tuple(dict.fromkeys(probability("Each level", float(level)) for level in np.atleast_1d(levels)))
    named = _named(tests)

    tables: dict[str, pd.DataFrame] = {}
    notes: list[str] = []
    for (name, process), seed in zip(processes.items(), seed_sequence(rng).spawn(2), strict=True):
        if process is None:
            continue
        seeds, each = seed.spawn(n_runs), -(-n_runs // TASKS_PER_PROCESS)
        tasks = [seeds[start : start + each] for start in range(0, n_runs, each)]
        work = functools.partial(_runs, process, list(named.values()))
        with threads(1) if executor is None else contextlib.nullcontext():
            outcomes = progress(run_tasks(work, tasks, executor), len(tasks), f"Simulating the {name}")
            runs = [run for task in outcomes for run in task]
        values = [[np.nan if isinstance(p, MisspecError) else p for p in run] for run in runs]
        tables[name] = pd.DataFrame(values, columns=list(named), dtype=float)
        for test, results in zip(named, zip(*runs, strict=True), strict=True):
            if errors := [error for error in results if isinstance(error, MisspecError)]:
                if len(errors) == n_runs:
                    raise type(errors[0])(f"No run of {test} under the {name} gave a p-value. {errors[0]}")
                notes.append(
                    f"Under the {name}, {len(errors):,} of {n_runs:,} runs of {test} were refused and are "
                    f"left out. The first said: {errors[0]}"
                )
    return Study(tables.get("null"), tables.get("alternative"), nominal, tuple(notes))


def _named(tests: Any) -> dict[str, Callable[..., Any]]:
    if not isinstance(tests, Mapping):
        given = list(tests) if isinstance(tests, list | tuple) else [tests]
        names = [test if isinstance(test, str) else getattr(test, "__name__", "test") for test in given]
        unique = [f"{name} {j + 1}" if names.count(name) > 1 else name for j, name in enumerate(names)]
        tests = dict(zip(unique, given, strict=True))
    if not tests or not all(isinstance(test, str) or callable(test) for test in tests.values()):
        raise SpecificationError(
            "Each test must be 'check', the name of a gimt test, or a function of a fit."
        )

    def function(test: Any) -> Callable[..., Any]:
        if callable(test):
            return test
        return check if test == "check" else functools.partial(gimt, test=test)

    return {str(name): function(test) for name, test in tests.items()}


def _runs(
    process: Process, tests: list[Callable[..., Any]], seeds: list[np.random.SeedSequence]
) -> list[list[float | MisspecError]]:
    """For each seed, each test's p-value, or the reason why it has none."""
    takes_rng = ["rng" in signature(test).parameters for test in tests]

    def run(seed: np.random.SeedSequence) -> list[float | MisspecError]:
        for_data, for_tests = seed_sequence(seed).spawn(2)
        try:
            fit = process(np.random.default_rng(for_data))
        except (EstimationError, InferenceError, DataError) as error:
            return [type(error)(*error.args)] * len(tests)
        return [
            _pvalue(test, fit, {"rng": np.random.default_rng(for_tests)} if is_random else {})
            for test, is_random in zip(tests, takes_rng, strict=True)
        ]

    return [run(seed) for seed in seeds]


def _pvalue(test: Callable[..., Any], fit: Any, options: dict[str, Any]) -> float | MisspecError:
    try:
        result = test(fit, **options)
    except (EstimationError, InferenceError) as error:
        return type(error)(*error.args)  # without the traceback, which would keep the data alive
    value = getattr(result, "pvalue", result)
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return InferenceError("The test gave no p-value.")
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise SpecificationError(
            f"A test must return a p-value from 0 to 1, or a result with one, but it returned {value!r:.60}."
        )
    return float(value)
