"""Optimising a model's `numpyro.param` sites along with its latent ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Messenger

FREE_SUFFIX = "__free"


class ParamsAsLatents(Messenger):
    """A handler that gives each `numpyro.param` a latent site with a flat prior.

    That site, named with `FREE_SUFFIX`, is unconstrained and has no Jacobian, so the mode is the
    parameter's optimum. Its draws, which start the search, lie round the initial value. The value
    itself is recorded under the parameter's name; a pytree as one vector.
    """

    def __enter__(self) -> None:
        self._values: dict[str, Any] = {}
        super().__enter__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "param" or msg["value"] is not None:
            return
        name = msg["name"]
        if name not in self._values:
            initial = msg["fn"](*msg["args"], **msg["kwargs"])
            if initial is None:  # a neural network's wrapper asks before it initialises
                return
            transform = biject_to(msg["kwargs"].get("constraint", constraints.real))
            initial = jax.tree.map(lambda x: jnp.asarray(x, float), initial)
            start, unravel = ravel_pytree(transform.inv(initial))
            spread = start.std()  # which for a network's weights is their natural unit
            near = dist.Normal(start, jnp.where(spread > 0, spread, 1)).to_event(1).mask(False)
            value = self._values[name] = transform(
                unravel(numpyro.sample(name + FREE_SUFFIX, near))
            )
            numpyro.deterministic(
                name, value if hasattr(value, "shape") else ravel_pytree(value)[0]
            )
        msg["value"], msg["stop"] = self._values[name], True
