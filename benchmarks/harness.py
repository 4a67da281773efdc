"""What the benchmarks share: timing side by side, in one run, with the results checked equal.

Each benchmark is a module whose `cases()` yields `Case`s. Run one as a script, or all with `run.py`.
"""

import argparse
import gc
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

ENOUGH_SECONDS = 1.0
MOST_REPEATS = 25


@dataclass(frozen=True)
class Case:
    """`setup()` makes the inputs and returns `Contenders`, so that a case that is skipped costs nothing."""

    name: str
    setup: Callable[[], Contenders]
    target: str = ""


@dataclass(frozen=True)
class Contenders:
    """Each returns numbers, which must agree to `rtol`. A yardstick's are not compared."""

    ours: Callable[[], object]
    peers: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    yardsticks: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    """Other work to state the cost in, such as one fit."""
    rtol: float = 1e-5


def timed(function):
    """The result, the seconds of the first call, and the least seconds of any call."""
    times = []
    while len(times) < MOST_REPEATS and (sum(times) < ENOUGH_SECONDS or (len(times) < 2 and times[0] < 3)):
        if not times or times[-1] > 0.2:
            gc.collect()
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return result, times[0], min(times)


def peak_megabytes(function):
    """The most memory that Python and NumPy hold during the call, beyond what they held before."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def process(*arguments):
    """A contender that runs Python in a new process, and returns what it prints."""
    command = [sys.executable, *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True, text=True).stdout


def run(cases):
    """Print a Markdown table. A ratio is the other's time over ours, so above 1 we are faster."""
    parser = argparse.ArgumentParser()
    parser.add_argument("only", nargs="*", help="run only the cases whose name contains one of these")
    only = parser.parse_args().only
    row("case", "first call", "warm", "peers (their time over ours)", "cost", "target", is_header=True)
    for case in cases:
        if not only or any(word in case.name for word in only):
            row(case.name, *_measure(case.setup()), case.target)


def row(*cells, is_header=False):
    line = f"| {' | '.join(cells)} |"
    print(f"\n{line}\n{'|---' * len(cells)}|" if is_header else line, flush=True)


def _measure(contenders):
    result, first, warm = timed(contenders.ours)
    ratios = []
    for name, peer in contenders.peers.items():
        theirs, _, seconds = timed(peer)
        np.testing.assert_allclose(result, theirs, rtol=contenders.rtol, err_msg=f"{name} disagrees")
        ratios.append(f"{name} {seconds / warm:.1f}x")
    costs = [f"{warm / timed(work)[2]:.3g} x {name}" for name, work in contenders.yardsticks.items()]
    return duration(first), duration(warm), ", ".join(ratios), ", ".join(costs)


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"
