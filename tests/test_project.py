"""The shape of the package: the direction of its imports, its public names, and its manual."""

import ast
import importlib.metadata
import re
import runpy
import shlex
import subprocess
import sys

import networkx
import pytest
from conftest import HERE

import misspec as ms

ROOT = HERE.parent
LAYERS = ["core", "io", "formula", "models", "estimation", "inference", "reporting", "cli"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_none_above_it(layer):
    above = tuple(f"misspec.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    paths = list((ROOT / "src" / "misspec" / layer).rglob("*.py"))
    assert paths
    assert [
        (path.name, name) for path in paths for name in imported_modules(path) if name.startswith(above)
    ] == []


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checkers, count too."""
    source = ROOT / "src"
    paths = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
        for path in source.rglob("*.py")
    }
    imports = networkx.DiGraph(
        (module, name if name in paths else name.rpartition(".")[0])
        for module, path in paths.items()
        for name in imported_modules(path)
    )
    assert imports.has_edge("misspec.inference.fitting", "misspec.inference.fit")
    assert [
        sorted(cycle) for cycle in networkx.strongly_connected_components(imports) if len(cycle) > 1
    ] == []


@pytest.mark.parametrize("name", ms.__all__)
def test_a_public_name_loads_and_is_in_the_manual(name):
    assert getattr(ms, name).__doc__
    assert re.search(
        rf"^::: misspec\.\S*\b{name}$", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.M
    )


def test_the_version_is_the_installed_one():
    assert ms.__version__ == importlib.metadata.version("misspec")


def test_the_main_job_needs_no_jax_and_no_plotting():
    script = (
        "import sys, misspec as ms; fit = ms.fit('mdvis ~ idp', 'examples/randhie.csv', 'poisson');"
        "print(fit, ms.check(fit), ms.bootstrap(fit, 40));"
        "print({'jax', 'matplotlib', 'dask', 'formulaic'} & set(sys.modules))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert printed.stdout.splitlines()[-1] == "set()"


def test_the_readme_shows_what_its_first_command_prints():
    readme = PAGES[0].read_text(encoding="utf-8")
    arguments = shlex.split(re.search(r"bin/misspec (fit .*)", readme)[1])
    printed = subprocess.run(
        [sys.executable, "-m", "misspec", *arguments], cwd=ROOT, capture_output=True, text=True, check=True
    )
    for line in re.search(r"```text\n(.*?)```", readme, re.S)[1].splitlines():
        assert line in printed.stdout


def test_the_manual_lists_every_family_and_named_test():
    for page, text in runpy.run_path(str(ROOT / "docs" / "write_tables.py"))["filled_pages"]().items():
        assert page.read_text(encoding="utf-8") == text, "Run: python docs/write_tables.py"


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in examples_of(page):
        exec(compile(example, page.name, "exec"), names)
    assert names["ms"] is ms
