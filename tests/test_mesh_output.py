"""Plots on meshes, and files for ParaView, hold the predicted numbers at the right places."""

import itertools
from functools import cache, partial

import meshio
import numpy as np
import pytest
import xarray
from matplotlib import pyplot
from scipy.spatial import ConvexHull, Delaunay

import numpyro_ino as ino
from numpyro_ino.distributions.vtk import write_fields
from numpyro_ino.plot.layouts import layout_of

NODES = 12
X, Y, Z = np.random.default_rng(0).uniform(size=(3, NODES))
PLANE, SPACE = np.c_[X, Y], np.c_[X, Y, Z]
TRIANGLES = Delaunay(PLANE).simplices
RING = np.c_[np.arange(NODES), np.roll(np.arange(NODES), 1)]
MESHES = {
    "plane": ino.Mesh(PLANE, TRIANGLES),
    "surface": ino.Mesh(SPACE, TRIANGLES),
    "solid": ino.Mesh(SPACE, Delaunay(SPACE).simplices),
    "curve": ino.Mesh(PLANE, RING),
    "cloud": ino.Mesh(SPACE),
    "axis": ino.Mesh(X),
    "graph": ino.Mesh.from_graph(np.ones((NODES, NODES))),
}
F = np.random.default_rng(1).normal(size=(3, NODES))
U = np.random.default_rng(2).normal(size=(3, NODES, 2))
FIELDS = ("mean", "std", "lower", "upper")
close = partial(np.testing.assert_allclose, rtol=0, atol=1e-9)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@cache
def conditioned(name):
    prior = ino.InfiniteNO(ino.Linear(), F, MESHES[name], noise=0.1, out_channels=2)
    return prior.condition(U)


@cache
def predicted(name):
    return conditioned(name).predict(F)


def painted(mesh, values=F[0]):
    layout = layout_of(mesh, {})
    (ax,) = axes = layout.axes(None, 1)
    layout.draw(axes, {"values": values}, "viridis")
    return ax, ax.collections[0]


def written(path, domain, values, **coordinates):
    """The file for one function, whose dimensions have these `coordinates`."""
    data = xarray.DataArray(values, coordinates, list(coordinates) or None)
    write_fields(path, domain, data.to_dataset(name="mean"), 0)
    return meshio.read(path, "gmsh" if path.suffix == ".msh" else None)


def test_the_nodes_have_their_positions_in_xarray():
    data = predicted("plane").to_xarray()
    assert data["mean"].dims == ("function", "node", "channel")
    assert data.x.dims == data.y.dims == ("node",)
    assert not {"x", "y"} & set(data.indexes)
    assert "z" not in data.coords
    close([data.x, data.y], PLANE.T)
    assert "x" not in predicted("graph").to_xarray().coords


def test_triangles_show_the_truth_the_mean_the_band_and_the_error():
    prediction = predicted("plane")
    axes = ino.plot.prediction(prediction, U, index=2, channel=1, prob=0.5)
    mean, lower, upper = (
        np.asarray(x)[2, :, 1] for x in (prediction.mean, *prediction.interval(0.5))
    )
    maps, truth = [ax.collections[0] for ax in axes], U[2, :, 1]
    close([x.get_array() for x in maps], [truth, mean, (upper - lower) / 2, abs(mean - truth)])
    close([path.vertices for path in maps[0].get_paths()], PLANE[MESHES["plane"].cells])
    assert maps[0].get_clim() == maps[1].get_clim() != maps[2].get_clim()
    assert axes[0].get_aspect() == 1


def test_maps_go_on_axes_that_share_their_limits():
    figure, axes = pyplot.subplots(1, 2, sharex=True, sharey=True)
    assert list(ino.plot.prediction(predicted("plane"), ax=axes)) == list(axes)
    figure.canvas.draw()


def test_a_gap_blanks_the_triangles_round_it():
    _, artist = painted(MESHES["plane"], np.where(np.arange(NODES) == 3, np.nan, F[0]))
    assert len(artist.get_paths()) == np.sum((TRIANGLES != 3).all(axis=1))


def test_a_flat_mesh_in_space_is_drawn_in_its_plane():
    ax, artist = painted(mesh := ino.Mesh(np.c_[X, np.full(NODES, 5.0), Y], TRIANGLES))
    assert (ax.name, ax.get_xlabel(), ax.get_ylabel()) == ("rectilinear", "x", "z")
    close([path.vertices for path in artist.get_paths()], PLANE[mesh.cells])
    assert painted(ino.Mesh(np.c_[X, Y, X + Y], TRIANGLES))[0].name == "rectilinear"


@pytest.mark.parametrize(
    ("name", "faces"), [("surface", TRIANGLES), ("solid", ConvexHull(SPACE).simplices)]
)
def test_surfaces_and_solids_show_their_outer_faces_in_space(name, faces):
    ax, artist = painted(MESHES[name])
    ax.figure.canvas.draw()
    assert ax.name == "3d"
    close(np.sort(np.asarray(artist.get_array())), np.sort(F[0][faces].mean(axis=1)))
    with pytest.raises(ValueError, match="three-dimensional axes"):
        layout_of(MESHES[name], {}).axes(pyplot.subplots()[1], 1)


def test_curves_and_clouds_are_coloured_points():
    _, artist = painted(MESHES["curve"])
    close(np.asarray(artist.get_offsets()), PLANE)
    close(np.asarray(artist.get_array()), F[0])
    ax, artist = painted(MESHES["cloud"])
    assert ax.name == "3d"
    close(np.asarray(artist.get_array()), F[0])


def test_an_uneven_axis_is_drawn_from_left_to_right():
    prediction, order = predicted("axis"), np.argsort(X)
    ax = ino.plot.prediction(prediction, U)
    close(ax.lines[0].get_data(), [X[order], np.asarray(prediction.mean)[0, order, 0]])
    close(ax.lines[1].get_ydata(), U[0, order, 0])
    band = ax.collections[0].get_paths()[0].vertices
    close(band[:, 1].max(), np.asarray(prediction.interval(0.9)[1])[0, :, 0].max())


def test_a_line_breaks_between_disconnected_parts():
    line = layout_of(ino.Mesh([3.0, 0.0, 4.0, 1.0], [(1, 3), (2, 0)]), {})
    np.testing.assert_array_equal(line.arrange(line.x), [0, 1, np.nan, 3, 4])


def test_a_graph_has_an_error_bar_for_each_node():
    prediction = predicted("graph")
    ax = ino.plot.prediction(prediction, index=1)
    assert ax.get_xlabel() == "node"
    close(ax.lines[0].get_xydata().T, [np.arange(NODES), np.asarray(prediction.mean)[1, :, 0]])
    bars = np.array(ax.collections[0].get_segments())[..., 1]
    close(bars.T, np.asarray(prediction.interval(0.9))[:, 1, :, 0])


def test_prior_draws_of_a_linear_layer_are_multiples_of_the_input():
    axes = ino.plot.prior_draws(ino.Linear(), F[0], MESHES["plane"], count=2)
    lines = ino.plot.prior_draws(ino.Linear(), F[0], MESHES["axis"], count=2).lines
    ratios = [ax.collections[0].get_array() / F[0] for ax in axes]
    ratios += [line.get_ydata() / F[0, np.argsort(X)] for line in lines]
    assert np.shape(ratios) == (4, NODES)
    assert np.ptp(ratios, axis=1).max() < 0.01


def test_a_file_holds_each_function_and_channel(tmp_path):
    prediction = predicted("plane")
    prediction.to_vtk(tmp_path / "all.vtu", prob=0.5)
    found = meshio.read(tmp_path / "all.vtu")
    expected = np.array([prediction.mean, prediction.std, *prediction.interval(0.5)])
    assert len(found.point_data) == 4 * 3 * 2
    for (k, field), run, channel in itertools.product(enumerate(FIELDS), range(3), range(2)):
        values = found.point_data[f"{field}_function_{run}_channel_{channel}"]
        close(values, expected[k, run, :, channel])
    close(found.points, np.c_[PLANE, np.zeros(NODES)])


def test_one_function_on_a_grid_has_plain_names(tmp_path):
    f, grid = F.reshape(3, 4, 3), ino.Grid((4, 3))
    prediction = ino.InfiniteNO(ino.Linear(), f, grid, noise=0.1).condition(f).predict(f[0])
    prediction.to_vtk(str(tmp_path / "one.vtu"))
    found = meshio.read(tmp_path / "one.vtu")
    assert tuple(found.point_data) == FIELDS
    close(found.point_data["mean"], np.ravel(prediction.mean))
    close(found.points[:, :2], grid.nodes)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("surface", "triangle"), ("solid", "tetra"), ("curve", "line"), ("cloud", "vertex")],
)
@pytest.mark.parametrize("ending", ["vtu", "vtk", "xdmf", "msh", "med", "avs", "tec", "ply"])
def test_each_format_keeps_the_cells_and_the_values(tmp_path, name, kind, ending):
    mesh, path = MESHES[name], tmp_path / f"prediction.{ending}"
    if (ending, kind) in (("ply", "tetra"), ("tec", "vertex")):
        with pytest.raises(ValueError, match=f"no format that holds {kind}"):
            written(path, mesh, F[0])
        return
    found = written(path, mesh, U[0], node=np.arange(NODES), field=["wall shear", "p"])
    close([found.point_data[f"mean_field_{x}"] for x in ("wall_shear", "p")], U[0].T)
    close(found.points[:, : mesh.points.shape[1]], mesh.points)
    cells = np.arange(NODES)[:, None] if mesh.cells is None else mesh.cells
    np.testing.assert_array_equal(np.sort(found.cells_dict[kind]), np.sort(cells))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["plane", "solid"])
def test_simplices_are_written_with_positive_volumes(tmp_path, name):
    mesh = MESHES[name]
    mixed = np.where(
        np.arange(len(mesh.cells))[:, None] % 2,
        mesh.cells,
        mesh.cells[:, [1, 0, 2, 3][: mesh.dimension + 1]],
    )
    corners = mesh.points[
        written(tmp_path / "a.vtu", ino.Mesh(mesh.points, mixed), F[0]).cells[0].data
    ]
    assert np.linalg.det(corners[:, 1:] - corners[:, :1]).min() > 0


def test_another_files_h5_is_left_alone(tmp_path):
    (data := tmp_path / "runs.h5").write_bytes(b"training data")
    close(written(tmp_path / "runs.xdmf", MESHES["plane"], F[0]).point_data["mean"], F[0])
    assert data.read_bytes() == b"training data"


@pytest.mark.parametrize("ending", ["vtu", "vtk", "xdmf", "msh", "med", "avs", "tec", "ply"])
def test_a_write_that_runs_out_of_space_leaves_the_old_file(tmp_path, ending):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / f"a.{ending}", resource.getrlimit(resource.RLIMIT_FSIZE)
    written(path, MESHES["plane"], F[0])
    old, data = path.read_bytes(), xarray.Dataset({"mean": ("node", F[1])})
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) - 50, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large|written"):
            write_fields(path, MESHES["plane"], data, 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


@pytest.mark.parametrize(
    ("shape", "kind", "count"),
    [((4,), "line", 3), ((4, 3), "quad", 6), ((4, 3, 2), "hexahedron", 6), ((4, 1, 3), "quad", 6)],
)
@pytest.mark.parametrize("step", [1, -1])
def test_a_grid_is_written_as_upright_boxes_at_its_labels(tmp_path, shape, kind, count, step):
    grid = ino.Grid(shape)
    labels = {f"axis{k}": 10.0 + np.arange(size) for k, size in enumerate(shape)}
    labels["axis0"] = labels["axis0"][::step]
    found = written(tmp_path / "grid.vtu", grid, np.indices(shape)[0][::step], **labels)
    close(found.point_data["mean"], found.points[:, 0] - 10)
    corners = found.points[found.cells_dict[kind]][..., np.flatnonzero(np.array(shape) > 1)]
    square = [(0, 0), (1, 0), (1, 1), (0, 1)]
    cube = np.array([(*corner, height) for height in (0, 1) for corner in square])
    close(corners - corners[:, :1], [cube[: corners.shape[1], : corners.shape[2]]] * count)


def test_labels_that_repeat_give_way_to_positions(tmp_path):
    labels = {"node": np.arange(NODES), "field": ["u/v", "u v"]}
    found = written(tmp_path / "a.vtu", MESHES["plane"], U[0], **labels)
    assert list(found.point_data) == ["mean_field_0", "mean_field_1"]


def test_what_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(ValueError, match="graph's nodes have no positions"):
        predicted("graph").to_vtk(tmp_path / "a.vtu")
    with pytest.raises(ValueError, match=r"Use \.vtu"):
        predicted("plane").to_vtk(tmp_path / "a.stl")
    with pytest.raises(ValueError, match="Scalar outputs have no positions"):
        written(tmp_path / "a.vtu", ino.Grid.from_axes(()), 1.0)
    with pytest.raises(ValueError, match="up to 3 axes"):
        written(tmp_path / "a.vtu", ino.Grid((2,) * 4), np.ones((2,) * 4))
    assert not list(tmp_path.iterdir())
