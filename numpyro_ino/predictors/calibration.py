"""Rescaling a surrogate's bands by its errors on held-out functions."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize
from scipy.special import ndtri, softmax

from numpyro_ino.compiling import jit
from numpyro_ino.domains.action import Action, averaged
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.pairing import opened_like
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.precision import array_module, to_numpy
from numpyro_ino.predictors.error_patterns import error_spectrum, variance_by_position
from numpyro_ino.preprocessing.few_runs import for_few_examples
from numpyro_ino.preprocessing.folds import Folds
from numpyro_ino.solvers.components.solver import independent_columns

# The slope is also averaged over this fraction of each axis: a front's position is uncertain.
_NEIGHBOURHOOD = 1 / 40
# Held-out 90% bands are made to cover this many standard errors more than that, up to a limit: the
# prior was fitted to the same functions, and bands that are too narrow do the more harm.
_CAUTION, _LARGEST_MARGIN = 1.5, 0.02
# The values of one function err together, and count as about this many independent ones.
_VALUES_PER_FUNCTION = 4
# Errors with less than this share of noise show how the operator's own errors correlate.
_QUIET = 0.1
_MOST_VALUES = 200_000
# A prediction counts as nearly flat below this share of the held-out ones' median squared slope.
_FLAT_SHARE = 0.01


class Calibration(eqx.Module):
    """How the predicted variance is rescaled. Each array ends in an axis of output channels.

    The variance becomes scale² · shape · (the model's) + noise_scale² · (the noise's), where
    shape = (1 − slope − nearby) + slope · s + nearby · (s averaged over a neighbourhood), and s is
    the squared slope of the predicted function over its own mean. Where errors depend on position,
    both terms are also multiplied by a factor for each. In time the shape is 1 and there is no
    `reach`, as each would look at the future.

    Attributes:
        coverage_before, coverage_after: The share of held-out values inside their 90% bands.
        flat: The mean squared slope below which a prediction's shape fades to a constant.
        position, noise_position: Those factors, `(1, *grid.shape, channels)`; None for none.
        spectrum: That of the held-out errors, `(*frequencies, channels)`. It replaces the model's
            correlation between points, so that averages and other functionals get honest bands.
        noise_share, white: The noise's share of the errors' variance; and the share of that which
            shows as white in their spectrum.
        reach: Bands widen for inputs beyond this many times the furthest training input's distance.
        mirrored: The axes along which slopes are averaged with their mirror image's. Only on a
            Dirichlet axis with `"left"` points do those differ.
    """

    scale: np.ndarray
    noise_scale: np.ndarray
    slope: np.ndarray
    nearby: np.ndarray
    coverage_before: np.ndarray
    coverage_after: np.ndarray
    flat: np.ndarray
    position: Any = None
    noise_position: Any = None
    spectrum: Any = None
    noise_share: Any = None
    white: Any = None
    reach: Any = None
    mirrored: tuple[int, ...] = eqx.field(static=True, default=())

    def variance(self, mean: Array, latent: Array, noise_variance: Array, domain: Domain) -> Array:
        """The new variance of functions with this `mean`, `(count, *domain.shape, channels)`."""
        latent, noise_variance = self.variances(mean, latent, noise_variance, domain)
        return latent + noise_variance

    def variances(
        self, mean: Array, latent: Array, noise_variance: Array, domain: Domain
    ) -> tuple[Array, Array]:
        """The two terms of `variance`."""
        return self._terms(
            latent, noise_variance, *steepness(mean, domain, self.flat, self.mirrored)
        )

    def _terms(self, latent: Any, noise_variance: Any, local: Any, nearby: Any) -> tuple[Any, Any]:
        shape = 1 + self.slope * (local - 1) + self.nearby * (nearby - 1)
        place, noise_place = (1 if x is None else x for x in (self.position, self.noise_position))
        return (
            self.scale**2 * shape * place * latent,
            self.noise_scale**2 * noise_place * noise_variance,
        )

    def on(self, domain: Domain, target: Domain) -> "Calibration":
        """The calibration for functions on `target`, if this one is for those on `domain`."""
        if domain == target:
            return self
        if domain.continues(target):
            return self.for_record(opened_like(domain, target))

        def moved(factor: Any) -> Any:
            logarithm = to_numpy(domain.interpolate(array_module(factor).log(factor), target))
            return array_module(logarithm).exp(logarithm)

        places = jax.tree.map(
            moved, {"position": self.position, "noise_position": self.noise_position}
        )
        return replace(self, **places)

    def for_record(self, domain: Domain) -> "Calibration":
        """For a `domain` whose time may have another length than it had in training."""
        if not domain.is_causal:
            return self
        axis = as_grid(domain).boundary.index("causal")
        size = domain.shape[axis]

        def continued(factor: Any) -> Any:
            xp, had = array_module(factor), factor.shape[axis + 1]
            late = xp.take(factor, np.arange(had // 2, had), axis + 1).mean(axis + 1, keepdims=True)
            both = xp.concatenate([factor, late], axis + 1)
            return xp.take(both, np.minimum(np.arange(size), had), axis + 1)

        def stretched(spectrum: Any) -> Any:
            frequencies = np.arange(size) * spectrum.shape[axis] // size
            return array_module(spectrum).take(spectrum, frequencies, axis)

        places = {"position": self.position, "noise_position": self.noise_position}
        spectrum = jax.tree.map(stretched, self.spectrum)
        return replace(self, spectrum=spectrum, **jax.tree.map(continued, places))

    def for_the_operator(self, has_residual: bool) -> "Calibration":
        """The calibration without noise. `spectrum` stays only if the errors had next to none."""
        quiet = (
            not has_residual and self.noise_share is not None and self.noise_share.max() < _QUIET
        )
        return self if quiet else replace(self, spectrum=None)

    def with_given_noise(self) -> "Calibration":
        """The calibration for a noise that the user vouches for, and that is not to be rescaled."""
        return replace(self, noise_scale=np.ones(1), noise_position=None, white=np.ones(1))

    def __repr__(self) -> str:
        entries = (
            f"{name}={np.array2string(np.squeeze(value), precision=3, threshold=6)}"
            for name, value in vars(self).items()
            if np.ndim(value) == 1 and name not in ("noise_share", "white", "mirrored")
        )
        return f"Calibration({', '.join(entries)})"


def steepness(
    functions: Array, domain: Domain, flat: Any, mirrored: tuple[int, ...] = ()
) -> tuple[Array, Array]:
    """The squared slope over each function's mean of it, and that averaged over a neighbourhood."""
    if mirrored:
        group = Group(tuple(Symmetry(flip=axis) for axis in mirrored))

        def both(copies: Array) -> Array:
            return jnp.concatenate(steepness(copies, domain, flat), -1)

        local, nearby = jnp.split(averaged(both, group, domain, functions), 2, -1)
        return local, nearby
    squares, space = domain.squared_gradient(functions), tuple(range(1, domain.ndim + 1))
    # That ratio has no limit at a flat function, so there it is led smoothly to 1.
    squares += flat * jnp.maximum(1 - squares.mean(space, keepdims=True) / flat, 0) ** 2
    local = squares / squares.mean(space, keepdims=True)
    return local, domain.local_average(local, _NEIGHBOURHOOD)


@jit(static_argnums=(1, 2))
def _flat_and_steepness(
    functions: Array, domain: Domain, mirrored: tuple[int, ...]
) -> tuple[Array, tuple[Array, Array]]:
    channels = functions.shape[-1]
    slopes = domain.squared_gradient(functions).reshape(len(functions), -1, channels).mean(1)
    least = 1e-6 * functions.reshape(-1, channels).var(0) + 1e-150
    flat = jnp.maximum(_FLAT_SHARE * jnp.median(slopes, axis=0), least)
    return flat, steepness(functions, domain, flat, mirrored)


class HeldOut(NamedTuple):
    """Held-out predictions, each `(n, *domain.shape, channels)`.

    Attributes:
        errors: The outputs less the predicted `mean`; NaN where nothing was observed.
        latent, noise: The two parts of the predicted variance.
    """

    mean: np.ndarray
    errors: np.ndarray
    latent: np.ndarray
    noise: np.ndarray


def fit_calibration(
    held_out: HeldOut,
    domain: Domain,
    folds: Folds,
    keep_noise: bool,
    group: Group | None = None,
    fitted: int = 0,
) -> Calibration:
    """Fit each channel's factors to the `held_out` predictions.

    Args:
        keep_noise: Whether the noise is known, and must not be rescaled.
        group: That of the predictions' symmetries, which the bands are to keep.
        fitted: How many hyperparameters tell runs apart, and were fitted to these very ones.
    """
    mean, errors, latent, noise = held_out
    mirrored = Action.on(domain).lopsided(group) if group else ()
    flat, steep = to_numpy(_flat_and_steepness(mean, domain, mirrored))
    if domain.is_causal:
        steep = (np.ones(mean.shape),) * 2
    position = variance_by_position(_scores(errors, latent + noise), domain)
    if group and position is not None:
        position = np.mean([Action.on(domain).apply(g, position) for g in group.elements], 0)
    noise_position = None if keep_noise else position
    placed = (
        x if by is None else x * by for x, by in ((latent, position), (noise, noise_position))
    )
    owner = folds.labels.reshape(-1, *[1] * (mean.ndim - 1))
    arrays = np.stack(np.broadcast_arrays(errors**2, *placed, *steep, owner, latent + noise))
    channels = []
    for channel in np.moveaxis(arrays, -1, 0):
        values = channel.reshape(len(channel), -1)
        values = values[:, np.isfinite(values[0]) & (values[1] + values[2] > 0)]
        if (count := values.shape[1]) > _MOST_VALUES:
            values = values[:, np.random.default_rng(0).integers(count, size=_MOST_VALUES)]
        channels.append(_fit_channel(values, len(mean), keep_noise))
    fields: Any = map(np.array, [*zip(*channels, strict=True), flat])
    marginal = replace(Calibration(*fields), position=position, noise_position=noise_position)
    if domain.is_causal:
        marginal = replace(marginal, slope=0 * marginal.slope, nearby=0 * marginal.nearby)

    latent, noise = marginal._terms(latent, noise, *steep)
    scores = _scores(errors, latent + noise)
    shares = np.nan_to_num(_scores(np.sqrt(noise) + 0 * scores, latent + noise) ** 2)
    axes = tuple(range(scores.ndim - 1))
    noise_share = shares.sum(axes) / np.maximum(np.isfinite(scores).sum(axes), 1)
    spectrum, white = error_spectrum(scores, noise_share, domain)
    if group and spectrum is not None:
        orders = [[k for k, _ in g.steps(domain.ndim)] for g in group.elements]
        spectrum = np.mean([spectrum.transpose(*order, -1) for order in orders], 0)
    widening = _for_few_runs(scores, folds.labels, domain.is_causal)
    factor = widening * _for_optimism(errors, fitted)
    return replace(
        marginal,
        scale=factor * marginal.scale,
        noise_scale=(1 if keep_noise else factor) * marginal.noise_scale,
        spectrum=spectrum,
        noise_share=noise_share,
        white=white,
        reach=None if domain.is_causal else np.array(widening),
        mirrored=mirrored,
    )


def _for_few_runs(scores: np.ndarray, labels: np.ndarray, signals: bool) -> float:
    """The factor on the bands that allows for how few runs they were fitted to: Student's t.

    Runs that are held out together count as fewer, as far as their errors are alike in size. The
    same runs chose the prior and its hyperparameters, which is taken to use up half of their
    degrees of freedom. A signal has many errors that are independent, and counts as that many more
    runs as their sizes agree.
    """
    sizes = np.sqrt(np.mean(np.nan_to_num(scores.reshape(len(scores), -1)) ** 2, 1))
    deviations, groups = sizes - sizes.mean(), labels.max() + 1
    together = np.sum(np.bincount(labels, deviations) ** 2) * groups / max(groups - 1, 1)
    share = np.sum(deviations**2) / together if together > 0 else 1
    runs = np.clip(share * len(sizes), groups, len(sizes))
    if signals and (some := sizes[sizes > 0]).size > 2:
        # The root mean square of k normal values varies by 1/√(2k) of itself.
        runs *= max(some.mean() ** 2 / max(2 * some.var(ddof=1), 1e-12 * some.mean() ** 2), 1)
    return for_few_examples((runs + 3) / 2, runs)


def _for_optimism(errors: np.ndarray, fitted: int) -> float:
    """The factor on the bands, if so many numbers were `fitted` to the runs of these `errors`.

    It is Akaike's 1 + 2k/N, where N is the runs times their independent columns. He has it on the
    variance. But a metric can fit a smooth simulator's few runs nearly exactly, and bands held on
    simulated ones only with it on the standard deviation.
    """
    if not fitted:
        return 1.0
    columns = np.nan_to_num(errors).reshape(len(errors), -1, errors.shape[-1])
    columns = columns / np.maximum(np.sqrt(np.mean(columns**2, (0, 1))), 1e-300)
    count = len(errors) * max(independent_columns(columns.reshape(len(errors), -1)), 1)
    return float(1 + 2 * fitted / count)


def _scores(errors: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return errors / np.sqrt(np.where(variance > 0, variance, np.nan))


def _fit_channel(values: np.ndarray, functions: int, keep_noise: bool) -> tuple[float, ...]:
    squares, latent, noise, local, nearby, owner, before = values
    if not squares.size:
        return 1.0, 1.0, 0.0, 0.0, np.nan, np.nan
    shapes = latent * np.stack([np.ones_like(local), local, nearby])

    def coverage(variance: np.ndarray) -> float:
        return float(np.mean(squares <= ndtri(0.95) ** 2 * variance))

    def variance(x: np.ndarray) -> np.ndarray:
        return np.exp(x[0]) * softmax([0, *x[2:]]) @ shapes + np.exp(x[1]) * noise

    def loss(x: np.ndarray) -> float:
        fit = np.mean(squares / (total := variance(x)) + np.log(total)) / 2
        # A weak prior, which keeps to the model's own bands where few functions were held out.
        return fit + np.sum((x / 2) ** 2) / 2 / (_VALUES_PER_FUNCTION * functions)

    bounds = [(-12, 20), (0, 0) if keep_noise else (-12, 0), (-8, 3), (-8, 3)]
    x = minimize(loss, np.zeros(4), bounds=bounds, method="L-BFGS-B").x
    if functions >= 10:
        direction = np.array([1, not keep_noise, 0, 0])
        inside = squares <= ndtri(0.95) ** 2 * variance(x)
        error = np.linalg.norm(np.bincount(owner.astype(int), inside - inside.mean())) / inside.size
        least = 0.9 + min(_CAUTION * error, _LARGEST_MARGIN)
        target = np.clip(inside.mean(), least, least + 0.005)
        low, high = -3.0, 3.0
        while high - low > 1e-3:
            middle = (low + high) / 2
            covers = coverage(variance(x + middle * direction)) >= target
            low, high = (low, middle) if covers else (middle, high)
        # Where known noise is nearly all of the band, the model's share cannot move the coverage.
        x = x + high * direction * (abs(high) < 2.9)
    scales, weights = np.exp(x[:2] / 2), softmax([0, *x[2:]])[1:]
    return *scales, *weights, coverage(before), coverage(variance(x))
