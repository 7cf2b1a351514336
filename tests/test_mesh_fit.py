"""`fit` and `Posterior` on meshes, clouds and graphs."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from mesh_reference import heat, square
from numpy.testing import assert_allclose

import numpyro_ino as ino
from numpyro_ino.preprocessing.failed_runs import Pairs, check_runs
from numpyro_ino.preprocessing.gaps import interpolate_gaps

MESH = square(5)
QUIET = {"method": "map", "progress": False}


def fields(mesh, count=24):
    waves = np.cos(mesh.points @ [[2, 1, 3, 0], [1, -3, 2, 4]] + [0, 1, 2, 3])
    return np.random.default_rng(0).normal(size=(count, 4)) @ waves.T


F = fields(MESH)
U = np.exp(F @ heat(MESH, 0.15).T / 2) * square(5, fixed="boundary").free


@pytest.fixture(scope="module")
def posterior():
    """With a gap on each side, and a boundary that is fixed but not declared so."""
    f, u = F[:20].copy(), U[:20].copy()
    f[0, 7] = u[1, 12] = np.nan
    return ino.fit(f, u, MESH, prior=["metric", "linear"], transform="auto", **QUIET)


def test_it_finds_the_boundary_and_the_logarithm_and_beats_the_mean(posterior):
    assert posterior.grid == square(5, fixed="boundary")
    assert posterior.decisions.set_index("name").loc["logarithm", "kept"]
    prediction = posterior.predict(F[20:])
    assert prediction.relative_error(U[20:]).mean() < 0.03
    assert_allclose(prediction.std[:, posterior.grid.fixed], 0, atol=1e-9)
    assert prediction.to_xarray()["mean"].dims == ("function", "node")
    assert np.isfinite(posterior.idata.log_likelihood["outputs"]).all()


def test_other_points_and_another_mesh(posterior):
    own, fine = np.asarray(posterior.predict(F[20:]).mean), square(9, fixed="boundary")
    sensors = posterior.predict(F[20:], grid=ino.Mesh(MESH.points[[12, 6]]))
    assert_allclose(sensors.mean, own[:, [12, 6]])
    finer = posterior.predict(fields(fine)[20:], grid=fine)
    assert finer.relative_error(MESH.interpolate(U[20:], fine)).mean() < 0.15
    with pytest.raises(ValueError, match="lie outside"):
        posterior.predict(F[20:], grid=ino.Mesh([(3.0, 0.5)]))


def test_a_file_holds_the_mesh(posterior, tmp_path):
    posterior.save(tmp_path / "mesh.nc")
    loaded = ino.load(tmp_path / "mesh.nc")
    assert loaded.grid == posterior.grid
    assert_allclose(loaded.predict(F[20:]).std, posterior.predict(F[20:]).std)


def test_renumbering_changes_no_inputs_distance():
    order = np.random.default_rng(0).permutation(25)
    other = ino.Mesh(MESH.points[order], np.argsort(order)[MESH.cells])
    distances = []
    for mesh, f in ((MESH, F), (other, F[:, order])):

        def model(mesh=mesh, f=f):
            numpyro.sample("u", ino.InfiniteNO(ino.Linear(), f[:9], mesh, noise=1), obs=f[:9])
            numpyro.sample("unused", dist.Normal())

        own = ino.Posterior.from_samples(model, {"unused": np.zeros(1)})
        distances.append(own.input_distance(f[9:] ** 2))
    assert_allclose(*distances)


@pytest.mark.slow
def test_two_stages_on_a_graph_roll_out_and_are_saved(tmp_path):
    graph = ino.Mesh.from_graph(np.eye(8, k=1) + np.eye(8, k=-1))
    f = xarray.DataArray(F[:12, :8], {"town": list("abcdefgh")}, ("run", "town"))
    u = np.tanh(f + f.roll(town=1) / 4)
    fitted = ino.fit(f, u, graph, prior="graph", stages=2, **QUIET)
    fitted.save(tmp_path / "graph.nc")
    loaded = ino.load(tmp_path / "graph.nc")
    assert loaded.grid == graph
    mean = loaded.predict(f[:1, ::-1]).to_xarray()["mean"]
    assert_allclose(mean.sel(town=f.town), u[:1], atol=0.3)
    paths = loaded.rollout(f[0], 2, key=jax.random.key(0), count=50)
    assert_allclose(paths[:, 0].mean(0), mean[0], atol=0.1)


@pytest.mark.slow
def test_scalars_to_a_cloud_and_an_inverse_problem():
    cloud, speeds = ino.Mesh(MESH.points), np.linspace(1, 2, 12)
    u = np.sin(np.outer(speeds, 1 + MESH.points.sum(1)))
    fitted = ino.fit(None, u, cloud, parameters=speeds, prior="metric", **QUIET)
    measured = np.sin(1.43 * (1 + MESH.points.sum(1)))[:3]

    def density(speed):
        return fitted.predict(parameters=speed).project(np.eye(25)[:3], 0.01).log_prob(measured)

    slope = jax.jit(jax.grad(density))
    assert slope(1.42) > 0 > slope(1.44)


def test_gaps_are_filled_along_the_mesh():
    mesh = square(9)
    smooth = np.cos(np.pi * mesh.points[:, :1])[None]
    seen = np.random.default_rng(0).random(smooth.shape) > 0.15
    assert_allclose(interpolate_gaps(smooth * seen, seen, mesh), smooth, atol=0.05)


def test_a_lone_zero_on_a_mesh_is_a_failed_run():
    outputs = 20 + F[..., None]
    outputs[3, 12] = 0
    with pytest.warns(UserWarning, match="run 3 fall to exactly 0"):
        check_runs(Pairs(F[..., None], None, outputs), MESH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "stationary"}, "on a Grid, not on Mesh.*local"),
        ({"symmetries": [ino.Symmetry(flip=0)]}, "does not map the nodes"),
    ],
)
def test_what_a_mesh_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        ino.fit(F, U, MESH, **options, **QUIET)
