"""The likelihood of each observed value, with its own latent value integrated out.

PSIS-LOO reweights draws to leave a value out. That fails where each value pins its own latent one,
and then flatters the model. Here each is instead scored against its cavity: the distribution of its
latent value given all the other observations, by Laplace's method (Vehtari et al., JMLR 2016).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import logsumexp

from numpyro_ino.distributions.process import Process
from numpyro_ino.inference.laplace import smooth_importance

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
# Pareto's k̂ needs so many draws. Each draw takes the cube of the number of latent values.
_FEWEST_DRAWS, _MOST_VALUES = 100, 2000


def reweighting_fails(log_likelihood: np.ndarray) -> bool:
    """Whether the importance ratios of most values, `(draws, ...)`, have an infinite variance."""
    ratios = -log_likelihood.reshape(len(log_likelihood), -1)
    if len(ratios) < _FEWEST_DRAWS or ratios.shape[1] > _MOST_VALUES:
        return False
    tails = [smooth_importance(np.maximum(x - x.max(), -700))[1] for x in ratios.T if np.ptp(x)]
    return bool(tails) and bool(np.median(tails) > 0.5)


def against_cavities(terms: Callable[[Array], Array], process: Process, centre: Array) -> Array:
    """The integrated log likelihood; NaN unless each term reads only its own latent value.

    Args:
        terms: Each value's log likelihood, from the latent values. Both are flat.
        process: The latent values' prior.
        centre: Those at which the likelihood is approximated, `(n, *domain.shape, channels)`.
    """
    size, point = centre.size, centre.ravel()
    samples = process.sample(jnp.eye(size, size + 1).reshape(*centre.shape, -1)).reshape(size, -1)
    mean, root = samples[:, -1], samples[:, :-1] - samples[:, -1:]
    slope, bend = jax.jvp(jax.grad(lambda x: terms(x).sum()), (point,), (jnp.ones(size),))
    precision = jnp.maximum(-bend, 0)
    information = slope + precision * (point - mean)

    inner = jnp.linalg.cholesky(jnp.eye(size) + root.T @ (precision[:, None] * root))
    half = solve_triangular(inner, root.T, lower=True)
    variance, shift = jnp.sum(half**2, 0), half.T @ (half @ information)

    # The cavity is that posterior over the value's own Gaussian term.
    def term(x: Array) -> Array:
        return information * x - precision * x**2 / 2

    values, left = shift + jnp.sqrt(variance) * _NODES[:, None], 1 - precision * variance
    total = variance * (information - precision * shift) ** 2 / (2 * left) - jnp.log(left) / 2
    ratios = jax.vmap(terms)(mean + values) - term(values) + term(shift) - total
    integrated = logsumexp(ratios, 0, (_WEIGHTS / _WEIGHTS.sum())[:, None])

    probe = np.random.default_rng(0).normal(size=size)
    misfit = jnp.abs(jax.jvp(terms, (point,), (probe,))[1] - slope * probe).max()
    return jnp.where(misfit <= 1e-8 * jnp.abs(slope).max(), integrated, jnp.nan)
