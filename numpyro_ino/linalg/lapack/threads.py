"""Sharing a stack of matrices among threads, with BLAS held to one thread meanwhile."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from numpyro_ino.blas import single_threaded_blas

# The matrices that one thread takes at a time should stay in its cache.
_CHUNK_BYTES = 2**20
# Below this many multiplications, waking a second thread costs more than it saves.
_LEAST_SHARED_WORK = 10**6


def in_chunks(work: Callable[[slice], object], count: int, size: int, width: int) -> None:
    """Call `work` on slices of `count` matrices of order `size`, each solved for `width` columns.

    The slices are shared among as many threads as BLAS is set to use, while BLAS itself keeps to
    one. On matrices of this size its own threads gain little, and they fight XLA's.
    """
    small = count * size * size * width < _LEAST_SHARED_WORK
    if count == 1 and size > 500:
        work(slice(0, 1))
        return
    with single_threaded_blas() as threads:
        step = max(
            1, min(_CHUNK_BYTES // (16 * size * size), count // (1 if small else 4 * threads))
        )
        chunks = iter([slice(start, start + step) for start in range(0, count, step)])

        def drain() -> None:
            with np.errstate(all="ignore"):
                for chunk in chunks:
                    work(chunk)

        helpers = [_pool().submit(drain) for _ in range(0 if small else min(threads, count) - 1)]
        try:
            drain()
        finally:
            list(chunks)  # after an error, this leaves the other threads nothing more to start
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="numpyro_ino")
