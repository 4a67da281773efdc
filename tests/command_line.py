"""Run the command in this process, on simulated data."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np
import pandas as pd

from misspec.cli.app import run


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    @property
    def words(self):
        """The output, without the line breaks of wrapping."""
        return " ".join(self.out.split())

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_not_json)


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def misspec(*arguments, status=0, encoding="utf-8"):
    out, err = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        found = run([str(argument) for argument in arguments])
    assert found == status, err.getvalue()
    return Outcome(found, out.buffer.getvalue().decode(), err.getvalue())


def refusal(*arguments, status):
    """The message of a command that must fail with no results."""
    outcome = misspec(*arguments, status=status)
    assert outcome.out == ""
    assert outcome.err.startswith("misspec: ")
    return outcome.err


def visits(n=240, seed=0):
    """Overdispersed counts, and a response of each other kind."""
    rng = np.random.default_rng(seed)
    x, z, t = rng.normal(size=n), rng.normal(size=n), rng.uniform(1, 3, n)
    latent = x + rng.logistic(size=n)
    columns = {
        "y": rng.poisson(t * np.exp(0.3 + 0.5 * x) * rng.gamma(1.5, 1 / 1.5, n)),
        "cured": np.where(latent > 0, "yes", "no"),
        "grade": np.array(["low", "mid", "high"])[np.digitize(latent, [-1, 1])],
        "score": np.clip(latent, -1, 2).round(4),
        "hits": rng.binomial(6, 1 / (1 + np.exp(-x))),
        "tries": 6,
        "died": rng.integers(0, 2, n),
        "x": x.round(4),
        "z": z.round(4),
        "t": t.round(4),
        "arm": np.resize(["a", "b", "c"], n),
        "site": np.arange(n) // 6,
        "month": np.arange(n) % 20,
        "w": rng.integers(1, 4, n),
    }
    return pd.DataFrame(columns)


def saved(data, folder, name="data.csv"):
    data.to_csv(folder / name, index=False)
    return folder / name
