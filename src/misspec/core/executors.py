"""Run tasks on a Dask client or any `concurrent.futures` executor, or else on this machine's threads."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import cloudpickle

from misspec.core.threads import in_order, in_parallel, serial_blas, threads
from misspec.errors import MisspecError, SpecificationError
lazy from misspec.core.pickling import pack, unpack

CONNECT_SECONDS = 10
"""How long to wait for a scheduler, and then for its first worker."""
POOL_QUEUE = 64
"""At least so many tasks are handed to a pool at once, since it may have more workers than we have cores."""
PARCEL_BYTES = 8_000_000
"""Dask warns of a message larger than 10 MB."""

_is_in_task: ContextVar[bool] = ContextVar("is_in_task", default=False)
_chosen: ContextVar[Any] = ContextVar("executor", default=None)


@dataclass(frozen=True, eq=False)
class Workers:
    """The executor that a sample remembers. A pickled sample forgets it, and so does one that outlives it."""

    executor: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Workers, ()

    def current(self) -> Any:
        """The executor to use here and now, or None for threads."""
        if _is_in_task.get():
            return None
        if (chosen := _chosen.get()) is not None:
            return chosen
        return self.executor if self.executor is not None and _is_running(self.executor) else None


@contextmanager
def using(executor: Any) -> Iterator[None]:
    """Inside the block, samples use this executor in place of their own. None changes nothing."""
    token = _chosen.set(_chosen.get() if executor is None else checked(executor))
    try:
        yield
    finally:
        _chosen.reset(token)


def checked(executor: Any) -> Any:
    if not callable(getattr(executor, "submit", None)):
        raise SpecificationError(
            "executor must be a Dask Client or a concurrent.futures executor, but it is a "
            f"{type(executor).__name__}. For a Dask cluster or address, pass distributed.Client(it)."
        )
    if not _is_running(executor):
        raise SpecificationError("The executor has been shut down. Start another, or leave executor out.")
    return executor


def is_dask(executor: Any) -> bool:
    return isinstance(executor, getattr(sys.modules.get("distributed"), "Client", ()))


def _is_running(executor: Any) -> bool:
    if is_dask(executor):
        return bool(executor.status == "running")
    try:
        executor.submit(int)
    except RuntimeError:
        return False
    return True


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """A client of the Dask scheduler at `address`, or None if there is no address."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise SpecificationError(
            'A scheduler needs Dask. Install it with: pip install "misspec[dask]"'
        ) from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise SpecificationError(
            f"No Dask scheduler answers at {address!r}. Start one with `dask scheduler`, and give the "
            "address that it prints."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError:
            raise SpecificationError(
                f"The scheduler at {address} has no workers. Start some with `dask worker {address}`."
            ) from None
        yield client


def capacity(executor: Any) -> int:
    """About how many tasks can run at once."""
    if is_dask(executor):
        return max(sum(executor.nthreads().values()), 1)
    return os.cpu_count() or 1  # a pool does not tell its size


def run_tasks[Task, Outcome](
    function: Callable[[Task], Outcome],
    tasks: Sequence[Task],
    executor: Any = None,
    lighten: Callable[[Any], Any] | None = None,
) -> Iterator[Outcome]:
    """Yield `function(task)` in order. Each task has one thread, and work that it starts stays there.

    `lighten` may replace objects that the function holds by smaller ones, before it is sent.
    """
    if executor is None or _is_in_task.get():
        return in_parallel(function, tasks)
    ahead = max(4 * capacity(checked(executor)), 0 if is_dask(executor) else POOL_QUEUE)
    if isinstance(executor, ThreadPoolExecutor):
        return in_order(lambda task: executor.submit(_run, function, task), tasks, ahead)
    return _in_other_processes(function, tasks, executor, lighten, ahead)


def _in_other_processes[Task, Outcome](
    function: Callable[[Task], Outcome], tasks: Sequence[Task], executor: Any, lighten: Any, ahead: int
) -> Iterator[Outcome]:
    options = {"pure": False} if is_dask(executor) else {}

    def packed(value: Any) -> tuple[list[Any], list[Any]]:
        """On Dask, large values go ahead as tasks of their own, which can be run again if a worker dies."""
        try:
            content, futures = pack(value, lighten)
        except Exception as error:
            raise SpecificationError(
                f"The work cannot be sent to another process: {error}. Keep open files, locks and "
                "connections out of your functions, or leave executor out."
            ) from error
        if not is_dask(executor) or len(content) < PARCEL_BYTES / 100:
            return [content], futures
        parcels = (content[at : at + PARCEL_BYTES] for at in range(0, len(content), PARCEL_BYTES))
        return [executor.submit(bytes, parcel, **options) for parcel in parcels], futures

    def submit(task: Task) -> Any:
        return executor.submit(_run_packed, *sent, *packed(task), **options)

    sent = packed(function)
    killed = getattr(sys.modules.get("distributed"), "KilledWorker", BrokenExecutor)
    try:
        yield from map(unpack, in_order(submit, tasks, ahead))
    except Exception as error:
        if not isinstance(error, (BrokenExecutor, CancelledError, killed)) and _is_running(executor):
            raise
        raise MisspecError(
            f"The workers stopped before the work was done ({type(error).__name__}), so there is no result. "
            "Check that they have enough memory and the same packages, and run it again."
        ) from error


def _run[Task, Outcome](function: Callable[[Task], Outcome], task: Task) -> Outcome:
    token = _is_in_task.set(True)
    try:
        with threads(1), serial_blas:
            return function(task)
    finally:
        _is_in_task.reset(token)


def _run_packed(function: list[bytes], held: list[Any], task: list[bytes], inputs: list[Any]) -> bytes:
    content = b"".join(function)
    unpacked = unpack(content, held) if held else _last_function(content)
    return bytes(cloudpickle.dumps(_run(unpacked, unpack(b"".join(task), inputs))))


@functools.lru_cache(maxsize=1)
def _last_function(content: bytes) -> Any:
    """A worker is sent the same function with each task, and unpacks it once."""
    return unpack(content)
