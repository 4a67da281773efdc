"""What the studies share: seeded runs on all cores, and rates with their Monte Carlo errors.

Each study is a script that prints Markdown tables. `--runs` sets the number of simulated data sets per cell.
"""

import argparse
import math
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import misspec as ms


def options(description, runs):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, default=runs, help="simulated data sets per cell")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--only", default="", help="run only the cells whose name contains this")
    return parser.parse_args()


def simulate(trial, name, runs, jobs=1):
    """A table with a row for each `trial(rng)`, which returns a dict. Refused runs are left out and counted.

    The seeds depend only on the cell's name. With several jobs, `trial` must be picklable.
    """
    seeds = np.random.SeedSequence(zlib.crc32(name.encode())).spawn(runs)
    if jobs == 1:
        rows = _run(trial, seeds)
    else:
        with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
            shares = [seeds[job::jobs] for job in range(jobs)]
            rows = [row for share in pool.map(_run, [trial] * jobs, shares) for row in share]
    table = pd.DataFrame(rows, dtype=float)
    table.attrs["refused"] = runs - len(rows)
    return table


def _run(trial, seeds):
    rows = []
    with ms.threads(1), threadpool_limits(1):
        for seed in seeds:
            try:
                rows.append(trial(np.random.default_rng(seed)))
            except ms.EstimationError, ms.InferenceError:
                continue
    return rows


def percent(shares):
    """The mean of each run's outcome as a percentage, with its Monte Carlo error."""
    shares = pd.Series(shares, dtype=float).dropna()
    if len(shares) < 2:
        return "-"
    return f"{100 * shares.mean():.1f} ± {100 * shares.std() / math.sqrt(len(shares)):.1f}"


def show(title, rows):
    """Print a list of dicts as a Markdown table."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    lines = [header, ["---"] * len(header), *([row.get(key, "") for key in header] for row in rows)]
    print(f"\n## {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
