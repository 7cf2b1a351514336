import tracemalloc

import h5py
import numpy as np
import pytest
from conftest import DATA
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

from numpyro_ino import Grid, read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)


def write_matlab_73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array.T, compression="gzip")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_npz(path, arrays):
    np.savez(path, **arrays)


WRITERS = {
    "plain.h5": write_hdf5,
    "gzip.hdf5": lambda path, arrays: write_hdf5(path, arrays, compression="gzip"),
    "v73.mat": write_matlab_73,
    "v5.mat": savemat,
    "zlib.mat": lambda path, arrays: savemat(path, arrays, do_compression=True),
    "plain.npz": write_npz,
    "zlib.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
}
every_format = pytest.mark.parametrize("name", WRITERS)
every_matlab = pytest.mark.parametrize("name", [name for name in WRITERS if name.endswith(".mat")])


def write(folder, name, arrays):
    WRITERS[name](folder / name, arrays)
    return folder / name


def assert_reads(path, inputs, outputs, /, **options):
    x, y, grid = read(path, **options)
    assert_array_equal(x, np.float64(inputs), strict=True)
    assert_array_equal(y, np.float64(outputs), strict=True)
    assert x.flags.writeable
    assert x.shape[1 : 1 + grid.ndim] == grid.shape
    return grid


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


@pytest.fixture
def npz(tmp_path):
    return tmp_path / "data.npz"


def centres(size, start=0.0, stop=1.0):
    return (start + (stop - start) * (np.arange(size) + 0.5) / size).astype(np.float32)


@pytest.mark.parametrize("start", [0.0, -1.0])
def test_pdebench_in_one_dimension(path, rng, start):
    tensor, x = rng.random((5, 7, 24), np.float32), centres(24, start)
    write_hdf5(path, {"tensor": tensor, "x-coordinate": x, "t-coordinate": np.arange(8.0)})
    inputs, outputs, grid = read(str(path))
    assert inputs.dtype == outputs.dtype == np.float64
    assert_array_equal(inputs, tensor[:, 0])
    assert_array_equal(outputs, tensor[:, 6])
    assert (grid.boundary, grid.points) == (("periodic",), ("center",))
    assert_allclose(grid.coordinates[0], x, atol=1e-6)

    inputs, outputs, grid = read(path, count=3, stride=4, times=[2, -1, 1])
    assert_array_equal(inputs, tensor[:3, 2, ::4])
    assert_array_equal(outputs, np.stack([tensor[:3, 6, ::4], tensor[:3, 1, ::4]], axis=-1))
    assert_allclose(grid.coordinates[0], x[::4], atol=1e-6)
    assert_allclose(grid.length, 1 - start, rtol=1e-6)


def test_pdebench_darcy_keeps_its_walls_where_it_can(path, rng):
    nu, tensor = rng.random((4, 12, 18)), rng.random((4, 1, 12, 18))
    x, y = centres(12), centres(18)
    arrays = {"nu": nu, "tensor": tensor, "x-coordinate": x, "y-coordinate": y}
    write_hdf5(path, {**arrays, "t-coordinate": np.arange(10.0)})
    inputs, outputs, grid = read(path, stride=(3, 1))
    assert_array_equal(inputs, nu[:, 1::3])
    assert_array_equal(outputs, tensor[:, 0, 1::3])
    assert (grid.boundary, grid.points) == (("dirichlet",) * 2, ("center",) * 2)
    assert_allclose(grid.coordinates[0], x[1::3], atol=1e-6)

    inputs, _, grid = read(path, stride=(4, 3))
    assert_array_equal(inputs, nu[:, 1::4, 1::3])
    assert grid.boundary == ("open", "dirichlet")
    assert_allclose(grid.coordinates[0], x[1::4], atol=1e-6)
    assert read(path, stride=2, boundary="open")[2].boundary == ("open", "open")
    with pytest.raises(ValueError, match="odd stride"):
        read(path, stride=2, boundary="dirichlet")


@every_matlab
def test_fno_burgers(tmp_path, rng, name):
    a, u = rng.random((2, 5, 16))
    path = write(tmp_path, name, {"a": a, "a_smooth": a + 1, "u": u})
    assert_array_equal(read(path)[1], u)
    inputs, outputs, grid = read(path, count=3, stride=4, inputs="a_smooth")
    assert_array_equal(inputs, a[:3, ::4] + 1)
    assert_array_equal(outputs, u[:3, ::4])
    assert grid.boundary == ("periodic",)
    assert_allclose(grid.coordinates[0], np.arange(4) / 4)


@every_format
def test_fno_darcy(tmp_path, rng, name):
    coeff, sol = rng.choice(np.uint8([3, 12]), (3, 13, 9)), rng.random((3, 13, 9))
    path = write(tmp_path, name, {"coeff": coeff, "sol": sol})
    inputs, outputs, grid = read(path, count=2, stride=(3, 2))
    assert_array_equal(inputs, coeff[:2, ::3, ::2])
    assert_array_equal(outputs, sol[:2, ::3, ::2])
    assert grid.boundary == ("dirichlet", "dirichlet")
    assert_allclose(grid.coordinates, [np.linspace(0, 1, 5)] * 2)
    with pytest.raises(ValueError, match=r"fit are \[1, 2, 3, 4, 6\]"):
        read(path, stride=5)


@given(
    name=st.sampled_from(list(WRITERS)),
    order=st.permutations(range(5)),
    count=st.integers(1, 4),
    stride=st.sampled_from([1, 2, 3]),
    times=st.lists(st.integers(-5, 4), min_size=2, max_size=5),
)
def test_any_named_axes_and_selection_equal_numpy_indexing(
    tmp_path_factory, name, order, count, stride, times
):
    states = np.arange(4 * 5 * 6 * 6 * 2.0).reshape(4, 5, 6, 6, 2)
    path = write(tmp_path_factory.mktemp("read"), name, {"states": states.transpose(order)})
    axes = " ".join(np.array(["run", "time", "x", "y", "channel"])[order])
    kept = states[:count, :, ::stride, ::stride]
    later = np.concatenate([kept[:, time] for time in times[1:]], axis=-1)
    options = {"count": count, "stride": stride, "times": times, "boundary": "periodic"}
    assert_reads(path, kept[:, times[0]], later, outputs="states", axes=axes, **options)


@given(
    size=st.integers(4, 13),
    stride=st.integers(1, 6),
    boundary=st.sampled_from(["periodic", "open", "dirichlet"]),
    points=st.sampled_from(["left", "center", "both"]),
)
@settings(max_examples=100)
def test_a_strided_grid_has_the_coordinates_of_the_points_kept(
    tmp_path_factory, size, stride, boundary, points
):
    options = {"length": 3.0, "boundary": boundary, "points": points}
    x = np.tile(Grid(size, **options).coordinates[0], (2, 1))
    path = write(tmp_path_factory.mktemp("read"), "plain.npz", {"x": x, "y": x})
    cells = size - (points == "both")
    fits = cells % stride == 0 and stride < cells
    walls_lost = (boundary, points, stride % 2) == ("dirichlet", "center", 0)
    if (fits and not walls_lost) or (boundary == "open" and cells % stride and stride < size):
        inputs, _, grid = read(path, stride=stride, **options)
        assert_allclose(grid.coordinates[0], inputs[0], atol=1e-12)
        assert grid.boundary == (boundary,)
    else:
        with pytest.raises(ValueError, match="stride"):
            read(path, stride=stride, **options)


def test_inputs_and_outputs_may_name_their_own_axes(npz, rng):
    f, g, u = rng.random((6, 6)), rng.random((6, 6)), rng.random((6, 6, 6))
    write_npz(npz, {"f": f.T, "g": g.T, "u": u.T})
    options = {"inputs": ["f", "g"], "outputs": "u", "boundary": "open"}
    assert_reads(npz, np.stack([f, g], -1), u[:, -1], axes=("x run", "x, time, run"), **options)
    for axes in ["x run", ("x run", "x run run"), ("y run", "x time run"), ("x n", "x time n"), ()]:
        with pytest.raises(ValueError, match="`axes=`"):
            read(npz, axes=axes, **options)
    with pytest.raises(ValueError, match="`axes=`"):
        read(npz, axes=("x run", "x times run"), **options)


@every_format
@pytest.mark.parametrize("names", [("x", "y"), ("inputs", "outputs"), ("a", "u")])
def test_an_unknown_boundary_must_be_given(tmp_path, rng, name, names):
    # Only in MATLAB, and in one dimension, are `a` and `u` the FNO paper's Burgers.
    x, y = rng.random((2, 3, 8, *[8] * name.endswith(".mat")))
    path = write(tmp_path, name, dict(zip(names, (x, y), strict=True)))
    options = {"inputs": names[0], "outputs": names[1]}
    with pytest.raises(ValueError, match="`boundary=`"):
        read(path, **options)
    assert assert_reads(path, x, y, boundary="dirichlet", **options).boundary[0] == "dirichlet"


def test_channels_times_and_overrides(npz, rng):
    x, y = rng.random((3, 8, 2)), rng.random((3, 8, 3))
    write_npz(npz, {"x": x, "y": y})
    options = {"stride": 2, "length": 4.0, "boundary": "dirichlet"}
    grid = assert_reads(npz, x[:, ::2], y[:, ::2], ndim=1, **options)
    assert_allclose(grid.coordinates[0], [0, 1, 2, 3])
    with pytest.raises(ValueError, match="`ndim=1`"):
        read(npz, **options)

    x, y = rng.random((3, 4)), rng.random((3, 4, 4))
    write_npz(npz, {"x": x, "y": y})
    with pytest.raises(ValueError, match="times or channels"):
        read(npz, boundary="open")
    assert_reads(npz, x, y, ndim=1, boundary="open")
    assert_reads(npz, x, y[:, -1], time_axis=1, boundary="open")
    assert_reads(npz, y[:, 1], y[:, 2], times=[1, 2], boundary="open")
    assert_reads(npz, x, y[:, 2], inputs="x", times=[2], boundary="open")


@pytest.mark.parametrize(
    "name", ["burgers_16", "burgers_smooth", "burgers_shocks", "darcy_16", "darcy_32"]
)
def test_benchmark_sets(name, real_data):
    x, y = real_data(name)
    y = y[:, -1] if name == "burgers_16" else y
    assert_reads(DATA / f"{name}.npz", x[:40], y[:40], count=40, boundary="open")


def assert_reads_a_slice(path, states, **options):
    """Reading a little of `states`, `(200, 10, 256)`, must take far less memory than all of it."""
    read(path, count=1, **options)
    tracemalloc.start()
    try:
        kept = states[:20, :, ::8]
        assert_reads(path, kept[:, 0], kept[:, -1], count=20, stride=8, **options)
        assert tracemalloc.get_traced_memory()[1] < states.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["plain.h5", "gzip.hdf5", "v73.mat"])
def test_hdf5_is_read_in_slices(tmp_path, name):
    tensor = np.arange(200 * 10 * 256).reshape(200, 10, 256) % 251.0
    assert_reads_a_slice(write(tmp_path, name, {"tensor": tensor}), tensor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 4}, "holds 3 functions"),
        ({"count": 0}, "count must be a fixed whole"),
        ({"stride": 1.5}, "stride must be a fixed whole"),
        ({"stride": (2, 2)}, "one for each of 1 axes"),
        ({"times": [0]}, "two times"),
        ({"times": [0, 5]}, "indices into the file's 5 times"),
        ({"times": [0.0, 2.0]}, "integer indices"),
        ({"outputs": "v"}, "named 'v'"),
        ({"inputs": "v"}, "named 'v'"),
        ({"outputs": "x"}, "`inputs=`"),
        ({"inputs": "x", "outputs": "x", "times": [0, 1]}, "no axis of times"),
        ({"inputs": "short"}, "the same runs"),
        ({"inputs": "scalar"}, "the same runs"),
        ({"outputs": "scalar"}, "the same runs"),
        ({"time_axis": 0}, "`time_axis` must be"),
        ({"function_axis": "run"}, "`axes=`"),
        ({"axes": "run x", "time_axis": 1}, "Leave out `time_axis`"),
        ({"axes": ("run x", "run time x"), "ndim": 2}, "Drop `ndim`"),
        ({"boundary": "closed"}, "boundary must be"),
    ],
)
def test_bad_options_are_named(npz, options, message):
    np.savez(npz, x=np.ones((3, 8)), y=np.ones((3, 5, 8)), short=np.ones((2, 8)), scalar=1.0)
    with pytest.raises(ValueError, match=message):
        read(npz, **{"boundary": "open", **options})


@every_format
def test_an_unknown_layout_lists_the_arrays(tmp_path, name):
    path = write(tmp_path, name, {"pressure": np.ones((3, 8)), "k": np.ones((3, 4), np.float32)})
    with pytest.raises(ValueError, match=r"`inputs=`.*'pressure' \(3, 8\)"):
        read(path)


def test_other_matlab_variables_are_passed_over(tmp_path):
    a = np.uint8([[1, 2], [3, 4]])
    arrays = {"note": "text", "options": {"nu": 0.1}, "z": 1j * a, "a": a, "u": a > 2}
    path = write(tmp_path, "v5.mat", arrays)
    assert_reads(path, a, a > 2)
    for name in ["note", "options", "z"]:
        with pytest.raises(ValueError, match="real numbers"):
            read(path, inputs=name)


@pytest.mark.parametrize("suffix", [".h5", ".nc", ".mat", ".npz", ".csv"])
def test_what_is_no_data_file(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    with pytest.raises(FileNotFoundError):
        read(path)
    for contents in [b"", b"x,y\n1,2\n" * 40]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="suffix"):
            read(path)


def test_pickles_are_not_loaded(npz, monkeypatch):
    x = np.ones((2, 4))
    write_npz(npz, {"x": x, "y": x, "notes": np.full((2, 4), None)})
    monkeypatch.setattr("pickle.load", lambda *_, **__: pytest.fail("A pickle was loaded."))
    assert_reads(npz, x, x, boundary="open")
    with pytest.raises(ValueError, match="pickled"):
        read(npz, inputs="notes", boundary="open")


def test_a_read_beyond_the_free_memory_is_refused(tmp_path, monkeypatch):
    x = np.ones((100, 8))
    monkeypatch.setattr("numpyro_ino.io.readers.formats.host_limit", lambda: 5000)
    path = write(tmp_path, "plain.h5", {"x": x, "y": x})
    with pytest.raises(MemoryError, match="`count`"):
        read(path, boundary="open")
    assert_reads(path, x[:10], x[:10], count=10, boundary="open")
    for name in ["zlib.npz", "v5.mat"]:
        with pytest.raises(MemoryError, match="HDF5"):
            read(write(tmp_path, name, {"x": x, "y": x}), count=10, boundary="open")


def assert_refuses_truncation(path):
    contents = path.read_bytes()
    read(path, boundary="open")
    for size in np.linspace(1, len(contents) - 9, 12).astype(int):
        path.write_bytes(contents[:size])
        with pytest.raises(ValueError, match=path.name):
            read(path, boundary="open")


@every_format
def test_truncated_files_are_refused(tmp_path, rng, name):
    assert_refuses_truncation(write(tmp_path, name, dict.fromkeys("xy", rng.random((30, 8)))))
