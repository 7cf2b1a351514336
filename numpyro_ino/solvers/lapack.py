"""SciPy's LAPACK, called in place and without the GIL on stacks of C-ordered matrices.

LAPACK reads a C-ordered matrix as its transpose, so our lower triangle is its upper one. The factor
that it leaves there is, read in C order, the L of A = L Lᴴ.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
from scipy.linalg import cython_blas, cython_lapack
from threadpoolctl import ThreadpoolController

_PREFIX = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
# The matrices that one thread takes at a time should stay in its cache.
_CHUNK_BYTES = 2**19
# Below this many multiplications, waking a second thread costs more than it saves.
_LEAST_SHARED_WORK = 10**6


@cache
def _routine(name: str, dtype: np.dtype, arguments: int) -> Callable[..., None]:
    name = _PREFIX[dtype.name] + name
    capsule = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[name]
    api, text, pointer = ctypes.pythonapi, ctypes.c_char_p, ctypes.c_void_p
    label = ctypes.PYFUNCTYPE(text, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    locate = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, text)(("PyCapsule_GetPointer", api))
    return ctypes.CFUNCTYPE(None, *[pointer] * arguments)(locate(capsule, label))


def _integer(value: int) -> object:
    return ctypes.byref(ctypes.c_int(value))


def _addresses(stack: np.ndarray) -> range:
    assert stack.flags.c_contiguous
    return range(stack.ctypes.data, stack.ctypes.data + stack.nbytes, stack[0].nbytes)


def _run_on_triangles(name: str, stack: np.ndarray) -> None:
    routine, size, status = _routine(name, stack.dtype, 5), _integer(stack.shape[1]), ctypes.c_int()
    for index, address in enumerate(_addresses(stack)):
        routine(b"U", size, address, size, ctypes.byref(status))
        if status.value:
            stack[index] = np.nan


def factorise(matrices: np.ndarray) -> None:
    """Overwrite each lower triangle with its Cholesky factor, or with NaN if there is none."""
    _run_on_triangles("potrf", matrices)


def invert(factors: np.ndarray) -> None:
    """Overwrite each factor L with the lower triangle of (L Lᴴ)⁻¹."""
    _run_on_triangles("potri", factors)


def solve(factors: np.ndarray, columns: np.ndarray, operation: bytes = b"N") -> None:
    """Overwrite `columns` `(count, n, c)` with L⁻¹, L⁻ᵀ (`b"T"`) or L⁻ᴴ (`b"C"`) times them."""
    size, width = map(_integer, columns.shape[1:])
    pairs = zip(_addresses(factors), _addresses(columns), strict=True)
    if columns.shape[2] == 1 and operation != b"C":
        routine, flipped = _routine("trsv", factors.dtype, 8), b"T" if operation == b"N" else b"N"
        for factor, column in pairs:
            routine(b"U", flipped, b"N", size, factor, size, column, width)
        return
    routine, one = _routine("trsm", factors.dtype, 11), np.ones(1, factors.dtype)
    scale = one.ctypes.data
    for factor, block in pairs:
        routine(b"R", b"U", operation, b"N", width, size, scale, factor, size, block, width)


def subtract_outer(matrices: np.ndarray, scale: float, columns: np.ndarray) -> None:
    """Overwrite each lower triangle A with that of scale·A − columns columnsᴴ."""
    real = matrices.dtype.kind == "f"
    routine = _routine("syrk" if real else "herk", matrices.dtype, 10)
    size, width = map(_integer, columns.shape[1:])
    scales = np.array([-1, scale], matrices.real.dtype)
    minus, times = scales.ctypes.data, scales.ctypes.data + scales.itemsize
    for matrix, block in zip(_addresses(matrices), _addresses(columns), strict=True):
        routine(b"U", b"T" if real else b"C", size, width, minus, block, width, times, matrix, size)


def in_chunks(work: Callable[[slice], None], count: int, size: int, width: int) -> None:
    """Call `work` on slices of `count` matrices of order `size`, each solved for `width` columns.

    The slices are shared among as many threads as BLAS is set to use, while BLAS itself keeps to
    one. On matrices of this size its own threads gain little, and they fight XLA's.
    """
    small = count * size * size * width < _LEAST_SHARED_WORK
    if count == 1 and size > 500:
        return work(slice(0, 1))
    with _BLAS.single_threaded() as threads:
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
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="numpyro_ino")


class _BlasThreads:
    """Holds BLAS to one thread while any caller needs that, and then restores its setting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._libraries: list | None = None
        self._settings: list[int] = []

    @contextmanager
    def single_threaded(self) -> Iterator[int]:
        """Yields the number of threads that BLAS was set to."""
        with self._lock:
            if self._libraries is None:
                self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
            libraries = self._libraries
            if not self._users:
                self._settings = [library.get_num_threads() or 1 for library in libraries]
                for library in libraries:
                    library.set_num_threads(1)
            self._users += 1
        try:
            yield min(self._settings, default=1)
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    for library, threads in zip(libraries, self._settings, strict=True):
                        library.set_num_threads(threads)


_BLAS = _BlasThreads()
