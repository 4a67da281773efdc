"""Absorbed fixed effects against pyfixest and R's fixest, from a DataFrame to slopes with clustered errors.

The data are simulated. Ours is the default fit, with jackknife errors, and the peers give the sandwich. A
peer that is not installed is left out. R keeps its data loaded, so only its fit is timed.

    python benchmarks/absorbed.py                  # time beside the peers
    python benchmarks/absorbed.py --rows 1e6 8e6   # the peak memory of streams, each in a new process (Linux)
"""

import functools
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Case, Contenders, row, run

import misspec as ms

N_ROWS = 1_000_000
SLOPES = ["x1", "x2", "x3", "x4", "x5"]
FORMULA = "y ~ " + " + ".join(SLOPES)
R_SERVER = """
library(fixest); setFixest_notes(FALSE); setFixest_nthreads(0)
values <- matrix(readBin("{path}", "double", file.size("{path}") / 8), ncol = {width}, byrow = TRUE)
data <- setNames(as.data.frame(values), strsplit("{names}", " ")[[1]])
for (name in setdiff(names(data), c("y", grep("^x", names(data), value = TRUE)))) {{
  data[[name]] <- as.integer(data[[name]])
}}
input <- file("stdin", "r"); cat("ready\\n"); flush(stdout())
while (length(readLines(input, 1))) {{
  cat(sprintf("%.12g", coef({function}({formula}, data, cluster = ~a))), "\\n"); flush(stdout())
}}
"""


def crossed(n_levels, rng):
    return {"a": rng.integers(N_ROWS // 20, size=N_ROWS), "b": rng.integers(n_levels, size=N_ROWS)}


def workers(rng):
    """Each is seen for 10 years. In 2% of them a worker moves, to one of the 100 nearest of 10,000 firms."""
    shape = N_ROWS // 10, 10
    moves = (rng.random(shape) < 0.02) * rng.integers(-50, 51, shape)
    firm = (rng.integers(10_000, size=(shape[0], 1)) + moves.cumsum(axis=1)) % 10_000
    return {"a": np.arange(N_ROWS) // 10, "b": firm.ravel()}


def gravity(rng):
    """Pairs of 200 countries over 25 years, with effects of pair, exporter-year and importer-year."""
    pair, year = np.divmod(np.arange(N_ROWS), 25)
    return {"a": pair, "b": pair // 200 * 25 + year, "c": pair % 200 * 25 + year}


def simulated(family, design, seed=0):
    rng = np.random.default_rng(seed)
    factors = design(rng)
    effect = sum(rng.normal(0, 0.4, codes.max() + 1)[codes] for codes in factors.values())
    x = rng.normal(size=(len(SLOPES), len(effect))) + 0.3 * effect
    eta = 0.2 * x.sum(axis=0) + effect
    y = rng.poisson(np.exp(eta + 0.5)) if family == "poisson" else eta + rng.normal(size=len(eta))
    return pd.DataFrame({"y": y, **dict(zip(SLOPES, x, strict=True)), **factors}), list(factors)


def fixest(data, function, formula):
    with tempfile.TemporaryDirectory() as folder:
        data.to_numpy(float).tofile(path := Path(folder) / "data.bin")
        layout = {"path": path.as_posix(), "width": data.shape[1], "names": " ".join(data)}
        (script := Path(folder) / "fit.R").write_text(
            R_SERVER.format(**layout, function=function, formula=formula)
        )
        server = subprocess.Popen(
            ["Rscript", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        if not server.stdout.readline():
            return {}

    def fit():
        print(file=server.stdin, flush=True)
        return np.array(server.stdout.readline().split(), float)

    return {"fixest": fit}


def contenders(family, design):
    data, factors = simulated(family, design)
    function, formula = "fepois" if family == "poisson" else "feols", f"{FORMULA} | {' + '.join(factors)}"
    peers = fixest(data, function, formula) if shutil.which("Rscript") else {}
    if importlib.util.find_spec("pyfixest"):
        estimator = getattr(importlib.import_module("pyfixest"), function)
        peers["pyfixest"] = lambda: estimator(formula, data, vcov={"CRV1": "a"}).coef()

    def ours():
        fit = ms.fit(FORMULA, data, family, absorb=factors, cluster="a")
        return fit.params[fit.se.notna()][SLOPES]

    return Contenders(ours, peers, rtol=1e-4)


def written_out():
    rng = np.random.default_rng(0)
    group, x = rng.integers(1000, size=20_000), rng.normal(size=20_000)
    data = pd.DataFrame({"g": group, "x": x, "y": x + rng.normal(size=1000)[group] + rng.normal(size=len(x))})
    return Contenders(lambda: ms.fit("y ~ x + C(g)", data, "gaussian", cluster="g").pvalues)


def cases():
    targets = {"gaussian": "4x pyfixest, 1.5x fixest", "poisson": "3x pyfixest, 2x fixest"}
    for family, target in targets.items():
        for n_levels in (20, 2000):
            setup = functools.partial(contenders, family, functools.partial(crossed, n_levels))
            yield Case(f"absorbed {family}, 50,000 by {n_levels:,} levels", setup, target)
    yield Case(
        "absorbed gaussian, workers who rarely move", functools.partial(contenders, "gaussian", workers)
    )
    yield Case("absorbed poisson, gravity", functools.partial(contenders, "poisson", gravity))
    yield Case("1,000 written-out dummies with clusters, 20,000 rows", written_out, "under 1 s")


def streamed_peak(files):
    ms.fit(FORMULA, files, "gaussian", absorb=["a", "b"], cluster="a")
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def scale(sizes):
    """Rows are in random order. With 20 levels all pairs of levels soon occur, and with 2,000 they don't."""
    row("levels", "rows", "peak MiB", is_header=True)
    for n_levels in (20, 2000):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
        ):
            files = [Path(folder, f"{seed}.parquet") for seed in range(max(sizes) // N_ROWS)]
            for seed, file in enumerate(files):
                data, _ = simulated("gaussian", functools.partial(crossed, n_levels), seed)
                data.to_parquet(file, row_group_size=2**17)
            for n_rows in sizes:
                peak = fresh.submit(streamed_peak, files[: n_rows // N_ROWS]).result()
                row(f"50,000 by {n_levels:,}", f"{n_rows:,}", f"{peak:,}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rows"]:
        scale([int(float(size)) for size in sys.argv[2:]])
    else:
        run(cases())
