"""Walk the rows of two streams in step, however each is stored or divided."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.stream import Step, Stream, read
from misspec.errors import InferenceError

Combine = Callable[[Block, Block], Block]


def paired(first: Stream, second: Stream, combine: Combine) -> Stream:
    """The stream of `combine(own, others)` for blocks of the same rows, which both streams must have."""
    if first.kept is not None and second.kept is not None:
        return Stream.of(combine(first.kept, _matched(second.kept, first.kept.rows)))
    cuts = first.cuts if first.kept is None else second.cuts
    left, right = (s if s.kept is None else Stream.of(s.kept.sorted_by_row()) for s in (first, second))
    step = functools.partial(_in_step, left.steps, right.steps, combine)
    return Stream(cuts, functools.partial(_both, left.locate, right.locate), (step,))


def different_rows() -> InferenceError:
    return InferenceError(
        "The fits use different rows of the data. Drop the rows that either model lacks a value for, and "
        "fit both again."
    )


def _matched(block: Block, rows: Array) -> Block:
    """The block with its rows in the order of `rows`."""
    if np.array_equal(block.rows, rows):
        return block
    if len(block) == len(rows):
        order = np.empty(len(rows), dtype=int)
        order[np.argsort(rows, kind="stable")] = np.argsort(block.rows, kind="stable")
        if np.array_equal(block.rows[order], rows):
            return block.take(order)
    raise different_rows()


def _both(left: Callable[..., Any], right: Callable[..., Any], *ends: int) -> tuple[Any, Any]:
    return left(*ends), right(*ends)


def _in_step(
    left_steps: Sequence[Step], right_steps: Sequence[Step], combine: Combine, task: Any
) -> Iterator[Block]:
    lefts, rights = (
        (block.sorted_by_row() for block in read(steps, side) if len(block))
        for steps, side in zip((left_steps, right_steps), task, strict=True)
    )
    left, right = next(lefts, None), next(rights, None)
    while left is not None and right is not None:
        shared = min(len(left), len(right))
        own = left.take(slice(shared)).sorted_by_cluster()
        yield combine(own, _matched(right.take(slice(shared)), own.rows))
        left = left.take(slice(shared, None)) or next(lefts, None)
        right = right.take(slice(shared, None)) or next(rights, None)
    if left is not None or right is not None:
        raise different_rows()
