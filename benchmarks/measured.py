"""`fit` with its defaults on measured data, beside ridge regression and PCA + GP."""

import time
import warnings

import numpy as np
import numpyro
from common import command_line, load, report
from scipy.integrate import solve_ivp
from scipy.stats import norm

import numpyro_ino as ino

FOLDS, COMPONENTS, SEA_TRAINING = 5, 10, 40
MEASURED = {
    "weather": {"grid": ino.Grid(73, length=365.0)},
    "gait": {"grid": ino.Grid(20, length=1.0)},
    "gasoline": {"grid": None, "input_grid": ino.Grid(401, 800.0, boundary="open", points="both")},
    "sea_temperature": {"grid": ino.Grid((6, 40), (6.0, 40.0), boundary="open")},
}


def ridge(x, y, new):
    from sklearn.linear_model import RidgeCV

    return RidgeCV(alphas=np.logspace(-6, 6, 49)).fit(x, y).predict(new)


def pca_with_gaussian_processes(x, y, new):
    from sklearn.decomposition import PCA
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

    left, right = (PCA(min(COMPONENTS, *z.shape)).fit(z) for z in (x, y))
    unit = np.sqrt(left.explained_variance_.sum())
    kernel = ConstantKernel() * RBF() + WhiteKernel(0.1)
    with warnings.catch_warnings(action="ignore"):  # of hyperparameters that rest on a bound
        columns = [
            GaussianProcessRegressor(kernel, normalize_y=True)
            .fit(left.transform(x) / unit, column)
            .predict(left.transform(new) / unit)
            for column in right.transform(y).T
        ]
    return right.inverse_transform(np.transpose(columns))


def as_table(functions):
    """A row for each function, without the points outside the domain."""
    rows = functions.reshape(len(functions), -1)
    return rows[:, np.isfinite(rows).all(0)]


def with_offsets():
    """Burgers, with a random offset of 0.3 of the outputs' spread added to each output."""
    x, y, grid = ino.datasets.burgers(500, points=64)
    offsets = 0.3 * y.std() * np.random.default_rng(1).normal(size=(len(y), 1))
    return x, y + offsets, {"grid": grid}


def pendulum(count=500, points=64, duration=10.0):
    """The angle of a damped pendulum that starts from rest, under a random force."""
    rng, waves = np.random.default_rng(0), np.arange(1, 9)[:, None]
    amplitudes, phases = 0.5 * rng.normal(size=(8, count)) / waves, rng.uniform(0, 7, (8, count))

    def force(t):
        return np.sum(amplitudes * np.sin(np.pi * waves * t / duration + phases), 0)

    def motion(t, state):
        angle, speed = np.split(state, 2)
        return np.concatenate([speed, force(t) - 0.2 * speed - 2 * np.sin(angle)])

    grid = ino.Grid(points, duration, boundary="open", points="both")
    (times,) = grid.coordinates
    states = solve_ivp(
        motion, (0, duration), np.zeros(2 * count), t_eval=times, rtol=1e-9, atol=1e-9
    )
    return np.transpose([force(t) for t in times]), states.y[:count], {"grid": grid}


SIMULATED = {"burgers_with_offsets": with_offsets, "pendulum": pendulum}


def test_sets(name, count):
    """Which functions each fit is tested on."""
    if name in SIMULATED:
        return [np.arange(count) >= 100]
    if name == "sea_temperature":
        return [np.arange(count) >= SEA_TRAINING]
    return [np.arange(count) % FOLDS == fold for fold in range(FOLDS)]


def average_is_covered(prediction, truth):
    """Whether each function's average lies inside its central 90% interval."""
    inside = np.isfinite(truth[0])
    average = prediction.project((inside / inside.sum())[None])
    values = np.nanmean(truth.reshape(len(truth), -1), 1)
    normals = getattr(average, "component_distribution", average)
    means, stds = (
        np.reshape(x, (len(truth), -1)) for x in (normals.mean, np.sqrt(normals.variance))
    )
    weights = np.asarray(average.mixing_distribution.probs) if normals is not average else 1
    below = np.sum(weights * norm.cdf(values[:, None], means, stds), 1)
    return np.abs(below - 0.5) <= 0.45


def evaluate(x, y, options, tests):
    errors, inside, averages, priors, seconds = {}, [], [], [], 0
    for test in tests:
        start = time.perf_counter()
        posterior = ino.fit(x[~test], y[~test], progress=False, **options)
        seconds += time.perf_counter() - start
        prediction, truth = posterior.predict(x[test]), as_table(y[test])
        tables = as_table(x)[~test], as_table(y)[~test], as_table(x)[test]
        predicted = {
            "error": as_table(np.asarray(prediction.mean)),
            "ridge": ridge(*tables),
            "pca_gp": pca_with_gaussian_processes(*tables),
        }
        for name, values in predicted.items():
            errors.setdefault(name, []).append(values.reshape(truth.shape) - truth)
        lower, upper = (as_table(np.asarray(x)) for x in prediction.interval(0.9))
        inside.append((lower <= truth) & (truth <= upper))
        averages.append(average_is_covered(prediction, y[test]))
        priors.append("+".join([posterior.prior, *posterior.averaged]))
    numbers = {name: np.sqrt(np.mean(np.concatenate(x) ** 2)) for name, x in errors.items()}
    inside = np.concatenate(inside)
    parts = np.array_split(inside, min(8, inside.shape[1]), axis=1)
    return numbers | {
        "ratio": numbers["error"] / min(numbers["ridge"], numbers["pca_gp"]),
        "coverage": inside.mean(),
        "coverage_of_averages": np.concatenate(averages).mean(),
        "coverage_by_eighth": [round(float(part.mean()), 2) for part in parts],
        "priors": priors,
        "seconds": seconds,
    }


def main():
    options = {"--method": {"default": "nuts", "choices": ["nuts", "laplace", "map"]}}
    arguments = command_line(__doc__, [*MEASURED, *SIMULATED], options)
    numpyro.enable_x64()
    for name in arguments.cases:
        try:
            x, y, grids = (
                SIMULATED[name]()
                if name in SIMULATED
                else (*load(arguments.data, name), MEASURED[name])
            )
        except FileNotFoundError as error:
            print(f"{name}: skipped, as {error}")
            continue
        tests = test_sets(name, len(x))[: 1 if arguments.quick else None]
        report(
            arguments, "measured", name, evaluate(x, y, grids | {"method": arguments.method}, tests)
        )


if __name__ == "__main__":
    main()
