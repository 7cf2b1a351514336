"""What NumPyro asks of any distribution: shapes, plates, masks and `scan`."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from problems import GRID, NEW, F, U, close, kernel, model

import numpyro_ino as ino
from numpyro_ino.kernels.base import Chain

KEY = jax.random.key(0)
SAMPLES = {"variance": np.array([0.3, 3.0]), "noise": np.array([0.1, 0.4])}


def prior(variance=1.0, **options):
    return ino.InfiniteNO(kernel(variance), F, GRID, noise=0.1, **options)


@pytest.fixture(scope="module")
def posterior():
    return ino.Posterior.from_samples(model, SAMPLES, F, U)


def density(fn):
    return log_density(fn, (), {}, {})[0]


@pytest.mark.parametrize("kind", ["prior", "stack", "replicates", "prediction", "predictions"])
@pytest.mark.slow(after=2)
def test_a_batch_is_scored_member_by_member(kind, posterior):
    variances, inputs = np.array([0.5, 2.0]), np.stack([NEW, -NEW])
    distribution, members = {
        "prior": lambda: (prior(), [prior()]),
        "stack": lambda: (jax.vmap(prior)(variances), map(prior, variances)),
        "replicates": lambda: (prior().expand((2,)), [prior()] * 2),
        "prediction": lambda: (posterior.predict(NEW), map(posterior.predict, NEW)),
        "predictions": lambda: (
            jax.vmap(posterior.predict)(inputs),
            map(posterior.predict, inputs.reshape(6, 8)),
        ),
    }[kind]()
    members, event = list(members), distribution.event_shape
    close(distribution.mean.ravel() + 1, np.ravel([each.mean for each in members]) + 1)
    close(distribution.variance.ravel(), np.ravel([each.variance for each in members]))
    assert jax.eval_shape(distribution.sample, KEY).shape == distribution.shape()
    draws = distribution.sample(KEY, (2, 1))
    assert draws.shape == (2, 1, *distribution.batch_shape, *event)
    pairs = zip(itertools.cycle(members), draws.reshape(-1, *event))
    expected = np.reshape([d.log_prob(x) for d, x in pairs], (2, 1, *distribution.batch_shape))
    close(distribution.log_prob(np.asarray(draws)), expected)
    close(jax.jit(type(distribution).log_prob)(distribution, draws), expected)
    assert distribution.support(draws).shape == expected.shape


def test_replicates_under_a_plate_and_a_mask_count_once_each():
    both = np.stack([U, -2 * U])
    each = np.array([prior().log_prob(u) for u in both])

    def replicated(mask):
        with numpyro.plate("replicate", 2), handlers.mask(mask=mask):
            numpyro.sample("u", prior(), obs=both)

    close(density(lambda: replicated(True)), each.sum())
    close(density(lambda: replicated(np.array([False, True]))), each[1])

    def scanned():
        def step(_, variance):
            with numpyro.plate("replicate", 2):
                return None, numpyro.sample("u", prior(variance), obs=variance * both)

        scan(step, None, np.array([1.0, 3.0]))

    close(density(scanned), each.sum() + sum(prior(3.0).log_prob(3 * u) for u in both))


@pytest.mark.parametrize("shape", [(6, 8), (6, 1), (6,), (8,)])
def test_a_mask_over_values_is_refused(shape, posterior):
    mask = np.ones(shape, bool)

    def masked(distribution, values):
        with handlers.mask(mask=mask):
            numpyro.sample("u", distribution, obs=values)

    for fn in (
        lambda: masked(prior(), U),
        lambda: masked(posterior.predict(F[0]), U[0]),
        handlers.seed(lambda: numpyro.sample("u", prior(), obs=U, obs_mask=mask), 0),
    ):
        with pytest.raises(ValueError, match="observed="):
            density(fn)


@pytest.mark.parametrize("convert", [bool, np.bool_, jnp.asarray])
def test_a_scalar_mask_switches_the_site(convert, posterior):
    def masked(on):
        return handlers.mask(model, mask=convert(on))

    def site(on):
        return handlers.mask(lambda: numpyro.sample("u", prior(), obs=U), mask=convert(on))

    close(density(site(True)), prior().log_prob(U))
    assert density(site(False)) == 0
    replayed = ino.Posterior.from_samples(masked(True), SAMPLES, F, U)
    close(replayed.predict(NEW).mean, posterior.predict(NEW).mean)
    with pytest.raises(ValueError, match="false mask"):
        ino.Posterior.from_samples(masked(False), SAMPLES, F, U)


def test_predictions_are_scored_and_drawn_inside_scan(posterior):
    def chain(states=None):
        def step(state, observed):
            state = numpyro.sample("state", posterior.predict(state), obs=observed)
            return state, state

        return scan(step, jnp.asarray(F[0]), states, length=3)[1]

    steps = zip([F[0], *NEW[:2]], NEW, strict=True)
    close(density(lambda: chain(NEW)), sum(posterior.predict(f).log_prob(u) for f, u in steps))
    assert jax.eval_shape(handlers.seed(chain, 0)).shape == (3, 8)


def test_pickles_keep_float64_where_jax_is_in_float32(posterior):
    prediction = posterior.predict(NEW)
    expected, saved = (prediction.mean, prediction.std), pickle.dumps((posterior, prediction))
    with jax.enable_x64(False):
        again, predicted = pickle.loads(saved)
        for each in (again.predict(NEW), predicted):
            close((each.mean, each.std), expected, 1e-12)


@pytest.mark.parametrize(
    "rest", [ino.Bias(), ino.Bias() + ino.Bias(), ino.Coordinates() >> ino.Linear()], ids=repr
)
def test_a_layer_that_discards_the_others_is_refused(rest):
    with pytest.raises(ValueError, match=r"use \+"):
        ino.FourierConv(2) >> rest
    assert (ino.FourierConv(2) + rest >> ino.Erf() >> ino.Linear() + rest).reads_input


def test_a_saved_kernel_that_discards_layers_opens(tmp_path):
    def discarding(f, u):
        layers = Chain((ino.FourierConv(2), ino.Bias(2.0)))
        numpyro.sample("u", ino.InfiniteNO(layers, f, GRID, noise=1.0), obs=u)

    ino.Posterior.from_samples(discarding, {"x": np.zeros(1)}, F, U).save(tmp_path / "bias.nc")
    close(ino.load(tmp_path / "bias.nc").predict(NEW).mean, np.full((3, 8), U.sum() / 48.5))


def test_the_inducing_solver_takes_coordinates_after_an_activation():
    position = ino.Coordinates() >> ino.Linear(0.5) + ino.FourierConv(1, 0.1)
    layers = ino.LocalConv(0.3, 0.2, np.inf) >> ino.Erf() >> ino.Linear() + position
    operators = (
        ino.InfiniteNO(layers, F, GRID, noise=0.1, solver=s) for s in ("inducing", "dense")
    )
    close(*(operator.log_prob(U) for operator in operators))


def test_warm_nuts_refuses_a_param_until_it_is_given_a_value():
    def with_param():
        numpyro.sample("x", numpyro.distributions.Normal(numpyro.param("centre", 1.0)))

    with pytest.raises(ValueError, match=r"'centre' would stay.*substitute"):
        ino.warm_nuts(with_param, starts=1)
    sampler = ino.warm_nuts(handlers.substitute(with_param, {"centre": 50.0}), starts=1)
    assert abs(sampler.init(KEY, 1, None, (), {}).z["x"] - 50) < 5
