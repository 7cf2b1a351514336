# %% [markdown]
# # Choosing a prior
#
# A Gaussian process can predict each training function from all the others, exactly and with no
# refitting. So architectures can be ranked without a test set. This notebook ranks three of your
# own, and then builds a surrogate from the parts of `fit`. The data are 40 noisy runs of Burgers'
# equation.

# %%
import os
import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ino as ino

plt.rcParams["figure.constrained_layout.use"] = True
warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"  # without its file's path
QUICK = os.environ.get("INO_QUICK") == "1"

inputs, clean, grid = ino.datasets.burgers(140, points=12 if QUICK else 32)
outputs = clean + 0.01 * clean.std() * np.random.default_rng(0).normal(size=clean.shape)
f, u, f_test, u_test = inputs[:40], outputs[:40], inputs[40:], outputs[40:]

# %% [markdown]
# ## Three architectures
#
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


options = {"method": "laplace" if QUICK else "nuts", "progress": False}
posteriors = {
    prior.__name__: ino.fit(f, u, grid, prior=prior, **options)
    for prior in (linear, one_mode, matern)
}
for name, posterior in posteriors.items():
    table = posterior.summary().reindex(columns=["r_hat", "ess_bulk"])
    print(f"{name}: R-hat ≤ {table.r_hat.max():.2f}, effective draws ≥ {table.ess_bulk.min():.0f}")

# %% [markdown]
# `idata.log_likelihood` holds each function's density given the others, which is what ArviZ
# compares. The first row is the best. A difference (`elpd_diff`) matters when it is several times
# its standard error (`dse`).

# %%
az.compare({name: posterior.idata for name, posterior in posteriors.items()})

# %% [markdown]
# ArviZ may warn of a high Pareto k̂. Leaving a function out is exact for each draw. What it
# approximates is how the *hyperparameters* would move without that function, and an unusual one can
# move them far. That makes the scores a little optimistic, which matters only where two models are
# within a few standard errors.
#
# ## `fit` by hand
#
# `fit` is a short program over public parts: standardise the data, infer, restore the units, and
# calibrate. Any NumPyro model can stand in the middle. This one has a ReLU, and `normalized` gives
# its convolution a variance of 1 on these inputs.


# %%
def with_relu(f, u):
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(-2.0, 1.0))
    bias, scale = (numpyro.sample(name, dist.LogNormal(0.0, 2.0)) for name in ("bias", "scale"))
    noise = numpyro.sample("noise", dist.LogUniform(1e-4, 1.0))
    layer = ino.MaternConv(lengthscale, 2.5).normalized(f, grid) + ino.Bias(bias)
    kernel = layer >> ino.ReLU() >> ino.Linear(scale)
    numpyro.sample("u", ino.InfiniteNO(kernel, f, grid, noise=noise), obs=u)


units = ino.Standardisation(ino.TrainingData.from_arrays(f, u, grid))
standard = units.data.inputs, units.data.outputs
inferred = ino.infer(with_relu, *standard, method="map", calibrate=False, progress=False)
posteriors["ReLU"] = ino.calibrate(units.restore(inferred))
posteriors["average"] = ino.average(posteriors["matern"], posteriors["ReLU"])

# %% [markdown]
# ## Judging without test data
#
# `cross_validate` predicts each training run from the others, and is what `fit` decides by. On the
# left it is set against the errors on 100 test runs. On the right, even the poor priors have honest
# bands, as those were calibrated in the same way.

# %%
_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6))
for place, (name, posterior) in enumerate(posteriors.items()):
    held_out, test = posterior.cross_validate(), posterior.predict(f_test)
    left.bar(place - 0.2, held_out.relative_error(u).mean(), 0.4, color="0.65")
    left.bar(place + 0.2, test.relative_error(u_test).mean(), 0.4, color="0.25")
    ino.plot.calibration(test, u_test, label=name, ax=right)
left.set_xticks(range(len(posteriors)), list(posteriors))
left.set_ylabel("mean relative error")
left.legend(["held out", "test"])
plt.show()
