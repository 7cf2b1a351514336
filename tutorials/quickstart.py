"""Learn Burgers' equation from 100 simulated runs, with NUTS over an infinite neural operator."""

import os

import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ino as ino

numpyro.enable_x64()
QUICK = os.environ.get("INO_QUICK") == "1"  # a smaller run, for continuous integration

print("Simulating 150 pairs of initial and final states, measured with 1% noise ...")
inputs, outputs, grid = ino.datasets.burgers(150, points=16 if QUICK else 32)
inputs, outputs = inputs / inputs[:100].std(), outputs / outputs[:100].std()
f, f_test, u_test = inputs[:100], inputs[100:], outputs[100:]
u = outputs[:100] + 0.01 * np.random.default_rng(0).normal(size=f.shape)


def model(f, u=None):
    lengthscale = numpyro.sample("lengthscale", dist.LogNormal(-2.0, 1.0))
    nu = numpyro.sample("nu", dist.LogNormal(0.5, 1.0))
    variance = numpyro.sample("variance", dist.LogNormal(1.0, 2.0))
    scale = numpyro.sample("scale", dist.LogNormal(0.0, 2.0))
    noise = numpyro.sample("noise", dist.LogUniform(1e-4, 1.0))
    layer = ino.MaternConv(lengthscale, nu, variance) + ino.Bias(0.1)
    kernel = layer >> ino.Erf() >> ino.Linear(scale)
    numpyro.sample("u", ino.InfiniteNO(kernel, f, grid, noise=noise), obs=u)


print("Finding the mode, and then sampling ...")
posterior = ino.infer(model, f, u, num_samples=20 if QUICK else 200)
print(posterior.summary().to_string(float_format="{:.3g}".format, na_rep=""))

prediction = posterior.predict(f_test, include_noise=False)
errors = prediction.relative_error(u_test)
print(f"Relative error on 50 test functions: {errors.mean():.4f}")

ax = ino.plot.prediction(prediction, u_test, index=errors.argmax())
ax.set_title(f"The worst of 50 test functions (error {errors.max():.1%})")
ax.figure.savefig("quickstart.png", dpi=120)
print("Wrote quickstart.png")
