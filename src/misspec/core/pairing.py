"""Walk the rows of two samples in step, however each is stored or divided."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from misspec.core.blocks import Block
from misspec.core.sample import Sample, different_rows, matched
from misspec.core.stream import Step, Stream, Streamed, census_of, description, read

Combine = Callable[[Block, Block], Block]


def paired(first: Sample, second: Sample, combine: Combine) -> Streamed:
    if first.n_rows != second.n_rows:
        raise different_rows()
    leader = first if first.is_streamed else second
    assert isinstance(leader, Streamed)
    left, right = (_as_stream(sample, leader.stream.cuts) for sample in (first, second))
    step = functools.partial(_in_step, left.steps, right.steps, combine)
    stream = Stream(leader.stream.cuts, functools.partial(_both, left.locate, right.locate), (step,))
    return Streamed(**description(first, workers=leader.workers), stream=stream, counted=census_of(first))


def _as_stream(sample: Sample, cuts: Sequence[int]) -> Stream:
    if isinstance(sample, Streamed):
        return sample.stream
    return Stream(cuts, functools.partial(_rows_between, sample.table.sorted_by_row()))


def _rows_between(table: Block, *ends: int) -> list[Block]:
    return [table.take(slice(*np.searchsorted(table.rows, ends)))]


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
        yield combine(own, matched(right.take(slice(shared)), own.rows))
        left = left.take(slice(shared, None)) or next(lefts, None)
        right = right.take(slice(shared, None)) or next(rights, None)
    if left is not None or right is not None:
        raise different_rows()
