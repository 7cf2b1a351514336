"""Gradient flow, against the matrix exponential and against finite operators that are trained."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mesh_reference import square
from problems import GRID, NEW, F, U, close, joint
from scipy import linalg, stats
from test_conformance import DOMAINS

import numpyro_ino as ino
from numpyro_ino import Bias, Erf, FourierConv, Grid, Linear
from numpyro_ino.distributions import query

STATIONARY = FourierConv(2, 0.1) + Bias(0.1) >> Erf() >> Linear()
GENERAL = Linear() + Bias(0.1) >> Erf() >> FourierConv(1, 0.2) + Linear()
POOLED = ino.MaternPool(0.8, 1.5) + Bias(0.1) >> Erf() >> ino.MaternIntegral(0.8, 1.5)
NEUMANN = Grid(5, 1.0, boundary="neumann", points="both")


def by_exponential(kernel, f, u, new, grid):
    """For any time, the mean `(count, m, channels)` and each new function's covariance."""
    both, m = np.concatenate([f, new]), grid.size
    prior, tangent = (
        np.reshape(x.covariance(both, both, grid), (len(both) * m, -1))
        for x in (kernel, kernel.tangent())
    )
    loss = np.zeros((len(both), m))
    loss[: len(f), grid.free.ravel()] = 1 / grid.noise_factor[grid.free]
    targets = np.concatenate([u, 0 * u[: len(new)]]).reshape(len(prior), -1)

    def at(time):
        # All the outputs obey du/dt = −Θ diag(loss) (u − targets).
        step = linalg.expm(-time * tangent * loss.ravel())[len(f) * m :]
        covariance = (step @ prior @ step.T).reshape(len(new), m, len(new), m)
        return (-step @ targets).reshape(len(new), m, -1), np.einsum("jxjy->jxy", covariance)

    return at


@pytest.mark.parametrize(
    ("kernel", "grid", "blocks"),
    [
        (STATIONARY, Grid((5, 3), 1.0, boundary=("periodic", "neumann"), points="both"), "Modes"),
        (STATIONARY.equivariant(ino.Symmetry(flip=0)), Grid(6, 2.0), "ModeOrbits"),
        (GENERAL, NEUMANN, "Nodes"),
        (POOLED, square(3, fixed=np.arange(9) < 2), "Eigenvectors"),
        (POOLED.equivariant(ino.Symmetry(flip=0)), DOMAINS["mesh"], "Eigenvectors"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.slow(after=1)
def test_each_structure_solves_the_differential_equation(kernel, grid, blocks, rng):
    f, new, u = (rng.normal(size=(n, *grid.shape, 2)) for n in (3, 2, 3))
    flow, exact = ino.gradient_flow(kernel, f, u, grid), by_exponential(kernel, f, u, new, grid)
    assert type(flow._factor.basis).__name__ == blocks

    @given(st.just(0.0) | st.floats(1e-3, 300))
    def check(time):
        prediction, (mean, covariance) = flow.at(time).predict(new), exact(time)
        np.testing.assert_allclose(np.reshape(prediction.mean, mean.shape), mean, atol=1e-8)
        close(np.reshape(prediction.variance, mean.shape)[..., 1], np.einsum("jxx->jx", covariance))

    check()
    (mean, covariance), free = exact(2.0), grid.free.ravel()
    errors = (0.1 * new.reshape(mean.shape) - mean)[:, free].mT
    normals = [stats.multivariate_normal(cov=x[free][:, free]) for x in covariance]
    expected = [normal.logpdf(x).sum() for normal, x in zip(normals, errors, strict=True)]
    close(flow.at(2.0).predict(new).log_prob(0.1 * new), np.array(expected), 1e-6)


def test_at_convergence_it_interpolates_and_is_no_posterior():
    flow = ino.gradient_flow(STATIONARY, F, U, GRID)
    fitted, prediction = flow.predict(F[:3]), flow.predict(NEW)
    close(fitted.mean, U[:3])
    assert np.max(np.asarray(fitted.std)) < 1e-6
    (mean, tangent), (_, ordinary) = (
        joint(x, F, U, NEW, 0) for x in (STATIONARY.tangent(), STATIONARY)
    )
    close(np.ravel(prediction.mean), mean)
    assert (np.diag(ordinary) < np.ravel(prediction.variance)).all()
    assert not np.allclose(np.ravel(prediction.variance), np.diag(tangent), rtol=0.2)


def test_a_singular_tangent_kernel_gives_least_squares_of_least_norm():
    """The inputs repeat, and a band-limited layer never learns the higher frequencies."""
    kernel, f = FourierConv(1), F[[0, 1, 2, 0, 1, 2]]
    flow = ino.gradient_flow(kernel, f, U, GRID)
    gram, cross = (np.reshape(kernel.covariance(x, f, GRID), (-1, f.size)) for x in (f, NEW))
    expected = cross @ np.linalg.pinv(gram, 1e-10) @ U.ravel()
    for each in (flow, flow.at(1e30)):
        close(np.ravel(each.predict(NEW).mean), expected)
    close(flow.critical_learning_rate, 2 / np.linalg.eigvalsh(gram)[-1])


@pytest.mark.slow
def test_wide_operators_follow_it_under_gradient_descent():
    f, u, new, grid, steps = F[:2, :5], 2 * U[:2, :5], NEW[:2, :5], NEUMANN, 40
    flow = ino.gradient_flow(GENERAL, f, u, grid)
    rate = 0.1 * float(flow.critical_learning_rate)

    def loss(operator):
        return jnp.sum((operator(f) - u) ** 2 / grid.noise_factor) / 2

    def descend(_, operator):
        return jax.tree.map(lambda x, slope: x - rate * slope, operator, jax.grad(loss)(operator))

    def trained(key):
        operator = ino.FiniteNO(GENERAL, grid, 128, parameterization="ntk", key=key)
        return jax.lax.fori_loop(0, steps, descend, operator)(new)[0]

    keys = jax.random.split(jax.random.key(0, impl="rbg"), 200)
    draws = np.asarray(jax.jit(lambda: jax.lax.map(trained, keys))())

    def errors(time):
        mean, std = np.array([(x := flow.at(time).predict(new[0])).mean, x.std])
        return np.abs((draws.mean(0) - mean) / std).max(), std

    error, std = errors(rate * steps)
    assert error < 0.25 < min(errors(x * rate * steps)[0] for x in (0.5, 2))
    np.testing.assert_allclose(draws.std(0), std, rtol=0.2)


def test_scalar_outputs_and_new_inputs_in_chunks(monkeypatch):
    kernel = ino.MaternPool(0.5, 1.5) >> Erf() >> Linear()
    flow = ino.gradient_flow(kernel, F, U[:, 0], None, input_grid=GRID)
    monkeypatch.setattr(query, "_CHUNK_ENTRIES", 4)
    close(flow.predict(F).mean, U[:, 0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"time": -1}, ValueError, "zero or more"),
        ({"time": np.nan}, ValueError, "zero or more"),
        ({"time": [1, 2]}, ValueError, "one number"),
        ({"kernel": STATIONARY.tangent()}, ValueError, "tangent kernel already"),
        ({"kernel": Erf}, TypeError, "built from layers"),
        ({"outputs": U[:3]}, ValueError, "6 input functions but 3"),
        ({"outputs": U[:, :5]}, ValueError, "outputs has shape"),
        ({"outputs": np.where(U > 1, np.nan, U)}, ValueError, "Fill the gaps"),
        ({"grid": 8}, TypeError, "Grid or a Mesh"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        ino.gradient_flow(
            **{"kernel": STATIONARY, "inputs": F, "outputs": U, "grid": GRID} | change
        )


def test_a_job_too_large_is_refused_before_it_starts():
    f = np.zeros((2000, 500))
    with pytest.raises(MemoryError, match="stationary kernel"):
        ino.gradient_flow(GENERAL, f, f, Grid(500))
