"""Experiment 3: the infinite operator against trained finite ones, by cross-validation."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from paper_common import main, paper_kernel
from scipy import optimize, signal

import numpyro_ino as ino

MODES = (1, 5, 20)
BATCH = 20
# The factors of the two variances, and the noise, for outputs of unit mean square.
START = np.array([1.0, 1.0, 0.1])
BOUNDS = np.array([[1e-6, 1e3], [1e-6, 1e3], [1e-3, 3.0]])


@dataclass(frozen=True)
class Effort:
    """How much to compute. Hyperparameters come from functions that hold `values` numbers."""

    functions: int = 100
    folds: int = 5
    modes: tuple[int, ...] = MODES
    widths: int | None = None
    epochs: int = 1000
    values: int = 2100
    iterations: int = 40


QUICK = Effort(functions=40, folds=2, modes=(5,), widths=1, epochs=50, values=320, iterations=5)


def synthetic(n: int) -> tuple[np.ndarray, np.ndarray]:
    """A width-1 operator with 5 modes, on the interpolants of 11 uniform values, at 41 points."""
    inputs = signal.resample(np.random.default_rng(0).uniform(-1, 1, (n, 11)), 41, axis=1)
    with jax.enable_x64():
        truth = ino.FiniteNO(paper_kernel(5), ino.Grid(41), 1, key=jax.random.key(0))
        return inputs, np.asarray(truth(inputs))


def burgers(n: int) -> tuple[np.ndarray, np.ndarray]:
    return ino.datasets.burgers_shocks(n)[:2]


PROBLEMS = {"synthetic": (synthetic, (1, 10, 100)), "burgers": (burgers, (1, 3, 10, 100, 500))}


def relative_error(prediction: np.ndarray, truth: np.ndarray) -> float:
    """The mean over functions of the relative L2 error."""
    errors = np.linalg.norm(prediction - truth, axis=1) / np.linalg.norm(truth, axis=1)
    return float(errors.mean())


def process(modes: int, logarithms: jax.Array, inputs: jax.Array) -> ino.InfiniteNO:
    fourier, linear, noise = jnp.exp(logarithms)
    grid = ino.Grid(inputs.shape[1])
    return ino.InfiniteNO(paper_kernel(modes, fourier, linear), inputs, grid, noise=noise)


@partial(jax.jit, static_argnums=1)
@jax.value_and_grad
def evidence_loss(logarithms: jax.Array, modes: int, f: jax.Array, u: jax.Array) -> jax.Array:
    return -process(modes, logarithms, f).log_prob(u) / u.size


def infinite(modes: int, f: np.ndarray, u: np.ndarray, new: np.ndarray, effort: Effort) -> tuple:
    """The posterior mean for `new` inputs, and the hyperparameters that L-BFGS found."""
    subset = effort.values // f.shape[1]
    with jax.enable_x64():
        found = optimize.minimize(
            lambda x: jax.device_get(evidence_loss(x, modes, f[:subset], u[:subset])),
            np.log(START),
            jac=True,
            method="L-BFGS-B",
            bounds=np.log(BOUNDS),
            options={"maxiter": effort.iterations, "ftol": 1e-6},
        )
        mean = np.asarray(process(modes, found.x, f).condition(u).predict(new).mean)
    details = dict(zip(("fourier", "linear", "noise"), np.exp(found.x), strict=True))
    return mean, details | {"converged": bool(found.success)}


@partial(jax.jit, static_argnums=(0, 1, 2))
def train(
    modes: int, width: int, epochs: int, f: jax.Array, u: jax.Array, key: jax.Array
) -> ino.FiniteNO:
    """Draw an operator from the prior, and minimise its mean squared error by Adam."""
    weights_key, order_key = jax.random.split(key)
    operator = ino.FiniteNO(paper_kernel(modes), ino.Grid(f.shape[1]), width, key=weights_key)
    optimiser = optax.adam(1e-3)

    def step(carry: tuple, batch: jax.Array) -> tuple:
        operator, state = carry
        gradient = jax.grad(lambda o: jnp.mean((o(f[batch]) - u[batch]) ** 2))(operator)
        updates, state = optimiser.update(gradient, state)
        return (optax.apply_updates(operator, updates), state), None

    order = jnp.tile(jnp.arange(len(f)), (epochs, 1))
    batches = jax.random.permutation(order_key, order, axis=1, independent=True).reshape(-1, BATCH)
    return jax.lax.scan(step, (operator, optimiser.init(operator)), batches)[0][0]


def finite(
    modes: int, f: np.ndarray, u: np.ndarray, new: np.ndarray, effort: Effort, width: int, seed: int
) -> tuple:
    """A trained operator's outputs for `new` inputs, and its error on the training set."""
    with jax.enable_x64(False):
        operator = train(modes, width, effort.epochs, f, u, jax.random.key(1 + seed))
        outputs = np.asarray(jax.jit(ino.FiniteNO.__call__)(operator, np.concatenate([f, new])))
    return outputs[len(f) :], {"training_error": relative_error(outputs[: len(f)], u)}


def cross_validate(
    inputs: np.ndarray, outputs: np.ndarray, modes: int, width: int | None, effort: Effort
) -> dict:
    """The test error on each fold, of a finite operator or, without a width, the infinite one."""
    folds = []
    for fold, test in enumerate(np.split(np.arange(len(inputs)), effort.folds)):
        f, u = np.delete(inputs, test, axis=0), np.delete(outputs, test, axis=0)
        scale = np.sqrt(np.mean(u**2))
        method = infinite if width is None else partial(finite, width=width, seed=fold)
        prediction, details = method(modes, f, u / scale, inputs[test], effort)
        folds.append({"error": relative_error(scale * prediction, outputs[test]), **details})
    errors = [fold["error"] for fold in folds]
    summary = {"error": np.mean(errors), "deviation": np.std(errors, ddof=1)}
    return {"modes": modes, "width": width, **summary, "folds": folds}


def experiment(quick: bool) -> tuple[dict, Figure]:
    effort, numbers = QUICK if quick else Effort(), {}
    for name, (simulate, widths) in PROBLEMS.items():
        inputs, outputs = simulate(effort.functions)
        numbers[name] = []
        for modes in effort.modes:
            for width in (*widths[: effort.widths], None):
                row = cross_validate(inputs, outputs, modes, width, effort)
                numbers[name].append(row)
                model = f"{name}, {modes} modes, width {width or '∞'}"
                print(f"{model}: {row['error']:.4f} ± {row['deviation']:.4f}", flush=True)
    return numbers, plot(numbers)


def plot(numbers: dict) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for panel, name in zip(figure.subplots(1, 2), PROBLEMS, strict=True):
        for k, modes in enumerate(sorted({row["modes"] for row in numbers[name]})):
            rows = [row for row in numbers[name] if row["modes"] == modes]
            x = np.arange(len(rows)) + 0.08 * (k - 1)
            means = [row["error"] for row in rows]
            folds = [[fold["error"] for fold in row["folds"]] for row in rows]
            panel.plot(x, folds, ".", color=f"C{k}", alpha=0.4)
            panel.plot(x[:-1], means[:-1], "o-", color=f"C{k}", label=f"modes = {modes}")
            panel.plot(x[-1], means[-1], "D", color=f"C{k}")
        panel.set_xticks(range(len(rows)), [row["width"] or "∞" for row in rows])
        panel.set(title=name.capitalize(), xlabel="width", ylabel="relative test error")
        panel.set_yscale("log" if name == "synthetic" else "linear")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


if __name__ == "__main__":
    main("regression", __doc__, experiment)
