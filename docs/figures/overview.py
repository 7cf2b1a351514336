"""Draw the README's picture, by running its first example."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import numpyro_ino as ino

HERE = Path(__file__).parent
example: dict = {}
exec(re.search(r"```python\n(.*?)```", (HERE / "../../README.md").read_text(), re.S)[1], example)
prediction, truth, samples = example["prediction"], example["u"][20:], example["posterior"].samples
errors = np.sqrt(np.mean((np.asarray(prediction.mean) - truth) ** 2, 1))
widths = np.sqrt(np.mean(np.asarray(prediction.variance), 1))

figure, (band, honest, draws) = plt.subplots(1, 3, figsize=(11, 3.1), layout="constrained")
ino.plot.prediction(prediction, truth, index=int(widths.argmax()), ax=band)
band.set(title="After 20 runs: its least certain prediction")
honest.loglog(widths, errors, ".")
honest.axline((widths.min(),) * 2, (widths.max(),) * 2, color="k", lw=0.8)
for axis in (honest.xaxis, honest.yaxis):
    axis.set_ticks([], minor=True)
    axis.set_ticks(ticks := [0.002, 0.005, 0.01, 0.02, 0.05], [str(x) for x in ticks])
honest.set(xlabel="predicted error", ylabel="actual error", title="It knows which inputs are hard")
draws.plot(samples["lengthscale"], samples["nu"], ".", alpha=0.5)
draws.set(xlabel="lengthscale", ylabel="ν", title="Draws of the hyperparameters")
figure.savefig(HERE / "overview.png", dpi=110)
