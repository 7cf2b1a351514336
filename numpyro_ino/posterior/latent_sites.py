"""Running the model of a latent operator on new arguments, with the posterior's operator."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import ComposeTransform
from numpyro.primitives import Messenger

from numpyro_ino.compiling import Program
from numpyro_ino.distributions.arguments import Details
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.joint import sample_jointly
from numpyro_ino.distributions.latent import LATENT_SITE, WHITE_SUFFIX
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.query import Draw, Query
from numpyro_ino.inference.potential import MODEL_LOCK
from numpyro_ino.inference.sites import operator_site, unwrapped
from numpyro_ino.precision import to_numpy
from numpyro_ino.predictors.conditioned import ConditionedDraws


def predict_sites(
    model: Callable[[], Any],
    leaf: ConditionedDraws,
    samples: dict[str, np.ndarray],
    site: str,
    key: Array,
) -> dict[str, Any]:
    """The sites that are not among the `samples`, and `site`, at each draw that `leaf` uses."""
    ensemble = leaf.ready().ensemble
    fixed = {k: x[leaf.used] for k, x in samples.items() if k not in (site, site + WHITE_SUFFIX)}
    count = max([len(ensemble), *map(len, fixed.values())])

    def one(ensemble: Ensemble, item: tuple) -> dict[str, Array]:
        number, draw, (own, others) = item

        def given(message: dict[str, Any]) -> Any:
            return draw.get(message["name"]) if message["type"] in ("sample", "param") else None

        operator = _FromPosterior(site, partial(_outputs, ensemble, number, own))
        with MODEL_LOCK, handlers.trace() as sites, operator, handlers.seed(rng_seed=others):
            handlers.substitute(model, substitute_fn=given)()
        if not operator.found:
            raise ValueError(
                f"The model has no operator {site!r} to predict. Pass the posterior's own model, "
                "without the observations."
            )
        return {
            name: x["value"]
            for name, x in sites.items()
            if x["type"] == "deterministic" or (x["type"] == "sample" and not x["is_observed"])
            if name != site + WHITE_SUFFIX and (x["type"] == "deterministic" or name not in draw)
        }

    def each(ensemble: Ensemble, items: tuple) -> dict[str, Array]:
        return jax.lax.map(partial(one, ensemble), items)

    items = np.arange(count), fixed, jax.random.split(key, (count, 2))
    return to_numpy(Program(each).for_work(10 * ensemble.work)(ensemble, items))


class _FromPosterior(Messenger):
    """Gives the operator's `site` the value `outputs(the process that the model asks for)`."""

    def __init__(self, site: str, outputs: Callable[[Process], Array]) -> None:
        self._site, self._outputs, self.found = site, outputs, False
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] == self._site + WHITE_SUFFIX:
            self._process = replace(msg["infer"][LATENT_SITE][1].process, noise=jnp.zeros(()))
        elif msg["type"] == "deterministic" and msg["name"] == self._site:
            msg["value"], self.found = (
                self._outputs(self._process).reshape(msg["value"].shape),
                True,
            )
        elif msg["type"] == "sample" and msg["name"] == self._site.partition("[")[0]:
            self._through_transform(msg)

    def _through_transform(self, msg: dict[str, Any]) -> None:
        """The other members of a plate are drawn from their prior."""
        operator, steps = unwrapped(msg["fn"])
        if msg["is_observed"] or not steps:
            return
        values, index = operator.sample(msg["kwargs"]["rng_key"]), ()
        if operator.batch_shape:
            index = tuple(json.loads(self._site.removeprefix(msg["name"])))
            operator = operator_site(
                {msg["name"]: msg | {"fn": operator, "value": values}}, self._site
            )[1]
        own = self._outputs(operator.process).reshape(values[index].shape)
        msg["value"], self.found = ComposeTransform(steps)(values.at[index].set(own)), True


def _outputs(ensemble: Ensemble, number: Array, key: Array, new: Process) -> Array:
    """One draw's joint sample at the inputs of a `new` process, with its mean, noise and groups."""
    on, details = new.covariance.inputs_on, Details(loc=0, noise=0)
    query = Query.of(ensemble, new.inputs, on, new.domain, details).at_draw(number)
    process, factors = query.ensemble.member(number)
    groups = None
    if process.residual and new.residual and process.residual.shared:
        terms = zip(process.residual.shared, new.residual.shared, strict=True)
        groups = jnp.stack([trained.numbers_of(term) for trained, term in terms], 1)
    noise = new.noise if new.noise.ndim else query.noise
    draw = Draw(replace(query, loc=new.loc, noise=noise, groups=groups), process, factors)
    return sample_jointly(draw, key, jnp.zeros(1))
