"""Learn center(), scale(), poly() and bs() from all the rows of a stream, a few passes each."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_transform

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.data.factors import STATEFUL, State, evaluate, is_stateful, plain_columns, repeats
from misspec.data.streaming.stream import Stream
from misspec.data.workers import Workers
from misspec.errors import SpecificationError

Total = Callable[[Callable[[Array], Any]], Any]
"""Adds up a function of the transform's argument over all the rows."""

_DIGIT_BITS = 16


def learn_state(factors: Sequence[Factor], stream: Stream, some: Block, workers: Workers) -> State:
    """Inner transforms come first, since the outer ones are learnt from their values."""
    state: State = {}
    for factor in filter(is_stateful, factors):
        while call := _first_unlearnt(factor, some, state):
            if call.name in ("cr", "cs", "cc"):
                raise SpecificationError(
                    f"{factor.expr} cannot be used on streamed data, because {call.name}() places its knots "
                    "by sorting all the distinct values. Use bs() instead."
                )

            def total(function: Callable[[Array], Any], factor: Factor = factor) -> Any:
                return stream.total(lambda block: function(_argument(factor, block, state)), workers)

            learn: Any = {"poly": _polynomials, "bs": _knots}.get(call.name, _moments)
            try:
                state[call.key] = learn(total, **call.options)
            except (TypeError, ValueError) as error:
                raise SpecificationError(f"Cannot evaluate {factor.expr}: {error}.") from error
    return state


@dataclass(eq=False)
class _Unlearnt(BaseException):
    """Interrupts an expression at the first transform that has no state yet."""

    name: str
    key: str
    argument: Any
    options: dict[str, Any]


def _first_unlearnt(factor: Factor, block: Block, known: State) -> _Unlearnt | None:
    state = {key: dict(learnt) for key, learnt in known.items()}

    def watched(name: str) -> Any:
        def transform(data: Any, *args: Any, _state: State, **kwargs: Any) -> Any:
            if _state:
                return TRANSFORMS[name](data, *args, _state=_state, **kwargs)
            given = inspect.signature(TRANSFORMS[name]).bind(data, *args, **kwargs)
            given.apply_defaults()
            options = {key: value for key, value in list(given.arguments.items())[1:] if key != "_state"}
            raise _Unlearnt(name, next(key for key in state if state[key] is _state), data, options)

        return stateful_transform(transform)

    try:
        evaluate(factor, dict(block.columns), state, {name: watched(name) for name in STATEFUL})
    except _Unlearnt as call:
        return call
    return None


def _argument(factor: Factor, block: Block, state: State) -> Array:
    call = _first_unlearnt(factor, block, state)
    assert call is not None
    values = np.asarray(call.argument, dtype=float)
    return values if block.counts is None else values[repeats(block.counts)]


def _moments(
    total: Total, center: Any = True, scale: Any = False, ddof: float = 0, rescale: Any = False
) -> State:
    scale = scale if rescale is False else rescale
    if center is True:
        count, whole = total(lambda x: (len(x), x.sum(axis=0)))
        center = whole / count
    if scale is True:
        count, squares = total(lambda x: (len(x), np.sum((x - center) ** 2, axis=0)))
        scale = np.sqrt(squares / (count - ddof))
    given = {"center": center, "scale": scale}
    return {"ddof": ddof} | {
        name: None if value is False else np.array(value) for name, value in given.items()
    }


def _polynomials(total: Total, degree: int, raw: bool) -> State:
    """The coefficients of the three-term recurrence, one degree in each pass."""
    alpha: dict[int, float] = {}
    norms: dict[int, float] = {}

    def sums(x: Array) -> tuple[float, float]:
        previous, current = 0 * x, np.ones_like(x)
        for k in alpha:
            previous, current = current, (x - alpha[k]) * current - norms[k] / norms[max(k - 1, 0)] * previous
        return np.sum(x * current**2), np.sum(current**2)

    for k in range(0 if raw else degree + 1):
        moment, norms[k] = total(sums)
        with np.errstate(all="ignore"):
            alpha[k] = moment / norms[k]
    return {"alpha": alpha, "norms2": norms}


def _knots(total: Total, df: int | None, lower_bound: Any, upper_bound: Any, **options: Any) -> State:
    low, high = (
        (-np.inf if lower_bound is None else lower_bound),
        (np.inf if upper_bound is None else upper_bound),
    )
    count = max(df - options["degree"] - options["include_intercept"], 0) if df else 0

    def inside(x: Array) -> Array:
        return x[~np.isnan(x) if options["extrapolation"] == "extend" else (x >= low) & (x <= high)]

    least, *inner, most = quantiles(lambda f: total(lambda x: f(inside(x))), np.linspace(0, 1, count + 2))
    bounds = np.array([least if lower_bound is None else low, most if upper_bound is None else high])
    state: State = {}
    TRANSFORMS["bs"](bounds, df, lower_bound=bounds[0], upper_bound=bounds[1], _state=state, **options)
    state["knots"][options["degree"] + 1 : options["degree"] + 1 + count] = inner
    return state


def quantiles(total: Total, shares: Array) -> Array:
    """NumPy's quantiles, exactly. Each of four passes finds 16 more bits of the values on either side."""
    histograms = total(lambda x: _digit_counts(x, [0], 64 - _DIGIT_BITS))
    if not (count := histograms.sum()):
        raise ValueError("no values are within the bounds")
    places = shares * (count - 1)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    found, prefixes = [0] * len(ranks), [0]
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        if shift < 64 - _DIGIT_BITS:
            prefixes = sorted(set(found))
            histograms = total(functools.partial(_digit_counts, prefixes=prefixes, shift=shift))
        for i, prefix in enumerate(found):
            running = np.cumsum(histograms[prefixes.index(prefix)])
            digit = int(np.searchsorted(running, ranks[i], side="right"))
            ranks[i] -= running[digit - 1] if digit else 0
            found[i] = prefix << _DIGIT_BITS | digit
    keys = np.array(found, dtype=np.uint64)
    below, above = np.where(keys >> 63, keys ^ (1 << 63), ~keys).view(float).reshape(2, -1)
    return np.asarray(below + (above - below) * (places % 1))


def _digit_counts(x: Array, prefixes: Sequence[int], shift: int) -> Array:
    bits = x.view(np.uint64)
    keys = np.where(bits >> 63, ~bits, bits | (1 << 63)) >> shift  # in the order of the numbers
    digits, above = (keys & (2**_DIGIT_BITS - 1)).astype(int), keys >> _DIGIT_BITS
    return np.stack([np.bincount(digits[above == prefix], minlength=2**_DIGIT_BITS) for prefix in prefixes])


def require_row_by_row(factor: Factor, block: Block, state: State) -> None:
    """Refuse an expression such as x - x.mean(), which would give each part of the data its own meaning."""

    def values(rows: Array) -> list[Array]:
        raw = evaluate(factor, dict(block.take(rows).columns), dict(state))
        return [np.asarray(column) for column in plain_columns(raw)]

    every = np.arange(len(block))
    whole = values(every)
    if any(column.shape[:1] != every.shape for column in whole):
        return  # refused when the design is built
    ranked = np.argsort(pd.factorize(whole[0].reshape(len(block), -1)[:, 0], sort=True)[0], kind="stable")
    for rows in (*np.array_split(ranked, min(2, len(block))), ranked[:1], ranked[-1:], every[::-1]):
        for part, column in itertools.zip_longest(values(rows), whole):
            if not _agree(part, column[rows]):
                raise SpecificationError(
                    f"{factor.expr} cannot be used on streamed data, because its value in one row depends on "
                    "other rows. Use center(), scale(), poly() or bs(), or write the constant as a number."
                )


def _agree(part: Array | None, whole: Array) -> bool:
    if part is None or part.shape != whole.shape:
        return False
    if part.dtype.kind == whole.dtype.kind == "f":
        return bool(np.allclose(part, whole, rtol=1e-12, atol=0, equal_nan=True))
    return bool(((part == whole) | pd.isna(whole)).all())
