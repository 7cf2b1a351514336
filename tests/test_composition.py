"""Gaps and symmetries together: the choice by cost, other nodes, second derivatives, refusals."""

from dataclasses import replace

import jax
import numpy as np
import numpyro
import pytest
from mesh_reference import square
from problems import close
from scipy.stats import multivariate_normal
from test_conformance import DOMAINS, THETA, Case

import numpyro_ino as ino

DEEP = ino.MaternConv(0.3, 1.5) + ino.Bias(0.1) >> ino.Erf() >> ino.MaternConv(0.2, 0.5)
INTEGRAL = ino.MaternPool(0.3, 1.5) >> ino.Erf() >> ino.MaternIntegral(0.2, 0.5)
MIRROR, SWAP = ino.Symmetry(flip=0), ino.Symmetry(swap=(0, 1))


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("kernel", [DEEP, INTEGRAL, DEEP.equivariant(MIRROR)])
def test_the_cost_follows_the_observed_values_where_most_are_missing(kernel, rng):
    def process(count, share):
        observed, grid = rng.random((count, 60)) < share, ino.Grid(60, boundary="open")
        return ino.InfiniteNO(
            kernel, np.ones((count, 60)), grid, noise=1, observed=observed
        ).process

    assert process(200, 0.99).solver.name != "dense"
    sparse = process(200, 0.05)
    assert sparse.solver.name == "dense"
    assert sparse.cost.density_bytes < 8 * (200 * 60) ** 2 / 5
    compiled = jax.jit(jax.grad(sparse.log_prob)).lower(np.ones((200, 60, 1))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * (200 * 60) ** 2 / 5


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    "case",
    [
        Case("deep", "walls", "uniform", "most", "mirror", True),
        Case("integral", "mesh", "uniform", "most", "sign", True),
        Case("deep", "padded", "uniform", "most", "plain", False),
        Case("placed", "square", "uniform", "most", "turn", False),
        Case("local", "ends", "uniform", "most", "mirror", True),
    ],
    ids=str,
)
def test_every_route_to_some_rows_gives_those_of_the_matrix(case, rng):
    rows = np.sort(rng.permutation(5 * case.grid.size)[:17])

    @jax.jit
    def each(covariance):
        return [route.evaluate(rows) for route in covariance._routes(len(rows))]

    whole, *others = each(case.operator(THETA, "dense").process.covariance)
    assert others
    close(others, [whole] * len(others))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "other"),
    [
        (Case("integral", "circle", "uniform", "many", "mirror", True), ino.Grid(9, 2.0)),
        (Case("deep", "circle", "uniform", "few", "plain", True), ino.Grid(4, 2.0)),
        (
            Case("placed", "square", "uniform", "few", "eight", False),
            ino.Grid((4, 5), 2.0, boundary="open"),
        ),
        (
            Case("integral", "mesh", "uniform", "few", "turn", True),
            ino.Mesh(3 + 2 * square(3).points[1:]),
        ),
        (
            Case("integral", "truncated", "uniform", "few", "sign", True),
            ino.Mesh(3.1 + square(3).points),
        ),
    ],
    ids=lambda x: str(x) if isinstance(x, Case) else "",
)
def test_on_other_nodes_each_solver_agrees_with_the_dense_one(case, other):
    _, new, u, *_ = case.data()

    @jax.jit
    def answers(process):
        def one(covariance, factor):
            arguments = covariance, new[..., None], case.grid, other
            mean, variance, whole = factor.predict(*arguments, True)
            return mean, variance, whole.as_points().matrices, factor.between(*arguments, True)

        return process.map_sets(one, process.factorise(u))

    def by(solver):
        process = case.operator(THETA, solver).process
        refinement = process.solver.refinement(case.grid, other)
        return answers(replace(process, refinement=refinement if max(refinement) > 1 else None))

    expected = by("dense")
    close(np.einsum("sixiy->sixy", expected[3]), expected[2])
    for solver in case.solvers[:-1]:
        close(by(solver), expected)


def test_the_coarse_level_has_the_covariance_between_inputs_that_it_predicts(rng):
    mesh, solver = square(4), ino.Inducing(12, coarse_nodes=9)
    f, u = rng.normal(size=(2, 5, 16, 1))
    kernel = ino.GraphConv([0.3]) >> ino.Erf() >> ino.Linear()
    process = ino.InfiniteNO(kernel, f, mesh, noise=0.2, solver=solver).process

    def one(covariance, factor):
        arguments = covariance, f[[0, 0]] / 2, mesh, mesh
        return factor.between(*arguments, True), factor.predict(
            *arguments, True
        ).covariance.as_points()

    (between,), points = jax.jit(lambda x: x.map_sets(one, x.factorise(u)))(process)
    close(np.einsum("ixiy->ixy", between), points.matrices[0])
    apart = ~np.eye(
        16, dtype=bool
    )  # the same input twice differs only by the interpolation's error
    close(between[0, :, 1][apart], between[0, :, 0][apart])


@pytest.mark.slow
@pytest.mark.parametrize("symmetry", ["mirror", "plain"])
def test_gaps_have_exact_second_derivatives(symmetry):
    case = Case("deep", "circle", "uniform", "many", symmetry, True)
    u = case.data()[2]

    def hessian(solver):
        return jax.jit(jax.hessian(lambda x: case.operator(x, solver).log_prob(u)))(THETA)

    close(hessian("spectral"), hessian("dense"))


@pytest.mark.slow
@pytest.mark.parametrize("domain", ["mesh", "square"])
def test_symmetric_draws_from_the_kronecker_solver_have_the_prior_covariance(domain):
    case = Case("placed", domain, "by_node", "complete", "turn", True)
    size = 5 * case.grid.size
    normals = np.eye(size).reshape(5, *case.grid.shape, 1, size).repeat(2, -2)
    roots = (case.operator(THETA, x).process.sample(normals)[..., 0, :] for x in case.solvers[-2:])
    close(*(x.reshape(size, -1) @ x.reshape(size, -1).T for x in roots))


def test_any_mesh_takes_a_change_of_sign(rng):
    graph = ino.Mesh.from_graph(np.ones((4, 4)) - np.eye(4))
    plain, (f, u) = (
        ino.GraphConv([1.0]) + ino.Bias(0.5) >> ino.ReLU() >> ino.Linear(),
        rng.normal(size=(2, 3, 4)),
    )
    odd = plain.equivariant(ino.Symmetry(inputs=-1, outputs=-1))
    matrix = (plain.covariance(f, f, graph) - plain.covariance(-f, f, graph)).reshape(12, 12) / 2
    expected = multivariate_normal(cov=matrix + 0.01 * np.eye(12)).logpdf(u.ravel())
    close(ino.InfiniteNO(odd, f, graph, noise=0.1).log_prob(u), expected)
    finite = ino.FiniteNO(odd, graph, 8, key=jax.random.key(0))
    close(finite(-f), -finite(f))


@pytest.mark.parametrize(
    ("mesh", "symmetry", "message"),
    [
        (square(4), MIRROR, "does not map the nodes"),
        (ino.Mesh(DOMAINS["mesh"].points, fixed=np.arange(9) < 3), MIRROR, "the fixed nodes"),
        (DOMAINS["mesh"], ino.Symmetry(flip=2), "from 0 to 1"),
        (ino.Mesh.from_graph(1 - np.eye(3)), MIRROR, "Give signs alone"),
    ],
)
def test_a_mirror_that_a_mesh_lacks_is_refused(mesh, symmetry, message):
    with pytest.raises(ValueError, match=message):
        ino.InfiniteNO(INTEGRAL.equivariant(symmetry), np.ones((2, mesh.size)), mesh, noise=1)


@pytest.mark.parametrize(
    ("kernel", "options", "cause"),
    [
        (INTEGRAL, {"noise": np.arange(1, 10).reshape(3, 3)}, "noise varies in space"),
        (INTEGRAL, {"residual": ino.Residual([0.1, 0.2], 1.5)}, "the residual has values"),
        (ino.MaternIntegral([0.1, 0.2], 1.5), {}, "an integral has values"),
    ],
)
def test_the_kronecker_solver_refuses_what_a_symmetry_would_change(kernel, options, cause):
    arguments = kernel.equivariant(SWAP), np.ones((2, 3, 3)), ino.Grid((3, 3), boundary="padded")
    assert ino.InfiniteNO(*arguments, **{"noise": 1} | options).solver.name == "dense"
    with pytest.raises(ValueError, match=cause):
        ino.InfiniteNO(*arguments, solver="kronecker", **{"noise": 1} | options)


def test_a_flat_mesh_has_no_mirror_in_its_own_plane():
    flat = ino.Mesh(np.c_[DOMAINS["mesh"].points, np.zeros(9)], DOMAINS["mesh"].cells)
    for axes in ([2], [0, (0, 2)]):
        kernel = INTEGRAL.equivariant(*(ino.Symmetry(flip=x) for x in axes))
        with pytest.raises(ValueError, match="moves no node"):
            ino.InfiniteNO(kernel, np.ones((2, 9)), flat, noise=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "shape", "share", "solver"),
    [(INTEGRAL, (600, 600), 1 - 1e-5, "kronecker"), (DEEP, (600, 100), 0.02, "dense")],
)
def test_holding_out_with_gaps_keeps_to_the_memory_of_the_density(
    kernel, shape, share, solver, rng
):
    options = {"noise": 1, "observed": rng.random(shape) < share, "solver": solver}
    process = ino.InfiniteNO(kernel, np.ones(shape), ino.Grid(shape[1]), **options).process

    def run(u, groups):
        return process.log_prob(u), process.left_out(process.factorise(u), u, groups)

    compiled = jax.jit(run).lower(np.ones((*shape, 1)), np.arange(shape[0])).compile()
    assert process.missing
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * process.cost.density_bytes


@pytest.mark.slow
def test_an_update_keeps_the_kronecker_solver_under_symmetric_noise(rng):
    (f, u), grid = rng.normal(size=(2, 6, 4)), ino.Grid(4, boundary="padded")

    def model():
        kernel, noise = INTEGRAL.equivariant(MIRROR), np.array([1.0, 2, 2, 1])
        numpyro.sample("u", ino.InfiniteNO(kernel, f[:4], grid, noise=noise), obs=u[:4])

    posterior = ino.Posterior.from_samples(model, {}, calibrate=False)
    assert posterior.update(f[4:], u[4:]).solver.name == "kronecker"
