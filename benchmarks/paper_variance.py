"""Experiment 2: the Monte Carlo variance of one Fourier layer tends to the formula's."""

import numpy as np
from matplotlib.figure import Figure
from paper_common import main, outputs_at_zero, variance_at_zero
from scipy import stats

import numpyro_ino as ino

RUNS = 20


def experiment(quick: bool) -> tuple[dict, Figure]:
    decades = 3 if quick else 5
    kernel = ino.FourierConv(3, 1 / 7)
    variance = variance_at_zero(kernel)
    outputs = outputs_at_zero(kernel, 1, RUNS * 10**decades, seed=0).reshape(RUNS, -1)
    draws = np.logspace(1, decades, 20 * (decades - 1) + 1).round().astype(int)
    # The mean is known to be zero, so the estimate is the mean square.
    estimates = np.cumsum(outputs**2, axis=1)[:, draws - 1] / draws
    errors = np.sqrt(np.mean((estimates / variance - 1) ** 2, axis=0))
    numbers = {
        "runs": RUNS,
        "formula": variance,
        "pooled_estimate": np.mean(outputs**2),
        "pooled_standard_error": stats.sem(outputs**2, axis=None),
        "relative_error": dict(zip(draws[::20].tolist(), errors[::20], strict=True)),
    }
    print(
        f"formula {variance:.4f}; {outputs.size:,} draws give "
        f"{numbers['pooled_estimate']:.4f} ± {numbers['pooled_standard_error']:.4f}"
    )
    return numbers, plot(draws, estimates, errors, variance)


def plot(draws: np.ndarray, estimates: np.ndarray, errors: np.ndarray, variance: float) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    band = stats.chi2.interval(0.95, draws, scale=variance / draws)
    left.fill_between(draws, *band, color="0.85", label="95% of exact runs")
    lines = left.semilogx(draws, estimates.T, "C0", linewidth=0.6)
    lines[0].set_label(f"{RUNS} runs")
    left.axhline(variance, color="k", label="formula")
    left.set(xlabel="draws", ylabel="variance at x = 0")
    right.loglog(draws, errors, label="root mean square over the runs")
    right.loglog(draws, np.sqrt(2 / draws), "k--", label="√(2 / draws)")
    right.set(xlabel="draws", ylabel="relative error")
    for panel in (left, right):
        panel.legend(frameon=False)
    return figure


if __name__ == "__main__":
    main("variance", __doc__, experiment)
