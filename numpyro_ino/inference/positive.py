"""Training a kernel with Optax, while its positive hyperparameters stay positive."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

POSITIVE = (
    "variance",
    "lengthscale",
    "nu",
    "radius",
    "radii",
    "input_lengthscale",
    "input_nu",
    "noise",
)


def keep_positive(
    optimiser: optax.GradientTransformation, also: Collection[str] = ()
) -> optax.GradientTransformationExtraArgs:
    """An Optax optimiser that moves positive hyperparameters by their logarithms.

    They are the leaves whose field or key is `variance`, `lengthscale`, `nu`, `radius`, `radii`,
    `input_lengthscale`, `input_nu` or `noise`. One that is 0 or infinite stays so. All other
    leaves move as usual. Its `update` needs the parameters.

    Args:
        optimiser: Any, with or without a line search. It sees the logarithms, so a learning rate
            of 0.05 changes a hyperparameter by about 5% a step.
        also: The names of further positive leaves.

    Examples:
        >>> import numpyro_ino as ino
        >>> kernel, optimiser = ino.Linear(0.5), keep_positive(optax.sgd(10.0))
        >>> gradient = jax.grad(lambda kernel: kernel.variance)(kernel)
        >>> updates, _ = optimiser.update(gradient, optimiser.init(kernel), kernel)
        >>> round(float(optax.apply_updates(kernel, updates).variance), 4)
        0.0034
    """
    inner = optax.with_extra_args_support(optimiser)
    names = {*POSITIVE, *([also] if isinstance(also, str) else also)}

    def on_positive(fn: Callable[[Any, Any], Any], tree: Any, params: Any) -> Any:
        """`fn(leaf, parameter)` at the positive leaves of `tree`."""

        def leaf(path: tuple, x: Any, value: Any) -> Any:
            name = path and getattr(path[-1], "name", getattr(path[-1], "key", None))
            return fn(x, value) if name in names else x

        return jax.tree.map_with_path(leaf, tree, params)

    def logarithms(params: Any) -> Any:
        return on_positive(lambda x, _: jnp.log(jnp.where(_moves(x), x, 1.0)), params, params)

    def update(gradient: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "keep_positive needs the parameters: call update(grads, state, params)."
            )
        if "grad" in extra:
            extra["grad"] = on_positive(_times, extra["grad"], params)
        if value_fn := extra.get("value_fn"):
            extra["value_fn"] = lambda logs, **options: value_fn(
                on_positive(lambda x, old: jnp.where(_moves(old), jnp.exp(x), old), logs, params),
                **options,
            )
        slopes = on_positive(_times, gradient, params)
        steps, state = inner.update(slopes, state, logarithms(params), **extra)
        # The update is added to the parameter, so a far smaller factor would round it to zero.
        return on_positive(
            lambda x, old: _times(jnp.expm1(jnp.maximum(x, -10)), old), steps, params
        ), state

    return optax.GradientTransformationExtraArgs(
        lambda params: inner.init(logarithms(params)), update
    )


def _moves(value: Any) -> Any:
    return (value > 0) & jnp.isfinite(value)


def _times(factor: Any, value: Any) -> Any:
    return jnp.where(_moves(value), factor * value, 0)
