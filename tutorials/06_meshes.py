# %% [markdown]
# # Meshes: the infinite graph neural operator
#
# A reacting field separates into two phases on a plate with three holes. The simulator uses finite
# elements, so each run is one value for each node of a mesh of triangles. A `Mesh` goes wherever a
# `Grid` goes. For your own, use `ino.Mesh(points, cells)` or `ino.Mesh.from_file("plate.msh")`.

# %%
import os
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import numpyro_ino as ino

QUICK = os.environ.get("INO_QUICK") == "1"
nodes, runs = (60, 8) if QUICK else (300, 40)
start, end, mesh = ino.datasets.mesh_reaction_diffusion(runs + 20, nodes, diffusivity=2e-3)
print(mesh)

_, axes = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
axes[0].triplot(*mesh.points.T, mesh.cells, lw=0.5)
for ax, field in zip(axes[1:], (start[runs], end[runs]), strict=True):
    plt.colorbar(ax.tripcolor(*mesh.points.T, mesh.cells, field, shading="gouraud"), ax=ax)
for ax, title in zip(axes, ("mesh", "input", "output"), strict=True):
    ax.set(title=title, aspect="equal")
plt.show()

# %% [markdown]
# ## What the layers see
#
# A mesh has no shifts, and so no Fourier layers. `GraphConv` diffuses its input along the mesh, and
# goes round the holes. `LocalConv` puts a random filter under a window in space, so it also knows
# directions. `MaternIntegral` sees the whole input. Here is one draw of each, for a single spike.

# %%
spike = np.eye(mesh.size)[np.linalg.norm(mesh.points - (0.5, 0.45), axis=1).argmin()]
layers = ino.GraphConv(0.12), ino.LocalConv(0.12, 0.08, 2.5), ino.MaternIntegral(0.3, 2.5)
_, axes = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
for ax, layer in zip(axes, layers, strict=True):
    ino.plot.prior_draws(layer, spike / mesh.weights, mesh, count=1, ax=ax)
    ax.set_title(type(layer).__name__)
plt.show()

# %% [markdown]
# ## A surrogate
#
# Left alone, `fit` compares global priors with local ones on held-out runs. A short reaction is
# plainly local, so we save that time and name the prior. The window's radius is inferred.

# %%
posterior = ino.fit(start[:runs], end[:runs], mesh, prior="local", method="map", progress=False)
posterior.summary().filter(regex="radius|loo_error", axis=0).round(3)

# %%
prediction = posterior.predict(start[runs:])
lower, upper = prediction.interval(0.9)
print(f"test error: {prediction.relative_error(end[runs:]).mean():.3f}")
print(f"inside the 90% bands: {np.mean((lower <= end[runs:]) & (end[runs:] <= upper)):.0%}")
ino.plot.prediction(prediction, end[runs:])
plt.show()

# %% [markdown]
# The bands are widest on the fronts between the phases, and so are the errors.
#
# ## Other points
#
# `Mesh(points)` asks for the outputs anywhere in the domain, here along a line below the holes.
# Another mesh of the plate works in the same way, and may carry the inputs too.

# %%
line = ino.Mesh(np.c_[np.linspace(0, 1, 100), np.full(100, 0.1)])
along = posterior.predict(start[runs], grid=line).to_xarray()
_, ax = plt.subplots(figsize=(6, 3), layout="constrained")
ax.plot(along.x, along["mean"], label="mean")
ax.fill_between(along.x, along.lower, along.upper, alpha=0.3, lw=0, label="90% band")
ax.plot(along.x, mesh.interpolate(end[runs:], line)[0], "k--", lw=1, label="truth")
ax.set(xlabel="x", ylabel="output at y = 0.1")
ax.legend()
plt.show()

# %% [markdown]
# ## Files
#
# A saved posterior holds its mesh. Predictions can be written for ParaView.

# %%
with tempfile.TemporaryDirectory() as folder:
    posterior.save(Path(folder, "plate.nc"))
    loaded = ino.load(Path(folder, "plate.nc"))
    loaded.predict(start[runs]).to_vtk(Path(folder, "plate.vtu"))
    print(loaded.grid, sorted(path.name for path in Path(folder).iterdir()))
