"""Signals in time: `fit` with its defaults, beside a linear filter, each in a cold process."""

import json
import time

import numpy as np
from common import command_line, in_child, peak_gigabytes, relative_error, report, to_json
from scipy import signal

import numpyro_ino as ino

NOISE = 0.05


def published(arguments, name, runs=100):
    """The training and the test runs, their grid, and how many first steps are not scored."""
    if arguments.data is None or not (arguments.data / f"{name}.npz").exists():
        raise FileNotFoundError(f"{name}.npz is needed: pass its folder as --data DIR")
    data = dict(np.load(arguments.data / f"{name}.npz"))
    grid = ino.Grid.from_coordinates(data["coordinates"], boundary="open")
    train, test = (
        [data[k][rows].astype(float) for k in "xy"] for rows in (data["train"][:runs], data["test"])
    )
    return train, test, grid, int(data.get("warmup", 0))


def split(f, u, grid, runs):
    return [f[:runs], u[:runs]], [f[runs:], u[runs:]], grid, 0


def noisy_duffing(arguments):
    """Errors are against the exact outputs, and bands against noisy ones."""
    (f, u), (new, truth), grid, _ = published(arguments, "seismic_duffing", 10)
    rng, size = np.random.default_rng(1), NOISE * u.std()
    u, seen = (x + size * rng.normal(size=x.shape) for x in (u, truth))
    return [f, u], [new, truth, seen], grid, 0


def linear(_):
    """A ringing filter of white noise, with 10% noise. Errors are against its exact outputs."""
    rng, lags = np.random.default_rng(0), np.arange(80)
    f = rng.normal(size=(100, 256))
    u = signal.lfilter(np.exp(-lags / 12) * np.sin(lags / 3), 1, f)
    seen = u + 0.1 * u.std() * rng.normal(size=u.shape)
    return [f[:50], seen[:50]], [f[50:], u[50:], seen[50:]], ino.Grid(256, boundary="open"), 0


def long_record(arguments):
    """One record of 100,000 samples, and another of as many to predict."""
    f, u, grid = ino.datasets.hysteresis(2, 2000 if arguments.quick else 100_000, seed=1)
    return split(f, u, grid, 1)


CASES = {
    "duffing": lambda arguments: published(arguments, "seismic_duffing"),
    "noisy_duffing": noisy_duffing,
    "rainfall_runoff": lambda arguments: published(arguments, "rainfall_runoff"),
    "hysteresis": lambda _: split(*ino.datasets.hysteresis(100), 50),
    "linear": linear,
    "long_record": long_record,
}


def linear_filter(f, u, new, warm_up):
    """Ridge regression on lags, whose number and penalty the last quarter of the values chooses."""

    def design(inputs, lags, first=0):
        inputs = inputs.reshape(*inputs.shape[:2], -1) / f.std((0, 1))
        padded = np.pad(inputs, ((0, 0), (lags - 1, 0), (0, 0)))
        past = np.lib.stride_tricks.sliding_window_view(padded, lags, 1)[:, first:]
        return np.c_[past.reshape(-1, lags * inputs.shape[-1]), np.ones(past[..., 0, 0].size)]

    def solved(x, y, penalties):
        values, vectors = np.linalg.eigh(x.T @ x)
        return vectors @ ((vectors.T @ (x.T @ y))[:, None] / (values[:, None] + len(x) * penalties))

    y, penalties, found = u[:, warm_up:].ravel(), 10.0 ** np.arange(-9, 1), []
    for lags in (x for x in 2 ** np.arange(3, 10) if x <= f.shape[1]):
        x, cut = design(f, lags, warm_up), 3 * len(y) // 4
        errors = np.linalg.norm(
            x[cut:] @ solved(x[:cut], y[:cut], penalties) - y[cut:, None], axis=0
        )
        found.append((errors.min(), lags, penalties[errors.argmin()]))
    _, lags, penalty = min(found)
    weights = solved(design(f, lags, warm_up), y, np.array([penalty]))
    return (design(new, lags) @ weights).reshape(new.shape[:2])


def measure(arguments, case):
    (f, u), (new, truth, *seen), grid, warm_up = CASES[case](arguments)
    effort, start = "quick" if arguments.quick else "normal", time.perf_counter()
    posterior = ino.fit(f, u, grid, effort=effort, progress=False)
    prediction = posterior.predict(new)
    mean, lower, upper = (
        np.asarray(x)[:, warm_up:] for x in (prediction.mean, *prediction.interval())
    )
    seconds, peak = time.perf_counter() - start, peak_gigabytes()
    truth, seen = truth[:, warm_up:], (*seen, truth)[0][:, warm_up:]
    error = relative_error(mean, truth)
    peer = relative_error(linear_filter(f, u, new, warm_up)[:, warm_up:], truth)
    return {
        "error": error,
        "filter_error": peer,
        "ratio": error / peer,
        "coverage": np.mean((lower <= seen) & (seen <= upper)),
        "seconds": seconds,
        "peak_gb": peak,
        "kept": "+".join([posterior.prior, *posterior.averaged]),
        "tried": posterior.decisions.dropna(subset="error")
        .set_index("name")["error"]
        .round(4)
        .to_dict(),
    }


def main():
    arguments = command_line(__doc__, list(CASES))
    if arguments.child:
        return print(to_json(measure(arguments, json.loads(arguments.child))))
    for case in arguments.cases:
        report(arguments, "signals", case, in_child(arguments, case))


if __name__ == "__main__":
    main()
