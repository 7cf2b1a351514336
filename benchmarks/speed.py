"""One log density with its gradient: against LAPACK's floor, NumPyro and GPyTorch.

Each measurement has a process of its own, so that its peak memory is its own.
"""

import json
import math
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from common import command_line, in_child, peak_gigabytes, report, to_json
from matplotlib.figure import Figure
from scipy.linalg import eigh, get_lapack_funcs
from threadpoolctl import threadpool_limits

import numpyro_ino as ino

jax.config.update("jax_enable_x64", True)

# The logarithms of the lengthscale, ν, both variances and the noise.
THETA = np.log([0.8, 1.5, 1.0, 1.0, 0.05])
PAPER = {"n": 100, "shape": [103]}
SIZES = {"paper": PAPER, "n400": {"n": 400, "shape": [128]}, "2d": {"n": 100, "shape": [32, 32]}}
CASES = ["spectral", "depth", "portable", "growth", "dense", "kronecker", "sparse", "peers"]
# Each gradient of the table, for `--beside`: the function that times it, and its arguments.
ROWS = SIZES | {f"paper, {k} layers": PAPER | {"layers": k} for k in (2, 3)}
ROWS |= {f"{name}, portable": SIZES[name] | {"lapack": False} for name in ("paper", "2d")}
TABLE = {
    f"{name}, {activation}": ("ours", job | {"activation": activation, "rounds": 3})
    for activation in ("Erf", "ReLU")
    for name, job in ROWS.items()
} | {
    "paper, gaps": ("ours", PAPER | {"missing": 0.03, "rounds": 3}),
    "kronecker": ("kronecker", {"n": 100, "shape": [1000], "rounds": 3}),
    "dense": ("ours", PAPER | {"solver": "dense", "rounds": 1}),
}
MILLION = {"n": 1000, "shape": [1024]}


def kernel_of(theta, activation="Erf", layers=1, solver="spectral"):
    lengthscale, nu, variance, scale = jnp.exp(theta[:4])
    if solver == "dense":
        first = ino.FourierConv(5, variance / 11) + ino.Linear(lengthscale)
        return first >> ino.ReLU() >> ino.Linear(scale)
    layer = ino.MaternConv(lengthscale, nu, variance) + ino.Bias(0.1) >> getattr(ino, activation)()
    kernel = layer
    for _ in range(layers - 1):
        kernel = kernel >> layer
    return kernel >> ino.Linear(scale)


def problem(n, shape):
    """The grid, white-noise inputs, and outputs. No time here depends on the values."""
    return ino.Grid(shape), *np.random.default_rng(0).normal(size=(2, n, *shape))


def compile_loop(density, repeats, *data):
    """`repeats` dependent gradients in one compiled loop, as NUTS takes them."""

    def loop(theta, *data):
        def step(theta, _):
            value, gradient = jax.value_and_grad(density)(theta, *data)
            return theta + 1e-15 * jnp.tanh(gradient), (value, gradient)

        values, gradients = jax.lax.scan(step, theta, length=repeats)[1]
        return values[0], gradients[0]

    start = time.perf_counter()
    compiled = jax.jit(loop).lower(THETA, *data).compile()
    return compiled, time.perf_counter() - start


def timed(fn, *args):
    start = time.perf_counter()
    result = jax.block_until_ready(fn(*args))
    return time.perf_counter() - start, result


def lapack_seconds(blocks, threads):
    """`potrf` and `potri` in place on each block, not counting the copy that they overwrite."""
    potrf, potri = get_lapack_funcs(("potrf", "potri"), (blocks[0],))
    copies = [np.array(block.T, order="F") for block in blocks]
    with threadpool_limits(threads, "blas"):
        start = time.perf_counter()
        for block in copies:
            factor, failed = potrf(block, overwrite_a=True, clean=False)
            assert not failed
            potri(factor, overwrite_c=True)
        return time.perf_counter() - start


def blocks_of(n, grid, solver, most=2**27):
    """Matrices like those that the solver factorises, as many as fit; and how many times that is.

    LAPACK's time does not depend on their values, as long as they are positive definite.
    """
    if solver.name == "dense":
        return [np.eye(n * grid.size) + 1], 1
    # Frequencies pair up with their conjugates, except for those that are their own.
    modes = (grid.size + math.prod(2 - size % 2 for size in grid.shape)) // 2
    count = min(modes, most // (4 * n**2))
    return [np.eye(n) + 1 + 0j] * count, modes / count


def ours(n, shape, lapack=True, rounds=5, missing=0, **options):
    grid, f, u = problem(n, shape)
    observed = np.random.default_rng(1).random(u.shape) >= missing
    solver = (ino.Dense if options.get("solver") == "dense" else ino.Spectral)(lapack=lapack)

    def prior(theta, f):
        given = {"noise": jnp.exp(theta[4]), "observed": observed, "solver": solver}
        return ino.InfiniteNO(kernel_of(theta, **options), f, grid, **given)

    repeats = 1 if solver.name == "dense" else math.ceil(2e7 / (n**2 * grid.size))
    loop, compiling = compile_loop(lambda t, f, u: prior(t, f).log_prob(u), repeats, f, u)
    first, (value, gradient) = timed(loop, THETA, f, u)
    peak, memory = peak_gigabytes(), loop.memory_analysis()
    blocks, times = blocks_of(n, grid, solver)
    seconds, floors = [first / repeats], []
    for _ in range(rounds):
        floors += [times * lapack_seconds(blocks, k) for k in {1, os.cpu_count()}]
        time.sleep(0.2)  # BLAS's threads spin for a while after their work
        if rounds > 1:
            seconds.append(timed(loop, THETA, f, u)[0] / repeats)
    return {
        "seconds": min(seconds),
        "floor_seconds": min(floors),
        "times_floor": min(seconds) / min(floors),
        "compile_seconds": compiling,
        "peak_gb": peak,
        "buffers_gb": memory.temp_size_in_bytes / 1e9,
        "times_packed": memory.temp_size_in_bytes / (4 * n**2 * grid.size),
        "answer": [value, *gradient],
    }


def kronecker(n, shape, rounds=5):
    """Against LAPACK's eigendecompositions of the two factors, at its best thread count."""
    grid, f, u = problem(n, shape)

    def density(theta, f, u):
        lengthscale, nu, variance, scale, noise = jnp.exp(theta)
        hidden = ino.MaternPool(lengthscale, nu, variance) + ino.Bias(0.1) >> ino.Erf()
        kernel = hidden >> ino.MaternIntegral(lengthscale, nu, scale)
        options = {"noise": noise, "residual": ino.Residual(lengthscale / 2, nu, noise)}
        return ino.InfiniteNO(kernel, f, grid, solver="kronecker", **options).log_prob(u)

    loop, compiling = compile_loop(density, 2, f, u)
    _, (value, gradient) = timed(loop, THETA, f, u)
    factors = [np.cov(np.random.default_rng(0).normal(size=(k, 2 * k))) for k in (n, grid.size)]
    seconds, floors = [], []
    for _ in range(rounds):
        for threads in {1, os.cpu_count()}:
            with threadpool_limits(threads, "blas"):
                floors.append(timed(lambda: [eigh(x, driver="evd") for x in factors])[0])
        time.sleep(0.2)
        seconds.append(timed(loop, THETA, f, u)[0] / 2)
    numbers = {"seconds": min(seconds), "floor_seconds": min(floors), "compile_seconds": compiling}
    return numbers | {"times_floor": min(seconds) / min(floors), "answer": [value, *gradient]}


def sparse(n, shape, rounds=5, **options):
    """Curves with 5% of their values observed, against NumPyro's normal on those values.

    That is handed their covariance, and only scales it and adds the noise.
    """
    (_, f, u), grid = problem(n, shape), ino.Grid(shape, boundary="open")
    observed = np.random.default_rng(1).random(u.shape) < 0.05

    def prior(theta, f):
        kernel = kernel_of(theta, **options)
        return ino.InfiniteNO(kernel, f, grid, noise=jnp.exp(theta[4]), observed=observed)

    def normal(theta, matrix, values):
        covariance = matrix * jnp.exp(theta[3]) + jnp.exp(2 * theta[4]) * jnp.eye(len(matrix))
        return dist.MultivariateNormal(0, covariance, validate_args=False).log_prob(values)

    whole = np.reshape(kernel_of(THETA, **options).covariance(f, f, grid), (u.size, -1))
    picked = whole[observed.ravel()][:, observed.ravel()], u[observed]
    jobs = (lambda theta, f, u: prior(theta, f).log_prob(u), (f, u)), (normal, picked)
    loops = [(compile_loop(density, 5, *data)[0], data) for density, data in jobs]
    turns = [[timed(loop, THETA, *data) for loop, data in loops] for _ in range(rounds)]
    seconds, peer = (min(run[0] for run in runs) / 5 for runs in zip(*turns, strict=True))
    (value, gradient), (expected, _) = (run[1] for run in turns[0])
    assert np.isclose(value, expected, rtol=1e-9), "the peer disagrees"
    numbers = {"solver": prior(THETA, f).solver.name, "values": int(observed.sum())}
    numbers |= {"seconds": seconds, "normal_seconds": peer, "times_normal": seconds / peer}
    return numbers | {"answer": [value, *gradient]}


def memory(n, shape):
    """The gigabytes that XLA sets aside for each job, which is compiled but not run."""
    grid, f, u = problem(n, shape)

    def prior(theta, f):
        return ino.InfiniteNO(kernel_of(theta), f, grid, noise=jnp.exp(theta[4]))

    def gigabytes(job, *arguments):
        sizes = jax.jit(job).lower(*arguments).compile().memory_analysis()
        return (sizes.temp_size_in_bytes + sizes.output_size_in_bytes) / 1e9

    def condition(f, u):
        return prior(THETA, f).condition(u)

    conditioned = jax.eval_shape(condition, f, u)
    return {
        "gradient_gb": gigabytes(jax.grad(lambda x, f, u: prior(x, f).log_prob(u)), THETA, f, u),
        "condition_gb": gigabytes(condition, f, u),
        "loo_gb": gigabytes(lambda x: x.loo(), conditioned),
        "predict_gb": gigabytes(lambda x, new: x.predict(new).std, conditioned, f[:8]),
    }


def full_covariance(theta, f, grid, activation):
    covariance = kernel_of(theta, activation).covariance(f, f, grid).reshape(f.size, -1)
    return covariance + jnp.exp(2 * theta[4]) * jnp.eye(f.size)


def numpyro_peer(n, shape, activation):
    grid, f, u = problem(n, shape)

    def density(theta, f, u):
        covariance = full_covariance(theta, f, grid, activation)
        return dist.MultivariateNormal(0, covariance, validate_args=False).log_prob(u.ravel())

    loop, compiling = compile_loop(density, 1, f, u)
    seconds, (value, gradient) = timed(loop, THETA, f, u)
    numbers = {"seconds": seconds, "compile_seconds": compiling, "peak_gb": peak_gigabytes()}
    return numbers | {"answer": [value, *gradient]}


def gpytorch_peer(n, shape, activation, cholesky):
    """It is handed the covariance, and timed only up to its derivative in that matrix."""
    import gpytorch
    import torch
    from linear_operator import to_linear_operator

    grid, f, u = problem(n, shape)

    def noise_free(theta):
        return kernel_of(theta, activation).covariance(f, f, grid).reshape(f.size, -1)

    torch.manual_seed(0)
    matrix = torch.from_numpy(np.array(jax.jit(noise_free)(THETA))).requires_grad_()
    log_noise, values = torch.tensor(THETA[4:], requires_grad=True), torch.from_numpy(u.ravel())
    start = time.perf_counter()
    with gpytorch.settings.fast_computations(*[not cholesky] * 3):
        covariance = to_linear_operator(matrix).add_diagonal(torch.exp(2 * log_noise))
        value = gpytorch.distributions.MultivariateNormal(0 * values, covariance).log_prob(values)
        value.backward()
    numbers = {"seconds": time.perf_counter() - start, "peak_gb": peak_gigabytes()}
    pull_back = jax.jit(jax.grad(lambda theta, weights: jnp.vdot(noise_free(theta), weights)))
    gradient = pull_back(THETA, matrix.grad.numpy())
    return numbers | {"answer": [value.item(), *gradient[:4], log_noise.grad.item()]}


def plot_growth(by_points, by_functions, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    labels = ("grid points, for 100 functions", "functions, on 128 points")
    for axes, runs, label in zip(
        figure.subplots(1, 2), (by_points, by_functions), labels, strict=True
    ):
        axes.loglog(list(runs), [run["seconds"] for run in runs.values()], "o-", label="spectral")
        floors = [run["floor_seconds"] for run in runs.values()]
        axes.loglog(list(runs), floors, "s--", color="0.4", label="LAPACK floor")
        axes.set_xticks(list(runs), list(map(str, runs)))
        axes.set_xticks([], minor=True)
        axes.set(xlabel=label, ylabel="seconds for a log density and gradient")
        axes.legend()
    figure.savefig(path, dpi=110)


def main():
    beside = {"metavar": "DIR", "help": "another checkout, to time in turn with this one"}
    arguments = command_line(__doc__, CASES, {"--beside": beside})
    if arguments.child:
        name, job = json.loads(arguments.child)
        if arguments.quick:
            job |= {"n": job["n"] // 10, "shape": [size // 4 for size in job["shape"]]}
        runners = {
            "ours": ours,
            "numpyro": numpyro_peer,
            "gpytorch": gpytorch_peer,
            "kronecker": kronecker,
            "sparse": sparse,
            "memory": memory,
        }
        return print(to_json(runners[name](**job)))

    def measure(case, name="ours", against=None, **job):
        numbers = in_child(arguments, [name, job])
        answer = np.array(numbers.pop("answer"))
        if against is not None:
            numbers["times_slower"] = numbers["seconds"] / against["seconds"]
            errors = np.abs(answer - against["answer"])
            numbers["density_error"] = float(errors[0] / abs(against["answer"][0]))
            numbers["gradient_error"] = float(
                errors[1:].max() / np.abs(against["answer"][1:]).max()
            )
        report(arguments, "speed", case, numbers)
        if against is not None and job.get("cholesky", True):
            assert max(numbers["density_error"], numbers["gradient_error"]) < 1e-6, "peers disagree"
        return numbers | {"answer": answer}

    if arguments.beside:
        here, other = (
            in_child(arguments, ["memory", MILLION], x) for x in (None, arguments.beside)
        )
        numbers = here | {f"other_{key}": value for key, value in other.items()}
        report(arguments, "speed", f"a million outputs, beside {arguments.beside}", numbers)
        for case, job in TABLE.items():
            count = 1 if case == "dense" else 2
            turns = [
                [in_child(arguments, job, at) for at in (None, arguments.beside)]
                for _ in range(count)
            ]
            (here, other), numbers = zip(*turns, strict=True), {}
            for key in {"seconds", "times_floor", "buffers_gb"} & set(here[0]):
                numbers[key], numbers[f"other_{key}"] = (
                    min(x[key] for x in runs) for runs in (here, other)
                )
            numbers = dict(
                sorted(numbers.items()), ratio=numbers["seconds"] / numbers["other_seconds"]
            )
            report(arguments, "speed", f"{case}, beside {arguments.beside}", numbers)
        return
    for activation in ("Erf", "ReLU"):
        options = {"activation": activation}
        if {"spectral", "depth", "peers"} & set(arguments.cases):
            base = measure(f"paper {activation}", **PAPER, **options)
        if "spectral" in arguments.cases:
            for size in ("n400", "2d"):
                measure(f"{size} {activation}", **SIZES[size], **options)
        if "depth" in arguments.cases:
            for layers in (2, 3):
                measure(f"paper {activation}, {layers} layers", **PAPER, **options, layers=layers)
        if "portable" in arguments.cases:
            measure(f"paper {activation}, portable", **PAPER, **options, lapack=False)
            measure(f"2d {activation}, portable", **SIZES["2d"], **options, lapack=False)
        if "peers" in arguments.cases:
            job = PAPER | options
            measure(f"NumPyro {activation}", "numpyro", base, **job)
            measure(f"GPyTorch Cholesky {activation}", "gpytorch", base, **job, cholesky=True)
            measure(f"GPyTorch iterative {activation}", "gpytorch", base, **job, cholesky=False)
    if "growth" in arguments.cases:
        by_points = {m: measure(f"m={m}", n=100, shape=[m]) for m in (32, 103, 320, 1030)}
        by_count = {n: measure(f"n={n}", n=n, shape=[128], rounds=3) for n in (50, 100, 200, 400)}
        keys = ("seconds", "peak_gb", "buffers_gb")
        growth = {key: by_points[1030][key] / by_points[103][key] for key in keys}
        report(arguments, "speed", "ten times the points", growth)
        plot_growth(by_points, by_count, arguments.out / "speed.png")
    if "dense" in arguments.cases:
        measure("dense", **PAPER, solver="dense", rounds=1)
    if "kronecker" in arguments.cases:
        measure("kronecker", "kronecker", n=100, shape=[1000])
    for layers in (1, 2) if "sparse" in arguments.cases else ():
        measure(f"sparse, {layers} layers", "sparse", n=200, shape=[60], layers=layers)


if __name__ == "__main__":
    main()
