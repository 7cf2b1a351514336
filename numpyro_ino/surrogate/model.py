"""The NumPyro model that `fit` infers: a candidate prior on standardised data."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.infer.util import constrain_fn

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.process import Process
from numpyro_ino.inference.potential import MODEL_LOCK, Latents
from numpyro_ino.inference.replay import check_no_closure, without_repeats
from numpyro_ino.preprocessing.units import noise_floor
from numpyro_ino.pytree import Pytree
from numpyro_ino.surrogate.candidates import Candidate
from numpyro_ino.surrogate.hyperpriors import ANGLE_SUFFIX, amplitude
from numpyro_ino.surrogate.layers import Setting

# The name under which ArviZ finds the outputs.
SITE = "outputs"
# The standardised outputs have a spread of 1.
_LARGEST_NOISE = 1.5


class Hyperprior(Pytree):
    """A candidate's prior, and the noise's. Calling it samples every hyperparameter.

    Attributes:
        held: The values at which some latent sites are held.
        infers_noise: False if the user gave it.
    """

    setting: Setting
    held: dict[str, Any]
    candidate: Candidate = eqx.field(static=True)
    infers_noise: bool = eqx.field(static=True)

    def __call__(self) -> dict[str, Any]:
        """The fields of a `Process` that the hyperparameters set."""
        grid = self.setting.outputs
        with handlers.condition(data=self.held):
            fields: dict[str, Any] = {"kernel": self.candidate.kernel(self.setting)}
        fields |= self.candidate.extras(self.setting)
        if self.infers_noise:
            noise = amplitude("noise", noise_floor(grid), _LARGEST_NOISE)
            fields["noise"] = noise.reshape((1,) * (grid.ndim + 2))
        return fields

    def abstract_fields(self) -> dict[str, Any]:
        """What a call returns, with shapes in place of the values."""
        return self.candidate.programs[_prior_fields].eval_shape(self)


class Model(Pytree):
    """A model of no arguments. Its data are its leaves, so its programs serve any like them.

    Attributes:
        process: The data's side of the process. The hyperprior fills in the rest.
        outputs: `(n, *grid.shape, channels)`.
    """

    hyperprior: Hyperprior
    process: Process
    outputs: Any

    def __call__(self) -> None:
        numpyro.factor(SITE, replace(self.process, **self.hyperprior()).log_prob(self.outputs))

    def at(self, positions: np.ndarray, latents: Latents) -> tuple[dict[str, np.ndarray], Ensemble]:
        """The hyperparameters by name, `(draws, ...)`, and the process, at each of `positions`."""
        program = self.hyperprior.candidate.programs[_hyperparameters_at].for_work(0)
        draws = [program(x, self.hyperprior, latents=latents) for x in positions]
        values, fields = jax.tree.map(lambda *x: np.stack(x), *draws)
        fields = jax.tree.map(lambda x: without_repeats(x.astype(float)), fields)
        shared = jax.tree.map(lambda x: np.asarray(x)[None], Ensemble(self.process, self.outputs))
        return values, replace(shared, processes=replace(shared.processes, **fields))


def _prior_fields(hyperprior: Hyperprior) -> dict[str, Any]:
    with MODEL_LOCK:
        return handlers.seed(hyperprior, 0)()


def _hyperparameters_at(position: Array, hyperprior: Hyperprior, latents: Latents) -> tuple:
    fields: dict[str, Any] = {}
    model = handlers.seed(lambda: fields.update(hyperprior()), 0)
    with MODEL_LOCK:
        values = constrain_fn(model, (), {}, latents.unravel(position), return_deterministic=True)
    for layer in fields["kernel"].layers():
        check_no_closure(layer, hyperprior.setting.grid.ndim)
    return {name: x for name, x in values.items() if not name.endswith(ANGLE_SUFFIX)}, fields
