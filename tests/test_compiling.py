"""What is compiled, and when: small jobs, second fits, updates, and new numbers of inputs."""

import contextlib
from dataclasses import replace

import jax
import numpy as np
import numpyro
import pytest

import numpyro_ino as ino
from numpyro_ino import compiling
from numpyro_ino.distributions.query import _fixed_tile

RNG = np.random.default_rng(0)
GRID, WALLS = ino.Grid(6), ino.Grid(6, boundary="dirichlet")
F, U = RNG.normal(size=(2, 30, 6))
STATIONARY = ino.MaternConv(1.0, 1.5) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()
LOCAL = ino.LocalConv(1.0, 1.0, 1.5) >> ino.Erf() >> ino.Linear()
INTEGRAL = ino.MaternPool(1.0, 1.5) >> ino.Erf() >> ino.MaternIntegral(1.0, 1.5)
LINE = np.linspace(0, 5, 6)
LAND, GAP = np.ones((2, 30, 6), bool)
LAND[:, 2] = GAP[1, 3] = False


@contextlib.contextmanager
def compiled():
    """The names of the programs that are compiled meanwhile."""
    names = []

    def listen(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_both_forms_of_a_program_agree_and_nest():
    program = compiling.Program(lambda x: jax.numpy.sin(x) @ x)
    small, large = program.for_work(0), program.for_work(np.inf)
    with compiled() as names:
        np.testing.assert_allclose([small(F[0]), large(F[0])], np.sin(F[0]) @ F[0])
    assert len(names) == 2
    slope = jax.jit(jax.grad(lambda x: program.for_work(0)(x)))(F[0])
    np.testing.assert_allclose(slope, np.sin(F[0]) + F[0] * np.cos(F[0]))


@pytest.mark.parametrize(
    ("kernel", "grid", "observed", "options"),
    [
        (STATIONARY, GRID, None, {"residual": ino.Residual(1.0, 1.5, 0.1)}),
        (STATIONARY, WALLS, LAND & GAP, {}),
        (STATIONARY.equivariant(ino.Symmetry(flip=0)), GRID, None, {}),
        (LOCAL, GRID, None, {}),
        (LOCAL, GRID, GAP, {"solver": ino.Inducing(count=12)}),
        (INTEGRAL, GRID, LAND & GAP, {"solver": "kronecker"}),
        (INTEGRAL, ino.Mesh(LINE, eigenpairs=3), None, {"solver": "kronecker"}),
    ],
    ids=["spectral", "gaps", "equivariant", "dense", "inducing", "kronecker", "truncated"],
)
@pytest.mark.slow(after=1)
def test_updates_compile_nothing_and_match_conditioning_afresh(kernel, grid, observed, options):
    def model(count):
        mask = None if observed is None else observed[:count]
        operator = ino.InfiniteNO(kernel, F[:count], grid, noise=0.1, observed=mask, **options)
        numpyro.sample("u", operator, obs=U[:count] * grid.free)

    def grown(posterior, rows):
        outputs = U[rows] * grid.free
        outputs = outputs if observed is None else np.where(observed[rows], outputs, np.nan)
        return posterior.update(F[rows], outputs)

    first = grown(ino.Posterior.from_samples(model, {}, 4, calibrate=False), slice(4, 5))
    first.predict(F[20:]).interval(), first.predict(F[20:]).std
    with compiled() as names:
        second = grown(first, slice(5, 8))
        ours = second.predict(F[23:])
        ours.interval(), ours.std
    assert not names
    afresh = replace(second, predictor=replace(second.predictor, growing=False)).predict(F[23:])
    np.testing.assert_allclose(ours.mean, afresh.mean, atol=1e-9)
    np.testing.assert_allclose(ours.std, afresh.std, atol=1e-9)


@pytest.mark.slow
def test_a_quick_fit_is_the_mode_of_few_priors_and_a_second_compiles_nothing(capsys):
    outputs = np.tanh(F) + 0.3 * U

    def job(count):
        posterior = ino.fit(F[:20], outputs[:20], GRID, effort="quick")
        prediction = posterior.predict(F[20:count])
        return posterior, prediction.mean, prediction.interval()

    posterior, mean, _ = job(30)
    assert capsys.readouterr().err.startswith("Fitting 20 runs")
    assert (posterior.method, posterior.symmetries) == ("map", [])
    assert set(posterior.scores) == {"metric", "stationary", "residual", "mean"}
    assert np.mean((mean - outputs[20:]) ** 2) < 0.5 * outputs.var()
    with compiled() as names:
        _, again, _ = job(23)
    assert not names
    np.testing.assert_array_equal(again, mean[:3])


def test_a_kernels_covariance_can_be_an_argument_of_jit():
    passed = jax.jit(lambda covariance: covariance(F[:2], F[:2], GRID))(STATIONARY.covariance)
    np.testing.assert_allclose(passed, ino.Kernel.covariance(STATIONARY, F[:2], F[:2], GRID))


def test_large_factors_are_read_in_fewer_tiles():
    def tile(count, entries):
        return _fixed_tile(count, most=16, work=4e8, factors=[np.broadcast_to(0.0, entries)])

    assert tile(1, 10**3) == tile(32, 10**3) < 16
    assert tile(1, 10**9) == tile(32, 10**9) == 16
