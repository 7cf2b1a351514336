"""Saving and loading, and damaged files."""

import dataclasses
import stat
import subprocess
import sys
from pathlib import Path

import h5py
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import GRID, NEW, F, U, close, model

import numpyro_ino as ino
from numpyro_ino.io import schema, storage
from numpyro_ino.io.encoding import unlisted_fields

FILES = Path(__file__).parent / "files"


@pytest.fixture(scope="module")
def posterior():
    samples = {"variance": np.array([0.3, 3.0]), "noise": np.array([0.1, 0.4])}
    return ino.Posterior.from_samples(model, samples, F, U)


@pytest.fixture(scope="module")
def saved(posterior, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "posterior.nc"
    posterior.save(path)
    return path


@pytest.mark.slow
def test_a_new_process_predicts_the_same(posterior, saved, tmp_path):
    script = (
        "import sys, numpy as np, numpyro_ino as ino;"
        f"p = ino.load(sys.argv[1]).predict({NEW.tolist()}); np.save(sys.argv[2], [p.mean, p.std])"
    )
    subprocess.run([sys.executable, "-c", script, saved, tmp_path / "out.npy"], check=True)
    prediction = posterior.predict(NEW)
    close(tuple(np.load(tmp_path / "out.npy")), (prediction.mean, prediction.std))
    with xarray.open_dataset(saved, group="posterior", engine="h5netcdf") as draws:
        assert draws["noise"].values.tolist() == [[0.1, 0.4]]


@pytest.mark.slow(after=14)
@pytest.mark.parametrize("path", sorted(FILES.glob("*.nc")), ids=lambda path: path.stem)
def test_released_files_predict_what_they_did(path, tmp_path):
    """`files/README.md` says what they hold. They must open in every later release."""
    ino.load(path).save(tmp_path / "again.nc")
    with np.load(path.with_suffix(".npz")) as arrays:
        arguments = dict(arrays)
    expected = arguments.pop("mean"), arguments.pop("std")
    prediction = ino.load(tmp_path / "again.nc").predict(**arguments)
    for found, saved in zip((prediction.mean, prediction.std), expected, strict=True):
        np.testing.assert_allclose(found, saved, rtol=0, atol=1e-5 * np.nanmax(np.abs(saved)))


def test_released_files_keep_what_predictions_do_not_show(tmp_path):
    def load(name):
        ino.load(FILES / f"format_1_{name}.nc").save(tmp_path / "again.nc")
        return ino.load(tmp_path / "again.nc")

    assert load("custom").solver == ino.Spectral(band=2, lapack=False)
    assert load("position").solver == ino.Dense(lapack=False)
    assert "first/variance" in load("custom").samples
    assert load("mcmc").solver == ino.Inducing(count=10, subset=12, seed=3, lapack=False)
    with xarray.open_dataset(tmp_path / "again.nc", group="sample_stats", engine="h5netcdf") as run:
        assert run["diverging"].shape == (2, 2)
    local = load("inducing")
    assert (local.prior, local.method, list(local.scores)) == ("local", "laplace", ["local"])
    assert local.notes
    assert local.pareto_k is not None
    assert local.idata.posterior["weights"].dims == ("chain", "draw", "input_channel")


def test_the_schema_has_every_class_and_every_field():
    rows = [*schema.SCHEMA.values(), schema.DRAWS]
    for row in (*rows, dataclasses.replace(schema.POSTERIOR, kind=ino.Posterior)):
        assert not unlisted_fields(row, row.kind), row.kind
        attributes = {field.name for field in dataclasses.fields(row.kind)}
        assert {*row.fields.values(), *row.unsaved} - {None} <= attributes, row.kind
        assert row.defaults.keys() <= row.fields.keys(), row.kind
    public = {getattr(ino.kernels, name) for name in ino.kernels.__all__}
    missing = (public | set(ino.solvers.SOLVERS.values())) - {row.kind for row in rows}
    assert missing == {ino.Kernel, ino.Activation, ino.KernelIntegral}


class Renamed(ino.Kernel):
    """`Linear` in some later release, with another name for its variance and a new field."""

    gain: float
    shift: float = 0.5
    structure, bind, twin = ino.Linear.structure, ino.Linear.bind, ino.Linear.twin


def test_a_class_can_be_renamed_and_gain_a_field(saved, tmp_path, monkeypatch):
    path, released = tmp_path / "later.nc", schema.SCHEMA["Linear"]

    def last_layer(path):
        layer = list(ino.load(path).kernel(1).layers())[-1]
        return type(layer), layer.gain, layer.shift

    monkeypatch.setitem(schema.SCHEMA, "Linear", schema.Row(Renamed, {"variance": "gain"}))
    assert last_layer(saved) == (Renamed, 1, 0.5)
    ino.load(saved).save(path, log_likelihood=False)  # `Renamed` cannot be evaluated

    row = schema.Row(Renamed, {"variance": "gain", "offset": "shift"}, defaults={"offset": 2.0})
    monkeypatch.setitem(schema.SCHEMA, "Linear", row)
    shifted = ino.load(saved)
    shifted.save(path, log_likelihood=False)
    monkeypatch.setitem(row.defaults, "offset", 3.0)
    assert (last_layer(path), last_layer(saved)) == ((Renamed, 1, 2), (Renamed, 1, 3))

    monkeypatch.setitem(schema.SCHEMA, "Linear", schema.Row(Renamed, {"variance": "gain"}))
    with pytest.raises(TypeError, match=r"would lose Renamed\.shift"):
        shifted.save(path, log_likelihood=False)

    monkeypatch.setitem(schema.SCHEMA, "Linear", released)
    with pytest.raises(ValueError, match=r"'offset'.*newer.*Upgrade"):
        ino.load(path)
    monkeypatch.delitem(schema.SCHEMA, "Linear")
    with pytest.raises(ValueError, match=r"'Linear'.*newer.*Upgrade"):
        ino.load(saved)


def test_format_1_is_verified_by_either_checksum(tmp_path):
    whole, path = (FILES / "format_1_custom.nc").read_bytes(), tmp_path / "old.nc"
    path.write_bytes(whole[:-1] + b"?")
    with pytest.raises(ValueError, match="damaged"):
        ino.load(path)
    path.write_bytes(whole[: whole.rindex(b"numpyro_ino sha256")])
    assert ino.load(path).prior == "custom"
    with h5py.File(path, "r+") as file:
        file["posterior/noise"][0, 0] = 0.2
    with pytest.raises(ValueError, match="damaged"):
        ino.load(path)


def test_foreign_newer_and_edited_files_are_named(saved, tmp_path):
    path = tmp_path / "other.nc"
    path.write_text("x, y\n1, 2\n")
    with pytest.raises(ValueError, match="not written by"):
        ino.load(path)
    xarray.Dataset({"x": 1}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="not written by"):
        ino.load(path)
    path.write_bytes(saved.read_bytes())
    with h5py.File(path, "r+") as file:
        file["posterior/noise"][0, 0] = 0.2
    with pytest.raises(ValueError, match="damaged"):
        ino.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = storage.FORMAT_VERSION + 1
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        ino.load(path)


@settings(max_examples=150)
@given(st.floats(0, 1), st.binary(max_size=40), st.sampled_from(["cut", "overwrite", "insert"]))
def test_damage_gives_a_clear_error_or_the_right_result(saved, where, junk, kind):
    whole, path = saved.read_bytes(), saved.with_name("damaged.nc")
    at = int(where * len(whole))
    tail = {"cut": b"", "overwrite": junk + whole[at + len(junk) :], "insert": junk + whole[at:]}
    path.write_bytes(whole[:at] + tail[kind])
    try:
        outcome = ino.load(path).samples["noise"].tolist()
    except ValueError as error:
        outcome = "damaged" in str(error) or "not written by" in str(error)
    assert outcome in (True, [0.1, 0.4])


def test_a_kernel_with_a_function_is_refused_and_leaves_the_old_file(tmp_path):
    path = tmp_path / "posterior.nc"
    path.write_bytes(b"old")

    def with_function(f, u):
        kernel = ino.FourierConv(1, 0.01) >> ino.Activation(jnp.sin) >> ino.Linear()
        numpyro.sample("u", ino.InfiniteNO(kernel, f, GRID, noise=0.1), obs=u)

    with pytest.raises(TypeError, match="Activation holds a function"):
        ino.Posterior.from_samples(with_function, {}, F, U).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("share", [0.01, 0.5, 0.9999])
def test_a_save_that_runs_out_of_space_leaves_the_old_file(posterior, saved, tmp_path, share):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "posterior.nc", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * saved.stat().st_size), limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            posterior.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_permissions(posterior, tmp_path, mode):
    path = tmp_path / "posterior.nc"
    path.touch()
    path.chmod(mode)
    posterior.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert len(ino.load(path)) == 2
