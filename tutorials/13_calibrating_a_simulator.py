# %% [markdown]
# # Calibrating a simulator against an experiment
#
# A simulator gives a cooling curve from three parameters, and we can afford forty runs. One
# experiment was measured, at parameters that we want to know. The simulator is also a little
# wrong. This is Kennedy and O'Hagan's problem: one model holds the runs, the experiment and the
# discrepancy between them.

# %%
import os

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy.stats import qmc

import numpyro_ino as ino

numpyro.enable_x64()
QUICK = os.environ.get("INO_QUICK") == "1"
RUNS, POINTS, METHOD = (12, 6, "map") if QUICK else (40, 16, "nuts")

grid = ino.Grid(POINTS, length=2.0, boundary="open")
(t,) = grid.coordinates
NAMES = ["start", "rate", "draught"]


def simulator(p):
    """Each parameter lies between −1 and 1."""
    start, rate, draught = np.atleast_2d(p).T[..., None]
    return (2 + 0.6 * start) * np.exp(-np.exp(0.7 * rate) * t) + 0.03 * draught * t


design = pd.DataFrame(2 * qmc.LatinHypercube(3, seed=0).random(RUNS) - 1, columns=NAMES)
runs = simulator(design)

truth = np.array([0.4, -0.3, 0.2])
reality = simulator(truth)[0] + 0.06 * np.sin(5 * t)  # which the simulator leaves out
measured = reality + 0.02 * np.random.default_rng(0).normal(size=POINTS)

# %% [markdown]
# ## Which parameters can the experiment tell?
#
# Fit a surrogate of the simulator alone, and ask for its Sobol indices. Their intervals include
# what the surrogate does not know.

# %%
surrogate = ino.fit(None, runs, grid, parameters=design, effort="quick", progress=False)
indices = surrogate.sensitivity(count=128 if QUICK else 2048)
ino.plot.sensitivity(indices)[1].set_xlabel("time")
plt.show()

# %% [markdown]
# `start` rules the beginning of the curve, and `rate` the rest. `draught` hardly matters, so no
# experiment of this kind will say much of it.
#
# ## One model of the runs and the experiment
#
# The experiment is one more run, whose parameters are a latent site. A fourth parameter is 1 for it
# and 0 for the simulator, and a branch that reads only that one is the discrepancy. Only the
# experiment has the thermometer's noise.


# %%
def positive(name, median, shape=()):
    return numpyro.sample(name, dist.LogNormal(np.log(median), 0.7).expand(shape).to_event())


def model(design, outputs, discrepancy=True):
    setting = numpyro.sample("setting", dist.Uniform(-1, 1).expand([3]).to_event())
    real = np.arange(len(outputs))[:, None] == len(design)
    parameters = jnp.hstack([jnp.vstack([design, setting]), real])

    reads = ino.Scale(jnp.append(positive("weights", 0.2, [3]), 0)) >> ino.MaternPool(100.0, np.inf)
    along_time = ino.MaternIntegral(
        positive("lengthscale", 1.0), 2.5, positive("variance", 2.0), 100.0, np.inf
    )
    kernel = reads + ino.Bias(0.5) >> ino.Erf() >> along_time
    if discrepancy:
        wrong = ino.MaternIntegral(0.3, 2.5, positive("discrepancy", 0.004), 100.0, np.inf)
        kernel += ino.Scale([0.0, 0.0, 0.0, 1.0]) >> wrong
    options = {"parameters": parameters, "noise": np.where(real, 0.02, 0.002), "loc": runs.mean(0)}
    numpyro.sample("temperature", ino.InfiniteNO(kernel, None, grid, **options), obs=outputs)


data = design.to_numpy(), np.vstack([runs, measured])
options = {"dims": {"setting": ["name"]}, "coords": {"name": NAMES}, "calibrate": False}
posterior = ino.infer(model, *data, method=METHOD, progress=False, **options)
posterior.summary().round(3)

# %% [markdown]
# Without the discrepancy, the parameters must absorb the simulator's fault. Their posterior is then
# narrow, and need not hold the truth.

# %%
trusting = ino.infer(model, *data, discrepancy=False, method=METHOD, progress=False, **options)
print(trusting.summary().filter(["mean", "sd", "ess_bulk", "r_hat"]).round(3))
_, axes = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")
for k, ax in enumerate(axes):
    for each, label in ((posterior, "with a discrepancy"), (trusting, "without")):
        ax.hist(each.samples["setting"][:, k], 20, density=True, alpha=0.6, label=label)
    ax.axvline(truth[k], color="k", ls="--", lw=1, label="truth")
    ax.set(xlabel=NAMES[k], yticks=[])
axes[0].legend()
plt.show()

# %% [markdown]
# ## The calibrated simulator, and what it leaves out
#
# The inputs to predict at differ from draw to draw, so they are a function of one draw's sites.
# Here it gives two rows: reality, and the simulator at the same setting. Their `contrast` is the
# discrepancy.

# %%
both = posterior.predict(
    parameters=lambda sites: [[*sites["setting"], 1], [*sites["setting"], 0]], include_noise=False
)
_, axes = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
axes[0].plot(t, measured, "o", color="0.4", ms=4, label="measured")
ino.plot.prediction(both, reality, ax=axes[0])
ino.plot.prediction(both.contrast([1, -1]), reality - simulator(truth)[0], ax=axes[1])
axes[0].set(title="reality", xlabel="time", ylabel="temperature")
axes[1].set(title="the discrepancy", xlabel="time", ylabel="temperature")
plt.show()
