# %% [markdown]
# # Repeated visits, and an effect surface
#
# Each of some patients is scanned three times. A scan gives two profiles along a nerve tract: one
# is the predictor, and the other the response. Half of the patients are treated. We ask what the
# treatment does, which part of the predictor matters, and what a patient's next visit will show.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ino as ino

numpyro.enable_x64()
QUICK = os.environ.get("INO_QUICK") == "1"
PATIENTS, POINTS, METHOD = (8, 6, "map") if QUICK else (24, 16, "nuts")

rng, grid = np.random.default_rng(0), ino.Grid(POINTS, length=1.0, boundary="open")
(x,) = grid.coordinates


def curves(count, size, decay=1.0):
    """Random sums of cosines."""
    frequencies = np.arange(7)[:, None]
    waves = np.cos(np.pi * frequencies * x) / (1 + frequencies) ** decay
    return size * rng.normal(size=(count, 7)) @ waves


# The truth: the treatment does nothing, and the predictor near 0.7 raises the response near 0.3.
surface = 6 * np.outer(np.exp(-(((x - 0.3) / 0.25) ** 2)), np.exp(-(((x - 0.7) / 0.25) ** 2)))
patient = np.tile(np.arange(PATIENTS), 4)
treated = patient % 2 * 1.0
predictor = curves(len(patient), 0.7, 0.5)
response = predictor * grid.weights @ surface.T + curves(PATIENTS, 0.5)[patient]
response += curves(len(patient), 0.1) + 0.05 * rng.normal(size=response.shape)

past, future = slice(3 * PATIENTS), slice(3 * PATIENTS, None)

# %% [markdown]
# ## The model
#
# A last `MaternIntegral` on the inputs is a linear operator with a smooth coefficient surface.
# `Scale` picks a channel for each branch: the predictor, and then the treatment, which comes in as
# a parameter. One residual belongs to each visit. The other has `groups`, so that a patient's
# visits share it.


# %%
def positive(name, median, spread=1.0):
    return numpyro.sample(name, dist.LogNormal(np.log(median), spread))


def model(f, treated, patient, u, by_patient=True):
    length = positive("lengthscale", 0.3, 0.5)
    linear = ino.MaternIntegral(length, 2.5, positive("surface", 1.0, 1.5))
    treatment = ino.MaternIntegral(length, 2.5, positive("treatment", 0.3), 100.0, np.inf)
    kernel = (ino.Scale([1.0, 0.0]) >> linear) + (ino.Scale([0.0, 1.0]) >> treatment)

    own_length = positive("residual_lengthscale", 0.3, 0.5)
    residual = ino.Residual(own_length, 2.5, positive("visit", 0.1))
    if by_patient:
        residual += ino.Residual(own_length, 2.5, positive("patient", 0.1), groups=patient)
    options = {"parameters": treated - 0.5, "residual": residual, "noise": positive("noise", 0.1)}
    numpyro.sample("response", ino.InfiniteNO(kernel, f, grid, **options), obs=u)


data = predictor[past], treated[past], patient[past], response[past]
posterior = ino.infer(model, *data, groups=patient[past], method=METHOD, progress=False)
posterior.summary().round(3)

# %% [markdown]
# ## What does the treatment do?
#
# Predict the same input with and without it, and take the difference with `contrast`. The two
# predictions share most of their uncertainty, which cancels. A model that takes the visits for
# independent patients is far too sure of its answer.

# %%
naive = ino.infer(model, *data, by_patient=False, method=METHOD, progress=False)
print(naive.summary().filter(["mean", "sd", "ess_bulk", "r_hat"]).round(3))
typical = np.tile(predictor[past].mean(0), (2, 1))

_, axes = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained", sharey=True)
for ax, each, title in zip(
    axes, (posterior, naive), ("visits share a residual", "visits are independent"), strict=True
):
    both = each.predict(typical, parameters=[0.5, -0.5], include_noise=False)
    ino.plot.prediction(both.contrast([1, -1]), np.zeros(POINTS), ax=ax)
    ax.set(title=title, ylabel="effect of the treatment")
plt.show()

# %% [markdown]
# ## Which part of the predictor matters?
#
# `effects` is the functional derivative, which for a linear operator is its coefficient surface.
# The right panel is the row that the line marks, with the truth added.

# %%
effects, row = posterior.effects(typical[0], parameters=0.0), int(0.3 * POINTS)
axes = ino.plot.effects(effects, point=row)
axes[1].plot(x, surface[row], "k--", lw=1, label="truth")
axes[1].legend()
plt.show()

lower, upper = effects.interval(0.9)
print(f"The 90% band holds {np.mean((lower <= surface) & (surface <= upper)):.0%} of the surface.")

# %% [markdown]
# ## The next visit
#
# A patient's label brings what their earlier visits showed. If the scan is then cut short, `known`
# also conditions on the part that was measured.

# %%
partial = np.where(x < 0.4, response[future], np.nan)
cases = {
    "a new patient": {},
    "with their label": {"groups": patient[future]},
    "and the start of the scan": {"groups": patient[future], "known": partial},
}
_, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained", sharey=True)
for ax, (title, options) in zip(axes, cases.items(), strict=True):
    prediction = posterior.predict(predictor[future], parameters=treated[future] - 0.5, **options)
    error = np.sqrt(np.mean((prediction.mean - response[future])[:, x >= 0.4] ** 2))
    ino.plot.prediction(prediction, response[future], ax=ax)
    ax.set(title=f"{title}: error {error:.2f}", ylabel="response")
plt.show()
