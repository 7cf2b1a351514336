# %% [markdown]
# # Your own model
#
# `InfiniteNO` is a NumPyro distribution over the output functions, given the input functions. This
# notebook puts priors on its hyperparameters, runs NUTS, reads the diagnostics, and then does it
# all badly on purpose. The data are 50 runs of Burgers' equation, scaled to be of order one.

# %%
import os

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive

import numpyro_ino as ino

numpyro.enable_x64()
plt.rcParams["figure.constrained_layout.use"] = True
QUICK = os.environ.get("INO_QUICK") == "1"

inputs, outputs, grid = ino.datasets.burgers(80, points=12 if QUICK else 32)
inputs, outputs = inputs / inputs[:50].std(), outputs / outputs[:50].std()
f, u, f_test, u_test = inputs[:50], outputs[:50], inputs[50:], outputs[50:]

# %% [markdown]
# ## The model and its priors
#
# The kernel reads like the network: a convolution and a bias, an activation, a linear layer. The
# lengthscale is in the grid's units, where the domain has length 1. A simulator has no noise, but
# the model needs some, or its covariance turns singular: so the noise's prior has a floor. All the
# functions are one event, and there is no plate.


# %%
def model(f, u=None):
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(-2.0, 1.0))
    nu = numpyro.sample("nu", dist.LogNormal(0.5, 1.0))
    variance = numpyro.sample("variance", dist.LogNormal(1.0, 2.0))
    scale = numpyro.sample("scale", dist.LogNormal(0.0, 2.0))
    noise = numpyro.sample("noise", dist.LogUniform(1e-4, 1.0))
    layer = ino.MaternConv(lengthscale, nu, variance) + ino.Bias(0.1)
    kernel = layer >> ino.Erf() >> ino.Linear(scale)
    numpyro.sample("u", ino.InfiniteNO(kernel, f, grid, noise=noise), obs=u)


draws = Predictive(model, num_samples=8)(jax.random.key(0), f[:1])["u"][:, 0]
_, ax = plt.subplots(figsize=(6, 3.4))
ax.plot(grid.coordinates[0], draws.T, color="C0", alpha=0.5)
ax.plot(grid.coordinates[0], u[0], "k", label="the simulator's output")
ax.set(xlabel="x", title="Outputs for one input, drawn from the prior")
ax.legend()
plt.show()

# %% [markdown]
# ## NUTS
#
# With thousands of observed values the posterior is narrow and correlated. `infer` finds its mode,
# tunes NUTS there, and runs until the chains have converged.

# %%
posterior = ino.infer(model, f, u, num_samples=50 if QUICK else 300, progress=False)
print("divergences:", int(posterior.idata.sample_stats["diverging"].sum()))
az.summary(posterior.idata, round_to=4)

# %% [markdown]
# A good run has no divergences, `r_hat` near 1, an `ess_bulk` in the hundreds, and chains whose
# traces cannot be told apart.

# %%
az.plot_trace(posterior.idata, var_names=["lengthscale", "nu", "variance"])
plt.show()

# %% [markdown]
# ## Predictions
#
# A prediction mixes over the draws. Here is the test function with the largest error, and how
# often the bands hold the truth. The model's own are too narrow, although the sampler did its job:
# the empty high frequencies of noise-free outputs have pushed ν up and the noise down to its floor.
# Good diagnostics say that the posterior was sampled, not that the model is right. So by default
# the bands are calibrated, on the errors with which each training function is predicted from the
# others.

# %%
prediction = posterior.predict(f_test)
errors = prediction.relative_error(u_test)
print(f"mean relative error: {errors.mean():.3f}")
_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), width_ratios=(3, 2))
ino.plot.prediction(prediction, u_test, index=errors.argmax(), ax=left)
ino.plot.calibration(prediction, u_test, label="calibrated", ax=right)
own = posterior.predict(f_test, calibrate=False)
ino.plot.calibration(own, u_test, label="the model's own", ax=right)
plt.show()

# %% [markdown]
# ## What a bad run looks like
#
# Now plain NUTS, from random starts, with a warm-up far too short to learn the posterior's shape
# and its trees cut short.

# %%
options = {"num_chains": 2, "chain_method": "sequential", "progress_bar": False}
bad = MCMC(
    NUTS(model, max_tree_depth=3), num_warmup=10, num_samples=20 if QUICK else 100, **options
)
bad.run(jax.random.key(0), f, u)
bad_idata = ino.Posterior.from_mcmc(bad, f, u).idata
print("divergences:", int(bad_idata.sample_stats["diverging"].sum()))
az.plot_trace(bad_idata, var_names=["lengthscale", "nu", "variance"])
plt.show()
az.summary(bad_idata, round_to=4)

# %% [markdown]
# The chains drift or stick, each in its own place: `r_hat` is far above 1, and the effective sample
# size is a handful. Trust no interval from such a run.
#
# | Symptom | Usual cause | Remedy |
# |---|---|---|
# | High `r_hat`, low ESS | The mass matrix was not learnt | `infer`, `warm_nuts`, or a long warm-up with `dense_mass=True` |
# | Every draw diverges, and the noise heads for 0 | A singular covariance | A floor under the noise, and data of order one |
# | A few divergences | A parameter rests on a bound | `target_accept_prob=0.98` |
# | A warning of a rival optimum | Two explanations of the data | Tighter priors, or one run for each |
