"""Ideas for Burgers with shocks, the open problem. Each is fitted to 100 simulated pairs."""

import numpyro
import numpyro.distributions as dist
from common import command_line, relative_error, report

import numpyro_ino as ino


def positive(name, median=1.0):
    return median * numpyro.sample(name, dist.LogNormal(0.0, 1.5))


def matern(name):
    lengthscale, nu = positive(f"{name}_lengthscale", 0.1), positive(f"{name}_nu", 1.5)
    return ino.MaternConv(lengthscale, nu, positive(f"{name}_variance", 30.0))


def relu():
    return matern("first") + ino.Bias(positive("bias")) >> ino.ReLU() >> ino.Linear()


def filtered():
    """A convolution after the activation, and not a pointwise layer alone."""
    hidden = matern("first") + ino.Bias(positive("bias")) >> ino.Erf()
    return hidden >> matern("last") + ino.Linear(positive("scale"))


IDEAS = {
    "erf": {"prior": "stationary"},
    "relu": {"prior": relu},
    "final_convolution": {"prior": filtered},
    "two_layers": {"prior": "deep"},
}

if __name__ == "__main__":
    arguments = command_line(__doc__, list(IDEAS))
    f, u, grid = ino.datasets.burgers_shocks(300, 32 if arguments.quick else 103, seed=1)
    for name in arguments.cases:
        posterior = ino.fit(f[:100], u[:100], grid, method="map", progress=False, **IDEAS[name])
        error = relative_error(posterior.predict(f[100:]).mean, u[100:])
        report(arguments, "shocks", name, {"error": error})
