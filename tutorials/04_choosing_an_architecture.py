# %% [markdown]
# # Choosing an architecture
#
# A Gaussian process can predict each training function from all the others, exactly and with no
# refitting. `idata.log_likelihood` holds those densities, so ArviZ can rank architectures without
# a test set. Here are three, on 40 noisy runs of Burgers' equation.

# %%
import os
import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ino as ino

# ArviZ warns of high Pareto k̂, which the last section explains.
warnings.filterwarnings("ignore", "Estimated shape parameter")
QUICK = os.environ.get("INO_QUICK") == "1"
inputs, clean, grid = ino.datasets.burgers(140, points=12 if QUICK else 32)
outputs = clean + 0.01 * clean.std() * np.random.default_rng(0).normal(size=clean.shape)

# %% [markdown]
# For `fit`, a prior is a function that samples hyperparameters and returns a kernel. The data will
# be standardised, and `fit` adds the noise.


# %%
def linear():
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(-2.0, 1.0))
    variance = numpyro.sample("variance", dist.LogNormal(1.0, 2.0))
    return ino.MaternConv(lengthscale, 1.5, variance) + ino.Bias(0.3)


def one_mode():
    variance = numpyro.sample("variance", dist.LogNormal(0.0, 2.0))
    scale = numpyro.sample("scale", dist.LogNormal(0.0, 2.0))
    return ino.FourierConv(1, variance) + ino.Bias(0.3) >> ino.Erf() >> ino.Linear(scale)


def matern():
    return linear() >> ino.Erf() >> ino.Linear(numpyro.sample("scale", dist.LogNormal(0.0, 2.0)))


options = {"method": "laplace", "progress": False} if QUICK else {"progress": False}
posteriors = {
    prior.__name__: ino.fit(inputs[:40], outputs[:40], grid, prior=prior, **options)
    for prior in (linear, one_mode, matern)
}
comparison = az.compare({name: posterior.idata for name, posterior in posteriors.items()})
comparison

# %% [markdown]
# The first row is the best. A difference in the expected log density (`elpd_diff`) matters when it
# is several times its standard error (`dse`). The test errors, which the comparison never saw,
# fall in the same order.

# %%
_, ax = plt.subplots(figsize=(6, 3.4), layout="constrained")
for name, posterior in posteriors.items():
    error = posterior.predict(inputs[40:]).relative_error(clean[40:]).mean()
    ax.semilogy(abs(comparison.loc[name, "elpd_diff"]), error, "o", label=name)
ax.set(xlabel="log density lost to the best", ylabel="test error")
ax.legend()
plt.show()

# %% [markdown]
# ## About high Pareto k̂
#
# Leaving a function out is exact for each draw. What ArviZ approximates, by importance sampling, is
# how the *hyperparameters* would move without that function. One function is dozens of values, and
# an unusual one can move them far, so a few high k̂ are to be expected. They mark the functions
# that taught the model most. They make the expected log density a little optimistic, which matters
# only where two models are within a few standard errors.

# %%
pareto_k = np.asarray(az.loo(posteriors["matern"].idata, pointwise=True).pareto_k)
print(
    f"{np.sum(pareto_k > 0.7)} of 40 functions have k̂ above 0.7; the largest is {pareto_k.max():.2f}"
)
