"""The tangent kernel: its cost, its errors, and finite operators against `gradient_flow`."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from common import command_line, load, peak_gigabytes, relative_error, report
from matplotlib.figure import Figure
from speed import PAPER, THETA, compile_loop, kernel_of, problem

import numpyro_ino as ino

CASES = ["speed", "flow", "width", "accuracy"]
ARCHITECTURES = [("Erf", 1), ("ReLU", 1), ("GELU", 1), ("Erf", 2), ("Tanh", 1), ("ELU", 1)]
WIDTHS, STEPS = (16, 64, 256, 1024), 200
KINDS = {"ordinary": lambda kernel: kernel, "tangent": ino.Kernel.tangent}
# Each data set's grid, and its number of test functions.
DATA = {
    "burgers_smooth": (ino.Grid(128, length=1.0), 200),
    "burgers_shocks": (ino.Grid(103, length=1.0), 200),
    "darcy_16": (ino.Grid((16, 16), length=1.0, boundary="dirichlet"), 50),
}


def cpu_seconds(fn, *args):
    start = time.process_time()
    jax.block_until_ready(fn(*args))
    return time.process_time() - start


def speed(activation, layers, quick):
    """One log density and gradient of each kernel, timed in turn."""
    grid, f, u = problem(10, [25]) if quick else problem(**PAPER)

    def compiled(kind):
        def density(theta, f, u):
            kernel = kind(kernel_of(theta, activation, layers))
            return ino.InfiniteNO(kernel, f, grid, noise=jnp.exp(theta[4])).log_prob(u)

        return compile_loop(density, 3, f, u)[0]

    loops = list(map(compiled, KINDS.values()))
    ordinary, tangent = np.min([[cpu_seconds(x, THETA, f, u) for x in loops] for _ in range(7)], 0)
    return {"cpu_seconds": tangent / 3, "ratio": tangent / ordinary}


def flow_at_scale(quick):
    """`gradient_flow` at the paper's size. The first two times include compiling."""
    grid, f, u = problem(10, [25]) if quick else problem(**PAPER)
    new, start = np.tile(f, (10, 1)), time.process_time()
    flow = jax.block_until_ready(ino.gradient_flow(kernel_of(THETA), f, u, grid))
    numbers = {"factorise": time.process_time() - start, "new_inputs": len(new)}
    for name, stop in {"predict": 1.0, "predict_again": 10.0}.items():
        numbers[name] = cpu_seconds(lambda stop: flow.at(stop).predict(new).std, stop)
    return numbers | {"peak_gb": peak_gigabytes()}


def against_width(quick):
    """How far trained operators are from the limit, at new inputs.

    The plain errors end at the sampling error. So each operator is also set beside its limit, which
    starts from the same outputs and is trained by the flow. Those limits have exactly the flow's
    mean and variance, so the paired differences estimate the same errors, with far less noise.
    """
    count, widths = (20, WIDTHS[:2]) if quick else (200, WIDTHS)
    inputs, outputs, grid = ino.datasets.burgers(16, points=16, viscosity=0.05, time=0.2)
    inputs, outputs = inputs / inputs.std(), outputs / outputs.std()
    f, u, new = inputs[:6], outputs[:6], inputs[6:]
    kernel = ino.FourierConv(2, 2.0) + ino.Linear(0.5) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()
    rate = 0.25 * float(ino.gradient_flow(kernel, f, u, grid).critical_learning_rate)
    limit = ino.gradient_flow(kernel, f, u, grid, time=rate * STEPS).predict(new)
    mean, variance, optimiser = np.asarray(limit.mean), np.asarray(limit.variance), optax.sgd(rate)

    def step(_, operator):
        slopes = jax.grad(lambda operator: jnp.sum((operator(f) - u) ** 2) / 2)(operator)
        return optax.apply_updates(operator, optimiser.update(slopes, optimiser.init(operator))[0])

    def distances(means, variances):
        """The root mean square of each, over that of the limit's deviation or variance."""
        sizes = np.mean(means**2) / variance.mean(), np.mean(variances**2) / np.mean(variance**2)
        return dict(zip(("mean", "variance"), np.sqrt(sizes), strict=True))

    results, draws = {}, {}
    for width in widths:

        def train(key, width=width):
            operator = ino.FiniteNO(kernel, grid, width, parameterization="ntk", key=key)
            return operator(inputs), jax.lax.fori_loop(0, STEPS, step, operator)(new)

        with jax.enable_x64(False):
            keys = jax.random.split(jax.random.key(width), count)
            before, after = (
                np.moveaxis(np.asarray(x, float), 0, -1) for x in jax.lax.map(train, keys)
            )
        flow = ino.gradient_flow(kernel, f, u[..., None] - before[:6], grid, time=rate * STEPS)
        paired, draws[width] = before[6:] + np.asarray(flow.predict(new).mean), after
        results[width] = {
            "plain": distances(after.mean(-1) - mean, after.var(-1, ddof=1) - variance),
            "paired": distances((after - paired).mean(-1), after.var(-1) - paired.var(-1)),
        }
    floor = {"mean": count**-0.5, "variance": (2 / count) ** 0.5}
    return results, floor, plot_widths(results, floor, draws, grid, mean[0], variance[0] ** 0.5)


def plot_widths(results, floor, draws, grid, mean, std):
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    (example, *panels), x = figure.subplots(1, 3), grid.coordinates[0]
    example.fill_between(x, mean - 2 * std, mean + 2 * std, color="0.85", label="gradient_flow")
    for width, colour in ((min(draws), "C1"), (max(draws), "C0")):
        values = draws[width][0]
        ends = values.mean(-1) + 2 * np.outer([-1, 1], values.std(-1))
        example.plot(x, ends.T, color=colour, label=[f"width {width}", None])
    example.set(xlabel="x", title="Mean ± 2 std for a new input")
    for axes, moment in zip(panels, floor, strict=True):
        for kind, style in (("plain", "o-"), ("paired", "s-")):
            errors = [each[kind][moment] for each in results.values()]
            axes.loglog(
                list(results), errors, style, color="k" if kind == "plain" else "C2", label=kind
            )
        axes.axhline(floor[moment], color="0.5", ls=":", label="sampling error of plain")
        axes.set_xticks(list(results), list(map(str, results)))
        axes.set_xticks([], minor=True)
        axes.set(xlabel="width", title=f"Error of the {moment}")
    for axes in (example, panels[0]):
        axes.legend(frameon=False)
    return figure


def accuracy(arguments, name, activation):
    """Both kernels of one architecture, each at the mode of the same hyperpriors."""
    (grid, test), (x, y) = DATA[name], load(arguments.data, name)
    train, numbers = slice(10 if arguments.quick else 100), {}

    def positive(site, typical, spread):
        return numpyro.sample(site, dist.LogNormal(np.log(typical), spread))

    for label, kind in KINDS.items():

        def prior(kind=kind):
            shape = positive("lengthscale", 0.1, 1.5), positive("nu", 2.0, 1.0)
            variance = positive("variance", 1.0, 3.0) if activation == "Erf" else 1.0
            first = ino.MaternConv(*shape, variance) + ino.Bias(positive("bias", 0.1, 3.0))
            last = ino.Linear(positive("scale", 1.0, 3.0))
            return kind(first >> getattr(ino, activation)() >> last)

        posterior = ino.fit(x[train], y[train], grid, prior=prior, method="map", progress=False)
        numbers[label] = relative_error(np.asarray(posterior.predict(x[-test:]).mean), y[-test:])
    return numbers


def main():
    arguments = command_line(__doc__, CASES)
    quick = arguments.quick
    if "flow" in arguments.cases:
        report(arguments, "tangent", "flow", flow_at_scale(quick))
    if "speed" in arguments.cases:
        for activation, layers in ARCHITECTURES[: 1 if quick else None]:
            case = f"speed, {layers} × {activation}"
            report(arguments, "tangent", case, speed(activation, layers, quick))
    if "width" in arguments.cases:
        results, floor, figure = against_width(quick)
        for width, each in results.items():
            numbers = {f"{kind}_{k}": x for kind, both in each.items() for k, x in both.items()}
            report(arguments, "tangent", f"width {width}", numbers)
        report(arguments, "tangent", "sampling error", floor)
        figure.savefig(arguments.out / "tangent.png", dpi=110)
    if "accuracy" in arguments.cases:
        for activation in ("Erf", "ReLU")[: 1 if quick else None]:
            for name in list(DATA)[: 1 if quick else None]:
                case = f"{name}, {activation}"
                report(arguments, "tangent", case, accuracy(arguments, name, activation))


if __name__ == "__main__":
    main()
