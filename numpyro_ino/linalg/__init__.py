"""Differentiable linear algebra on stacks of positive definite matrices, by two routes."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from numpyro_ino.device import on_cpu
from numpyro_ino.linalg.backend import Backend, GradientParts
from numpyro_ino.linalg.jax_backend import JaxBackend, ScalarBackend, SerialBackend
from numpyro_ino.linalg.lapack.backend import LapackBackend

# Up to this order, a stack of matrices suits JAX's own batched routines.
_SMALL = 16
# Up to this work, a callback costs a stack more than it saves.
_WORTH_A_CALLBACK = 4e6


@dataclass(frozen=True)
class DeviceBackend(Backend):
    """LAPACK for a large job on a CPU, and otherwise plain JAX, whose programs can be cached.

    It chooses whenever a program is traced, so whatever holds it can move to another device.
    """

    @staticmethod
    def _route(stack: Array) -> Backend:
        if not on_cpu():
            return JaxBackend()
        small = len(stack) * stack.shape[1] ** 3 <= _WORTH_A_CALLBACK
        return SerialBackend() if small else LapackBackend()

    @property
    def gradient_memory(self) -> float:  # type: ignore[override]
        return (LapackBackend if on_cpu() else JaxBackend).gradient_memory

    def solve(self, factors: Array, columns: Array, transpose: bool = False) -> Array:
        return self._route(factors).solve(factors, columns, transpose)

    def _factorise(self, matrices: Array) -> Array:
        return self._route(matrices)._factorise(matrices)

    def _invert(self, factors: Array) -> Array:
        return self._route(factors)._invert(factors)

    def _density(self, *arguments: Any) -> Array:  # type: ignore[override]
        return self._route(arguments[-1])._density(*arguments)

    def _gradient_parts(self, *arguments: Any) -> GradientParts:  # type: ignore[override]
        return self._route(arguments[-1])._gradient_parts(*arguments)


def default_backend(lapack: bool = True) -> Backend:
    """The device's fastest route, or without `lapack` one that has no callback."""
    return DeviceBackend() if lapack else JaxBackend()


def for_order(order: int, backend: Backend) -> Backend:
    """`backend`, unless matrices of this `order` are too small to be worth a call each."""
    return ScalarBackend() if order == 1 else JaxBackend() if order <= _SMALL else backend
