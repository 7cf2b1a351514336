"""Layers that act on each point alone."""

from dataclasses import replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from numpyro_ino.grid import Torus
from numpyro_ino.kernels.base import Kernel, Step, Structure, keeping_stationarity
from numpyro_ino.kernels.forms import Features, Form, Lags
from numpyro_ino.kernels.pairs import Diagonal
from numpyro_ino.kernels.parameters import PerAxis, Scalar, check_variance, parameter
from numpyro_ino.kernels.patches import Patches, SiteTorus


class Linear(Kernel):
    """Random mixing of the channels at each point: multiplies the covariance by `variance`.

    Examples:
        >>> Linear(2.0)
        Linear(2.0)
    """

    variance: Scalar

    def __init__(self, variance: Scalar = 1) -> None:
        self.variance = check_variance(variance)

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        return keeping_stationarity(self, incoming)

    def bind(self, own: Form) -> Step:
        return lambda form: form.scaled(self.variance)


class Bias(Kernel):
    """A random constant per channel. It ignores its input, so add it to another layer.

    Examples:
        >>> Linear() + Bias(0.1)
        Linear() + Bias(0.1)
    """

    variance: Scalar

    def __init__(self, variance: Scalar = 1) -> None:
        self.variance = check_variance(variance)

    reads_input: ClassVar[bool] = False

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        return Structure(stationary=True, gaussian=True)

    def bind(self, own: Form) -> Step:
        values = jnp.full((1,) * (own.torus.ndim + 2), self.variance, float)
        return lambda form: Lags(form.torus, form.pairs, values)


class Scale(Kernel):
    """Multiply each input channel by a weight, at the start of a branch.

    Infer the weights here, and not by scaling the inputs, so that new inputs are scaled alike.

    Examples:
        >>> Scale([1.0, 0.1]) >> Linear()
        Scale([1.0, 0.1]) >> Linear()
    """

    weights: PerAxis

    def __init__(self, weights: PerAxis) -> None:
        self.weights = parameter("weights", weights, "finite", vector_over="channel")

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        if incoming.channels is None:
            raise ValueError(
                f"{self} weighs the input channels, so it must start a branch on the inputs. To "
                "scale a hidden layer, use the variance of Linear."
            )
        if np.shape(self.weights) not in ((), (incoming.channels,)):
            raise ValueError(
                f"{self} has {np.size(self.weights)} weights for {incoming.channels} channels. "
                "Give one weight per channel."
            )
        return incoming

    def bind(self, own: Form) -> Step:
        assert isinstance(own, Features | Patches)
        # Walls repeat the channels, once for each extension.
        squares = jnp.resize(jnp.square(jnp.asarray(self.weights)), own.weights.shape)
        return lambda form: form.scaled(squares)


class Coordinates(Kernel):
    """Replace the inputs by channels that give the position, at the start of a branch.

    They are a cosine and a sine per axis, of one turn round a periodic axis and half a turn between
    walls.

    Examples:
        >>> Linear() + (Coordinates() >> Linear())
        Linear() + (Coordinates() >> Linear())
    """

    reads_input: ClassVar[bool] = False

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        return Structure(channels=2 * torus.ndim, factored=True)

    def bind(self, own: Form) -> Step:
        if isinstance(own.torus, SiteTorus):
            sites = own.torus.sites
            patches = Patches.of(sites.of_function(self.channels(sites.torus)), own.pairs)
            return lambda form: replace(patches, pairs=form.pairs)
        assert isinstance(own.pairs, Diagonal)
        channels = self.channels(own.torus)
        functions = jnp.broadcast_to(channels, (own.pairs.count, *channels.shape))
        features = Features.of(functions, own.torus, own.pairs)
        return lambda form: replace(features, pairs=form.pairs)

    @staticmethod
    def channels(torus: Torus) -> np.ndarray:
        """The channels, `(*torus.shape, 2·ndim)`."""
        angles = [
            2 * np.pi * (index + shift) / size
            for index, shift, size in zip(
                np.indices(torus.shape), torus.shift, torus.shape, strict=True
            )
        ]
        return np.stack([wave(angle) for angle in angles for wave in (np.cos, np.sin)], axis=-1)
