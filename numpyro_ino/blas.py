"""Holding SciPy's BLAS to one thread, while threads of our own need the cores."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import scipy
from scipy.linalg import cython_lapack

_THREAD_CONTROLS = (
    ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
    ("scipy_openblas_get_num_threads64_", "scipy_openblas_set_num_threads64_"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("openblas_get_num_threads64_", "openblas_set_num_threads64_"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
)


def build_config() -> dict[str, Any]:
    """What SciPy records of the BLAS that it was built with."""
    return scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]


@cache
def _thread_control() -> tuple[Callable[[], int], Callable[[int], None]]:
    """The getter and setter of SciPy's BLAS. One that is unknown is left to thread by itself.

    threadpoolctl will not do: it obeys only the first thread to call it, and XLA calls from many.
    """
    for library in map(ctypes.CDLL, _libraries()):
        for getter, setter in _THREAD_CONTROLS:
            if hasattr(library, getter):
                return getattr(library, getter), getattr(library, setter)
    if "accelerate" in build_config()["name"].lower():
        return _accelerate_threads, lambda _: None
    return lambda: 1, lambda _: None


def _libraries() -> Iterator[str]:
    """Where to look for BLAS. On Windows a module does not pass on the symbols that it links."""
    yield cython_lapack.__file__
    yield from map(str, Path(scipy.__path__[0] + ".libs").glob("*openblas*"))


def _accelerate_threads() -> int:
    """Apple's BLAS cannot be asked for a number of threads. It takes one from the environment."""
    limit = os.environ.get("VECLIB_MAXIMUM_THREADS", "")
    return (int(limit) if limit.isdecimal() else 0) or os.cpu_count() or 1


class _BlasThreads:
    """Holds BLAS to one thread while any caller needs that, and then restores its setting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._setting: int | None = None

    @contextmanager
    def single_threaded(self) -> Iterator[int]:
        """Yields the number of threads that BLAS was set to. Ctrl-C may come at any moment."""
        (get_threads, set_threads), user = _thread_control(), object()
        try:
            with self._lock:
                self._users.add(user)
                if self._setting is None:
                    self._setting = get_threads()
                    set_threads(1)
                setting = self._setting
            yield setting
        finally:
            try:
                self._release(user)
            except KeyboardInterrupt:
                self._release(user)
                raise

    def _release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users and self._setting is not None:
                _thread_control()[1](self._setting)
                self._setting = None


single_threaded_blas = _BlasThreads().single_threaded
