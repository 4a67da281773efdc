"""A logit with k = 20 streamed from Parquet, and a study on two Dask workers beside one.

    python benchmarks/streaming.py                  # time beside the same rows in memory, and the study
    python benchmarks/streaming.py --rows 1e7 1e8   # time and peak memory, each in a new process (Linux)
    python benchmarks/streaming.py --passes         # the passes of each procedure, and the bytes of its sums

The rows are simulated. To spare the disk, a folder's files are hard links to five files of a million rows
(0.8 GB, deleted afterwards). Every link is decoded anew, but from the system's cache: the disk is not timed.
"""

import functools
import itertools
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import cloudpickle
import numpy as np
import pandas as pd
from harness import Case, Contenders, run
from inputs import regression

import misspec as ms
from misspec.core import stream

FILE_ROWS, DISTINCT_FILES, K = 10**6, 5, 20
STUDY_RUNS = 2000


def simulate_files(place):
    formula, data = regression("logit", FILE_ROWS * DISTINCT_FILES, K)
    for number in range(DISTINCT_FILES):
        data[number * FILE_ROWS : (number + 1) * FILE_ROWS].to_parquet(place / f"{number}.parquet")
    return formula


def linked(place, n_rows):
    folder = Path(tempfile.mkdtemp(dir=place))
    for number in range(n_rows // FILE_ROWS):
        os.link(place / f"{number % DISTINCT_FILES}.parquet", folder / f"part-{number}.parquet")
    return folder


def fitted(formula, data):
    fit = ms.fit(formula, data, "logit")
    return [*fit.params, *fit.se, *fit.pvalues, fit.tic]


def streamed(stack):
    place = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    formula, folder = simulate_files(place), linked(place, 10**7)
    table = pd.read_parquet(folder)
    ours, in_memory = (functools.partial(fitted, formula, data) for data in (folder, table))
    return Contenders(ours, {"in memory": in_memory}, rtol=1e-9)


def one_run(rng):
    x = rng.standard_normal((3, 300))
    data = {"y": rng.poisson(np.exp(0.3 * x[0])), "a": x[0], "b": x[1], "c": x[2]}
    return ms.fit("y ~ a + b + c", data, "poisson")


def studies(stack):
    from distributed import Client, LocalCluster

    def on(n_workers):
        cluster = LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
        client = stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))
        ms.study(one_run, n_runs=20, executor=client)  # the workers import misspec
        return lambda: ms.study(one_run, n_runs=STUDY_RUNS, executor=client).null

    return Contenders(on(2), {"one worker": on(1)}, rtol=1e-9)


def cases():
    for name, setup, target in (
        ("streamed logit, n = 1e7, k = 20", streamed, "at least 0.33x"),
        (f"study of check, {STUDY_RUNS} runs, two Dask workers", studies, "1.7x"),
    ):
        with ExitStack() as stack:
            yield Case(name, functools.partial(setup, stack), target)


def measured(formula, data, in_memory):
    """The numbers, the seconds, and the most megabytes that the whole process ever held."""
    data = pd.read_parquet(data) if in_memory else data
    fitted(*regression("logit", 1000, K))  # imports are not timed
    start = time.perf_counter()
    numbers = fitted(formula, data)
    seconds = time.perf_counter() - start
    return (
        numbers,
        seconds,
        int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024,
    )


def scale(sizes):
    """The first size is also fitted in memory."""
    print("| rows | data | seconds | ns per row | over in memory | peak MiB |\n|--:|---|--:|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        formula = fresh.submit(simulate_files, Path(name)).result()
        for n, in_memory in [(sizes[0], True), *zip(sizes, itertools.repeat(False))]:
            numbers, seconds, peak = fresh.submit(
                measured, formula, linked(Path(name), n), in_memory
            ).result()
            if in_memory:
                expected, per_row = numbers, seconds / n
            if n % (FILE_ROWS * DISTINCT_FILES) == sizes[0] % (FILE_ROWS * DISTINCT_FILES) == 0:
                np.testing.assert_allclose(numbers[:K], expected[:K], rtol=1e-9)  # repeats change no estimate
            kind = "in memory" if in_memory else "streamed"
            print(
                f"| {n:,} | {kind} | {seconds:.1f} | {1e9 * seconds / n:.0f} "
                f"| {seconds / n / per_row:.2f} | {peak:.0f} |",
                flush=True,
            )


def passes():
    """One file is one task, so the bytes are those that a worker sends back for a task."""
    formula, data = regression("logit", FILE_ROWS, K, clusters=1000)
    sent, run_tasks = [], stream.run_tasks

    def counted(*arguments):
        totals = list(run_tasks(*arguments))
        sent.append(len(cloudpickle.dumps(totals)))
        return totals

    print("| procedure | passes | kB sent back |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(stream, "run_tasks", counted):
        data.to_parquet(Path(folder, "rows.parquet"))
        fit, rival = (ms.fit(formula, folder, family) for family in ("logit", "probit"))
        smaller = ms.fit(formula.rpartition("+")[0], folder, "logit")
        for name, procedure in {
            "fit": lambda: ms.fit(formula, folder, "logit"),
            "fit, sandwich": lambda: ms.fit(formula, folder, "logit", cov="sandwich"),
            "fit, 1000 scattered clusters": lambda: ms.fit(formula, folder, "logit", cluster="site"),
            **{cov: functools.partial(fit.with_cov, cov) for cov in ("sandwich", "opg", "hc3", "hac")},
            "wald": lambda: ms.wald(fit, "x0 = x1 = 0"),
            "check": lambda: ms.check(fit),
            "gimt, log_gaic": lambda: ms.gimt(fit, "log_gaic"),
            "compare, nested": lambda: ms.compare(fit, smaller),
            "compare, not nested": lambda: ms.compare(fit, rival),
            "bootstrap, 128 resamples": lambda: ms.bootstrap(fit, 128).se,
            "the same with its intervals": lambda: ms.bootstrap(fit, 128).conf_int(0.8),
        }.items():
            sent.clear()
            procedure()
            print(f"| {name} | {len(sent)} | {sum(sent) / 1e3:,.0f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rows"]:
        scale([int(float(size)) for size in sys.argv[2:]])
    elif sys.argv[1:] == ["--passes"]:
        passes()
    else:
        run(cases())
