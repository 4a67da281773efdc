"""The sequence model against xlogit's conditional logit, and at 1000 states."""

import functools

import numpy as np
from harness import Case, Contenders, process, run

import misspec as ms

POSITIONS = range(1, 25)
EDGES = {
    "lag+1": lambda source, target: target - source == 1,
    "lag-1": lambda source, target: target - source == -1,
    "lag2": lambda source, target: abs(target - source) == 2,
    "self": lambda source, target: target == source,
    "primacy": lambda source, target: target == 1,
    "recency": lambda source, target: target >= 22,
}
DIGRAPHS = {
    name: [(i, j) for i in POSITIONS for j in POSITIONS if joins(i, j)] for name, joins in EDGES.items()
}

LARGE = """
import numpy as np
import misspec as ms

rng = np.random.default_rng(0)
near = rng.integers(1000, size=(3, 1000, 5))
steps = rng.integers(1000, size=({length}, 10**6 // {length}))
for last, now in zip(steps, steps[1:]):
    follows = np.flatnonzero(rng.random(len(now)) < 0.3)
    now[follows] = near[rng.integers(3, size=len(follows)), last[follows], rng.integers(5, size=len(follows))]
digraphs = dict(zip("abc", ([(i, j) for i in range(1000) for j in each[i]] for each in near)))
fit = ms.fit(ms.SequenceModel(range(1000), digraphs, mu={mu}), steps.T.tolist())
assert (fit.params.iloc[:3] > 50 * fit.se.iloc[:3]).all()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])  # getrusage would count the parent's
"""


@functools.cache
def recalls():
    """The 1920 lists of Morton2013 as serial positions without the intrusions, and each one's list number."""
    from psifr import fr

    data, keys = fr.sample_data("Morton2013"), ["subject", "list", "item"]
    study, recall = (data[data.trial_type == phase] for phase in ("study", "recall"))
    found = recall[keys].merge(study[[*keys, "position"]]).groupby(keys[:2]).position.agg(list)
    return found.reindex(study.groupby(keys[:2]).size().index).map(lambda x: x if isinstance(x, list) else [])


def xlogit_fit():
    """The same model as a conditional logit. Its features are made beforehand, and are not timed."""
    from xlogit import MultinomialLogit

    matrices = np.array([[[joins(i, j) for i in POSITIONS] for j in POSITIONS] for joins in EDGES.values()])
    features, chosen = [], []
    for sequence in recalls():
        memory = np.full(24, 1 / 24)
        for position in sequence:
            features.append((matrices @ memory).T)
            chosen.append(np.equal(POSITIONS, position))
            memory = chosen[-1] + 0.5 * memory
    x, y = np.concatenate(features), np.concatenate(chosen).astype(int)
    states, steps = np.tile(POSITIONS, len(chosen)), np.repeat(np.arange(len(chosen)), 24)

    def fit():
        model = MultinomialLogit()
        model.fit(x, y, list(EDGES), states, steps, robust=True, verbose=0)
        return model.coeff_

    return fit


def all_lists():
    lists = recalls().tolist()

    def ours():
        return ms.fit(ms.SequenceModel(POSITIONS, DIGRAPHS, mu=0.5, start="uniform"), lists).params[
            list(EDGES)
        ]

    return Contenders(ours, {"xlogit": xlogit_fit()}, rtol=1e-3)


def figure_two():
    groups = {number: recalls().xs(number, level="list")[:24].tolist() for number in range(1, 9)}
    digraphs = {name: DIGRAPHS[name] for name in ("lag+1", "lag-1", "recency")}

    def ours():
        model = ms.SequenceModel(POSITIONS, digraphs, mu=0, start="uniform")
        fits = ms.stack({number: ms.fit(model, lists) for number, lists in groups.items()})
        return ms.bootstrap(fits, n_resamples=300).se

    return Contenders(ours, yardsticks={"one xlogit fit of all lists": xlogit_fit()})


def large(mu, length):
    fit = process("-c", LARGE.format(mu=mu, length=length))
    return Contenders(lambda: print(f"peak resident memory: {int(fit()) / 1024:,.0f} MB"))


def cases():
    yield Case("sequence: 1920 lists, 24 states, 6 digraphs", all_lists, "10x xlogit")
    yield Case("sequence: Figure 2, eight fits with 300 resamples each", figure_two, "under one xlogit fit")
    for mu in (0, 0.5):
        name = f"sequence: 1000 states, 1e6 steps, mu = {mu}, whole process"
        yield Case(name, functools.partial(large, mu, 20), "under 2 GB")


if __name__ == "__main__":
    run(cases())
