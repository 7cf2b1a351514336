"""Contrasts, joint samples, groups, known values, effects and correlated channels, densely."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from problems import close, matches_normal
from scipy.stats import multivariate_normal

import numpyro_ino as ino

KEY, N, NEW = jax.random.key(0), 6, 3
SUBJECTS, NEW_SUBJECTS = np.array([*"abacbb"]), np.array([*"bzz"])
WEIGHTS = np.array([[1.0, -1, 0], [0.2, 0.3, 0.5]])
B = np.array([[1.5, -0.7], [-0.7, 0.8]])
CIRCLE, OPEN = ino.Grid(6, 2.0), ino.Grid(5, 2.0, boundary="open")
WALLS = ino.Grid((4, 3), 2.0, boundary=("dirichlet", "periodic"), points="both")
LINE = np.linspace(0, 1.4, 7) ** 2


@dataclass(frozen=True)
class Case:
    """`groups` adds a residual that subjects share. `gaps` may differ `"by_channel"`."""

    solver: str
    grid: object
    kernel: str = "stationary"
    residual: bool = False
    groups: bool = False
    gaps: str = ""
    noise: tuple = (0.3,)
    correlated: bool = False
    mirror: bool = False

    def __str__(self):
        return "-".join(
            x if isinstance(x, str) else k
            for k, x in vars(self).items()
            if x and k not in ("grid", "noise")
        )

    def layers(self, variance=1.0):
        if self.kernel == "integral":
            kernel = (
                ino.MaternPool(0.7, 1.5, variance) + ino.Bias(0.1)
                >> ino.Erf()
                >> ino.MaternIntegral(0.7, 1.5)
            )
        else:
            first = ino.Linear(variance) if self.kernel == "local" else ino.FourierConv(1, variance)
            kernel = (
                first + ino.Bias(0.1) >> (ino.ReLU() if self.gaps else ino.Erf()) >> ino.Linear()
            )
        return (
            kernel.equivariant(ino.Symmetry(flip=0, inputs=-1, outputs=-1))
            if self.mirror
            else kernel
        )

    @cached_property
    def data(self):
        rng, shape = np.random.default_rng(0), self.grid.shape
        f, u = rng.normal(size=(N + NEW, *shape)), rng.normal(size=(N, *shape, 2))
        u = np.asarray(self.grid.spread(u[:, self.grid.free]))
        observed = rng.random((N, *shape, 2 if self.gaps == "by_channel" else 1)) > 0.2 * bool(
            self.gaps
        )
        observed.reshape(N, self.grid.size, -1)[:, 1 % self.grid.size] &= self.gaps != "node"
        return f[:N], f[N:], u, observed

    def operator(self, theta=(1.0, 0.4), b=B, noise=1.0):
        f, _, _, observed = self.data
        terms = [ino.Residual(0.5, 0.5, 0.1)] * self.residual
        terms += [ino.Residual(0.8, 1.5, theta[1], groups=SUBJECTS)] * self.groups
        return ino.InfiniteNO(
            self.layers(theta[0]),
            f,
            self.grid,
            noise=noise * np.array(self.noise),
            out_channels=2,
            observed=observed,
            residual=sum(terms[1:], terms[0]) if terms else None,
            channel_covariance=b if self.correlated else None,
            solver="inducing"
            if self.solver == "inducing"
            else "auto"
            if self.correlated or self.groups
            else self.solver,
        )

    def posterior(self):
        def model():
            numpyro.sample("u", self.operator(), obs=self.data[2])

        return ino.Posterior.from_samples(model, {}, calibrate=False)

    def residual_matrix(self, *parameters):
        zero = ino.InfiniteNO(
            ino.Bias(0.0), self.data[0][:1], self.grid, noise=1, residual=ino.Residual(*parameters)
        )
        return np.asarray(zero.process.covariance.residual_matrix())

    def prior(self, new, theta=(1.0, 0.4), b=B, noise=1.0, labels=NEW_SUBJECTS):
        """Between all the values of the training and new functions: the operator's with the shared
        residual; each function's own residual; and the noise."""
        both, size = jnp.concatenate([self.data[0], new]), self.grid.size
        count, labels = len(both), np.r_[SUBJECTS, labels[: len(new)]]
        operator = self.layers(theta[0]).covariance(both, both, self.grid).reshape(count * size, -1)
        shared = (
            np.kron(labels[:, None] == labels, self.residual_matrix(0.8, 1.5))
            * theta[1]
            * self.groups
        )
        own = np.kron(np.eye(count), self.residual_matrix(0.5, 0.5, 0.1)) * self.residual
        spread = np.asarray(self.grid.spread(np.eye(self.grid.free.sum())[None])).reshape(size, -1)
        white = np.kron(np.eye(count), spread @ spread.T * self.grid.noise_factor.ravel())
        levels = np.diag((noise * np.resize(self.noise, 2)) ** 2)
        first = jnp.kron(operator, b if self.correlated else np.eye(2)) + np.kron(shared, np.eye(2))
        return first, np.kron(own, np.eye(2)), np.kron(white, levels)

    @property
    def counted(self):
        _, _, u, observed = self.data
        return np.flatnonzero(np.broadcast_to(observed & self.grid.free[..., None], u.shape))

    def given(self, covariance, wanted, at=None):
        """The mean and the covariance of the values `wanted`, given the counted ones."""
        at, total = self.counted if at is None else at, sum(covariance)
        gains = jnp.linalg.solve(total[np.ix_(at, at)], total[np.ix_(at, wanted)])
        return gains.T @ self.data[2].ravel()[at], total[np.ix_(wanted, wanted)] - gains.T @ total[
            np.ix_(at, wanted)
        ]

    def new(self):
        covariance = self.prior(self.data[1])
        mean, joint = self.given(covariance, np.arange(self.data[2].size, len(covariance[0])))
        return np.asarray(mean), np.asarray(joint), covariance[2][-len(mean) :, -len(mean) :]

    def log_prob(self, *parameters):
        at, total = self.counted, sum(self.prior(self.data[1][:0], *parameters))
        return multivariate_normal(cov=total[np.ix_(at, at)]).logpdf(self.data[2].ravel()[at])


CASES = [
    Case("spectral", CIRCLE, residual=True, groups=True, gaps="few"),
    Case("kronecker", OPEN.padded(), "integral", residual=True, gaps="node", correlated=True),
    Case("dense", OPEN, groups=True, gaps="by_channel", noise=(0.2, 0.4), correlated=True),
    Case("spectral", OPEN, noise=(0.2, 0.4), correlated=True),
    Case("spectral", WALLS, residual=True, groups=True, correlated=True),
    Case("spectral", CIRCLE, groups=True, mirror=True, noise=(0.2, 0.4)),
    Case("spectral", OPEN, residual=True, groups=True, mirror=True, gaps="few"),
    Case("kronecker", OPEN, "integral", mirror=True, gaps="few"),
    Case("kronecker", ino.Mesh(LINE, eigenpairs=3), "integral", residual=True, gaps="node"),
    Case("dense", ino.Mesh(LINE), "integral", residual=True, groups=True, gaps="few"),
    Case("dense", WALLS, "local", residual=True, noise=(0.2, 0.4), correlated=True),
    Case("dense", CIRCLE, "local", groups=True),
    Case("inducing", CIRCLE, "local", residual=True, correlated=True),
]


def each_case(quick):
    def mark(test):
        return pytest.mark.slow(after=quick)(pytest.mark.parametrize("case", CASES, ids=str)(test))

    return mark


def tolerance(case):
    return 1e-6 if case.solver == "inducing" else 1e-8


def free_values(case):
    return np.flatnonzero(np.repeat(case.grid.free.ravel(), 2))


@each_case(1)
def test_the_density_its_gradient_and_held_out_predictions(case):
    u, start = case.data[2], (np.array([1.0, 0.4]), B, 1.0)
    assert case.operator().solver.name == case.solver
    value, slopes = jax.jit(jax.value_and_grad(lambda x: case.operator(*x).log_prob(u)))(start)
    close(value, case.log_prob(*start))
    steps = np.array([0.3, -0.2]), np.array([[0.2, 0.5], [0.5, -0.1]]), 0.4
    up, down = (
        case.log_prob(*(x + h * y for x, y in zip(start, steps, strict=True)))
        for h in (1e-5, -1e-5)
    )
    close(sum(np.sum(x * y) for x, y in zip(slopes, steps, strict=True)), (up - down) / 2e-5, 1e-7)

    covariance, at, size = case.prior(case.data[1][:0]), case.counted, u[0].size
    held_out = case.posterior().cross_validate()
    expected = [
        case.given(covariance, np.arange(size) + i * size, at[at // size != i]) for i in range(N)
    ]
    close(held_out.mean.ravel(), np.ravel([x[0] for x in expected]), tolerance(case))
    close(held_out.variance.ravel(), np.ravel([np.diag(x[1]) for x in expected]), tolerance(case))
    own = at[at < size]
    first = multivariate_normal(expected[0][0][own], expected[0][1][own][:, own]).logpdf(
        u.ravel()[own]
    )
    close(held_out.log_prob(u)[0], first, tolerance(case))


@each_case(1)
def test_contrasts_and_joint_samples(case):
    (mean, joint, _), free = case.new(), free_values(case)
    prediction = case.operator().condition(case.data[2]).predict(case.data[1], groups=NEW_SUBJECTS)
    close(prediction.mean.ravel(), mean, tolerance(case))
    assert matches_normal(prediction.sample(KEY, (20_000,)), mean, joint)

    contrast, size = prediction.contrast(WEIGHTS), len(mean) // NEW
    sums = [np.kron(row, np.eye(size)) for row in WEIGHTS]
    close(contrast.mean.ravel(), np.ravel([x @ mean for x in sums]), tolerance(case))
    close(
        contrast.variance.ravel(),
        np.ravel([np.diag(x @ joint @ x.T) for x in sums]),
        tolerance(case),
    )
    value = case.data[2][:2]
    normals = (multivariate_normal(x[free] @ mean, x[free] @ joint @ x[free].T) for x in sums)
    expected = [each.logpdf(x.ravel()[free]) for each, x in zip(normals, value, strict=True)]
    close(contrast.log_prob(value), np.array(expected), tolerance(case))


@each_case(1)
@pytest.mark.parametrize("include_noise", [True, False])
def test_known_values(case, include_noise):
    (mean, joint, noise), free = case.new(), free_values(case)
    size, known = len(mean) // NEW, case.data[2][:NEW].copy()
    known[np.random.default_rng(1).random(known.shape) < 0.6] = np.nan
    known[:, ~case.grid.free], known[2] = np.nan, np.nan
    # Each function's error is linear in its outputs y and their noise e: y − G y, less e if wanted.
    gains = np.zeros_like(joint)
    for i in range(NEW):
        own, at = i * size + np.arange(size), i * size + np.flatnonzero(np.isfinite(known[i]))
        smooth = joint if include_noise else joint - noise
        gains[np.ix_(own, at)] = smooth[np.ix_(own, at)] @ np.linalg.inv(joint[np.ix_(at, at)])
    mean = mean + gains @ (np.nan_to_num(known).ravel() - mean)
    kept = np.eye(len(joint)) - gains
    joint = kept @ joint @ kept.T + (not include_noise) * (noise - kept @ noise - noise @ kept.T)

    options = {"groups": NEW_SUBJECTS, "known": known, "include_noise": include_noise}
    prediction = case.operator().condition(case.data[2]).predict(case.data[1], **options)
    close(prediction.mean.ravel(), mean, tolerance(case))
    close(prediction.variance.ravel(), np.diag(joint), tolerance(case))
    summed = np.kron(WEIGHTS, np.eye(size))
    close(
        prediction.contrast(WEIGHTS).variance.ravel(),
        np.diag(summed @ joint @ summed.T),
        tolerance(case),
    )
    assert matches_normal(
        prediction.sample(KEY, (20_000,)), mean, joint + 1e-14 * np.eye(len(joint))
    )
    if include_noise:
        rest, value = free[np.isnan(known[0].ravel()[free])], case.data[2][3:]
        expected = multivariate_normal(mean[rest], joint[np.ix_(rest, rest)]).logpdf(
            value.ravel()[rest]
        )
        close(prediction.log_prob(value)[0], expected, tolerance(case))


@each_case(1)
def test_effects(case):
    at, first = case.data[1][0], case.data[2].size
    size, shape = first // N, (*case.grid.shape, 2, *case.grid.shape)

    def moments(steps, direction):
        """For two inputs, which are in groups of their own."""
        new = at + steps.reshape(2, *[1] * at.ndim) * direction
        mean, joint = case.given(
            case.prior(new, labels=np.array([*"yz"])), first + np.arange(2 * size)
        )
        return mean[:size], jnp.diagonal(joint[:size, size:])

    def along(direction):
        def slope(steps):
            return jax.jvp(lambda x: moments(x, direction), (steps,), (np.array([1.0, 0]),))[1]

        (mean, _), (_, variance) = jax.jvp(slope, (np.zeros(2),), (np.array([0, 1.0]),))
        return mean, variance

    directions = np.eye(at.size).reshape(-1, *at.shape)
    if case.grid is WALLS:  # whose periodic axis repeats its first point
        directions = directions.reshape(4, 3, 4, 3)
        directions[:, 0] = directions[:, 2] = directions[:, 0] + directions[:, 2]
        directions[[0, 3]] = np.eye(12).reshape(4, 3, 4, 3)[[0, 3]]
        directions = directions.reshape(12, 4, 3)
    mean, variance = jax.vmap(along, out_axes=1)(directions)
    weights = directions.reshape(at.size, -1) @ case.grid.weights.ravel()
    effects = case.posterior().effects(at)
    close(effects.mean, np.reshape(mean / weights, shape), tolerance(case))
    close(effects.std**2, np.reshape(variance / weights**2, shape), tolerance(case))
    close(effects.interval(0.9)[1], effects.mean + 1.6448536269514722 * effects.std)


@pytest.mark.slow
@pytest.mark.parametrize("case", [CASES[0], CASES[3], CASES[5], CASES[6]], ids=str)
def test_on_a_finer_grid_the_spectral_solver_agrees_with_the_dense_one(case):
    grid = ino.Grid(9, 2.0, boundary=case.grid.boundary)
    new, operator = np.random.default_rng(2).normal(size=(NEW, 9)), case.operator()
    dense = jax.tree.map(lambda x: x, operator)
    dense.process = replace(operator.process, solver=ino.Dense())
    ours, theirs = (
        x.condition(case.data[2]).predict(new, grid=grid, groups=NEW_SUBJECTS)
        for x in (operator, dense)
    )
    close(
        (ours.mean, ours.contrast(WEIGHTS).variance),
        (theirs.mean, theirs.contrast(WEIGHTS).variance),
    )
    samples = np.einsum("kn,sn...->sk...", WEIGHTS, ours.sample(KEY, (20_000,)))
    close(samples.std(0), theirs.contrast(WEIGHTS).std, 0.03)


@pytest.mark.parametrize("b", [np.eye(2), B], ids=["equal", "distinct"])
def test_the_gradient_in_the_channels_covariance_needs_no_gap_between_eigenvalues(b):
    case, step = replace(CASES[4], grid=CIRCLE), np.array([[0.0, 1], [1, 0]])
    slope = jax.grad(lambda x: case.operator(b=b + x * step).log_prob(case.data[2]))(0.0)
    values = [case.log_prob((1.0, 0.4), b + h * step) for h in 2e-4 * np.array([-2, -1, 1, 2])]
    close(slope, np.dot([1, -8, 8, -1], values) / (12 * 2e-4), 1e-8)  # a fourth-order difference


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[1:5], ids=str)
def test_the_prior_and_a_rollout_have_the_correlated_channels(case):
    operator, covariance = case.operator(), np.asarray(sum(case.prior(case.data[1][:0])))
    assert matches_normal(operator.sample(KEY, (20_000,)), np.zeros(len(covariance)), covariance)
    close(operator.variance.ravel(), np.diag(covariance))

    u = case.data[2]

    def model():
        options = {"observed": case.data[3], "channel_covariance": B, "out_channels": 2}
        noise, residual = np.array(case.noise), operator.process.residual
        steps = ino.InfiniteNO(
            case.layers(), u[::-1], case.grid, noise=noise, residual=residual, **options
        )
        numpyro.sample("u", steps, obs=u)

    posterior = ino.Posterior.from_samples(model, {}, calibrate=False)
    rows = np.eye(u[0].size).reshape(-1, *u[0].shape)
    first = posterior.predict(u[:1] / 2).project(rows, 1e-6)
    paths = posterior.rollout(u[:1] / 2, 1, key=KEY, count=5000)
    assert matches_normal(paths, first.mean[0], np.asarray(first.covariance_matrix[0]))


@pytest.mark.parametrize(
    ("grid", "solver"),
    [
        (None, "auto"),
        (ino.Mesh(LINE, eigenpairs=3), "kronecker"),
        (OPEN, "kronecker"),
        (OPEN, "dense"),
    ],
    ids=str,
)
@pytest.mark.slow(after=1)
def test_joint_samples_from_another_domain_have_the_contrasts_covariance(grid, solver, rng):
    kernel = ino.MaternPool(0.7, 1.5) + ino.Bias(0.1) >> ino.Erf() >> ino.MaternIntegral(0.7, 1.5)
    f, u = rng.normal(size=(N + NEW, 4, 3)), rng.normal(size=(N, *(grid.shape if grid else ())))
    operator = ino.InfiniteNO(kernel, f[:N], grid, input_grid=WALLS, noise=0.1, solver=solver)
    prediction = operator.condition(u).predict(f[N:])
    sums = np.einsum("j,sj...->s...", WEIGHTS[1], prediction.sample(KEY, (20_000,)))
    close(sums.var(0), prediction.contrast(WEIGHTS[1]).variance, 0.05)
