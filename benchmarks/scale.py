"""The field's benchmark sizes. Each case has a process of its own, and so its own peak memory.

A case that ends in `_fno` trains the peer on the data of the case before it.
"""

import json
import time
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import speed
from common import (
    command_line,
    in_child,
    load,
    peak_gigabytes,
    relative_error,
    report,
    to_json,
)
from fno import train_fno
from measure import band_scores, marginals

import numpyro_ino as ino


def gradient(arguments):
    n, points = (50, 64) if arguments.quick else (1000, 1024)
    numbers = speed.ours(n, [points], rounds=1)
    return {name: value for name, value in numbers.items() if name != "answer"}


def conditioning(arguments):
    """Conditioning, `loo` and 32 predictions at every frequency."""
    n, points = (50, 64) if arguments.quick else (1000, 1024)
    grid, f, u = speed.problem(n + 32, [points])
    marks = [time.perf_counter()]

    def timed(result):
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
        marks.append(time.perf_counter())

    operator = ino.InfiniteNO(speed.kernel_of(speed.THETA), f[:n], grid, noise=0.05)
    conditioned = operator.condition(u[:n])
    timed(jax.block_until_ready(conditioned).ensemble.outputs)
    timed(conditioned.loo())
    timed(conditioned.predict(f[n:]).std)
    names = ("condition_seconds", "loo_seconds", "predict_seconds")
    return dict(zip(names, np.diff(marks), strict=True)) | {"peak_gb": peak_gigabytes()}


def surrogate(problem, arguments, **options):
    (f, u, grid), train, test = problem(arguments)
    train = 20 if arguments.quick else train
    start = time.perf_counter()
    posterior = ino.fit(f[:train], u[:train], grid, **{"method": "map"} | options)
    prediction = posterior.predict(f[-test:])
    return {
        "error": relative_error(prediction.mean, u[-test:]),
        "coverage": band_scores(marginals(prediction), u[-test:], grid.free)["coverage"],
        "seconds": time.perf_counter() - start,
        "peak_gb": peak_gigabytes(),
        "prior": posterior.prior,
        "symmetries": str(posterior.symmetries),
        "notes": posterior.notes,
        "pareto_k": posterior.pareto_k,
    }


def peer(problem, epochs, arguments):
    (f, u, _), train, test = problem(arguments)
    train, epochs = (20, 2) if arguments.quick else (train, epochs)
    predict, seconds = train_fno(f[:train], u[:train], epochs=epochs)
    error = relative_error(predict(f[-test:]), u[-test:])
    return {"error": error, "epochs": epochs, "seconds": seconds}


# Each problem gives its data, the number of first pairs to train on, and of last ones to test on.
def burgers_1024(arguments):
    return ino.datasets.burgers(1200, 32 if arguments.quick else 1024), 1000, 200


def navier_stokes(arguments):
    return ino.datasets.navier_stokes(*((70, 8) if arguments.quick else (350, 64))), 300, 50


def million_values(arguments):
    n, points = (70, 16) if arguments.quick else (4050, 256)
    return ino.datasets.kuramoto_sivashinsky(n, points, time=1.0), 4000, 50


def burgers_16(arguments):
    f, u = load(arguments.data, "burgers_16")
    return (f, u[:, -1], ino.Grid(16, length=1.0)), 800, 200


def burgers_smooth(arguments):
    return (*load(arguments.data, "burgers_smooth"), ino.Grid(128, length=1.0)), 1000, 200


def darcy_16(arguments):
    grid = ino.Grid((16, 16), length=1.0, boundary="dirichlet")
    return (*load(arguments.data, "darcy_16"), grid), 1000, 50


def paper_model(arguments):
    """It has a `Linear` branch on the inputs, and so needs the dense solver."""
    f, u, grid = ino.datasets.burgers_shocks(150, 16 if arguments.quick else 103)
    train, start = 20 if arguments.quick else 100, time.perf_counter()
    f, u = f / f[:train].std(), u / u[:train].std()

    def model(f, u):
        fourier = numpyro.sample("fourier", dist.LogNormal(0.0, 2.0))
        linear = numpyro.sample("linear", dist.LogNormal(-2.0, 2.0))
        noise = numpyro.sample("noise", dist.LogUniform(1e-4, 1.5))
        kernel = ino.FourierConv(5, fourier / 11) + ino.Linear(linear) >> ino.ReLU() >> ino.Linear()
        numpyro.sample("u", ino.InfiniteNO(kernel, f, grid, noise=noise), obs=u)

    posterior = ino.infer(model, f[:train], u[:train], method="laplace", num_samples=60)
    inferred, prediction = time.perf_counter(), posterior.predict(f[-50:])
    return {
        "error": relative_error(prediction.mean, u[-50:]),
        "coverage": band_scores(marginals(prediction), u[-50:], grid.free)["coverage"],
        "infer_seconds": inferred - start,
        "seconds": time.perf_counter() - start,
        "peak_gb": peak_gigabytes(),
        "pareto_k": posterior.pareto_k,
    }


CASES = {
    "gradient": gradient,
    "conditioning": conditioning,
    "burgers_1024": partial(surrogate, burgers_1024),
    "million_values": partial(surrogate, million_values, prior="local"),
    "paper_model": paper_model,
}
# 500 epochs of this many functions would take the peer hours in all.
EPOCHS = {navier_stokes: 30, burgers_16: 200, burgers_smooth: 200, darcy_16: 100}
for problem, epochs in EPOCHS.items():
    CASES[problem.__name__] = partial(surrogate, problem)
    CASES[f"{problem.__name__}_fno"] = partial(peer, problem, epochs)

if __name__ == "__main__":
    arguments = command_line(__doc__, list(CASES))
    if arguments.child:
        print(to_json(CASES[json.loads(arguments.child)](arguments)))
    else:
        for name in arguments.cases:
            if name.startswith(("burgers_16", "burgers_smooth", "darcy")) and not arguments.data:
                print(f"{name}: skipped, as it needs --data DIR")
            else:
                report(arguments, "scale", name, in_child(arguments, name))
