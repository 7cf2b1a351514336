"""Simulation-based calibration: is the truth's rank among the posterior's draws uniform?

Each data set is drawn from the prior. If the likelihood and the sampler are right, the true
hyperparameters are one more draw from the posterior (Talts et al., "Validating Bayesian inference
algorithms with simulation-based calibration"). As a control, the likelihood is also counted twice.
"""

from functools import partial

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import command_line, report
from scipy import special, stats

import numpyro_ino as ino

SETS, DRAWS, BINS, LEVEL = 200, 49, 10, 0.01
FUNCTIONS, GRID = 10, ino.Grid(12, length=1.0)
PRIORS = {
    "lengthscale": dist.LogNormal(-1.8, 0.5),
    "variance": dist.LogNormal(1.0, 0.7),
    "nu": dist.LogNormal(0.4, 0.5),
    "noise": dist.LogNormal(-2.5, 0.7),
}


def kernel_for(solver, lengthscale, variance, nu):
    if solver == "spectral":
        hidden = ino.MaternConv(lengthscale, nu, variance) + ino.Bias(0.1) >> ino.Erf()
        return hidden >> ino.Linear()
    hidden = ino.MaternPool(0.1, 1.5, 5.0) + ino.Bias(0.1) >> ino.Erf()
    return hidden >> ino.MaternIntegral(lengthscale, nu, variance)


def model(solver, weight, f, u=None):
    *hyperparameters, noise = (numpyro.sample(*site) for site in PRIORS.items())
    kernel = kernel_for(solver, *hyperparameters)
    operator = ino.InfiniteNO(kernel, f, GRID, noise=noise, solver=solver)
    with numpyro.handlers.scale(scale=weight):
        numpyro.sample("u", operator, obs=u)


def ranks_of_the_truth(solver, weight, sets):
    """Each hyperparameter's ranks, from 0 to `DRAWS`; and the numbers of divergences and draws."""
    rng, own = np.random.default_rng(0), partial(model, solver)
    simulate = jax.jit(numpyro.infer.Predictive(partial(own, 1.0), num_samples=1))
    ranks, divergences, total = {name: [] for name in PRIORS}, 0, 0
    for seed in range(sets):
        f = rng.normal(size=(FUNCTIONS, *GRID.shape))
        truth = {name: x[0] for name, x in simulate(jax.random.key(seed), f).items()}
        # With its data as leaves, the model compiles once for all the data sets.
        bound = jax.tree_util.Partial(own, np.array(weight), f, truth["u"])
        posterior = ino.infer(bound, calibrate=False, progress=False, seed=seed)
        divergences += int(posterior.idata.sample_stats["diverging"].sum())
        total += len(posterior)
        for name, draws in posterior.thin(DRAWS).samples.items():
            ranks[name].append(np.sum(draws < truth[name]))
    return {name: np.array(x) for name, x in ranks.items()}, divergences, total


def p_value(ranks):
    """Neyman's smooth test of uniformity, which looks for a shift, a wrong spread and a skew."""
    uniform = (ranks + np.random.default_rng(0).random(len(ranks))) / (DRAWS + 1)
    degrees = np.arange(1, 4)
    moments = special.eval_sh_legendre(degrees[:, None], uniform).mean(1)
    return float(stats.chi2.sf(len(ranks) * np.sum((2 * degrees + 1) * moments**2), len(degrees)))


def plot(results, path):
    size = 10, 0.6 + 2 * len(results)
    options = {"sharex": True, "sharey": True, "squeeze": False, "layout": "constrained"}
    figure, rows = plt.subplots(len(results), len(PRIORS), figsize=size, **options)
    edges = np.linspace(0, DRAWS + 1, BINS + 1)
    for axes, (solver, (right, doubled)) in zip(rows, results.items(), strict=True):
        for ax, name in zip(axes, PRIORS, strict=True):
            band = stats.binom.interval(0.99, len(right[name]), 1 / BINS)
            ax.axhspan(*band, color="0.9", label="99% of uniform counts")
            ax.hist(right[name], edges, alpha=0.7, label="the model")
            ax.hist(doubled[name], edges, histtype="step", lw=1.5, label="likelihood counted twice")
            ax.set_title(f"{solver}: {'ν' if name == 'nu' else name}", fontsize=10)
        axes[0].set_ylabel("data sets")
    figure.supxlabel(f"rank of the true value among {DRAWS} draws", fontsize=10)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)


def main():
    arguments = command_line(__doc__, ["spectral", "kronecker"])
    numpyro.enable_x64()
    sets, results = 5 if arguments.quick else SETS, {}
    for solver in arguments.cases:
        for case, weight in {solver: 1.0, f"{solver}_counted_twice": 2.0}.items():
            ranks, divergences, draws = ranks_of_the_truth(solver, weight, sets)
            p = {f"p_{name}": p_value(x) for name, x in ranks.items()}
            rejected = min(p.values()) < LEVEL / len(p)
            numbers = {"sets": sets, **p, "rejected": rejected, "divergences": divergences}
            report(arguments, "calibration", case, numbers | {"draws": draws})
            results.setdefault(solver, []).append(ranks)
    plot(results, arguments.out / "calibration.png")


if __name__ == "__main__":
    main()
