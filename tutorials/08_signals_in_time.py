# %% [markdown]
# # Signals in time
#
# A force shakes a structure. Both are signals, and the motion cannot depend on a later force. Here
# the structure is an oscillator that yields when it is shaken hard.

# %%
import os

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ino as ino

numpyro.enable_x64()
QUICK = os.environ.get("INO_QUICK") == "1"

# %% [markdown]
# ## An impulse response
#
# Shaken gently, it is nearly linear. `CausalConv` alone is then the model: a random filter of the past,
# whose memory, lengthscale and ν are inferred by NUTS. We have two short, noisy runs.

# %%
force, motion, time = ino.datasets.hysteresis(2, 150, force=0.02, noise=0.01)
force, motion = force / 0.02, motion / 0.02


def model(force, motion):
    memory = numpyro.sample("memory", dist.LogNormal(0, 1))
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(-1, 1))
    nu = numpyro.sample("nu", dist.LogNormal(1, 0.5))
    variance = numpyro.sample("variance", dist.LogNormal(3, 2))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    kernel = ino.CausalConv(memory, lengthscale, nu, variance)
    numpyro.sample("motion", ino.InfiniteNO(kernel, force, time, noise=noise), obs=motion)


posterior = ino.infer(
    model, force, motion, method="map" if QUICK else "nuts", calibrate=False, progress=False
)
None if QUICK else az.summary(posterior.idata, var_names=["memory", "lengthscale", "nu", "noise"])

# %% [markdown]
# The impulse response is the prediction for a force that lasts one step. The data lack high
# frequencies, so there the prior's smoothness fills in. Beside it is that of the equation for small
# motions: a period of 1, and 5% of the critical damping.

# %%
(t,) = time.coordinates
step, omega = t[1] - t[0], 2 * np.pi * np.sqrt(1 - 0.05**2)
response = posterior.predict(np.eye(len(t))[:1] / step, include_noise=False)
exact = (2 * np.pi) ** 2 / omega * np.exp(-0.1 * np.pi * t) * np.sin(omega * t)
lower, upper = response.interval(0.9)

_, ax = plt.subplots(figsize=(8, 3.5), layout="constrained")
ax.fill_between(t, lower[0], upper[0], alpha=0.3, label="90% band")
ax.plot(t, response.mean[0], label="mean")
ax.plot(t, exact, "k--", lw=1, label="equation")
ax.set(xlabel="time since the impulse", ylabel="displacement", title="The impulse response")
ax.legend()
plt.show()

# %% [markdown]
# ## Feedback, from one long record
#
# Shaken hard, the structure yields, and what it does next depends on where it has been. `fit` takes
# one record as it is, and holds it out in stretches. With `causal=True` it tries a linear filter, and
# an operator that also reads its own past outputs.

# %%
force, motion, time = ino.datasets.hysteresis(2, 600 if QUICK else 6000, seed=1)
options = {"prior": "causal_filter", "method": "map"} if QUICK else {}
surrogate = ino.fit(force[:1], motion[:1], time, causal=True, progress=False, **options)
surrogate.decisions.dropna(subset="error")[["name", "error", "kept"]]

# %% [markdown]
# A new record may have any length. From the force alone, the surrogate runs on its own outputs. With
# `known=`, it starts from the motion that has been measured so far, and forecasts the rest.

# %%
new, truth, t = force[1:, :300], motion[1:, :300], time.coordinates[0][:300]
whole = surrogate.predict(new)
forecast = surrogate.predict(new, known=np.where(t < 7.5, truth, np.nan))

_, axes = plt.subplots(3, sharex=True, figsize=(8, 7), layout="constrained")
axes[0].plot(t, truth[0], "k.", ms=3, label="measured")
axes[0].plot(t, whole.mean[0], label="predicted from the force")
axes[0].set(ylabel="displacement", title="A new record")
titles = "From the force alone", "With the motion known up to t = 7.5"
for ax, title, prediction in zip(axes[1:], titles, (whole, forecast), strict=True):
    mean, (lower, upper) = prediction.mean[0], prediction.interval(0.9)
    ax.fill_between(t, lower[0] - mean, upper[0] - mean, alpha=0.3, label="90% band")
    ax.plot(t, truth[0] - mean, "k.", ms=3, label="error")
    ax.set(ylabel="less the mean", title=title)
axes[0].margins(y=0.3)
axes[0].legend(loc="upper center", ncols=2)
axes[2].legend(loc="lower left")
axes[2].set(xlabel="time")
plt.show()

# %% [markdown]
# One record cannot tell `fit` that every record starts from rest. So the first bands allow for any
# earlier motion, and narrow as that dies away. Known outputs remove the doubt. Mind the scales.
