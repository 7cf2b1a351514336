"""A posterior of models with other transforms, with closures, and with operators in a plate."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from problems import GRID, NEW, F, U, close, joint, kernel
from scipy import stats

import numpyro_ino as ino

DRAWS = np.array([0.4, 0.7])


def posterior_of(operator, outputs, **options):
    def model():
        numpyro.sample("u", operator(numpyro.sample("a", dist.LogNormal())), obs=outputs)

    return ino.Posterior.from_samples(model, {"a": DRAWS}, **{"calibrate": False} | options)


def through(*steps):
    return dist.TransformedDistribution(ino.InfiniteNO(kernel(), F, GRID, noise=0.3), list(steps))


def box_cox(power):
    return [
        transforms.AffineTransform(1.0, power / 20),
        transforms.PowerTransform(1 / power),
        transforms.AffineTransform(power, 2.0),
    ]


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("inferred", [False, True])
def test_any_increasing_transform_gives_numpyros_density(inferred, rng, tmp_path):
    powers = DRAWS if inferred else [0.5]
    outputs = np.asarray(transforms.ComposeTransform(box_cox(0.5))(U))
    posterior_of(lambda a: through(*box_cox(a if inferred else 0.5)), outputs).save(tmp_path / "a")
    prediction, densities, samples = ino.load(tmp_path / "a").predict(NEW[0]), [], []
    for chain in (transforms.ComposeTransform(box_cox(x)) for x in powers):
        mean, covariance = joint(kernel(), F, np.asarray(chain.inv(outputs)), NEW[:1], 0.3)
        expected = dist.TransformedDistribution(dist.MultivariateNormal(mean, covariance), chain)
        densities.append(expected.log_prob(outputs[0]))
        samples.append(chain(rng.multivariate_normal(mean, covariance, 100_000)))
    density = jax.nn.logsumexp(np.array(densities)) - np.log(len(powers))
    close(prediction.log_prob(outputs[0]), density, 1e-3)
    samples = np.concatenate(samples)
    close(prediction.mean, samples.mean(0), 2e-3)
    close(prediction.interval(0.9), tuple(np.quantile(samples, [0.05, 0.95], 0)), 1e-3)


@pytest.mark.slow
def test_an_inferred_transform_is_sampled_calibrated_and_updated():
    def model(f, u):
        shift = numpyro.sample("shift", dist.Uniform(-1, 3))
        operator = ino.InfiniteNO(kernel(), f, GRID, noise=0.3)
        steps = [transforms.ExpTransform(), transforms.AffineTransform(shift, 1.0)]
        numpyro.sample("u", dist.TransformedDistribution(operator, steps), obs=u)

    f = np.random.default_rng(0).normal(size=(60, 8))
    u = 3 + np.exp(ino.InfiniteNO(kernel(), f, GRID, noise=0.3).sample(jax.random.key(0)))
    posterior = ino.infer(model, f[:20], u[:20], progress=False)
    assert abs(posterior.samples["shift"].mean() - 3) < 0.1
    assert np.isfinite(posterior.idata.log_likelihood["u"]).all()
    lower, upper = posterior.update(f[20:30], u[20:30]).predict(f[30:]).interval(0.9)
    assert 0.8 < np.mean((lower < u[30:]) & (u[30:] < upper)) < 0.98
    with pytest.raises(ValueError, match="only the draws that predict"):
        posterior.kernel(1)


OPAQUE = {
    "decreasing": lambda a, f: [transforms.ExpTransform(), transforms.PowerTransform(-1.0)],
    "mixing": lambda a, f: [transforms.OrderedTransform()],
    "negative at one draw": lambda a, f: [transforms.AffineTransform(0.0, 0.6 - a)],
    "by function": lambda a, f: [transforms.ExpTransform(), transforms.AffineTransform(f, a)],
    "in a plate": lambda a, f: [transforms.AffineTransform(np.array([1.0, 5.0])[:, None, None], a)],
}


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", OPAQUE)
def test_any_other_transform_leaves_the_operator_latent(name, tmp_path):
    steps, plate = OPAQUE[name], (2,) * (name == "in a plate")

    def model(f, u=None):
        a = numpyro.sample("a", dist.LogNormal())
        operator = ino.InfiniteNO(kernel(), f, GRID, noise=0.3).expand(plate)
        numpyro.sample("u", dist.TransformedDistribution(operator, steps(a, f)), obs=u)

    outputs = transforms.ComposeTransform(steps(DRAWS[0], F))(np.broadcast_to(U, plate + U.shape))
    site = {"site": "u[1]"} if plate else {}
    with pytest.warns(UserWarning, match="predict_sites"), numpyro.validation_enabled(False):
        ino.Posterior.from_samples(model, {"a": DRAWS}, F, outputs, **site).save(tmp_path / "a.nc")
    posterior = ino.load(tmp_path / "a.nc")
    own = [transforms.ComposeTransform(steps(a, F)).inv(outputs) for a in DRAWS]
    each = [joint(kernel(), F, np.asarray(x[1] if plate else x), NEW[:1], 0.3) for x in own]
    close(posterior.predict(NEW[0]).mean, np.mean([x[0] for x in each], 0))
    assert "a" in posterior.summary().index

    sample = jax.vmap(lambda key: posterior.predict_sites(model, key, NEW[:1])["u"][0])
    samples = sample(jax.random.split(jax.random.key(0), 600))
    before = transforms.ComposeTransform(steps(DRAWS[0], NEW[:1])).inv(samples)
    before = np.asarray(before[:, 1, 0] if plate else before[:, 0])
    np.testing.assert_allclose(before.mean(0), each[0][0], atol=0.15)
    np.testing.assert_allclose(before.var(0), np.diag(each[0][1]), rtol=0.25)


def test_a_transform_may_shift_each_function():
    def shifted(a):
        return through(transforms.AffineTransform(a * F, 2.0))

    def inside(a):
        operator = ino.InfiniteNO(kernel(), F, GRID, noise=0.3, loc=a * F / 2)
        return dist.TransformedDistribution(operator, transforms.AffineTransform(0.0, 2.0))

    ours, theirs = posterior_of(shifted, U), posterior_of(inside, U)
    close(ours.cross_validate().mean, theirs.cross_validate().mean)
    ours = ours.update(NEW[:1], U[:1], loc=lambda s: s["a"] * NEW[:1])
    theirs = theirs.update(NEW[:1], U[:1], loc=lambda s: s["a"] * NEW[:1] / 2)
    close(ours.predict(NEW, loc=NEW).interval(), theirs.predict(NEW, loc=NEW / 2).interval())
    with pytest.raises(ValueError, match="loc varied by function"):
        ours.predict(NEW)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    "layers",
    [
        lambda a: ino.Linear() >> ino.Activation(lambda x: jnp.tanh(a * x)) >> ino.Linear(),
        lambda a: ino.KernelIntegral(
            lambda z1, x1, z2, x2: jnp.exp(a * (jnp.cos(z1 - z2) + jnp.cos(x1 - x2)).sum())
        ),
    ],
)
def test_a_layers_function_may_close_over_a_draw(layers):
    posterior = posterior_of(lambda a: ino.InfiniteNO(layers(a), F, GRID, noise=0.3), U)
    means = [joint(layers(a), F, U, NEW[:1], 0.3)[0] for a in DRAWS]
    close(posterior.predict(NEW[0]).mean, np.mean(means, 0))


@pytest.mark.parametrize("stacked", [False, True])
def test_one_operator_of_a_plate_is_chosen_by_its_index(stacked):
    def operators(a):
        def one(factor):
            return ino.InfiniteNO(kernel(), F, GRID, noise=factor * a)

        return jax.vmap(one)(jnp.array([1.0, 2.0])) if stacked else one(2.0).expand([2])

    with pytest.raises(ValueError, match=r"\['u\[0\]', 'u\[1\]'\]: pass one"):
        posterior_of(operators, np.stack([F, U]))
    prediction = posterior_of(operators, np.stack([F, U]), site="u[1]").predict(NEW[0])
    each = [stats.multivariate_normal(*joint(kernel(), F, U, NEW[:1], 2 * a)) for a in DRAWS]
    close(prediction.log_prob(U[0]), np.log(np.mean([x.pdf(U[0]) for x in each])))
