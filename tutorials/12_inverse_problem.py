# %% [markdown]
# # An inverse problem, and any likelihood
#
# Eight noisy sensors read the final state of Burgers' equation. What was the initial state? A
# surrogate is differentiable and can stand inside a NumPyro model, where its own uncertainty adds
# to the sensors' noise.

# %%
import os

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

import numpyro_ino as ino

numpyro.enable_x64()  # needed to use a Posterior inside a model
plt.rcParams["figure.constrained_layout.use"] = True
QUICK = os.environ.get("INO_QUICK") == "1"

f, u, grid = ino.datasets.burgers(81, points=32)
(x,) = grid.coordinates
surrogate = ino.fit(f[:80], u[:80], grid, method="map", prior="stationary", progress=False)

sensors, noise = np.eye(32)[2::4], 0.02 * u.std()
readings = sensors @ u[80] + noise * np.random.default_rng(0).normal(size=8)

# %% [markdown]
# The prior on the initial state is Gaussian, with the training inputs' principal components.
# `project` turns a predicted function into the joint distribution of linear measurements of it.
# A surrogate from NUTS works too: `thin` it to a few draws first, as each one costs as much again.

# %%
centre = f[:80].mean(0)
components = np.linalg.svd((f[:80] - centre) / np.sqrt(80), full_matrices=False)
basis = (components.S[:, None] * components.Vh)[:16]


def inverse(readings):
    weights = numpyro.sample("weights", dist.Normal().expand([16]).to_event(1))
    initial = numpyro.deterministic("initial", centre + weights @ basis)
    final = surrogate.predict(initial, screen=False)  # it has no gaps, so this compiles faster
    numpyro.sample("readings", final.project(sensors, noise), obs=readings)


options = {"num_chains": 2, "chain_method": "sequential", "progress_bar": False}
sampler = ino.warm_nuts(inverse, readings)
mcmc = MCMC(sampler, num_warmup=20, num_samples=20 if QUICK else 400, **options)
mcmc.run(jax.random.key(0), readings)
mcmc.print_summary()
initial = mcmc.get_samples()["initial"]

_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6))
left.fill_between(x, *np.quantile(f[:80], [0.05, 0.95], axis=0), color="0.88", label="prior")
left.fill_between(x, *np.quantile(initial, [0.05, 0.95], axis=0), alpha=0.5, label="posterior")
left.plot(x, f[80], "k--", label="truth")
left.set(xlabel="x", title="Initial state, 90% bands")
left.legend()
right.plot(x, surrogate.predict(initial[::20]).mean.T, color="C0", alpha=0.2)
right.plot(sensors @ x, readings, "ko", label="sensors")
right.set(xlabel="x", title="Final states of the draws")
right.legend()
plt.show()

# %% [markdown]
# Viscosity has erased the fine detail, so the band stays wide at small scales. That is the honest
# answer: all these initial states explain the sensors.
#
# ## Counts, classes and heavy tails
#
# `InfiniteNO` has Gaussian noise. For any other likelihood, `sample_operator` makes the outputs
# latent. Here the final state sets the log rate of a counter at each point.

# %%
inputs, log_rates = f[:21, ::2] / f.std(), 2 + 0.7 * u[:21, ::2] / u.std()
coarse = ino.Grid(16, length=1.0)
counts = np.random.default_rng(0).poisson(np.exp(log_rates[:20]))


def counter(f, counts):
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(-1.5, 0.5))
    kernel = ino.MaternConv(lengthscale, 2.5, 3.0) + ino.Bias(0.3) >> ino.Erf() >> ino.Linear(2.0)
    log_rate = ino.sample_operator("log_rate", kernel, f, coarse, loc=2.0)
    numpyro.sample("counts", dist.Poisson(jnp.exp(log_rate)).to_event(2), obs=counts)


latent = ino.infer(counter, inputs[:20], counts, method="map" if QUICK else "nuts", progress=False)
print(latent.summary().filter(["mean", "sd", "ess_bulk", "r_hat"]).round(3))

_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6))
ino.plot.prediction(latent.predict(inputs[0]), log_rates[0], ax=left)
left.plot(x[::2], np.log(counts[0] + 0.5), "o", color="C1", label="log counts")
left.set(title="A training input", ylabel="log rate")
left.legend()
ino.plot.prediction(latent.predict(inputs[20]), log_rates[20], ax=right)
right.set(title="A new input", ylabel="log rate")
plt.show()
