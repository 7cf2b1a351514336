"""Computing just once the part of a function that its argument does not change."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import Array
from jax.extend.core import Var

from numpyro_ino.pytree import Pytree


class Hoisted(Pytree):
    """A function of one array: the `rest` of its operations, and the `values` that they read."""

    rest: Any = eqx.field(static=True)
    values: list[Array]

    @classmethod
    def of(cls, fn: Callable[[Array], Array], example: Any) -> "Hoisted":
        """Evaluate all that follows from what `fn` closes over, but not from its argument."""
        traced = jax.make_jaxpr(fn)(example)
        whole = traced.jaxpr
        varying, known, early, late = set(whole.invars), set(whole.constvars), [], []
        for step in whole.eqns:
            read = {x for x in step.invars if isinstance(x, Var)}
            # What follows from literals alone, as a mask does, is cheaper to repeat than to store.
            if read & varying:
                varying.update(step.outvars)
            else:
                known.update(step.outvars if read & known else ())
                early.append(step)
            if not known.intersection(step.outvars):
                late.append(step)
        reads = (*(x for step in late for x in step.invars), *whole.outvars)
        kept = list(dict.fromkeys(x for x in reads if isinstance(x, Var) and x in known))

        def part(inputs: list, steps: list, outputs: list) -> Any:
            names = whole.debug_info.with_unknown_names()
            fields = {"invars": inputs, "eqns": steps, "outvars": outputs, "debug_info": names}
            return whole.replace(constvars=[], **fields)

        values = jax.core.eval_jaxpr(part(whole.constvars, early, kept), [], *traced.consts)
        return cls(part([*kept, *whole.invars], late, whole.outvars), values)

    def __call__(self, argument: Array) -> Array:
        return jax.core.eval_jaxpr(self.rest, [], *self.values, argument)[0]
