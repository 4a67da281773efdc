"""`misspec sequence` gives the library's numbers, and words its refusals with flags."""

import pandas as pd
import pytest
from command_line import misspec, refusal, saved
from test_sequence import POSITIONS, morton
from test_sequence_procedures import EXAMPLES, RECALLS, story_fit

import misspec as ms

STEPS, EDGES = EXAMPLES / "story_recall.csv", EXAMPLES / "story_edges.csv"
MODEL = ["--mu", "0.3", "--no-repeats", "--length", "binomial", "--first-step", "opening=storm"]


def assert_reports(found, fit):
    assert found["params"] == pytest.approx(fit.params.to_dict())
    assert found["se"] == pytest.approx(fit.se.to_dict())


def test_the_whole_analysis_as_json():
    more = ["--wald", "causal = temporal", "--bootstrap", 50, "--transitions", "--json"]
    found = misspec("sequence", STEPS, EDGES, *MODEL, *more).json
    assert_reports(found, story_fit())
    assert found["wald"][0]["pvalue"] == pytest.approx(ms.wald(story_fit(), "causal = temporal").pvalue)
    assert found["check"]["pvalue"] < 0.05
    assert found["bootstrap"]["se"] == pytest.approx(ms.bootstrap(story_fit(), 50).se.to_dict())
    assert found["transitions"]["observed"]["storm"].keys() == set(RECALLS.state)


def test_groups_as_text():
    test = ["--wald", "delayed.p = immediate.p"]
    words = misspec(
        "sequence", STEPS, EDGES, *MODEL, "--by", "delay", "--no-check", "--transitions", *test
    ).words
    for expected in (
        "immediate.causal",
        "12 states are those of the edges",
        "Wald test",
        "delayed: The worst",
    ):
        assert expected in words


def test_other_column_names_weighted_edges_and_clusters(tmp_path):
    steps = RECALLS.rename(columns={"sequence": "teller", "state": "event", "position": "time"})[::-1]
    edges = pd.read_csv(EDGES).set_axis(["Digraph", "Source", "Target"], axis=1).assign(Weight=2)
    columns = ["--sequence", "teller", "--state", "event", "--order", "time", "--cluster", "pair"]
    files = saved(steps, tmp_path), saved(edges, tmp_path, "edges.csv")
    found = misspec("sequence", *files, *MODEL, *columns, "--no-check", "--json").json
    assert found["se"] == pytest.approx((story_fit(cluster="pair").se / [2, 2, 1, 1]).to_dict())


def test_study_and_recall_rows_need_no_edges(tmp_path):
    data = morton().query("subject <= 2 and list_type == 'mixed'")
    flags = "--lag 1 --lag -1 --lag 2,-2 --same category --feature recency=22..24 --mu -0.1 --length none"
    found = misspec(
        "sequence", saved(data, tmp_path), *flags.split(), "--unknown", "drop", "--no-check", "--json"
    )
    lags = {"lag+1": ms.lag_digraph(1), "lag-1": ms.lag_digraph(-1), "lag+2-2": ms.lag_digraph(2, -2)}
    digraphs, features = lags | {"same_category": ms.same_digraph("category")}, {"recency": [22, 23, 24]}
    model = ms.SequenceModel(POSITIONS, digraphs, features=features, mu=-0.1, length=None, unknown="drop")
    assert_reports(found.json, ms.fit(model, data))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([STEPS], 2, "Give a file of edges"),
        ([EDGES, STEPS], 3, "The file of sequences comes first"),
        ([STEPS, "--lag", "1"], 2, "--states"),
        ([STEPS, "--lag", "one", "--states", "a,b"], 2, "whole numbers"),
        ([STEPS, "--lag", "1", "--states", "storm,fire"], 3, "--unknown drop"),
        ([STEPS, EDGES, "--length", "binomial"], 2, "needs --no-repeats"),
        ([STEPS, EDGES, "--feature", "causal=fire"], 2, "Two parameters would be called 'causal'"),
        ([STEPS, EDGES, "--same", "delay"], 3, "study rows"),
    ],
)
def test_a_refusal_names_the_cause(arguments, status, message):
    assert message in refusal("sequence", *arguments, status=status)


def test_the_edges_are_not_overwritten(tmp_path):
    edges = saved(pd.read_csv(EDGES), tmp_path)
    refusal("sequence", STEPS, edges, "-o", edges, status=2)
    assert edges.read_text() == EDGES.read_text()


def test_sheets_and_encodings_of_both_files(tmp_path):
    steps, edges = RECALLS.replace("storm", "буря"), pd.read_csv(EDGES).replace("storm", "буря")
    book, flags = tmp_path / "book.xlsx", [*(word.replace("storm", "буря") for word in MODEL), "--no-check"]
    with pd.ExcelWriter(book) as sheets:
        for name, table in (("steps", steps), ("edges", edges)):
            table.to_excel(sheets, sheet_name=name, index=False)
            table.to_csv(tmp_path / f"{name}.csv", index=False, encoding="cp1251")
    for words in (
        (book, book, "--sheet", "steps", "--edges-sheet", "edges"),
        (tmp_path / "steps.csv", tmp_path / "edges.csv", "--encoding", "cp1251"),
        (book, tmp_path / "edges.csv", "--sheet", 1, "--edges-encoding", "cp1251"),
    ):
        assert_reports(misspec("sequence", *words, *flags, "--json").json, story_fit())
