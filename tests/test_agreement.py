"""What `InfiniteNO` refuses: labels that contradict positions, and values off the boundary."""

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from mesh_reference import square
from numpyro.infer.util import log_density
from problems import GRID, NEW, F, U, close, kernel, model

import numpyro_ino as ino
from numpyro_ino.distributions.boundary_values import check_boundary_values

X, RUNS = GRID.coordinates[0] / 3, list("abcdef")


def labelled(values, runs=RUNS, x=X):
    return xr.DataArray(values, {"run": runs[: len(values)], "x": x})


def prior(inputs=F, **options):
    return ino.InfiniteNO(kernel(), inputs, GRID, **{"noise": 0.1} | options)


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (labelled(F), labelled(U, x=X.astype(np.float32))),
        (labelled(F), U),
        (labelled(F), labelled(U).to_pandas()),
        (labelled(F).to_pandas(), pd.DataFrame(U)),
        (pd.DataFrame(F).add_prefix("f"), pd.DataFrame(U).add_prefix("u")),
        (xr.DataArray(F), labelled(U)),
    ],
)
def test_labels_that_agree_change_nothing(inputs, outputs):
    close(prior(inputs).log_prob(outputs), prior().log_prob(U))


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (labelled(F), labelled(U)[::-1]),
        (labelled(F), labelled(U, list("bcdefg"))),
        (labelled(F), labelled(U)[:, ::-1]),
        (labelled(F), labelled(U, x=X + 1)),
        (labelled(F).to_pandas(), labelled(U)[::-1]),
        (pd.DataFrame(F), pd.DataFrame(U).sort_values(0)),
        (pd.DataFrame(F).add_prefix("p"), pd.DataFrame(U).add_prefix("p").iloc[:, ::-1]),
    ],
)
def test_labels_that_disagree_are_refused(inputs, outputs):
    parameters = {"variance": 1.0, "noise": 0.1}
    for action in (
        lambda: prior(inputs).condition(outputs),
        lambda: prior(inputs, loc=outputs),
        lambda: prior(inputs, noise=abs(outputs)),
        lambda: prior(inputs, observed=outputs > -2),
        lambda: prior(loc=inputs).log_prob(outputs),
        lambda: jax.jit(lambda x: x.log_prob(outputs))(prior(inputs)),
        lambda: jax.jit(lambda x: log_density(model, (inputs, outputs), {}, x)[0])(parameters),
        lambda: ino.gradient_flow(kernel(), inputs, outputs, GRID),
    ):
        with pytest.raises(ValueError, match=r"are labelled.*\.values"):
            action()


@given(st.permutations(range(6)))
def test_only_the_same_order_of_runs_is_taken(order):
    inputs, outputs = labelled(F)[order], labelled(U)
    close(prior(inputs).log_prob(outputs[order]), prior().log_prob(U))
    if order != sorted(order):
        with pytest.raises(ValueError, match="runs are labelled"):
            prior(inputs).log_prob(outputs)


def test_names_show_a_transposition_that_shapes_hide():
    functions = xr.DataArray(np.eye(8), dims=("run", "x"))
    with pytest.raises(ValueError, match="transpose"):
        prior(functions).log_prob(functions.T)
    with pytest.raises(ValueError, match="'run' stands for the runs"):
        prior(functions, noise=functions.sum("x"))


def test_new_inputs_and_the_truth_are_held_to_the_labels():
    conditioned, new = prior(labelled(F)).condition(labelled(U)), labelled(NEW, list("xyz"))
    prediction = conditioned.predict(new)
    close(prediction.relative_error(new[::-1, ::-1]), prediction.relative_error(NEW))
    close(conditioned.predict(new[0]).mean, prediction.mean[0])
    finer = labelled(np.repeat(NEW, 2, 1), x=np.arange(16) / 24)
    conditioned.predict(finer, grid=(fine := ino.Grid(16, length=2.0)))
    for inputs, options in [
        (new[:, ::-1], {}),
        (new[0, ::-1], {}),
        (new, {"loc": new[::-1]}),
        (finer[:, ::-1], {"grid": fine}),
    ]:
        with pytest.raises(ValueError, match="are labelled"):
            conditioned.predict(inputs, **options)


ROD = ino.Grid(17, length=1.0, boundary="dirichlet", points="both")
PLATE = square(7, fixed=np.arange(49) < 7)


def smooth(domain, rng, n=12):
    """Functions of order one that meet the boundary."""
    x = domain.nodes[:, np.argmin(np.ptp(domain.nodes[~domain.free], axis=0))]
    return rng.normal(size=(n, 3)) @ np.sin(np.pi * np.outer([1, 2, 3], x)) * domain.free


def on(domain, u, **options):
    return ino.InfiniteNO(ino.Linear(), np.zeros(u.shape), domain, **{"noise": 0.01} | options)


@pytest.mark.parametrize("domain", [ROD, PLATE], ids=["grid", "mesh"])
@pytest.mark.parametrize("varying", [True, False])
def test_outputs_off_a_fixed_point_are_refused(domain, varying, rng):
    level = 0.5 * rng.normal(size=(12, 1)) if varying else 0.5
    u = smooth(domain, rng) + level
    for action in (
        lambda: on(domain, u).condition(u),
        lambda: jax.jit(lambda noise: on(domain, u, noise=noise).log_prob(u))(0.1),
        lambda: ino.gradient_flow(ino.Linear(), u, u, domain),
    ):
        with pytest.raises(ValueError, match=r"fixes the outputs.*in loc"):
            action()
    for options in ({"loc": level}, {"noise": 0.5}):
        check_boundary_values(on(domain, u, **options).process, u[..., None])


def test_one_wall_that_varies_by_a_tenth_is_refused_in_a_model(rng):
    u = smooth(ROD, rng)
    u[:, -1] = 0.1 * u.std() * rng.normal(size=12)

    def walled():
        noise = numpyro.sample("noise", numpyro.distributions.HalfNormal())
        numpyro.sample("u", on(ROD, u, noise=noise), obs=u)

    with pytest.raises(ValueError, match=r"point \(16,\)"):
        ino.warm_nuts(walled)


def test_a_repeated_end_must_repeat(rng):
    grid = ino.Grid(17, points="both")
    u = rng.normal(size=(6, 1)) * np.sin(grid.coordinates[0] + 0.3)
    check_boundary_values(on(grid, u).process, u[..., None])
    u = rng.normal(size=(6, 1)) * np.sin(ino.Grid(17).coordinates[0] + 0.3)
    with pytest.raises(ValueError, match='points="left"'):
        on(grid, u).log_prob(u)


@given(st.integers(0, 10**6), st.integers(1, 30), st.floats(-4, 1), st.sampled_from([ROD, PLATE]))
def test_noise_and_gaps_at_fixed_points_are_not_refused(seed, n, log_noise, domain):
    rng = np.random.default_rng(seed)
    u = smooth(domain, rng, n) + 10**log_noise * rng.normal(size=(n, domain.size))
    u[rng.random(u.shape) < 0.1] = np.nan
    operator = on(domain, u, noise=1e-6, observed=np.isfinite(u))
    check_boundary_values(operator.process, u[..., None])
