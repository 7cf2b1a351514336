"""The base of the package's immutable records that pass through `jit`."""

import equinox as eqx


class Pytree(eqx.Module):
    """An Equinox module whose methods are ordinary ones.

    Equinox makes a new module of each method that is looked up, which would double tracing's time.
    """

    __getattribute__ = object.__getattribute__
