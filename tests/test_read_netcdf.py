import h5netcdf
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from test_read import damage
from test_read_layouts import assert_reads

from numpyro_ino import read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LAT, LON = np.linspace(25, 0, 6), np.linspace(100, 150, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.nc"


@pytest.fixture(params=["h5netcdf", "scipy"])
def write(request, path):
    def write(variables, coords=None, **options):
        xr.Dataset(variables, coords).to_netcdf(path, engine=request.param, **options)

    return write


@pytest.mark.parametrize("first", ["sample", "time"])
def test_dimensions_are_matched_by_name(path, rng, write, first):
    f, u = rng.random((2, 6, 6, 6))
    variables = {
        "wind": (("lat", first, "lon"), f.transpose(1, 0, 2)),
        "rain": (("lon", "lat", first), u.T),
    }
    write(variables, {"lat": LAT, "lon": LON})
    with pytest.raises(ValueError, match="`inputs=` and `outputs=`"):
        read(path)
    names = {"inputs": "wind", "outputs": "rain"}
    grid = assert_reads(path, f[:, ::-1], u[:, ::-1], **names)
    assert grid.boundary == ("open", "open")
    assert_allclose(grid.coordinates, [LAT[::-1], LON], atol=1e-12)
    grid = assert_reads(path, f[:2, ::-2, ::4], u[:2, ::-2, ::4], count=2, stride=(2, 4), **names)
    assert_allclose(grid.coordinates[0], LAT[::-2], atol=1e-12)
    assert_allclose(grid.coordinates[1], LON[::4])


def test_runs_times_levels_and_channels(path, rng, write):
    u = rng.random((6, 6, 6, 6))
    dimensions = ("component", "level", "r", "date", "member")
    dates = np.arange("2000-01", "2000-07", dtype="datetime64[M]").astype("datetime64[ns]")
    write({"flow": (dimensions, u.T[:, None])}, {"date": dates, "r": np.arange(6) / 2})
    assert assert_reads(path, u[:, 0], u[:, -1]).length == (2.5,)
    assert_reads(path, u[:, 3], u[:, 1], times=[3, 1])
    assert assert_reads(path, u[:, 0], u[:, -1], boundary="periodic").length == (3.0,)


def test_fill_values_and_packing(path, rng, write):
    u = rng.uniform(270, 300, (3, 8))
    u[1, 2] = np.nan
    encodings = [
        {"_FillValue": -9999.0},
        {"dtype": "f4", "_FillValue": None, "missing_value": np.float32(1e20)},
        {"dtype": "i2", "_FillValue": -32767, "scale_factor": 0.001, "add_offset": 285.0},
    ]
    for encoding in encodings:
        write(dict.fromkeys("xy", (("run", "point"), u)), encoding=dict.fromkeys("xy", encoding))
        assert_allclose(read(path)[:2], [u, u], atol=0.001)
    # A missing value that is declared in another type, and the library's undeclared one.
    for fill, attributes in [(1e20, {"missing_value": 1e20}), (9.969209968386869e36, {})]:
        stored = np.nan_to_num(u, nan=fill).astype("f4")
        with h5netcdf.File(path, "w") as file:
            file.dimensions = {"run": 3, "point": 8}
            for name in "xy":
                file.create_variable(name, ("run", "point"), data=stored).attrs.update(attributes)
        assert_allclose(read(path)[1], u, atol=0.001)


@pytest.mark.parametrize(
    ("lon", "boundary", "length"),
    [
        (np.arange(6) * 60.0, "periodic", 360),
        (np.arange(6) * 60.0 - 150, "periodic", 360),
        (np.linspace(0, 360, 6), "periodic", 360),
        (np.array([340.0, 350, 0, 10, 20, 30]), "open", 50),
    ],
)
def test_only_a_whole_circle_of_longitudes_is_periodic(path, rng, write, lon, boundary, length):
    u = rng.random((3, 6))
    write(dict.fromkeys(["inputs", "outputs"], (("time", "lon"), u)), {"lon": lon})
    grid = assert_reads(path, u, u)
    assert (grid.boundary, grid.length) == ((boundary,), (length,))
    assert_allclose(np.exp(1j * np.radians(grid.coordinates[0])), np.exp(1j * np.radians(lon)))


def test_doubt_is_refused_with_a_remedy_that_works(path, rng, write):
    u = rng.random((6, 6, 6))
    write({"sst": (("time", "lat", "lon"), u)})
    with pytest.raises(ValueError, match="both `inputs` and `outputs`"):
        read(path)
    assert_reads(path, u, u, inputs="sst", outputs="sst")

    write({"x": (("p", "q", "r"), u), "y": (("p", "r", "q"), u)})
    assert_reads(path, u, u.swapaxes(1, 2))
    write({"x": (("p", "q", "r"), u), "y": (("q", "p", "r"), u)})
    with pytest.raises(ValueError, match="function_axis"):
        read(path)
    assert_reads(path, u.swapaxes(0, 1), u, function_axis="q")

    write({"x": (("run", "q"), u[0]), "y": (("run", "frame", "q"), u)})
    with pytest.raises(ValueError, match="time_axis='frame'"):
        read(path)
    assert_reads(path, u[0], u[:, -1], time_axis="frame")
    assert_reads(path, u[0], u.swapaxes(1, 2), ndim=1)

    write(dict.fromkeys("xy", (("run", "uv", "lon"), u[:, :2])))
    with pytest.raises(ValueError, match="`ndim=1` for channels"):
        read(path)
    assert_reads(path, u[:, :2].swapaxes(1, 2), u[:, :2].swapaxes(1, 2), ndim=1)

    write({"x": (("run", "lat"), u[0]), "y": (("run", "lon"), u[0])})
    with pytest.raises(ValueError, match="share no grid"):
        read(path)

    write(dict.fromkeys("xy", (("run", "lat"), u[0])), {"lat": LAT**2})
    with pytest.raises(ValueError, match=r"'lat'.*not evenly spaced.*`length`"):
        read(path)
    assert_reads(path, u[0, :, ::-1], u[0, :, ::-1], length=1.0)


def test_functions_of_time(path, rng, write):
    f, u = rng.random((2, 6, 6))
    write({"x": (("run", "time"), f), "y": (("time", "run"), u.T)}, {"time": LON})
    assert_allclose(assert_reads(path, f, u).coordinates[0], LON)


def test_groups_and_unwritten_records(path, rng):
    u = rng.random((4, 8))
    with h5netcdf.File(path, "w") as file:
        file.dimensions = {"run": 4, "r": 8}
        file.create_variable("r", ("r",), data=np.arange(8.0)[::-1])
        file.create_variable("model/f", ("run", "r"), data=u)
        file.create_variable("model/g", ("run", "r"), "f8")[:3] = u[:3]
    names = {"inputs": "model/f", "outputs": "model/g"}
    with pytest.raises(ValueError, match="never written"):
        read(path, **names)
    assert assert_reads(path, u[:3, ::-1], u[:3, ::-1], count=3, **names).length == (7.0,)


def test_damaged_classic_files(path, rng):
    u = rng.random((3, 8))
    xr.Dataset(dict.fromkeys("xy", (("run", "r"), u))).to_netcdf(path, engine="scipy")
    contents, refused = path.read_bytes(), 0
    for _ in range(60):
        path.write_bytes(damage(contents, rng))
        try:
            assert_array_equal(read(path)[0].shape[1:], read(path)[2].shape)
        except ValueError:
            refused += 1
    assert refused > 10
