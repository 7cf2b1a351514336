"""Experiment 1: the output of a random operator tends to a Gaussian as the width grows."""

import numpy as np
from matplotlib.figure import Figure
from paper_common import main, outputs_at_zero, paper_kernel, variance_at_zero
from scipy import stats

WIDTHS = (1, 10, 100, 1000)
BINS = 30
GAUSSIAN_REPEATS = 1000


def total_variation(standardised: np.ndarray) -> float:
    """The distance from the standard normal, over bins to which it gives equal probability."""
    counts, _ = np.histogram(stats.norm.cdf(standardised), BINS, range=(0, 1))
    return float(np.abs(counts / len(standardised) - 1 / BINS).sum() / 2)


def experiment(quick: bool) -> tuple[dict, Figure]:
    draws = 1000 if quick else 10_000
    kernel = paper_kernel(3)
    variance = variance_at_zero(kernel)
    outputs = {width: outputs_at_zero(kernel, width, draws, seed=width) for width in WIDTHS}
    rng = np.random.default_rng(0)
    exact = [total_variation(rng.standard_normal(draws)) for _ in range(GAUSSIAN_REPEATS)]
    numbers = {
        "draws": draws,
        "limit_variance": variance,
        "variance": {width: values.var() for width, values in outputs.items()},
        "distance": {w: total_variation(values / variance**0.5) for w, values in outputs.items()},
        "gaussian_distance": np.mean(exact),
        "gaussian_distance_95": np.quantile(exact, [0.025, 0.975]).tolist(),
    }
    for width, distance in numbers["distance"].items():
        print(f"width {width:>4}: distance {distance:.4f}")
    print(f"exact Gaussian draws: {numbers['gaussian_distance']:.4f}")
    return numbers, plot(outputs, numbers)


def plot(outputs: dict[int, np.ndarray], numbers: dict) -> Figure:
    figure = Figure(figsize=(13, 3), layout="constrained")
    *panels, summary = figure.subplots(1, len(outputs) + 1)
    limit = stats.norm(scale=numbers["limit_variance"] ** 0.5)
    edges = np.linspace(-4, 4, 42) * limit.std()
    x = np.linspace(edges[0], edges[-1], 200)
    for panel, (width, values) in zip(panels, outputs.items(), strict=True):
        density = np.histogram(values, edges)[0] / (len(values) * np.diff(edges))
        top = 2 * limit.pdf(0)
        panel.stairs(density, edges, fill=True, alpha=0.6, label="finite")
        panel.plot(x, limit.pdf(x), "k", label="limit")
        clipped = f" (peak {density.max():.1f})" if density.max() > top else ""
        panel.set(title=f"width {width}{clipped}", xlabel="output at x = 0", ylim=(0, top))
    panels[0].set_ylabel("density")
    panels[-1].legend(frameon=False)
    summary.axhspan(*numbers["gaussian_distance_95"], color="0.85", label="exact draws, 95%")
    summary.loglog(WIDTHS, list(numbers["distance"].values()), "o-")
    summary.set(xlabel="width", title="total variation distance")
    summary.legend(frameon=False)
    return figure


if __name__ == "__main__":
    main("convergence", __doc__, experiment)
