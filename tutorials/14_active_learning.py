# %% [markdown]
# # Active learning
#
# Simulations are dear, and inputs are free. So predict a pool of inputs, simulate the one with the
# widest band, and repeat. `update` conditions on the new run and keeps the hyperparameters. The
# simulator here is the Korteweg–de Vries equation.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np

import numpyro_ino as ino

QUICK = os.environ.get("INO_QUICK") == "1"
ROUNDS = 2 if QUICK else 15
f, u, grid = ino.datasets.kdv(400, points=64, time=0.1)
first, pool, test = np.split(np.arange(400), [20, 200])
start = ino.fit(f[first], u[first], grid, method="map", prior="stationary", progress=False)


def learn(choose):
    """The test errors after each round. Reading `u[chosen]` stands for running the simulator."""
    posterior, errors, left = start, [], np.ones(len(pool), bool)
    for _ in range(ROUNDS + 1):
        prediction = posterior.predict(f)
        errors.append(prediction.relative_error(u)[test])
        chosen = np.argmax(choose(prediction) * left)
        left[chosen] = False
        posterior = posterior.update(f[pool[chosen]], u[pool[chosen]])
    return np.array(errors)


rng = np.random.default_rng(0)
results = {
    "widest band": learn(lambda prediction: prediction.variance[pool].mean(1)),
    "at random": learn(lambda _: rng.random(len(pool))),
}

# %%
_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
for rule, errors in results.items():
    left.plot(20 + np.arange(ROUNDS + 1), errors.mean(1), "o-", label=rule)
    right.plot(20 + np.arange(ROUNDS + 1), errors.max(1), "o-", label=rule)
left.set(xlabel="runs", title="Mean test error", ylim=(0, None))
right.set(xlabel="runs", title="Worst test error", ylim=(0, None))
left.legend()
plt.show()

# %% [markdown]
# The widest bands lead to inputs unlike those seen so far, which is where the worst errors are. One
# run says little, and on Burgers' equation the two rules come out about even:
# [Benchmarks](../docs/benchmarks.md#applications) has five seeds of each.
#
# Choose one run at a time, or `update` with the predicted mean between choices: the five widest
# bands are often five copies of one question. Once the data have doubled, `fit` again.
