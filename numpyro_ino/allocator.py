"""Letting a job reuse the memory of its last program.

XLA allocates each program's temporaries anew, and glibc hands every large block back to the system.
Touching fresh pages then takes longer than most gradients do.
"""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from numpyro_ino.memory import host_limit

# The parameters of `mallopt`, and their values after a job: those that glibc settles on by itself.
_MB = 2**20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_AFTER = {_M_MMAP_THRESHOLD: 32 * _MB, _M_TRIM_THRESHOLD: 64 * _MB, _M_TOP_PAD: _MB // 8}

_lock, _jobs = threading.Lock(), set[object]()


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed blocks in the process, until the last such job ends. Only glibc needs this."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, job = ctypes.CDLL(None), object()
    try:
        with _lock:
            _jobs.add(job)
            _set(libc, _during_a_job())
        yield
    finally:
        with _lock:
            _jobs.discard(job)
            if not _jobs:
                _set(libc, _AFTER)
                libc.malloc_trim(0)


def _during_a_job() -> dict[int, int]:
    """What is kept adds to a job's peak, so it is a small share of the memory, and at most 1 GB."""
    kept = min(1024 * _MB, host_limit() // 20)
    wanted = {_M_MMAP_THRESHOLD: kept // 2, _M_TRIM_THRESHOLD: kept, _M_TOP_PAD: kept // 16}
    return {parameter: max(value, _AFTER[parameter]) for parameter, value in wanted.items()}


def _set(libc: ctypes.CDLL, parameters: dict[int, int]) -> None:
    """Before glibc 2.35, a threshold above the usual one is refused, and that one then stays."""
    libc.mallopt(_M_MMAP_THRESHOLD, _AFTER[_M_MMAP_THRESHOLD])
    for parameter, value in parameters.items():
        libc.mallopt(parameter, value)
