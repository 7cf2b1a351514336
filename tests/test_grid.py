import itertools
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import Circle

from numpyro_ino import Grid
from numpyro_ino.domains.spectral.harmonics import harmonics
from numpyro_ino.domains.spectral.modes import fourier_modes

KINDS = [
    kind
    for kind in itertools.product(
        ["periodic", "open", "dirichlet", "neumann"], ["left", "center", "both"]
    )
    if kind != ("neumann", "left")
]


def run(fn, *arguments):
    """Call `fn` in one unoptimised compilation, which is the quickest way for small arrays."""
    compiled = jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})
    return jax.tree.map(np.asarray, compiled(*arguments))


@pytest.mark.parametrize(
    ("points", "expected"),
    [("left", [1, 2.5, 4, 5.5]), ("center", [1.75, 3.25, 4.75, 6.25]), ("both", [1, 3, 5, 7])],
)
def test_coordinates(points, expected):
    (x,) = Grid(4, 6, origin=1, points=points).coordinates
    assert_allclose(x, expected)


def test_arguments_are_one_value_or_one_per_axis():
    grid = Grid(np.array([4, 3]), [1, 2], boundary=("periodic", "open"), points="center")
    assert (grid.shape, grid.ndim, grid.size) == ((4, 3), 2, 12)
    assert (grid.length, grid.origin) == ((1, 2), (0, 0))
    assert (grid.boundary, grid.points) == (("periodic", "open"), ("center", "center"))
    assert_allclose(grid.coordinates[1], [1 / 3, 1, 5 / 3])
    assert Grid(8).length == (2 * np.pi,)


def test_grids_are_immutable_values():
    assert len({Grid(8, 1), Grid((8,), [1.0]), pickle.loads(pickle.dumps(Grid(8, 1)))}) == 1
    changes = [{"length": 1}, {"origin": 1}, {"boundary": "open"}, {"points": "both"}]
    assert all(Grid(8, **change) != Grid(8) for change in changes)
    with pytest.raises(AttributeError):
        Grid(8).shape = (9,)


@pytest.mark.parametrize(
    "text",
    [
        "Grid(8)",
        "Grid((4, 4), length=1.0, points='center')",
        "Grid((4, 5), length=(1.0, 2.0), origin=-1.0, boundary=('periodic', 'open'))",
    ],
)
def test_prints_as_written(text):
    assert repr(eval(text)) == text


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("Grid(())", ValueError, "at least one axis"),
        ("Grid(0)", ValueError, "at least 1 point"),
        ("Grid((4, -4))", ValueError, "at least 1 point"),
        ("Grid(1, points='both')", ValueError, "at least 2 points"),
        ("Grid(2, boundary='dirichlet', points='both')", ValueError, "at least 3 points"),
        ("Grid(8.5)", TypeError, "whole numbers"),
        ("Grid(np.linspace(0, 1, 9))", TypeError, "from_coordinates"),
        ("Grid(8, 0)", ValueError, "length must be positive"),
        ("Grid(8, np.nan)", ValueError, "length must be positive"),
        ("Grid(8, None)", TypeError, "length takes plain numbers"),
        ("Grid(8, origin=np.inf)", ValueError, "origin must be finite"),
        ("Grid(8, (0, 1))", ValueError, "length has 2 entries.*one per axis"),
        ("Grid(8, boundary='wall')", ValueError, "boundary must be one of.*dirichlet"),
        ("Grid(8, points='right')", ValueError, "points must be one of.*center"),
        ("Grid(8, boundary='neumann')", ValueError, 'boundary="open"'),
        ("Grid.from_coordinates()", ValueError, "one vector of coordinates per axis"),
        ("Grid.from_coordinates([0.0])", ValueError, "at least two"),
        ("Grid.from_coordinates([0, np.nan, 2])", ValueError, "finite"),
        ("Grid.from_coordinates(*np.indices((3, 3)))", ValueError, "meshgrid"),
        ("Grid.from_coordinates([2, 1, 0])", ValueError, "must increase"),
        ("Grid.from_coordinates([0, 1, 2.15, 3])", ValueError, "not evenly spaced.*Mesh"),
        ("Grid.from_coordinates(np.geomspace(1, 1.1, 500))", ValueError, "not evenly spaced"),
        ("Grid.from_coordinates(1e6 + np.array([0, 1, 2.3, 3]))", ValueError, "not evenly spaced"),
    ],
)
def test_bad_grids_are_refused(text, error, message):
    with pytest.raises(error, match=message):
        eval(text)


@pytest.mark.parametrize(("boundary", "points"), KINDS)
def test_from_coordinates_recovers_the_grid(boundary, points):
    @given(st.integers(3, 2000), st.floats(0.1, 100), st.floats(-2, 2), st.sampled_from("fd"))
    def check(size, length, offset, dtype):
        grid = Grid(size, length, origin=offset * length, boundary=boundary, points=points)
        x = grid.coordinates[0].astype(dtype)
        found = Grid.from_coordinates(x, boundary=boundary, points=points)
        assert (found.shape, found.boundary, found.points) == ((size,), (boundary,), (points,))
        assert_allclose(found.length + found.origin, grid.length + grid.origin, atol=2e-6 * length)

    check()


@pytest.mark.parametrize(
    ("boundary", "points"),
    [("periodic", "left"), ("periodic", "center"), ("open", "both"), ("neumann", "center")],
)
@pytest.mark.parametrize("length", [1.0, 0.3, 2 * np.pi])
def test_from_coordinates_infers_the_points_and_undoes_rounding(boundary, points, length):
    grid = Grid((7, 1023), length, boundary=boundary, points=points)
    rounded = [x.astype(np.float32) for x in grid.coordinates]
    assert Grid.from_coordinates(*rounded, boundary=boundary) == grid


def test_from_coordinates_takes_options_per_axis():
    grid = Grid.from_coordinates(
        [0, 1, 2], range(2, 6), boundary=("periodic", "dirichlet"), points=("both", None)
    )
    expected = Grid((3, 4), (2, 3), origin=(0, 2), boundary=grid.boundary, points="both")
    assert grid == expected
    assert grid.boundary == ("periodic", "dirichlet")


@pytest.mark.parametrize(
    ("boundary", "points", "free", "noise"),
    [
        ("periodic", "both", [1, 1, 1, 0], [1, 1, 1, 1]),
        ("open", "both", [1, 1, 1, 1], [1, 1, 1, 1]),
        ("dirichlet", "left", [0, 1, 1, 1], [0, 1, 1, 1]),
        ("dirichlet", "center", [1, 1, 1, 1], [1, 1, 1, 1]),
        ("dirichlet", "both", [0, 1, 1, 0], [0, 1, 1, 0]),
        ("neumann", "both", [1, 1, 1, 1], [2, 1, 1, 2]),
    ],
)
def test_free_points_and_noise_on_the_walls(boundary, points, free, noise):
    grid = Grid((4, 4), boundary=boundary, points=points)
    assert_array_equal(grid.free, np.outer(free, free))
    assert_array_equal(grid.noise_factor, np.outer(noise, noise))


@pytest.mark.parametrize(("boundary", "points"), KINDS)
def test_extending_and_folding_match_the_reference(boundary, points):
    grid, circle = (
        kind(5, 1.3, origin=2, boundary=boundary, points=points) for kind in (Grid, Circle)
    )
    extended, folded = run(
        lambda f, g: (grid.extend(f), grid.fold(g, 0)), np.eye(5)[..., None], np.eye(circle.size)
    )
    assert_allclose(grid.torus.period, circle.period)
    assert_allclose(grid.torus.coordinates[0], circle.coordinates)
    assert_array_equal(extended.T, circle.extensions)
    assert_allclose(folded, circle.fold)


# Past 192 points, or 384 if even, there are two stages: with odd and even factors. 193 is prime.
# Primes past 1,024, or 1,448 if even, take the FFT, as do twice those.
@pytest.mark.parametrize(
    ("size", "even"),
    [
        *itertools.product([1, 2, 7, 8], [False, True]),
        *((size, False) for size in [193, 194, 195, 200, 1024, 1031, 2062]),
        *((size, True) for size in [384, 386, 390, 405, 1024, 2902]),
    ],
)
def test_harmonics_match_the_fft(rng, size, even):
    waves = harmonics(size, even)
    values = rng.normal(size=(2, size, 3))
    if even:
        values = values + values[:, -np.arange(size)]
    stored = values[:, : waves.lag_count]
    assert_array_equal(stored[:, waves.lag_index], values)

    def there_and_back(lags):
        coefficients = waves.analyse(lags, 1)
        return coefficients, waves.synthesise(coefficients, 1)

    coefficients, back = run(there_and_back, stored)
    exact, s = np.fft.rfft(values, axis=1), np.arange(size // 2 + 1)
    assert_allclose(coefficients[:, waves.locate(s, False)], exact.real, atol=1e-11)
    if not even:
        assert_allclose(coefficients[:, waves.locate(s, True)], -exact.imag, atol=1e-11)
    assert_allclose(back, stored, atol=1e-12)


@pytest.mark.parametrize(
    "grid",
    [
        Grid(6),
        Grid((3, 4, 2)),
        Grid((5, 4), points=("both", "center")),
        Grid((4, 5, 3), boundary="dirichlet", points=("left", "both", "center")),
        Grid((4, 3), boundary="neumann", points=("both", "center")),
        Grid((2, 3, 1), boundary="open", points=("both", "left", "center")),
        Grid((4, 3, 3), boundary=("periodic", "dirichlet", "periodic")),
        Grid((3, 5), boundary=("neumann", "periodic"), points="both"),
    ],
    ids=repr,
)
def test_modes_are_orthonormal_and_diagonalise_stationary_covariances(rng, grid):
    modes, torus, free = fourier_modes(grid), grid.torus, grid.free.ravel()
    axes = list(map(Circle, grid.shape, grid.length, grid.origin, grid.boundary, grid.points))
    fold = np.ones((1, 1))
    for axis in axes:
        fold = np.kron(fold, axis.fold)

    # Two functions' cross-covariance by lag, which is even between walls, and by pair of points.
    lags = rng.normal(size=torus.shape)
    for k in np.flatnonzero(torus.even):
        lags = lags + np.take(lags, -np.arange(torus.shape[k]), k)
    index = np.indices(torus.shape).reshape(grid.ndim, -1, 1)
    differences = np.ravel_multi_index(index - index.swapaxes(1, 2), torus.shape, "wrap")
    cross = fold @ lags.ravel()[differences] @ fold.T
    variances = rng.uniform(1, 2, len(modes))

    def evaluate(white, cross, lags, variances):
        points = np.indices(grid.shape).reshape(grid.ndim, -1, 1)
        coefficients = modes.analyse(white)
        half = modes.analyse(cross).reshape(len(modes), -1).conj().T
        return (
            coefficients,
            modes.synthesise(coefficients),
            modes.synthesise(variances[:, None] * coefficients),
            modes.covariance_at(modes.lags(variances), tuple(points), tuple(points.swapaxes(1, 2))),
            modes.pointwise_variance(variances),
            modes.analyse(half.reshape(*grid.shape, -1)).conj().T,
            modes.blocks(torus.analyse(lags), torus),
        )

    stored = lags[tuple(map(slice, torus.lag_shape))]
    white = fold.reshape(*grid.shape, -1)
    coefficients, back, coloured, covariance, pointwise, transformed, blocks = run(
        evaluate, white, cross.reshape(*grid.shape, -1), stored, variances
    )
    assert modes.multiplicity.sum() == free.sum()
    assert np.isrealobj(coefficients) == ("periodic" not in grid.boundary)
    assert_allclose(coefficients @ coefficients.conj().T, np.eye(len(modes)), atol=1e-13)
    assert_allclose(back, white, atol=1e-13)
    volume = np.linalg.slogdet((fold @ fold.T)[np.ix_(free, free)]).logabsdet
    assert_allclose(modes.log_jacobian, -volume / 2, atol=1e-13)
    assert_allclose(covariance, coloured.reshape(grid.size, -1) @ fold.T, atol=1e-13)
    assert_allclose(pointwise.ravel(), np.diag(covariance), atol=1e-13)
    assert_allclose(transformed, np.diag(blocks @ [1, 1j][: blocks.shape[1]]), atol=1e-12)
