"""What checks a model against its training outputs, draw by draw, in the user's units."""

from collections.abc import Callable, Iterator
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr
from tqdm import tqdm

from numpyro_ino.compiling import jit
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.stacks import pick
from numpyro_ino.inference.validation import held_out
from numpyro_ino.precision import in_float64, to_numpy
from numpyro_ino.preprocessing.units import Units

_QUIET_SECONDS = 20


class PredictiveChecks:
    """Each result is computed when first read, at a factorisation or two for each of the `draws`.

    Functions are `(n, *domain.shape, channels)`, with NaN at the gaps.
    """

    def __init__(self, ensemble: Ensemble, units: Units, draws: int) -> None:
        self.ensemble, self.units, self.draws = ensemble, units, draws

    @property
    def observed(self) -> np.ndarray:
        """The training outputs."""
        return self._as_observed(np.asarray(self.ensemble.outputs[0]))

    @property
    def log_likelihood(self) -> np.ndarray:
        """Each function's log density given the others, `(draws, n)`."""
        return self._leave_one_out[0]

    @property
    def pit(self) -> np.ndarray:
        """The probability below each output, when its function is predicted from the others."""
        return self._leave_one_out[1]

    @property
    def has_left_one_out(self) -> bool:
        """Whether `log_likelihood` and `pit` are already computed."""
        return "_leave_one_out" in vars(self)

    @cached_property
    @in_float64
    def replicates(self) -> np.ndarray:
        """At each draw, a sample of each function given the others."""
        return self._sample(_replicate, "Posterior predictive samples", 0)

    @cached_property
    @in_float64
    def prior_samples(self) -> np.ndarray:
        """At each draw, a sample of all the functions given none."""
        return self._sample(_prior_sample, "Prior predictive samples", 1)

    @cached_property
    @in_float64
    def _leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        observed, densities = self.ensemble.observed, []
        pit, total = np.zeros(observed.shape), np.full(len(observed), -np.inf)
        for member in self._members("Leave-one-out densities", len(self.ensemble)):
            log_prob, errors, variance = to_numpy(held_out(member))
            slopes = np.where(observed, self.units.log_slope(np.asarray(member.outputs[0])), 0)
            densities.append(log_prob - slopes.reshape(len(slopes), -1).sum(1))
            # Without a function, each draw would count in inverse proportion to its density.
            total = np.logaddexp(total, -log_prob)
            share = np.exp(-log_prob - total).reshape(-1, *[1] * (pit.ndim - 1))
            pit += share * (ndtr(errors / np.sqrt(np.where(observed, variance, 1))) - pit)
        values = np.resize(densities, (self.draws, len(observed)))  # all draws may be one process
        return values, np.where(observed, pit, np.nan)

    def _sample(self, program: Callable, title: str, seed: int) -> np.ndarray:
        rng, shape = np.random.default_rng(seed), self.ensemble.outputs.shape[1:]
        samples = np.empty((self.draws, *shape))
        for draw, member in enumerate(self._members(title, self.draws)):
            samples[draw] = self._as_observed(np.asarray(program(member, rng.normal(size=shape))))
        return samples

    def _members(self, title: str, count: int) -> Iterator[Ensemble]:
        title += " (posterior.thin(count) has fewer draws)"
        for draw in tqdm(range(count), title, leave=False, delay=_QUIET_SECONDS, mininterval=1):
            yield self.ensemble.select(slice(draw, draw + 1))

    def _as_observed(self, standard: np.ndarray) -> np.ndarray:
        shown = self.ensemble.observed | ~self.units.domain.free[..., None]
        return np.where(shown, self.units.restore_outputs(standard), np.nan)


def _work(member: Ensemble, _: Array) -> float:
    """That of a check, which runs once for each of a few hundred draws."""
    return 300 * member.work


@jit(work=_work)
def _prior_sample(member: Ensemble, normals: Array) -> Array:
    return pick(member.processes, 0).sample(normals[..., None])[..., 0]


@jit(work=_work)
def _replicate(member: Ensemble, normals: Array) -> Array:
    """The held-out mean, plus an error like a held-out one.

    Held-out errors are linear in the outputs. So those of a sample from the prior have the right
    covariance, and one factorisation gives them together with the mean.
    """
    process, outputs = pick((member.processes, member.outputs), 0)
    if not process.solver.exact:  # whose errors have only a variance at each point
        _, errors, variance = process.held_out(process.factorise(outputs))
        return outputs - errors + jnp.sqrt(variance) * normals
    deviation = _prior_sample(member, normals) - process.mean(process.inputs, process.loc)
    return outputs - process.held_out(process.factorise(outputs - deviation)).residuals
