"""Random kernels on random grids: each solver gives the dense one's answer, or names its obstacle.

A new layer joins `LINEAR` or `ACTIVATIONS`. A new solver is picked up from `SOLVERS`.
`INO_RANDOM_KERNELS` sets how many problems are drawn.
"""

import os
import re
from functools import reduce
from operator import add

import jax
import numpy as np
import pytest
from problems import close

import numpyro_ino as ino
from numpyro_ino.solvers import SOLVERS

LINEAR = [
    lambda x: ino.Linear(x),
    lambda x: ino.FourierConv(1, x / 20),
    lambda x: ino.MaternConv(x, 1.5, 0.2),
    lambda x: ino.LocalConv(x / 2, 0.5, np.inf),
    lambda x: ino.MaternIntegral(x, 0.5, 0.2),
    lambda x: ino.MaternPool(x, 1.5, 0.2) >> ino.MaternIntegral(x, 2.5, 0.1),
]
ACTIVATIONS = [ino.Erf(), ino.Sin(), ino.GELU(), ino.LeakyReLU(0.3), ino.Cos(1.5)]
AXES = [
    ("periodic", "left"),
    ("periodic", "both"),
    ("open", "center"),
    ("dirichlet", "left"),
    ("dirichlet", "both"),
    ("neumann", "both"),
    ("padded", "left"),
]
# Every refusal must name one of these: a layer, or what is wrong with the grid or the noise.
CAUSES = r"Linear\(|Conv\(|Integral\(|Scale\(|Pool\(|padded|noise|CausalConv"


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_kernel(rng, depth, first=True):
    """A tree of sums, products and chains that ends in a random linear layer."""
    kind = rng.integers(4) if depth else 0
    if kind == 1:
        hidden = random_kernel(rng, depth - 1, first) >> pick(rng, ACTIVATIONS)
        return hidden >> random_kernel(rng, 0, first=False)
    if kind == 2:
        constant = [ino.Bias(0.2), ino.Coordinates() >> pick(rng, LINEAR)(0.7)]
        branches = [random_kernel(rng, depth - 1, first) for _ in range(2)]
        return reduce(add, [branches[0], pick(rng, [branches[1], *constant])])
    if kind == 3:
        gate = random_kernel(rng, depth - 1, first) * random_kernel(rng, 0, first)
        return gate >> random_kernel(rng, 0, first=False)
    layer = pick(rng, LINEAR)(rng.uniform(0.5, 1.5))
    return ino.Scale([1.0, 0.4]) >> layer if first and rng.random() < 0.3 else layer


def random_grid(rng):
    ndim = pick(rng, [1, 1, 2])
    boundary, points = zip(*(pick(rng, AXES) for _ in range(ndim)), strict=True)
    shape = rng.integers(4, 8 if ndim == 1 else 5, ndim)
    return ino.Grid(shape, rng.uniform(2, 3, ndim), boundary=boundary, points=points)


def answers(operator, u):
    def run(operator):
        conditioned = operator.condition(u)
        prediction = conditioned.predict(operator.process.inputs[:1] / 2, noise=0.1)
        return operator.log_prob(u), conditioned.loo(), prediction.mean, prediction.variance

    return jax.jit(run)(operator)


def problems(seed):
    """Each with its outputs, its operators by solver, and the refusals."""
    rng = np.random.default_rng(seed)
    while True:
        kernel, grid = random_kernel(rng, 2), random_grid(rng)
        f, u = rng.normal(size=(3, *grid.shape, 2)), rng.normal(size=(3, *grid.shape))
        noise_shape = pick(rng, [(), (), (3, *[1] * grid.ndim), grid.shape])
        options = {
            "noise": rng.uniform(0.2, 0.4, noise_shape),
            "observed": rng.random(u.shape) > pick(rng, [0, 0, 0.2, 0.6]),
            "residual": pick(rng, [None, ino.Residual(0.5, 1.5, 0.1)]),
        }
        operators, refusals = {}, []
        for name in (x for x, kind in SOLVERS.items() if not kind.learns_outputs):
            try:
                operators[name] = ino.InfiniteNO(kernel, f, grid, solver=name, **options)
            except ValueError as error:
                refusals.append((name, str(error)))
        yield u, operators, refusals


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("seed", range(int(os.environ.get("INO_RANDOM_KERNELS", 6))))
def test_each_solver_agrees_with_dense_or_names_the_cause(seed):
    u, operators, refusals = next(x for x in problems(seed) if len(x[1]) > 1)
    for name, message in refusals:
        assert re.search(f"^The {name} solver cannot be used: .*({CAUSES})", message)
    expected = answers(operators.pop("dense"), u)
    for operator in operators.values():
        # With every value as an inducing point, only its jitter sets that solver apart.
        close(answers(operator, u), expected, 1e-8 if operator.solver.exact else 1e-5)
