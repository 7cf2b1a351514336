# %% [markdown]
# # Steps and rollouts
#
# The Kuramoto–Sivashinsky equation is chaotic. Each run here is a state, and that state five time
# units later. The map between them is strongly nonlinear, but the equation behind it is short.

# %%
import os

import jax
import matplotlib.pyplot as plt
import numpy as np

import numpyro_ino as ino

QUICK = os.environ.get("INO_QUICK") == "1"
TIMES = 5.0 * np.arange(1, 13)
before, later, grid = ino.datasets.kuramoto_sivashinsky(160, 64, length=44.0, time=TIMES)
after, train, test = later[..., 0], slice(12 if QUICK else 60), slice(60, None)

# %% [markdown]
# ## Learn the step, not the jump
#
# `fit` is told nothing of that. It tries a learnt step because inputs and outputs share a grid, and
# keeps it because it predicts held-out runs better.

# %%
options = {"method": "map", "progress": False}
surrogate = ino.fit(
    before[train], after[train], grid, effort="quick" if QUICK else "normal", **options
)
surrogate.decisions.dropna(subset="error")[["name", "error", "kept"]]

# %% [markdown]
# The step is finite, and gives the mean. An infinite operator gives the bands, from the step's errors
# on runs that it has not seen. Beside it is a Gaussian process that learns the whole jump.

# %%
jump = ino.fit(before[train], after[train], grid, prior="stationary", **options)
(x,), truth = grid.coordinates, after[test]
_, axes = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
axes[0].plot(x, before[test][0], color="0.7", label="input")
axes[0].plot(x, truth[0], "k", label="output")
axes[0].set(xlabel="x", title="A test run")
axes[0].legend()
for ax, name, posterior in zip(axes[1:], ("jump", "step"), (jump, surrogate), strict=True):
    prediction = posterior.predict(before[test])
    mean, (lower, upper) = prediction.mean, prediction.interval(0.9)
    covered = np.mean((lower <= truth) & (truth <= upper))
    ax.fill_between(x, (lower - mean)[0], (upper - mean)[0], alpha=0.3, label="90% band")
    ax.plot(x, (truth - mean)[0], "k", label="error")
    ax.set(xlabel="x", title=f"The {name}: its bands cover {covered:.0%} of all test values")
axes[1].legend()
plt.show()

# %% [markdown]
# Mind the two vertical scales.
#
# ## The operator on its own
#
# `EvolutionNO` has learnt a right-hand side, so it can run for any time. Here it is trained on jumps of
# five time units, and then run for sixty. Chaos makes its error grow, as it would any solver's.

# %%
operator = ino.EvolutionNO(grid, 1, key=jax.random.key(0))
operator = operator.fit(before[train], after[train], rounds=1 if QUICK else 14, progress=False)
states = [before[test]]
for _ in range(4 * len(TIMES)):
    states.append(np.asarray(operator(states[-1], time=0.25)))
states = np.stack(states, -1)
errors = np.linalg.norm(states[..., 4::4] - later[test], axis=1) / np.linalg.norm(
    later[test], axis=1
)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
image = left.pcolormesh(np.linspace(0, TIMES[-1], states.shape[-1]), x, states[0], cmap="RdBu_r")
left.set(xlabel="time", ylabel="x", title="The learnt equation, from a test state")
figure.colorbar(image, label="u")
right.fill_between(TIMES, *np.quantile(errors, [0.1, 0.9], 0), alpha=0.3, label="80% of the runs")
right.semilogy(TIMES, np.median(errors, 0), "o-", label="median")
right.set(xlabel="time", title="Relative error")
right.legend()
plt.show()

# %% [markdown]
# ## A rollout, with its band
#
# When a surrogate is applied again and again, each step's error is carried into the next, and the
# band must carry it too. `rollout` does that for any surrogate. Here is a plain Gaussian process, on
# eight trajectories of Burgers' equation that are cut into pairs of consecutive states.

# %%
STEPS = 4 if QUICK else 10
initial, later, grid = ino.datasets.burgers(38, points=32, time=0.05 * np.arange(1, STEPS + 1))
states = np.concatenate([initial[:, None], np.moveaxis(later, -1, 1)], axis=1)
seen, unseen = states[:8], states[8:]
before, after = seen[:, :-1].reshape(-1, 32), seen[:, 1:].reshape(-1, 32)

# %% [markdown]
# A state is easily predicted from its neighbours in time, which would make the bands far too
# narrow. `groups` marks each trajectory, so that `fit` holds out whole ones.

# %%
trajectory = np.repeat(np.arange(8), STEPS)
posterior = ino.fit(
    before, after, grid, groups=trajectory, method="map", prior="stationary", progress=False
)
paths = posterior.rollout(unseen[:, 0], STEPS, key=jax.random.key(0), count=100)
paths.shape

# %% [markdown]
# Each path is one operator from the posterior: if it errs one way at the first step, it tends to
# err the same way at the next, as the surrogate's real errors do. Here viscosity also damps them, so
# that error and band both shrink in the end.

# %%
truth, (x,) = unseen[:, 1:], grid.coordinates
lower, upper = np.quantile(paths, [0.05, 0.95], axis=0)
errors = np.sqrt(np.mean((paths.mean(0) - truth) ** 2, axis=2))
shown, steps = np.argsort(errors[:, -1])[-5], np.arange(1, STEPS + 1)

_, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
for step in (0, STEPS // 2 - 1, STEPS - 1):
    left.fill_between(
        x, lower[shown, step], upper[shown, step], alpha=0.5, label=f"step {step + 1}"
    )
    left.plot(x, truth[shown, step], "k--", lw=0.8)
left.set(xlabel="x", title="A hard case: 90% bands, and the truth")
left.legend()
middle.plot(steps, errors.mean(0), "o-", label="actual error")
middle.plot(steps, np.sqrt(paths.var(0).mean(2)).mean(0), "s-", label="spread of the paths")
middle.set(xlabel="step", ylim=(0, None), title="Root mean square")
middle.legend()
right.plot(steps, ((lower <= truth) & (truth <= upper)).mean((0, 2)), "o-")
right.axhline(0.9, color="0.6")
right.set(xlabel="step", ylim=(0, 1), title="Share inside the 90% band")
plt.show()
