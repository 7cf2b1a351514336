"""The descent towards a mode by Optax, for many parameters and for minibatches."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import optax
from jax import Array

from numpyro_ino.compiling import jit
from numpyro_ino.inference.potential import Potential

# In widths of the prior. It decays to zero, which averages out the noise of minibatches.
_LEARNING_RATE = 0.1
# The gradient falls by orders of magnitude on the way, so the memory of its size must be short.
_ADAM = optax.scale_by_adam(b2=0.95)


def descend_with_adam(
    batches: Iterable[Potential],
    start: np.ndarray,
    steps: int,
    track: Callable[[Iterable], Iterable] = iter,
) -> np.ndarray:
    """Where Adam ends, after a step on each of the first `steps` of `batches`.

    A step to where the energy is not finite is taken halfway back. `track` shows the progress.
    """
    position = last = start
    state = width = None
    for step, potential in zip(track(range(steps)), batches, strict=False):
        width = potential.width if width is None else width
        energy, gradient = potential(position)
        if not np.isfinite(energy):
            position = (position + last) / 2
            continue
        direction, state = _direction(gradient * width, state)
        rate = _LEARNING_RATE * (1 + np.cos(np.pi * step / steps)) / 2
        position, last = position - rate * width * np.asarray(direction), position
    return last


@jit
def _direction(gradient: Array, state: Any) -> tuple[Any, Any]:
    return _ADAM.update(gradient, _ADAM.init(gradient) if state is None else state)
