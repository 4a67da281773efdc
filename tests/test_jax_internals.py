"""What autodiff/jaxprs.py assumes of JAX's internals, and that misspec does without JAX where it can."""

import ast
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import HERE
from jax.scipy import linalg, special, stats
from numpy.testing import assert_allclose

from misspec.models.autodiff import jaxprs

SOURCES = sorted((HERE.parent / "src").rglob("*.py"))
POINT = np.array([0.3, 0.7])


def recorded(function):
    return jaxprs.Recording(function, (POINT,))


def nested(step):
    """The step inside each kind of equation that holds a jaxpr."""

    def body(total, x):
        return total + jax.lax.cond(x < 1, jax.checkpoint(jax.jit(lambda x: step(x))), jnp.sin, x), None

    return lambda x: jax.lax.scan(body, 0.0, x)[0]


def test_one_module_imports_jax_and_one_reads_its_internals():
    def users(is_use):
        trees = {path.name: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCES}
        return [name for name, tree in trees.items() if any(map(is_use, ast.walk(tree)))]

    def imports_jax(node):
        return isinstance(node, ast.Import | ast.ImportFrom) and ast.unparse(node).split()[1].startswith(
            "jax"
        )

    assert users(imports_jax) == ["optional_jax.py"]
    internals = ("eqns", "primitive", "jaxpr", "make_jaxpr", "eval_jaxpr", "aval")
    assert users(lambda node: isinstance(node, ast.Attribute) and node.attr in internals) == ["jaxprs.py"]


@pytest.mark.parametrize(
    "function",
    [
        nested(special.log_ndtr),
        lambda x: stats.t.logpdf(x[0], 3.0, x[1]) + jnp.logaddexp(*x) + special.logsumexp(x),
        lambda x: jnp.linalg.solve(jnp.diag(x), x).at[x.argmax()].add(1).sum() + jnp.sort(x) @ x.cumsum(),
    ],
)
def test_plain_arithmetic_is_known_by_its_recording_alone(function):
    first = recorded(function)
    jax.clear_caches()
    assert first == recorded(lambda x: function(x))
    assert not first.calls_python


@pytest.mark.parametrize(
    "build",
    [
        lambda k: lambda x: x * (1 + k * 1e-15),
        lambda k: lambda x: x**k,
        lambda k: lambda x: jnp.asarray(np.where(np.arange(5000) == 2500, k, 0.0)).sum() * x,
    ],
    ids=["literal", "setting", "array"],
)
def test_a_difference_at_any_depth_is_seen(build):
    assert recorded(nested(build(2))) != recorded(nested(build(3)))


def test_lookups_rules_and_callbacks_are_seen():
    forward, reverse = jax.custom_jvp(jnp.exp), jax.custom_vjp(jnp.exp)
    forward.defjvps(lambda dx, value, x: dx * value)
    reverse.defvjp(lambda x: (jnp.exp(x),) * 2, lambda value, weight: (value * weight,))
    assert recorded(nested(forward)).calls_python
    assert recorded(nested(reverse)).has_reverse_rule
    assert recorded(lambda x: jax.pure_callback(np.exp, x, x)[0]).calls_python
    assert recorded(lambda x: x[x.argmax()]).has_lookups


def test_inner_functions_and_callbacks_are_found():
    assert recorded(nested(jnp.exp)).has_inner_functions
    assert recorded(jax.jit(lambda x: x.sum())).has_inner_functions
    assert not recorded(lambda x: stats.norm.logcdf(x).sum()).has_inner_functions
    ((callback, (kind,)),) = recorded(lambda x: jax.pure_callback(np.exp, x, x)[0]).callbacks
    assert kind.shape == POINT.shape
    assert_allclose(callback(POINT), [np.exp(POINT)])


@pytest.mark.parametrize("step", [jnp.sqrt, lambda x: x**0.5, lambda x: special.ndtr(jnp.log(x))])
def test_steps_are_guarded_at_any_depth(step):
    recording, at = recorded(nested(step)), np.array([0.0, 0.7])
    with jax.enable_x64(True):
        plain, guarded = (jax.grad(recording.function(is_guarded))(at) for is_guarded in (False, True))
    assert not np.isfinite(plain[0])
    assert_allclose(guarded, [0, plain[1]])


@pytest.mark.parametrize(
    "routine",
    [jnp.linalg.cholesky, jnp.linalg.inv, jnp.linalg.eigh, jnp.linalg.svd, jnp.linalg.qr, linalg.expm],
)
def test_no_large_batch_reaches_lapack(routine, monkeypatch):
    noise = np.random.default_rng(0).normal(size=(3, 101, 5, 5))
    matrices, lowered, jit = noise @ noise.mT / 10 + np.eye(5), [], jax.jit
    batched = jax.vmap(jax.vmap(routine))
    with jax.enable_x64(True):
        monkeypatch.setattr(
            jax, "jit", lambda *given, **named: lowered.append(jit(*given, **named)) or lowered[-1]
        )
        compiled = jaxprs.jit(batched, leaves_xla=True)
        lines = lowered[-1].lower(matrices).as_text().splitlines()
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-10), compiled(matrices), batched(matrices))
    calls = [line for line in lines if "@lapack" in line]
    assert calls
    assert not [line for line in calls if "101x5" in line or "303x5" in line]


def test_without_jax_built_in_models_run_and_the_rest_is_refused(tmp_path):
    (tmp_path / "model.py").write_text(
        "import misspec as ms\nmodel = ms.SequenceModel('abc', features={'a': ['a']})"
    )
    script = """
import pathlib, pickle, sys
sys.modules["jax"] = None
import numpy as np, misspec as ms
from misspec.cli.models import ModelFile
data = {"y": np.arange(40) % 7, "x": np.arange(40) % 3}
fit = pickle.loads(pickle.dumps(ms.fit("y ~ x", data, "negbin")))
ms.check(fit), ms.bootstrap(fit, 20), ModelFile(pathlib.Path("model.py"), "model").load()
ms.fit(ms.SequenceModel("abc", {"next": ms.lag_digraph(1)}, update=np.add), ["abc", "ba", "cab", "acbb"])
for work in (
    lambda: ms.fit(ms.Likelihood(lambda p, row: -((row["y"] - p["a"]) ** 2), {"a": 0.0}), data),
    lambda: ms.fit("y ~ x", data, ms.Family("own", lambda y, eta: -((y - eta) ** 2))),
    lambda: ms.gimt(fit, lambda a, b: a - b),
):
    try:
        work()
    except ms.SpecificationError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.count("pip install jax") == 3
