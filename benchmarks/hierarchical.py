"""Random effects, with robust errors, on simulated groups of 20 rows and five coefficients.

The peers are the `glmm` package if it is installed, and lme4 if an `Rscript` on the PATH has it. They give
classical errors only. lme4 is timed in a running R that has read the data.
"""

import functools
import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Case, Contenders, peak_megabytes, row, run, timed
lazy import glmm

import misspec as ms

ROWS_PER_GROUP = 20
PEER_FAMILIES = {"logit": "binomial", "gaussian": "gaussian"}
R_LOOP = """suppressMessages(library(lme4)); d <- read.csv(commandArgs(TRUE)); requests <- file("stdin", "r")
cat("ready", fill = TRUE)
while (length(readLines(requests, 1))) {{ cat(fixef({call}), fill = 999); flush(stdout()) }}"""


def simulated(n_groups, family, has_slope):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(n_groups), ROWS_PER_GROUP)
    x, (intercepts, slopes) = rng.standard_normal((4, len(g))), rng.standard_normal((2, n_groups))[:, g]
    eta = -0.3 + [0.5, -0.4, 0.3, 0.2] @ x + 0.8 * intercepts + 0.5 * has_slope * slopes * x[0]
    y = (rng.logistic(eta) > 0) * 1.0 if family == "logit" else rng.normal(eta)
    formula = f"y ~ x0 + x1 + x2 + x3 + ({'1 + x0' if has_slope else '1'} | g)"
    return formula, {"y": y, "g": g, **{f"x{j}": values for j, values in enumerate(x)}}


@functools.cache
def has_lme4():
    command = ["Rscript", "-e", "library(lme4)"]
    return (
        bool(shutil.which("Rscript"))
        and not subprocess.run(command, capture_output=True, check=False).returncode
    )


def lme4_fits(call, data):
    """Yields nothing once R is ready, and then the coefficients of one fit after another."""
    with tempfile.TemporaryDirectory() as folder:
        script, rows = Path(folder, "fit.R"), Path(folder, "rows.csv")
        script.write_text(R_LOOP.format(call=call))
        pd.DataFrame(data).to_csv(rows, index=False)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["Rscript", script, rows], text=True, **pipes) as r:
            r.stdout.readline()
            yield None
            while True:
                print(file=r.stdin, flush=True)
                yield np.array(r.stdout.readline().split(), dtype=float)


def fitting(n_groups, family, has_slope, lme4=None, **peer_options):
    def setup():
        formula, data = simulated(n_groups, family, has_slope)

        def ours():
            fit = ms.fit(formula, data, family)
            assert fit.se.notna().all()
            return fit.params.to_numpy()[:5]

        def peer():
            labelled = data | {"g": ids}
            return np.asarray(glmm.fit(labelled, formula, PEER_FAMILIES[family], **peer_options).beta)

        ids = data["g"].astype(str).tolist()
        peers = {"glmm": peer} if importlib.util.find_spec("glmm") else {}
        if lme4 and has_lme4():
            next(fits := lme4_fits(lme4.format(formula), data))
            peers["lme4"] = functools.partial(next, fits)
        return Contenders(ours, peers, rtol=5e-3)

    return setup


def cases():
    glmer, lmer = "glmer({}, d, binomial, nAGQ = 9)", "lmer({}, d, REML = FALSE)"
    for n, target in (100, "2x glmm"), (5000, "5x glmm and 50x lme4"):
        name = f"random intercepts, logit, {n:,} groups"
        yield Case(name, fitting(n, "logit", False, glmer, nagq=9), f"{target}, with 9 nodes")
    for n in 100, 5000:
        name = f"random slopes, logit, {n:,} groups"
        yield Case(name, fitting(n, "logit", True, nagq=5), "3x glmm with 5 nodes")
    for n, target in (100, ""), (5000, "1x glmm"):
        name = f"random slopes, gaussian, {n:,} groups"
        yield Case(name, fitting(n, "gaussian", True, lmer, reml=False, satterthwaite=False), target)


def growth():
    row("ten times the groups", "groups", "time", "memory", "target", is_header=True)
    for family, has_slope, fewer in ("logit", False, 5000), ("logit", True, 1000), ("gaussian", True, 5000):
        costs = []
        for n_groups in fewer, 10 * fewer:
            ours = fitting(n_groups, family, has_slope)().ours
            costs.append([timed(ours)[2], peak_megabytes(ours)])
        name = f"random {'slopes' if has_slope else 'intercepts'}, {family}"
        ratios = (f"{ratio:.1f}x" for ratio in np.divide(*costs[::-1]))
        row(name, f"{fewer:,} to {10 * fewer:,}", *ratios, "at most 12x")


if __name__ == "__main__":
    run(cases())
    growth()
