"""Compare a sharded log density with the single-device one. `test_sharding.py` runs this.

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


errors = [parallel_chains()] if len(sys.argv) == 1 else []
ino.covariance.operator.TILE_ENTRIES["cpu"] = 100  # several tiles for each device
grid, count = (ino.Grid(9), 7) if len(sys.argv) > 1 else (ino.Grid((4, 5), boundary="open"), 2)
programs = (compiled(ino.Spectral(mesh=choice), grid, count) for choice in (mesh, None))
shared, single = (np.hstack(program(*arguments)) for program, arguments in programs)
errors.append(np.abs(shared / single - 1).max())
ino.covariance.operator.TILE_ENTRIES["cpu"] = 800_000
shared, single = (
    compiled(ino.Spectral(mesh=choice), ino.Grid(256), 600)[0].memory_analysis().temp_size_in_bytes
    for choice in (mesh, None)
)
print(json.dumps({"error": max(errors), "share": shared / single, "devices": mesh.size}))
