"""A fit keeps its functions as they were when fitted, and two different functions never share code."""

import dataclasses
import enum
import functools
import importlib
import itertools
import multiprocessing
import os
import pickle
import sys
import threading
import typing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import misspec as ms
from misspec.models.families import FAMILIES, built_in

RNG = np.random.default_rng(0)
X = RNG.normal(size=60)
DATA = {"x": X, "y": 1 + X + RNG.normal(size=60)}
SETTING = 1.0
LOCK = threading.Lock()


def set_to(value):
    global SETTING
    SETTING = value


@pytest.fixture(autouse=True)
def reset():
    set_to(1.0)


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def scaled(x):
    return SETTING * x


def with_rule(function):
    """A linear NumPy function, as JAX can differentiate it."""

    @jax.custom_jvp
    def called(x):
        return jax.pure_callback(
            function, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="broadcast_all"
        )

    called.defjvp(lambda at, along: (called(*at), called(jnp.ones_like(at[0])) * along[0]))
    return called


class Base:
    def __call__(self, x):
        return scaled(x)


class Derived(Base):
    def __call__(self, x):
        return super().__call__(x)


@dataclasses.dataclass
class Scale:
    factor: float = 1.0

    def times(self, x):
        return dataclasses.replace(self).factor * x


class Delegate:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


# Each form gives a function that multiplies by a setting, and a way to change the setting.


def a_global():
    return scaled, set_to


def a_closure():
    factor = 1.0

    def change(value):
        nonlocal factor
        factor = value

    return lambda x: factor * x, change


def an_array():
    factors = np.ones(2000)
    return lambda x: factors[1000] * x, functools.partial(factors.__setitem__, 1000)


def a_table():
    table = pd.DataFrame({"factor": [1.0]})
    return lambda x: table.factor[0] * x, functools.partial(table.__setitem__, "factor")


def a_default():
    settings = {"factor": 1.0}
    return lambda x, given=settings: given["factor"] * x, functools.partial(settings.__setitem__, "factor")


def a_frozendict():
    settings = frozendict(times=scaled)
    return lambda x: settings["times"](x), set_to


def a_deferred_annotation():
    @dataclasses.dataclass
    class Unit:
        size: OnlyForTypeCheckers = 1.0  # noqa: F821

    def times(x: OnlyForTypeCheckers):  # noqa: F821
        return Unit().size * scaled(x)

    return times, set_to


def a_partial():
    factors = [1.0]
    return functools.partial(lambda given, x: given[0] * x, factors), functools.partial(
        factors.__setitem__, 0
    )


def a_method():
    scale = Scale()
    return scale.times, functools.partial(setattr, scale, "factor")


def a_delegate():
    delegate = Delegate(Scale())
    return lambda x: delegate.factor * x, functools.partial(setattr, delegate.inner, "factor")


def a_class_attribute():
    class Settings:
        factor = 1.0

    return lambda x: Settings.factor * x, functools.partial(setattr, Settings, "factor")


def a_callable():
    return Base(), set_to


def an_inherited_call():
    return Derived(), set_to


def a_jitted_function():
    return jax.jit(scaled), set_to


def a_loop_body():
    def body(total, _):
        return scaled(total), None

    return lambda x: jax.lax.scan(body, x, length=1)[0], set_to


def a_callback():
    return with_rule(scaled), set_to


FORMS = [a_global, a_closure, an_array, a_table, a_default, a_partial, a_method, a_delegate]
FORMS += [a_class_attribute, a_callable, a_jitted_function, a_loop_body, a_callback]
FORMS += [a_frozendict, a_deferred_annotation]


def as_likelihood(times):
    def loglik(p, row):
        return -0.5 * (row["y"] - times(p["a"] + p["b"] * row["x"])) ** 2

    def simulate(p, data, rng):
        return {"y": rng.normal(times(p["a"] + p["b"] * data["x"]))}

    return functools.partial(ms.fit, ms.Likelihood(loglik, {"a": 0.0, "b": 0.0}, simulate), DATA)


def as_family(times):
    family = ms.Family(
        "scaled",
        lambda y, eta: -0.5 * (y - times(eta)) ** 2,
        simulate=lambda rng, eta: rng.normal(times(eta)),
        mean=times,
    )
    return functools.partial(ms.fit, "y ~ x", DATA, family)


def later_work(fit, **options):
    return ms.bootstrap(fit, 20, method="model", **options).draws


@functools.cache
def untouched_work(kind):
    return later_work(kind(lambda x: 1.0 * x)())


@pytest.mark.parametrize("kind", [as_likelihood, as_family])
@pytest.mark.parametrize("form", FORMS)
def test_a_change_reaches_new_fits_and_not_old_ones(form, kind):
    times, change = form()
    fitting = kind(times)
    first, untouched = fitting(), untouched_work(kind)
    change(2.0)
    assert_allclose(fitting().params, first.params / 2)
    assert_allclose(later_work(first), untouched)
    assert_allclose(later_work(pickle.loads(pickle.dumps(first))), untouched)


@pytest.mark.parametrize("kind", [as_likelihood, as_family])
@pytest.mark.parametrize("form", [a_global, a_jitted_function, a_callback])
def test_a_worker_gets_the_function_as_it_was_fitted(form, kind, pool):
    set_to(3.0)  # a worker that imported this module would see 1
    fit = kind(form()[0])()
    expected = later_work(fit)
    set_to(2.0)
    assert_allclose(later_work(fit, executor=pool), expected)


class Pair(typing.NamedTuple):
    def times(self, x):
        return scaled(x)


class Mode(enum.Enum):
    PLAIN = 1

    def times(self, x):
        return scaled(x)


@dataclasses.dataclass(slots=True)
class Slotted:
    def times(self, x):
        return scaled(x)


def by_import(x):
    import test_frozen

    return test_frozen.SETTING * x


HIDDEN = [Derived(), lambda x: Pair().times(x), lambda x: Mode.PLAIN.times(x), lambda x: Slotted().times(x)]


@pytest.mark.parametrize("kind", [as_likelihood, as_family])
@pytest.mark.parametrize("times", [*HIDDEN, by_import, with_rule(by_import)])
def test_a_change_that_the_copy_does_not_hold_is_refused(times, kind):
    fit = kind(times)()
    expected = later_work(fit)
    set_to(2.0)
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        with pytest.raises(ms.SpecificationError, match=r"changed since it was fitted.*fit again"):
            later_work(each)
    set_to(1.0)
    assert_allclose(later_work(fit), expected)


@pytest.mark.parametrize("times", HIDDEN)
def test_a_log_likelihood_is_held_by_its_trace(times):
    fit, plain = as_likelihood(times)(), as_likelihood(lambda x: x)()
    set_to(2.0)
    assert_allclose(ms.bootstrap(fit, 20).draws, ms.bootstrap(plain, 20).draws)


def test_a_change_is_seen_where_the_probe_does_not_reach():
    fit = ms.fit(
        "y ~ x",
        DATA,
        ms.Family("capped", lambda y, eta: -((y - eta) ** 2), mean=lambda eta: np.minimum(eta, 50 * SETTING)),
    )
    set_to(2.0)
    assert_allclose(fit.predict({"x": [1000.0]})["estimate"], 50)


def test_a_simulator_with_its_own_random_numbers_runs_until_it_is_changed():
    rng, calls = np.random.default_rng(0), []

    def simulate(p, data, unused):
        calls.append(1)
        return {"y": scaled(rng.normal(size=len(data["y"])))}

    fit = ms.fit(ms.Likelihood(lambda p, row: -((row["y"] - p["a"]) ** 2), {"a": 0.0}, simulate), DATA)
    calls.clear()
    assert len(later_work(fit)) == len(calls) == 20
    set_to(2.0)
    with pytest.raises(ms.SpecificationError, match="simulate has changed"):
        later_work(fit)


def test_a_simulator_with_its_own_random_numbers_is_not_refused_by_chance():
    """Its first two calls agree, and its generator is then replaced, as in a notebook."""
    rng, shifts = np.random.default_rng(0), itertools.chain([0, 0], itertools.count(1))

    def simulate(unused, eta):
        return eta + DATA["x"] * next(shifts) + 0 * rng.random()

    fit = ms.fit("y ~ x", DATA, ms.Family("own", lambda y, eta: -((y - eta) ** 2), simulate=simulate))
    rng = np.random.default_rng(1)
    assert len(later_work(fit)) == 20


@pytest.mark.parametrize("kind", [as_likelihood, as_family])
def test_a_simulator_or_mean_is_called_only_where_the_model_fits(kind):
    """Elsewhere it may raise, or loop for ever."""
    seen = []

    def times(x):
        if isinstance(x, np.ndarray):
            seen.append(np.mean(x))
        return x - 100

    kind(times)()
    assert seen
    assert_allclose(seen, 100 + DATA["y"].mean())


@pytest.mark.parametrize("kind", [as_likelihood, as_family])
def test_a_new_fit_does_not_get_a_trace_that_jax_remembers(kind):
    large = np.ones(50_000)
    fitting = kind(jax.jit(lambda x: large[0] * x))
    first = fitting()
    large[0] = 2.0
    assert_allclose(fitting().params, first.params / 2)


def ordinary_code():
    """Functions that give 2, unless they are run as copies."""

    class Link:
        known: typing.ClassVar = {}

        def __init_subclass__(cls):
            Link.known[cls.name] = cls

        @functools.cached_property
        def k(self):
            return 1.0

    class Log(Link):
        name = "log"

    def through_a_view():
        top[:] = 1.0
        total = work.sum()
        work[:] = 0.0
        return total

    link, work, table, name = Log(), np.zeros((2, 2)), pd.DataFrame({"a": [0.5, 3.0, 4.0]}), "SETTING"
    link.k, top, table.scale_ = 2.0, work[0], 2.0
    is_link = functools.cache(lambda each: isinstance(each, Link))
    return [
        *(lambda: link.k, lambda: 2.0 * is_link(link), lambda: 2.0 * len(Link.known), through_a_view),
        *(lambda: table.scale_, lambda: len(table.query("a > @SETTING")), lambda: 2 * globals()[name]),
    ]


@pytest.mark.parametrize("kind", [as_likelihood, as_family])
@pytest.mark.parametrize("two", ordinary_code())
def test_code_that_nobody_changes_runs_as_it_is(two, kind):
    assert_allclose(later_work(kind(lambda x: float(two()) * x)()), later_work(kind(lambda x: 2.0 * x)()))


def test_an_object_may_keep_its_own_fits():
    class Keeper:
        def __init__(self):
            self.fits = []

        def times(self, x):
            return 1.0 * x

    keeper = Keeper()
    for kind in [as_likelihood, as_family] * 4:
        keeper.fits.append(kind(keeper.times)())
    saved = pickle.dumps(keeper.fits[-1])
    assert len(saved) < 50 * len(pickle.dumps(as_family(scaled)()))
    assert_allclose(later_work(pickle.loads(saved)), later_work(keeper.fits[-1]))


def setting_as_pvalue(fit):
    return SETTING / 10


def test_a_study_on_workers_sees_the_globals_of_its_caller(pool):
    set_to(3.0)
    study = ms.study(
        lambda rng: ms.fit("y ~ x", DATA, "gaussian"), tests=setting_as_pvalue, n_runs=10, executor=pool
    )
    assert_allclose(study.null, 0.3)


def test_a_built_in_family_stays_itself():
    """Closed forms are chosen by a family's identity."""
    assert all(each.frozen() is each for each in map(built_in, FAMILIES))


def student(y, centre, log_scale):
    return stats.t.logpdf(y, SETTING, centre, jnp.exp(log_scale))


def test_a_family_sees_a_changed_global():
    from scipy.stats import t

    for df in (2.0, 30.0):
        set_to(df)
        fit = ms.fit("y ~ x", DATA, ms.Family("t", student, auxiliary=("log_scale",)))
        a, b, log_scale = fit.params
        assert fit.loglik == pytest.approx(t.logpdf(DATA["y"], df, a + b * X, np.exp(log_scale)).sum())


def test_predictions_use_the_mean_as_it_was_and_in_double_precision():
    fit = as_family(lambda x: jnp.multiply(SETTING, x))()
    set_to(2.0)
    assert_allclose(fit.predict({"x": [0.1]})["estimate"], fit.params @ [1, 0.1], rtol=1e-13)


def test_a_mean_may_raise_outside_its_domain():
    def mean(eta):
        if (eta < -20).any():
            raise ValueError("too low")
        return np.exp(eta)

    families = (ms.Family("own", lambda y, eta: -((y - eta) ** 2), mean=each) for each in (mean, np.exp))
    strict, plain = (ms.fit("y ~ x", DATA, family).predict({"x": [0.5]}) for family in families)
    assert_allclose(strict, plain)


def test_a_function_given_to_delta_is_kept():
    fit = ms.fit("y ~ x", DATA, "gaussian")
    early, late = (ms.delta(fit, lambda p: scaled(np.exp(p["x"]))) for _ in range(2))
    expected = str(early)
    set_to(2.0)
    assert str(late) == expected


def test_a_module_of_settings_is_kept(tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text("factor = 1.0\ndef times(x): return factor * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("own_settings")
    monkeypatch.setitem(sys.modules, "own_settings", settings)
    fit = as_likelihood(lambda x: settings.factor * settings.times(x))()
    expected = later_work(fit)
    settings.factor = 2.0
    assert_allclose(later_work(fit), expected)
    assert_allclose(later_work(pickle.loads(pickle.dumps(fit))), expected)


def test_a_sequence_model_keeps_its_update():
    model = ms.SequenceModel("abc", {"next": ms.lag_digraph(1)}, update=lambda x, y: x + scaled(y) / 4)
    lists = ["abcab", "bacc", "cabca", "acbb", "abca", "bcabb"] * 5
    fit = ms.fit(model, lists)
    draws, chances = later_work(fit), model.next_state(fit, "abab")
    set_to(3.0)
    assert ms.fit(model, lists).loglik != pytest.approx(fit.loglik)
    assert_allclose(later_work(pickle.loads(pickle.dumps(fit))), draws)
    assert_allclose(model.next_state(fit, "abab"), chances)


def test_a_users_test_sees_a_changed_global():
    def entry(a, b):
        return (b - a)[int(SETTING), int(SETTING)]

    fit = ms.fit("y ~ x", DATA, "gaussian")
    for place in (0, 1):
        set_to(place)
        ours, theirs = (ms.gimt(fit, test, n_simulations=0) for test in (entry, np.eye(6)[2 * place]))
        assert ours.statistic == pytest.approx(theirs.statistic)


def locked(p, row):
    with LOCK:
        return -((row["y"] - scaled(p["a"])) ** 2)


def test_what_cannot_be_copied_is_shared_and_is_sent_by_name_only_if_unchanged():
    first, second = (ms.fit(ms.Likelihood(locked, {"a": 0.0}), DATA) for _ in range(2))
    assert_allclose(pickle.loads(pickle.dumps(first)).with_cov("hessian").se, first.classical_se)
    set_to(2.0)
    with pytest.raises(TypeError, match="lock"):
        pickle.dumps(second)


def test_a_function_that_differs_after_unpickling_is_refused(monkeypatch):
    monkeypatch.setenv("FACTOR", "1")
    saved = pickle.dumps(as_likelihood(lambda x: float(os.getenv("FACTOR")) * x)())
    monkeypatch.setenv("FACTOR", "2")
    with pytest.raises(ms.SpecificationError, match="changed since it was fitted"):
        later_work(pickle.loads(saved))


def with_curvature(curvature):
    """The same value and slope for any curvature, which only a rule inside a rule gives."""
    slope = jax.custom_jvp(lambda x: -x)
    slope.defjvps(lambda dx, value, x: -curvature * dx)
    bowl = jax.custom_jvp(lambda x: -(x**2) / 2)
    bowl.defjvps(lambda dx, value, x: slope(x) * dx)
    return ms.fit(ms.Likelihood(lambda p, row: bowl(row["y"] - p["a"]), {"a": 0.0}), DATA)


def test_rules_that_differ_only_at_second_order_do_not_share_code():
    ratio = with_curvature(1.0).classical_se["a"] / with_curvature(1.1).classical_se["a"]
    assert ratio == pytest.approx(np.sqrt(1.1))


def test_callbacks_that_print_alike_do_not_share_code():
    one, two = (as_likelihood(with_rule(lambda x, k=k: k * x))() for k in (1.0, 2.0))
    assert_allclose(one.params, 2 * two.params)


def test_a_random_key_is_a_constant_like_any_other():
    keys = [jax.random.key(seed) for seed in (0, 1)]
    one, two = (as_likelihood(lambda x, key=key: x + jax.random.normal(key))() for key in keys)
    with jax.enable_x64(True):
        shift = float(jax.random.normal(keys[1]) - jax.random.normal(keys[0]))
    assert one.params["a"] - two.params["a"] == pytest.approx(shift)


@pytest.mark.parametrize("kind", [as_likelihood, as_family])
@pytest.mark.parametrize("form", [a_closure, a_method, a_jitted_function, a_callback])
def test_the_same_function_is_not_compiled_again(form, kind, caplog):
    with jax.log_compiles():
        kind(form()[0])()
        caplog.clear()
        kind(form()[0])()
        assert "Compiling" not in caplog.text
        kind(functools.partial(jnp.multiply, RNG.uniform(1, 2)))()
        assert "Compiling" in caplog.text


def test_a_later_fit_sees_a_setting_that_only_its_jitted_mean_reads():
    factor = -1.0
    mean = jax.jit(lambda eta: factor * eta)
    family = ms.Family("shifted", lambda y, eta: -0.5 * (y - eta) ** 2, mean=mean)
    x, noise = np.random.default_rng(1).normal(size=(2, 300))
    data, new = {"x": x, "y": 1 + x + noise}, {"x": [1.0]}
    first = ms.fit("y ~ x", data, family)
    before = first.predict(new)["estimate"]
    factor = -2.0
    assert_allclose(ms.fit("y ~ x", data, family).predict(new)["estimate"], 2 * before)
    assert_allclose(first.predict(new)["estimate"], before)


def fit_with_mean(mean):
    return ms.fit("y ~ x", DATA, ms.Family("own", lambda y, eta: -((y - eta) ** 2), mean=mean))


@pytest.mark.parametrize("kind", [jnp.array, pd.Series, "edited"])
def test_a_jitted_mean_sees_each_new_array_though_it_has_an_old_address(kind):
    factors = np.ones(50_000)
    mean = jax.jit(lambda eta: factors[0] * eta)
    for factor in (1.0, 2.0, 3.0, 4.0):
        if kind == "edited":
            factors[0] = factor
        else:
            factors = None
            factors = kind([factor])
        fit = fit_with_mean(mean)
        assert_allclose(fit.predict({"x": [0.0]})["estimate"], factor * fit.params["Intercept"])
        del fit


def test_lazy_imports_are_followed_and_sent(tmp_path, monkeypatch):
    (tmp_path / "lazy_settings.py").write_text("cap = 50.0")
    monkeypatch.syspath_prepend(tmp_path)
    script = {"__name__": "script"}
    exec(
        "lazy import lazy_settings, not_installed\nlazy import numpy as np\n"
        "def mean(eta): return not_installed.f() if eta is None else np.minimum(eta, lazy_settings.cap)",
        script,
    )
    fit = fit_with_mean(script["mean"])
    sys.modules.pop("lazy_settings").cap = 100.0
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        assert_allclose(each.predict({"x": [1000.0]})["estimate"], 50)


def test_a_family_that_is_not_yet_fitted_is_sent_with_its_lazy_imports():
    script = {"__name__": "script"}
    exec("lazy import numpy as np\ndef mean(eta): return np.exp(eta)", script)
    family = ms.Family("counts", lambda y, eta: y * eta - jnp.exp(eta), mean=script["mean"])
    assert pickle.loads(pickle.dumps(family)).mean(0.0) == 1
