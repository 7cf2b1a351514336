"""The callbacks into LAPACK: Ctrl-C, other builds of SciPy, and exporting without them."""

import ctypes
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy
import threadpoolctl
from problems import GRID, NEW, F, U, close, kernel, smooth_pairs

import numpyro_ino as ino
from numpyro_ino import blas, linalg
from numpyro_ino.linalg.lapack import routines, threads


@pytest.fixture
def scipy_built_with(monkeypatch):
    """Pretend that SciPy records this about its BLAS."""

    def forget():
        routines._integer_type.cache_clear()
        blas._thread_control.cache_clear()

    def pretend(blas):
        monkeypatch.setattr(
            "scipy.show_config", lambda mode: {"Build Dependencies": {"blas": blas}}
        )
        forget()

    yield pretend
    forget()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_stops_a_job_and_the_process_keeps_its_own_handler():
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
    monkeypatch.setattr(blas, "_THREAD_CONTROLS", ())
    monkeypatch.setattr(threads, "_pool", threads._pool.__wrapped__)
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", limit)
    together, workers = threading.Barrier(expected, timeout=30), set()

    def work(_):
        workers.add(threading.get_ident())
        together.wait()

    threads.in_chunks(work, 6, 400, 400)
    assert len(workers) == expected


@pytest.mark.skipif(not Path(scipy.__path__[0] + ".libs").exists(), reason="needs SciPy's wheel")
def test_blas_is_found_beside_a_module_that_exports_none_of_it(scipy_built_with, monkeypatch):
    """As on Windows."""
    scipy_built_with({"name": "openblas"})
    monkeypatch.setattr(blas.cython_lapack, "__file__", np.random.mtrand.__file__)
    with threadpoolctl.threadpool_limits(3, "blas"), blas.single_threaded_blas() as count:
        assert count == 3


def test_a_program_can_be_exported_without_lapack():
    def density(solver):
        def log_prob(variance):
            return ino.InfiniteNO(kernel(variance), F, GRID, noise=0.1, solver=solver).log_prob(U)

        return jax.jit(log_prob)

    direct = density(ino.Spectral())
    with pytest.raises(NotImplementedError, match="callback"):
        jax.export.export(direct)(1.0)
    close(jax.export.export(density(ino.Spectral(lapack=False)))(1.0).call(1.0), direct(1.0))


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("kind", [ino.Spectral, ino.Dense, ino.Inducing])
def test_a_small_job_has_no_callback_and_the_same_results(kind, monkeypatch):
    def results(variance):
        prior = ino.InfiniteNO(kernel(variance), F, GRID, noise=0.1, solver=kind())
        return prior.log_prob(U), prior.condition(U).predict(NEW).std

    def program():
        return jax.jit(jax.vmap(jax.value_and_grad(results, has_aux=True)))

    variances = np.array([0.5, 2.0])
    expected = program()(variances)
    with monkeypatch.context() as patch:
        patch.setattr(linalg, "_WORTH_A_CALLBACK", np.inf)
        jax.clear_caches()
        exported = jax.export.export(program())(variances)
    jax.clear_caches()
    close(exported.call(variances), expected, 1e-7)


def summaries(predict, new):
    prediction = predict(new)
    projected = prediction.project(np.ones((1, GRID.size)))
    drawn = prediction.sample(jax.random.key(0))
    return prediction.interval(), prediction.log_prob(new), projected.variance, drawn


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ino.Spectral, ino.Kronecker, ino.Dense, ino.Inducing])
def test_so_can_a_prediction_after_gaps(kind):
    prior = ino.MaternIntegral(0.5, 1.5) if kind is ino.Kronecker else kernel()
    options = {"noise": 0.1, "observed": np.abs(U) < 1.5, "solver": kind(lapack=False)}

    @jax.jit
    def run(new):
        return summaries(ino.InfiniteNO(prior, F, GRID, **options).condition(U).predict, new)

    close(jax.export.export(run)(NEW).call(NEW), run(NEW))


@pytest.mark.slow
def test_so_can_a_surrogate_that_fills_its_inputs():
    f, u, grid = smooth_pairs(points=GRID.size)
    options = {"prior": "stationary", "method": "map", "solver": ino.Spectral(lapack=False)}
    posterior, new = ino.fit(f[3:], u[3:], grid, progress=False, **options), f[:3].copy()
    new[1, 2:4] = np.nan
    exported = jax.export.export(jax.jit(lambda x: posterior.predict(x).interval()))(new)
    close(exported.call(new), posterior.predict(new).interval())


def test_a_pickled_predictor_takes_the_route_of_its_new_device(monkeypatch):
    conditioned = ino.InfiniteNO(kernel(), F, GRID, noise=0.1).condition(U)
    expected, stored = conditioned.predict(NEW).std, pickle.dumps(conditioned)
    monkeypatch.setattr(ino.linalg, "on_cpu", lambda: False)
    jax.clear_caches()  # as another device would
    exported = jax.export.export(jax.jit(lambda x: pickle.loads(stored).predict(x).std))(NEW)
    jax.clear_caches()
    close(exported.call(NEW), expected)


@pytest.mark.parametrize("kind", [float, complex])
@pytest.mark.parametrize("order", [1, 64, 65, 150])
def test_a_factor_is_inverted_by_halves(kind, order, rng):
    values = rng.normal(size=(2, order, 2 * order, 2)) @ [1, 1j if kind is complex else 0]
    matrices = values @ values.conj().swapaxes(1, 2)
    factors = np.linalg.cholesky(matrices)
    routines.invert(factors)
    close(factors, np.tril(np.linalg.inv(matrices)))
