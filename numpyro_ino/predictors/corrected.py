"""A predictor that reads an earlier one's prediction, and corrects it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import equinox as eqx
import jax
import numpy as np

from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.distributions.query import Query
from numpyro_ino.distributions.transforms import Affine
from numpyro_ino.domains.base import Domain
from numpyro_ino.precision import array_module, to_numpy
from numpyro_ino.predictors.base import Predictor, Request, Training, Wrapper
from numpyro_ino.predictors.component import Component
from numpyro_ino.predictors.cross_validation import left_out
from numpyro_ino.predictors.transformed import on_nodes
from numpyro_ino.preprocessing.folds import Folds


class Trained(Protocol):
    """A finite operator, as a pytree."""

    def predict(self, functions: Any, scalars: Any) -> tuple[Any, Any]:
        """An `Earlier`, for runs as a `Request` has them on the training domain."""


class Earlier(NamedTuple):
    """An earlier stage's `mean` for some runs; and its `spread`, one number for each, or None."""

    mean: Any
    spread: Any


class _Shares(Affine):
    """Its `scale` is that of the spread, and `gain` that of the mean, which `restore` takes."""

    gain: Any

    def restore(self, standard: Any) -> Any:
        return self.offset + self.gain * standard

    def after(self, inner: Affine) -> Affine:
        return _Shares(
            self.restore(inner.offset), self.scale * inner.scale, self.gain * inner.scale
        )


class Corrected(Wrapper):
    """The outputs are the `first` stage's mean, plus a share of what the inner predictor gives.

    The inner one reads the input functions and that mean. It learns from held-out means, which err
    as those for new inputs do. Where the first stage is surer than it typically was on those, as at
    a training input, there is less to correct, and the share falls in proportion. Noise that
    both stages see is real, and does not fall with it. A share above 1 widens only the bands: it
    is a guess, and would magnify a correction that is wrong.

    Attributes:
        typical: The median `Earlier.spread` of held-out runs. If it is None, the share is a finite
            operator's own spread, or else 1.
        shares: Those of the training runs, `(n, 1, ...)`.
        real_noise: The part of the inner predictor's noise variance that is real, by channel.
        domain: That of the inputs and the outputs.
    """

    first: Predictor | Trained
    typical: Any
    shares: Any
    real_noise: Any
    domain: Domain = eqx.field(static=True)

    def components(self, request: Request) -> list[Component]:
        domain, functions = self.domain, on_nodes(request, self.domain)
        request = Request(functions, request.scalars, domain, domain, request.rows)
        if request.rows is None:
            mean, spread = predicted(self.first, request)
            shares = self._share(spread)
        else:
            mean, shares = self._training_means[request.rows], self.shares[request.rows]
        both = array_module(functions, mean).concatenate([functions, mean], -1)
        parts = self.inner.components(replace(request, functions=both))
        gain = None if self.typical is None else 1 + self.real_noise * (shares**-2 - 1)
        units = _Shares(mean, shares, array_module(shares).minimum(shares, 1))
        parts = [part.rescaled(units, domain) for part in parts]
        return [replace(part, noise_gain=gain) for part in parts]

    @property
    def training(self) -> Training:
        own, means = self.inner.training, self._training_means
        functions = own.functions[..., : -means.shape[-1]]
        outputs, observed = (
            means + self.shares * own.outputs,
            own.observed & self.domain.free[..., None],
        )
        return Training(functions, own.scalars, outputs, observed, self.domain, self.domain)

    def given(self, training: Training) -> Self:
        first = self.first
        if not isinstance(first, Predictor):  # which cannot forget a run, but have seen no new one
            earlier = Earlier(self._training_means, self.shares.ravel())
            if (new := np.arange(len(self.shares), len(training.outputs))).size:
                mean, spread = predicted(first, training.request(new))
                spread = np.ones(len(new)) if spread is None else spread
                earlier = Earlier(*map(np.concatenate, zip(earlier, (mean, spread), strict=True)))
        else:
            earlier = held_out(first := first.given(training), training)
        shares = self._share(earlier.spread)
        shares = np.broadcast_to(shares, (len(training.outputs), *shares.shape[1:]))
        left = replace(
            training,
            functions=np.concatenate([training.functions, earlier.mean], -1),
            outputs=(training.outputs - earlier.mean) / shares,
            noise=None if (x := training.noise) is None else x / self._new_shares(shares),
        )
        return replace(self, inner=self.inner.given(left), first=first, shares=shares)

    def with_leaves(self, change: Callable[[Any], Any], earlier: bool = False) -> Self:
        changed = replace(self, inner=self.inner.with_leaves(change, earlier))
        if not earlier or not isinstance(self.first, Predictor):
            return changed
        return replace(changed, first=self.first.with_leaves(change, earlier))

    def must_refit(self, folds: Folds) -> bool:
        """The first stage's held-out means have seen the other runs, and would give them away."""
        return isinstance(self.first, Predictor) or self.inner.must_refit(folds)

    def _share(self, spread: Any) -> Any:
        always_one = self.typical is None and isinstance(self.first, Predictor)
        return share(None if always_one else spread, self.typical, self.domain.ndim)

    def _new_shares(self, shares: np.ndarray) -> Any:
        """What to divide the noise of further runs by. One that all runs share stays as it is."""
        by_run = self.leaves()[0].ensemble.processes.noise.shape[1] > 1
        return shares[len(self.shares) :] if by_run else 1

    @property
    def _training_means(self) -> np.ndarray:
        own = self.inner.training
        return own.functions[..., -own.outputs.shape[-1] :]


def predicted(first: Predictor | Trained, request: Request) -> Earlier:
    """What an earlier stage gives for new runs."""
    if not isinstance(first, Predictor):
        return Earlier(*first.predict(request.functions, request.scalars))
    return _summary(part.on_nodes(request.rows) for part in first.components(request))


def held_out(first: Predictor, training: Training) -> Earlier:
    """What it gives for each training run without that run's group, or any that is not present."""
    earlier = _summary(left_out(first, training))
    if training.present is None:
        return earlier
    hidden = np.flatnonzero(~training.present)

    def placed(whole: np.ndarray, part: np.ndarray) -> np.ndarray:
        whole = np.array(whole)
        whole[hidden] = part
        return whole

    return jax.tree.map(placed, earlier, predicted(first, training.request(hidden)))


def share(spread: Any, typical: Any, ndim: int) -> Any:
    """That of the correction which runs of this `spread` get, `(count, 1, ...)`."""
    shape = (-1, *[1] * (ndim + 1))
    if typical is None:
        return (np.ones(1) if spread is None else spread).reshape(shape)
    return array_module(spread, typical).minimum(spread / typical, 1).reshape(shape)


def real_noise(first: Predictor | Trained, inner: Predictor) -> Any:
    """`Corrected.real_noise`. Each stage takes for noise whatever it cannot explain."""
    if not isinstance(first, Predictor):
        return 0.0

    def noise(predictor: Predictor) -> np.ndarray:
        request = predictor.training.request()
        parts = [x.on_nodes(request.rows).noise_variance for x in predictor.components(request)]
        return np.reshape(parts, (-1, parts[0].shape[-1])).mean(0)

    return np.minimum(noise(first) / np.maximum(noise(inner), 1e-300), 1)


def _summary(queries: Iterable[Query]) -> Earlier:
    parts = to_numpy([moments[:2] for moments in Mixture.of(map(_quietest, queries)).moments()])
    mean, variance = (array_module(x).concatenate(x) for x in zip(*parts, strict=True))
    # A geometric mean over the channels has no units of its own.
    xp, by_channel = array_module(variance), variance.reshape(len(mean), -1, mean.shape[-1]).mean(1)
    return Earlier(mean, xp.exp(xp.log(xp.maximum(by_channel, 1e-300)).mean(1) / 2))


def _quietest(query: Query) -> Query:
    """With the least noise of any training run, so that a spread depends on the input alone."""
    noise = query.ensemble.processes.noise
    return query if query.noise is None else replace(query, noise=noise.min(1)[None])
