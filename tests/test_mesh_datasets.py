"""The simulators on meshes, against the equations that they solve."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.interpolate import LinearNDInterpolator

from numpyro_ino.datasets import mesh_poisson, mesh_reaction_diffusion

SIMULATORS = pytest.mark.parametrize("simulate", [mesh_poisson, mesh_reaction_diffusion])


def errors(values, truth):
    return np.linalg.norm(values - truth, axis=1) / np.linalg.norm(truth, axis=1)


def moved(values, source, target):
    return LinearNDInterpolator(source.points, values.T)(target.points).T


@SIMULATORS
def test_runs_depend_on_the_seed_alone(simulate):
    inputs, outputs, mesh = simulate(5, 100)
    assert inputs.shape == outputs.shape == (5, *mesh.shape)
    assert inputs.dtype == outputs.dtype == np.float64
    assert 0.05 < outputs.std() < 2
    few_inputs, few_outputs, same = simulate(2, 100)
    other_inputs, _, also_the_same = simulate(2, 100, seed=1)
    assert mesh == same == also_the_same
    np.testing.assert_allclose([few_inputs, few_outputs], [inputs[:2], outputs[:2]], atol=1e-12)
    assert errors(other_inputs, few_inputs).min() > 0.3


@pytest.mark.parametrize("nodes", [60, 500, 2000])
@pytest.mark.parametrize(
    ("simulate", "radii"), [(mesh_poisson, [0.15]), (mesh_reaction_diffusion, [0.1, 0.11, 0.12])]
)
def test_good_triangles_fill_the_square_but_for_its_holes(simulate, radii, nodes):
    mesh = simulate(1, nodes)[2]
    assert mesh.size == pytest.approx(nodes, rel=0.1)
    assert mesh.weights.sum() == pytest.approx(1 - np.pi * np.sum(np.square(radii)), abs=2 / nodes)
    corners = (mesh.points @ [1, 1j])[mesh.cells]
    sides = np.roll(corners, 1, axis=1) - corners
    assert np.abs(np.angle(-sides / np.roll(sides, 1, axis=1), deg=True)).min() > 15
    edges = np.unique(np.sort([mesh.cells.ravel(), np.roll(mesh.cells, 1, 1).ravel()], 0), axis=1)
    assert mesh.size - edges.shape[1] + len(mesh.cells) == 1 - len(radii)  # Euler's formula


@SIMULATORS
def test_a_finer_mesh_has_the_same_inputs_and_the_outputs_converge(simulate):
    fine_inputs, fine_outputs, fine = simulate(3, 6000)
    found = []
    for nodes in (250, 1000):
        inputs, outputs, mesh = simulate(3, nodes)
        assert errors(inputs, moved(fine_inputs, fine, mesh)).max() < 0.01
        found.append(errors(outputs, moved(fine_outputs, fine, mesh)).mean())
    assert found[1] < min(0.03, found[0] / 2.5)


def test_poisson_satisfies_greens_identity():
    """∫ f v = -conductivity ∫ u Δv, for a polynomial v that is zero on the walls and the rim."""
    f, u, mesh = mesh_poisson(4, 2000, conductivity=0.5)

    def v(x, y):
        return x * (1 - x) * y * (1 - y) * ((x - 0.6) ** 2 + (y - 0.45) ** 2 - 0.15**2)

    (x, y), h = mesh.points.T, 1e-4
    laplacian = (v(x + h, y) + v(x - h, y) + v(x, y + h) + v(x, y - h) - 4 * v(x, y)) / h**2
    np.testing.assert_array_equal(mesh.fixed, abs(v(x, y)) < 1e-12)
    assert not u[:, mesh.fixed].any()
    expected = f * v(x, y) @ mesh.weights
    np.testing.assert_allclose(-0.5 * u * laplacian @ mesh.weights, expected, rtol=0.01)


@pytest.mark.parametrize(("diffusivity", "tolerance"), [(1e-3, 1e-3), (0.1, 0.02)])
def test_the_reaction_follows_a_general_integrator(diffusivity, tolerance):
    times = [0.33, 2.0]
    inputs, outputs, mesh = mesh_reaction_diffusion(1, 150, diffusivity=diffusivity, time=times)
    laplacian = -mesh.stiffness.toarray() / mesh.weights[:, None]

    def rate(_, u):
        return diffusivity * laplacian @ u + u - u**3

    expected = solve_ivp(rate, (0, 2), inputs[0], t_eval=times, rtol=1e-6, atol=1e-8).y
    assert outputs.shape == (1, mesh.size, 2)
    assert not mesh.fixed.any()
    assert errors(outputs[0].T, expected.T).max() < tolerance


def test_the_reaction_moves_far_from_its_input():
    inputs, outputs, _ = mesh_reaction_diffusion(30)
    assert errors(inputs, outputs).mean() > 0.3


@pytest.mark.parametrize(
    ("simulate", "options", "message"),
    [
        (mesh_poisson, {"nodes": 10}, "nodes"),
        (mesh_poisson, {"n": 0, "nodes": 60}, "n must"),
        (mesh_poisson, {"conductivity": 0}, "conductivity"),
        (mesh_reaction_diffusion, {"diffusivity": -1}, "diffusivity"),
        (mesh_reaction_diffusion, {"time": [2, 1]}, "must increase"),
    ],
)
def test_bad_arguments_are_named(simulate, options, message):
    with pytest.raises(ValueError, match=message):
        simulate(**options)
