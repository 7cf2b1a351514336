import jax
import numpy as np
import pytest
from scipy.integrate import cumulative_simpson, solve_ivp
from scipy.ndimage import convolve1d
from scipy.signal import resample
from scipy.stats import ks_2samp

from numpyro_ino import datasets
from numpyro_ino.datasets import periodic

NAMES = datasets.__all__
WALLED = {"darcy": "dirichlet", "poisson": "dirichlet", "heat": "open"}


def error(values, truth):
    return np.linalg.norm(values - truth) / np.linalg.norm(truth)


def integrate(initial, length, time, linear, nonlinear, size):
    """Solve u_t = linear(ω) u + nonlinear(u, ω) in Fourier space, with SciPy."""
    omega = 2 * np.pi * np.fft.rfftfreq(size, length / size)

    def rate(_, spectrum):
        return linear(omega) * spectrum + nonlinear(np.fft.irfft(spectrum), omega)

    start = np.fft.rfft(resample(initial, size))
    end = solve_ivp(rate, (0, time), start, "DOP853", [time], rtol=1e-8, atol=1e-8).y[:, 0]
    return np.fft.irfft(end)[:: size // len(initial)]


def convection(u, omega):
    return -0.5j * omega * np.fft.rfft(u**2)


@pytest.mark.slow(after=3)
@pytest.mark.parametrize("name", [x for x in NAMES if not x.startswith(("mesh_", "hysteresis"))])
def test_runs_depend_on_the_seed_alone(name):
    simulate, ends = getattr(datasets, name), name in WALLED
    inputs, outputs, grid = simulate(9, 16 + ends)
    assert inputs.shape == outputs.shape == (9, *grid.shape, *[2] * (name == "shallow_water"))
    assert type(inputs) is type(outputs) is np.ndarray
    assert inputs.dtype == outputs.dtype == np.float64
    assert 0.05 < outputs.std() < 2
    assert set(grid.boundary) == {WALLED.get(name, "periodic")}
    assert set(grid.points) == {"both" if ends else "left"}
    with jax.enable_x64(False):
        few_inputs, few_outputs, _ = simulate(2, 8 + ends)
        assert not jax.config.jax_enable_x64
    coarse = (slice(2), *[slice(None, None, 2)] * grid.ndim)
    np.testing.assert_allclose(few_inputs, inputs[coarse], rtol=0, atol=1e-9)
    np.testing.assert_allclose(few_outputs, outputs[coarse], rtol=0, atol=1e-9)
    assert error(simulate(2, 8 + ends, seed=1)[0], few_inputs) > 0.1


def test_burgers_follows_the_cole_hopf_formula():
    viscosities, times = [0.01, 0.1 / (2 * np.pi), 0.1], [0.2, 1.0]
    inputs, outputs, _ = datasets.burgers(3, viscosity=viscosities, time=times)
    assert outputs.shape == (3, 128, 2)
    omega = 2 * np.pi * np.arange(513)
    for initial, states, nu in zip(inputs, outputs, viscosities, strict=True):
        potential = np.fft.irfft(np.fft.rfft(resample(initial, 1024)) / (1j * omega.clip(1)))
        for state, time in zip(states.T, times, strict=True):
            heat = np.fft.rfft(np.exp(-potential / (2 * nu))) * np.exp(-nu * omega**2 * time)
            exact = -2 * nu * np.fft.irfft(1j * omega * heat) / np.fft.irfft(heat)
            assert error(state, exact[::8]) < 1e-5


def test_burgers_inputs_have_the_stated_spectrum():
    inputs, _, _ = datasets.burgers(400, time=1e-3)
    power = np.mean(np.abs(np.fft.rfft(inputs, norm="forward")) ** 2, axis=0)
    ratio = power[1:64] / (625 / ((2 * np.pi * np.arange(1, 64)) ** 2 + 25) ** 2)
    np.testing.assert_allclose(ratio, 1, atol=0.2)
    assert ratio.mean() == pytest.approx(1, abs=0.03)


def test_shocks_match_a_spectral_solver():
    inputs, outputs, _ = datasets.burgers_shocks(40, 256, viscosity=0.005, time=[0.1, 0.3])
    moving = np.argmax(np.abs(inputs.mean(axis=1)))
    assert abs(inputs[moving].mean()) > 0.1
    for run, tolerance in [(0, 1e-6), (moving, 1e-3)]:  # 256 points blur a rectified input's kinks.
        exact = integrate(inputs[run], 1, 0.3, lambda w: -0.005 * w**2, convection, 512)
        assert error(outputs[run, :, 1], exact) < tolerance


def test_thin_shocks_conserve_mass_and_obey_the_entropy_condition():
    inputs, outputs, _ = datasets.burgers_shocks(10, 1024)
    potential = cumulative_simpson(np.c_[inputs, inputs[:, 0]], dx=1 / 1024)
    np.testing.assert_allclose(outputs.mean(axis=1), potential[:, -1], atol=1e-4)
    slopes = np.diff(outputs) * 1024
    assert slopes.max() <= 1 / 2 + 1e-4
    assert slopes.min() < -10


@pytest.mark.parametrize("name", ["burgers_smooth", "burgers_shocks"])
def test_burgers_resembles_the_benchmark_sets(name, real_data):
    simulate = datasets.burgers if name == "burgers_smooth" else datasets.burgers_shocks
    for ours, theirs in zip(simulate(100)[:2], real_data(name), strict=True):
        assert ks_2samp(ours.std(axis=1), theirs.std(axis=1)).pvalue > 0.01


def test_kdv_matches_scipy_and_conserves_energy():
    inputs, outputs, _ = datasets.kdv(8)
    exact = integrate(inputs[0], 2, 1 / np.pi, lambda w: 0.022**2 * 1j * w**3, convection, 256)
    assert error(outputs[0], exact) < 1e-3
    assert error(inputs, outputs) > 0.3
    np.testing.assert_allclose(np.mean(outputs**2, axis=1), np.mean(inputs**2, axis=1), rtol=1e-4)


def test_kuramoto_sivashinsky_matches_scipy_on_the_attractor():
    inputs, outputs, grid = datasets.kuramoto_sivashinsky(16, 256, time=[5.0, 100.0])
    exact = integrate(inputs[0], grid.length[0], 5, lambda w: w**2 - w**4, convection, 256)
    assert error(outputs[0, :, 0], exact) < 1e-4
    assert error(outputs[..., 0], inputs) > 0.3
    assert inputs.std() == pytest.approx(outputs[..., 1].std(), rel=0.05)


@pytest.mark.parametrize(
    ("name", "viscosity", "flux"),
    [
        ("shallow_water", 4e-3, lambda h, u: [h * u, u * u / 2 + h]),
        ("buckley_leverett", 5e-3, lambda s: [2 * s * s / (3 * s * s - 2 * s + 1)]),
    ],
)
def test_conservation_laws_match_finite_differences(name, viscosity, flux):
    inputs, outputs, _ = getattr(datasets, name)(1, 512, time=[0.05, 0.2])

    def rate(_, flat):
        state = flat.reshape(-1, 512)
        slope, curvature = [-1, 8, 0, -8, 1], [-1, 16, -30, 16, -1]
        transport = convolve1d(np.array(flux(*state)), slope, mode="wrap") * 512 / 12
        diffusion = convolve1d(state, curvature, mode="wrap") * 512**2 / 12
        return (viscosity * diffusion - transport).ravel()

    expected = solve_ivp(rate, (0, 0.2), inputs[0].T.ravel(), t_eval=[0.05, 0.2], rtol=1e-7).y
    found = outputs[0].reshape(512, -1, 2).swapaxes(0, 1).reshape(-1, 2)
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_reaction_diffusion_matches_scipy():
    inputs, outputs, _ = datasets.reaction_diffusion(1)
    exact = integrate(
        inputs[0], 1, 1, lambda w: 1 - 1e-3 * w**2, lambda u, _: -np.fft.rfft(u**3), 256
    )
    assert error(outputs[0], exact) < 1e-6


@pytest.mark.parametrize("points", [129, (97, 129)])
def test_poisson_satisfies_its_equation(points):
    inputs, outputs, grid = datasets.poisson(4, points, conductivity=0.2)
    interior = (slice(None), *[slice(1, -1)] * grid.ndim)
    laplacian = 0
    for axis, size in enumerate(grid.shape, 1):
        assert not outputs.take([0, -1], axis).any()
        laplacian += np.diff(outputs, 2, axis, prepend=0, append=0) * (size - 1) ** 2
    assert error(-0.2 * laplacian[interior], inputs[interior]) < 5e-3
    assert inputs.mean() > 0.5


def test_heat_matches_scipy_and_holds_its_ends():
    inputs, outputs, _ = datasets.heat(3, 129, time=[0.5, 1.0])
    exact = solve_ivp(
        lambda _, u: np.pad(0.01 * np.diff(u, 2) * 128**2, 1), (0, 1), inputs[0], t_eval=[0.5, 1]
    )
    assert error(outputs[0], exact.y) < 1e-3
    np.testing.assert_allclose(outputs[:, [0, -1], 1], inputs[:, [0, -1]])
    assert inputs[:, [0, -1]].std(axis=0).min() > 0.1


def test_darcy_with_a_constant_coefficient_is_the_torsion_problem():
    _, outputs, _ = datasets.darcy(1, contrast=1.0)
    odd = np.arange(1, 40, 2)
    centre = 1 / 8 - 4 / np.pi**3 * np.sum((-1) ** (odd // 2) / odd**3 / np.cosh(odd * np.pi / 2))
    assert outputs[0, 8, 8] == pytest.approx(10 * centre, rel=1e-3)


def test_darcy_satisfies_its_equation_and_converges():
    inputs, outputs, _ = datasets.darcy(3, (129, 65), contrast=9.0)
    np.testing.assert_allclose(np.unique(inputs), [1 / 3, 3])
    # Multiplying the equation by u and integrating gives ∫ a |∇u|² = 10 ∫ u, across the jumps too.
    for a, u in zip(inputs, outputs, strict=True):
        links = [2 / (1 / a[1:] + 1 / a[:-1]), 2 / (1 / a[:, 1:] + 1 / a[:, :-1])]
        slopes = [np.diff(u, axis=0) * 128, np.diff(u, axis=1) * 64]
        energy = sum(np.sum(link * slope**2) for link, slope in zip(links, slopes, strict=True))
        assert energy == pytest.approx(10 * u.sum(), rel=0.03)
    assert error(datasets.darcy(3, 17, contrast=9.0)[1], outputs[:, ::8, ::4]) < 0.01


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("burgers", {"n": 0}, "n must be a fixed whole"),
        ("burgers", {"points": 64.0}, "points must be a fixed whole"),
        ("burgers", {"n": 3, "viscosity": [0.1, 0.2]}, "give one, or n = 3"),
        ("burgers", {"viscosity": 1e-5}, "burgers_shocks"),
        ("burgers", {"time": [1.0, 0.5]}, "must increase"),
        ("burgers_shocks", {"viscosity": np.nan}, "positive and finite"),
        ("burgers_shocks", {"viscosity": 1e-12}, "between"),
        ("kdv", {"dispersion": [1.0, 2.0]}, "one number"),
        ("kuramoto_sivashinsky", {"length": 1.0}, "decay"),
        ("reaction_diffusion", {"seed": None}, "seed must"),
        ("poisson", {"points": (9, 9, 9)}, "a pair"),
        ("heat", {"time": -1}, "positive"),
        ("darcy", {"contrast": "high"}, "`contrast`"),
    ],
)
def test_bad_arguments_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(datasets, name)(**options)


def test_an_unresolved_simulation_is_refused():
    with pytest.raises(FloatingPointError, match="too fine"):
        datasets.kdv(2, dispersion=1e-7)


def test_a_simulation_that_blows_up_is_refused(monkeypatch):
    tame = periodic._rough_series
    monkeypatch.setattr(periodic, "_rough_series", lambda n, seed: 100 * tame(n, seed))
    with pytest.raises(FloatingPointError, match="blew up"):
        datasets.burgers(2)


def test_navier_stokes_satisfies_its_equation():
    _, states, _ = datasets.navier_stokes(2, 64, viscosity=2e-3, time=[0.49, 0.5, 0.51])
    before, now, after = np.moveaxis(states, -1, 0)
    kx, ky = 2j * np.pi * np.array(np.meshgrid(*[np.fft.fftfreq(64, 1 / 64)] * 2, indexing="ij"))
    laplacian = kx**2 + ky**2

    def applied(factor):
        return np.fft.ifft2(factor * np.fft.fft2(now)).real

    stream = -1 / np.where(laplacian == 0, np.inf, laplacian)
    advection = applied(ky * stream) * applied(kx) - applied(kx * stream) * applied(ky)
    residual = (after - before) / 0.02 + advection - 2e-3 * applied(laplacian)
    assert residual.std() < 0.01 * advection.std()
