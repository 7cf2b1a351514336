"""Kernels × domains × noise × gaps × symmetry × residual, against a dense computation in NumPy.

Every combination with no gaps or with many must get the expected solver. Enough combinations for
each solver to meet every choice are solved; with `INO_CONFORMANCE=k`, so are k more.
The reference averages the plain kernel's covariance over the group by itself.
"""

import itertools
import os
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import close
from scipy.stats import multivariate_normal

import numpyro_ino as ino
from numpyro_ino.solvers import SOLVERS
from numpyro_ino.solvers.paths import Path, advance

N, NEW, GROUPS, THETA = 5, 2, np.array([3, 0, 3, 1, 3]), np.array([0.7, 1.3, 0.4])


def crossed(cells=True, **options):
    """A square of 3 × 3 nodes. Its triangles have all its symmetries, or else no mirror."""
    points = np.stack(np.meshgrid(*[[0.0, 1, 2]] * 2, indexing="ij"), -1).reshape(-1, 2) + 3
    rim = [0, 1, 2, 5, 8, 7, 6, 3]
    fan = [[a, b, 4] for a, b in zip(rim, np.roll(rim, -1), strict=True)]
    return ino.Mesh(points, fan if cells else [[0, 1, 3], [1, 4, 3], *fan[1:-1]], **options)


DOMAINS = {
    "circle": ino.Grid(6, 2.0),
    "ends": ino.Grid(6, 2.0, points="both"),
    "walls": ino.Grid((4, 3), 3.0, boundary=("dirichlet", "neumann"), points="both"),
    "square": ino.Grid((3, 3), 2.0, boundary="open"),
    "padded": ino.Grid(5, 2.0, boundary="padded"),
    "mesh": crossed(fixed=np.isin(np.arange(9), [0, 2, 6, 8])),
    "truncated": crossed(eigenpairs=3),
    "skewed": crossed(cells=False),
}
# By name: the symmetries. Only squares have the last two.
SYMMETRIES = {
    "plain": [],
    "sign": [ino.Symmetry(inputs=-1, outputs=-1)],
    "mirror": [ino.Symmetry(flip=0, inputs=-1, outputs=(-1, 1))],
    "turn": [ino.Symmetry(flip=0, swap=(0, 1), outputs=-1)],
    "eight": [ino.Symmetry(flip=0), ino.Symmetry(swap=(0, 1), inputs=-1, outputs=-1)],
}
KERNELS = ["deep", "integral", "placed", "local"]
NOISES = ["uniform", "by_function", "by_node", "by_channel"]
GAPS = ["complete", "few", "many", "node", "most"]


class Case(NamedTuple):
    kernel: str
    domain: str
    noise: str
    gaps: str
    symmetry: str
    residual: bool

    def __str__(self):
        return "-".join(self[:5]) + "-residual" * self.residual

    @property
    def grid(self):
        return DOMAINS[self.domain]

    @property
    def on_mesh(self):
        return isinstance(self.grid, ino.Mesh)

    @property
    def exists(self):
        square = self.on_mesh or self.domain == "square"
        return square or self.symmetry not in ("turn", "eight")

    @property
    def solvers(self):
        """Those that must take it, in the order in which "auto" prefers them."""
        stationary = self.kernel != "local" and not self.on_mesh and self.domain != "padded"
        broken = self.domain == "skewed" and self.symmetry not in ("plain", "sign")
        able = {
            "spectral": stationary and self.noise != "by_node",
            "kronecker": self.kernel in ("integral", "placed")
            and self.noise != "by_function"
            and not broken,
            "weights": False,  # which test_causal.py checks
            "dense": True,
            "inducing": self.kernel == "local",
        }
        return [name for name, kind in SOLVERS.items() if not kind.learns_outputs and able[name]]

    def layers(self, theta):
        """`placed` knows where it is, so that no symmetry leaves its prior unchanged."""
        a, b, _ = theta
        if self.kernel == "local":
            first = ino.GraphConv([0.0, 0.5], b) if self.on_mesh else ino.LocalConv(0.4, a, 2.5, b)
            return first + ino.Linear(a) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()
        if self.kernel == "deep" and self.on_mesh:
            return ino.GraphConv([0.5], a) + ino.Bias(0.1) >> ino.Erf() >> ino.GraphConv([0.3], b)
        if self.kernel == "deep":
            return (
                ino.MaternConv(a, 1.5) + ino.Bias(0.1) >> ino.Erf() >> ino.MaternConv(0.5, 0.5, b)
            )
        hidden = ino.MaternPool(a, 1.5) + ino.Bias(0.1)
        if self.kernel == "placed":
            mixed = ino.Linear() + (ino.Coordinates() >> ino.Linear()) >> ino.Erf()
            hidden = mixed >> ino.MaternPool(a, 1.5)
        return hidden >> ino.Erf() >> ino.MaternIntegral(a, 0.5, b)

    def data(self):
        """The inputs, the new ones, the outputs, which of those are observed, and the noise."""
        rng, shape, size = np.random.default_rng(0), self.grid.shape, self.grid.size
        f, u = rng.normal(size=(N + NEW, *shape)), rng.normal(size=(N, *shape, 2))
        u = np.where(self.grid.free[..., None], u, 0)
        share = {"many": 0.35, "most": 0.75}.get(self.gaps, 0)
        observed = rng.random((N, size, 2 if self.noise == "by_channel" else 1)) >= share
        observed[[0, 2], [3, 4]] &= self.gaps != "few"
        observed[:, 4] &= self.gaps != "node"
        moved = moves(self.domain, self.symmetry)
        profile = np.mean([np.arange(size)[x] ** 2 for x, *_ in moved], 0)
        noise = {
            "uniform": np.array(0.3),
            "by_function": rng.uniform(0.2, 0.4, (N, *[1] * (len(shape) + 1))),
            "by_node": (0.2 + np.round(profile) / size**2).reshape(*shape, 1),
            "by_channel": np.array([0.2, 0.35]),
        }[self.noise]
        return f[:N], f[N:], u, observed.reshape(N, *shape, -1), noise

    def operator(self, theta, solver):
        f, _, _, observed, noise = self.data()
        residual = ino.Residual(0.6, 0.5, theta[2]) if self.residual else None
        kernel = self.layers(theta).equivariant(*SYMMETRIES[self.symmetry])
        options = {"noise": noise, "observed": observed, "residual": residual, "out_channels": 2}
        return ino.InfiniteNO(kernel, f, self.grid, solver=solver, **options)


CASES = itertools.product(KERNELS, DOMAINS, NOISES, GAPS, SYMMETRIES, (False, True))
CASES = [case for case in map(Case._make, CASES) if case.exists]


def covering(cases):
    """Greedily, until each solver has met every choice, and all gaps with and without a mirror."""

    def needs(case):
        choices = list(enumerate(case))
        gaps = (case.gaps, case.symmetry in ("plain", "sign"))
        return {(name, x) for name in case.solvers for x in (*choices, gaps)}

    wanted = {case: needs(case) for case in cases}
    left = set().union(*wanted.values())
    while left:
        best = max(wanted, key=lambda case: len(wanted[case] & left))
        left -= wanted[best]
        yield best


SOLVED = list(covering(CASES[::3] + CASES[1::7]))
MORE = np.random.default_rng(0).permutation(len(CASES))[: int(os.environ.get("INO_CONFORMANCE", 0))]
SOLVED += [CASES[k] for k in MORE]


@cache
def moves(domain, symmetry):
    """For each element: the node whose value each takes, the inputs' sign, and the outputs'."""
    grid = DOMAINS[domain]
    nodes = np.arange(grid.size).reshape(grid.shape if isinstance(grid, ino.Grid) else (3, 3))

    def generator(each):
        moved = nodes.T if each.swap else nodes
        for axis in each.flip:
            moved = np.roll(np.flip(moved, axis), domain == "circle", axis)
        return moved.ravel(), each.inputs, np.resize(each.outputs, 2)

    found = [(nodes.ravel(), 1, np.ones(2, int))]
    for known in found:
        for x, a, b in map(generator, SYMMETRIES[symmetry]):
            product = known[0][x], known[1] * a, known[2] * b
            found += [product] * all(str(product) != str(old) for old in found)
    return found


@partial(jax.jit, static_argnums=0)
def plain_covariances(case, theta, copies):
    kernel, residual = case.layers(theta), ino.Residual(0.6, 0.5, theta[2] * case.residual)
    own = kernel.operator(copies[..., None], case.grid, residual=residual).residual_matrix()
    return kernel.covariance(copies, copies, case.grid), own


class Reference:
    """The joint normal of one channel's training and new outputs."""

    def __init__(self, case, theta, channel):
        (f, new, u, observed, noise), size = case.data(), case.grid.size
        group, both = moves(case.domain, case.symmetry), np.concatenate([f, new]).reshape(-1, size)
        copies = np.concatenate([a * both[:, np.argsort(x)] for x, a, _ in group])
        key = case._replace(noise="", gaps="", symmetry="")
        plain, own = plain_covariances(key, theta, copies.reshape(-1, *case.grid.shape))
        plain = np.reshape(plain, (len(group), len(both), size) * 2)
        terms = itertools.product(enumerate(group), repeat=2)
        terms = (
            s[channel] * t[channel] * plain[h, :, :, g][:, x][..., y]
            for (h, (x, _, s)), (g, (y, _, t)) in terms
        )
        self.prior = sum(terms).reshape(both.size, -1) / len(group) ** 2 + np.kron(
            np.eye(len(both)), own
        )
        noise = np.broadcast_to(noise, u.shape)[..., channel] ** 2 * case.grid.noise_factor
        kept = np.broadcast_to(observed, u.shape)[..., channel] & case.grid.free
        self.noise, self.values = noise.reshape(N, size), u[..., channel].ravel()
        self.kept, self.owner = kept.ravel(), np.repeat(np.arange(N), size)

    def _noisy(self, at):
        return self.prior[np.ix_(at, at)] + np.diag(self.noise.ravel()[at])

    def log_prob(self, present=True):
        at = np.flatnonzero(self.kept & present)
        return multivariate_normal(cov=self._noisy(at)).logpdf(self.values[at])

    def given(self, present, rows):
        at = np.flatnonzero(self.kept & present)
        gains = np.linalg.solve(self._noisy(at), self.prior[at][:, rows])
        return gains.T @ self.values[at], self.prior[rows][:, rows] - gains.T @ self.prior[at][
            :, rows
        ]

    def new(self):
        return self.given(True, np.arange(len(self.kept), len(self.prior)))

    def left_out(self, labels):
        others = labels[self.owner] != labels[:, None]
        parts = (self.given(x, np.flatnonzero(self.owner == i)) for i, x in enumerate(others))
        return tuple(map(np.stack, zip(*parts, strict=True)))


def path_covariance(covariance, factor, inputs, noise):
    """That of a path's deviations at `inputs` in turn. They are linear in its normal values."""
    values = covariance.domain.size * factor.path_basis(covariance).normals_per_value
    at_gaps, *normals = jnp.split(
        jnp.eye(factor.gap_count + NEW * values), factor.gap_count + values * np.arange(NEW), 1
    )
    channels = jax.eval_shape(factor.posterior_update, covariance, inputs).mean.shape[-1]
    paths = jax.vmap(partial(Path.start, covariance, factor, NEW))(
        jnp.repeat(at_gaps[..., None], channels, -1)
    )

    def step(paths, item):
        number, state, normals = item
        states, normals = (
            jnp.stack([state] * len(normals)),
            jnp.repeat(normals[..., None], channels, -1),
        )
        paths, (mean, _, deviation) = advance(
            paths, covariance, factor, number, states, noise, normals
        )
        return paths, (mean[0], deviation[..., 0].reshape(len(normals), -1).T)

    mean, roots = jax.lax.scan(step, paths, (jnp.arange(NEW), inputs, jnp.stack(normals)))[1]
    return mean, jnp.einsum("ixk,jyk->ixjy", roots, roots)


def answers(case, solver, theta):
    """Everything that a solver gives, with the channel sets first where they have their own."""
    (_, new, u, _, _), grid = case.data(), case.grid
    density = jax.value_and_grad(lambda x: case.operator(x, solver).log_prob(u))(theta)
    process, new = case.operator(theta, solver).process, jnp.asarray(new[..., None])
    factors = process.factorise(u)

    def arrays(moments):
        return moments.mean, moments.variance, moments.covariance.as_points().matrices

    def one_set(covariance, item):
        factor, for_paths, noise = item
        return {
            "new": arrays(factor.predict(covariance, new, grid, grid, True)),
            "between": factor.between(covariance, new, grid, grid, True),
            "at_nodes": factor.between(covariance, new, grid, grid, False),
            "path": path_covariance(covariance, for_paths, new, noise),
        }

    noise = jnp.broadcast_to(
        process.noise[:1] ** 2, (1, *process.noise.shape[1:-1], process.channel_sets)
    )
    results = process.map_sets(
        one_set, (factors, process.for_paths(factors), jnp.moveaxis(noise, -1, 0))
    )
    for name, groups in {"alone": None, "groups": GROUPS}.items():
        results[name] = jax.vmap(arrays)(process.left_out(factors, u, groups, joint=True))
    return density, process.loo(factors, u), results


def check(case, solver, optimised=False):
    tolerance, grid = 1e-5 if solver == "inducing" else 1e-8, case.grid
    options = {"xla_backend_optimization_level": 3} if optimised else {}
    density, loo, results = jax.jit(partial(answers, case, solver), compiler_options=options)(THETA)

    def log_prob(theta):
        return sum(Reference(case, theta, channel).log_prob() for channel in range(2))

    close(density[0], log_prob(THETA), tolerance)
    close(
        density[1],
        np.array([(log_prob(THETA + x) - log_prob(THETA - x)) / 2e-5 for x in 1e-5 * np.eye(3)]),
        1e-6,
    )
    references = [Reference(case, THETA, channel) for channel in range(2)]
    expected = [sum(x.log_prob() - x.log_prob(x.owner != i) for x in references) for i in range(N)]
    close(loo, np.array(expected), tolerance)

    free, size = np.flatnonzero(grid.free), grid.size
    for channel, reference in enumerate(references):
        sets = len(results["between"])
        own = jax.tree.map(lambda x, at=channel % sets: np.asarray(x[at]), results)

        def compare(actual, mean, matrices, at=channel // sets):
            close(actual[0][..., at].ravel(), mean.ravel(), tolerance)
            close(actual[1].ravel(), np.einsum("ixx->ix", matrices).ravel(), tolerance)
            close(actual[2][:, free][..., free], matrices[:, free][..., free], tolerance)

        mean, joint = reference.new()
        joint = joint.reshape(NEW, size, NEW, size)
        compare(own["new"], mean, np.einsum("ixiy->ixy", joint))
        close(own["between"], joint, tolerance)
        close(own["at_nodes"], np.einsum("ixjx->ijx", joint), tolerance)
        compare(own["alone"], *reference.left_out(np.arange(N)))
        compare(own["groups"], *reference.left_out(GROUPS))
        joint = joint + np.diag(np.tile(reference.noise[0], NEW)).reshape(joint.shape)
        close(own["path"][0][..., channel // sets].ravel(), mean, tolerance)
        close(own["path"][1][:, free][..., free], joint[:, free][..., free], tolerance)


@pytest.mark.slow(after=2)
@pytest.mark.parametrize("domain", DOMAINS)
def test_every_case_gets_the_solver_that_suits_it(domain):
    for case in [x for x in CASES if x.domain == domain and x.gaps in ("complete", "many")]:
        assert case.operator(THETA, "auto").solver.name == case.solvers[0], case
    for case in [x for x in SOLVED if x.domain == domain]:
        for name in {"spectral", "kronecker"} - set(case.solvers):
            with pytest.raises(
                ValueError, match=f"^The {name} solver cannot be used: .*(solver|boundary)="
            ):
                case.operator(THETA, name)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    ("case", "solver"), [(x, name) for x in SOLVED for name in x.solvers], ids=str
)
def test_each_solver_agrees_with_a_dense_computation(case, solver):
    check(case, solver)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case("integral", "mesh", "by_node", "few", "turn", True),
        Case("deep", "walls", "by_function", "complete", "plain", False),
        Case("deep", "circle", "uniform", "many", "mirror", True),
        Case("local", "padded", "uniform", "most", "plain", True),
    ],
    ids=str,
)
def test_so_does_an_optimised_program(case):
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        check(case, case.solvers[0], optimised=True)
    finally:
        jax.config.update("jax_disable_most_optimizations", True)
