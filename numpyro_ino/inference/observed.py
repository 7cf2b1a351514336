"""The observed sites of a model whose operator is latent, for ArviZ."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

# A wide prior can give a rate that overflows, on which a sampler by rejection would never end.
_LARGEST = 1e15


class Scores(NamedTuple):
    """An observed site in one run of a model. The last two have the shape of its batch.

    Attributes:
        replicate: A sample of `value`'s shape; None if its distribution cannot be sampled.
        counted: False where it is masked.
    """

    value: Array
    replicate: Array | None
    log_likelihood: Array
    counted: Array


@dataclass(frozen=True)
class ObservedSite:
    """A site's data, with what each draw says of them. A masked one has only what counts, flat.

    Attributes:
        log_likelihood: `(draws, ...)`, for each value, even where the model makes them one event.
        replicates, prior_replicates: `(draws, *values.shape)`; None if there are none.
    """

    name: str
    values: np.ndarray
    log_likelihood: np.ndarray
    replicates: np.ndarray | None
    prior_replicates: np.ndarray | None

    @classmethod
    def of(cls, name: str, posterior: Scores, prior: Scores | None) -> "ObservedSite":
        """From `Scores` that are stacked over draws."""
        counted = np.asarray(posterior.counted[0])
        arrays = posterior.value[:1], posterior.log_likelihood, posterior.replicate
        values, *others = jax.tree.map(
            lambda x: x if counted.all() else x[:, counted], (*arrays, prior and prior.replicate)
        )
        return cls(name, values[0], *others)

    def select(self, draws: np.ndarray) -> "ObservedSite":
        """At some of the posterior's draws."""
        replicates = None if self.replicates is None else self.replicates[draws]
        return replace(self, log_likelihood=self.log_likelihood[draws], replicates=replicates)


def scores(sites: Mapping[str, Any], key: Array) -> dict[str, Scores]:
    """Those of each observed site in a trace, apart from factors."""
    found = {}
    for number, (name, site) in enumerate(sites.items()):
        if site["type"] != "sample" or not site["is_observed"]:
            continue
        value, (each, mask) = jnp.asarray(site["value"]), _by_value(site["fn"])
        if isinstance(each, dist.Unit):
            continue
        terms = each.log_prob(value)
        value = jnp.broadcast_to(value, terms.shape + each.event_shape)
        try:
            bounded = jax.tree.map(_bounded, each).expand(terms.shape)
            replicate = bounded.sample(jax.random.fold_in(key, number))
        except NotImplementedError:
            replicate = None
        found[name] = Scores(value, replicate, terms, jnp.broadcast_to(mask, terms.shape))
    return found


def _by_value(distribution: dist.Distribution) -> tuple[dist.Distribution, Array]:
    """The distribution under any masks, plates and `to_event`; and the masks, against its batch."""
    mask, wrappers = jnp.array(True), (dist.MaskedDistribution, dist.ExpandedDistribution)
    while isinstance(distribution, (dist.Independent, *wrappers)):
        if isinstance(distribution, dist.MaskedDistribution):
            mask = mask & distribution._mask
        elif isinstance(distribution, dist.Independent):
            mask = mask.reshape(mask.shape + (1,) * distribution.reinterpreted_batch_ndims)
        distribution = distribution.base_dist
    return distribution, mask


def _bounded(leaf: Any) -> Any:
    if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
        return leaf
    return jnp.clip(jnp.nan_to_num(leaf, nan=1.0), -_LARGEST, _LARGEST)
