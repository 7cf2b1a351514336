# %% [markdown]
# # Darcy flow: two dimensions, walls and local kernels
#
# Water is pumped evenly into a square of rock whose permeability has two values, and drains at the
# walls. The input is the permeability and the output the pressure. The grid says that the pressure
# is fixed on the walls.

# %%
import os

import matplotlib.pyplot as plt

import numpyro_ino as ino

QUICK = os.environ.get("INO_QUICK") == "1"
points = 6 if QUICK else 13
rock, pressure, grid = ino.datasets.darcy(90, points)
print(grid)

_, axes = plt.subplots(1, 2, figsize=(7, 2.9), layout="constrained")
for ax, field, title in zip(
    axes, (rock[70], pressure[70]), ("permeability", "pressure"), strict=True
):
    plt.colorbar(ax.pcolormesh(*grid.coordinates, field.T), ax=ax)
    ax.set(title=title, xlabel="x", ylabel="y")
plt.show()

# %% [markdown]
# ## Which prior?
#
# A stationary prior sees the whole input at once, and treats all places alike. The pressure at a
# point depends most on the rock nearby, and on how far off the walls are. That is what the local
# prior describes, with two `LocalConv` windows and the position. `fit` tries each, and keeps the one
# that best predicts held-out training functions. It then tries the pressure's logarithm and the
# square's symmetries, and `decisions` says which paid. `stages=1` saves the time that it would spend
# on trying a learnt step, as nothing evolves here.

# %%
train = slice(12 if QUICK else 70)
posterior = ino.fit(rock[train], pressure[train], grid, method="map", stages=1, progress=False)
posterior

# %% [markdown]
# The local prior is not stationary, so it uses the approximate inducing solver, as the notes say.
# Its windows' radii were inferred, in the grid's units.

# %%
posterior.summary().filter(regex="radius|loo_error", axis=0).round(3)

# %%
prediction = posterior.predict(rock[70:])
print(f"test error: {prediction.relative_error(pressure[70:]).mean():.3f}")
ino.plot.prediction(prediction, pressure[70:])
plt.show()

# %% [markdown]
# The band closes on the walls, where the pressure is known.
#
# ## Another resolution
#
# The same surrogate takes inputs, and gives outputs, on any grid of the same domain.

# %%
fine_rock, fine_pressure, fine_grid = ino.datasets.darcy(90, 2 * points - 1)
fine = posterior.predict(fine_rock[70:], grid=fine_grid)
print(f"test error on {fine_grid.shape}: {fine.relative_error(fine_pressure[70:]).mean():.3f}")
ino.plot.prediction(fine, fine_pressure[70:])
plt.show()
