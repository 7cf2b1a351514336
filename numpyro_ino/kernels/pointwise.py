"""Layers that act on each point alone."""

from dataclasses import replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.expansions import Expansion
from numpyro_ino.covariance.forms import Features, Form, Lags
from numpyro_ino.covariance.layers import inputs_form
from numpyro_ino.covariance.pairs import Diagonal
from numpyro_ino.covariance.patches import Patches, Point
from numpyro_ino.covariance.structure import CovarianceMap, Separability, Structure
from numpyro_ino.covariance.windows import Windows
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.domains.spectral.torus import as_torus
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.domains.timeline import Timeline
from numpyro_ino.kernels import twins
from numpyro_ino.kernels.base import Kernel, keeping_stationarity
from numpyro_ino.kernels.parameters import PerAxis, Scalar, check_variance, parameter
from numpyro_ino.kernels.twins import Slot, Twin


class Pointwise(Kernel):
    """A layer that acts on each point alone, and so on single entries of a covariance."""

    reads_the_future: ClassVar[bool] = False

    def has_entries(self, incoming: Structure) -> bool:
        return True

    def is_invariant(self, group: Group) -> bool:
        return True

    def separability(self, incoming: Separability) -> Separability:
        return incoming if incoming is Separability.CONSTANT else Separability.GENERAL


class PointwiseLinear(Pointwise):
    """A random linear layer that acts on each point alone. It keeps stationarity."""

    is_linear: ClassVar[bool] = True

    def structure(self, incoming: Structure, space: Space) -> Structure:
        return replace(keeping_stationarity(self, incoming), factored=False)


class Linear(PointwiseLinear):
    """Random mixing of the channels at each point: multiplies the covariance by `variance`.

    Examples:
        >>> Linear(2.0)
        Linear(2.0)
    """

    variance: Scalar

    def __init__(self, variance: Scalar = 1) -> None:
        self.variance = check_variance(variance)

    def structure(self, incoming: Structure, space: Space) -> Structure:
        return keeping_stationarity(self, incoming)  # a multiple of the inputs' is still factored

    def separability(self, incoming: Separability) -> Separability:
        return incoming

    def bind(self, diagonal: Form) -> CovarianceMap:
        return lambda form: form.scaled(self.variance)

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Mixing(slot.normal(key, self.variance))


class Bias(Pointwise):
    """A random constant per channel. It ignores its input, so add it to another layer.

    Examples:
        >>> Linear() + Bias(0.1)
        Linear() + Bias(0.1)
    """

    variance: Scalar

    def __init__(self, variance: Scalar = 1) -> None:
        self.variance = check_variance(variance)

    reads_input: ClassVar[bool] = False
    is_linear: ClassVar[bool] = True

    def structure(self, incoming: Structure, space: Space) -> Structure:
        return Structure(stationary=True, gaussian=True)

    def separability(self, incoming: Separability) -> Separability:
        return Separability.CONSTANT

    def bind(self, diagonal: Form) -> CovarianceMap:
        values = jnp.full((1,) * (diagonal.space.ndim + 2), self.variance, float)
        return lambda form: Lags(form.space, form.pairs, values)

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Constant(replace(slot, fan_in=1).normal(key, self.variance)[0])


class Scale(Pointwise):
    """Multiply each input channel by a weight, at the start of a branch.

    Infer the weights here, and not by scaling the inputs, so that new inputs are scaled alike.

    Examples:
        >>> Scale([1.0, 0.1]) >> Linear()
        Scale([1.0, 0.1]) >> Linear()
    """

    weights: PerAxis
    is_linear: ClassVar[bool] = True

    def __init__(self, weights: PerAxis) -> None:
        self.weights = parameter("weights", weights, "finite", vector_over="channel")

    def structure(self, incoming: Structure, space: Space) -> Structure:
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

    def bind(self, diagonal: Form) -> CovarianceMap:
        assert isinstance(diagonal, Features | Expansion | Patches | Windows)
        # Walls repeat the channels, once for each extension.
        squares = jnp.resize(jnp.square(jnp.asarray(self.weights)), diagonal.weights.shape)
        return lambda form: form.scaled(squares)

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Scaling(twins.Fixed(self.weights))

    def twin_channels(self, slot: Slot) -> int:
        return slot.fan_in


class Coordinates(Pointwise):
    """Replace the inputs by channels that give the position, at the start of a branch.

    They are a cosine and a sine per axis, of one turn round a periodic axis and half a turn between
    walls. On a mesh they make half a turn across its range of each coordinate.

    Examples:
        >>> Linear() + (Coordinates() >> Linear())
        Linear() + (Coordinates() >> Linear())
    """

    reads_input: ClassVar[bool] = False

    def structure(self, incoming: Structure, space: Space) -> Structure:
        if not space.ndim:
            raise ValueError("Scalars have no position, so leave Coordinates out here.")
        if not (count := self.channel_count(space)):
            raise ValueError("A graph's nodes have no position, so leave Coordinates out here.")
        obstacle = self if isinstance(space, Timeline) else None  # a window has no position
        return Structure(channels=count, factored=True, without_entries=obstacle)

    def separability(self, incoming: Separability) -> Separability:
        return Separability.GENERAL

    def is_invariant(self, group: Group) -> bool:
        return False  # a mirror mixes the cosine and the sine, which a `Scale` may tell apart

    def bind(self, diagonal: Form) -> CovarianceMap:
        if isinstance(diagonal.space, Point):
            locations = diagonal.space.locations
            patches = Patches.of(
                locations.in_function(self.channels(locations.space)), diagonal.pairs
            )
            return lambda form: replace(patches, pairs=form.pairs)
        assert isinstance(diagonal.pairs, Diagonal)
        channels = self.channels(diagonal.space)
        functions = jnp.broadcast_to(channels, (diagonal.pairs.count, *channels.shape))
        features = inputs_form(functions, diagonal.space, diagonal.pairs)
        return lambda form: replace(features, pairs=form.pairs)

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Position(slot.space)

    def twin_channels(self, slot: Slot) -> int:
        return self.channel_count(slot.space)

    @staticmethod
    def channel_count(space: Space) -> int:
        return 2 * (space.mesh.coordinates.shape[1] if isinstance(space, Nodes) else space.ndim)

    @staticmethod
    def channels(space: Space) -> np.ndarray:
        """The channels, `(*space.shape, channel_count)`."""
        if isinstance(space, Nodes):
            angles = list(space.angles.T)
        else:
            torus = as_torus(space)
            axes = zip(np.indices(space.shape), torus.shift, torus.turns, strict=True)
            angles = [2 * np.pi * (index + shift) / size for index, shift, size in axes]
        return np.stack([wave(angle) for angle in angles for wave in (np.cos, np.sin)], axis=-1)
