"""New inputs, as a prediction reads them."""

from typing import Any

from jax import Array

from numpyro_ino.checks import as_channels, as_floats, as_inputs, check_channels, transposed_hint
from numpyro_ino.distributions.process import Process
from numpyro_ino.domains.base import Domain


def as_batch(
    inputs: Any,
    domain: Domain,
    channels: int | None = None,
    gaps: bool = False,
    name: str = "inputs",
) -> tuple[Array, bool]:
    """New inputs with all their axes, and whether they came as one.

    Args:
        channels: How many they must have.
        gaps: Whether they may be NaN.
    """
    inputs = as_floats(name, inputs)
    batch = inputs.shape[1 : domain.ndim + 1] == domain.shape
    single = inputs.shape == domain.shape or (not batch and inputs.shape[:-1] == domain.shape)
    functions = as_inputs(name, inputs[None] if single else inputs, domain, gaps)
    if channels is not None:
        hint = f" {transposed_hint(name, domain)}" * (single and channels == 1)
        check_channels(name, functions.shape[-1], channels, hint)
    return functions, single


def as_layers_read(
    functions: Any, scalars: Any, given: Domain, requested: Domain | None, process: Process
) -> tuple[Array, Domain]:
    """New runs as the channels that the layers read, and on which domain that is.

    Functions that are `given` on the domain `requested` for the outputs keep all their detail.
    Others are interpolated, as the training inputs were.
    """
    domain = process.source.read_on(process.domain)
    if functions is not None:
        domain = given if given == requested and not given.same_nodes(domain) else domain
        functions = given.interpolate(functions, domain)
    return as_channels(functions, scalars, domain), domain
