"""Layouts and links. Most shapes are square, so that only the values show a misreading."""

import sys
import warnings
import zipfile

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat
from test_read import centres, every_format, write_hdf5, write_npz

import numpyro_ino as ino
from numpyro_ino import read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.mat"


def assert_reads(path, inputs, outputs, /, **options):
    x, y, grid = read(path, **options)
    assert_array_equal(x, np.float64(inputs), strict=True)
    assert_array_equal(y, np.float64(outputs), strict=True)
    assert x.flags.writeable
    assert x.shape[1 : 1 + grid.ndim] == grid.shape
    return grid


def test_both_names_are_one_function():
    assert ino.read is ino.datasets.read


@every_format
@pytest.mark.parametrize("steps", [6, 4])
def test_fno_navier_stokes_has_time_last(path, rng, write, steps):
    a, u, t = rng.random((6, 6, 6)), rng.random((6, 6, 6, steps)), np.arange(1.0, steps + 1)
    for extra in [{}, {"t": t}]:
        write(path, {"u": u, **extra})
        assert assert_reads(path, u[..., 0], u[..., -1]).shape == (6, 6)
        kept = u[:2, ::2, ::2]
        assert_reads(path, kept[..., 1], kept[..., [3, 2]], count=2, stride=2, times=[1, 3, 2])
        assert_reads(path, u[..., 0], u[..., -1], outputs="u")
        write(path, {"a": a, "u": u, **extra})
        assert_reads(path, a, u[..., -1])
        assert_reads(path, a, u[..., 1], inputs="a", times=[1])


def test_times_last_under_other_names(path, rng):
    w = rng.random((3, 8, 8, 6))
    savemat(path, {"w": w})
    with pytest.raises(ValueError, match="time_axis=-1"):
        read(path, outputs="w")
    assert_reads(path, w[..., 0], w[..., -1], outputs="w", time_axis=-1)
    assert_reads(path, w[:, 0], w[:, -1], outputs="w", time_axis=1)
    with pytest.raises(ValueError, match="`time_axis` must be"):
        read(path, outputs="w", time_axis=0)
    savemat(path, {"w": w[:, 0], "t": np.arange(6.0)})
    assert_reads(path, w[:, 0, :, 0], w[:, 0, :, -1], outputs="w")


def test_a_and_u_may_still_hold_channels_or_times_first(path, rng):
    a, u = rng.random((3, 8, 8)), rng.random((3, 8, 8, 2))
    write_npz(path, {"a": a, "u": u})
    assert_reads(path, a, u)
    savemat(path, {"a": a, "u": u})
    assert_reads(path, a, u, ndim=2)
    savemat(path, {"a": a, "u": np.moveaxis(u, -1, 1)})
    assert_reads(path, a, u[..., -1])


@pytest.mark.parametrize("shape", [(16, 2), (16, 4), (8, 8, 3), (16, 16, 5)])
def test_a_short_last_axis_needs_ndim(path, rng, shape):
    x, y = rng.random((2, 12, *shape))
    write_npz(path, {"x": x, "y": y, "states": np.stack([x, x, y], axis=1)})
    for names in [{}, {"outputs": "states"}]:
        with pytest.raises(ValueError, match=f"`ndim={len(shape) - 1}` for channels"):
            read(path, **names)
        assert assert_reads(path, x, y, ndim=len(shape) - 1, **names).shape == shape[:-1]
        assert assert_reads(path, x, y, ndim=len(shape), **names).shape == shape


def test_other_short_axes(path, rng):
    x, y = rng.random((2, 12, 16))
    write_npz(path, {"x": x[..., None], "y": y[..., None]})
    assert assert_reads(path, x[..., None], y[..., None]).shape == (16,)
    write_npz(path, {"x": x[:, None], "y": y[:, None]})
    assert assert_reads(path, x, y).shape == (16,)
    write_npz(path, dict.fromkeys("xy", rng.random((12, 2, 16))))
    with pytest.raises(ValueError, match="Channels belong on the last axis"):
        read(path)
    for shape in [(6, 40), (4, 4), (16, 8)]:
        write_npz(path, dict.fromkeys("xy", rng.random((3, *shape))))
        assert read(path)[2].shape == shape


def test_a_tensor_with_a_stray_axis(path, rng):
    tensor, x = rng.random((1, 8, 8, 8)), centres(8)
    write_hdf5(path, {"tensor": tensor, "x-coordinate": x})
    assert_reads(path, tensor[0, :3, 0], tensor[0, :3, -1], count=3)
    write_hdf5(path, {"tensor": tensor, "x-coordinate": x, "y-coordinate": x})
    assert_reads(path, tensor[:, 0], tensor[:, -1])
    darcy = {"nu": 2 * tensor, "tensor": tensor[:, :, None], "x-coordinate": x, "y-coordinate": x}
    write_hdf5(path, darcy)
    assert_reads(path, 2 * tensor[0], tensor[0])
    for arrays in [{"tensor": tensor.reshape(2, 4, 8, 8), "x-coordinate": x}, {"tensor": tensor}]:
        write_hdf5(path, arrays)
        with pytest.raises(ValueError, match=r"must be \(functions, times, \*points\)"):
            read(path)
    assert_reads(path, tensor[0, :, 0], tensor[0, :, -1], ndim=1)


@pytest.mark.parametrize("indexing", ["ij", "xy"])
@pytest.mark.parametrize("sparse", [False, True])
def test_meshgrids_are_not_the_data(path, rng, indexing, sparse):
    x, y = np.meshgrid(np.arange(8.0), np.arange(6.0), indexing=indexing, sparse=sparse)
    f, u = rng.random((2, 8, 8, 6))
    write_npz(path, {"x": x, "y": y, "inputs": f, "outputs": u})
    assert_reads(path, f, u)
    write_npz(path, {"x": x, "y": y, "f": f, "g": u})
    with pytest.raises(ValueError, match="`inputs=` and `outputs=`"):
        read(path)
    write_npz(path, {"x": u, "y": f, "inputs": f, "outputs": u})
    with pytest.raises(ValueError, match="two pairs"):
        read(path)
    write_npz(path, {"x": f, "y": u, "mesh": x, "extra": f})
    assert_reads(path, f, u)


def test_coordinate_vectors_are_not_the_data(path, rng):
    f, u = rng.random((2, 3, 8))
    for write in [write_npz, savemat]:
        write(path, {"x": np.arange(8.0), "y": np.zeros(1), "inputs": f, "outputs": u})
        assert_reads(path, f, u)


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
    with pytest.raises(ValueError, match="holds one run"):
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
    with pytest.raises(ValueError, match="share no grid"):
        read(path, count=2)
    assert_reads(path, data[:1, 0], data[:1, -1], count=1)


def test_pdebench_compressible_flow(tmp_path, rng):
    state, x = rng.random((3, 6, 6, 6, 4)), centres(6)
    arrays = dict(zip(["density", "pressure", "Vx", "Vy"], np.moveaxis(state, -1, 0), strict=True))
    for word, boundary in [("periodic", "periodic"), ("trans", "open")]:
        path = tmp_path / f"2D_CFD_{word}_Train.hdf5"
        write_hdf5(path, {**arrays, "x-coordinate": x, "y-coordinate": x})
        assert assert_reads(path, state[:, 0], state[:, -1]).boundary == (boundary,) * 2
    assert_reads(path, state[:, 0, ..., 0], state[:, -1, ..., 0], outputs="density")
    assert_reads(path, state[:, 0, ..., 2:], state[:, -1, ..., 2:], outputs=["Vx", "Vy"])
    with pytest.warns(UserWarning, match="Give `boundary`"):
        read(path.rename(tmp_path / "flow.h5"))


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
            read(path, count=count)
    assert_reads(path, values[:5], values[:5], count=5)


def test_other_gaps_and_honest_zeros(path, rng):
    values = rng.random((6, 4, 8))
    with h5py.File(path, "w") as file:
        file.create_dataset("tensor", values.shape, "f8", chunks=(1, 4, 8))[::5] = values[::5]
    with pytest.raises(ValueError, match="never written"):
        read(path)
    with h5py.File(path, "w") as file:
        file.create_dataset("tensor", values.shape, "f8", chunks=(1, 4, 8))[:, :3] = values[:, :3]
    with pytest.raises(ValueError, match=r"never written.*`times`"):
        read(path)
    assert_reads(path, values[:, 0], values[:, 2], times=[0, 2])

    x, y = values[:, 0], values[:, 1]
    x[2] = y[2] = 0
    write_hdf5(path, {"x": x, "y": y})
    with pytest.warns(UserWarning, match="from number 2"):
        assert_reads(path, x[:3], y[:3], count=3)
    y[-1] = 0
    write_hdf5(path, {"x": x, "y": y}, chunks=(1, 8))
    assert_reads(path, x, y)


def test_links(path, rng):
    x, y = rng.random((2, 3, 8))
    write_hdf5(path.with_name("other.h5"), {"y": y})
    with h5py.File(path, "w") as file:
        file["raw/f"], file["raw/loop"] = x, h5py.SoftLink("/raw")
        file["x"], file["y"] = h5py.SoftLink("/raw/f"), h5py.ExternalLink("other.h5", "y")
        file["alias"], file["circle"] = h5py.SoftLink("/raw"), h5py.SoftLink("/circle")
    assert_reads(path, x, y)
    assert_reads(path, x, y, inputs="alias/f")
    path.with_name("other.h5").unlink()
    with pytest.raises(ValueError, match="broken link 'y'"):
        read(path)


def test_virtual_datasets(path, rng):
    values = rng.random((4, 5, 2**14))  # Far larger than the file that refers to it.
    layout = h5py.VirtualLayout(values.shape, "f8")
    for part in range(2):
        write_hdf5(path.with_name(f"{part}.h5"), {"u": values[2 * part : 2 * part + 2]})
        layout[2 * part : 2 * part + 2] = h5py.VirtualSource(f"{part}.h5", "u", (2, 5, 2**14))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("tensor", layout)
    assert_reads(path, values[:, 0], values[:, -1])
    path.with_name("0.h5").rename(path.with_name("moved.h5"))
    with pytest.raises(ValueError, match="source file is missing"):
        read(path)
    path.with_name("moved.h5").rename(path.with_name("0.h5"))
    with h5py.File(path.with_name("1.h5"), "w") as file:
        file.create_dataset("u", (2, 5, 2**14), "f8")
    with pytest.raises(ValueError, match="never written"):
        read(path)
    assert_reads(path, values[:2, 0], values[:2, -1], count=2)


def test_a_virtual_dataset_of_its_own_file(path, rng):
    x, layout = rng.random((3, 8)), h5py.VirtualLayout((3, 8), "f8")
    with h5py.File(path, "w") as file:
        file["x"] = x
        layout[:, :4], layout[:, 4:] = (h5py.VirtualSource(file["x"])[:, i::2] for i in (0, 1))
        file.create_virtual_dataset("y", layout)
    assert_reads(path, x, np.c_[x[:, ::2], x[:, 1::2]])


def test_pytorch_files_ask_for_pytorch(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data/data.pkl", b"")
    with pytest.raises(ValueError, match="pip install torch"):
        read(path)


@pytest.fixture
def torch():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("torch")


@pytest.mark.parametrize("archive", [True, False])
def test_neuraloperator(path, rng, torch, archive):
    def save(x, y):
        tensors = {"x": torch.tensor(x), "y": torch.tensor(y, requires_grad=True), "nu": 0.1}
        torch.save(tensors, path, _use_new_zipfile_serialization=archive)

    x, y = rng.random((2, 8, 3, 8, 8))
    x_last, y_last = np.moveaxis(x, 1, -1), np.moveaxis(y, 1, -1)
    save(x[:, 0] > 0.5, y[:, 0])
    assert_reads(path, x[:2, 0, ::2, ::2] > 0.5, y[:2, 0, ::2, ::2], count=2, stride=2)
    save(x[:, 0, 0], y[:, 0])  # Burgers, with as many times as points.
    assert_reads(path, x[:, 0, 0], y[:, 0, -1])
    save(x[:, :, 0], y)
    assert_reads(path, x_last[:, 0], y_last[:, -1])
    save(x, y)
    assert_reads(path, x_last, y_last)
    for outputs in [y[:, 0], y[:, :1]]:
        save(x, outputs)
        assert_reads(path, x_last, y[:, 0])
    save(x[:, 0], y)
    with pytest.raises(ValueError, match="times or channels"):
        read(path)
    assert_reads(path, x[:, 0], y_last, ndim=2)
    assert_reads(path, x[:, 0], y[:, -1], time_axis=1)
    save(x_last, y_last)
    with pytest.raises(ValueError, match="`ndim=2` for channels"):
        read(path)
    assert_reads(path, x_last, y_last, ndim=2)


def test_other_pytorch_files(path, torch):
    torch.save(dict.fromkeys("xy", torch.ones(2, 8, dtype=torch.bfloat16)), path)
    assert_reads(path, np.ones((2, 8)), np.ones((2, 8)))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        read(path)
    for contents, message in [(torch.ones(2, 8), "dictionary"), ({"x": path}, "pickled")]:
        torch.save(contents, path)
        with pytest.raises(ValueError, match=message):
            read(path)
