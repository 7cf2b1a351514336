"""Saving and loading, and damaged files."""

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


@pytest.mark.parametrize("path", sorted(FILES.glob("*.nc")), ids=lambda path: path.stem)
def test_released_files_predict_what_they_did(path, tmp_path):
    """`files/README.md` says what they hold. They must open in every later release."""
    ino.load(path).save(tmp_path / "again.nc")
    with np.load(path.with_suffix(".npz")) as arrays:
        arguments = dict(arrays)
    expected = arguments.pop("mean"), arguments.pop("std")
    prediction = ino.load(tmp_path / "again.nc").predict(**arguments)
    close((prediction.mean, prediction.std), expected, 1e-5)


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
        file.attrs["format_version"] = 2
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
