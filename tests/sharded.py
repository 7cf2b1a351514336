"""Compare a sharded density and predictions with those on one device. `test_sharding.py` runs this.

With the arguments `address` and `rank`, it is one of two processes.
"""

import json
import sys

import jax
import numpy as np
import numpyro

import numpyro_ino as ino

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
if len(sys.argv) > 1:
    address, rank = sys.argv[1:]
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
else:
    jax.config.update("jax_num_cpu_devices", 3)
jax.config.update("jax_traceback_in_locations_limit", 0)
mesh = jax.make_mesh((jax.device_count(),), ("any",))


def compiled(solver, grid, count):
    f, u = np.random.default_rng(0).normal(size=(2, count, *grid.shape))

    def density(theta, f, u):
        kernel = ino.FourierConv(2, theta[0]) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear(theta[1])
        return ino.InfiniteNO(kernel, f, grid, noise=theta[2], solver=solver).log_prob(u)

    arguments = np.array([0.1, 0.7, 0.2]), f, u
    return jax.jit(jax.value_and_grad(density)).lower(*arguments).compile(), arguments


def parallel_chains():
    """How far two chains on two devices are from the same chains run in turn."""
    f, u = np.random.default_rng(0).normal(size=(2, 4, 6))

    def model():
        kernel = ino.FourierConv(1, numpyro.sample("variance", numpyro.distributions.LogNormal()))
        numpyro.sample("u", ino.InfiniteNO(kernel, f, ino.Grid(6), noise=1.0), obs=u)

    def run(method):
        sizes = {"num_warmup": 0, "num_samples": 3, "num_chains": 2, "progress_bar": False}
        mcmc = numpyro.infer.MCMC(sampler, chain_method=method, **sizes)
        mcmc.run(jax.random.key(0))
        return mcmc.get_samples()["variance"]

    sampler = ino.warm_nuts(model, starts=1)
    return float(np.abs(run("parallel") / run("sequential") - 1).max())


def predictions(solver, grid, count, symmetries=()):
    """Of a conditioned operator, and of a posterior of two draws."""
    f, u = np.random.default_rng(0).normal(size=(2, count + 2, *grid.shape))

    def model(u=None):
        variance = numpyro.sample("variance", numpyro.distributions.LogNormal())
        kernel = ino.FourierConv(2, variance) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()
        kernel, residual = kernel.equivariant(*symmetries), ino.Residual(1.0, 1.5, 0.1)
        operator = ino.InfiniteNO(kernel, f[2:], grid, noise=0.2, residual=residual, solver=solver)
        numpyro.sample("u", operator, obs=u)
        return operator

    conditioned = numpyro.handlers.substitute(model, {"variance": 0.1})(u[2:]).condition(u[2:])
    new = conditioned.predict(f[:2])
    results = [conditioned.loo(), new.mean, new.std, new.log_prob(u[:2])]
    if not symmetries:
        posterior = ino.Posterior.from_samples(model, {"variance": np.array([0.1, 0.3])}, u[2:])
        results += [posterior.predict(f[:2]).std, posterior.cross_validate().mean]
    return np.concatenate(list(map(np.ravel, results)))


def conditioning_bytes(solver):
    """What one device holds while it conditions and predicts."""
    f = np.zeros((600, 256))

    def predict(f):
        prior = ino.InfiniteNO(
            ino.FourierConv(2) >> ino.Erf() >> ino.Linear(),
            f,
            ino.Grid(256),
            noise=0.1,
            solver=solver,
        )
        conditioned = prior.condition(f)
        return conditioned.ensemble.factors, conditioned.predict(f[:2]).std

    memory = jax.jit(predict).lower(f).compile().memory_analysis()
    return memory.output_size_in_bytes, memory.temp_size_in_bytes


errors = [parallel_chains()] if len(sys.argv) == 1 else []
solvers = ino.Spectral(mesh=mesh), ino.Spectral()
ino.covariance.tiles.TILE_ENTRIES["cpu"] = 100  # several tiles for each device
grid, count = (ino.Grid(9), 7) if len(sys.argv) > 1 else (ino.Grid((4, 5), boundary="open"), 2)
programs = (compiled(solver, grid, count) for solver in solvers)
shared, single = (np.hstack(program(*arguments)) for program, arguments in programs)
errors.append(np.abs(shared / single - 1).max())
symmetries = [] if len(sys.argv) > 1 else [ino.Symmetry(flip=0)]
shared, single = (predictions(solver, grid, count + 3, symmetries) for solver in solvers)
errors.append(np.abs(shared - single).max())
ino.covariance.tiles.TILE_ENTRIES["cpu"] = 800_000
shared, single = (
    compiled(solver, ino.Grid(256), 600)[0].memory_analysis().temp_size_in_bytes
    for solver in solvers
)
packed = 8 * 600 * 601 * 129  # the lower triangles of 129 complex blocks
kept, working = conditioning_bytes(solvers[0])
shares = {"share": shared / single, "kept": kept / packed, "peak": (kept + working) / packed}
print(json.dumps({"error": max(errors), "devices": mesh.size, **shares}))
