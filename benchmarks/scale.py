"""The field's benchmark sizes. Each case has a process of its own, and so its own peak memory."""

import json
import time

import numpyro
import numpyro.distributions as dist
import speed
from common import command_line, in_child, load, peak_gigabytes, relative_error, report, to_json
from fno import train_fno

import numpyro_ino as ino


def gradient(arguments):
    n, points = (50, 64) if arguments.quick else (1000, 1024)
    numbers = speed.ours(n, [points], rounds=1)
    return {name: value for name, value in numbers.items() if name != "answer"}


def surrogate(arguments, data, train, test=200, peer=False, **options):
    (f, u, grid), train = data, 20 if arguments.quick else train
    start = time.perf_counter()
    posterior = ino.fit(f[:train], u[:train], grid, **{"method": "map"} | options)
    numbers = {"error": relative_error(posterior.predict(f[-test:]).mean, u[-test:])}
    numbers |= {"seconds": time.perf_counter() - start, "peak_gb": peak_gigabytes()}
    numbers |= {"prior": posterior.prior, "pareto_k": posterior.pareto_k}
    if peer and arguments.fno_epochs:
        predict, seconds = train_fno(f[:train], u[:train], epochs=arguments.fno_epochs)
        numbers |= {"fno_error": relative_error(predict(f[-test:]), u[-test:])}
        numbers |= {"fno_epochs": arguments.fno_epochs, "fno_seconds": seconds}
    return numbers


def burgers_1024(arguments):
    return surrogate(arguments, ino.datasets.burgers(1200, 32 if arguments.quick else 1024), 1000)


def navier_stokes(arguments):
    data = ino.datasets.navier_stokes(*((70, 8) if arguments.quick else (350, 64)))
    return surrogate(arguments, data, 300, 50, peer=True)


def burgers_16(arguments):
    f, u = load(arguments.data, "burgers_16")
    return surrogate(arguments, (f, u[:, -1], ino.Grid(16, length=1.0)), 800, peer=True)


def burgers_smooth(arguments):
    data = *load(arguments.data, "burgers_smooth"), ino.Grid(128, length=1.0)
    return surrogate(arguments, data, 1000, peer=True)


def darcy_16(arguments):
    data = *load(arguments.data, "darcy_16"), ino.Grid((16, 16), length=1.0, boundary="dirichlet")
    return surrogate(arguments, data, 1000, 50, peer=True)


def paper_model(arguments):
    """The paper's model has a `Linear` branch on the inputs, and so needs the dense solver."""

    def prior():
        fourier = numpyro.sample("fourier", dist.LogNormal(0.0, 2.0))
        linear = numpyro.sample("linear", dist.LogNormal(-2.0, 2.0))
        return ino.FourierConv(5, fourier / 11) + ino.Linear(linear) >> ino.ReLU() >> ino.Linear()

    data = ino.datasets.burgers_shocks(150, 16 if arguments.quick else 103)
    return surrogate(arguments, data, 100, 50, method="laplace", prior=prior, num_samples=100)


CASES = {
    case.__name__: case
    for case in (
        gradient,
        burgers_1024,
        navier_stokes,
        burgers_16,
        burgers_smooth,
        darcy_16,
        paper_model,
    )
}

if __name__ == "__main__":
    epochs = {"type": int, "default": 500, "help": "of the peer's training; 0 leaves it out"}
    arguments = command_line(__doc__, list(CASES), {"--fno-epochs": epochs})
    if arguments.child:
        name, arguments.fno_epochs = json.loads(arguments.child)
        print(to_json(CASES[name](arguments)))
    else:
        for name in arguments.cases:
            if name in ("burgers_16", "burgers_smooth", "darcy_16") and not arguments.data:
                print(f"{name}: skipped, as it needs --data DIR")
            else:
                report(arguments, "scale", name, in_child(arguments, [name, arguments.fno_epochs]))
