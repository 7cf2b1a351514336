"""Where both sides have labels, they are aligned by them or refused."""

import jax
import numpy as np
import numpyro
import pandas
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from problems import close, smooth_pairs

import numpyro_ino as ino
from numpyro_ino.labels import Labels
from numpyro_ino.labels.axes import drawable, matching_order, restored, stored
from numpyro_ino.preprocessing.arguments import Arguments

F, U, GRID = smooth_pairs(30)
N, KEY = 24, jax.random.key(0)
RUNS = pandas.Index([f"r{k}" for k in range(30)], name="run")
COLUMNS = [f"t{k}" for k in range(12)]
TABLE = pandas.DataFrame({"load": F[:, 0], "material": ["steel", "zinc", "tin"] * 10}, RUNS)
SHIFTED = U + TABLE[["material"]].map({"steel": 0, "zinc": 3, "tin": -2}.get).to_numpy(float)
LONGITUDES = np.arange(0, 360, 30.0)


def prior():
    return ino.FourierConv(2, 0.1) + ino.Bias(0.5) >> ino.Erf() >> ino.Linear(10.0)


def fit(inputs, outputs, grid=GRID, **options):
    return ino.fit(inputs, outputs, grid, method="map", prior=prior, progress=False, **options)


def read(inputs=F, outputs=U, grid=GRID, parameters=None, noise=None, groups=None):
    return Arguments.of(inputs, outputs, grid, None, parameters, noise, groups, None, False)


def table(values, index=RUNS):
    return pandas.DataFrame(values, index, COLUMNS)


def array(values, dim="lon", labels=LONGITUDES):
    return xarray.DataArray(values, {"run": RUNS, dim: labels}, ("run", dim))


def west_to_east(values):
    return values.assign_coords(lon=(values.lon + 180) % 360 - 180).sortby("lon")


@pytest.fixture(scope="module")
def from_tables():
    return fit(table(F)[:N], table(SHIFTED)[:N], parameters=TABLE)


@pytest.fixture(scope="module")
def from_arrays():
    return fit(array(F)[:N], array(U)[:N])


@given(st.permutations(range(30)), st.sampled_from([table, array]), st.sampled_from([table, array]))
def test_runs_are_paired_by_label_in_any_container(order, of_inputs, of_outputs):
    def shuffled(values):
        return values.isel(run=order) if hasattr(values, "isel") else values.iloc[order]

    scalars = xarray.Dataset({"a": ("run", F[:, 0]), "b": ("run", F[:, 1])}, {"run": RUNS})
    groups, noise = pandas.Series(np.arange(30) // 10, RUNS), of_outputs(F**2)
    data = read(
        *map(shuffled, [of_inputs(F)]),
        of_outputs(U),
        GRID,
        *map(shuffled, (scalars, noise, groups)),
    )
    close(
        (data.pairs.inputs[..., 0], data.pairs.parameters, data.noise[..., 0]),
        (F, F[:, :2], F**2),
        0,
    )
    assert data.groups.tolist() == groups.tolist()


@pytest.mark.parametrize("labelled", [table, array])
def test_runs_whose_labels_partly_overlap_are_refused(labelled, from_tables):
    with pytest.raises(ValueError, match=r"inputs lacks 1 of the 29 runs of outputs: \[r29\]"):
        read(labelled(F)[:-1], labelled(U)[1:])
    with pytest.raises(ValueError, match=r"inputs lacks .*r29"):
        from_tables.update(table(F)[N:-1], table(U)[N + 1 :], parameters=TABLE)
    with pytest.raises(ValueError, match=r"truth lacks .*r24"):
        from_tables.predict(table(F)[N:-1], parameters=TABLE).relative_error(table(U)[N + 1 :])


def test_a_default_index_is_no_label_unless_the_other_rows_were_rearranged():
    plain = pandas.DataFrame(F)
    for other in (plain.sort_values(0), plain.set_axis(np.r_[0:5, 6:31])):
        for pair in ((plain, other), (other, plain)):
            with pytest.raises(ValueError, match=r"default index.*by label or by position"):
                read(*pair)
    for index in (RUNS, pandas.RangeIndex(100, 130)):
        close(read(plain, pandas.DataFrame(U, index)).pairs.inputs[..., 0], F, 0)
    named = plain.rename_axis("run")
    close(read(named.sort_values(0), named).pairs.inputs[..., 0], F, 0)


def test_runs_that_cannot_be_paired_are_refused():
    with pytest.raises(ValueError, match="outputs has no labels to say which"):
        read(table(F), U, parameters=TABLE[::-1])
    twice = pandas.Index([*"abcdefghijklmno"] * 2)
    close(read(table(F, twice), table(U, twice)).pairs.inputs[..., 0], F, 0)
    with pytest.raises(ValueError, match="several runs labelled"):
        read(table(F, twice)[::-1], table(U, twice))
    with pytest.raises(ValueError, match="no label for run 29"):
        read(groups=["a", "b"] * 14 + ["a", None])


def test_levels_and_coordinates_that_are_no_index_label_too():
    levels = pandas.MultiIndex.from_product([range(5), range(5)], names=["case", "seed"])
    swapped = table(F[:25], levels).swaplevel().sort_index()
    close(read(swapped, table(U[:25], levels)).pairs.inputs[..., 0], F[:25], 0)
    coordinates = {"run": ("sample", RUNS), "lon": ("i", LONGITUDES)}
    inputs, outputs = (xarray.DataArray(x, coordinates, ("sample", "i")) for x in (F, U))
    close((data := read(inputs[::-1], outputs)).pairs.inputs[..., 0], F, 0)
    rolled = inputs.assign_coords(lon=inputs.lon - 360).roll(i=3, roll_coords=True)
    close(data.names.inputs.read("inputs", rolled, GRID).values, F, 0)


def test_the_grids_points_in_another_order_are_refused_after_plain_arrays():
    labelled = array(F, "x", GRID.coordinates[0])
    close(Labels().read("inputs", labelled, GRID).values, F, 0)
    with pytest.raises(ValueError, match="the grid's points in another order"):
        Labels().read("inputs", labelled[:, ::-1], GRID)


def test_arviz_gets_the_runs_labels_and_a_time_zone_is_saved(tmp_path):
    days = pandas.date_range("2001-03-20", periods=12, tz="Europe/Paris")
    inputs, outputs = (array(x, "time", days) for x in (F, U))
    posterior = fit(inputs[:N], outputs[:N])
    posterior.update(inputs[N:][::-1], outputs[N:][::-1]).save(tmp_path / "zoned.nc")
    loaded = ino.load(tmp_path / "zoned.nc")
    close(loaded.idata.observed_data["outputs"].sel(run=RUNS).values, U)
    assert loaded.predict(inputs[:1]).to_xarray().indexes["time"].equals(days)


def test_later_tables_are_aligned_and_their_labels_are_saved(from_tables, tmp_path):
    from_tables.save(tmp_path / "tables.nc")
    expected = from_tables.predict(F[N:], parameters=TABLE[N:].to_numpy())
    assert expected.relative_error(SHIFTED[N:]).mean() < 0.2
    as_text, jumbled = table(F)[N:].sort_index(axis=1), TABLE[::-1][["material", "load"]]
    for posterior in (from_tables, ino.load(tmp_path / "tables.nc")):
        prediction = posterior.predict(as_text, parameters=jumbled)
        close(prediction.mean, expected.mean)
        truth = table(SHIFTED).iloc[::-1, ::-1]
        close(prediction.relative_error(truth), expected.relative_error(SHIFTED[N:]))
    close(from_tables.predict(as_text.iloc[0], parameters=TABLE.iloc[N]).mean, expected.mean[0])
    in_order = from_tables.update(F[N:], SHIFTED[N:], parameters=TABLE[N:])
    by_label = from_tables.update(as_text[::-1], table(SHIFTED)[N:], parameters=jumbled)
    close(*(x.predict(F[:2], parameters=TABLE[:2]).mean for x in (in_order, by_label)))


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        (table(F).rename(columns={"t3": "s3"}), TABLE, "columns are .* but the surrogate has"),
        (table(F).T, TABLE, r"pass inputs\.T"),
        (F[:5].T, TABLE[:5], r"pass inputs\.T"),
        (F, TABLE.replace("tin", "lead"), r"'lead'.*categories \['steel', 'tin', 'zinc'\]"),
        (F, TABLE.T, r"Pass parameters\.T"),
        (F, TABLE.assign(load=-9999), "run 0 hold the fill value -9999"),
    ],
)
def test_later_tables_that_differ_are_refused(from_tables, inputs, parameters, message):
    with pytest.raises(ValueError, match=message):
        from_tables.predict(inputs, parameters=parameters)


def test_tables_as_people_save_them():
    gappy = pandas.DataFrame(U.copy()).convert_dtypes()
    gappy.iloc[3, 4] = pandas.NA
    assert np.argwhere(np.isnan(read(outputs=gappy).pairs.outputs)).tolist() == [[3, 4, 0]]
    indicators = np.eye(3)[[0, 2, 1] * 10]
    for scalars in (TABLE, TABLE.astype({"material": "category"}), TABLE.astype(str)):
        close(read(parameters=scalars).pairs.parameters, np.c_[F[:, 0], indicators], 1e-15)
    from_a_file = pandas.DataFrame(F, columns=np.arange(12) / 4).rename(columns=str)
    close(read(from_a_file.iloc[:, np.argsort(COLUMNS)]).pairs.inputs[..., 0], F, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": F.T, "outputs": U.T}, r"pass outputs\.T"),
        ({"inputs": table(F), "outputs": table(U).T}, r"pass outputs\.T"),
        ({"outputs": table(U).reset_index()}, r"column 'run' of outputs.*set_index\('run'\)"),
        ({"parameters": TABLE.reset_index()}, r"differs in every run.*set_index\('run'\)"),
        ({"parameters": TABLE.assign(load=["1"] * 29 + ["n/a"])}, "'load'.*'n/a' in the row r29"),
        ({"parameters": TABLE.replace("tin", None)}, "'material'.*no value in the row r2"),
        ({"parameters": TABLE.assign(load=pandas.Timestamp(0))}, "'load'.*dates"),
    ],
)
def test_a_bad_table_gets_its_own_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        read(**options)


def test_longitudes_are_matched_in_either_convention(from_arrays):
    expected, new = from_arrays.predict(F[N:]), west_to_east(array(F)[N:])
    rounded = new.assign_coords(lon=new.lon.astype("f4") + 0.01)
    for inputs in (new, rounded, list(new)):
        close(from_arrays.predict(inputs).mean, expected.mean)
    close(expected.relative_error(west_to_east(array(U)[N:])), expected.relative_error(U[N:]))
    data = read(west_to_east(array(F)), array(U), ...)
    assert not data.source.crosses
    close(data.pairs.inputs[..., 0], F, 0)


def test_other_coordinates_are_refused_unless_their_grid_is_given(from_arrays):
    for inputs, message in (
        (array(F, labels=LONGITUDES / 10 + 7), "coordinates of 'lon' are"),
        (array(F, labels=LONGITUDES + 15), "coordinates of 'lon' are"),
        (array(F, "longitude"), "Rename them"),
    ):
        with pytest.raises(ValueError, match=message):
            from_arrays.predict(inputs)
    f, _, finer = smooth_pairs(30, 24)
    inputs = array(f, labels=np.arange(0, 360, 15.0))
    result = from_arrays.predict(west_to_east(inputs), grid=finer).to_xarray()
    assert result.lon.equals(inputs.lon)
    close(result["mean"].values[:, ::2], from_arrays.predict(F).mean)
    with pytest.raises(ValueError, match="coordinates of 'lon' are"):
        from_arrays.predict(inputs.assign_coords(lon=inputs.lon / 2), grid=finer)


def test_nodes_are_matched_by_their_numbers(rng):
    mesh, numbers = ino.Mesh(rng.random((12, 2))), 100 + rng.permutation(12)
    labels = Labels.of("inputs", values := array(F, "node", numbers), mesh)
    close(labels.read("inputs", values.sortby("node"), mesh).values, F, 0)
    with pytest.raises(ValueError, match="coordinates of 'node' are"):
        labels.read("inputs", array(F, "node", numbers + 1), mesh)
    line = ino.Mesh(x := rng.random(12))
    close(read(F, array(U, "x", x).sortby("x"), line).pairs.outputs[..., 0], U, 0)


@pytest.mark.slow
def test_a_region_across_the_dateline_is_one_axis_and_keeps_its_stored_order(tmp_path):
    labels = 150 + 5.0 * np.arange(12)
    inputs, outputs = (west_to_east(array(x, labels=labels)) for x in (F, U))
    fit(inputs[:N], outputs[:N], ...).save(tmp_path / "pacific.nc")
    posterior = ino.load(tmp_path / "pacific.nc")
    assert posterior.grid == ino.Grid.from_coordinates(labels, boundary="open")
    plain, stored_order = fit(F[:N], U[:N], posterior.grid), np.r_[6:12, 0:6]
    expected = plain.predict(F[N:])
    close(posterior.predict(inputs[N].values[:, None]).mean, expected.mean[0, stored_order])
    for new in (inputs[N:], inputs[N:].values):
        prediction = posterior.predict(new)
        close(prediction.interval(), [x[:, stored_order] for x in expected.interval()])
    assert prediction.to_xarray().lon.equals(inputs.lon)
    close(prediction.to_xarray()["mean"].values, prediction.mean)
    close(prediction.log_prob(outputs[N:].values), expected.log_prob(U[N:]))
    close(prediction.project(np.eye(12)[:2]).mean, prediction.mean[:, :2])
    close(prediction.sample(KEY), expected.sample(KEY)[:, stored_order])
    paths = (x.rollout(y[N], 2, key=KEY, count=1) for x, y in ((posterior, inputs), (plain, F)))
    close(next(paths), next(paths)[..., stored_order], 1e-6)
    assert posterior.idata.observed_data["outputs"].sortby("lon").values == pytest.approx(
        outputs[:N]
    )


MONTHS = pandas.date_range("2001", periods=12, freq="MS")
AXES = {
    "months": MONTHS,
    "mid-months": MONTHS + pandas.to_timedelta(MONTHS.days_in_month / 2, "D"),
    "noleap": xarray.date_range("2001", periods=12, freq="ME", calendar="noleap", use_cftime=True),
    "360_day": xarray.date_range("2001", periods=12, calendar="360_day", use_cftime=True),
    "zoned": pandas.date_range("2001-03-20", periods=12, tz="Europe/Paris"),
    "durations": pandas.to_timedelta(np.arange(12), "h"),
    "gaussian": np.degrees(np.arcsin(np.polynomial.legendre.leggauss(12)[0]))[::-1],
    "water year": np.r_[10:13, 1:10],
}


@pytest.mark.parametrize("labels", AXES.values(), ids=AXES)
def test_real_axes_form_a_grid_and_survive_a_file(labels):
    inputs, outputs = (array(x, "time", labels) for x in (F, U))
    data = read(inputs, outputs, ...)
    assert (data.grid.shape, data.out_channels, data.source.crosses) == ((12,), None, False)
    close(data.pairs.outputs[..., 0], U, 0)
    close(data.names.inputs.read("inputs", inputs[:, ::-1], data.grid).values, F, 0)
    assert restored(*stored(inputs.indexes["time"])).equals(inputs.indexes["time"])
    assert drawable(inputs.time, "time").dtype.kind in "iufMm"
    finer = ino.Grid(23, data.grid.length, origin=data.grid.origin, boundary="open", points="both")
    assert len(data.names.outputs.moved(data.grid, finer).axes(finer, None)["time"]) == 23


@given(st.permutations(range(7)), st.integers(-3, 3), st.floats(0.5, 50))
def test_labels_match_in_any_order_and_only_themselves(order, turns, step):
    wanted = step * np.arange(7)
    given = wanted[order] + 360 * turns
    assert np.take(order, matching_order(given, wanted, longitude=True)).tolist() == [*range(7)]
    assert (matching_order(given, wanted) is None) == bool(turns)
    assert matching_order(given + step / 2, wanted, longitude=True) is None


def test_your_own_models_inputs_keep_their_labels():
    def model(f, u):
        operator = ino.InfiniteNO(prior(), np.asarray(f), GRID, noise=0.1)
        numpyro.sample("u", operator, obs=u)

    posterior = ino.Posterior.from_samples(model, {}, table(F)[:N], U[:N])
    close(posterior.predict(table(F).iloc[:, ::-1]).mean, posterior.predict(F).mean)
