"""The public priors, `Kernel.normalized`, and `parameters` and `slope` in one's own model."""

import jax
import numpy as np
import numpyro
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from problems import GRID, NEW, F, U, close, joint, kernel

import numpyro_ino as ino

P = np.random.default_rng(2).normal(size=(9, 2))
ON_GRIDS = "stationary", "linear", "position", "local", "deep", "residual", "filter", "pooled"


def mean_variance(prior, f, grid):
    return np.einsum("ixix->ix", prior.covariance(f, f, grid))[:, grid.free].mean()


@given(st.floats(1e-3, 1e3), st.floats(1e-2, 1e2), st.sampled_from(["periodic", "dirichlet"]))
def test_a_normalized_kernel_has_the_variance_that_is_asked_for(size, variance, boundary):
    grid = ino.Grid(8, 365.0, boundary=boundary)
    prior = (ino.MaternConv(30.0, 1.5) + ino.Bias()).normalized(size * F, grid, variance)
    close(mean_variance(prior, size * F, grid), variance)


def test_the_factor_stays_fixed_and_is_no_layer_with_weights():
    plain = ino.FourierConv(2) + ino.Linear()
    factor = 3 / mean_variance(plain, F, GRID)
    ours = plain.normalized(F, GRID, 3.0) >> ino.Erf() >> ino.Linear()
    theirs = ino.FourierConv(2, factor) + ino.Linear(factor) >> ino.Erf() >> ino.Linear()
    for a, b in ((ours, theirs), (ours.tangent(), theirs.tangent())):
        close(a.covariance(5 * NEW, F, GRID), b.covariance(5 * NEW, F, GRID))
    finite = ino.FiniteNO(
        kernel().normalized(F, GRID, 4.0), GRID, 256, key=jax.random.key(0), out_channels=64
    )
    close(np.mean(finite(F) ** 2), 4.0, 0.3)
    mirrored = kernel().equivariant(ino.Symmetry(flip=0)).normalized(F, GRID)
    close(mean_variance(mirrored, F, GRID), 1.0)
    with pytest.raises(ValueError, match="no factor"):
        plain.normalized(0 * F, GRID)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", [*ON_GRIDS, "metric", "integral"])
def test_no_prior_has_units(name):
    def density(length, size, scale):
        grid, prior = ino.Grid(8, length, boundary="open"), getattr(ino.priors, name)
        return handlers.seed(prior, 3)(size * F, grid, scale=scale).log_prob(scale * U)

    plain, other = (
        jax.jit(density, static_argnums=0)(*x) for x in ((1.0, 1.0, 1.0), (365.0, 1e4, 1e-3))
    )
    close(other + U.size * np.log(1e-3), plain, 1e-6)
    assert isinstance(handlers.seed(getattr(ino.priors, f"{name}_kernel"), 0)(F, GRID), ino.Kernel)


def test_a_prior_names_data_and_options_that_do_not_suit_it():
    for call, error, message in (
        (lambda: ino.priors.graph(F, GRID), ValueError, "on a Mesh"),
        (lambda: ino.priors.stationary(F, None, input_grid=GRID), ValueError, "not on the domain"),
        (lambda: ino.priors.filter(None, GRID, parameters=P), ValueError, "needs input functions"),
        (lambda: ino.priors.linear(F, GRID, scale=np.ones(2)), ValueError, "one number"),
        (lambda: ino.priors.linear(F, GRID, nosie=1), TypeError, "no option 'nosie'"),
    ):
        with pytest.raises(error, match=message):
            handlers.seed(call, 0)()


def as_channels(f, parameters):
    return np.concatenate([f[..., None], parameters[:, None] * np.ones((8, 1))], -1)


def test_parameters_are_constant_channels_that_are_matched_by_name():
    table = pandas.DataFrame(P, columns=["viscosity", "time"])

    def model(f, parameters, u):
        numpyro.sample(
            "u", ino.InfiniteNO(kernel(), f, GRID, parameters=parameters, noise=0.3), obs=u
        )

    mean, covariance = joint(kernel(), as_channels(F, P[:6]), U, as_channels(NEW, P[6:]), 0.3)
    posterior = ino.Posterior.from_samples(model, {}, F[:4], table[:4], U[:4], calibrate=False)
    posterior = posterior.update(F[4:], U[4:], parameters=table[4:6])
    conditioned = ino.InfiniteNO(kernel(), F, GRID, parameters=table[:6], noise=0.3).condition(U)
    for prediction in (
        posterior.predict(NEW, parameters=table[6:][["time", "viscosity"]]),
        conditioned.predict(NEW, parameters=table[6:]),
    ):
        close(
            (prediction.mean.ravel(), prediction.variance.ravel()),
            (mean, np.diag(covariance)),
            1e-7,
        )
    with pytest.raises(ValueError, match="pass parameters="):
        posterior.predict(NEW)
    with pytest.raises(ValueError, match="same order"):
        conditioned.predict(NEW, parameters=table[6:][["time", "viscosity"]])


def test_parameters_serve_alone_and_no_symmetry_changes_them():
    alone = ino.InfiniteNO(kernel(), None, GRID, parameters=P[:6], noise=0.3)
    close(
        alone.log_prob(U),
        ino.InfiniteNO(kernel(), as_channels(F, P[:6])[..., 1:], GRID, noise=0.3).log_prob(U),
    )
    assert alone.condition(U).predict(parameters=P[6]).mean.shape == (8,)
    odd = kernel().equivariant(ino.Symmetry(inputs=-1, outputs=-1))
    predict = ino.InfiniteNO(odd, F, GRID, parameters=P[:6], noise=0.3).condition(U).predict
    close(predict(-NEW, parameters=P[6:]).mean, -predict(NEW, parameters=P[6:]).mean)


def test_a_slope_is_a_mean_that_follows_new_inputs_too():
    sloped = ino.InfiniteNO(kernel(), F, GRID, noise=0.3, slope=0.7, loc=2.0)
    plain = ino.InfiniteNO(kernel(), F, GRID, noise=0.3, loc=2 + 0.7 * F)
    close((sloped.log_prob(U), sloped.mean), (plain.log_prob(U), plain.mean))
    close(
        sloped.condition(U).predict(NEW).mean,
        plain.condition(U).predict(NEW, loc=2 + 0.7 * NEW).mean,
    )
    with pytest.raises(ValueError, match="does not broadcast"):
        ino.InfiniteNO(kernel(), F, GRID, slope=np.ones(3))
