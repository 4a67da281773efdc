"""Safe forms of the calls that compiled code makes out of XLA: to LAPACK, and back into Python."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.optional_jax import float64, load_jax

LAPACK_WORK = 5000
"""The most rows x columns x the lesser of them, over all matrices of one call. jaxlib splits a call from
200,000 operations, and its costliest routines count a small multiple of that product."""


def in_small_batches(operation: Callable[..., Any], shapes: list[Any]) -> Callable[..., Any] | None:
    """jaxlib splits a large batch among XLA's threads and waits for them, often on one of those threads.

    With as many such calls at once as there are cores, all wait for ever. A small batch is never split.
    """
    jax = load_jax()
    matrices = max(shapes, key=len)
    batch, depth = matrices[:-2], len(matrices) - 2
    work = max(math.prod(shape[depth:]) for shape in shapes) * min(matrices[-2:])
    size = max(LAPACK_WORK // max(work, 1), 1)
    if math.prod(batch) <= size:
        return None

    def in_turn(*operands: Any) -> Any:
        flat = [each.reshape(-1, *each.shape[depth:]) for each in operands]
        outputs = jax.lax.map(lambda one: operation(*one), flat, batch_size=size)
        return jax.tree.map(lambda each: each.reshape(*batch, *each.shape[1:]), outputs)

    return in_turn


def in_float64(
    callback: Callable[..., Any], inputs: list[Any], results: list[Any], failures: list[Exception]
) -> Callable[..., Any]:
    """A callback may run on a thread of XLA's, where JAX would round what goes in and out to 32 bits.

    So values cross as raw bytes. An error is put in `failures`, since JAX would print its traceback.
    `inputs` and `results` give the shape and type of each array.
    """
    jax = load_jax()
    raw_results = [jax.ShapeDtypeStruct((each.size * each.dtype.itemsize,), np.uint8) for each in results]

    def on_host(*raw: Any) -> list[Array]:
        arguments = [_from_bytes(np.asarray(each), kind) for each, kind in zip(raw, inputs, strict=True)]
        try:
            with float64():
                values = [np.asarray(each) for each in callback(*arguments)]
            _check_results(values, results)
        except Exception as error:
            failures.append(error)
            values = [np.zeros(each.shape, each.dtype) for each in results]
        return list(map(_to_bytes, values))

    def call(*arguments: Any) -> list[Any]:
        raw = jax.pure_callback(on_host, raw_results, *map(_to_bytes, arguments))
        return list(map(_from_bytes, raw, results, strict=True))

    return call


def _to_bytes(values: Any) -> Any:
    return values.ravel().view(np.uint8)


def _from_bytes(raw: Any, kind: Any) -> Any:
    return raw.view(kind.dtype).reshape(kind.shape)


def _check_results(values: list[Array], declared: Any) -> None:
    given, wanted = ([f"{each.dtype}{list(each.shape)}" for each in side] for side in (values, declared))
    if given != wanted:
        raise TypeError(f"the callback returned {', '.join(given)} in place of {', '.join(wanted)}")
