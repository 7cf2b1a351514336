"""A change of coordinates that evens out a posterior with one long tail and one steep side.

The logarithm of a scale that may be zero has that shape: a noise, or the spread between groups.
No mass matrix suits both of its sides.
"""

from typing import Any, NamedTuple

import numpy as np

from numpyro_ino.precision import array_module


class State(NamedTuple):
    """A position `(..., size)`, with the energy and its gradient there."""

    position: Any
    energy: Any
    gradient: Any


class Skew(NamedTuple):
    """x = centre + width · sinh(asinh((y − centre) / width) + strength), for each coordinate.

    It is the sinh-arcsinh map of Jones and Pewsey (2009). Its slope passes from exp(−strength)
    below the centre to exp(strength) above it.
    """

    centre: Any
    width: Any
    strength: Any

    @classmethod
    def none(cls, size: int) -> "Skew":
        """The identity."""
        return cls(np.zeros(size), np.ones(size), np.zeros(size))

    @property
    def inverse(self) -> "Skew":
        return self._replace(strength=-self.strength)

    def __call__(self, y: Any) -> tuple[Any, Any, Any]:
        """x, with its first and second derivatives."""
        xp, t = array_module(self, y), (y - self.centre) / self.width
        cosh, sinh, radius = xp.cosh(self.strength), xp.sinh(self.strength), xp.sqrt(1 + t**2)
        x = y + self.width * (t * (cosh - 1) + radius * sinh)
        return x, cosh + sinh * t / radius, sinh / (self.width * radius**3)

    def carry(self, state: State) -> State:
        """A state of the distribution of y, as one of the distribution of x."""
        x, slope, bend = self(state.position)
        energy = state.energy + array_module(slope).log(slope).sum(-1)
        return State(x, energy, (state.gradient + bend / slope) / slope)
