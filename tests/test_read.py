import io
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat, savemat

from numpyro_ino.datasets import read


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


def write_npz(path, arrays, save=np.savez, order="C"):
    with open(path, "wb") as file:
        save(file, **{name: np.asarray(array, order=order) for name, array in arrays.items()})


WRITERS = {
    "hdf5": write_hdf5,
    "hdf5-gzip": lambda path, arrays: write_hdf5(path, arrays, compression="gzip"),
    "mat73": write_matlab_73,
    "mat5": savemat,
    "mat5-zlib": lambda path, arrays: savemat(path, arrays, do_compression=True),
    "npz": write_npz,
    "npz-fortran": lambda path, arrays: write_npz(path, arrays, order="F"),
    "npz-zlib": lambda path, arrays: write_npz(path, arrays, np.savez_compressed),
    "npz-zlib-fortran": lambda path, arrays: write_npz(path, arrays, np.savez_compressed, "F"),
}
every_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.mat"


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

    with pytest.warns(UserWarning, match="odd stride"):
        inputs, _, grid = read(path, stride=(4, 3))
    assert_array_equal(inputs, nu[:, 1::4, 1::3])
    assert grid.boundary == ("open", "dirichlet")
    assert_allclose(grid.coordinates[0], x[1::4], atol=1e-6)
    assert read(path, stride=2, boundary="open")[2].boundary == ("open", "open")
    with pytest.raises(ValueError, match="odd stride"):
        read(path, stride=2, boundary="dirichlet")


@every_format
def test_fno_burgers(path, rng, write):
    a, u = rng.random((2, 5, 16))
    write(path, {"a": a, "a_smooth": a + 1, "u": u})
    assert_array_equal(read(path)[1], u)
    inputs, outputs, grid = read(path, count=3, stride=4, inputs="a_smooth")
    assert_array_equal(inputs, a[:3, ::4] + 1)
    assert_array_equal(outputs, u[:3, ::4])
    assert grid.boundary == ("periodic",)
    assert_allclose(grid.coordinates[0], np.arange(4) / 4)


@every_format
def test_fno_darcy(path, rng, write):
    coeff, sol = rng.choice(np.uint8([3, 12]), (3, 13, 9)), rng.random((3, 13, 9))
    write(path, {"coeff": coeff, "sol": sol})
    inputs, outputs, grid = read(path, count=2, stride=(3, 2))
    assert_array_equal(inputs, coeff[:2, ::3, ::2])
    assert_array_equal(outputs, sol[:2, ::3, ::2])
    assert grid.boundary == ("dirichlet", "dirichlet")
    assert_allclose(grid.coordinates, [np.linspace(0, 1, 5)] * 2)
    with pytest.raises(ValueError, match=r"fit are \[1, 2, 3, 4, 6\]"):
        read(path, stride=5)


@given(
    write=st.sampled_from(list(WRITERS.values())),
    count=st.integers(1, 4),
    stride=st.sampled_from([1, 2, 3]),
    times=st.lists(st.integers(-5, 4), min_size=3, max_size=5),
)
def test_any_selection_equals_numpy_indexing(tmp_path_factory, write, count, stride, times):
    path = tmp_path_factory.mktemp("read") / "data.mat"
    states = np.arange(4 * 5 * 6 * 12.0).reshape(4, 5, 6, 12)
    write(path, {"states": states})
    inputs, outputs, _ = read(path, outputs="states", count=count, stride=stride, times=times)
    kept = states[:count, :, ::stride, ::stride]
    assert_array_equal(inputs, kept[:, times[0]])
    assert_array_equal(outputs, np.moveaxis(kept[:, times[1:]], 1, -1))


def test_channels_times_and_overrides(path, rng):
    x, y = rng.random((3, 8, 2)), rng.random((3, 8, 3))
    write_npz(path, {"x": x, "y": y})
    inputs, outputs, grid = read(path, ndim=1, stride=2, length=4.0, boundary="dirichlet")
    assert_array_equal(inputs, x[:, ::2])
    assert_array_equal(outputs, y[:, ::2])
    assert grid.boundary == ("dirichlet",)
    assert_allclose(grid.coordinates[0], [0, 1, 2, 3])
    with pytest.raises(ValueError, match="`ndim`"):
        read(path)

    x, y = rng.random((3, 4)), rng.random((3, 4, 4))
    write_npz(path, {"x": x, "y": y})
    with pytest.raises(ValueError, match="times first or channels last"):
        read(path)
    assert_array_equal(read(path, ndim=1)[1], y)
    assert_array_equal(read(path, times=[1, 2])[0], y[:, 1])
    inputs, outputs, _ = read(path, inputs="x", times=[2])
    assert_array_equal(inputs, x)
    assert_array_equal(outputs, y[:, 2])


@pytest.mark.parametrize(
    "name", ["burgers_16", "burgers_smooth", "burgers_shocks", "darcy_16", "darcy_32"]
)
def test_benchmark_sets(name, real_data):
    x, y = real_data(name)
    inputs, outputs, grid = read(DATA / f"{name}.npz", count=40)
    assert_array_equal(inputs, x[:40])
    assert_array_equal(outputs, y[:40, -1] if name == "burgers_16" else y[:40])
    assert grid.shape == x.shape[1:]


def with_peak_memory(job):
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@every_format
def test_a_slice_needs_little_memory(path, write):
    tensor = np.arange(200 * 10 * 256).reshape(200, 10, 256) % 251.0
    write(path, {"tensor": tensor})
    read(path, count=1)
    (_, outputs, _), peak = with_peak_memory(lambda: read(path, count=20, stride=8))
    assert_array_equal(outputs, tensor[:20, -1, ::8])
    assert peak < tensor.nbytes / 4


@pytest.mark.parametrize("name", ["mat5", "mat5-zlib", "npz", "npz-zlib"])
def test_the_libraries_cannot_read_a_slice_in_little_memory(path, name):
    """Why these formats are sliced by hand. When this fails, use the library."""
    tensor = np.arange(200 * 10 * 256).reshape(200, 10, 256) % 251.0
    WRITERS[name](path, {"tensor": tensor})

    def first_function():
        if name.startswith("mat"):
            return loadmat(path, variable_names=["tensor"])["tensor"][0]
        with np.load(path, mmap_mode="r") as archive:
            return archive["tensor"][0]

    assert with_peak_memory(first_function)[1] >= tensor.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 4}, "holds 3 functions"),
        ({"count": 0}, "count must be a fixed whole"),
        ({"stride": 1.5}, "stride must be a fixed whole"),
        ({"stride": (2, 2)}, "one integer or 1"),
        ({"times": [0]}, "two times"),
        ({"times": [0, 5]}, "indices into the file's 5 times"),
        ({"times": [0.0, 2.0]}, "integer indices"),
        ({"outputs": "v"}, "no array named 'v'"),
        ({"inputs": "v"}, "no array named 'v'"),
        ({"outputs": "x"}, "`inputs=`"),
        ({"inputs": "x", "outputs": "x", "times": [0, 1]}, "no axis of times"),
        ({"inputs": "short"}, "different numbers of functions"),
    ],
)
def test_bad_options_are_named(path, options, message):
    write_npz(path, {"x": np.ones((3, 8)), "y": np.ones((3, 5, 8)), "short": np.ones((2, 8))})
    with pytest.raises(ValueError, match=message):
        read(path, **options)


@every_format
def test_an_unknown_layout_lists_the_arrays(path, write):
    write(path, {"pressure": np.ones((3, 8)), "k": np.ones((3, 4), np.float32)})
    with pytest.raises(ValueError, match=r"'pressure' \(3, 8\) float64.*`inputs=`"):
        read(path)


def test_other_matlab_variables_are_passed_over(path):
    a = np.uint8([[1, 2], [3, 4]])
    savemat(path, {"note": "text", "options": {"nu": 0.1}, "z": 1j * a, "a": a, "u": a > 2})
    assert_array_equal(read(path)[:2], [a, a > 2])
    for name in ["note", "options", "z"]:
        with pytest.raises(ValueError, match="real numbers"):
            read(path, inputs=name)


def test_what_is_no_data_file(path):
    with pytest.raises(FileNotFoundError):
        read(path)
    with pytest.raises(ValueError, match="directory"):
        read(path.parent)
    for contents, message in [(b"", "empty"), (b"x,y\n1,2\n" * 40, "not an HDF5")]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            read(path)
    write_npz(path, {"x": np.full((2, 4), None), "y": np.ones((2, 4))})
    with pytest.raises(ValueError, match="pickled"):
        read(path)


@pytest.mark.parametrize("shape", [(10**12, 8), (2, 10**12), (100, 8)])
def test_shapes_declared_without_data(path, shape):
    header = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, description)
    with zipfile.ZipFile(path, "w") as archive:
        for name in "xy":
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(ValueError, match="damaged"):
        read(path)
    for chunks in [None, (1, 8)]:
        with h5py.File(path, "w") as file:
            for name in "xy":
                file.create_dataset(name, shape, "f8", chunks=chunks)
        with pytest.raises(ValueError, match="damaged"):
            read(path)


def test_a_selection_beyond_the_free_memory_is_refused(path, monkeypatch):
    write_npz(path, {"x": np.ones((100, 8)), "y": np.ones((100, 8))})
    monkeypatch.setattr("numpyro_ino.io.readers.arrays.host_limit", lambda: 5000)
    with pytest.raises(MemoryError, match="`count`"):
        read(path)
    assert read(path, count=10)[0].shape == (10, 8)


def damage(contents, rng):
    damaged, position = bytearray(contents), rng.integers(len(contents))
    match rng.integers(4):
        case 0:
            del damaged[position:]
        case 1:
            damaged[position] ^= 1 << rng.integers(8)
        case 2:
            damaged[position : position + 4] = rng.bytes(4)
        case 3:
            damaged[position : position + 8] = rng.choice([b"\xff" * 8, b"\x7f" * 8])
    return damaged


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_files_give_an_error_or_a_result(path, rng, name):
    x, y = rng.random((3, 8)), rng.random((3, 2, 8))
    WRITERS[name](path, {"x": x, "y": y})
    contents, messages = path.read_bytes(), []
    for _ in range(150):
        path.write_bytes(damage(contents, rng))
        try:
            inputs, outputs, grid = read(path)
        except ValueError as error:
            messages.append(str(error))
            continue
        assert inputs.shape == outputs.shape == (len(inputs), *grid.shape)
        if "zlib" in name:  # Checksums cover every value.
            assert_array_equal([inputs, outputs], [x, y[:, -1]])
    assert len(messages) > 20
    assert all(path.name in message or "puts" in message for message in messages)
