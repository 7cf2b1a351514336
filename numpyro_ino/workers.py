"""Threads that share a job among the cores. No result may depend on which of them is first."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from threading import Event
from typing import Any, TypeVar

import jax

from numpyro_ino.blas import single_threaded_blas

T = TypeVar("T")

# Tracing holds Python's global lock, so further threads would only wait for it.
_MOST_LANES = 4
# A thread that comes back from XLA waits so many seconds for that lock, and does so on every call.
_SWITCH_INTERVAL = 2e-4
# Any of these stops the task that is running: its own, and those of the tasks that started it.
_STOPS: ContextVar[tuple[Event, ...]] = ContextVar("stops", default=())


def lanes() -> int:
    """How many tasks are worth running at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_LANES)


class Workers(ThreadPoolExecutor):
    """Threads that keep the caller's precision, device and progress bar.

    Leaving their context stops any task that is unfinished, as after an error or Ctrl-C.
    """

    def __init__(self, count: int) -> None:
        super().__init__(count, "numpyro_ino")
        self._stops: dict[Future, Event] = {}

    def submit(self, fn: Callable, /, *args: Any, **kwargs: Any) -> Future:
        x64, device, stop = jax.enable_x64.value, jax.default_device.value, Event()

        def task() -> Any:
            _STOPS.set((*_STOPS.get(), stop))
            with jax.enable_x64(x64), jax.default_device(device):
                return fn(*args, **kwargs)

        future = super().submit(copy_context().run, task)
        self._stops[future] = stop
        future.add_done_callback(self._stops.pop)
        return future

    def stop(self, future: Future) -> None:
        """End a task at its next `raise_if_stopped`."""
        if not future.cancel() and (stop := self._stops.get(future)):
            stop.set()

    def __exit__(self, *_: object) -> None:
        for future in list(self._stops):
            self.stop(future)
        self.shutdown()


def raise_if_stopped() -> None:
    """Long tasks call this between their steps, as every compiled `Program` does."""
    if any(stop.is_set() for stop in _STOPS.get()):
        raise CancelledError


def in_parallel(
    fn: Callable[[Any], T], items: Iterable, at_once: int | None = None
) -> Generator[T, None, None]:
    """`map`, with as many items `at_once` as there are lanes, unless that is given."""
    items = list(items)
    if (count := min(at_once or lanes(), len(items))) <= 1:
        yield from map(fn, items)
        return
    with side_by_side(count) as pool:
        yield from pool.map(fn, items)


@contextmanager
def side_by_side(count: int) -> Iterator[Workers]:
    """So many workers, for tasks that are each too small to keep the cores busy.

    BLAS keeps to one thread, as its rounding would otherwise depend on what else is running.
    """
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_INTERVAL))
    try:
        with single_threaded_blas(), Workers(count) as pool:
            yield pool
    finally:
        sys.setswitchinterval(before)
