"""Coverage of intervals, and level and power of `check`, on simulated sequences of twelve states.

The model is wrong when each subject has their own weights for its two digraphs. The limits of its estimates
then come from one fit to 200,000 sequences.
"""

import functools

import numpy as np
from harness import options, percent, show, simulate

import misspec as ms

STATES, SPREAD = range(12), 0.6
MATRICES = {"next": np.eye(12, k=1), "linked": np.eye(12, k=3) + np.eye(12, k=-2)}
WEIGHTS = [1.5, 0.8]
MODELS = {
    "paper's": ({"mu": 0.5}, {"lambda": 8}),
    "no repeats": ({"mu": 0.3, "no_repeats": True, "length": "binomial"}, {"p": 0.65}),
}
MODELS["mu estimated"] = MODELS["no repeats"]
DESIGNS = [  # the model, the subjects, and the sequences from each
    ("paper's", 24, 1),
    ("paper's", 100, 1),
    ("no repeats", 24, 1),
    ("no repeats", 100, 1),
    ("mu estimated", 50, 1),
    ("no repeats", 12, 8),
    ("no repeats", 40, 8),
]


def fit_design(kind, subjects, each, spread, rng):
    settings, length = MODELS[kind]
    weights = rng.normal(WEIGHTS, spread, (subjects, 2)).repeat(each, axis=0)
    own = ms.matrix_digraph(np.tensordot(weights, list(MATRICES.values()), 1), rows="from")
    data = ms.SequenceModel(STATES, {"own": own}, **settings).simulate(
        {"own": 1} | length, len(weights), rng=rng
    )
    digraphs = {name: ms.matrix_digraph(matrix, rows="from") for name, matrix in MATRICES.items()}
    model = ms.SequenceModel(STATES, digraphs, **settings | {"mu": "estimate"} if "mu" in kind else settings)
    return ms.fit(model, data, cluster=np.arange(subjects).repeat(each) if each > 1 else None)


@functools.cache
def limits(kind):
    params = fit_design(kind, 200_000, 1, SPREAD, np.random.default_rng(0)).params
    return params.drop(list(MODELS[kind][1]))


def intervals(kind, subjects, each, rng):
    default, truth = fit_design(kind, subjects, each, SPREAD, rng), limits(kind)
    outcome, joint = {}, ", ".join(f"{name} = {value}" for name, value in truth.items())
    for name, cov in {"classical": "hessian", "sandwich": "sandwich", "default": default.cov}.items():
        ends = (fit := default.with_cov(cov)).conf_int().loc[truth.index]
        outcome[f"coverage, {name}"] = truth.between(ends["lower"], ends["upper"]).mean()
        outcome[f"joint test, {name}"] = ms.wald(fit, joint).pvalue < 0.05
    return dict(sorted(outcome.items()))


def rejections(spread, kind, subjects, each, rng):
    return {"rejects": ms.check(fit_design(kind, subjects, each, spread, rng), rng=rng).pvalue <= 0.05}


def rare_repeats(rng):
    """The model is right. As in real recall lists, 1 in 20 repeats a state, and very few do so twice."""
    model = ms.SequenceModel(range(24), {"self": [(i, i) for i in range(24)]}, mu=0)
    data = model.simulate({"self": -2.3, "lambda": 12}, 1920, rng=rng)
    return {"rejects": ms.check(ms.fit(model, data, cluster=np.arange(1920) // 12), rng=rng).pvalue <= 0.05}


if __name__ == "__main__":
    given = options(__doc__, runs=1000)
    for title, trial, runs in [
        ("Intervals and tests under a wrong model", intervals, given.runs),
        ("Level of check", functools.partial(rejections, 0), given.runs // 2),
        ("Power of check", functools.partial(rejections, SPREAD), given.runs // 20),
    ]:
        rows = []
        for design in DESIGNS:
            if given.only in (name := f"{title}: {design}"):
                found = simulate(functools.partial(trial, *design), name, runs, given.jobs)
                row = dict(zip(("model", "subjects", "sequences each"), design, strict=True))
                rows.append(row | dict(found.apply(percent)) | {"refused": found.attrs["refused"]})
        if rows:
            show(f"{title} ({runs:,} runs)", rows)
    if given.only in (title := "Level of check with a rare digraph, 160 subjects"):
        found = simulate(rare_repeats, title, given.runs // 2, given.jobs)
        show(f"{title} ({given.runs // 2:,} runs)", [dict(found.apply(percent))])
