# %% [markdown]
# # Active learning
#
# Simulations are dear, and inputs are free. So predict a pool of inputs, simulate the one with the
# widest band, and repeat. `update` conditions on the new run and keeps the hyperparameters.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np

import numpyro_ino as ino

QUICK = os.environ.get("INO_QUICK") == "1"
ROUNDS = 2 if QUICK else 15
f, u, grid = ino.datasets.burgers(400, points=32)
first, pool, test = np.split(np.arange(400), [20, 200])
start = ino.fit(f[first], u[first], grid, method="map", prior="stationary", progress=False)


def learn(choose):
    """The test errors after each round. Reading `u[chosen]` stands for running the simulator."""
    posterior, errors, left = start, [], np.ones(len(pool), bool)
    for _ in range(ROUNDS + 1):
        prediction = posterior.predict(f)
        errors.append(
            np.linalg.norm(prediction.mean - u, axis=1)[test] / np.linalg.norm(u[test], axis=1)
        )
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
# In this short run neither rule wins: the widest bands end with the lower mean error, and chance
# with the lower worst one. Wide bands mark large inputs, whose errors need not be large relative to
# their size. One run says little: `benchmarks/applications.py` repeats it for five seeds.
#
# Choose one run at a time, or `update` with the predicted mean between choices: the five widest
# bands are often five copies of one question. Once the data have doubled, `fit` again.
