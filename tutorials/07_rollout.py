# %% [markdown]
# # A rollout, with its band
#
# Learn one time step, and apply it again and again. Each step's error is carried into the next,
# and the band must carry it too. The data are eight trajectories of Burgers' equation,
# cut into pairs of consecutive states.

# %%
import os

import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_ino as ino

QUICK = os.environ.get("INO_QUICK") == "1"
STEPS = 4 if QUICK else 10
initial, later, grid = ino.datasets.burgers(38, points=32, time=0.05 * np.arange(1, STEPS + 1))
states = np.concatenate([initial[:, None], np.moveaxis(later, -1, 1)], axis=1)
train, test = states[:8], states[8:]
before, after = train[:, :-1].reshape(-1, 32), train[:, 1:].reshape(-1, 32)

# %% [markdown]
# A state is easily predicted from its neighbours in time, which would make the bands far too
# narrow. `groups` marks each trajectory, so that `fit` holds out whole ones.

# %%
trajectory = np.repeat(np.arange(8), STEPS)
posterior = ino.fit(
    before, after, grid, groups=trajectory, method="map", prior="stationary", progress=False
)
paths = posterior.rollout(test[:, 0], STEPS, key=jax.random.key(0), count=100)
paths.shape

# %% [markdown]
# Each path is one operator from the posterior: if it errs one way at the first step, it tends to
# err the same way at the next, as the surrogate's real errors do. Here viscosity also damps them, so
# that error and band both shrink in the end.

# %%
truth, (x,) = test[:, 1:], grid.coordinates
lower, upper = np.quantile(paths, [0.05, 0.95], axis=0)
errors = np.sqrt(np.mean((paths.mean(0) - truth) ** 2, axis=2))
shown, steps = np.argsort(errors[:, -1])[-5], np.arange(1, STEPS + 1)

_, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
for step in (0, STEPS // 2 - 1, STEPS - 1):
    left.fill_between(
        x, lower[shown, step], upper[shown, step], alpha=0.5, label=f"step {step + 1}"
    )
    left.plot(x, truth[shown, step], "k--", lw=0.8)
left.set(xlabel="x", title="A hard test case: 90% bands, and the truth")
left.legend()
middle.plot(steps, errors.mean(0), "o-", label="actual error")
middle.plot(steps, np.sqrt(paths.var(0).mean(2)).mean(0), "s-", label="spread of the paths")
middle.set(xlabel="step", ylim=(0, None), title="Root mean square")
middle.legend()
right.plot(steps, ((lower <= truth) & (truth <= upper)).mean((0, 2)), "o-")
right.axhline(0.9, color="0.6")
right.set(xlabel="step", ylim=(0, 1), title="Share inside the 90% band")
plt.show()
