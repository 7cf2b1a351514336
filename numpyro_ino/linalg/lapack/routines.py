"""SciPy's LAPACK, called in place and without the GIL on stacks of C-ordered matrices.

LAPACK reads a C-ordered matrix as its transpose, so our lower triangle is its upper one. The factor
that it leaves there is, read in C order, the L of A = L Lᴴ.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from numpyro_ino.blas import build_config

_PREFIX = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
# A call of fewer multiplications keeps the GIL, as getting that back would take longer.
_BRIEF = 50_000
# A triangle up to this order is inverted in one call. The routines for more, with their arguments.
_SMALLEST_HALVED, _INVERTING = 64, (("trtri", 6), ("trmm", 11), ("lauum", 5))


@cache
def _integer_type() -> type[ctypes.c_int] | type[ctypes.c_int64]:
    """The routines' integers. Before SciPy 1.18 they have 32 bits, whatever the BLAS behind has."""
    return ctypes.c_int64 if build_config().get("cython blas ilp64") else ctypes.c_int


@cache
def _routine(name: str, dtype: np.dtype, arguments: int, brief: bool) -> Callable[..., None]:
    name = _PREFIX[dtype.name] + name
    capsule = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[name]
    api, text, pointer = ctypes.pythonapi, ctypes.c_char_p, ctypes.c_void_p
    label = ctypes.PYFUNCTYPE(text, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    locate = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, text)(("PyCapsule_GetPointer", api))
    kind = ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE
    return kind(None, *[pointer] * arguments)(locate(capsule, label))


def _is_brief(matrices: np.ndarray, columns: np.ndarray) -> bool:
    return matrices[0].size * columns.shape[2] < _BRIEF


def _integer(value: int) -> object:
    return ctypes.byref(_integer_type()(value))


def _addresses(stack: np.ndarray) -> range:
    assert stack.flags.c_contiguous
    first = stack.ctypes.data
    return range(first, first + stack.nbytes, stack.nbytes // len(stack))


def _run_on_triangles(name: str, stack: np.ndarray) -> None:
    routine = _routine(name, stack.dtype, 5, _is_brief(stack, stack))
    size = _integer(stack.shape[1])
    status = _integer_type()()
    for index, address in enumerate(_addresses(stack)):
        routine(b"U", size, address, size, ctypes.byref(status))
        if status.value:
            stack[index] = np.nan


def factorise(matrices: np.ndarray) -> None:
    """Overwrite each lower triangle with its Cholesky factor, or with NaN if there is none."""
    _run_on_triangles("potrf", matrices)


def invert(factors: np.ndarray) -> None:
    """Overwrite each factor L with the lower triangle of (L Lᴴ)⁻¹.

    This is `potri`, but that L is inverted by halves, in matrix products. OpenBLAS's own `trtri`
    takes up to four times as long, though not on large complex matrices.
    """
    if np.iscomplexobj(factors) and factors.shape[1] > 2 * _SMALLEST_HALVED:
        _run_on_triangles("potri", factors)
        return
    order, brief, status = factors.shape[1], _is_brief(factors, factors), _integer_type()()
    trtri, trmm, lauum = (_routine(name, factors.dtype, count, brief) for name, count in _INVERTING)
    signs, size, report = np.array([-1, 1], factors.dtype), _integer(order), ctypes.byref(status)
    minus, plus, step = signs.ctypes.data, signs.ctypes.data + signs.itemsize, signs.itemsize

    halves = list(_halves(0, order, order * step, step))
    for at in _addresses(factors):
        for start, corner, end, rows, others in halves:
            if others is None:
                trtri(b"U", b"N", rows, at + start, size, report)
            else:
                trmm(
                    b"L", b"U", b"N", b"N", rows, others, minus, at + start, size, at + corner, size
                )
                trmm(b"R", b"U", b"N", b"N", rows, others, plus, at + end, size, at + corner, size)
        lauum(b"U", size, at, size, report)


def _halves(start: int, order: int, row: int, entry: int) -> Iterator[tuple]:
    """The steps of inverting the triangle at `start`, given the bytes of a `row` and an `entry`.

    Each has the offsets of a first triangle, the corner and a second triangle; and their orders.
    A step that inverts one triangle has no second.
    """
    if order <= _SMALLEST_HALVED:
        yield start, 0, 0, _integer(order), None
        return
    half = (order // 2 + 3) // 4 * 4
    end = start + half * (row + entry)
    yield from _halves(start, half, row, entry)
    yield from _halves(end, order - half, row, entry)
    yield start, start + half * row, end, _integer(half), _integer(order - half)


def solve(factors: np.ndarray, columns: np.ndarray, operation: bytes = b"N") -> None:
    """Overwrite `columns` `(count, n, c)` with L⁻¹ times them, or with `b"T"`, L⁻ᵀ."""
    size, width = map(_integer, columns.shape[1:])
    brief = _is_brief(factors, columns)
    pairs = zip(_addresses(factors), _addresses(columns), strict=True)
    if columns.shape[2] == 1:
        routine = _routine("trsv", factors.dtype, 8, brief)
        flipped = b"T" if operation == b"N" else b"N"
        for factor, column in pairs:
            routine(b"U", flipped, b"N", size, factor, size, column, width)
        return
    routine, one = _routine("trsm", factors.dtype, 11, brief), np.ones(1, factors.dtype)
    scale = one.ctypes.data
    for factor, block in pairs:
        routine(b"R", b"U", operation, b"N", width, size, scale, factor, size, block, width)


def subtract_outer(matrices: np.ndarray, scale: float, columns: np.ndarray) -> None:
    """Overwrite each lower triangle A with that of scale·A − columns columnsᴴ."""
    real = matrices.dtype.kind == "f"
    routine = _routine("syrk" if real else "herk", matrices.dtype, 10, _is_brief(matrices, columns))
    size, width = map(_integer, columns.shape[1:])
    scales = np.array([-1, scale], matrices.real.dtype)
    minus, times = scales.ctypes.data, scales.ctypes.data + scales.itemsize
    for matrix, block in zip(_addresses(matrices), _addresses(columns), strict=True):
        routine(b"U", b"T" if real else b"C", size, width, minus, block, width, times, matrix, size)
