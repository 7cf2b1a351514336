# %% [markdown]
# # A hierarchical model
#
# Often you know part of the physics. Then the operator need only learn the discrepancy: what your
# formula leaves out. Here rods from four batches are heated, and their temperature is measured a
# moment later. Linear diffusion explains most of it. Each batch also has a sensor offset, each rod
# has quirks of its own, and the material reacts in a way that the formula does not know.

# %%
import os
import warnings

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ino as ino

numpyro.enable_x64()
warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"  # without its file's path
QUICK = os.environ.get("INO_QUICK") == "1"
TRAINING, RODS, POINTS, METHOD = (12, 20, 8, "laplace") if QUICK else (24, 124, 16, "nuts")
BATCHES = ["A", "B", "C", "D"]

rng, grid = np.random.default_rng(0), ino.Grid(POINTS)
(x,) = grid.coordinates
waves = np.arange(POINTS // 2 + 1)


def diffuse(f, diffusivity):
    return jnp.fft.irfft(jnp.fft.rfft(f) * jnp.exp(-diffusivity * waves**2), POINTS)


def smooth_curves(size):
    curves = diffuse(rng.normal(size=(RODS, POINTS)), 0.1)
    return np.asarray(size * curves / curves.std())


before, batch = smooth_curves(1.0), np.arange(RODS) % 4
offsets = np.array([-0.4, 0.1, 0.2, 0.5])
physics = np.asarray(diffuse(before, 0.2))
reaction = 0.3 * np.sin(2 * physics)
after = physics + reaction + offsets[batch, None] + smooth_curves(0.06)
after += 0.03 * rng.normal(size=after.shape)

training = before[:TRAINING], batch[:TRAINING], after[:TRAINING]
new, new_batch, truth = before[TRAINING:], batch[TRAINING:], after[TRAINING:]

# %% [markdown]
# ## The model
#
# The physics and the offsets are the mean, `loc`. It is written as a function of the sites, since
# predictions will need it again. The offsets share a prior whose spread is inferred too.


# %%
def mean_of(sites, f, batch):
    return diffuse(f, sites["diffusivity"]) + sites["offset"][batch, None]


def positive(name, median):
    return numpyro.sample(name, dist.LogNormal(np.log(median), 0.7))


def model(f, batch, u=None, discrepancy=True):
    sites = {"diffusivity": positive("diffusivity", 0.3)}
    spread = positive("spread", 0.3)
    with numpyro.plate("batch", len(BATCHES)):
        sites["offset"] = numpyro.sample("offset", dist.Normal(0, spread))

    kernel = ino.Bias(1e-6)
    if discrepancy:
        hidden = ino.MaternConv(positive("lengthscale", 1.0), 2.5, positive("gain", 0.1))
        kernel = hidden >> ino.Erf() >> ino.Linear(positive("variance", 0.2))
    residual = ino.Residual(positive("quirk_lengthscale", 1.0), 2.5, positive("quirk", 0.01))
    options = {"loc": mean_of(sites, f, batch), "noise": positive("noise", 0.05)}
    numpyro.sample("u", ino.InfiniteNO(kernel, f, grid, residual=residual, **options), obs=u)


def infer(**kwargs):
    names = {"dims": {"u": ["rod", "x"]}, "coords": {"batch": BATCHES}}
    options = {"method": METHOD, "num_samples": 30 if QUICK else 300, "progress": False}
    return ino.infer(model, *training, **kwargs, **names, **options)


posterior = infer()
posterior.summary().round(3)

# %% [markdown]
# The true offsets are −0.4, 0.1, 0.2 and 0.5, and the noise is 0.03. The true diffusivity is 0.2,
# but do not count on finding it: a discrepancy can mimic a change in a physical parameter, so the
# two are told apart only by their priors.
#
# ## Checking it
#
# `idata` holds samples from the prior, and replicates of each rod given all the others. The first
# should be broad and yet of the data's size. The second should look like the data.

# %%
idata = posterior.idata
_, axes = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained", sharey=True)
for ax, group in zip(axes, ("prior_predictive", "posterior_predictive"), strict=True):
    samples = idata[group]["u"].isel(chain=0, rod=0, draw=slice(25))
    ax.plot(x, samples.T, color="C0", lw=0.6, alpha=0.6)
    ax.plot(x, idata.observed_data["u"].isel(rod=0), "ko", ms=4, label="the first rod")
    ax.set(xlabel="x", title=group.replace("_", " "))
axes[0].set_ylabel("temperature")
axes[0].legend()
plt.show()

# %% [markdown]
# ArviZ's own plot compares the distribution of all the values. Its name depends on the version.

# %%
if hasattr(az, "plot_ppc"):
    az.plot_ppc(idata, var_names="u", num_pp_samples=30)
else:
    az.plot_ppc_dist(idata, var_names="u", num_samples=30)
plt.show()

# %% [markdown]
# A sharper check is `loo_pit`: the probability below each value, with its whole rod left out. If
# the bands are honest those are uniform. Bands that are too narrow pile them up at both ends.

# %%
_, ax = plt.subplots(figsize=(5, 3), layout="constrained")
ax.hist(posterior.loo_pit().values.ravel(), bins=8, range=(0, 1), density=True)
ax.axhline(1, color="k", lw=1)
ax.set(xlabel="leave-one-rod-out PIT", ylabel="density")
plt.show()

# %% [markdown]
# ## Is the discrepancy needed?
#
# Without it, the residual has to absorb the reaction, as if that were luck. `az.compare` ranks the
# two models by how well each rod is predicted from the others. It warns that some rods move the
# posterior far. That makes the scores a little optimistic, by much less than their gap.

# %%
posteriors = {"with a discrepancy": posterior, "physics alone": infer(discrepancy=False)}
print(posteriors["physics alone"].summary().filter(["mean", "sd", "ess_bulk", "r_hat"]).round(3))
az.compare({name: each.idata for name, each in posteriors.items()})

# %% [markdown]
# ## Predicting
#
# The mean differs from draw to draw, and each draw's operator has learnt what *its* mean leaves
# out. So `loc` is a function, which is given one draw's sites at a time.

# %%
_, axes = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained", sharey=True)
for ax, (name, each) in zip(axes, posteriors.items(), strict=True):
    prediction = each.predict(new, loc=lambda sites: mean_of(sites, new, new_batch))
    lower, upper = prediction.interval(0.9)
    inside = np.mean((lower <= truth) & (truth <= upper))
    error = np.sqrt(np.mean((prediction.mean - truth) ** 2))
    ino.plot.prediction(prediction, truth, ax=ax)
    ax.set_title(f"{name}: error {error:.2f}, coverage {inside:.0%}")
plt.show()
