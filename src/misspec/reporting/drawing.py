"""Draw a report's figures in a process of their own.

Every matplotlib artist reads one table of settings, which all threads share. Another process is the only
place where figures can have fixed settings while the user's stay as they are. It needs only matplotlib.
"""

import base64
import io
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from misspec.errors import MisspecError

WIDTH = 5.6
"""In inches: narrow, so that a phone can show it."""
SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "misspec"}
"""Text stays text, for the browser to set in a font that has the glyphs. The salt fixes the ids."""

Steps = list[tuple[int, Callable[[Any], Any]]]
"""Each applies a function to an earlier step's result. Number 0 is the axes."""


class Sketch:
    """Stands in for matplotlib axes, and records what a plot asks of them. It can give no answers."""

    _steps: Steps
    _number: int

    def __init__(self, steps: Steps) -> None:
        vars(self).update(_steps=steps, _number=len(steps))

    def __getattr__(self, name: str) -> "Sketch":
        return self._then(attrgetter(name))

    def __call__(self, *arguments: Any, **options: Any) -> "Sketch":
        plain = (np.asarray(value) if hasattr(value, "to_numpy") else value for value in arguments)
        return self._then(methodcaller("__call__", *plain, **options))

    def __setattr__(self, name: str, value: Any) -> None:
        self.__getattr__("__setattr__")(name, value)

    def _then(self, function: Callable[[Any], Any]) -> "Sketch":
        self._steps.append((self._number, function))
        return Sketch(self._steps)


def sketched(plot: Callable[[Any], object]) -> Steps:
    steps: Steps = []
    plot(Sketch(steps))
    return steps


def image_sources(figures: Sequence[tuple[Steps, float]]) -> list[str]:
    """For the steps and the height in inches of each figure, the source of an HTML image."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps(figures),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MisspecError(f"Cannot draw the figures with {sys.executable}. Check its matplotlib. {cause}")
    return done.stdout.decode("ascii").splitlines()[-len(figures) :]


def _draw(steps: Steps, height: float) -> str:
    import matplotlib.style
    from matplotlib.figure import Figure

    matplotlib.style.use(["default", SETTINGS])
    figure, svg = Figure(figsize=(WIDTH, height), layout="constrained"), io.BytesIO()
    results = [figure.subplots()]
    for number, function in steps:
        results.append(function(results[number]))
    figure.savefig(svg, format="svg", dpi=150, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


if __name__ == "__main__":
    for sketch in pickle.load(sys.stdin.buffer):
        print(_draw(*sketch))
