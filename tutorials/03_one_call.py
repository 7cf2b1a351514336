# %% [markdown]
# # A surrogate in one call
#
# `ino.fit` takes arrays in any units, and returns a surrogate with calibrated error bars. Here it
# learns Burgers' equation from 60 runs, measured with 2% noise and with some values lost. `stages=1` keeps
# it a Gaussian process throughout: a later notebook adds [a learnt step](07_steps_and_rollouts.ipynb).

# %%
import os
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_ino as ino

plt.rcParams["figure.constrained_layout.use"] = True
QUICK = os.environ.get("INO_QUICK") == "1"

inputs, clean, grid = ino.datasets.burgers(160, points=12 if QUICK else 32)
rng = np.random.default_rng(0)
measured = clean + 0.02 * clean.std() * rng.normal(size=clean.shape)
training = np.where(rng.random((60, *grid.shape)) < 0.03, np.nan, measured[:60])

method = "map" if QUICK else "nuts"
posterior = ino.fit(inputs[:60], training, grid, method=method, stages=1, progress=False)
posterior

# %% [markdown]
# `decisions` lists all that was tried, with its error on held-out runs.

# %%
posterior.decisions

# %% [markdown]
# The summary has the hyperparameters, and `loo_error`: the
# relative error on each training function when predicted from the others. The noise is in the
# outputs' units.

# %%
print(f"true noise: {0.02 * clean.std():.4f}")
posterior.summary().round(4)

# %% [markdown]
# ## Predictions
#
# A prediction is a distribution over whole functions, so its samples are smooth curves. With
# `include_noise=False` it is of the simulator's own output.

# %%
prediction = posterior.predict(inputs[60:], include_noise=False)
errors = prediction.relative_error(clean[60:])
worst, widths = errors.argmax(), prediction.std.mean(1) / clean[60:].std(1)

_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6))
ino.plot.prediction(prediction, clean[60:], index=worst, ax=left)
samples = posterior.predict(inputs[60 + worst], include_noise=False).sample(jax.random.key(0), (4,))
left.plot(grid.coordinates[0], samples.T, color="C1", lw=0.6)
left.set_title("The worst test function, with four samples")
right.loglog(widths, errors, ".")
right.set(xlabel="predicted relative error", ylabel="actual", title="Wide bands mark large errors")
right.set_xlim(right.get_ylim())
plt.show()

# %% [markdown]
# ## Calibration
#
# No model is exactly right, so `fit` rescales the bands by the errors on held-out functions, and
# widens them where the prediction is steep. `calibrate=False` gives the model's own. On the right
# is what the convolution learnt: how much of each frequency of the input matters.

# %%
print(posterior.calibration)
_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6))
for calibrate, label in ((False, "the model's own"), (True, "calibrated")):
    bands = posterior.predict(inputs[60:], calibrate=calibrate)
    ino.plot.calibration(bands, measured[60:], label=label, ax=left)
ino.plot.spectrum(posterior, ax=right)
plt.show()

# %% [markdown]
# ## Saving
#
# One netCDF file holds the data and the draws, and no code. The log likelihood is for those who
# open it with ArviZ alone, and saving is quicker without it.

# %%
with tempfile.TemporaryDirectory() as folder:
    posterior.save(Path(folder, "burgers.nc"), log_likelihood=False)
    loaded = ino.load(Path(folder, "burgers.nc"))
np.allclose(loaded.predict(inputs[60:], include_noise=False).mean, prediction.mean)
