"""A hierarchical model of the Canadian weather, with a mean for each region.

It is written as a user would write it, and cross-validated on the folds of the accuracy benchmark.
"""

import time

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import command_line, load, report
from rows import folds

import numpyro_ino as ino

YEAR = ino.Grid(73, length=1.0)
REGIONS = 4


def mean_of(sites, f, region):
    return sites["slope"] * f + sites["effect"][region, None]


def model(f, region, u):
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("region", REGIONS):
        effect = numpyro.deterministic("effect", spread * numpyro.sample("z", dist.Normal()))
    loc = mean_of({"slope": numpyro.sample("slope", dist.Normal()), "effect": effect}, f, region)

    def positive(name, median):
        return numpyro.sample(name, dist.LogNormal(np.log(median), 1.0))

    pooled = ino.MaternPool(positive("input_lengthscale", 0.1), 1.5, positive("gain", 3.0))
    across = ino.MaternIntegral(positive("lengthscale", 0.2), 1.5, positive("variance", 0.5))
    kernel = pooled + ino.Bias(0.3) >> ino.Erf() >> across
    residual = ino.Residual(positive("residual_lengthscale", 0.2), 1.5, positive("residual", 0.2))
    options = {"loc": loc, "residual": residual, "noise": positive("noise", 0.2)}
    numpyro.sample("u", ino.InfiniteNO(kernel, f, YEAR, **options), obs=u)


def one_fold(x, y, region, train, test, draws):
    """The test errors and which of them the 90% bands hold, with the sampler's diagnostics."""
    f, u = ((z - z[train].mean(0)) / (z[train] - z[train].mean(0)).std() for z in (x, y))
    training = f[train], region[train], u[train]
    sampler = ino.warm_nuts(model, *training)
    options = {"num_chains": 4, "chain_method": "sequential", "progress_bar": False}
    mcmc = numpyro.infer.MCMC(sampler, num_warmup=50, num_samples=draws, **options)
    mcmc.run(jax.random.key(0), *training)
    posterior = ino.Posterior.from_mcmc(mcmc, *training)
    prediction = posterior.predict(f[test], loc=lambda s: mean_of(s, f[test], region[test]))
    lower, upper = prediction.interval(0.9)
    table = az.summary(posterior.idata, round_to="none")
    return {
        "errors": np.asarray(prediction.mean - u[test]) * (y[train] - y[train].mean(0)).std(),
        "inside": np.asarray((lower <= u[test]) & (u[test] <= upper)),
        "r_hat": [table["r_hat"].max()],
        "effective_draws": [table["ess_bulk"].min()],
        "divergences": [int(posterior.idata.sample_stats["diverging"].sum())],
    }


def main():
    arguments = command_line(__doc__, ["weather"])
    numpyro.enable_x64()
    x, y = load(arguments.data, "weather")
    with np.load(arguments.data / "weather.npz") as arrays:
        region = np.unique(arrays["region"], return_inverse=True)[1]
    splits, draws = (folds({"y": y})[:1], 20) if arguments.quick else (folds({"y": y}), 500)
    start = time.perf_counter()
    results = [one_fold(x, y, region, *split, draws) for split in splits]
    numbers = {"seconds": time.perf_counter() - start}
    pooled = {name: np.concatenate([fold[name] for fold in results]) for name in results[0]}
    numbers["error"] = np.sqrt(np.mean(pooled.pop("errors") ** 2))
    numbers["coverage"] = pooled.pop("inside").mean()
    report(arguments, "regions", "weather", numbers | {k: x.round(3) for k, x in pooled.items()})


if __name__ == "__main__":
    main()
