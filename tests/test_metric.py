"""Products, the metric between whole inputs, and the learnt covariance between output points."""

import jax
import numpy as np
import numpyro
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mesh_reference import square
from numpyro import handlers
from problems import close, matches_normal
from scipy import stats
from scipy.spatial.distance import cdist

import numpyro_ino as ino
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.search import Problem

KEY, N, RESIDUAL, NOISE = jax.random.key(0), 9, 0.2, 0.05
P = np.random.default_rng(0).uniform(0.2, 3, (N + 3, 2))
LINE, RING = ino.Grid(7, 1.0, boundary="open"), ino.Grid(6, 1.0, points="both")
QUIET = {"method": "map", "progress": False}


def test_the_worked_values_of_a_product():
    x = (grid := ino.Grid(8)).coordinates[0]
    f = np.array([1 + np.cos(x), 0.5 + np.sin(x) + np.cos(2 * x) / 2 + np.cos(4 * x) / 4])
    kernel = (ino.MaternConv(0.8, 1.5) + ino.Bias(0.1)) * ino.FourierConv(2, 1 / 9) >> ino.Linear()
    c = np.asarray(kernel.covariance(f, f, grid))
    expected = [28.34669562, 2.00182728, 0]
    np.testing.assert_allclose(c[[1, 0, 0], [0, 1, 5], 1, [0, 0, 3]], expected, 0, 1e-8)
    assert str(eval(str(kernel), vars(ino))) == str(kernel)


@pytest.mark.parametrize("grid", [LINE, square(3)], ids=str)
@pytest.mark.parametrize("tangent", [False, True])
def test_a_pool_times_an_integral_stays_separable(grid, tangent, rng):
    (f, u), pool = rng.normal(size=(2, 4, grid.size)), ino.MaternPool(0.5, 1.5) + ino.Bias()
    kernel = pool * ino.MaternIntegral(0.4, 1.5) >> ino.Linear(2.0)
    kernel = kernel.tangent() if tangent else kernel
    fast, dense = (
        ino.InfiniteNO(kernel, f, grid, noise=0.1, solver=x) for x in ("kronecker", "dense")
    )
    close(fast.log_prob(u), dense.log_prob(u))


@given(st.floats(-1.5, 2), st.floats(0, 1), st.sampled_from([1.5, 2.5, np.inf]))
def test_a_metric_gives_matern_kernels_of_warped_and_whitened_inputs(exponent, whitening, nu):
    grid, rng = ino.Grid(5, boundary="dirichlet"), np.random.default_rng(0)
    f, p, weights = rng.normal(size=(7, 5)), P[:7] * [1, -1], np.array([0.7, 0.2])
    layer = ino.Metric(
        f[:4],
        grid,
        p[:4],
        variance=0.5,
        whitening=whitening,
        floor=0.2,
        weights=weights,
        exponents=exponent,
    )
    inputs = np.concatenate([f[..., None], p[:, None] * np.ones((5, 1))], -1)
    kernel = layer >> ino.Cos(nu) >> ino.MaternIntegral(1.0, 1.5)
    unit = (ino.Bias() >> ino.MaternIntegral(1.0, 1.5)).covariance(f, f, grid)[0, 2, 0, 2]

    centred = f - f[:4].mean(0)
    centred /= np.sqrt(np.mean(np.sum(centred[:4] ** 2, 1)))
    shares, vectors = np.linalg.eigh(centred[:4].T @ centred[:4] / 4)
    features = centred @ vectors * (shares + 0.04) ** (-whitening / 2)
    features *= np.sqrt(0.5 / np.mean(np.sum(features[:4] ** 2, 1)))
    warped = stats.boxcox(np.abs(p).ravel(), exponent).reshape(p.shape)
    both = np.c_[features, weights * warped / warped[:4].std(0)]
    ratios = np.abs(p) / np.abs(p[:4]).min(0), np.abs(p[:4]).max(0) / np.abs(p)
    usual = (np.minimum(*ratios) > 0.7).all(1)  # where the warp is not yet straight
    r = cdist(both, both)[usual][:, usual] * (1 if nu == np.inf else (2 * nu) ** 0.5)
    expected = np.exp(-(r**2) / 2) if nu == np.inf else (1 + r + (nu > 2) * r**2 / 3) * np.exp(-r)
    close(kernel.covariance(inputs[usual], inputs[usual], grid)[:, 2, :, 2] / unit, expected, 1e-7)


@given(st.floats(-4, 5))
def test_no_warp_throws_a_new_parameter_far_out(exponent):
    """Beyond the examples it rises, but at most three times as steeply as at their ends."""
    examples, new = np.linspace(1, 2, 2001), np.r_[-5, 0, 0.01, 0.5, 1, 1.0005, 1.9995, 2, 4, 1e4]
    kernel = ino.Metric(None, None, examples, exponents=exponent)
    warped = np.sign(new - 1.5) * ino.InfiniteNO(kernel, None, None, parameters=new).variance ** 0.5
    slopes = np.diff(warped) / np.diff(new)
    assert (slopes > 0).all()
    assert slopes[:4].max() < 3.01 * slopes[4]
    assert slopes[7:].max() < 3.01 * slopes[6]


def outputs_on(grid, channels=2):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(N, 3)) @ rng.normal(size=(3, grid.size * channels))
    values = (values + 0.3 * rng.normal(size=values.shape)).reshape(N, grid.size, channels)
    return np.asarray(grid.spread(values[:, grid.free]))


def posterior_of(grid, u, rows=slice(N), weights=1.0, **options):
    def model():
        kernel = ino.Metric(None, grid, P[:N], weights=weights) >> ino.Cos() >> ino.Linear()
        own = {"residual": ino.Residual(1.0, 0.5, RESIDUAL), "out_channels": u.shape[-1]}
        own |= {"parameters": P[rows], "noise": NOISE, "solver": "components"}
        numpyro.sample("u", ino.InfiniteNO(kernel, None, grid, **own), obs=u[rows])

    return ino.Posterior.from_samples(model, {}, calibrate=False, **options)


def by_hand(y, train, new, weights=1.0):
    """Kernel ridge regression of each column, which may have gaps, with its own amplitude."""
    points = weights * P / P[:N].std(0)
    g = np.exp(-cdist(points, points, "sqeuclidean") / 2)
    means, covariances = [], []
    for column in y.reshape(len(y), -1).T:
        seen = train[np.isfinite(column[train])]
        inverse = np.linalg.inv(g[seen][:, seen] + (RESIDUAL + NOISE**2) * np.eye(len(seen)))
        cross, amplitude = g[new][:, seen], column[seen] @ inverse @ column[seen] / len(seen)
        means.append(cross @ inverse @ column[seen])
        left = g[new][:, new] + RESIDUAL * np.eye(len(new)) - cross @ inverse @ cross.T
        covariances.append(amplitude * left + NOISE**2 * np.eye(len(new)))
    shape, covariances = (len(new), *y.shape[1:]), np.array(covariances)
    variance = np.einsum("xii->ix", covariances).reshape(shape)
    return np.transpose(means).reshape(shape), variance, covariances


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("grid", [RING, square(3)], ids=str)
@pytest.mark.slow(after=1)
def test_each_value_is_kernel_ridge_regression_with_its_own_amplitude(grid, gaps):
    u, new, labels = outputs_on(grid).copy(), np.arange(N, N + 3), np.array([*"aabcbdeff"])
    if gaps:
        u[-1, 1:3, 0] = u[-2, 2] = np.nan
    posterior = posterior_of(grid, u, slice(N - 2), groups=labels[:-2])
    posterior = posterior.update(None, u[-2:], parameters=P[N - 2 : N], groups=labels[-2:])
    prediction, (mean, variance, between) = (
        posterior.predict(parameters=P[N:]),
        by_hand(u, np.arange(N), new),
    )
    close((prediction.mean, prediction.variance), (mean, variance))
    contrast = np.array([1.0, -2, 0.5])
    close(prediction.contrast(contrast).variance.ravel(), between @ contrast @ contrast)
    assert matches_normal(prediction.sample(KEY, (4000,))[:, :, 2, 0], mean[:, 2, 0], between[4])

    held_out = posterior.cross_validate()
    for label in "abf":
        rows, others = np.flatnonzero(labels == label), np.flatnonzero(labels != label)
        seen, expected = np.isfinite(u[rows]), by_hand(u, others, rows)[:2]
        close(
            [x[rows][seen] for x in (held_out.mean, held_out.variance)], [x[seen] for x in expected]
        )


def test_the_covariance_between_values_is_the_whitened_outputs_with_a_white_share():
    u = outputs_on(LINE)
    posterior, rows = posterior_of(LINE, u), np.eye(14).reshape(14, 7, 2)
    prediction = posterior.predict(parameters=P[N:])
    points = P[:N] / P[:N].std(0)
    k = np.exp(-cdist(points, points, "sqeuclidean") / 2) + (RESIDUAL + NOISE**2) * np.eye(N)
    white = np.linalg.solve(np.linalg.cholesky(k), u.reshape(N, -1))

    def shrunk(rows, share):
        s = rows.T @ rows / len(rows)
        return (1 - share) * s + share * np.diag(np.mean(white**2, 0))

    def score(share):
        others = (shrunk(np.delete(white, i, 0), share) for i in range(N))
        return sum(
            stats.multivariate_normal.logpdf(x, cov=s) for x, s in zip(white, others, strict=True)
        )

    s = shrunk(white, max(np.logspace(-6, 0, 25), key=score))
    expected = (prediction.variance[0, 0, 0] - NOISE**2) / s[0, 0] * s + NOISE**2 * np.eye(14)
    close(prediction.project(rows, 0).covariance_matrix[0], expected)
    density = stats.multivariate_normal(prediction.mean[0].ravel(), expected).logpdf(u[0].ravel())
    close(prediction.log_prob(u[:3])[0], density)
    assert matches_normal(prediction.sample(KEY, (4000,))[:, 0], prediction.mean[0], expected)
    known = np.where(np.arange(7)[:, None] < 3, u[:3], np.nan)
    shift = expected[6:, :6] @ np.linalg.solve(
        expected[:6, :6], (u[0] - prediction.mean[0]).ravel()[:6]
    )
    close(
        posterior.predict(parameters=P[N:], known=known).mean[0, 3:].ravel(),
        prediction.mean[0, 3:].ravel() + shift,
    )


def test_each_channel_may_have_its_own_weights():
    u, weights = outputs_on(LINE), np.array([[1.0, 0.1], [0.2, 2.0]])
    prediction = posterior_of(LINE, u, weights=weights).predict(parameters=P[N:])
    for k, own in enumerate(weights):
        expected = by_hand(u[..., k], np.arange(N), np.arange(N, N + 3), own)[:2]
        close((prediction.mean[..., k], prediction.variance[..., k]), expected)


@pytest.mark.slow
def test_held_out_runs_are_not_seen_through_the_components(rng):
    """Outputs that are pure noise, on many more points than there are runs."""
    grid, p, u = ino.Grid(300), rng.uniform(size=(60, 2)), rng.normal(size=(60, 300))
    posterior = ino.fit(None, u[:30], grid, parameters=p[:30], prior="metric", **QUIET)
    held_out, new = posterior.cross_validate(), posterior.predict(parameters=p[30:])
    close(np.std(held_out.mean - u[:30]), np.std(new.mean - u[30:]), 0.03)
    close(held_out.log_prob(u[:30]).mean(), new.log_prob(u[30:]).mean(), 0.02)


@pytest.mark.parametrize("name", ["metric", "metric_by_channel"])
@pytest.mark.slow(after=1)
def test_the_compressed_likelihood_is_the_exact_one(name, rng):
    grid = ino.Grid(30, boundary="dirichlet")
    f, u = rng.normal(size=(2, 12, 30, 2)) * grid.free[:, None]
    data = ino.TrainingData.from_arrays(f, u, grid, parameters=P, screen=False)
    problem = Problem.of(
        Bound.of(ino.priors.model(getattr(ino.priors, name), data), (), {}), None, 0
    )
    position, cheap = problem.exact.prior_draws[0] / 4, problem.within(1e9)
    assert cheap.plan.solver.name == "components"
    close(cheap.potential(position), problem.exact(position), 1e-7)


def decays(rng, count=90):
    p, grid = np.exp(rng.uniform(-4, 0, (count, 3))), ino.Grid(24, 2.0, boundary="open")
    (t,) = grid.coordinates
    return p, np.sin(np.log(p[:, :1]) / 2 + t) * p[:, 1:2] ** 0.25, grid


@pytest.mark.slow
def test_fit_finds_logarithms_and_idle_parameters_and_keeps_them(rng, tmp_path):
    p, u, grid = decays(rng)
    posterior = ino.fit(None, u[:50], grid, parameters=p[:50], effort="quick", progress=False)
    assert (posterior.prior, posterior.solver.name) == ("metric", "components")
    assert abs(posterior.samples["exponents"][0, 0]) < 0.02
    assert posterior.samples["relevance"][0, 2] < 0.02 * posterior.samples["relevance"][0, 0]
    prediction = posterior.predict(parameters=p[50:])
    assert prediction.relative_error(u[50:]).mean() < 3e-4
    assert np.mean(np.abs(prediction.mean - u[50:]) < 1.645 * prediction.std) > 0.8

    alone = stats.norm.logpdf(u[50:], prediction.mean, prediction.std).sum(1)
    assert np.median(prediction.log_prob(u[50:]) - alone) > 0  # the correlation must be of use

    posterior.save(tmp_path / "metric.nc")
    loaded = ino.load(tmp_path / "metric.nc").predict(parameters=p[50:])
    close((loaded.mean, loaded.std), (prediction.mean, prediction.std))
    finer = posterior.predict(parameters=p[50:52], grid=ino.Grid(48, 2.0, boundary="open"))
    close(finer.mean[:, ::2], prediction.mean[:2], 1e-6)
    assert np.isfinite(finer.log_prob(finer.sample(KEY))).all()
    slopes = posterior.effects(parameters=[0.1, 0.1, 0.1])
    truth = np.cos(np.log(0.1) / 2 + grid.coordinates[0]) * 0.1**0.25 / 0.2
    close(slopes.mean[:, 0], truth, 1e-2)
    assert np.isfinite(posterior.idata.prior_predictive["outputs"]).all()


@pytest.mark.slow
def test_channels_that_depend_on_different_parameters_get_a_metric_each(rng):
    p = rng.uniform(-2, 2, (140, 6))
    u = np.sin(2 * p[:, :3]) * np.cos(p[:, 3:])
    posterior = ino.fit(None, u[:60], None, parameters=p[:60], **QUIET)
    assert posterior.prior == "metric_by_channel"
    assert posterior.predict(parameters=p[60:]).relative_error(u[60:]).mean() < 0.05


@pytest.mark.slow
def test_a_path_starts_as_a_prediction_does(rng):
    f = rng.normal(size=(14, 7)).cumsum(1)
    u = np.tanh(f[:, ::-1])
    posterior = ino.fit(f[:12], u[:12], LINE, prior="metric", calibrate=False, **QUIET)
    first = posterior.predict(f[12:13]).project(np.eye(7), 1e-9)
    paths = posterior.rollout(f[12:13], 2, key=KEY, count=4000)
    assert matches_normal(paths[:, 0, 0], first.mean[0], np.asarray(first.covariance_matrix[0]))


def operator(kernel, **options):
    return ino.InfiniteNO(kernel, None, LINE, parameters=P, noise=0.1, **options)


METRIC = ino.Metric(None, LINE, P)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: operator(ino.Linear() * ino.Bias()), "must end in a random linear layer"),
        (lambda: operator(ino.Linear() * (METRIC >> ino.Erf()) >> ino.Linear()), "each branch"),
        (lambda: operator(ino.Linear() >> METRIC), "must start a branch"),
        (lambda: operator(ino.Metric(None, LINE, P[:, 0])), "1 parameters, but is given 2"),
        (lambda: operator(ino.Metric(None, ino.Grid(5), P)), "the operator's own grid"),
        (lambda: operator(ino.Metric(None, LINE, P, weights=np.ones((3, 2)))), "out_channels=3"),
        (lambda: ino.Metric(None, LINE, P, weights=[1, 2, 3]), "each of 2 parameters"),
        (lambda: ino.Cos(0.7), "1.5, 2.5 or inf"),
        (lambda: operator(ino.Linear(), solver="components"), "varies in space"),
        (
            lambda: operator(
                METRIC, solver="components", observed=~np.eye(12, 7, dtype=bool)
            ).log_prob(np.ones((12, 7))),
            "some functions miss a value",
        ),
        (
            lambda: handlers.seed(ino.priors.metric_by_channel, 0)(None, LINE, parameters=P),
            "output channels",
        ),
        (
            lambda: ino.fit(None, P, None, parameters=P, prior="interpolating"),
            'pass prior="metric"',
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
