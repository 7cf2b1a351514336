import h5netcdf
import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.io import netcdf_file
from test_read import assert_reads, assert_reads_a_slice, assert_refuses_truncation
from test_read_layouts import assert_reads_open, read_open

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
    with pytest.raises(ValueError, match="`boundary=`"):
        read(path)
    assert assert_reads_open(path, u[:, 0], u[:, -1]).length == (2.5,)
    assert_reads_open(path, u[:, 3], u[:, 1], times=[3, 1])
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
        assert_allclose(read_open(path)[:2], [u, u], atol=0.001)
    # A missing value that is declared in another type, and the library's undeclared one.
    for fill, attributes in [(1e20, {"missing_value": 1e20}), (9.969209968386869e36, {})]:
        stored = np.nan_to_num(u, nan=fill).astype("f4")
        with h5netcdf.File(path, "w") as file:
            file.dimensions = {"run": 3, "point": 8}
            for name in "xy":
                file.create_variable(name, ("run", "point"), data=stored).attrs.update(attributes)
        assert_allclose(read_open(path)[1], u, atol=0.001)


NAN, PACKED = np.nan, {"scale_factor": 0.5, "add_offset": 100.0}
# The stored type and values, the attributes, and what they stand for.
INVALID = [
    ("f4", [0.1, 0, 10.1, 11], {"valid_range": np.array([0.1, 10.1])}, [0.1, NAN, 10.1, NAN]),
    ("f8", [-1, 0, 1e9], {"valid_min": 0}, [NAN, 0, 1e9]),
    ("i4", [-1, 9, 10], {"valid_max": 9.6}, [-1, 9, NAN]),
    ("i2", [-1, 0, 10, 11], {"valid_range": np.int16([0, 10]), **PACKED}, [NAN, 100, 105, NAN]),
    (
        "i2",
        [-1, 0, 10, 11],
        {"valid_range": np.array([100.0, 105]), **PACKED},
        [NAN, 100, 105, NAN],
    ),
    ("i2", [-1, 0, 3], {"valid_min": np.int16(0), "scale_factor": -2.0}, [NAN, 0, -6]),
    ("i1", [1, -56, -3], {"_Unsigned": "true", "valid_range": np.int8([0, -6])}, [1, 200, NAN]),
    ("i2", [-1, 0, 10, 11], {"valid_range": "0, 10"}, [NAN, 0, 10, NAN]),
    ("f4", [-1, 0, 10, 11], {"valid_max": "1e1f", "valid_min": "none"}, [-1, 0, 10, NAN]),
    ("i1", [1, -56, -3], {"_Unsigned": "true", "valid_max": np.int16(250)}, [1, 200, NAN]),
    ("i2", [-2, -32767], {"_Unsigned": "true", **PACKED}, [32867, NAN]),
    ("i2", [2, -32767, -32768], PACKED, [101, NAN, -16284]),
    ("i2", [-1, -32767], {"_FillValue": np.int16(-1)}, [NAN, -32767]),
    ("i2", [-1, -32767, 1], {"missing_value": np.int16(-1)}, [NAN, NAN, 1]),
    ("i4", [1, -2147483647], {}, [1, NAN]),
    ("f8", [1, 9.969209968386869e36], {}, [1, NAN]),
    ("i1", [1, -127], {}, [1, -127]),
]
ONLY_NETCDF4 = [
    ("u1", [1, 255], {}, [1, 255]),
    ("u2", [1, 65535], {}, [1, NAN]),
    ("u4", [1, 4294967295], {}, [1, NAN]),
    ("i8", [1, -9223372036854775806], {}, [1, NAN]),
    ("u8", [1, 18446744073709551614], {}, [1, NAN]),
]


@pytest.mark.parametrize(
    ("classic", "dtype", "stored", "attributes", "expected"),
    [(True, *case) for case in INVALID] + [(False, *case) for case in INVALID + ONLY_NETCDF4],
)
def test_invalid_values_and_default_fills_are_gaps(
    path, classic, dtype, stored, attributes, expected
):
    stored, dimensions = np.array([stored] * 2, dtype), ("run", "lon")
    with (netcdf_file if classic else h5netcdf.File)(path, "w") as file:
        if classic:
            file.createDimension("run", 2), file.createDimension("lon", len(expected))
            variable = file.createVariable("v", dtype, dimensions)
            variable[:] = stored
            for name, value in attributes.items():
                setattr(variable, name, value)
        else:
            file.dimensions = {"run": 2, "lon": len(expected)}
            file.create_variable("v", dimensions, data=stored).attrs.update(attributes)
    assert_allclose(read(path, inputs="v", outputs="v")[1], [expected] * 2, rtol=1e-6)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
@pytest.mark.parametrize(("start", "frequency"), [("2001-02", "MS"), ("1999-01", "ME")])
def test_months_make_an_even_axis_in_any_calendar(path, rng, write, calendar, start, frequency):
    dates = xr.date_range(start, periods=49, freq=frequency, calendar=calendar, use_cftime=True)
    u = rng.random((3, 49))
    write(dict.fromkeys("xy", (("run", "time"), u)), {"time": dates})
    grid = assert_reads(path, u, u)
    assert (grid.boundary, grid.length) == (("open",), ((dates[-1] - dates[0]).days,))


@pytest.mark.parametrize("units", ["months since 2000-01-01", "seconds since the start"])
def test_times_that_are_no_dates_stay_numbers(path, rng, write, units):
    u = rng.random((3, 6))
    write(dict.fromkeys("xy", (("run", "time"), u)), {"time": ("time", LON, {"units": units})})
    assert_allclose(assert_reads(path, u, u).coordinates[0], LON)


def test_gaussian_latitudes(path, rng, write):
    lat, u = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(32)[0])), rng.random((3, 32))
    marks = {"axis": "Y", "valid_range": [-80.0, 80.0]}
    write(dict.fromkeys("xy", (("time", "lat"), u)), {"lat": ("lat", lat[::-1], marks)})
    assert_allclose(assert_reads(path, u[:, ::-1], u[:, ::-1]).coordinates[0], lat, atol=0.1)


@given(
    west=st.integers(0, 35),
    size=st.integers(4, 36),
    cut=st.sampled_from([0, -180]),
    order=st.sampled_from([np.sort, np.flip, np.asarray]),
    stride=st.sampled_from([1, 2, 3]),
)
def test_values_stay_at_their_longitudes(tmp_path_factory, west, size, cut, order, stride):
    path = tmp_path_factory.mktemp("read") / "data.nc"
    lon = order((10.0 * (west + np.arange(size)) - cut) % 360 + cut)
    u = np.array([np.cos(np.radians(lon)), np.sin(np.radians(lon))])
    xr.Dataset(dict.fromkeys("xy", (("run", "lon"), u)), {"lon": lon}).to_netcdf(
        path, engine="scipy"
    )
    if (size - 1) == stride:
        stride = 1
    (real, imaginary), _, grid = read(path, stride=stride)
    assert_allclose(real + 1j * imaginary, np.exp(1j * np.radians(grid.coordinates[0])), atol=1e-9)
    assert_allclose(np.diff(grid.coordinates[0]), 10 * stride)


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
    assert_reads_open(path, u, u.swapaxes(1, 2))
    write({"x": (("p", "q", "r"), u), "y": (("q", "p", "r"), u)})
    with pytest.raises(ValueError, match="function_axis"):
        read_open(path)
    assert_reads_open(path, u.swapaxes(0, 1), u, function_axis="q")

    write({"x": (("run", "q"), u[0]), "y": (("run", "frame", "q"), u)})
    with pytest.raises(ValueError, match="time_axis='frame'"):
        read_open(path)
    assert_reads_open(path, u[0], u[:, -1], time_axis="frame")
    assert_reads_open(path, u[0], u.swapaxes(1, 2), ndim=1)
    assert_reads_open(path, u[0].T, u[:, -1].T, axes=("x run", "x time run"))
    with pytest.raises(ValueError, match="same name"):
        read_open(path, axes=("run x", "x time run"))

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
        read_open(path, **names)
    assert assert_reads_open(path, u[:3, ::-1], u[:3, ::-1], count=3, **names).length == (7.0,)


def test_a_variable_shorter_than_its_unlimited_dimension(path, rng):
    u = rng.random((4, 8))
    with h5netcdf.File(path, "w") as file:
        file.dimensions = {"time": None, "lon": 8}
        file.resize_dimension("time", 4)
        file.create_variable("x", ("time", "lon"), data=u)
        file.create_variable("y", ("time", "lon"), data=u, chunks=(8, 8))
    with h5py.File(path, "r+") as file:
        file["y"].resize(3, axis=0)
    with pytest.raises(ValueError, match="never written"):
        read(path)
    assert_reads(path, u[:3], u[:3], count=3)


def test_netcdf_is_read_in_slices(path, write):
    states = np.arange(200 * 10 * 256).reshape(200, 10, 256) % 251.0
    write({"u": (("run", "time", "lat"), states[..., ::-1])}, {"lat": np.linspace(60, 9, 256)})
    assert_reads_a_slice(path, states)


def test_cdf5_gets_its_remedy(path):
    path.write_bytes(b"CDF\x05" + bytes(60))
    with pytest.raises(ValueError, match="nccopy"):
        read(path)


def test_truncated_files_are_refused(path, rng, write):
    write(dict.fromkeys("xy", (("run", "r"), rng.random((30, 8)))))
    assert_refuses_truncation(path)


def test_a_valid_range_of_other_units_is_refused_but_many_flags_are_gaps(path, rng):
    def read_back(values, limits):
        xr.Dataset({"v": (("time", "lat"), values, {"valid_range": limits})}).to_netcdf(path)
        return read(path, inputs="v", outputs="v")[0]

    celsius = rng.normal(10, size=(5, 20))
    with pytest.raises(ValueError, match=r"Nearly all.*185.*`valid_range`"):
        read_back(celsius, [185.0, 330.0])
    land = np.arange(20) > 0
    assert_allclose(read_back(np.where(land, -99, celsius), [-5, 40]), np.where(land, NAN, celsius))
    counts = np.uint8([[0, 200, 254, 255]] * 2)
    assert_allclose(read_back(counts, np.int8([0, -2]))[0], [0, 200, 254, NAN])
