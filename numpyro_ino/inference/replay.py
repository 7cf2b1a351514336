"""Replay a model at each draw, to collect what its `InfiniteNO` site was given."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro import handlers

from numpyro_ino.compiling import jit
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.transforms import Transform
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.inference.sites import operator_site, plate_dimensions
from numpyro_ino.kernels import Kernel
from numpyro_ino.precision import to_numpy

# Draws are replayed in batches that hold about this many values.
_BATCH_ENTRIES = 2**22
# This many are drawn from the prior, unless they would hold more values than that.
_PRIOR_DRAWS, _FEWEST_PRIOR_DRAWS = 200, 20


class Replay:
    """A model with its arguments, run at the draws `samples`, which are `(draws, ...)` by site.

    Attributes:
        site: The name of the operator's site.
        ensemble: Its process and its outputs, at each draw.
        transform: What maps those outputs to the ones that were observed.
        dims: The names that plates give to each site's axes.
    """

    def __init__(
        self,
        model: Callable,
        samples: Mapping[str, np.ndarray],
        args: tuple,
        kwargs: Mapping[str, Any],
        site: str | None,
    ) -> None:
        self._model, self._args, self._kwargs = model, args, kwargs
        self._first_draw = {name: values[0] for name, values in samples.items()}
        self._sites = sites = self._run(self._first_draw)
        self.site, self._first = operator_site(sites, site)
        for other, entry in sites.items():
            if _is_latent(entry) and other not in samples:
                own = other == self.site
                hint = "Pass the observations, as to MCMC.run." if own else "Give them all."
                raise ValueError(
                    f"Site {other!r} is neither observed nor among the samples. {hint}"
                )
        self.dims = plate_dimensions(sites)

        self._entries = sum(map(np.size, jax.tree.leaves(self._first)))
        count = max(map(len, samples.values()), default=1)
        self._batch_size = max(1, min(count, _BATCH_ENTRIES // self._entries))
        self._batch = jit(jax.vmap(self._leaves, axis_size=self._batch_size))
        self.ensemble, transforms = self._at(samples)
        if len(self.ensemble.processes.inputs) > 1:
            raise ValueError(
                f"The inputs of site {self.site!r} differ between draws, so new inputs could not "
                "be treated alike. To infer a weight for each input channel, start the kernel with "
                "Scale(weights)."
            )
        if any(len(x) > 1 for x in jax.tree.leaves(transforms)):
            raise ValueError(
                f"The transform of site {self.site!r} differs between draws. Keep it fixed, and "
                "infer a shift as InfiniteNO's loc=, and a scale as the last layer's variance."
            )
        self.transform: Transform = jax.tree.map(lambda x: x[0], transforms)

    def prior_draws(self) -> PriorDraws | None:
        """None if the model has no latent site, or one whose prior cannot be sampled."""
        latent = [name for name, site in self._sites.items() if _is_latent(site)]
        if not latent:
            return None
        held = {name: x for name, x in self._first_draw.items() if name not in latent}
        count = np.clip(_BATCH_ENTRIES // self._entries, _FEWEST_PRIOR_DRAWS, _PRIOR_DRAWS)

        def draw(seed: Array) -> dict[str, Array]:
            sites = self._run(held, jax.random.key(seed))
            return {name: sites[name]["value"] for name in self._first_draw if name in sites}

        try:
            samples = to_numpy(jit(jax.vmap(draw))(np.arange(count)))
        except NotImplementedError:  # as from ImproperUniform
            return None
        return PriorDraws.of(samples, self._at(samples)[0])

    def _run(self, draw: Mapping[str, Any], key: Any = 0) -> dict[str, Any]:
        def given(message: dict[str, Any]) -> Any:
            replaced = _is_latent(message) or message["type"] == "param"
            return draw.get(message["name"]) if replaced else None

        replayed = handlers.substitute(handlers.seed(self._model, key), substitute_fn=given)
        return handlers.trace(replayed).get_trace(*self._args, **self._kwargs)

    def _leaves(self, draw: Mapping[str, Array]) -> list[Array]:
        _, (process, *rest) = operator_site(self._run(draw), self.site)
        for layer in process.kernel.layers():
            check_no_closure(layer, process.domain.ndim)
        return jax.tree.leaves((replace(process, observed=self._first.process.observed), *rest))

    def _at(self, samples: Mapping[str, np.ndarray]) -> tuple[Ensemble, Transform]:
        """Both have a first axis of draws, of length 1 where all draws agree."""
        count, size, parts = max(map(len, samples.values()), default=1), self._batch_size, []
        for start in range(0, count, size):
            index, kept = np.minimum(start + np.arange(size), count - 1), min(size, count - start)
            stacked = self._batch({name: values[index] for name, values in samples.items()})
            parts.append([(without_repeats(np.asarray(x)), kept) for x in stacked])
        leaves = map(_join, zip(*parts, strict=True))
        floats = [x if x.dtype == bool else np.array(x, float) for x in leaves]
        processes, outputs, transforms = jax.tree.unflatten(jax.tree.structure(self._first), floats)
        return Ensemble(processes, outputs), transforms


def _is_latent(site: Mapping[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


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
