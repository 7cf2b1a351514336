"""The device on which JAX computes by default."""

from typing import Any

import jax

# How many times faster than two cores an accelerator is taken to be. It suits a consumer's card in
# float64, and is a cautious figure for any other.
_ACCELERATOR_SPEED = 20


def default_device() -> Any:
    """That of `jax.default_device` or `jax_default_device`, or else JAX's first."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def on_cpu() -> bool:
    """Whether the default device is a CPU."""
    return default_device().platform == "cpu"


def relative_speed() -> int:
    """The default device's, over that of two cores. All CPUs count alike, and so agree."""
    return 1 if on_cpu() else _ACCELERATOR_SPEED


def devices_for_chains(count: int) -> list[Any]:
    """A device for each of `count` chains: their own if there are enough, or else the default.

    A user who has chosen a device gets no other.
    """
    first = default_device()
    others = jax.local_devices(backend=first.platform)
    chosen = not isinstance(jax.default_device.value, str | None)
    return [first] * count if chosen or len(others) < count else others[:count]
