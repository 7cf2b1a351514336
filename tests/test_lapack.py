"""The callbacks into LAPACK: Ctrl-C, other builds of SciPy, and exporting without them."""

import ctypes
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from problems import GRID, F, U, close, kernel

import numpyro_ino as ino
from numpyro_ino.linalg.lapack import routines, threads


@pytest.fixture
def scipy_built_with(monkeypatch):
    """Pretend that SciPy records this about its BLAS."""

    def forget():
        routines._integer_type.cache_clear()
        threads._thread_control.cache_clear()

    def pretend(blas):
        monkeypatch.setattr(
            "scipy.show_config", lambda mode: {"Build Dependencies": {"blas": blas}}
        )
        forget()

    yield pretend
    forget()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_is_a_keyboard_interrupt_and_leaves_the_process_usable():
    subprocess.run([sys.executable, Path(__file__).with_name("interrupted.py")], check=True)


@pytest.mark.parametrize(
    ("blas", "width"),
    [({"cython blas ilp64": True}, 8), ({"cython blas ilp64": False}, 4), ({"has ilp64": True}, 4)],
)
def test_every_integer_has_the_width_that_scipy_takes(scipy_built_with, monkeypatch, blas, width):
    widths = []

    def routine(*arguments):
        widths.extend(ctypes.sizeof(x._obj) for x in arguments if not isinstance(x, bytes | int))

    scipy_built_with(blas)
    monkeypatch.setattr(routines, "_routine", lambda *_: routine)
    matrices = np.ones((1, 2, 2))
    routines.factorise(matrices)
    routines.invert(matrices)
    routines.solve(matrices, np.ones((1, 2, 1)))
    routines.solve(matrices, np.ones((1, 2, 3)))
    routines.subtract_outer(matrices, 1.0, np.ones((1, 2, 3)))
    assert set(widths) == {width}


@pytest.mark.parametrize(
    ("name", "limit", "expected"), [("Accelerate", "", 3), ("Accelerate", "2", 2), ("other", "", 1)]
)
def test_accelerate_shares_the_blocks(scipy_built_with, monkeypatch, name, limit, expected):
    scipy_built_with({"name": name})
    monkeypatch.setattr(threads, "_THREAD_CONTROLS", ())
    monkeypatch.setattr(threads, "_pool", threads._pool.__wrapped__)
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", limit)
    together, workers = threading.Barrier(expected, timeout=30), set()

    def work(_):
        workers.add(threading.get_ident())
        together.wait()

    threads.in_chunks(work, 6, 400, 400)
    assert len(workers) == expected


def test_a_program_can_be_exported_without_lapack():
    def density(solver):
        def log_prob(variance):
            return ino.InfiniteNO(kernel(variance), F, GRID, noise=0.1, solver=solver).log_prob(U)

        return jax.jit(log_prob)

    direct = density(ino.Spectral())
    with pytest.raises(NotImplementedError, match="callback"):
        jax.export.export(direct)(1.0)
    close(jax.export.export(density(ino.Spectral(lapack=False)))(1.0).call(1.0), direct(1.0))
