"""Every public function is documented in SciPy's style, and its examples run."""

import doctest
import inspect
import re

import pytest
from conftest import HERE

import misspec as ms

CONSTRUCTORS = ("Family", "HAC", "Likelihood", "SequenceModel")
PUBLIC = {
    name: getattr(ms, name)
    for name in ms.__all__
    if inspect.isfunction(getattr(ms, name)) or name in CONSTRUCTORS
} | {f"wchi2.{name}": getattr(ms.wchi2, name) for name in ms.wchi2.__all__}


def sections(docstring):
    _, *parts = re.split(r"^(\w[\w ]*)\n-+\n", docstring, flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("name", PUBLIC)
def test_every_parameter_and_the_result_are_described(name):
    found = sections(inspect.getdoc(PUBLIC[name]))
    headings = re.findall(r"^([^\s:][^:\n]*)", found["Parameters"], re.M)
    described = {word.strip(" *") for heading in headings for word in heading.split(",")}
    assert described >= set(inspect.signature(PUBLIC[name]).parameters)
    assert name in CONSTRUCTORS or found["Returns"].strip()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_run(name, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(HERE.parent / "examples")
    monkeypatch.chdir(tmp_path)
    examples = sections(inspect.getdoc(PUBLIC[name]))["Examples"]
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    outcome = runner.run(doctest.DocTestParser().get_doctest(examples, {}, name, None, 0))
    assert outcome.attempted
    assert not outcome.failed
