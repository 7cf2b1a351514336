"""Problems on a unit square with round holes, solved by linear finite elements on triangles."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay

from numpyro_ino.checks import check_count
from numpyro_ino.datasets.checks import Numbers, check_positive, check_times
from numpyro_ino.datasets.fields import generator, random_series
from numpyro_ino.domains import Mesh

Points = Float[np.ndarray, "nodes 2"]
Triangles = Int[np.ndarray, "triangles 3"]

# Each hole is the x and y of its centre, and its radius.
_THREE_HOLES = np.array([[0.28, 0.3, 0.12], [0.72, 0.42, 0.1], [0.42, 0.73, 0.11]])
_ONE_HOLE = np.array([[0.6, 0.45, 0.15]])
# With fewer nodes, a triangle would be wider than the gap between a hole and a wall.
_FEWEST_NODES = 60
# Fields repeat over twice the square, so their values and slopes at its walls are unconstrained.
_PERIOD = 2.0
_LONGEST_STEP = 0.05
_SMOOTHING_ROUNDS, _SWEEPS = 4, 3


def mesh_reaction_diffusion(
    n: int = 300,
    nodes: int = 500,
    *,
    diffusivity: float = 1e-3,
    time: Numbers = 2.0,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray, Mesh]:
    """Simulate Allen-Cahn, u_t = diffusivity · Δu + u - u³, on a unit square with three holes.

    Nothing flows through the walls or the rims. Inputs are smooth Gaussian fields with standard
    deviation 0.5 and lengthscale 0.1, and outputs are the states at `time`. By default that is two
    reaction times, in which the field separates into phases near ±1, with fronts that span a few
    triangles. Diffusion reaches about 0.06, so each output value depends on a small neighbourhood.

    The mesh has about `nodes` nodes, and the equation is solved on it. A seed gives the same input
    functions on every mesh. Both arrays are `(n, *mesh.shape)`; a sequence of times adds a last
    axis to the outputs.

    Examples:
        >>> inputs, outputs, mesh = mesh_reaction_diffusion(10, time=[1.0, 2.0])
        >>> outputs.shape == (10, *mesh.shape, 2)
        True
    """
    diffusivity, times = check_positive("diffusivity", diffusivity), check_times(time)
    points, triangles = _triangulate(_THREE_HOLES, nodes)
    mesh = Mesh(points, triangles)
    inputs = 0.5 * _smooth_fields(n, seed, points, lengthscale=0.1)
    stiffness, mass = _assemble(points, triangles)
    weights = np.asarray(mass.sum(axis=1)).ravel()
    states = [inputs.T]
    for interval in np.diff(times, prepend=0.0):
        states.append(_allen_cahn(states[-1], diffusivity * stiffness, weights, interval))
    outputs = np.stack([state.T for state in states[1:]], axis=-1)
    return inputs, np.ascontiguousarray(outputs if np.ndim(time) else outputs[..., 0]), mesh


def mesh_poisson(
    n: int = 300, nodes: int = 500, *, conductivity: float = 0.02, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, Mesh]:
    """Solve -conductivity · Δu = f on a unit square with a hole, with u = 0 on the walls and rim.

    Inputs f are smooth Gaussian fields with mean 1, standard deviation 1 and lengthscale 0.15, and
    outputs are u. Each output value depends on the whole input.

    The mesh has about `nodes` nodes and `fixed="boundary"`, and the equation is solved on it. A
    seed gives the same input functions on every mesh. Both arrays are `(n, *mesh.shape)`.

    Examples:
        >>> inputs, outputs, mesh = mesh_poisson(10, 200)
        >>> bool(outputs[:, mesh.fixed].any())
        False
    """
    conductivity = check_positive("conductivity", conductivity)
    points, triangles = _triangulate(_ONE_HOLE, nodes)
    mesh = Mesh(points, triangles, fixed="boundary")
    inputs = 1 + _smooth_fields(n, seed, points, lengthscale=0.15)
    stiffness, mass = _assemble(points, triangles)
    free = np.flatnonzero(mesh.free)
    factor = splu(conductivity * stiffness[free][:, free].tocsc())
    outputs = np.zeros_like(inputs)
    outputs[:, free] = factor.solve(mass[free] @ inputs.T).T
    return inputs, outputs, mesh


def _smooth_fields(
    n: int, seed: int, points: Points, lengthscale: float
) -> Float[np.ndarray, "n nodes"]:
    """Draw fields of squared-exponential covariance and variance 1, and evaluate them."""
    modes, step = round(2.4 / lengthscale), 2 * np.pi / _PERIOD
    series = random_series(
        n, seed, lambda s: np.exp(-((lengthscale * step * s) ** 2) / 4), modes=modes, std=1, ndim=2
    )
    along_x, along_y = np.exp(1j * step * points.T[..., None] * np.arange(-modes, modes + 1))
    fields = np.empty((n, len(points)))
    for run, terms in enumerate(series):
        fields[run] = np.einsum("mk,mk->m", along_x @ terms, along_y).real
    return fields


def _assemble(points: Points, triangles: Triangles) -> tuple[Any, Any]:
    """The sparse stiffness and mass matrices of linear elements."""
    from skfem import Basis, ElementTriP1, MeshTri
    from skfem.models.poisson import laplace, mass

    basis = Basis(MeshTri(points.T.copy(), triangles.T.copy()), ElementTriP1())
    return laplace.assemble(basis), mass.assemble(basis)


def _allen_cahn(
    states: Float[np.ndarray, "nodes n"], stiffness: Any, weights: np.ndarray, interval: float
) -> Float[np.ndarray, "nodes n"]:
    """Advance by Strang splitting, which is second order in time.

    The reaction has a closed form. Diffusion takes a two-stage implicit Runge-Kutta step that damps
    the finest modes, where Crank-Nicolson would leave them to oscillate.
    """
    steps = int(np.ceil(interval / _LONGEST_STEP))
    step, gamma = interval / steps, 1 - np.sqrt(0.5)
    factor = splu((sparse.diags(weights) + gamma * step * stiffness).tocsc())

    def react_for_half_a_step(u: np.ndarray) -> np.ndarray:
        return u / np.sqrt(u**2 + (1 - u**2) * np.exp(-step))

    def diffuse(u: np.ndarray) -> np.ndarray:
        stage = factor.solve(weights[:, None] * u)
        return factor.solve(weights[:, None] * (u + (1 / gamma - 1) * (stage - u)))

    for _ in range(steps):
        states = react_for_half_a_step(diffuse(react_for_half_a_step(states)))
    return states


def _triangulate(holes: np.ndarray, nodes: int) -> tuple[Points, Triangles]:
    """Mesh the square less its `holes` with nearly equilateral triangles, whatever the seed.

    The nodes on the boundary are evenly spaced. The others start from a jittered hexagonal lattice,
    and move towards the mean of their neighbours.
    """
    spacing = _spacing(holes, check_count("nodes", nodes, _FEWEST_NODES))
    walls, rims = _walls(spacing), [_rim(hole, spacing) for hole in holes]
    points = np.concatenate([walls, *rims, _interior(holes, spacing)])
    rim_of = np.concatenate([np.full(len(x), k) for k, x in enumerate([walls, *rims])])
    rim_of, on_boundary = np.pad(rim_of, (0, len(points) - len(rim_of))), len(rim_of)

    def connect() -> Triangles:
        triangles = Delaunay(points).simplices
        corners = rim_of[triangles]
        in_a_hole = (corners[:, 0] > 0) & (np.ptp(corners, axis=1) == 0)
        return triangles[~in_a_hole]

    for _ in range(_SMOOTHING_ROUNDS):
        triangles = connect()
        edges = triangles.ravel(), np.roll(triangles, 1, axis=1).ravel()
        neighbours = sparse.csr_array((np.ones(triangles.size), edges))[on_boundary:]
        for _ in range(_SWEEPS):
            points[on_boundary:] = neighbours @ points / neighbours.sum(axis=1)[:, None]
    return points, connect()


def _spacing(holes: np.ndarray, nodes: int) -> float:
    """The side h at which area / (h² √3/2) + perimeter / 2h equals `nodes`."""
    radii = holes[:, 2]
    quadratic, linear = (1 - np.pi * np.sum(radii**2)) / np.sqrt(0.75), 2 + np.pi * radii.sum()
    return float((linear + np.sqrt(linear**2 + 4 * quadratic * nodes)) / (2 * nodes))


def _walls(spacing: float) -> Points:
    t = np.linspace(0, 1, round(1 / spacing), endpoint=False)
    zero, one = np.zeros_like(t), np.ones_like(t)
    return np.concatenate([[t, zero], [one, t], [1 - t, one], [zero, 1 - t]], axis=1).T


def _rim(hole: np.ndarray, spacing: float) -> Points:
    count = max(6, round(2 * np.pi * hole[2] / spacing))
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return hole[:2] + hole[2] * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def _interior(holes: np.ndarray, spacing: float) -> Points:
    """Points that lie at least half the `spacing` from the boundary."""
    rows, columns = np.mgrid[: round(1.2 / spacing) + 1, : round(1 / spacing) + 2]
    lattice = np.stack([columns - rows % 2 / 2, rows * np.sqrt(0.75)], axis=-1).reshape(-1, 2)
    points = spacing * (lattice + generator(0).uniform(-0.4, 0.4, lattice.shape))
    to_rims = np.linalg.norm(points[:, None] - holes[:, :2], axis=-1) - holes[:, 2]
    return points[np.hstack([points, 1 - points, to_rims]).min(axis=1) > spacing / 2]
