# %% [markdown]
# # `fit` by hand
#
# `fit` is a short program over public parts. This notebook builds its surrogate from those, gets
# the same predictions, and then swaps one part for its own. The data are 40 runs of Burgers'
# equation, in made-up units: a domain of 365 days, and outputs near 300.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ino as ino

plt.rcParams["figure.constrained_layout.use"] = True
QUICK = os.environ.get("INO_QUICK") == "1"

inputs, outputs, _ = ino.datasets.burgers(140, points=12 if QUICK else 32)
outputs, grid = 300 + 20 * outputs, ino.Grid(inputs.shape[1], length=365.0)
f, u, f_test, u_test = inputs[:40], outputs[:40], inputs[40:], outputs[40:]
options = {"method": "map", "progress": False}

# %% [markdown]
# ## Four steps
#
# Standardise the data, infer under a ready-made prior, restore the units, and calibrate. With a
# `budget`, `infer` takes the same shortcuts as `fit`: here it leaves the empty frequencies out of
# the likelihood.

# %%
units = ino.Standardisation(ino.TrainingData.from_arrays(f, u, grid))


def model(f, u):
    numpyro.sample("u", ino.priors.stationary(f, grid), obs=u)


standard = units.data.inputs, units.data.outputs
inferred = ino.infer(model, *standard, budget=8e9, calibrate=False, **options)
by_hand = ino.calibrate(units.restore(inferred))

fitted = ino.fit(f, u, grid, prior="stationary", **options)
ours, theirs = by_hand.predict(f_test), fitted.predict(f_test)
print(f"largest difference, in bands: {np.max(np.abs(ours.mean - theirs.mean) / theirs.std):.1e}")

# %% [markdown]
# ## A prior of your own
#
# Now a ReLU takes the place of the Erf. `normalized` gives the convolution a variance of 1 on
# these inputs, so that its prior means the same on a domain of any length.


# %%
def with_relu(f, u):
    lengthscale = 365 * numpyro.sample("lengthscale", dist.LogNormal(-2.0, 1.0))
    bias, scale = (numpyro.sample(name, dist.LogNormal(0.0, 2.0)) for name in ("bias", "scale"))
    noise = numpyro.sample("noise", dist.LogUniform(1e-4, 1.0))
    layer = ino.MaternConv(lengthscale, 2.5).normalized(f, grid) + ino.Bias(bias)
    kernel = layer >> ino.ReLU() >> ino.Linear(scale)
    numpyro.sample("u", ino.InfiniteNO(kernel, f, grid, noise=noise), obs=u)


relu = units.restore(ino.infer(with_relu, *standard, budget=8e9, **options))
candidates = {"Erf": by_hand, "ReLU": relu, "their average": ino.average(by_hand, relu)}

# %% [markdown]
# ## Judging without test data
#
# `cross_validate` predicts each training run from the others. It is what `fit` decides by. On the
# left it is set against the errors on the 100 test runs, and on the right are the bands' coverages.

# %%
_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6))
for place, (name, posterior) in enumerate(candidates.items()):
    held_out, test = posterior.cross_validate(), posterior.predict(f_test)
    for shift, colour, error in ((-0.2, "C0", held_out.mean - u), (0.2, "C1", test.mean - u_test)):
        left.bar(place + shift, np.sqrt(np.mean(error**2, 1)).mean(), 0.4, color=colour)
    ino.plot.calibration(test, u_test, label=name, ax=right)
left.set_xticks(range(len(candidates)), list(candidates))
left.set_ylabel("mean error of a run")
left.legend(["held out", "test"])
plt.show()
