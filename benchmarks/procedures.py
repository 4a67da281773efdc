"""Each procedure on each kind of model, in Python and through the command. Most have no peer."""

import functools
import sys
from pathlib import Path

import numpy as np
from command import FOLDER
from harness import duration, process, row, timed
from inputs import regression

import misspec as ms

EXAMPLES = Path(__file__).parents[1] / "examples"
RESAMPLES = 200


def regressions(family, *shape, fitted_as=None):
    """Fitting functions for a model and for a rival that it overlaps."""
    formula, data = regression(family, *shape)
    data["rival"] = data["x0"] + np.random.default_rng(0).standard_normal(len(data))
    options = {"family": fitted_as or family, "cluster": "site" if "site" in data else None}
    return [
        functools.partial(ms.fit, text, data, **options) for text in (formula, formula.replace("x0", "rival"))
    ]


def likelihoods(n):
    import jax.numpy as jnp
    import process_models

    loglik, params, simulate = process_models.MODELS["ex-Gaussian"]
    data = simulate(np.random.default_rng(0), n)

    def curved(p, row):
        return loglik(p, {"y": row["y"], "x": jnp.tanh(row["x"])})

    models = (ms.Likelihood(each, params) for each in (loglik, curved))
    return [functools.partial(ms.fit, model, data) for model in models]


def sequences():
    import sequence

    models = (ms.SequenceModel(sequence.POSITIONS, sequence.DIGRAPHS, mu=mu) for mu in (0, 0.5))
    return [functools.partial(ms.fit, model, sequence.recalls().tolist()) for model in models]


MODELS = {
    "logit, n=1,000, k=5": lambda: regressions("logit", 1000, 5),
    "logit, n=200,000, k=20": lambda: regressions("logit", 200_000, 20),
    "logit, n=20,000, k=200": lambda: regressions("logit", 20_000, 200),
    "logit, n=100,000, 10,000 clusters": lambda: regressions("logit", 100_000, 10, 10_000),
    "logit, n=50,000, 200 dummies": lambda: regressions("logit", 50_000, 5, None, 200),
    "logit, n=50,000, 200 dummies, 100 clusters": lambda: regressions("logit", 50_000, 5, 100, 200),
    "negbin, n=5,000, k=8": lambda: regressions("poisson", 5000, 8, fitted_as="negbin"),
    "ex-Gaussian likelihood, n=5,000": lambda: likelihoods(5000),
    "1,920 sequences": sequences,
}
PROCEDURES = {
    "print": lambda fit, rival: str(fit.with_cov(fit.cov)),
    "wald": lambda fit, rival: ms.wald(fit, np.eye(len(fit.names))[1:3]),
    "check": lambda fit, rival: ms.check(fit),
    "gimt": lambda fit, rival: ms.gimt(fit, "log_gaic"),
    "compare": ms.compare,
    f"{RESAMPLES} resamples": lambda fit, rival: ms.bootstrap(fit, RESAMPLES).se,
}


def in_python(only):
    row("model", "fit, first call", "fit, warm", *(f"{name}, in fits" for name in PROCEDURES), is_header=True)
    for name in filter(lambda name: only in name, MODELS):
        own, other = MODELS[name]()
        fit, first, warm = timed(own)
        rival = other()
        costs = (cost(functools.partial(procedure, fit, rival), warm) for procedure in PROCEDURES.values())
        row(name, duration(first), duration(warm), *costs)


def cost(work, unit):
    try:
        ratio = timed(work)[2] / unit
    except ms.InferenceError:
        return "refused"
    return f"{ratio:.{1 if ratio < 10 else 0}f}"


def by_command():
    data, formula = EXAMPLES / "randhie.csv", "mdvis ~ lncoins + idp + physlm + disea"
    model = [data, formula, "--family", "poisson"]
    commands = {
        "--help": [],
        "fit --no-check": model,
        "fit": model,
        "fit --bootstrap 1000": model,
        "check": model,
        "compare": [data, f"negbin: {formula}", f"hurdle_poisson: {formula}"],
        "report": [*model, "--output", Path(FOLDER.name, "report.html")],
        "sequence": [EXAMPLES / "story_recall.csv", EXAMPLES / "story_edges.csv"],
    }
    row("command, on the example files", "whole process", is_header=True)
    for name, arguments in commands.items():
        row(f"`misspec {name}`", duration(timed(process("-m", "misspec", *name.split(), *arguments))[2]))


def main(only=""):
    in_python(only)
    if not only:
        by_command()


if __name__ == "__main__":
    main(*sys.argv[1:])
