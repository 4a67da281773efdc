"""The forms in which sequences and digraphs are given, and what is refused."""

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import misspec as ms

STATES = list("abcd")
EDGES = [("a", "b", 2.0), ("b", "c", 1.0), ("d", "a", 0.5)]
MATRIX = np.array([[0, 2, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0], [0.5, 0, 0, 0]])
MODEL = ms.SequenceModel(STATES, {"w": EDGES})
LISTS = [*MODEL.simulate({"w": 0.7, "lambda": 4}, 39), []]
FIT = ms.fit(MODEL, LISTS)
LONG = pd.DataFrame(
    [(i, t + 1, state, i // 4) for i, steps in enumerate(LISTS) for t, state in enumerate(steps or [None])],
    columns=["sequence", "position", "state", "subject"],
)


def assert_same(fit, expected=FIT):
    pd.testing.assert_series_equal(fit.params, expected.params, rtol=1e-9)
    pd.testing.assert_series_equal(fit.se, expected.se, rtol=1e-8)


def graph():
    found = nx.DiGraph()
    found.add_weighted_edges_from(EDGES)
    return found


@pytest.mark.parametrize(
    "digraph",
    [
        {edge[:2]: edge[2] for edge in EDGES},
        pd.DataFrame(EDGES, columns=["from", "to", "weight"]),
        pd.DataFrame(EDGES, columns=["Source", "Target", "Weight"]),
        pl.DataFrame(EDGES, schema=["from", "to", "weight"], orient="row"),
        pd.DataFrame(MATRIX, STATES, STATES).iloc[::-1],
        pd.DataFrame(MATRIX.T, STATES, STATES).rename_axis(index="to"),
        graph(),
        nx.to_pandas_edgelist(graph()),
        ms.matrix_digraph(MATRIX, rows="from"),
        ms.matrix_digraph(sparse.csr_array(MATRIX.T), rows="to"),
        ms.matrix_digraph([MATRIX.T] * len(LISTS), rows="to"),
    ],
)
def test_every_form_of_a_digraph_gives_the_same_fit(digraph):
    assert_same(ms.fit(ms.SequenceModel(STATES, {"w": digraph}), LISTS))


def test_edges_lead_from_the_first_state_to_the_second():
    chances = MODEL.next_state({"w": 1, "lambda": 1}, ["a"])
    np.testing.assert_allclose(chances, np.exp(MATRIX[0]) / np.exp(MATRIX[0]).sum())


@pytest.mark.parametrize(
    ("helper", "edges"),
    [
        (ms.lag_digraph(2, -1), ["ac", "bd", "ba", "cb", "dc"]),
        (ms.same_digraph(["x", "y", "x", None]), ["ac", "ca"]),
        (ms.same_digraph({"d": 1, "b": 1}), ["bd", "db"]),
        (nx.Graph([("a", "b")]), ["ab", "ba"]),
    ],
)
def test_helpers_make_the_edges_they_name(helper, edges):
    assert_same(*(ms.fit(ms.SequenceModel(STATES, {"w": w}), LISTS) for w in (helper, map(tuple, edges))))


@pytest.mark.parametrize(
    "data",
    [
        list(map("".join, LISTS)),
        pd.Series(LISTS),
        LONG.sample(frac=1, random_state=0),
        LONG.sample(frac=1, random_state=0).rename(columns=str.title),
        LONG.drop(columns="position"),
        pl.from_pandas(LONG),
    ],
)
def test_every_form_of_the_sequences_gives_the_same_fit(data):
    fit = ms.fit(MODEL, data)
    assert_same(fit)
    assert fit.notes == FIT.notes


def test_clusters_come_from_a_column_or_a_value_for_each_row_or_sequence():
    expected = ms.fit(MODEL, LISTS, cluster=np.arange(40) // 4)
    assert expected.n_clusters == 10
    for cluster in ("subject", LONG.subject):
        assert_same(ms.fit(MODEL, LONG, cluster=cluster), expected)


def test_a_digraph_can_vary_with_a_column():
    varying = ms.varying_digraph({0: EDGES, 1: ms.lag_digraph(1)}, by="story")
    stack = ms.matrix_digraph([MATRIX, np.eye(4, k=1)] * 20, rows="from")
    data = LONG.assign(story=LONG.sequence % 2)
    assert_same(*(ms.fit(ms.SequenceModel(STATES, {"w": w}), data) for w in (varying, stack)))


def test_study_rows_give_each_list_its_own_digraphs_features_and_size():
    rng = np.random.default_rng(0)
    words = [f"word {i}" for i in range(9)]
    similarity = pd.DataFrame(rng.random((9, 9)), words, words)
    rows, recalls, studied = [], [], [rng.permutation(9)[:size] for size in (5, 3, 4, 5)]
    for number, items in enumerate(studied):
        recalls.append(rng.permutation(len(items))[:3])
        for phase, shown in {"study": items, "recall": items[recalls[-1]]}.items():
            rows += [(1, number, phase, t + 1, words[i], i % 3, i / 4) for t, i in enumerate(shown)]
    data = pd.DataFrame(rows, columns=["subject", "list", "trial_type", "position", "item", "kind", "size"])
    digraphs = {"alike": ms.item_digraph(similarity), "same": ms.same_digraph("kind")}
    model = ms.SequenceModel(range(1, 6), digraphs, features={"size": "size"}, mu=0, length=None)
    found = model.probabilities({"alike": 2, "same": 1, "size": -1}, data)
    for number, (items, recall) in enumerate(zip(studied, recalls, strict=True)):
        last = items[recall[0]]
        odds = np.exp(
            2 * similarity.to_numpy()[last, items] + (items % 3 == last % 3) * (items != last) - items / 4
        )
        np.testing.assert_allclose(found.loc[1, number, 2], np.pad(odds / odds.sum(), (0, 5 - len(items))))


def test_intrusions_and_repeats_are_refused_by_name_or_dropped_and_counted():
    clean = [list(dict.fromkeys(steps)) for steps in LISTS]
    dirty = [["a", "zebra", "a", "b"], *clean]

    def fit(data, **rules):
        return ms.fit(ms.SequenceModel(STATES, {"w": EDGES}, no_repeats=True, **rules), data)

    with pytest.raises(ms.DataError, match=r"'zebra' in sequence 1 .* unknown='drop'"):
        fit(dirty)
    with pytest.raises(ms.DataError, match=r"a repeat.* 'a' in sequence 1 .* repeats='drop'"):
        fit(dirty, unknown="drop")
    dropped = fit(dirty, unknown="drop", repeats="drop")
    assert_same(dropped, fit([["a", "b"], *clean]))
    assert (
        sum(note.startswith(f"Dropped 1 of the {sum(map(len, dirty))} steps") for note in dropped.notes) == 2
    )


def test_the_signs_of_a_typing_error_are_noted():
    misspelt = ms.fit(ms.SequenceModel([*STATES, "bb"], {"w": EDGES}), LISTS)
    assert "No sequence visits 'bb'" in misspelt.notes[-1]
    split = LONG.assign(sequence=LONG.sequence.mask(LONG.index == 1, 99))
    assert "start at position 1, but not sequence 99" in ms.fit(MODEL, split).notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"digraphs": {"w": MATRIX}}, "either way round"),
        ({"digraphs": {"w": MATRIX.tolist()}}, "either way round"),
        ({"digraphs": {"w": pd.DataFrame(MATRIX)}}, "rows have no labels"),
        (
            {"digraphs": {"w": pd.DataFrame({"digraph": ["x", "y"], "from": "a", "to": "b"})}},
            "several digraphs",
        ),
        ({"digraphs": {"w": [("a", "z")]}}, "'w' names 'z'"),
        ({"digraphs": {"w": [("a", "b", 1), ("a", "b", 2)]}}, "two different weights"),
        ({"digraphs": {"w": [("a", "b", np.nan)]}}, "missing or infinite"),
        ({"digraphs": {"w": ms.matrix_digraph(np.eye(3), rows="to")}}, "each of the 4 states"),
        ({"digraphs": {"lambda": EDGES}}, "Two parameters"),
        ({"digraphs": EDGES}, "must be a dict"),
        ({"states": set(STATES)}, "in order"),
        ({"states": [1, "1"]}, "more than once"),
        ({"features": {"f": [0, 0, 1, 1]}}, "some of the states"),
        ({"mu": "guess"}, "number or 'estimate'"),
        ({"mu": 0.1, "update": np.add}, "only one of them"),
        ({"update": lambda x, y: 1.0}, "must return the new memory"),
        ({"start": "z"}, "start names 'z'"),
        ({"length": "binomial"}, "needs no_repeats"),
        ({"repeats": "drop"}, "only with no_repeats"),
    ],
)
def test_a_bad_model_is_refused(options, message):
    with pytest.raises(ms.SpecificationError, match=message):
        ms.SequenceModel(**{"states": STATES, "digraphs": {"w": EDGES}} | options)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no sequences"),
        ([[]] * 5, {}, "All the sequences are empty"),
        ([1, 2], {}, "must be a list of states"),
        (LISTS, {"cluster": "subject"}, "no column 'subject'"),
        (LONG, {"cluster": "position"}, "changes within sequence 0"),
        (LONG.assign(position=1), {}, "two steps with position 1"),
        (LONG.sort_values("position").drop(columns="position"), {}, "are not together"),
        (LONG.rename(columns={"state": "word"}), {}, "state= to the column"),
    ],
)
def test_bad_sequences_are_refused(data, options, message):
    with pytest.raises(ms.DataError, match=message):
        ms.fit(MODEL, data, **options)


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(ms.LimitError, match="30,000"):
        ms.SequenceModel(range(30_001))
    with pytest.raises(ms.LimitError, match="split or shorten"):
        ms.fit(MODEL, ["a" * 20_000, *["b"] * 20_000])
    with pytest.raises(ms.LimitError, match="Draw fewer"):
        MODEL.simulate({"w": 0, "lambda": 1e9}, 10)
