"""Making leaves of the sampled values that a layer's function closes over."""

from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from numpyro_ino.distributions.process import Process
from numpyro_ino.kernels import Activation, KernelIntegral


def without_closures(process: Process) -> Process:
    """The same process, with all that varies between draws among its leaves."""

    def has_function(layer: Any) -> bool:
        return isinstance(layer, Activation | KernelIntegral)

    def converted(layer: Any) -> Any:
        if not has_function(layer):
            return layer
        by_value = isinstance(layer, Activation)
        example = [np.zeros(())] if by_value else [np.zeros(process.domain.nodes.shape[1])] * 4
        leaves, structure = jax.tree.flatten(layer.fn)
        traced = jax.make_jaxpr(lambda held, at: jax.tree.unflatten(structure, held)(*at))(
            leaves, example
        )
        if not any(isinstance(x, jax.core.Tracer) for x in traced.consts):
            return layer
        fn = Partial(partial(_evaluate, traced.jaxpr, by_value), traced.consts, leaves)
        return eqx.tree_at(lambda x: x.fn, layer, fn)

    return replace(process, kernel=jax.tree.map(converted, process.kernel, is_leaf=has_function))


def _evaluate(jaxpr: Any, by_value: bool, constants: list, leaves: list, *arguments: Any) -> Array:
    def one(*at: Array) -> Array:
        return jax.core.eval_jaxpr(jaxpr, constants, *leaves, *at)[0]

    return (jnp.vectorize(one) if by_value else one)(*arguments)
