"""Values that carry their first three derivatives through NumPy arithmetic.

A log-density written with these is differentiated in closed form, so it needs neither JAX nor a compile.
Each order is computed only when it is asked for, and derivatives that are zero are never stored.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.models.index_terms import Partials

Key = tuple[int, ...]
ORDERS = (1, 2, 3)
"""Of the derivatives that a jet carries."""
ONE = np.ones((1, 1))
"""A variable's derivative in itself. Products with it are skipped."""


class Jet:
    __array_ufunc__ = None  # so that `array * jet` comes here

    def __init__(self, value: Array, partials: Iterator[Partials]) -> None:
        self.value, self._pending = value, partials
        self._known: list[Partials] = [{(): value}]

    @classmethod
    def variable(cls, value: Array, index: int) -> Jet:
        return cls(value, iter([{(index,): ONE}, {}, {}]))

    def partials(self, order: int) -> Partials:
        while len(self._known) <= order:
            self._known.append(next(self._pending))
        return self._known[order]

    def mapped(self, linear: Callable[[Array], Array]) -> Jet:
        """The result of a linear operation, which acts alike on every derivative."""
        orders = ({key: linear(value) for key, value in self.partials(r).items()} for r in ORDERS)
        return Jet(linear(self.value), orders)

    def __add__(self, other: Any) -> Jet:
        if not isinstance(other, Jet):
            return Jet(self.value + other, map(self.partials, ORDERS))
        orders = (_collect([*self.partials(r).items(), *other.partials(r).items()]) for r in ORDERS)
        return Jet(self.value + other.value, orders)

    def __mul__(self, other: Any) -> Jet:
        if not isinstance(other, Jet):
            return self.mapped(functools.partial(_times, other))
        return Jet(self.value * other.value, (_collect(_product_rule(self, other, r)) for r in ORDERS))

    def __neg__(self) -> Jet:
        return self.mapped(operator.neg)

    def __sub__(self, other: Any) -> Jet:
        if not isinstance(other, Jet):
            return Jet(self.value - other, map(self.partials, ORDERS))
        orders = (_difference(self.partials(r), other.partials(r)) for r in ORDERS)
        return Jet(self.value - other.value, orders)

    def __rsub__(self, other: Any) -> Jet:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


def value_of(x: Any) -> Array:
    return x.value if isinstance(x, Jet) else x


def smooth(expansion: Callable[..., Iterator[Array]]) -> Callable[..., Any]:
    """Make a function of arrays or jets, from one that yields its value and three derivatives in turn."""

    @functools.wraps(expansion)
    def function(x: Any, *constants: Any) -> Any:
        outer = expansion(value_of(x), *constants)
        return Jet(next(outer), _chain_rule(outer, x)) if isinstance(x, Jet) else next(outer)

    return function


def where(condition: Array, first: Any, second: Any) -> Any:
    """Like `np.where`. What is not chosen leaves no trace, even if it is not finite."""
    value = np.where(condition, value_of(first), value_of(second))
    if not isinstance(first, Jet) and not isinstance(second, Jet):
        return value

    def chosen(order: int) -> Partials:
        a, b = (x.partials(order) if isinstance(x, Jet) else {} for x in (first, second))
        return {key: np.where(condition, a.get(key, 0.0), b.get(key, 0.0)) for key in a | b}

    return Jet(value, map(chosen, ORDERS))


def _chain_rule(outer: Iterator[Array], inner: Jet) -> Iterator[Partials]:
    f1, u1 = next(outer), inner.partials(1)
    yield {i: _times(f1, u1[i]) for i in u1}

    f2, u2 = next(outer), inner.partials(2)
    bent = {i: _times(f2, u1[i]) for i in sorted(u1)}
    squares = [(i + j, _times(bent[i], u1[j])) for i, j in itertools.combinations_with_replacement(bent, 2)]
    yield _collect([*squares, *((key, f1 * u2[key]) for key in u2)])

    f3, u3 = next(outer), inner.partials(3)
    cubes = (
        (i + j + k, functools.reduce(_times, (f3, u1[i], u1[j], u1[k])))
        for i, j, k in itertools.combinations_with_replacement(bent, 3)
    )
    yield _collect(itertools.chain(cubes, _products(bent, u2), ((key, f1 * u3[key]) for key in u3)))


def _product_rule(a: Jet, b: Jet, order: int) -> Iterator[tuple[Key, Array]]:
    for share in range(order + 1):
        yield from _products(a.partials(share), b.partials(order - share))


def _products(a: Partials, b: Partials) -> Iterator[tuple[Key, Array]]:
    for i, j in itertools.product(a, b):
        key, ways = _joined(i, j)
        yield key, _times(a[i], b[j]) if ways == 1 else ways * a[i] * b[j]


@functools.lru_cache(maxsize=4096)
def _joined(first: Key, second: Key) -> tuple[Key, int]:
    """The key of both, and the number of ways to pick the first out of it."""
    key = tuple(sorted(first + second))
    return key, Counter(itertools.combinations(key, len(first)))[first]


def _times(a: Any, b: Any) -> Any:
    if b is ONE:
        return np.atleast_2d(a)
    return b if a is ONE else a * b


def _collect(terms: Iterable[tuple[Key, Array]]) -> Partials:
    total: Partials = {}
    for key, term in terms:
        total[key] = total[key] + term if key in total else term
    return total


def _difference(a: Partials, b: Partials) -> Partials:
    return a | {key: a[key] - b[key] if key in a else -b[key] for key in b}


def total(terms: Sequence[Any]) -> Any:
    """The sum of many jets, without the deep nesting of a running sum."""
    half = len(terms) // 2
    return total(terms[:half]) + total(terms[half:]) if half else terms[0]
