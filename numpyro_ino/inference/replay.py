"""Replay a model at each draw, to collect what its `InfiniteNO` site was given."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro import handlers

from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.distributions.batching import without_true_mask
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.latent import LATENT_SITE
from numpyro_ino.distributions.process import Process
from numpyro_ino.kernels import Kernel

# Draws are replayed in batches that hold about this many values.
_BATCH_ENTRIES = 2**22


def replay(
    model: Callable,
    samples: Mapping[str, np.ndarray],
    args: tuple,
    kwargs: Mapping[str, Any],
    site: str | None,
) -> tuple[str, Ensemble]:
    """The site's name, and its process at each of the `samples`, which are `(draws, ...)`."""

    def run(draw: Mapping[str, Array]) -> dict[str, Any]:
        def given(message: dict[str, Any]) -> Array | None:
            latent = message["type"] == "sample" and not message["is_observed"]
            return draw.get(message["name"]) if latent or message["type"] == "param" else None

        replayed = handlers.substitute(handlers.seed(model, 0), substitute_fn=given)
        return handlers.trace(replayed).get_trace(*args, **kwargs)

    sites = run({name: values[0] for name, values in samples.items()})
    name = _choose(_operators(sites), site)
    for other, entry in sites.items():
        if entry["type"] == "sample" and not entry["is_observed"] and other not in samples:
            hint = "Pass the observations, as to MCMC.run." if other == name else "Give them all."
            raise ValueError(f"Site {other!r} is neither observed nor among the samples. {hint}")
    first = _collect(*_operators(sites)[name])
    structure = jax.tree.structure(first)

    def leaves(draw: Mapping[str, Array]) -> list[Array]:
        process, outputs = _collect(*_operators(run(draw))[name])
        for layer in process.kernel.layers():
            check_no_closure(layer, process.domain.ndim)
        return jax.tree.leaves((replace(process, observed=first[0].observed), outputs))

    count = len(next(iter(samples.values()))) if samples else 1
    size = max(1, min(count, _BATCH_ENTRIES // sum(map(np.size, jax.tree.leaves(first)))))
    batch = jax.jit(jax.vmap(leaves, axis_size=size))
    parts = []
    for start in range(0, count, size):
        index = np.minimum(start + np.arange(size), count - 1)
        stacked = batch({key: values[index] for key, values in samples.items()})
        parts.append([(without_repeats(np.asarray(x)), min(size, count - start)) for x in stacked])
    processes, outputs = jax.tree.unflatten(structure, map(_join, zip(*parts, strict=True)))
    if len(processes.inputs) > 1:
        raise ValueError(
            f"The inputs of site {name!r} differ between draws, so new inputs could not be treated "
            "alike. To infer a weight for each input channel, start the kernel with Scale(weights)."
        )
    return name, Ensemble(processes, outputs)


def _operators(sites: Mapping[str, Any]) -> dict[str, tuple[InfiniteNO, Array]]:
    found = {}
    for name, site in sites.items():
        if site["type"] != "sample":
            continue
        if isinstance(operator := without_true_mask(site["fn"]), InfiniteNO):
            found[name] = operator, site["value"]
        elif LATENT_SITE in site["infer"]:
            name, operator = site["infer"][LATENT_SITE]
            found[name] = operator, sites[name]["value"]
    return found


def _choose(operators: Mapping[str, Any], site: str | None) -> str:
    if site in operators or (site is None and len(operators) == 1):
        return site or next(iter(operators))
    if not operators:
        raise ValueError(
            "The model has no InfiniteNO site outside a plate, a scan or a false mask, and does "
            "not call sample_operator, so there is no operator to predict with."
        )
    raise ValueError(f"The model's operators are {list(operators)}: pass one of them as site=.")


def _collect(operator: InfiniteNO, value: Array) -> tuple[Process, Array]:
    return operator.process, operator.checked_outputs(value)


def check_no_closure(layer: Kernel, ndim: int) -> None:
    """Refuse a layer whose function closes over a sampled value, which a replay would freeze."""
    if not callable(fn := getattr(layer, "fn", None)):
        return
    example = [np.zeros(1)] if callable(layer) else [np.zeros(ndim)] * 4
    leaves, structure = jax.tree.flatten(fn)
    traced = jax.make_jaxpr(lambda held, at: jax.tree.unflatten(structure, held)(*at))(
        leaves, example
    )
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise ValueError(
            f"The function in {layer} closes over sampled values, which a Posterior cannot see. "
            "Define it outside the model, and bind them with jax.tree_util.Partial(fn, values)."
        )


def without_repeats(stacked: np.ndarray) -> np.ndarray:
    """A stack of draws, or just its first if all are equal."""
    same = np.array_equal(stacked[1:], stacked[:-1], equal_nan=True)
    return stacked[:1].copy() if same else stacked


def _join(parts: tuple[tuple[np.ndarray, int], ...]) -> np.ndarray:
    """Join batches of draws, keeping one copy of a value that they all share."""
    if max(len(part) for part, _ in parts) == 1:
        shared = without_repeats(np.concatenate([part for part, _ in parts]))
        if len(shared) == 1:
            return shared
    return np.concatenate(
        [np.broadcast_to(part[:count], (count, *part.shape[1:])) for part, count in parts]
    )
