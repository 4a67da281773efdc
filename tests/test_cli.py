"""The commands give the library's results, in any format, or one message and a status."""

import inspect
import io
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from command_line import misspec, refusal, saved, visits

import misspec as ms
from misspec.inference import misspecification
from misspec.inference.choices import COMPARISON_METHODS, COVARIANCES
from misspec.models.families import FAMILIES

DATA = visits()
COUNTS = ("y ~ x + arm", "--family", "poisson")
MODEL_FILE = """
import jax.scipy.stats
import jax.numpy as jnp
import misspec as ms

print("loading")
TENTH = jnp.array(0.1)

def counts(p, row):
    return jax.scipy.stats.poisson.logpmf(row["y"], jnp.exp(p["a"] + p["b"] * row["x"] * TENTH * 10))

model = ms.Likelihood(counts, params={"a": 0.0, "b": 0.0})
"""


@pytest.fixture
def path(tmp_path):
    return saved(DATA, tmp_path)


def as_process(*arguments, start=("-m", "misspec"), **keywords):
    command = [sys.executable, *start, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **keywords)


def assert_same(printed, expected):
    """Equal plain data, up to rounding."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key != "call":  # which the command spells as a command
                assert_same(printed[key], value)
    elif isinstance(expected, list):
        for pair in zip(printed, expected, strict=True):
            assert_same(*pair)
    else:
        assert printed == (
            pytest.approx(expected, rel=1e-7, abs=1e-12) if isinstance(expected, float) else expected
        )


@pytest.mark.parametrize(
    ("formula", "flags", "keywords"),
    [
        (
            "y ~ x",
            "-f negbin --offset log(t) --cov hc1",
            {"family": "negbin", "offset": "log(t)", "cov": "hc1"},
        ),
        ("y ~ x", "-f poisson --cluster site", {"family": "poisson", "cluster": "site"}),
        (
            "y ~ x",
            "-f poisson --cluster site --cluster month",
            {"family": "poisson", "cluster": ["site", "month"]},
        ),
        (
            "y ~ x",
            "-f poisson --weights t --freq-weights w",
            {"family": "poisson", "weights": "t", "freq_weights": "w"},
        ),
        ("y ~ x", "-f poisson --cov hac --lags 3", {"family": "poisson", "cov": ms.HAC(3)}),
        ("y ~ x", "-f poisson --by arm --jobs 1", {"family": "poisson", "by": "arm"}),
        ("y ~ x", "-f negbin --starts 3 --seed 2", {"family": "negbin", "starts": 3, "rng": 2}),
        ("y ~ x", "-f poisson --cluster site,month", {"family": "poisson", "cluster": ["site", "month"]}),
        ("cured ~ x", "-f logit --success no", {"family": "logit", "success": "no"}),
        ("died ~ x", "-f logit --success 0", {"family": "logit", "success": 0}),
        ("hits ~ x", "-f binomial --trials tries", {"family": "binomial", "trials": "tries"}),
        ("y ~ x", "-f negbin --dispersion z", {"family": "negbin", "dispersion": "z"}),
        ("t ~ x", "-f gamma --option log_shape=z", {"family": "gamma", "log_shape": "z"}),
        ("t ~ x", "-f weibull --event died", {"family": "weibull", "event": "died"}),
        ("t ~ x", "-f lognormal --entry t/2", {"family": "lognormal", "entry": "t/2"}),
        ("t ~ x", "-f tobit --left t*died", {"family": "tobit", "left": "t*died"}),
        ("score ~ x", "-f tobit --left -1 --right 2", {"family": "tobit", "left": -1, "right": 2}),
        (
            "grade ~ x",
            "-f multinomial --levels mid,low,high",
            {"family": "multinomial", "levels": ["mid", "low", "high"]},
        ),
        (
            "w ~ x",
            "-f multinomial --levels 3 --levels 1 --levels 2",
            {"family": "multinomial", "levels": [3, 1, 2]},
        ),
    ],
)
def test_flags_are_the_keywords_of_fit(path, formula, flags, keywords):
    printed = misspec("fit", path, formula, *flags.split(), "--no-check", "--json").json
    fit = ms.fit(formula, path, **keywords)
    assert_same(printed, fit.to_dict() | {"conf_int": fit.conf_int().to_dict("index")})


def test_help_has_a_flag_for_every_keyword_of_fit():
    shown = misspec("fit", "--help").out
    keywords = set(inspect.signature(ms.fit).parameters) - {"data", "executor", "options"} | {"scheduler"}
    assert [name for name in keywords if f"--{name.replace('_', '-')} " not in shown] == []


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("fit", [*FAMILIES, *COVARIANCES]),
        ("check", [*misspecification.TESTS, *misspecification.VARIANCES, *misspecification.METHODS]),
        ("compare", COMPARISON_METHODS),
    ],
)
def test_the_names_in_help_are_the_librarys(command, names):
    assert set(names) <= set(re.findall(r"[\w-]+", misspec(command, "--help").out))


def test_a_message_names_options_as_the_user_would_type_them(path):
    assert (
        "--bootstrap must be" in misspec("fit", path, *COUNTS, "--no-check", "--bootstrap", 1, status=2).err
    )
    assert "--simulations must be" in refusal("check", path, *COUNTS, "--simulations", 1, status=2)
    assert "no column 'n_simulations'" in refusal("fit", path, "y ~ n_simulations", "-f", "poisson", status=3)
    with pytest.raises(ms.SpecificationError, match="n_resamples must be"):
        ms.bootstrap(ms.fit(COUNTS[0], path, "poisson"), 1)


@pytest.mark.parametrize("command", [(), ("fit",), ("check",), ("compare",), ("report",), ("table",)])
def test_help_has_examples(command):
    assert f"misspec {command[0] if command else 'fit'} data." in misspec(*command, "--help").out


@pytest.mark.parametrize(
    ("commands", "allowed"),
    [(["--help", "--version", "fit --help", "compare --help"], []), (["completion bash"], ["numpy"])],
)
def test_help_and_completion_import_little(commands, allowed):
    script = (
        "import sys; from misspec.cli.app import run\n"
        f"for words in {commands}: assert run(words.split()) == 0\n"
        "loaded = {'numpy', 'scipy', 'pandas', 'pyarrow', 'jax'} & set(sys.modules)\n"
        f"sys.exit(' '.join(loaded - set({allowed})) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_knows_flags_and_families(shell):
    script = misspec("completion", shell).out
    assert "freq-weights" in script
    assert "negbin" in script


def test_fit_prints_the_estimates_then_the_verdict(path):
    fit = ms.fit(COUNTS[0], path, "poisson")
    outcome = misspec("fit", path, *COUNTS, "--seed", 3)
    assert outcome.out.startswith(str(fit))
    assert ms.check(fit, rng=3).verdict in outcome.words
    assert misspec("fit", path, *COUNTS, "--no-check").out == f"{fit}\n"


def test_fit_adds_tests_and_the_bootstrap_to_its_json(path):
    hypotheses = ["-x = 0.5", "arm[T.b] = arm[T.c] = 0"]
    flags = ("--wald", hypotheses[0], "--wald", hypotheses[1], "--bootstrap", 60, "--seed", 5, "--json")
    fit = ms.fit(COUNTS[0], path, "poisson")
    expected = {
        "wald": [ms.wald(fit, hypothesis).to_dict() for hypothesis in hypotheses],
        "check": ms.check(fit, rng=5).to_dict(),
        "bootstrap": ms.bootstrap(fit, n_resamples=60, rng=5).to_dict(),
    }
    assert_same(misspec("fit", path, *COUNTS, *flags).json, expected)


def test_each_group_is_checked(path):
    printed = misspec(
        "fit", path, "y ~ x", "-f", "poisson", "--by", "arm", "--wald", "a.x = b.x", "--json"
    ).json
    stack = ms.fit("y ~ x", path, "poisson", by="arm")
    assert_same(printed["check"], {group: ms.check(stack[group]).to_dict() for group in stack})
    assert printed["wald"][0]["pvalue"] == pytest.approx(ms.wald(stack, "a.x = b.x").pvalue)


def test_a_check_that_does_not_apply_costs_no_estimates(path):
    few_clusters = (path, "y ~ x + z + t", "-f", "poisson", "--cluster", "arm")
    with pytest.raises(ms.InferenceError) as reason:
        ms.check(ms.fit("y ~ x + z + t", path, "poisson", cluster="arm"))
    words = misspec("fit", *few_clusters).words
    assert "robust se" in words
    assert str(reason.value) in words
    assert misspec("fit", *few_clusters, "--json").json["check"]["refused"] == str(reason.value)
    assert str(reason.value) in refusal("check", *few_clusters, status=5)


def test_a_bootstrap_that_is_refused_fails_after_the_estimates(path):
    outcome = misspec("fit", path, *COUNTS, "--no-check", "--bootstrap", 1, "--json", status=2)
    assert "x" in outcome.json["params"]
    assert "at least 20" in outcome.json["bootstrap"]["refused"]
    assert "--bootstrap must be a whole number, at least 20" in outcome.err


def test_check_runs_the_recommended_and_named_tests(path):
    fit = ms.fit(COUNTS[0], path, "poisson")
    printed = misspec("check", path, *COUNTS).out
    assert all(part in printed for part in str(ms.check(fit)).split("\n\n")[:-1] if "ms.fit" not in part)
    flags = ("--test", "log_gaic", "--variance", "model", "--simulations", 39, "--json")
    expected = {
        name: ms.gimt(fit, name, variance="model", n_simulations=39).to_dict()
        for name in ("log_gaic", "trace")
    }
    assert_same(misspec("check", path, *COUNTS, *flags).json, expected["log_gaic"])
    assert_same(misspec("check", path, *COUNTS, *flags, "--test", "trace").json, expected)


@pytest.mark.parametrize(
    "models",
    [
        ("poisson: y ~ x", "negbin: y ~ z"),
        ("y ~ x", "y ~ z", "-f", "poisson", "-f", "negbin"),
        ("y ~ x", "negbin:y ~ z", "--family", "poisson"),
    ],
)
def test_each_compared_model_has_its_own_family(path, models):
    expected = ms.compare(ms.fit("y ~ x", path, "poisson"), ms.fit("y ~ z", path, "negbin"))
    assert_same(misspec("compare", path, *models, "--json").json, expected.to_dict())


def test_models_of_one_formula_go_by_their_families(path):
    arguments = (path, "y ~ x", "-f", "poisson", "-f", "negbin")
    assert misspec("compare", *arguments, "--json").json["names"] == ["poisson", "negbin"]
    assert misspec("table", *arguments).out.split()[:2] == ["poisson", "negbin"]
    assert all("y ~ x" in misspec(command, *arguments).out for command in ("compare", "table"))


def test_three_models_are_ranked(path):
    formulas = ("y ~ z", "y ~ x", "y ~ t")
    expected = ms.rank([ms.fit(formula, path, "negbin") for formula in formulas])
    assert misspec("compare", path, *formulas, "-f", "negbin").out.startswith(str(expected))


def test_a_flag_goes_to_the_families_that_take_it(path):
    flags = ("-f", "gaussian", "-f", "tobit", "--left", -1, "--right", 2, "--json")
    gaussian, tobit = misspec("table", path, "score ~ x", *flags).json["fits"].values()
    assert_same(gaussian, ms.fit("score ~ x", path, "gaussian").to_dict())
    assert_same(tobit, ms.fit("score ~ x", path, "tobit", left=-1, right=2).to_dict())
    assert "left" in refusal("table", path, "y ~ x", "-f", "gaussian", "-f", "poisson", "--left", 0, status=2)


def test_models_on_different_rows_are_compared_only_if_asked(tmp_path):
    path = saved(DATA.assign(z=DATA.z.where(DATA.index > 4)), tmp_path)
    arguments = ("compare", path, "y ~ x", "y ~ z", "-f", "negbin")
    assert "--common-rows" in refusal(*arguments, status=5)
    expected = ms.compare(*(ms.fit(formula, DATA[5:], "negbin") for formula in arguments[2:4]))
    assert misspec(*arguments, "--common-rows", "--json").json["pvalue"] == pytest.approx(expected.pvalue)


def test_a_users_likelihood(path, tmp_path):
    (tmp_path / "mine.py").write_text(MODEL_FILE)
    outcome = misspec("fit", path, "--model", f"{tmp_path}/mine.py:model", "--no-check", "--json")
    expected = ms.fit("y ~ x", DATA, "poisson")
    np.testing.assert_allclose(list(outcome.json["params"].values()), expected.params, rtol=5e-9)
    assert outcome.err == "loading\n"


@pytest.mark.parametrize(
    ("source", "name", "advice"),
    [
        (MODEL_FILE, ":modle", "Did you mean 'model'?"),
        ("def counts(p, row): ...", ":counts", "ms.Likelihood("),
        ("x = 1\ny = z", ":model", "mine.py, line 2: NameError"),
        ("def f(:", ":model", "SyntaxError"),
        ("", "", "FILE.py:NAME"),
        ("", "c:model", "There is no file"),
    ],
    ids=range(6),
)
def test_a_slip_in_a_model_file(path, tmp_path, source, name, advice):
    (tmp_path / "mine.py").write_text(source)
    assert advice in misspec("fit", path, "--model", f"{tmp_path}/mine.py{name}", status=2).err


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("fit FILE y~x", "needs --family. The families are binomial"),
        ("fit FILE y~x -f poison", "poisson"),
        ("fit FILE poison:y~x", "Did you mean 'poisson'?"),
        ("fit FILE y~x -f normal", "Did you mean 'gaussian'?"),
        ("fit FILE y~x -f poisson --option entry", "NAME=VALUE"),
        ("fit FILE y~x -f poisson --option cluster=site", "no flag of its own"),
        ("fit FILE y~x -f poisson --dispersion x", "does not take dispersion"),
        ("fit y~x FILE -f poisson", "Name the file first"),
        ("fit FILE -f poisson", "formula"),
        ("fit FILE y /home/me x -f poisson", "Put the whole formula in quotes"),
        ("fit FILE y~x y~z -f poisson", "misspec compare"),
        ("fit FILE y~x -f poisson --clustr site", "--cluster"),
        ("fit FILE y~x -f logit --success --format csv", "--success. The flag needs a value"),
        ("fit FILE y~x -f poisson --offset --cluster site", "--offset. The flag needs a value"),
        ("fit FILE y~x -f poisson --lags 2", "--cov hac"),
        ("fit FILE y~x -f poisson --jobs 0", "--jobs"),
        ("fit FILE y~x -f poisson --seed -1", "--seed"),
        ("fit FILE y~x -f poisson --bootstrap many", "--bootstrap"),
        ("fit FILE y~x -f poisson --wald xx=0 --json", "Did you mean 'x'?"),
        ("fit FILE y~x -f poisson --json --format csv", "disagree"),
        ("fit FILE y~x -f poisson -o results.xlsx", ".csv"),
        ("fit FILE y~x -f poisson -o nowhere/results.txt", "no folder nowhere"),
        ("check FILE y~x -f poisson --variance model", "--test"),
        ("check FILE y~x -f poisson --format csv", "--json"),
        ("compare FILE y~x -f poisson", "two or more"),
        ("compare FILE y~x y~z y~t -f poisson -f negbin", "2 families for 3 formulas"),
        ("report FILE y~x -f poisson -o results.pdf", ".html"),
        ("fitt FILE", "fit"),
    ],
)
def test_a_slip_in_the_command(path, words, advice):
    assert advice in refusal(*(path if word == "FILE" else word for word in words.split()), status=2)


def test_an_error_says_which_model_it_is_about(path):
    assert 'In "logit: y ~ z"' in refusal("compare", path, "poisson: y ~ x", "logit: y ~ z", status=3)


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("a.txt", "---  ---"),
        ("a.md", "| x "),
        ("a.tex", r"\toprule"),
        ("a.html", "<table>"),
        ("a.json", '"se"'),
    ],
)
def test_the_outputs_name_gives_its_format(path, tmp_path, name, mark):
    assert misspec("fit", path, *COUNTS, "--no-check", "-o", tmp_path / name).out == ""
    assert mark in (tmp_path / name).read_text()
    assert {file.name for file in tmp_path.iterdir()} == {name, "data.csv"}


def test_csv_holds_the_estimates_and_the_rest_goes_to_standard_error(path):
    outcome = misspec("fit", path, *COUNTS, "--no-check", "--wald", "x = 0", "--format", "csv")
    expected = ms.table(ms.fit(COUNTS[0], path, "poisson")).to_frame()
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(outcome.out)), expected)
    assert "Wald test" in outcome.err
    assert "as the reference" in outcome.err


@pytest.mark.parametrize("command", ["fit", "table", "report"])
@pytest.mark.parametrize("alias", ["itself", "symlink", "hard link", "folder", "glob", "model"])
def test_an_input_is_never_overwritten(tmp_path, command, alias):
    source = target = saved(DATA, tmp_path, "data.html")
    before, model = target.read_bytes(), COUNTS
    if "link" in alias:
        target = tmp_path / "link.html"
        (target.symlink_to if alias == "symlink" else target.hardlink_to)(source)
    if alias == "model":
        model = ("--model", f"{target}:model")
    source = {"folder": tmp_path, "glob": tmp_path / "*.html", "model": "other.csv"}.get(alias, source)
    assert "is an input" in refusal(command, source, *model, "-o", target, status=2)
    assert target.read_bytes() == before


def test_redirected_input_is_read_but_not_overwritten(path, monkeypatch):
    with path.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "is an input" in refusal("fit", "-", *COUNTS, "-o", path, status=2)
        piped = misspec("table", "-", "y ~ x", "y ~ z", "-f", "poisson").out
    assert piped == misspec("table", path, "y ~ x", "y ~ z", "-f", "poisson").out


def test_an_old_output_survives_any_failure(path, tmp_path, monkeypatch):
    old = tmp_path / "old.txt"
    old.write_text("earlier results")
    old.chmod(0o640)
    misspec("fit", path, *COUNTS, "--wald", "nothing = 0", "-o", old, status=2)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert "No space left" in refusal("fit", path, *COUNTS, "--no-check", "-o", old, status=2)
    assert old.read_text() == "earlier results"
    assert set(tmp_path.iterdir()) == {old, path}
    misspec("fit", path, *COUNTS, "--no-check", "-o", old)
    assert "robust se" in old.read_text()
    assert old.stat().st_mode & 0o777 == 0o640


def test_several_files_are_one_table(path, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    parts = [saved(DATA[:100], folder, "a.csv"), saved(DATA[100:], folder, "b.csv")]
    expected = {"params": ms.fit(COUNTS[0], path, "poisson").params.to_dict()}
    for files in ([folder], [folder / "*.csv"], parts):
        assert_same(misspec("fit", *files, *COUNTS, "--no-check", "--json").json, expected)


def test_a_dask_cluster_gives_the_same_results(path):
    from distributed import LocalCluster

    arguments = ("fit", path, *COUNTS, "--no-check", "--bootstrap", 100, "--json")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with LocalCluster(
        n_workers=1, processes=False, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **local
    ) as cluster:
        printed = misspec(*arguments, "--scheduler", cluster.scheduler_address).json
        assert cluster.scheduler.n_tasks > 0
    assert_same(printed, misspec(*arguments).json)


def test_the_process_reads_a_pipe_and_a_common_fit_imports_nothing_heavy():
    timed = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = as_process("fit", "-", *COUNTS, "--json", stdin=subprocess.PIPE, env=timed)
    out, imports = process.communicate(DATA.to_csv(index=False))
    assert (process.returncode, json.loads(out)["nobs"]) == (0, 240)
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "numpy" in imported
    assert not imported & {"jax", "matplotlib", "scipy.stats", "scipy.optimize", "jinja2", "rich", "dask"}


def test_a_closed_pipe_is_no_error(path):
    with as_process("fit", path, *COUNTS) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_ctrl_c_keeps_the_estimates_and_prints_no_traceback(path):
    # Tests run in the background ignore the signal, and a child would inherit that.
    listening = "import signal, misspec.cli; signal.signal(2, signal.default_int_handler); misspec.cli.main()"
    slow = ("fit", path, *COUNTS, "--no-check", "--bootstrap", 100_000)
    with as_process(*slow, start=("-c", listening)) as process:
        assert process.stdout.readline().startswith("poisson")
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == "misspec: Interrupted.\n"
    assert process.returncode == 130


@pytest.mark.parametrize("keyword", ["", "lazy "])
def test_each_model_file_imports_the_files_beside_it(path, tmp_path, keyword):
    models = []
    for shift in (1, 2):
        (folder := tmp_path / f"version{shift}").mkdir()
        (folder / "own_shift.py").write_text(f"SHIFT = {shift}")
        (folder / "mine.py").write_text(
            f"import misspec as ms\n{keyword}import own_shift\n"
            "model = ms.Likelihood(lambda p, row: -((row['y'] - p['a'] - own_shift.SHIFT) ** 2), {'a': 0.0})"
        )
        models += ["--model", f"{folder}/mine.py:model"]
    shown = misspec("table", path, *models).out
    assert all(f"{np.mean(DATA['y']) - shift:.2f}"[:-1] in shown for shift in (1, 2))
