"""Run tasks on all cores, with BLAS held to one thread inside each."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

lazy from threadpoolctl import ThreadpoolController

from misspec.errors import SpecificationError

PARALLEL_CELLS = 1_000_000
"""Filling an array with more cells than this is worth starting threads for."""

_requested: ContextVar[int | None] = ContextVar("threads", default=None)
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Limit the threads that misspec uses inside a `with` block. Results do not depend on it.

    Parameters
    ----------
    count
        The most threads to use. Without a limit, there is one for each core that the process may use.

    Returns
    -------
    context manager
        It puts the earlier limit back at the end of the block.

    Examples
    --------
    >>> import misspec as ms
    >>> with ms.threads(1):
    ...     fit = ms.fit("mdvis ~ idp", "examples/randhie.csv", "poisson")
    >>> fit.nobs
    20190
    """
    if count < 1:
        raise SpecificationError(f"The number of threads must be at least 1, not {count}.")
    token = _requested.set(count)
    try:
        yield
    finally:
        _requested.reset(token)


def thread_count() -> int:
    """The threads that work started here may use."""
    return _requested.get() or os.process_cpu_count() or 1


def in_parallel[Task, Outcome](
    function: Callable[[Task], Outcome], tasks: Iterable[Task]
) -> Iterator[Outcome]:
    """Yield `function(task)` in order, running only a few tasks ahead. Nested calls stay serial."""
    count = min(thread_count(), len(tasks)) if isinstance(tasks, Sequence) else thread_count()
    if count <= 1:
        yield from map(function, tasks)
        return
    abandoned = threading.Event()

    def prepare() -> None:
        _requested.set(1)
        _abandoned.set(abandoned)

    with serial_blas:
        pool = ThreadPoolExecutor(count, initializer=prepare)
        try:
            yield from in_order(lambda task: pool.submit(function, task), tasks, 2 * count)
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)


def for_cells[Task, Outcome](
    cells: int, function: Callable[[Task], Outcome], tasks: Iterable[Task]
) -> list[Outcome]:
    """The outcomes of tasks that fill so many cells of an array, on threads only if that pays."""
    return list(in_parallel(function, tasks) if cells > PARALLEL_CELLS else map(function, tasks))


def in_order[Task, Outcome](
    submit: Callable[[Task], Future[Outcome]], tasks: Iterable[Task], ahead: int
) -> Iterator[Outcome]:
    """Yield the results of the tasks. After an error or Ctrl-C, those that have not begun are cancelled."""
    running: deque[Future[Outcome]] = deque()
    try:
        for task in tasks:
            running.append(submit(task))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()


def stop_if_abandoned() -> None:
    """A long task calls this now and then, so that an error or Ctrl-C elsewhere need not wait for it."""
    if (abandoned := _abandoned.get()) is not None and abandoned.is_set():
        raise CancelledError


@functools.cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """BLAS's thread count is global, so the first caller in limits it and the last one out restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._callers == 0:
                self._restore.enter_context(_blas().limit(limits=1))
            self._callers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if self._callers == 0:
                self._restore.close()


serial_blas = _SerialBlas()
