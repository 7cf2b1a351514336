"""What checks a predictor against its training outputs, draw by draw, in the user's units."""

import math
from collections.abc import Iterator
from functools import cached_property
from operator import methodcaller

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp, ndtr, softmax
from tqdm import tqdm

from numpyro_ino.compiling import jit
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.distributions.stacks import pick
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.precision import in_float64, to_numpy
from numpyro_ino.predictors.base import Predictor
from numpyro_ino.predictors.cross_validation import cross_validate
from numpyro_ino.preprocessing.folds import Folds
from numpyro_ino.preprocessing.layout import Layout
from numpyro_ino.solvers import Spectral

_QUIET_SECONDS = 20
# Draws are checked in batches of one size: up to so many draws, and about so many values.
_BATCH, _BATCH_ENTRIES = 50, 2**22


class PredictiveChecks:
    """Each result is computed when first read, by cross-validation at each of the `draws`.

    At a draw, the predictor is the whole of it: with its averages, stages and calibration.
    Functions are `(n, *domain.shape, channels)`, with NaN at the gaps.
    """

    def __init__(self, predictor: Predictor, layout: Layout, folds: Folds, draws: int) -> None:
        self.predictor, self.layout, self.folds, self.draws = predictor, layout, folds, draws
        self.ensemble: Ensemble = predictor.leaves()[0].ensemble

    @property
    def observed(self) -> np.ndarray:
        """The training outputs."""
        return self.predictor.training.pairs.outputs

    @property
    def work(self) -> float:
        """The floating-point operations that `log_likelihood` would still take, roughly."""
        if "log_likelihood" in vars(self):
            return 0
        each = sum(x.ensemble.abstract_process.cost.work for x in self.predictor.leaves())
        each *= len(self.folds.splits()) if self.predictor.must_refit(self.folds) else 1
        process = self.ensemble.abstract_process
        by_mode = isinstance(process.solver, Spectral) and process.observed is None
        return self.draws * (each + (not by_mode) * len(self.folds.groups) * process.domain.size**3)

    @cached_property
    @in_float64
    def log_likelihood(self) -> np.ndarray:
        """Each function's log density given those outside its group, `(draws, n)`."""
        parts = []
        for predictor, mixture, size in self._batches("Held-out densities"):
            training = predictor.training
            values = np.where(training.observed, training.outputs, 1)[..., None]
            densities = to_numpy(mixture.log_densities(values))[..., 0]
            by_query = _by_query(mixture, densities, size)
            weights = np.array([query.weight for query in mixture.queries])
            parts.append(logsumexp(by_query, 0, weights[:, None, None]))
        return np.concatenate(parts)[: self.draws]

    @cached_property
    @in_float64
    def pit(self) -> np.ndarray:
        """The probability below each output, when its function is held out."""
        training = self.predictor.training
        # Without a function, each draw would count in inverse proportion to its density.
        shares, total, done = softmax(-self.log_likelihood, 0), 0 * training.observed, 0
        for _, mixture, size in self._batches("Held-out probabilities"):
            own = shares[done : (done := done + size)]
            (marginals,) = mixture.marginals()
            for query, (means, variances) in zip(mixture.queries, marginals, strict=True):
                errors = query.transform.inverse(training.outputs) - means
                below = ndtr(errors / np.sqrt(np.where(training.observed, variances, 1)))
                below = np.broadcast_to(below, (size, *below.shape[1:]))[: len(own)]
                total = total + query.weight * np.einsum("sn,sn...->n...", own, below)
        return np.where(training.observed, total, np.nan)

    @cached_property
    @in_float64
    def replicates(self) -> np.ndarray:
        """At each draw, a sample of each function given those outside its group."""
        batches = enumerate(self._batches("Posterior predictive samples"))
        parts = [
            to_numpy(mixture.sample(jax.random.key(k), size, False))
            for k, (_, mixture, size) in batches
        ]
        return self._as_observed(np.concatenate(parts)[: self.draws])

    @in_float64
    def prior_samples(self, prior: PriorDraws, count: int) -> np.ndarray:
        """At each draw from the `prior`, a sample of all the functions given none."""
        ensemble, rng = prior.ensemble(self.ensemble), np.random.default_rng(1)
        part = self.predictor.components(self.predictor.training.request())[0]
        samples = []
        for draw in _tracked(range(count), "Prior predictive samples"):
            normals = rng.normal(size=ensemble.outputs.shape[1:])
            samples.append(
                np.asarray(_prior_sample(ensemble.select(slice(draw, draw + 1)), normals))
            )
        with np.errstate(over="ignore"):
            return self._as_observed(part.restore(np.array(samples)))

    def _batches(self, title: str) -> Iterator[tuple[Predictor, Mixture, int]]:
        """The predictor at each batch of draws, its cross-validation, and the batch's size."""
        most = _BATCH_ENTRIES // math.prod(self.ensemble.outputs.shape[1:])
        most = int(np.clip(most, 1, _BATCH))
        size = math.ceil(self.draws / math.ceil(self.draws / most))
        for start in _tracked(range(0, self.draws, size), title):
            draws = np.arange(start, start + size)
            predictor = self.predictor.with_leaves(methodcaller("at", draws))
            yield predictor, cross_validate(predictor, self.folds), size

    def _as_observed(self, functions: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(self.observed), np.nan, functions)


def _by_query(mixture: Mixture, values: np.ndarray, size: int) -> np.ndarray:
    """`values` for all draws as `(queries, size, ...)`. A query with one draw repeats it."""
    parts = np.split(values, np.cumsum([query.draws for query in mixture.queries])[:-1])
    return np.array([np.broadcast_to(part, (size, *part.shape[1:])) for part in parts])


def _tracked(steps: range, title: str) -> Iterator[int]:
    title += " (posterior.thin(count) has fewer draws)"
    return iter(tqdm(steps, title, leave=False, delay=_QUIET_SECONDS, mininterval=1))


@jit(work=lambda member, _: 200 * member.work)
def _prior_sample(member: Ensemble, normals: Array) -> Array:
    return pick(member.processes, 0).sample(normals[..., None])[..., 0]
