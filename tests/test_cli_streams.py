"""The command on a full disk, with a closed stream, and when it is interrupted as it starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import saved, visits

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a POSIX shell and /dev/full")

FIT = "fit data.csv 'y ~ x' -f poisson --no-check"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    saved(visits(), tmp_path)
    monkeypatch.chdir(tmp_path)


def shell(words, before="", **streams):
    command = f"{before} '{sys.executable}' -m misspec {words}"
    return subprocess.run(command, shell=True, text=True, **(streams or {"capture_output": True}))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (f"{FIT} >/dev/full", 2, "the disk is full"),
        (f"{FIT} --json >/dev/full", 2, "the disk is full"),
        (f"{FIT} -o /dev/full", 2, "No space left"),
        ("--help >/dev/full", 2, "the disk is full"),
        (f"{FIT} >&-", 2, "output is closed"),
        ("completion bash >&-", 2, "output is closed"),
        ("fit - 'y ~ x' -f poisson <&-", 3, "standard input"),
    ],
)
def test_a_stream_that_fails_gives_one_line(words, status, message):
    done = shell(words)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
    assert message in done.stderr


@pytest.mark.parametrize("streams", ["<&- >&- 2>&-", "2>/dev/full"])
def test_streams_that_are_not_needed_may_fail(streams):
    assert shell(f"{FIT} -o out.csv {streams}").returncode == 0
    assert "Intercept" in Path("out.csv").read_text()
    done = shell(f"fit --wrong {streams}")
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize("words", ["--help", "--version", "completion bash"])
def test_a_pipe_that_nobody_reads_is_no_error(words):
    reader, writer = os.pipe()
    os.close(reader)
    done = shell(words, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


def test_unbuffered_results_are_never_cut_short_in_silence():
    done = shell(f"{FIT} --json >out.json", before="ulimit -f 1; PYTHONUNBUFFERED=1")
    assert (done.returncode, "Cannot write" in done.stderr) == (2, True)


def test_a_report_that_does_not_fit_on_the_disk_leaves_the_old_one():
    Path("report.html").write_text("old")
    done = shell("report data.csv 'y ~ x' -f poisson --no-check --bootstrap 0", before="ulimit -f 4;")
    assert (done.returncode, Path("report.html").read_text()) == (2, "old")
    assert done.stderr.startswith("misspec: Cannot write report.html")
    assert {path.name for path in Path().iterdir()} == {"data.csv", "report.html"}


@pytest.mark.parametrize("module", ["cyclopts", "pandas"])
@pytest.mark.parametrize("handling", ["raise", "traceback.print_exc(); raise ImportError from None"])
def test_ctrl_c_during_an_import_whatever_the_library_makes_of_it(module, handling):
    Path(f"{module}.py").write_text(
        f"import signal, traceback\ntry: signal.raise_signal(2)\nexcept BaseException: {handling}"
    )
    listening = "import signal, misspec.cli; signal.signal(2, signal.default_int_handler); misspec.cli.main()"
    command = [sys.executable, "-c", listening, "fit", "data.csv", "y ~ x", "-f", "poisson"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "misspec: Interrupted.\n")
