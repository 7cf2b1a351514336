"""Work follows JAX's default device. An accelerator is only pretended here."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import numpyro_ino as ino
from numpyro_ino import device
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.search import Problem

ON_THE_SECOND = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
import numpyro_ino as ino
from numpyro_ino.device import default_device
from numpyro_ino.workers import Workers

f, second = np.random.default_rng(0).normal(size=(6, 8)), jax.devices()[1]
with jax.default_device(second), jax.enable_x64(True):
    options = {"prior": "stationary", "num_warmup": 2, "num_samples": 2}
    posterior = ino.fit(f, np.tanh(f), ino.Grid(8), **options)
    assert posterior.predict(f).mean.devices() == {second}
    assert all(x.devices() == {second} for x in jax.live_arrays())
    assert Workers(1).submit(default_device).result() == second
"""


@pytest.mark.slow
def test_a_fit_keeps_to_the_default_device():
    result = subprocess.run([sys.executable, "-c", ON_THE_SECOND], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_an_accelerator_infers_from_more_functions(monkeypatch):
    f, u = np.random.default_rng(0).normal(size=(2, 300, 64))
    model = ino.priors.model(
        ino.priors.stationary, ino.TrainingData.from_arrays(f, u, ino.Grid(64))
    )
    problem = Problem.of(Bound.of(model, (), {}), None, 0)
    on_cpu = problem.within(7e8).plan.functions
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    assert problem.within(7e8).plan.functions > 2 * on_cpu


def test_plain_jax_takes_little_more_memory_than_the_packed_blocks():
    count, points = 400, 128
    kernel = ino.MaternConv(1.0, 1.5) >> ino.Erf() >> ino.Linear()
    options = {"grid": ino.Grid(points), "noise": 0.1, "solver": ino.Spectral(lapack=False)}
    gradient = jax.grad(lambda kernel, f: ino.InfiniteNO(kernel, f, **options).log_prob(f))
    program = jax.jit(gradient).lower(kernel, jax.ShapeDtypeStruct((count, points), float))
    assert program.compile().memory_analysis().temp_size_in_bytes < 5 * 4 * count**2 * points


def test_plain_jax_in_overlapping_parts_agrees_with_lapack():
    f, u = np.random.default_rng(0).normal(size=(2, 110, 20))  # 11 blocks, in three parts of four

    def density(theta, lapack):
        kernel = ino.MaternConv(theta[0], 1.5) >> ino.Erf() >> ino.Linear()
        options = {"noise": theta[1], "loc": theta[2], "solver": ino.Spectral(lapack=lapack)}
        return ino.InfiniteNO(kernel, f, ino.Grid(20), **options).log_prob(u)

    both = jax.jit(
        lambda *x: jax.numpy.append(jax.grad(density)(*x), density(*x)), static_argnums=1
    )
    theta = np.array([1.0, 0.5, 0.1])
    np.testing.assert_allclose(both(theta, False), both(theta, True), rtol=1e-9)
