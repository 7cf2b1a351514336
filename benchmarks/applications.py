"""What error bars are for: inverse problems, rollouts and active learning."""

import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import NO_FNO, command_line, load, relative_error, relative_errors, report
from fno import train_fno

import numpyro_ino as ino

numpyro.enable_x64()
KEY = jax.random.key(0)
AT_THE_MODE = {"method": "map", "progress": False}
QUICKLY = AT_THE_MODE | {"prior": "stationary"}


def run_nuts(sampler, draws, *args):
    mcmc = numpyro.infer.MCMC(sampler, num_warmup=draws // 2, num_samples=draws, progress_bar=False)
    mcmc.run(KEY, *args)
    return mcmc


def band(draws, truth):
    """The share of `truth` inside the draws' 90% band, and that band's widths."""
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=0)
    return float(np.mean((lower <= truth) & (truth <= upper))), upper - lower


def path_coverage(paths, truth):
    """These quantiles of some paths hold one more path with probability 0.9."""
    lower, upper = np.quantile(paths, [0.05, 0.95], axis=0, method="weibull")
    return float(np.mean((lower <= truth) & (truth <= upper)))


def inverse(arguments):
    """A Burgers initial condition, from eight sensors at the final time with 2% noise."""
    f, u, grid = ino.datasets.burgers(101, points=64)
    start = time.perf_counter()
    surrogate = ino.fit(f[:100], u[:100], grid, **QUICKLY)
    fitted = time.perf_counter()
    # The prior on the input is the training inputs' own: their first principal components.
    centre = f[:100].mean(0)
    basis = np.linalg.svd((f[:100] - centre) / 10, full_matrices=False)
    basis = (basis.S[:, None] * basis.Vh)[:20]
    sensors, noise = np.eye(64)[4::8], 0.02 * u[:100].std()
    readings = sensors @ u[100] + noise * np.random.default_rng(0).normal(size=8)

    def model():
        weights = numpyro.sample("weights", dist.Normal().expand([len(basis)]).to_event(1))
        measured = surrogate.predict(centre + weights @ basis).project(sensors, noise)
        numpyro.sample("readings", measured, obs=readings)

    mcmc = run_nuts(ino.warm_nuts(model), 40 if arguments.quick else 600)
    weights = np.asarray(mcmc.get_samples()["weights"])
    seconds = time.perf_counter() - fitted
    # The sensors see a direction if, from the truth, one prior standard deviation along it moves
    # them by three times their noise.
    truth = np.linalg.lstsq(basis.T, f[100] - centre)[0]
    response = jax.jacfwd(lambda w: sensors @ surrogate.predict(centre + w @ basis).mean)
    _, strengths, directions = np.linalg.svd(response(truth) / noise, False)
    seen = directions[strengths > 3]
    inside, widths = band(weights @ seen.T, seen @ truth)
    return {
        "fit_seconds": fitted - start,
        "nuts_seconds": seconds,
        "divergences": int(mcmc.get_extra_fields()["diverging"].sum()),
        "points_inside_band": band(centre + weights @ basis, f[100])[0],
        "seen_components": len(seen),
        "seen_inside_band": inside,
        "seen_strengths": strengths[: len(seen)].round(1),
        "seen_widths_over_prior": (widths / float(2 * dist.Normal().icdf(0.95))).round(3),
        "effective_draws": float(numpyro.diagnostics.effective_sample_size(weights[None]).min()),
    }


def rollout(arguments):
    """16 steps of `burgers_16`, learnt from all the steps of a few trajectories."""
    _, states = load(arguments.data, "burgers_16")
    train, test = states[:12], states[-(5 if arguments.quick else 100) :]
    f, u = train[:, :-1].reshape(-1, 16), train[:, 1:].reshape(-1, 16)
    groups = np.repeat(np.arange(len(train)), 16)
    start = time.perf_counter()
    posterior = ino.fit(f, u, ino.Grid(16, length=1.0), groups=groups, **AT_THE_MODE)
    fitted = time.perf_counter()
    paths = np.asarray(posterior.rollout(test[:, 0], 16, key=KEY, count=60))[:, :, -1]
    seconds = time.perf_counter() - fitted
    peer = {}
    if not arguments.no_fno:
        predict, state = train_fno(f, u, epochs=5 if arguments.quick else 500)[0], test[:, 0]
        for _ in range(16):
            state = predict(state)
        peer["fno_error"] = relative_error(state, test[:, -1])
    return {
        "prior": posterior.prior,
        "fit_seconds": fitted - start,
        "rollout_seconds": seconds,
        "error": relative_error(paths.mean(0), test[:, -1]),
        **peer,
        "coverage": path_coverage(paths, test[:, -1]),
    }


def rollout_bands(arguments):
    """The coverage of 90% bands at the fourth step, learnt from 40 trajectories of four steps."""

    def simulated(simulator, step, **options):
        first, later, grid = simulator(240, time=step * np.arange(1, 5), **options)
        states = np.concatenate([first[:, None], np.moveaxis(later, -1, 1)], axis=1)
        return states[:40], states[40:, 0], states[40:, -1], grid

    every_fourth = load(arguments.data, "burgers_16")[1][:40, ::4]
    problems = {
        "burgers_16": (every_fourth, *load(arguments.data, "burgers_16_test"), ino.Grid(16, 1.0)),
        "reaction": simulated(ino.datasets.reaction_diffusion, 0.3, points=24),
        "kdv": simulated(ino.datasets.kdv, 0.03, points=32),
        "kuramoto": simulated(ino.datasets.kuramoto_sivashinsky, 1.0, points=32, length=22.0),
    }
    numbers, options = {}, QUICKLY if arguments.quick else AT_THE_MODE
    for name, (train, initial, truth, grid) in problems.items():
        f, u = (x.reshape(-1, grid.size) for x in (train[:, :-1], train[:, 1:]))
        posterior = ino.fit(f, u, grid, groups=np.repeat(np.arange(40), 4), **options)
        initial, truth = initial[:50], truth[:50]
        paths = posterior.rollout(initial, 4, key=KEY, count=20 if arguments.quick else 60)
        numbers[name] = path_coverage(paths[:, :, -1], truth)
        numbers[f"{name}_error"] = relative_error(np.mean(paths[:, :, -1], 0), truth)
        numbers[f"{name}_prior"] = posterior.prior
    return numbers


def active(arguments):
    """From 20 runs, add 50 out of a pool of 300: each the one with the widest band, or at random.

    The hyperparameters are those of the first 20 runs.
    """
    problems = {
        "burgers": ino.datasets.burgers(520, points=32),
        "kdv": ino.datasets.kdv(520, points=64, time=0.1),
    }
    numbers, added = {}, 3 if arguments.quick else 50
    for name, (f, u, grid) in problems.items():
        results = {"chosen": [], "random": []}
        for seed in range(1 if arguments.quick else 5):
            first, pool, test = np.split(np.random.default_rng(seed).permutation(520), [20, 320])
            posterior = ino.fit(f[first], u[first], grid, seed=seed, **QUICKLY)
            for rule, rows in (
                ("chosen", widest(posterior, f[pool], u[pool], added)),
                ("random", np.arange(added)),
            ):
                mean = posterior.update(f[pool[rows]], u[pool[rows]]).predict(f[test]).mean
                errors = relative_errors(mean, u[test])
                results[rule].append([errors.mean(), errors.max()])
        for rule, values in results.items():
            mean, worst = np.mean(values, axis=0)
            numbers |= {f"{name}_{rule}_mean": mean, f"{name}_{rule}_worst": worst}
        wins = np.sum(np.less(results["chosen"], results["random"]), axis=0)
        numbers[f"{name}_seeds_won_mean_and_worst"] = wins.tolist()
    return numbers


def widest(posterior, pool, outputs, count):
    """The rows of the `pool` that a loop of `predict` and `update` chooses."""
    rows = []
    for _ in range(count):
        prediction = posterior.predict(pool, include_noise=False, calibrate=False)
        widths = np.array(prediction.variance).mean(1)
        widths[rows] = 0
        rows.append(widths.argmax())
        posterior = posterior.update(pool[rows[-1]], outputs[rows[-1]])
    return np.array(rows)


def inducing(arguments):
    """The inducing solver's predictions against the dense solver's, under one local kernel."""
    f, u, grid = ino.datasets.kuramoto_sivashinsky(
        20 if arguments.quick else 60, points=64, length=16 * np.pi
    )
    kernel = ino.LocalConv(4.0, 2.0, 2.5, 3.0) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear(5.0)

    def predict(solver):
        operator = ino.InfiniteNO(kernel, f[:-10], grid, noise=0.01, solver=solver)
        prediction = operator.condition(u[:-10]).predict(f[-10:])
        return np.asarray(prediction.mean), np.asarray(prediction.std)

    mean, std = predict("dense")
    numbers = {"values": u[:-10].size, "dense_error": relative_error(mean, u[-10:])}
    for count in (250, 500, 1000, 2000):
        near, spread = predict(ino.Inducing(count))
        numbers[f"{count}_error"] = relative_error(near, u[-10:])
        numbers[f"{count}_from_dense"] = relative_error(near, mean)
        numbers[f"{count}_std_over_dense"] = float(np.mean(spread / std))
    return numbers


CASES = {case.__name__: case for case in (inverse, rollout, rollout_bands, active, inducing)}

if __name__ == "__main__":
    arguments = command_line(__doc__, list(CASES), NO_FNO)
    for name in arguments.cases:
        try:
            report(arguments, "applications", name, CASES[name](arguments))
        except FileNotFoundError as error:
            print(f"{name}: skipped, as {error}")
