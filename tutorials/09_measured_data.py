# %% [markdown]
# # Measured data
#
# A simulator's output is determined by its input. A measurement's is not: each weather station,
# patient or specimen has quirks of its own. This notebook learns a year's rainfall from its
# temperatures, at simulated stations, and shows why the model needs a `Residual` for those quirks.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import xarray

import numpyro_ino as ino

numpyro.enable_x64()
QUICK = os.environ.get("INO_QUICK") == "1"
TRAINING, STATIONS, POINTS = 35, 135, 12 if QUICK else 24

rng = np.random.default_rng(0)
day = (np.arange(POINTS) + 0.5) * 365 / POINTS


def smooth_curves(size):
    """One random periodic curve for each station."""
    waves = np.arange(5)[:, None]
    basis = np.exp(2j * np.pi * waves * day / 365) / (1 + waves) ** 1.5
    return size * (rng.uniform(-1, 1, (STATIONS, 5, 2)) @ [1, 1j] @ basis).real


# Warm stations are wetter all year, and those with strong seasons get their rain in summer.
summer = -np.cos(2 * np.pi * day / 365)
temperature = 8 + 12 * summer + smooth_curves(8)
warmth, seasons = (np.mean(temperature * w, 1, keepdims=True) for w in (1, 2 * summer))
explained = 60 + 12 * np.tanh((warmth - 8) / 6) + (10 + 4 * (seasons - 12)) * summer
rainfall = explained + smooth_curves(5) + rng.normal(size=temperature.shape)

coordinates = {"station": [f"S{k}" for k in range(STATIONS)], "day": day}
temperature = xarray.DataArray(temperature, coordinates, name="temperature (°C)")
rainfall = xarray.DataArray(rainfall, coordinates, name="rainfall (mm)")

_, axes = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
for curves, ax in zip((temperature, rainfall), axes, strict=True):
    curves[:12].plot.line(x="day", add_legend=False, ax=ax, lw=1)
plt.show()

# %% [markdown]
# ## One call
#
# Given DataArrays, `fit` can read the grid from their coordinates, and then takes its boundaries to
# be open. A year wraps round, so here we give it the grid. `posterior.decisions` lists each
# candidate's error on held-out stations.

# %%
year = ino.Grid.from_coordinates(day, boundary="periodic")
options = {"prior": "residual", "method": "map"} if QUICK else {}
posterior = ino.fit(temperature[:TRAINING], rainfall[:TRAINING], year, progress=False, **options)
print(posterior)
posterior.summary().round(3)

# %% [markdown]
# A prediction keeps the data's names and coordinates. With `include_noise=False` it leaves out the
# residual and the noise, and is of the part that temperature explains. That takes a prior that has
# a residual, so for the second panel we name one.

# %%
new, truth = temperature[TRAINING:], rainfall[TRAINING:]
prediction = posterior.predict(new)

_, axes = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained", sharey=True)
ino.plot.prediction(prediction, truth, ax=axes[0]).set_title("A new station's measurements")
options = {"prior": "pooled", "method": "map", "progress": False}
pooled = ino.fit(temperature[:TRAINING], rainfall[:TRAINING], year, **options)
quiet = pooled.predict(new, include_noise=False)
ino.plot.prediction(quiet, explained[TRAINING:], ax=axes[1]).set_title("What temperature explains")
plt.show()
prediction.to_xarray().sel(station="S40").isel(day=slice(3)).to_dataframe().round(1)

# %% [markdown]
# ## Why a residual matters
#
# White noise averages out over a year, and a station's own offset does not. So a model with white
# noise alone is far too sure of the annual mean, even where its band for each day looks right. To
# see that, compare two priors with calibration switched off: `"position"` has no residual, and
# `"pooled"` has one. `project` gives the distribution of any linear functional.

# %%
annual_mean = np.full((1, POINTS), 1 / POINTS)
_, axes = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained", sharex=True, sharey=True)
for prior, ax in zip(("position", "pooled"), axes, strict=True):
    options = {"prior": prior, "method": "map", "calibrate": False, "progress": False}
    fitted = ino.fit(temperature[:TRAINING], rainfall[:TRAINING], year, **options)
    means = fitted.predict(new).project(annual_mean)
    centre, half_width = means.mean[:, 0], 1.645 * np.sqrt(means.variance[:, 0])
    actual = truth.mean("day").values
    inside = np.mean(np.abs(actual - centre) < half_width)
    ax.errorbar(actual, centre, half_width, fmt=".", lw=0.6)
    ax.axline((60, 60), slope=1, color="0.6")
    ax.set(xlabel="true annual mean", title=f"{prior}: {inside:.0%} inside their 90% intervals")
axes[0].set_ylabel("predicted annual mean")
plt.show()

# %% [markdown]
# ## From a curve to a number
#
# The outputs need not lie on the inputs' domain. With `grid=None` they are scalars: here, the
# rainfall of the first half of the year.

# %%
first_half = rainfall.sel(day=slice(0, 182)).mean("day").rename("rainfall to July (mm)")
options = {"input_grid": year, "method": "map", "progress": False}
scalar = ino.fit(temperature[:TRAINING], first_half[:TRAINING], None, **options)
ino.plot.prediction(scalar.predict(new), first_half[TRAINING:])
plt.show()
scalar
