"""The bounded priors on single hyperparameters, from which the candidates are built."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

# Every hyperparameter is a function of a latent site with this suffix, which is Normal(0, scale).
ANGLE_SUFFIX, ANGLE_SCALE = "__angle", 0.8

Values = np.ndarray | float


def bounded(name: str, low: Values, high: float, unit: Values = 1.0, tied: bool = False) -> Array:
    """Sample multiples of `unit` between two bounds, about uniformly in the logarithm.

    The logarithm is the sine of a normal angle. A value that rests on a bound, as the noise of a
    simulator does, then has a Gaussian posterior in the angle, not a wall where NUTS diverges.
    If the multiples are `tied`, they are all the same.
    """
    return _of_angles(name, _angles(name, np.shape(unit), tied), low, high, unit, tied)


def around(name: str, low: float, median: float, high: float, unit: Values = 1.0) -> Array:
    """As `bounded`, about a `median` that may lie near one bound. A search starts there."""
    centre = np.arcsin(2 * np.log(median / low) / np.log(high / low) - 1)
    return _of_angles(name, _angles(name, np.shape(unit), False) + centre, low, high, unit, False)


def amplitude(name: str, low: Values, high: float, unit: Values = 1.0, tied: bool = False) -> Array:
    """As `bounded`, but about uniform in the value, for a term that the data may have no use for.

    In its logarithm such a term's posterior would be a plateau that ends at a cliff.
    """
    return tilted(name, bounded(name, low, high, unit, tied), 1, tied)


def term_variance(name: str, low: float, high: float) -> Array:
    """The variance of a term whose standard deviation is an `amplitude`.

    Were the variance itself uniform, few runs could not keep it from its upper bound.
    """
    return tilted(name, bounded(name, low, high), 0.5)


def tilted(name: str, value: Array, power: float = 1, tied: bool = False) -> Array:
    """The `value` of a site, whose prior is then weighed by this `power` of it."""
    _weigh(f"{name}__tilt", power * jnp.log(value), tied)
    return value


def normal(name: str, shape: tuple[int, ...] = ()) -> Array:
    """Sample values whose standard deviation is `ANGLE_SCALE`, for a hyperparameter of any sign."""
    return _angles(name, shape, tied=False)


def smoothness(name: str, shape: tuple[int, ...], tied: bool = False) -> Array:
    """Sample ν between 0.25 and 100: log-normal about 2.5, and levelling off at both ends.

    It moves together with the lengthscale, and the fold in `bounded` would bend that ridge double.
    """
    free = 2.25 * jnp.exp(1.25 * _angles(name, shape, tied))
    return numpyro.deterministic(name, 0.25 + 1 / (1 / free + 1 / 99.75))


def keep_varying(name: str, lengthscale: Array, nu: Array, period: Values, tied: bool) -> None:
    """Weigh a Matérn function's prior by the amplitude of its longest wave, of this `period`.

    Long, smooth functions all look constant, so the posterior would have a plateau among them.
    """
    ratio = (2 * np.pi * lengthscale / period) ** 2 / (2 * nu)
    _weigh(f"{name}__varying", -(nu + 0.5) / 2 * jnp.log1p(ratio), tied)


def hidden_layer(sites: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The latent `sites` of a hidden layer: all but the outputs' scale and the noise."""
    others = ("scale" + ANGLE_SUFFIX, "noise" + ANGLE_SUFFIX)
    return {name: value for name, value in sites.items() if name not in others}


def nearest_mirror_image(
    sites: dict[str, np.ndarray], target: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """`sites`, with each angle replaced by the one of the same sine that is nearest `target`."""

    def nearest(angle: np.ndarray, goal: np.ndarray) -> np.ndarray:
        images = np.array([angle, np.pi - angle, -np.pi - angle])
        return np.choose(np.abs(images - goal).argmin(0), images)

    return {
        name: nearest(value, target[name]) if name.endswith(ANGLE_SUFFIX) else value
        for name, value in sites.items()
    }


def _of_angles(
    name: str, angles: Array, low: Values, high: float, unit: Values, tied: bool
) -> Array:
    # Past a bound lies the posterior's mirror image, which the sampler's metric does not suit.
    _weigh(f"{name}__fold", -5 * jnp.maximum(jnp.abs(angles) - np.pi / 2, 0) ** 2, tied)
    share = (1 + jnp.sin(angles)) / 2
    return numpyro.deterministic(name, unit * low * (high / low) ** share)


def _weigh(name: str, log_weights: Array, tied: bool) -> None:
    numpyro.factor(name, log_weights.mean() if tied else log_weights.sum())


def _angles(name: str, shape: tuple[int, ...], tied: bool) -> Array:
    own = () if tied else shape
    normal = dist.Normal(0, ANGLE_SCALE).expand(own).to_event(len(own))
    return jnp.broadcast_to(numpyro.sample(name + ANGLE_SUFFIX, normal), shape)
