"""Layouts and links. Most shapes are square, so that only the values show a misreading."""

import sys
import warnings
from functools import partial
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_read import assert_reads, centres, every_matlab, write, write_hdf5

from numpyro_ino import Grid, read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# For files that do not give their boundary.
assert_reads_open, read_open = (
    partial(assert_reads, boundary="open"),
    partial(read, boundary="open"),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


@every_matlab
@pytest.mark.parametrize("steps", [6, 4])
def test_fno_navier_stokes_has_time_last(tmp_path, rng, name, steps):
    a, u, t = rng.random((6, 6, 6)), rng.random((6, 6, 6, steps)), np.arange(1.0, steps + 1)
    for extra in [{}, {"t": t}]:
        path = write(tmp_path, name, {"u": u, **extra})
        assert assert_reads(path, u[..., 0], u[..., -1]) == Grid((6, 6), 1.0)
        kept = u[:2, ::2, ::2]
        assert_reads(path, kept[..., 1], kept[..., [3, 2]], count=2, stride=2, times=[1, 3, 2])
        assert_reads(path, u[..., 0], u[..., -1], outputs="u")
        write(tmp_path, name, {"a": a, "u": u, **extra})
        assert_reads(path, a, u[..., -1])
        assert_reads(path, a, u[..., 1], inputs="a", times=[1])


def test_times_last_under_other_names(path, rng):
    w = rng.random((3, 8, 8, 6))
    write_hdf5(path, {"w": w, "line": w[:, 0], "t": np.arange(6.0)})
    for name in ["w", "line"]:
        with pytest.raises(ValueError, match="time_axis=-1"):
            read_open(path, outputs=name)
    assert_reads_open(path, w[..., 0], w[..., -1], outputs="w", time_axis=-1)
    assert_reads_open(path, w[:, 0], w[:, -1], outputs="w", time_axis=1)


@pytest.mark.parametrize("shape", [(16, 2), (16, 4), (8, 8, 3), (16, 16, 5)])
def test_a_short_last_axis_needs_ndim(path, rng, shape):
    x, y = rng.random((2, 12, *shape))
    write_hdf5(path, {"x": x, "y": y, "states": np.stack([x, x, y], axis=1)})
    for names in [{}, {"outputs": "states"}]:
        with pytest.raises(ValueError, match=f"`ndim={len(shape) - 1}` for channels"):
            read_open(path, **names)
        assert assert_reads_open(path, x, y, ndim=len(shape) - 1, **names).shape == shape[:-1]
        assert assert_reads_open(path, x, y, ndim=len(shape), **names).shape == shape


def test_other_short_axes(path, rng):
    x, y = rng.random((2, 12, 16))
    write_hdf5(path, {"x": x[..., None], "y": y[..., None]})
    assert_reads_open(path, x, y)
    write_hdf5(path, {"x": x[:, None], "y": y[:, None]})
    with pytest.raises(ValueError, match="`axes=`"):
        read_open(path)
    assert_reads_open(path, x, y, axes="run channel x")
    for shape in [(6, 40), (4, 4), (16, 8)]:
        write_hdf5(path, dict.fromkeys("xy", rng.random((3, *shape))))
        assert read_open(path)[2].shape == shape


def test_a_tensor_of_another_shape_needs_its_axes_named(path, rng):
    tensor, x = rng.random((1, 8, 8, 8)), centres(8, -1)
    write_hdf5(path, {"tensor": tensor, "x-coordinate": x})
    with pytest.raises(ValueError, match="`outputs=`"):
        read(path)
    options = {"outputs": "tensor", "axes": "channel run time x", "boundary": "periodic"}
    grid = assert_reads(path, tensor[0, :, 0], tensor[0, :, -1], **options)
    assert_allclose(grid.coordinates[0], x)


@pytest.mark.parametrize("indexing", ["ij", "xy"])
@pytest.mark.parametrize("sparse", [False, True])
def test_meshgrids_are_not_the_data(path, rng, indexing, sparse):
    x, y = np.meshgrid(np.arange(8.0), np.arange(6.0), indexing=indexing, sparse=sparse)
    f, u = rng.random((2, 8, 8, 6))
    write_hdf5(path, {"x": x, "y": y, "inputs": f, "outputs": u})
    assert_reads_open(path, f, u)
    write_hdf5(path, {"x": x, "y": y, "f": f, "g": u})
    with pytest.raises(ValueError, match="`inputs=` and `outputs=`"):
        read_open(path)
    write_hdf5(path, {"x": f, "y": u, "mesh": x, "extra": f})
    assert_reads_open(path, f, u)


def write_runs(path, data, x, names=None):
    with h5py.File(path, "w") as file:
        for name, run in zip(names or [f"{i:04}" for i in range(len(data))], data, strict=True):
            file[f"{name}/data"], file[f"{name}/grid/t"] = run, np.arange(len(run))
            for axis, values in zip("xy", x, strict=False):
                file[f"{name}/grid/{axis}"] = values


@pytest.mark.parametrize(("ndim", "channels"), [(1, 1), (1, 6), (2, 1), (2, 2)])
def test_pdebench_by_run(path, rng, ndim, channels):
    data, x = rng.random((3, 6, *[6] * ndim, channels)), centres(6, -1)
    write_runs(path, data, [x] * ndim, names=["9998", "9999", "10000"])
    states = data if channels > 1 else data[..., 0]
    grid = assert_reads(path, states[:, 0], states[:, -1])
    assert grid.boundary == ("open",) * ndim
    assert_allclose(grid.coordinates, [x] * ndim, atol=1e-6)
    later = np.concatenate([data[:2, 4], data[:2, 2]], axis=-1)
    assert_reads(path, states[:2, 1], later, count=2, times=[1, 4, 2])
    with pytest.raises(ValueError, match="It holds 'data'"):
        read(path, outputs="9998/data")


def test_runs_that_disagree(path, rng):
    data = rng.random((3, 4, 6, 8, 2))
    write_runs(path, data, [centres(8), centres(6)])
    assert_reads(path, data[:, 0].swapaxes(1, 2), data[:, -1].swapaxes(1, 2))
    write_runs(path, [*data[:2], data[2, :3]], [centres(6), centres(8)])
    with pytest.raises(ValueError, match=r"'0002/data'.*`count`"):
        read(path)
    with h5py.File(path, "r+") as file:
        file["0001/grid/x"][:] *= 2
    with pytest.raises(ValueError, match="one run to the next"):
        read(path, count=2)
    assert_reads(path, data[:1, 0], data[:1, -1], count=1)


def test_pdebench_compressible_flow(path, rng):
    state, x = rng.random((3, 6, 6, 6, 4)), centres(6)
    arrays = dict(zip(["density", "pressure", "Vx", "Vy"], np.moveaxis(state, -1, 0), strict=True))
    write_hdf5(path, {**arrays, "x-coordinate": x, "y-coordinate": x})
    with pytest.raises(ValueError, match="`boundary=`"):
        read(path)
    first, last = state[:, 0], state[:, -1]
    assert assert_reads_open(path, first, last).points == ("center",) * 2
    assert_reads_open(path, first[..., 0], last[..., 0], outputs="density")
    assert_reads_open(path, first[..., 0], last[..., 2:], inputs="density", outputs=["Vx", "Vy"])


def write_well(path, fields, attributes=True):
    """`fields` maps a name to its values, and whether they vary by run, time, x and y."""
    with h5py.File(path, "w") as file:
        for name, values in {
            "time": np.arange(6),
            "x": np.arange(6) / 3,
            "y": np.arange(6),
        }.items():
            file[f"dimensions/{name}"] = values
        for axis, kind in [("x", "periodic"), ("y", "wall")]:
            group = file.create_group(f"boundary_conditions/{axis}_{kind}")
            group["mask"] = np.arange(6) % 5 == 0
            if attributes:
                group.attrs.update(associated_dims=[axis], bc_type=kind.upper())
        for name, (values, varies) in fields.items():
            file[name] = values
            if attributes:
                run, time, *space = map(bool, varies)
                file[name].attrs.update(sample_varying=run, time_varying=time, dim_varying=space)
                group, member = name.split("/")
                listed = [*file[group].attrs.get("field_names", []), member]
                file[group].attrs["field_names"] = listed
                file["dimensions"].attrs["spatial_dims"] = ["x", "y"]


@pytest.mark.parametrize("attributes", [True, False])
def test_the_well(path, rng, attributes):
    state, always = rng.random((6, 6, 6, 6, 7)), (1, 1, 1, 1)
    fields = {
        "t0_fields/pressure": (state[..., 0], always),
        "t1_fields/velocity": (state[..., 1:3], always),
        "t2_fields/stress": (state[..., 3:].reshape(6, 6, 6, 6, 2, 2), always),
    }
    write_well(path, fields, attributes)
    grid = assert_reads(path, state[:, 0], state[:, -1])
    assert grid.boundary == ("periodic", "open")
    assert_allclose(grid.coordinates, [np.arange(6) / 3, np.arange(6)])
    velocity = state[:, :, ::2, ::2, 1:3]
    for name in ["velocity", "t1_fields/velocity"]:
        grid = assert_reads(
            path, velocity[:, 1], velocity[:, 2], outputs=name, times=[1, 2], stride=2
        )
    assert_allclose(grid.coordinates, [np.arange(3) * 2 / 3, np.arange(3) * 2])
    assert_reads(
        path, state[:, 0, ..., 1:3], state[:, -1, ..., 0], inputs="velocity", outputs="pressure"
    )


def test_the_wells_constant_axes(path, rng):
    p, speed, profile = rng.random((6, 6, 6, 6)), rng.random((6, 6, 6)), rng.random((6, 6, 6))
    for stored in [profile, profile[:, :, None]]:
        fields = {
            "t0_fields/z": (p, (1, 1, 1, 1)),
            "t0_fields/profile": (stored, (1, 1, 0, 1)),
            "t0_fields/speed": (speed, (1, 0, 1, 1)),
            "t0_fields/floor": (speed[0], (0, 0, 1, 1)),
        }
        write_well(path, fields)
        state = np.stack([p, np.broadcast_to(profile[:, :, None], p.shape)], axis=-1)
        assert_reads(path, np.concatenate([state[:, 0], speed[..., None]], -1), state[:, -1])
    assert_reads(path, speed, p[:, -1], inputs="speed", outputs="z")
    write_well(path, {"t0_fields/speed": (speed, ())}, attributes=False)
    with pytest.raises(ValueError, match="time_varying"):
        read(path)


@pytest.mark.parametrize("chunks", [None, (1, 8), (4, 4), (8, 8)])
@pytest.mark.parametrize("name", "xy")
def test_rows_left_by_an_interrupted_job(path, rng, chunks, name):
    values = rng.random((8, 8))
    with h5py.File(path, "w") as file:
        file["y" if name == "x" else "x"] = values
        file.create_dataset(name, (8, 8), "f8", chunks=chunks)[:5] = values[:5]
    for count in [None, 6]:
        with pytest.raises(ValueError, match=r"never written.*`count`"):
            read_open(path, count=count)
    assert_reads_open(path, values[:5], values[:5], count=5)


def test_other_gaps_and_honest_zeros(path, rng):
    values = rng.random((6, 4, 8))
    with h5py.File(path, "w") as file:
        file.create_dataset("tensor", values.shape, "f8", chunks=(1, 4, 8))[::5] = values[::5]
    with pytest.raises(ValueError, match="never written"):
        read_open(path)
    with h5py.File(path, "w") as file:
        file.create_dataset("tensor", values.shape, "f8", chunks=(1, 4, 8))[:, :3] = values[:, :3]
    with pytest.raises(ValueError, match=r"never written.*`times`"):
        read_open(path)
    assert_reads_open(path, values[:, 0], values[:, 2], times=[0, 2])

    x, y = values[:, 0], values[:, 1]
    x[2] = y[2] = 0
    write_hdf5(path, {"x": x, "y": y})
    assert_reads_open(path, x[:3], y[:3], count=3)
    y[-1] = 0
    write_hdf5(path, {"x": x, "y": y}, chunks=(1, 8))
    assert_reads_open(path, x, y)


def test_links(path, rng):
    x, y = rng.random((2, 3, 8))
    write_hdf5(path.with_name("other.h5"), {"y": y})
    with h5py.File(path, "w") as file:
        file["raw/f"], file["raw/loop"] = x, h5py.SoftLink("/raw")
        file["x"], file["y"] = h5py.SoftLink("/raw/f"), h5py.ExternalLink("other.h5", "y")
        file["alias"] = h5py.SoftLink("/raw")
    assert_reads_open(path, x, y)
    assert_reads_open(path, x, y, inputs="alias/f")
    path.with_name("other.h5").unlink()
    with pytest.raises(ValueError, match="real numbers named 'y'"):
        read_open(path, outputs="y")


def test_virtual_datasets(path, rng):
    values = rng.random((4, 5, 2**14))  # Far larger than the file that refers to it.
    layout = h5py.VirtualLayout(values.shape, "f8")
    for part in range(2):
        write_hdf5(path.with_name(f"{part}.h5"), {"u": values[2 * part : 2 * part + 2]})
        layout[2 * part : 2 * part + 2] = h5py.VirtualSource(f"{part}.h5", "u", (2, 5, 2**14))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("tensor", layout)
    assert_reads_open(path, values[:, 0], values[:, -1])
    path.with_name("0.h5").rename(path.with_name("moved.h5"))
    with pytest.raises(ValueError, match="source file is missing"):
        read_open(path)
    path.with_name("moved.h5").rename(path.with_name("0.h5"))
    with h5py.File(path.with_name("1.h5"), "w") as file:
        file.create_dataset("u", (2, 5, 2**14), "f8")
    with pytest.raises(ValueError, match="never written"):
        read_open(path)
    assert_reads_open(path, values[:2, 0], values[:2, -1], count=2)


def test_a_virtual_dataset_of_its_own_file(path, rng):
    x, layout = rng.random((3, 8)), h5py.VirtualLayout((3, 8), "f8")
    with h5py.File(path, "w") as file:
        file["x"] = x
        layout[:, :4], layout[:, 4:] = (h5py.VirtualSource(file["x"])[:, i::2] for i in (0, 1))
        file.create_virtual_dataset("y", layout)
    assert_reads_open(path, x, np.c_[x[:, ::2], x[:, 1::2]])


@pytest.mark.parametrize("version", [None, "1.13.1", "2.6.0+cpu", "2.9.1"])
def test_pytorch_files_need_a_safe_pytorch(tmp_path, monkeypatch, version):
    old = SimpleNamespace(__version__=version, load=lambda *_, **__: pytest.fail("It was loaded."))
    monkeypatch.setitem(sys.modules, "torch", version and old)
    (tmp_path / "data.pt").touch()
    with pytest.raises(ValueError, match=r"pip install 'torch>=2\.10'"):
        read_open(tmp_path / "data.pt")


@pytest.fixture
def torch():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("torch", minversion="2.10")


@pytest.mark.parametrize("archive", [True, False])
def test_neuraloperator(tmp_path, rng, torch, archive):
    path = tmp_path / "data.pt"

    def save(x, y):
        tensors = {"x": torch.tensor(x), "y": torch.tensor(y, requires_grad=True), "nu": 0.1}
        torch.save(tensors, path, _use_new_zipfile_serialization=archive)

    x, y = rng.random((2, 8, 3, 8, 8))
    x_last, y_last = np.moveaxis(x, 1, -1), np.moveaxis(y, 1, -1)
    save(x[:, 0] > 0.5, y[:, 0])
    assert_reads_open(path, x[:2, 0, ::2, ::2] > 0.5, y[:2, 0, ::2, ::2], count=2, stride=2)
    save(x[:, 0, 0], y[:, 0])  # Burgers, with as many times as points.
    assert_reads_open(path, x[:, 0, 0], y[:, 0, -1])
    save(x[:, :, 0], y)
    assert_reads_open(path, x_last[:, 0], y_last[:, -1])
    save(x, y)
    assert_reads_open(path, x_last, y_last)
    for outputs in [y[:, 0], y[:, :1]]:
        save(x, outputs)
        assert_reads_open(path, x_last, y[:, 0])
    save(x[:, 0], y)
    with pytest.raises(ValueError, match="times or channels"):
        read_open(path)
    assert_reads_open(path, x[:, 0], y_last, ndim=2)
    assert_reads_open(path, x[:, 0], y[:, -1], time_axis=1)
    save(x_last, y_last)
    for ndim in [None, 2]:
        with pytest.raises(ValueError, match="`axes=`"):
            read_open(path, ndim=ndim)
    assert_reads_open(path, x_last, y_last, axes="run x y channel")
    with pytest.raises(ValueError, match="`boundary=`"):
        read(path, axes="run x y channel")


def test_other_pytorch_files(tmp_path, torch):
    path = tmp_path / "data.pt"
    torch.save(dict.fromkeys("xy", torch.ones(2, 8, dtype=torch.bfloat16)), path)
    assert_reads_open(path, np.ones((2, 8)), np.ones((2, 8)))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        read_open(path)
    for contents, message in [(torch.ones(2, 8), "dictionary"), ({"x": path}, "pickled")]:
        torch.save(contents, path)
        with pytest.raises(ValueError, match=message):
            read_open(path)
