# %% [markdown]
# # What the prior is
#
# A kernel describes a neural operator with Gaussian weights. With infinitely many channels, that
# random operator is a Gaussian process: give it any input functions, and their output functions are
# jointly Gaussian. This notebook draws from it, varies its lengthscale, ν and depth, and watches
# finite networks converge to it. Nothing is fitted.

# %%
import os

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
from scipy import stats

import numpyro_ino as ino

numpyro.enable_x64()
plt.rcParams.update({"figure.constrained_layout.use": True, "legend.frameon": False})
QUICK = os.environ.get("INO_QUICK") == "1"

grid = ino.Grid(32 if QUICK else 128, length=1.0)
(x,) = grid.coordinates


def bump(centre):
    return 3 * np.exp(-(((x - centre) / 0.08) ** 2))


def step(centre):
    return np.where(np.abs(x - centre) < 0.15, 1.5, -0.5)


@jax.jit
def draw(kernel, inputs):
    """Three random operators, each applied to all the inputs: (3, n, points)."""
    return ino.InfiniteNO(kernel, inputs, grid).sample(jax.random.key(1), (3,))


# %% [markdown]
# ## A draw is an operator
#
# One draw gives an output for every input at once. Below, each panel is one operator. Similar
# inputs get similar outputs, which is what lets the model learn from examples.

# %%
kernel = ino.MaternConv(0.1, 1.5, 5.0) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()
inputs = np.stack([bump(0.3), 0.8 * bump(0.3), step(0.6)])

_, panels = plt.subplots(1, 4, figsize=(12, 2.8))
panels[0].plot(x, inputs.T)
panels[0].set(title="inputs", xlabel="x")
for k, outputs in enumerate(draw(kernel, inputs), start=1):
    panels[k].plot(x, outputs.T)
    panels[k].set(title=f"outputs of draw {k}", xlabel="x")
plt.show()

# %% [markdown]
# ## Lengthscale and ν
#
# They describe the convolution's random filter, and so which frequencies of the input reach the
# output. A long lengthscale passes only the lowest. ν sets how fast the rest fade: as a power of
# the frequency for small ν, and like a Gaussian for `nu=inf`. The input here is white noise, which
# holds every frequency.

# %%
noise = 5 * np.random.default_rng(0).normal(size=(1, grid.size))
lengthscales, nus = (0.02, 0.06, 0.2), (0.5, 1.5, np.inf)

_, panels = plt.subplots(3, 3, figsize=(12, 6), sharex=True, sharey=True)
for row, nu in zip(panels, nus, strict=True):
    for panel, lengthscale in zip(row, lengthscales, strict=True):
        layers = ino.MaternConv(lengthscale, nu) >> ino.Erf() >> ino.Linear()
        panel.plot(x, draw(layers, noise)[:, 0].T)
        panel.set_title(f"lengthscale {lengthscale}, ν = {nu}")
plt.show()

# %% [markdown]
# ## Depth
#
# Depth sets how nonlinear the operator is. Turn one input gradually into another, along
# f = cos(t) sin(2πx) + sin(t) sin(4πx), and follow the output at one point. A linear operator gives
# a sinusoid in t. With each further `Erf` layer the output changes faster, and its correlation with
# the output at t = 0 fades sooner: a deeper prior can fit more, and needs more examples to do so.
# The correlation ends at −1 because t = π negates the input, and with no `Bias` this prior is odd.

# %%
coarse = ino.Grid(8, length=1.0)
(z,) = coarse.coordinates
t = np.linspace(0, np.pi, 25 if QUICK else 121)
path = np.outer(np.cos(t), np.sin(2 * np.pi * z)) + np.outer(np.sin(t), np.sin(4 * np.pi * z))
depths = (0, 1) if QUICK else (0, 1, 3, 6)

_, (*panels, last) = plt.subplots(1, len(depths) + 1, figsize=(13, 2.8))
for panel, depth in zip(panels, depths, strict=True):
    layers = ino.FourierConv(2, 8.0)
    for _ in range(depth):
        layers = layers >> ino.Erf() >> ino.Linear(5.0)
    covariance = np.asarray(layers.covariance(path, path, coarse))[:, 0, :, 0]
    outputs = np.random.default_rng(0).multivariate_normal(np.zeros(len(t)), covariance, 3)
    panel.plot(t, outputs.T)
    panel.set(title=f"{depth} Erf layers", xlabel="t")
    last.plot(t, covariance[0] / covariance[0, 0], color=plt.cm.viridis(depth / 7), label=depth)
panels[0].set_ylabel("output at x = 0")
last.set(title="correlation with t = 0", xlabel="t")
last.legend(title="layers")
plt.show()

# %% [markdown]
# ## Finite networks converge to it
#
# `FiniteNO` draws the weights of an actual network with the same prior. It is an Equinox module, so
# `jax.vmap` or `jax.lax.map` over keys gives many, and Optax can train one. Below is the spread
# of its output at one point. A narrow network's has a sharp peak and heavy tails.

# %%
kernel = ino.FourierConv(3, 4.0) + ino.Linear() >> ino.ReLU() >> ino.Linear()
f = np.sin(2 * np.pi * z) + 0.5
limit = stats.norm(scale=np.sqrt(kernel.covariance(f[None], f[None], coarse)[0, 0, 0, 0]))
keys = jax.random.split(jax.random.key(0), 500 if QUICK else 10_000)
widths = (2, 100) if QUICK else (2, 10, 100)
edges = np.linspace(-4, 4, 42) * limit.std()


def outputs_at_zero(width):
    return jax.lax.map(lambda key: ino.FiniteNO(kernel, coarse, width, key=key)(f)[0], keys)


_, panels = plt.subplots(1, len(widths), figsize=(12, 2.8), sharey=True)
for panel, width in zip(panels, widths, strict=True):
    outputs = np.asarray(outputs_at_zero(width))
    panel.hist(outputs, edges, density=True, alpha=0.6, label="finite")
    panel.plot(edges, limit.pdf(edges), "k", label="limit")
    panel.set(title=f"width {width}: excess kurtosis {stats.kurtosis(outputs):.2f}")
    panel.set(xlabel="output at x = 0", ylim=(0, 2.5 * limit.pdf(0)))
panels[-1].legend()
plt.show()

# %% [markdown]
# A single wide network holds the whole covariance too. Given its hidden layer, its output channels
# are independent draws, so their sample covariance tends to `kernel.covariance`. The error falls
# about as 1/√width.

# %%
exact = kernel.covariance(f[None], f[None], coarse)[0, :, 0]
for width in (10, 1000) if QUICK else (10, 100, 1000):

    def error(key, width=width):
        channels = ino.FiniteNO(kernel, coarse, width, out_channels=width, key=key)(f)
        difference = channels @ channels.T / width - exact
        return jax.numpy.linalg.norm(difference) / np.linalg.norm(exact)

    print(f"width {width:>4}: mean relative error {jax.lax.map(error, keys[:20]).mean():.3f}")
