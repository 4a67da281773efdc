"""Write story_edges.csv and story_recall.csv: simulated retellings of a story of twelve events.

Each simulated teller has their own weights, so a single sequence model is wrong for the group.
"""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd

import misspec as ms

EVENTS = "storm outage supper candle knock stranger shelter fire alarm bucket dawn thanks".split()  # noqa: SIM905
CHAINS = [
    "storm outage candle fire alarm bucket thanks",
    "storm knock stranger shelter alarm",
    "shelter thanks",
]
DIGRAPHS = {
    "temporal": list(itertools.pairwise(EVENTS)),
    "causal": [edge for chain in CHAINS for edge in itertools.pairwise(chain.split())],
}
MEANS = {
    "immediate": {"temporal": 2.0, "causal": 1.0, "opening": 3.0, "p": 0.75},
    "delayed": {"temporal": 1.0, "causal": 1.8, "opening": 3.0, "p": 0.6},
}
TELLERS, SPREAD = 40, 0.8


def retellings(rng):
    model = ms.SequenceModel(
        EVENTS, DIGRAPHS, mu=0.3, first_step={"opening": ["storm"]}, no_repeats=True, length="binomial"
    )
    for teller, delay in enumerate(np.repeat(list(MEANS), TELLERS), start=1):
        own = MEANS[delay] | {name: rng.normal(MEANS[delay][name], SPREAD) for name in DIGRAPHS}
        (events,) = model.simulate(own, 1, rng=rng)
        for position, event in enumerate(events, start=1):
            yield {"sequence": teller, "delay": delay, "position": position, "state": event}


if __name__ == "__main__":
    here = Path(__file__).parent
    edges = [(name, *edge) for name, pairs in DIGRAPHS.items() for edge in pairs]
    pd.DataFrame(edges, columns=["digraph", "from", "to"]).to_csv(here / "story_edges.csv", index=False)
    pd.DataFrame(retellings(np.random.default_rng(0))).to_csv(here / "story_recall.csv", index=False)
