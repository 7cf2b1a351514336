"""Hyperparameters that an operator needs when it is called, but that must not be trained."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np


class Fixed:
    """Hides a pytree in a static field. Equal values compare equal, so compiled code is reused.

    A traced value behaves as in a closure: derivatives pass through it, but it cannot leave the
    transformation that made it.
    """

    def __init__(self, value: Any) -> None:
        leaves, structure = jax.tree.flatten(value)
        self.value = value
        self._identity = (structure, *map(_identity, leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return repr(self.value)


def _identity(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.core.Tracer):
        return id(leaf)
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf.shape, leaf.dtype, np.asarray(leaf).tobytes()
    return leaf
