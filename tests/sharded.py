"""Compare a sharded log density with the single-device one. `test_sharding.py` runs this.

With the arguments `address` and `rank`, it is one of two processes.
"""

import json
import sys

import jax
import numpy as np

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
mesh = jax.make_mesh((jax.device_count(),), ("any",))


def compiled(solver, grid, count):
    f, u = np.random.default_rng(0).normal(size=(2, count, *grid.shape))

    def density(theta, f, u):
        kernel = ino.FourierConv(2, theta[0]) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear(theta[1])
        return ino.InfiniteNO(kernel, f, grid, noise=theta[2], solver=solver).log_prob(u)

    arguments = np.array([0.1, 0.7, 0.2]), f, u
    return jax.jit(jax.value_and_grad(density)).lower(*arguments).compile(), arguments


errors = []
for grid, count in ((ino.Grid(9), 7), (ino.Grid((4, 5), boundary="open"), 2)):
    programs = (compiled(ino.Spectral(mesh=choice), grid, count) for choice in (mesh, None))
    shared, single = (np.hstack(program(*arguments)) for program, arguments in programs)
    errors.append(np.abs(shared / single - 1).max())
shared, single = (
    compiled(ino.Spectral(mesh=choice), ino.Grid(256), 600)[0].memory_analysis().temp_size_in_bytes
    for choice in (mesh, None)
)
print(json.dumps({"error": max(errors), "share": shared / single, "devices": mesh.size}))
