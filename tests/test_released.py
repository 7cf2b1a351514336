"""Extension points that a release has documented, and that must therefore keep working."""

from dataclasses import replace

from problems import GRID, F, close

import numpyro_ino as ino
from numpyro_ino.kernels.base import keeping_stationarity
from numpyro_ino.kernels.parameters import check_variance


class Affine(ino.Kernel):
    variance: float
    bias: float

    def __init__(self, variance, bias):
        self.variance, self.bias = check_variance(variance), check_variance(bias)

    def structure(self, incoming, torus):
        return replace(keeping_stationarity(self, incoming), factored=False)

    def bind(self, own):
        constant = ino.Bias(self.bias).bind(own)
        return lambda form: form.scaled(self.variance) + constant(form)


def test_a_layer_that_gives_only_structure_and_bind():
    hidden = ino.FourierConv(2) >> ino.Erf()
    ours, theirs = hidden >> Affine(2.0, 0.5), hidden >> ino.Linear(2.0) + ino.Bias(0.5)
    close(ours.covariance(F, F, GRID), theirs.covariance(F, F, GRID))
    assert ino.InfiniteNO(ours, F, GRID).solver.name == "spectral"
