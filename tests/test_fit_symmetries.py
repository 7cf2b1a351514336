"""The symmetries that `fit` finds, refuses and obeys; and the outputs' logarithm."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from problems import close, smooth_pairs
from scipy import stats
from scipy.spatial import Delaunay

import numpyro_ino as ino

F, ONE_SIDED, GRID = smooth_pairs(60)
N, KEY = 20, jax.random.key(0)
MIRROR = ino.Symmetry(flip=0, inputs=-1, outputs=-1)
# Like a step of Burgers' equation, it has `MIRROR` and no other.
BURGERS = F + np.tanh(F) * (np.roll(F, 1, 1) - np.roll(F, -1, 1))


def mirrored(functions):
    return -np.roll(functions[:, ::-1], 1, 1)


def fit(u, f=F, grid=GRID, **options):
    plain = {"prior": "stationary", "symmetries": "auto", "transform": "auto", "method": "map"}
    return ino.fit(f[:N], u[:N], grid, progress=False, **plain | options)


def kept(posterior):
    return set(posterior.decisions.query("kept")["name"])


def error(posterior, truth):
    return np.std(posterior.predict(F[N:]).mean - truth[N:]) / np.std(truth[N:])


def test_a_real_symmetry_is_found_obeyed_and_saved(tmp_path):
    posterior = fit(BURGERS)
    assert posterior.symmetries == [MIRROR]
    assert kept(posterior) == {"stationary", "symmetries"}
    assert error(posterior, BURGERS) < 0.8 * error(fit(BURGERS, symmetries=None), BURGERS)
    plain, moved = posterior.predict(F[N:]), posterior.predict(mirrored(F[N:]))
    close(moved.mean, mirrored(plain.mean), 1e-9)
    close(moved.std, -mirrored(plain.std), 1e-5)
    posterior.save(tmp_path / "mirror.nc")
    loaded = ino.load(tmp_path / "mirror.nc")
    assert loaded.symmetries == [MIRROR]
    close(loaded.predict(F[N:]).std, plain.std, 1e-5)
    assert ino.plot.spectrum(loaded).lines
    first = posterior.rollout(F[N], 2, key=KEY, count=1000)[:, 0]
    close(first.std(0), plain.std[0], 0.15)


@pytest.mark.parametrize("noise", [0, 0.05, 0.3])
@pytest.mark.parametrize("u", [ONE_SIDED, BURGERS + 0.5 * np.roll(F, 1, 1)], ids=["shift", "drift"])
def test_no_false_symmetry_is_kept(u, noise, rng):
    assert fit(u + noise * rng.normal(size=u.shape)).symmetries == []


@pytest.mark.parametrize("u", [ONE_SIDED, BURGERS + 3], ids=["shift", "level"])
def test_a_contradicted_symmetry_is_refused(u):
    with pytest.raises(ValueError, match=r"The data contradict.*Check the axes"):
        fit(u, symmetries=[MIRROR])


def test_a_true_symmetry_whose_images_are_unlike_the_runs_is_kept():
    f = 0.3 * F + 1
    u = f + np.tanh(f) * (np.roll(f, 1, 1) - np.roll(f, -1, 1))
    with pytest.warns(UserWarning, match="cannot confirm"):
        posterior = fit(u, f, symmetries=[MIRROR])
    assert posterior.symmetries == [MIRROR]
    close(posterior.predict(f[N:]).mean, u[N:], 0.02)


@pytest.mark.slow
def test_a_wall_on_the_first_point_and_parameters_keep_the_symmetry(rng):
    grid, scalars = ino.Grid(12, boundary="dirichlet"), rng.uniform(1, 2, (60, 1))
    f = rng.normal(size=(60, 12))
    u = scalars * np.tanh(np.roll(f, 1, 1) + np.roll(f, -1, 1)) * grid.free
    options = {"parameters": scalars[:N], "prior": "local", "symmetries": [MIRROR]}
    predict = fit(u, f, grid, **options).predict
    plain, moved = (predict(x, parameters=scalars[N:]).mean for x in (f[N:], mirrored(f[N:])))
    close(moved, mirrored(plain), 1e-8)
    assert np.std(plain - u[N:]) < 0.5 * u.std()


@pytest.mark.slow
def test_the_logarithm_is_kept_where_it_pays_and_predictions_are_log_normal(tmp_path):
    u = np.exp(np.roll(F, 1, 1))
    posterior = fit(u, symmetries=None)
    assert "logarithm" in kept(posterior)
    assert error(posterior, u) < 0.1 * error(fit(u, symmetries=None, transform=None), u)
    assert "logarithm" not in kept(fit(ONE_SIDED + 8, symmetries=None))

    noisy = u * np.exp(0.2 * np.random.default_rng(0).normal(size=u.shape))
    on_logs, on_outputs = (
        fit(np.log(noisy), prior=linear, symmetries=None),
        fit(noisy, prior=linear, symmetries=None, transform="log"),
    )
    normal, prediction = on_logs.predict(F[N:]), on_outputs.predict(F[N:])
    expected = stats.lognorm(normal.std, scale=np.exp(normal.mean))
    close((prediction.mean, prediction.std), (expected.mean(), expected.std()), 1e-3)
    close(prediction.interval(0.9), expected.interval(0.9), 1e-3)
    jacobian = np.log(noisy[N:]).sum(1)
    close(prediction.log_prob(noisy[N:]), normal.log_prob(np.log(noisy[N:])) - jacobian, 1e-3)
    on_outputs.save(tmp_path / "log.nc")
    close(ino.load(tmp_path / "log.nc").predict(F[N:]).mean, prediction.mean)


@pytest.mark.parametrize("points", ["left", "center", "both"])
@pytest.mark.slow
def test_the_logarithm_holds_near_the_walls_of_a_finer_grid(points, rng):
    """Each run is a multiple of one arch, however near to a wall."""
    sizes = rng.normal(size=(30, 1))

    def runs(count):
        grid = ino.Grid(count + (points == "both"), 1.0, boundary="dirichlet", points=points)
        (x,) = grid.coordinates
        return sizes + 0 * x, np.exp(sizes) * x * (1 - x), grid

    (f, u, grid), (new, truth, finer) = runs(8), runs(24)
    posterior = fit(u, f, grid, prior="local", transform="log", symmetries=None, solver="inducing")
    prediction = posterior.predict(new[N:], grid=finer)
    np.testing.assert_allclose(prediction.mean, truth[N:], rtol=0.1, atol=1e-9)
    spread = prediction.std[:, finer.free] / prediction.mean[:, finer.free]
    # Beyond the last training point, the band also holds the error of extrapolating.
    assert (spread[:, [0, -1]] < 1.2 * spread[:, 1:-1].max(1, keepdims=True)).all()


def linear():
    return ino.FourierConv(2, numpyro.sample("variance", dist.LogNormal())) + ino.Bias()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"symmetries": [ino.Symmetry(swap=(0, 1))]}, "names an axis"),
        ({"symmetries": [ino.Symmetry(flip=0, inputs=(1, -1))]}, "2 signs"),
        ({"symmetries": "all"}, "a list of Symmetry"),
        ({"transform": "sqrt"}, "transform must be"),
        ({"transform": "log"}, "the outputs hold -"),
        ({"stages": 0}, "stages"),
        ({"effort": "great"}, "effort must be"),
        ({"prior": lambda: linear().equivariant(MIRROR)}, "symmetries="),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(BURGERS, **options)


@pytest.mark.slow
def test_a_mirror_whose_images_lack_a_wall_is_tried_and_dropped_if_that_input_matters():
    grid, f = ino.Grid(8, boundary="dirichlet"), np.random.default_rng(0).normal(size=(40, 9))
    u = (np.roll(f, 1, 1) + np.roll(f, -1, 1))[:, :8] * grid.free
    options = {"prior": "local", "method": "map", "progress": False}
    posterior = ino.fit(f[:, :8], u, grid, symmetries="auto", **options)
    _, both, sign = posterior.decisions.itertuples()
    assert ("flip=0" in both.reason, "flip=0" in sign.reason) == (True, False)
    assert both.error > sign.error
    assert ino.Symmetry(flip=0) not in posterior.symmetries
    with pytest.raises(ValueError, match="contradict"):
        ino.fit(f[:, :8], u, grid, symmetries=ino.Symmetry(flip=0, outputs=-1), **options)


@pytest.mark.slow
def test_a_symmetry_keeps_its_fast_solver_with_gaps_and_after_an_update_with_one():
    gappy = np.where(np.random.default_rng(0).random(BURGERS.shape) < 0.1, np.nan, BURGERS)
    gappy[:N:2] = BURGERS[:N:2]
    posterior = fit(BURGERS).update(F[N : N + 5], gappy[N : N + 5])
    assert np.isnan(gappy[N : N + 5]).any()
    for each in (posterior, fit(gappy)):
        assert (each.symmetries, each.solver.name) == ([MIRROR], "spectral")
        close(each.predict(mirrored(F[-3:])).mean, mirrored(each.predict(F[-3:]).mean), 1e-6)


def square_mesh(side):
    """Each cell has a node in its middle, so that the triangles have the square's symmetries."""
    corners = np.indices((side, side)).reshape(2, -1).T
    points = np.r_[corners, corners[(corners < side - 1).all(1)] + 0.5] / (side - 1)
    return ino.Mesh(points, Delaunay(points).simplices)


@pytest.mark.slow
@pytest.mark.parametrize(("prior", "solver"), [("pooled", "kronecker"), ("local", "inducing")])
def test_a_mesh_has_its_signs_and_mirrors_found_obeyed_and_saved(prior, solver, tmp_path):
    mesh, rng = square_mesh(5), np.random.default_rng(0)
    x, y = mesh.points.T
    f = rng.normal(size=(40, 5)) @ np.cos(np.pi * np.array([0 * x, x, y, 2 * x, x + y]))
    f += rng.normal(size=(40, 1)) * np.cos(np.pi * (x - y))
    # It is odd, and has no preferred direction along x. Along y it has.
    smoothing = np.exp(-((x[:, None] - x) ** 2 + (y[:, None] - y - 0.2) ** 2) / 0.1) * mesh.weights
    u = np.tanh(f) @ smoothing.T
    real = [ino.Symmetry(inputs=-1, outputs=-1), ino.Symmetry(flip=0)]
    posterior = fit(u, f, mesh, prior=prior, symmetries="auto" if prior == "pooled" else real)
    assert posterior.solver.name == solver
    assert set(posterior.symmetries) == set(real)
    image = np.argmin(np.hypot(x[:, None] - (1 - x), y[:, None] - y), 1)
    own, moved = posterior.predict(f[N:]), posterior.predict(-f[N:, image])
    close([moved.mean, moved.std], [-own.mean[:, image], own.std[:, image]], 1e-5)
    posterior.save(tmp_path / "mesh.nc")
    close(ino.load(tmp_path / "mesh.nc").predict(f[N:]).std, own.std)
    between = ino.Mesh(np.array([[0.3, 0.4], [0.7, 0.4], [0.5, 0.9], [0.5, 0.1]]))
    own, moved = (posterior.predict(each, grid=between).mean for each in (f[N:], f[N:, image]))
    close(moved, own[:, [1, 0, 2, 3]], 1e-5)
