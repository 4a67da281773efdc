"""All that touches JAX's internals: its recorded programs (jaxprs) and their equations.

Each fact that is assumed here has a test in tests/test_jax_internals.py.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.optional_jax import float64, load_jax
from misspec.models.autodiff import host_calls, safe_derivatives

Rule = Callable[[Any], Callable[..., Any] | None]
"""Given an equation, a function of its inputs to put in its place, or None to leave it."""

LOOKUPS = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")
"""How the names of the primitives that index an array begin."""
LAPACK = frozenset(
    ("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr", "qr")
) | {"schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}
"""The primitives that hand a batch of matrices to LAPACK."""


class Recording:
    """A function's arithmetic on arguments of given shapes. Equal recordings can share compiled code."""

    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...]) -> None:
        self._jaxpr = jaxpr = _record(function, *examples)
        self._constants = [each.copy() if isinstance(each, np.ndarray) else each for each in jaxpr.consts]
        self.shapes = [value.shape for value in jaxpr.out_avals]
        """Of its outputs."""
        self._equations = list(_equations(jaxpr))
        self._primitives = frozenset(equation.primitive for equation in self._equations)
        self.calls_python = any(map(_calls_python, self._equations))
        """Whether a callback or the user's own rule for derivatives adds to what is recorded."""
        derivative = self._derivative(examples) if self.calls_python else []
        self._with_derivative = [jaxpr, *derivative]
        self.digests = list(map(_digest, self._with_derivative))
        """Of its arithmetic, and of any that a rule of the user's adds to the first derivative."""
        self._key = id(self) if self.calls_python else (*self.digests, self._primitives)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recording) and self._key == other._key

    def function(self, is_guarded: bool = False) -> Callable[..., Any]:
        """The arithmetic as a JAX function. Guarded, it has finite derivatives at more points."""
        jax = load_jax()
        jaxpr = _rewritten(self._jaxpr, _guard) if is_guarded else self._jaxpr

        def evaluate(*arguments: Any) -> Any:
            return jax.core.eval_jaxpr(jaxpr, self._constants, *jax.tree.leaves(arguments))[0] * 1.0

        return evaluate

    @property
    def has_lookups(self) -> bool:
        return any(primitive.name.startswith(LOOKUPS) for primitive in self._primitives)

    @property
    def has_reverse_rule(self) -> bool:
        return any(primitive.name.startswith("custom_vjp") for primitive in self._primitives)

    @property
    def leaves_xla(self) -> bool:
        """Whether its compiled derivatives may call LAPACK or Python."""
        return self.calls_python or any(primitive.name in LAPACK for primitive in self._primitives)

    @property
    def has_inner_functions(self) -> bool:
        """Whether it holds a loop, a branch or a jitted function, which JAX may have recorded earlier."""
        return any(map(_has_inner_function, self._equations))

    @functools.cached_property
    def callbacks(self) -> list[tuple[Callable[..., Any], list[Any]]]:
        """Each callback, with the shape and type of each of its arguments."""
        equations = (each for jaxpr in self._with_derivative for each in _equations(jaxpr))
        calls = (each for each in equations if each.primitive.name == "pure_callback")
        return [(each.params["callback"], [atom.aval for atom in each.invars]) for each in calls]

    @property
    def converts_to_float32(self) -> bool:
        return any(
            equation.params.get("new_dtype") == np.float32 and equation.invars[0].aval.dtype == np.float64
            for equation in self._equations
        )

    @functools.cached_property
    def outline(self) -> tuple[str, str]:
        """JAX's version, and a digest of the steps and constants in any order, for another process to match.

        The order is left out because that of a set, which the function may loop over, differs by process.
        """
        equations = (each for jaxpr in self._with_derivative for each in _equations(jaxpr))
        steps = (_step(each) for each in equations if not any(map(_is_jaxpr, _settings(each))))
        constants = (each for jaxpr in self._with_derivative for each in _constants(jaxpr))
        entries = sorted(map(repr, [*steps, *map(_described, constants)]))
        return load_jax().__version__, hashlib.sha256(repr(entries).encode()).hexdigest()

    def constants(self) -> Iterator[Array]:
        return _constants(self._jaxpr)

    def _derivative(self, examples: tuple[Any, ...]) -> list[Any]:
        jax = load_jax()
        positions = tuple(j for j, each in enumerate(examples) if isinstance(each, np.ndarray))
        try:
            return [_record(jax.grad(self.function(), positions), *examples)]
        except Exception:  # it is explained if that derivative is ever needed
            return []


def jit(function: Callable[..., Any], leaves_xla: bool) -> Callable[..., Any]:
    """Compile a function. If it `leaves_xla`, its calls of LAPACK and of Python are made safe."""
    jax = load_jax()
    if not leaves_xla:
        return jax.jit(function)
    failures: list[Exception] = []

    @jax.jit
    def compiled(*arguments: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        safe = _rewritten(jaxpr, functools.partial(_safe_call, failures))
        outputs = jax.core.eval_jaxpr(safe, jaxpr.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def call(*arguments: Any) -> Any:
        outputs = jax.block_until_ready(compiled(*arguments))
        if raised := failures[:1]:
            failures.clear()
            raise raised[0]
        return outputs

    return call


# Reading a jaxpr


def _record(function: Callable[..., Any], *arguments: Any) -> Any:
    jax = load_jax()
    with float64():
        return jax.make_jaxpr(function)(*arguments)


def _is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def _settings(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        yield from value if isinstance(value, tuple) else [value]


def _parts(jaxpr: Any) -> Iterator[Any]:
    """A jaxpr and all those nested in it."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in filter(_is_jaxpr, _settings(equation)):
            yield from _parts(inner)


def _equations(jaxpr: Any) -> Iterator[Any]:
    return (equation for part in _parts(jaxpr) for equation in part.eqns)


def _constants(jaxpr: Any) -> Iterator[Array]:
    for part in _parts(jaxpr):
        yield from map(_as_array, part.consts)
        for equation in part.eqns:
            yield from (_as_array(each.val) for each in equation.invars if hasattr(each, "val"))


def _has_inner_function(equation: Any) -> bool:
    if equation.primitive.name == "jit":
        return load_jax().__path__[0] not in equation.params["jaxpr"].debug_info.func_src_info
    return equation.primitive.name != "custom_jvp_call" and any(map(_is_jaxpr, _settings(equation)))


def _is_code(setting: Any) -> bool:
    """Whether it is a Python function. A type or a mesh of devices is callable too."""
    if callable(setting):
        return not isinstance(setting, (type, load_jax().sharding.Mesh))
    return hasattr(setting, "call_wrapped")


def _calls_python(equation: Any) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return any(map(_is_code, _settings(equation)))
    place = equation.params["jvp_jaxpr_fun"].debug_info.func_src_info
    return load_jax().__path__[0] not in place or "custom_derivatives" in place  # which wraps `defjvps`


def _as_array(constant: Any) -> Array:
    jax = load_jax()
    is_key = isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(constant) if is_key else constant)


def _digest(jaxpr: Any) -> str:
    """Of every step, shape and constant. A printed jaxpr leaves some out, and takes longer to make."""
    places: dict[Any, int] = {}

    def operand(atom: Any) -> Any:
        if hasattr(atom, "val"):
            return _described(_as_array(atom.val))
        return places.setdefault(atom, len(places))

    steps: list[Any] = [_described(_as_array(each)) for each in jaxpr.consts]
    steps += [(operand(each), str(each.aval)) for each in jaxpr.all_invars]
    for equation in jaxpr.eqns:
        operands = [operand(each) for each in (*equation.invars, *equation.outvars)]
        steps.append((_step(equation), operands))
    steps.append([operand(each) for each in jaxpr.outvars])
    return hashlib.sha256(repr(steps).encode()).hexdigest()


def _step(equation: Any) -> tuple[Any, ...]:
    return equation.primitive.name, list(equation.params), *map(_described, _settings(equation))


def _described(value: Any) -> Any:
    if _is_jaxpr(value):
        return _digest(value)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
    return None if _is_code(value) else value


# Rewriting a jaxpr


def _rewritten(value: Any, rule: Rule) -> Any:
    """A jaxpr, or a setting that may hold some, with the rule applied to each equation at any depth."""
    if isinstance(value, tuple) and any(map(_is_jaxpr, value)):
        return getattr(value, "_make", tuple)(_rewritten(each, rule) for each in value)
    if not _is_jaxpr(value):
        return value
    return value.replace(eqns=[_replaced(equation, rule) for equation in value.eqns])


def _replaced(equation: Any, rule: Rule) -> Any:
    jax = load_jax()
    function = rule(equation)
    if function is None:
        return equation.replace(
            params={name: _rewritten(each, rule) for name, each in equation.params.items()}
        )
    (call,) = _record(jax.jit(function), *(each.aval for each in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _guard(equation: Any) -> Callable[..., Any] | None:
    if [each.aval.dtype for each in equation.outvars] != [np.float64]:
        return None
    if equation.primitive.name == "custom_jvp_call" and not _calls_python(equation):
        name = equation.params["call_jaxpr"].debug_info.func_name
        return safe_derivatives.guarded_special(name.lstrip("_"), len(equation.invars))
    return safe_derivatives.guarded(equation.primitive.name, _operation(equation))


def _operation(equation: Any) -> Callable[..., Any]:
    return functools.partial(equation.primitive.bind, **equation.params)


def _safe_call(failures: list[Exception], equation: Any) -> Callable[..., Any] | None:
    inputs = [each.aval for each in equation.invars]
    if equation.primitive.name == "pure_callback":
        results = [each.aval for each in equation.outvars]
        return host_calls.in_float64(equation.params["callback"], inputs, results, failures)
    if equation.primitive.name in LAPACK:
        return host_calls.in_small_batches(_operation(equation), [each.shape for each in inputs])
    return None
