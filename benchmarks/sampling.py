"""The whole job: a user's model, `warm_nuts`, and predictions. Each case has a cold process."""

import time

START = time.perf_counter()

import json  # noqa: E402

import arviz as az  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
import numpyro  # noqa: E402
import numpyro.distributions as dist  # noqa: E402
from common import command_line, in_child, load, relative_error, report, to_json  # noqa: E402

import numpyro_ino as ino  # noqa: E402

numpyro.enable_x64()
PRIORS = {
    "lengthscale": dist.LogNormal(-2.0, 1.0),
    "nu": dist.LogNormal(0.5, 1.0),
    "variance": dist.LogNormal(1.0, 2.0),
    "scale": dist.LogNormal(0.0, 2.0),
    "noise": dist.LogUniform(1e-4, 1.0),
}


def model(f, u=None):
    lengthscale, nu, variance, scale, noise = (numpyro.sample(*site) for site in PRIORS.items())
    kernel = (
        ino.MaternConv(lengthscale, nu, variance) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear(scale)
    )
    grid = ino.Grid(f.shape[1], length=1.0)
    numpyro.sample("u", ino.InfiniteNO(kernel, f, grid, noise=noise), obs=u)


def sample(f, u, chains, draws, seed):
    """The posterior, and how the sampler did."""
    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(
            seconds * ("backend_compile" in event or "mlir" in event)
        )
    )
    sampler = ino.warm_nuts(model, f, u)
    options = {"num_chains": chains, "chain_method": "sequential"}
    mcmc = numpyro.infer.MCMC(sampler, num_warmup=50, num_samples=draws, **options)
    mcmc.run(jax.random.key(seed), f, u)
    numbers = {"compile_seconds": sum(compiling)}
    posterior = ino.Posterior.from_mcmc(mcmc, f, u)
    table, stats = az.summary(posterior.idata, round_to="none"), posterior.idata.sample_stats
    return posterior, numbers | {
        "seconds_from_cold": time.perf_counter() - START,
        "effective_draws": table["ess_bulk"].min(),
        "gradients_per_effective_draw": float(stats["n_steps"].sum()) / table["ess_bulk"].min(),
        "pilot_gradients": sampler.tuning.gradients,
        "divergences": int(stats["diverging"].sum()),
        "r_hat": table["r_hat"].max(),
    }


def burgers_16(arguments):
    f, u = load(arguments.data, "burgers_16")
    f, u = f / f[:100].std(), u[:, -1] / u[:100, -1].std()
    posterior, numbers = sample(f[:100], u[:100], 4, 20 if arguments.quick else 200, arguments.seed)
    return numbers | {"error": relative_error(posterior.predict(f[-200:]).mean, u[-200:])}


def paper_size(arguments):
    f, u, _ = ino.datasets.burgers(20 if arguments.quick else 100, points=103)
    return sample(f / f.std(), u / u.std(), 2, 20 if arguments.quick else 400, arguments.seed)[1]


def recovery(arguments):
    """Outputs drawn from the prior, for white-noise inputs."""
    truth = {"lengthscale": 0.1, "nu": 1.5, "variance": 30.0, "scale": 1.0, "noise": 0.01}
    f = np.random.default_rng(0).normal(size=(60, 32))
    u = numpyro.infer.Predictive(numpyro.handlers.condition(model, truth), num_samples=1)(
        jax.random.key(1), f
    )["u"][0]
    posterior, numbers = sample(f, u, 2, 20 if arguments.quick else 500, arguments.seed)
    for name in ("lengthscale", "variance", "nu"):
        low, high = np.quantile(posterior.samples[name], [0.005, 0.995])
        prior = PRIORS[name].icdf(0.995) / PRIORS[name].icdf(0.005)
        numbers[name] = f"{truth[name]} in ({low:.3g}, {high:.3g}): {low < truth[name] < high}"
        numbers[f"{name}_width_over_prior"] = float(np.log(high / low) / np.log(prior))
    return numbers


def prediction(_):
    """The mean and standard deviation of 1,000 new functions, at the paper's size."""
    f, u = np.random.default_rng(0).normal(size=(2, 1100, 103))
    kernel = ino.MaternConv(0.8, 1.5) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()

    @jax.jit
    def predict(f, u):
        operator = ino.InfiniteNO(kernel, f[:100], ino.Grid(103), noise=0.05)
        predicted = operator.condition(u).predict(f[100:])
        return predicted.mean, predicted.std

    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(predict(f, u[:100]))
        seconds.append(time.perf_counter() - start)
    return {"first_call_seconds": seconds[0], "seconds": min(seconds[1:])}


CASES = {case.__name__: case for case in (recovery, burgers_16, paper_size, prediction)}

if __name__ == "__main__":
    options = {"--seed": {"type": int, "default": 0, "help": "of the chains"}}
    arguments = command_line(__doc__, list(CASES), options)
    if arguments.child:
        name, arguments.seed = json.loads(arguments.child)
        print(to_json(CASES[name](arguments)))
    else:
        for name in arguments.cases:
            if name == "burgers_16" and not arguments.data:
                print("burgers_16: skipped, as it needs --data DIR")
            else:
                report(arguments, "sampling", name, in_child(arguments, [name, arguments.seed]))
