# %% [markdown]
# # Training curves before any training
#
# A wide neural operator barely moves its weights in training, and so behaves like a linear model.
# Its kernel is the neural tangent kernel. From that, `gradient_flow` works out what gradient descent
# will do, with no operator and no steps. Here we predict the curves, and then train to check them.

# %%
import os

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import optax

import numpyro_ino as ino

numpyro.enable_x64()

QUICK = os.environ.get("INO_QUICK") == "1"
STEPS, RUNS, WIDTHS = (100, 2, (8, 32)) if QUICK else (1000, 6, (8, 256))
inputs, outputs, grid = ino.datasets.burgers(30, points=16, viscosity=0.05, time=0.2)
inputs, outputs = inputs / inputs.std(), outputs / outputs.std()
parts = {"Training": slice(10), "Test": slice(10, None)}
f, u = inputs[:10], outputs[:10]

kernel = ino.FourierConv(2, 2.0) + ino.Linear(0.5) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()

# %% [markdown]
# ## The prediction
#
# `gradient_flow` takes the ordinary kernel. It also says at which learning rate gradient descent
# would diverge, and we stay well below that. Time is the learning rate times the steps, and `at`
# moves to another time without factorising again. Operators differ in their initial weights, so
# their average squared error is that of the mean, plus the variance.

# %%
flow = ino.gradient_flow(kernel, f, u, grid)
rate = 0.25 * float(flow.critical_learning_rate)
steps = np.unique(np.geomspace(1, STEPS, 25).round().astype(int))


def expected_errors(time):
    prediction = flow.at(time).predict(inputs)
    return np.mean((prediction.mean - outputs) ** 2 + prediction.variance, axis=1)


predicted = np.array([expected_errors(rate * step) for step in steps])
print(f"learning rate {rate:.2g}")

# %% [markdown]
# ## The training
#
# With `parameterization="ntk"`, an operator's leaves are standard normal and the prior's scales are
# fixed factors. The loss is half the *sum* of the squared errors.

# %%
optimiser = optax.sgd(rate)


def loss(operator):
    return jnp.sum((operator(f) - u) ** 2) / 2


def step(_, carry):
    operator, state = carry
    updates, state = optimiser.update(jax.grad(loss)(operator), state)
    return optax.apply_updates(operator, updates), state


def train(key, width):
    """One operator's outputs for all the inputs, after each of `steps`."""

    def advance(carry, count):
        carry = jax.lax.fori_loop(0, count, step, carry)
        return carry, carry[0](inputs)

    operator = ino.FiniteNO(kernel, grid, width, parameterization="ntk", key=key)
    return jax.lax.scan(advance, (operator, optimiser.init(operator)), np.diff(steps, prepend=0))[1]


keys = jax.random.split(jax.random.key(0), RUNS)
trained = {w: np.array(jax.lax.map(lambda key, w=w: train(key, w), keys)) for w in WIDTHS}

# %%
_, panels = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained", sharey=True)
for axes, (name, rows) in zip(panels, parts.items(), strict=True):
    for colour, (width, runs) in zip(("C1", "C0"), trained.items(), strict=True):
        errors = np.mean((runs - outputs)[:, :, rows] ** 2, axis=(2, 3))
        axes.loglog(steps, errors.T, colour, lw=0.8)[0].set_label(f"width {width}")
    axes.loglog(steps, predicted[:, rows].mean(1), "k--", lw=2, label="predicted")
    axes.set(xlabel="step", title=f"{name} functions")
panels[0].set_ylabel("mean squared error")
panels[0].legend()
plt.show()

# %% [markdown]
# The wide operators follow the predicted curves. The narrow ones scatter more.
#
# ## The spread between runs is no posterior
#
# The flow's band says how much trained operators differ from each other. It does not say where the
# truth lies. For that, use the tangent kernel as a prior in `InfiniteNO` or `fit`.

# %%
x, prediction = grid.coordinates[0], flow.at(rate * STEPS).predict(inputs[-1])
_, axes = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
axes.fill_between(x, *prediction.interval(0.9), color="0.85", label="90% of runs, predicted")
runs = trained[WIDTHS[-1]][:, -1, -1]
axes.plot(x, runs.T, "C0", lw=0.8)[0].set_label(f"width {WIDTHS[-1]}")
axes.plot(x, outputs[-1], "k.", label="truth")
axes.set(xlabel="x", title=f"A test function after {STEPS} steps")
axes.legend()
plt.show()

# %% [markdown]
# [Benchmarks](../docs/benchmarks.md#finite-networks) shows how fast the width brings operators
# to the limit.
